package doctor

import (
	"fmt"
	"maps"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
	"github.com/lucid/lucid/internal/reference"
)

// A rankWatch follows each rank's own operations through one traced step, whose taps show only rank 0's copy of a
// replicated value and only the total of a sum. It shares nothing with the observer, which may be running at the time.
type rankWatch struct {
	program *device.Program
	shares  []*parallel.Share
	step    *step

	// These hold the judged rows, by the whole program's operation.
	parts  map[int]map[int]reference.Rows // and then by rank
	copies map[value]replica
	// first is the earliest value on which ranks differ, rank the higher of two that do, and problem says how.
	first   value
	rank    int
	problem string
}

// A value is a result of an operation that every rank should have.
type value struct {
	op   int
	name string
}

// A replica is one rank's copy of a value.
type replica struct {
	rank int
	rows reference.Rows
}

func newRankWatch(program *device.Program, shares []*parallel.Share, s *step) *rankWatch {
	return &rankWatch{program: program, shares: shares, step: s, parts: map[int]map[int]reference.Rows{}, copies: map[value]replica{}}
}

// observe is a [parallel.Executor.Observe].
func (w *rankWatch) observe(rank, index int, taps device.Taps) error {
	share := w.shares[rank]
	op, origin := share.Program.Ops[index], share.Origins[index]
	read := func(buffer device.Buffer) (rows reference.Rows) {
		values, width := taps.Values(buffer), share.Program.Widths[buffer]
		for row, output := range w.step.batch.Outputs {
			if len(values) == len(w.step.spots)*width { // the other tokens' rows have not been dropped yet
				row = output.Token
			}
			rows = append(rows, slices.Clone(values[row*width:][:width]))
		}
		return rows
	}
	switch op := op.(type) {
	case *device.Sum:
		w.compare(value{origin, "the sum over the ranks"}, replica{rank, read(op.Residual)})
	case *device.Gather:
		w.compare(value{origin, "the gathered result"}, replica{rank, read(op.Out)})
	case *device.Project:
		for _, own := range op.Projections {
			if slices.ContainsFunc(device.Matrices(w.program.Ops[origin]), func(whole *device.Matrix) bool {
				return own.Matrix.Name == whole.Name && own.Matrix.Rows == whole.Rows
			}) {
				w.compare(value{origin, "the product with " + own.Matrix.Name}, replica{rank, read(own.Out)})
			}
		}
	default:
		if added := device.PortsOf(op).Added; added != nil && index+1 < len(share.Origins) && share.Origins[index+1] == origin {
			if w.parts[origin] == nil {
				w.parts[origin] = map[int]reference.Rows{}
			}
			w.parts[origin][rank] = read(added[0])
		}
	}
	return nil
}

func (w *rankWatch) compare(v value, mine replica) {
	other, seen := w.copies[v]
	if !seen {
		w.copies[v] = mine
		return
	}
	if mine.rank < other.rank {
		mine, other = other, mine
	}
	if w.problem != "" || slices.ContainsFunc(slices.Concat(other.rows...), nonFinite) { // which the observer reports
		return
	}
	if nmse := slices.Max(measure(mine.rows, other.rows, nil).rows); nmse > 2*productLimit {
		w.first, w.rank = v, mine.rank
		w.problem = fmt.Sprintf("%s differs by %.1e between ranks %d and %d, which must both have the same", v.name, nmse, other.rank, mine.rank)
	}
}

// tell passes on what was seen, once the step has ended.
func (w *rankWatch) tell(o *observer) {
	if w.problem != "" {
		o.reject(w.first.op, &w.rank, "%s", w.problem)
	}
	for op, parts := range w.parts {
		row := 0
		for _, one := range o.records[op].rows {
			if one.step != w.step {
				continue
			}
			one.parts = map[int][]float32{}
			for rank, rows := range parts {
				one.parts[rank] = rows[row]
			}
			row++
		}
	}
}

// blameRank returns the rank behind an operation's fault, if it is one alone, and what more is known.
func (o oracle) blameRank(shares []*parallel.Share, index int, whole device.Op, f finding) (*int, string) {
	if len(f.bad) > 0 && f.bad[0].parts != nil {
		return o.blamePart(shares, index, whole, f.bad)
	}
	if _, embeds := whole.(*device.Embed); embeds {
		token := int(f.bad[0].token)
		for _, share := range shares {
			if own, has := ownOp(share, index).(*device.Embed); has && token >= own.First && token < own.First+own.Table.Rows {
				return &share.Rank, fmt.Sprintf("; token %d is in this rank's part of the table", token)
			}
		}
	}
	// The result is cut by columns, or is replicated, and then rank 0's copy was judged.
	if results := device.PortsOf(whole).Out; f.column >= 0 && f.result < len(results) {
		for _, share := range shares {
			if columns := share.Columns(index, results[f.result]); f.column >= columns.Start && f.column < columns.End {
				return &share.Rank, fmt.Sprintf("; the worst value, number %d, is this rank's", f.column)
			}
		}
	}
	return nil, ""
}

// blamePart judges each rank's part of a sum by itself.
func (o oracle) blamePart(shares []*parallel.Share, index int, whole device.Op, rows []*observation) (*int, string) {
	var wrong []int
	for _, rank := range slices.Sorted(maps.Keys(rows[0].parts)) {
		own, r := ownOp(shares[rank], index), &record{}
		for _, one := range rows {
			part := *one
			part.got, part.grain = [][]float32{one.parts[rank]}, nil
			if add, isCut := whole.(*device.ProjectAdd); isCut {
				columns := shares[rank].Columns(index, add.In)
				part.in = [][]float32{one.in[0][columns.Start:columns.End]}
			}
			r.rows = append(r.rows, &part)
		}
		if o.judge(own, r).fault != "" {
			wrong = append(wrong, rank)
		}
	}
	switch len(wrong) {
	case 0:
		return nil, "; each rank's part is right, so the sum over the ranks is wrong"
	case 1:
		return &wrong[0], "; only this rank's part of the sum is wrong"
	}
	return nil, fmt.Sprintf("; the parts of ranks %v are wrong", wrong)
}

// ownOp returns a rank's part of one of the whole program's operations, or nil if it has none.
func ownOp(share *parallel.Share, index int) device.Op {
	i, found := slices.BinarySearch(share.Origins, index)
	if !found {
		return nil
	}
	if _, idle := share.Program.Ops[i].(*device.Sum); idle {
		return nil
	}
	return share.Program.Ops[i]
}
