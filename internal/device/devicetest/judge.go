package devicetest

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/reference"
)

// judge compares one operation's observations with the reference.
func (c *Checker) judge(index int) {
	l := &c.ledgers[index]
	if len(l.observations) == 0 {
		return
	}
	switch op := c.program.Ops[index].(type) {
	case *device.Select:
		c.judgeSelect(index, op)
	case *device.LatentAttention:
		c.judgeLatentAttention(index, op)
	case *device.GroupedAttention:
		l.compareSequences(index, func(h *history) reference.Rows {
			return reference.GroupedAttention(op, h.input(0), h.cached(0), h.cached(1))
		}, func(row []float32) []float32 { return row })
	case *device.Route:
		l.judgeRoute(op)
	case *device.Sample:
		l.judgeSample()
	default:
		l.judgeRows(op)
	}
}

func (l *ledger) judgeSample() {
	for _, one := range l.observations {
		if problem := reference.CheckChoice(one.in[0], &one.output, &one.choice); problem != "" {
			l.fail(one, "vocabulary %d, %+v, %d adjustments: %s", len(one.in[0]), one.output.Sampling, len(one.output.Adjustments), problem)
		}
	}
}

// judgeRows judges an operation that treats each row alone.
func (l *ledger) judgeRows(op device.Op) {
	distinct, indices := distinctInputs(l.observations)
	var tokens []int32
	var in reference.Rows
	var routings []reference.Routing
	for _, one := range distinct {
		tokens, in, routings = append(tokens, one.token), append(in, one.in...), append(routings, one.routing)
	}
	var outputs []reference.Rows
	switch op := op.(type) {
	case *device.Embed:
		outputs = append(outputs, reference.Embed(op, tokens))
	case *device.Project:
		outputs = reference.Project(op, in)
	case *device.ProjectAdd:
		outputs = append(outputs, reference.ProjectAdd(op, in))
	case *device.FeedForward:
		outputs = append(outputs, reference.FeedForward(op, in))
	case *device.Experts:
		outputs = append(outputs, reference.Experts(op, in, routings))
	case *device.Recall:
		var embeddings, states reference.Rows
		for _, one := range distinct {
			embeddings, states = append(embeddings, one.in[0]), append(states, one.in[1])
		}
		outputs = append(outputs, reference.Recall(op, embeddings, states))
	case *device.KeepOutputs:
		outputs = append(outputs, in)
	}
	for output, want := range outputs {
		pairs := make([]pair, len(l.observations))
		for i, one := range l.observations {
			pairs[i] = pair{one, one.got[output], want[indices[i]]}
		}
		label := ""
		if len(outputs) > 1 {
			label = fmt.Sprintf("projection %d: ", output)
		}
		l.compare(label, pairs)
	}
}

// distinctInputs returns the observations whose inputs differ, and each observation's index among those. With a
// small vocabulary this lets every row of a large matrix product be judged for the cost of a few.
func distinctInputs(observations []*observation) (distinct []*observation, indices []int) {
	known := map[string]int{}
	var key []byte
	for _, one := range observations {
		key = binary.LittleEndian.AppendUint32(key[:0], uint32(one.token))
		for _, x := range slices.Concat(slices.Concat(one.in...), one.routing.Weights) {
			key = binary.LittleEndian.AppendUint32(key, math.Float32bits(x))
		}
		for _, expert := range one.routing.Experts {
			key = binary.LittleEndian.AppendUint32(key, uint32(expert))
		}
		index, seen := known[string(key)]
		if !seen {
			index, distinct = len(distinct), append(distinct, one)
			known[string(key)] = index
		}
		indices = append(indices, index)
	}
	return distinct, indices
}

func (l *ledger) judgeRoute(op *device.Route) {
	distinct, indices := distinctInputs(l.observations)
	var in reference.Rows
	for _, one := range distinct {
		in = append(in, one.in[0])
	}
	routings := reference.Route(op, in)
	// A few experts may all score alike by chance, which makes rounding no smaller.
	usualSpread := 0.0
	for _, routing := range routings {
		usualSpread += deviation(routing.Scores) / float64(len(routings))
	}
	var pairs []pair
	for i, one := range l.observations {
		want, got := routings[indices[i]], one.routing
		spread := max(usualSpread, deviation(want.Scores))
		slack := func(expert int) float64 {
			if op.Gating == device.Softmax { // whose error grows with the gate
				return nearTie * max(spread, want.Gates[expert])
			}
			return nearTie * spread
		}
		var problems []string
		for _, contest := range reference.Contests(op, want.Scores, slack(int(want.Experts[len(want.Experts)-1]))) {
			rank := ranking{scores: contest.Scores, zerosTie: true, slack: slack}
			problems = append(problems, cmp.Or(rank.checkSet("expert", got.Experts, contest.Winners), rank.checkOrder(got.Experts)))
		}
		if !slices.Contains(problems, "") {
			l.fail(one, "%s; got %v, want %v", problems[0], got.Experts, want.Experts)
		}
		pairs = append(pairs, pair{one, got.Weights, reference.Weigh(op, want.Gates, got.Experts)})
	}
	l.compare("weights: ", pairs)
}

