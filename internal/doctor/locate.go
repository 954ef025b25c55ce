package doctor

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// A tape is the steps of the trunk by which one side of a pair ran a text. In each the text is the last sequence.
type tape []device.Batch

// A recorder is an executor that keeps a tape of the steps that it is given.
type recorder struct {
	device.Executor
	tape tape
}

func (r *recorder) record(batch *device.Batch) {
	if batch.Drafts() {
		return
	}
	own := device.Batch{Tokens: slices.Clone(batch.Tokens), Sequences: slices.Clone(batch.Sequences), Outputs: slices.Clone(batch.Outputs)}
	for i := range own.Sequences {
		own.Sequences[i].Pages = slices.Clone(own.Sequences[i].Pages)
	}
	r.tape = append(r.tape, own)
}

func (r *recorder) Submit(batch *device.Batch) error {
	r.record(batch)
	return r.Executor.Submit(batch)
}

func (r *recorder) Trace(batch *device.Batch, visit func(int, device.Taps) error) ([]device.Choice, error) {
	r.record(batch)
	return r.Executor.Trace(batch, visit)
}

// spell puts the text's own tokens in place of those that the engine took from an earlier step.
func (t tape) spell(text []int32) tape {
	for _, batch := range t {
		own := batch.Sequences[len(batch.Sequences)-1]
		tokens := batch.Tokens[len(batch.Tokens)-own.Count:]
		for i := range tokens {
			if tokens[i] < 0 {
				tokens[i] = text[min(own.Position+i, len(text)-1)]
			}
		}
	}
	return t
}

// A sketch folds a row into a few sums, whose squared distance from another's estimates that of the rows.
type sketch [16]float32

func sketchOf(row []float32) (s sketch) {
	for i, x := range row {
		const golden = 0x9e3779b9
		if hash := uint32(i) * golden; hash>>27&1 == 1 {
			s[hash>>28] += x
		} else {
			s[hash>>28] -= x
		}
	}
	return s
}

// A site is one result of an operation, for one token at one position.
type site struct {
	result, position int
	token            int32
}

// sketches hold what each operation of the trunk made of a text.
type sketches []map[site]sketch

// sketchStep traces a step, and adds the rows of its last sequence at the positions that keep accepts.
func (e *exam) sketchStep(all sketches, batch *device.Batch, keep func(position int) bool) ([]device.Choice, error) {
	program, own := e.Model.Program, batch.Sequences[len(batch.Sequences)-1]
	tokens := spread(len(batch.Tokens), len(batch.Tokens)) // that the buffers' rows belong to
	return e.Executor.Trace(batch, func(index int, taps device.Taps) error {
		op := program.Ops[index]
		if _, keeps := op.(*device.KeepOutputs); keeps {
			tokens = nil
			for _, output := range batch.Outputs {
				tokens = append(tokens, output.Token)
			}
		}
		if all[index] == nil {
			all[index] = map[site]sketch{}
		}
		for result, rows := range tappedRows(program, op, taps, len(tokens)) {
			for row, token := range tokens[:len(rows)] {
				if position := own.Position + own.Count - len(batch.Tokens) + token; position >= own.Position && keep(position) {
					all[index][site{result, position, batch.Tokens[token]}] = sketchOf(rows[row])
				}
			}
		}
		return e.ctx.Err()
	})
}

// tappedRows returns the rows of each of an operation's results. Those of a choice say how much each candidate got.
func tappedRows(program *device.Program, op device.Op, taps device.Taps, height int) (results [][][]float32) {
	if height == 0 {
		return nil
	}
	switch op := op.(type) {
	case *device.Route:
		experts, weights := taps.Routing()
		rows := make([]float32, height*op.Router.Rows)
		for i, expert := range experts[:height*op.Used] {
			rows[i/op.Used*op.Router.Rows+int(expert)] = weights[i]
		}
		return append(results, slices.Collect(slices.Chunk(rows, op.Router.Rows)))
	case *device.Select:
		var rows [][]float32
		for _, positions := range taps.Selection() {
			row := make([]float32, slices.Max(positions)+1)
			for _, position := range positions {
				row[position] = 1
			}
			rows = append(rows, row)
		}
		return append(results, rows)
	}
	ports := device.PortsOf(op)
	for _, buffer := range slices.Concat(ports.Out, ports.Added) {
		results = append(results, slices.Collect(slices.Chunk(taps.Values(buffer), program.Widths[buffer])))
	}
	return results
}

// A replay is a tape that was run again, and then followed by probes: traced tokens that read the cache which it left.
type replay struct {
	logprobs     []float64
	rows, probes sketches
}