func (c *Checker) judgeSelect(index int, op *device.Select) {
	l := &c.ledgers[index]
	for _, h := range histories(index, l.observations) {
		for p, want := range reference.Select(op, h.input(0), h.cached(0), h.input(1)) {
			one := h.observed[p]
			if one == nil {
				continue
			}
			slack := nearTie * deviation(want.Scores)
			rank := ranking{scores: want.Scores, zerosTie: c.clearZeros, slack: func(int) float64 { return slack }}
			if problem := rank.checkSet("position", one.selection, want.Positions); problem != "" {
				l.fail(one, "%s", problem)
			}
		}
	}
}

func (c *Checker) judgeLatentAttention(index int, op *device.LatentAttention) {
	total := op.KeyUp.Stack
	heads := spreadOver(total, c.coverage.Heads)
	narrow := *op
	narrow.KeyUp, narrow.ValueUp = someOfStack(op.KeyUp, heads), someOfStack(op.ValueUp, heads)
	cut := func(row []float32) []float32 { return someParts(row, total, heads) }
	c.ledgers[index].compareSequences(index, func(h *history) reference.Rows {
		query, selections := h.input(0), make([]reference.Selection, len(h.observed))
		for p, one := range h.observed {
			if one != nil {
				query[p], selections[p].Positions = cut(query[p]), one.selection
			}
		}
		return reference.LatentAttention(&narrow, query, h.cached(0), selections)
	}, cut)
}

func someOfStack(m *device.Matrix, indices []int) *device.Matrix {
	some := &device.Matrix{Name: m.Name, Type: m.Type, Cols: m.Cols, Rows: m.Rows, Stack: len(indices)}
	size := m.Rows * m.RowBytes()
	some.Data = make([]byte, len(indices)*size)
	for i, index := range indices {
		m.ReadRows(some.Data[i*size:][:size], index*m.Rows)
	}
	return some
}

// someParts cuts a slice into equal parts, and joins those with the given ascending indices.
func someParts[T any](whole []T, parts int, indices []int) []T {
	if len(indices) == parts {
		return whole
	}
	size := len(whole) / parts
	some := make([]T, 0, size*len(indices))
	for _, i := range indices {
		some = append(some, whole[i*size:][:size]...)
	}
	return some
}

// compareSequences judges an attention. cut picks from the back end's row the values that attend computes.
func (l *ledger) compareSequences(index int, attend func(*history) reference.Rows, cut func([]float32) []float32) {
	want := map[*observation][]float32{}
	for _, h := range histories(index, l.observations) {
		for p, row := range attend(h) {
			if one := h.observed[p]; one != nil {
				want[one] = row
			}
		}
	}
	pairs := make([]pair, len(l.observations))
	for i, one := range l.observations {
		pairs[i] = pair{one, cut(one.got[0]), want[one]}
	}
	l.compare("", pairs)
}

// A history is one sequence from position 0, as one operation saw it.
type history struct {
	op        int
	positions []*position
	observed  []*observation // nil where the position is not to be judged
}

// histories deals the observations to as few sequences as hold them all.
func histories(op int, observations []*observation) []*history {
	pending := map[*position]*observation{}
	for _, one := range observations {
		pending[one.position] = one
	}
	var all []*history
	for _, one := range slices.Backward(observations) {
		if pending[one.position] == nil {
			continue
		}
		length := one.position.index + 1
		h := &history{op, make([]*position, length), make([]*observation, length)}
		for p := one.position; p != nil; p = p.previous {
			h.positions[p.index], h.observed[p.index] = p, pending[p]
			delete(pending, p)
		}
		all = append(all, h)
	}
	return all
}

// input returns one of the operation's inputs for each position that is judged, and nil for the rest.
func (h *history) input(which int) reference.Rows {
	rows := make(reference.Rows, len(h.observed))
	for p, one := range h.observed {
		if one != nil {
			rows[p] = one.in[which]
		}
	}
	return rows
}

// cached returns one of the operation's cached inputs for every position.
func (h *history) cached(which int) reference.Rows {
	rows := make(reference.Rows, len(h.positions))
	for p, position := range h.positions {
		rows[p] = position.cached[h.op][which]
	}
	return rows
}