func (e *exam) replay(t tape, traced bool, keep func(position int) bool) (*replay, error) {
	const probes = 6
	r := &replay{rows: make(sketches, e.Model.Program.Trunk()), probes: make(sketches, e.Model.Program.Trunk())}
	for i := range t {
		run := func() ([]device.Choice, error) { return e.scorer().step(&t[i], false) }
		if traced {
			run = func() ([]device.Choice, error) { return e.sketchStep(r.rows, &t[i], keep) }
		}
		choices, err := run()
		if err != nil {
			return nil, err
		}
		for _, choice := range choices {
			r.logprobs = append(r.logprobs, float64(choice.Logprob))
		}
	}
	sequences := t[len(t)-1].Sequences
	last := sequences[len(sequences)-1]
	last.Position, last.Count = last.Position+last.Count-1, 1
	for _, token := range e.proseOf(probes) {
		probe := device.Batch{Tokens: []int32{token}, Sequences: []device.Sequence{last}}
		if _, err := e.sketchStep(r.probes, &probe, func(int) bool { return true }); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// firstDeparture returns the first operation whose rows differ far more than those of any before it, or -1. Where the
// bits need not be the same, rounding adds up slowly, and turns a few near-ties.
func firstDeparture(a, b sketches, program *device.Program, exact bool) (op int, size float64) {
	const jump, leastExact, leastRounded = 20, 1e-9, 1e-3
	before := 0.0
	for index := range a {
		var errs []float64
		for at, mine := range a[index] {
			if theirs, both := b[index][at]; both {
				errs = append(errs, distance(mine, theirs))
			}
		}
		if len(errs) == 0 {
			continue
		}
		slices.Sort(errs)
		if worst := errs[len(errs)-1]; exact && worst > leastExact {
			return index, worst
		}
		switch program.Ops[index].(type) {
		case *device.Route, *device.Select:
		default:
			if size = errs[len(errs)*9/10]; size > leastRounded+jump*before {
				return index, size
			}
			before = max(before, size)
		}
	}
	return -1, 0
}

func distance(a, b sketch) float64 {
	var gap, size float64
	for i := range a {
		x, y := float64(a[i]), float64(b[i])
		gap, size = gap+(x-y)*(x-y), size+(x*x+y*y)/2
	}
	if math.IsNaN(gap) {
		return math.Inf(1)
	}
	return gap / cmp.Or(size, 1)
}

// locate gives a place to the failure of a pair, if running its two sides again shows one.
//
// A side whose submitted steps differ from their traces has a fault that no tap sees, but the cache keeps a record of
// each layer's input. Otherwise the two sides' traces part at the faulty operation.
func (e *exam) locate(check Check, suspect, other tape) Check {
	const spreadPositions = 96
	if check.Status != Fail || check.Place != (Place{}) || len(suspect) == 0 || len(other) == 0 {
		return check
	}
	last := suspect[len(suspect)-1].Sequences
	end := last[len(last)-1].Position + last[len(last)-1].Count
	kept := spread(end, spreadPositions)
	keep := func(position int) bool { return position >= end-pairTokens || slices.Contains(kept, position) }
	program, limit := e.Model.Program, exactLimit
	if e.moving() {
		limit = roundedLimit
	}
	var traces []*replay
	for _, t := range []tape{suspect, other} {
		submitted, err := e.replay(t, false, nil)
		if err != nil {
			return check
		}
		traced, err := e.replay(t, true, keep)
		if err != nil {
			return check
		}
		if !slices.EqualFunc(submitted.logprobs, traced.logprobs, func(a, b float64) bool { return math.Abs(a-b) <= limit }) {
			reader, _ := firstDeparture(submitted.probes, traced.probes, program, !e.moving())
			return placeByCache(check, program, reader)
		}
		traces = append(traces, traced)
	}
	if index, size := firstDeparture(traces[0].rows, traces[1].rows, program, e.exact()); index >= 0 {
		check.Place = placeOf(program.Ops[index])
		check.Place.Kernel = e.kernelOf(index, nil, &suspect[len(suspect)-1])
		check.Detail += fmt.Sprintf("; when both are traced, this operation is the first whose results differ, by %.1e", size)
	}
	return check
}

// placeByCache names the layer that ends where the cache first differs. reader is the operation that found that, or -1.
func placeByCache(check Check, program *device.Program, reader int) Check {
	check.Detail += "; only submitted steps have the fault, and no trace"
	layer := 0
	if reader < 0 {
		for _, op := range program.Ops[:program.Trunk()] {
			layer = max(layer, op.Where().Layer)
		}
		check.Detail += fmt.Sprintf(". They leave the same cache, so it lies between the attention of layer %d and the logits", layer)
	} else if first := program.Ops[reader].Where().Layer; first > 0 {
		layer = first - 1
		check.Detail += fmt.Sprintf(". Their cache first differs in layer %d, so it lies between the attention of layers %[2]d and %[1]d", first, layer)
	} else {
		check.Detail += ". Their cache differs in layer 0, so it lies in the step's tokens, positions or pages, or in that layer"
	}
	check.Place.Layer = &layer
	return check
}
