package doctor

import (
	"fmt"
	"maps"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
)

// tapRanks compares the ranks' copies of an operation's results, of which Values shows only rank 0's, and keeps their
// parts of a sum, of which it shows only the total.
func (o *observer) tapRanks(index int, ports device.Ports, taps parallel.RankTaps, seen []*observation) {
	op := o.program.Ops[index]
	for result, buffer := range slices.Concat(ports.Out, ports.Added) {
		copies, width := taps.Copies(buffer), o.program.Widths[buffer]
		if slices.ContainsFunc(copies[0], nonFinite) { // which is reported as such
			return
		}
		for _, rank := range slices.Sorted(maps.Keys(copies)) {
			if copies[0] == nil || slices.Equal(copies[rank], copies[0]) {
				continue
			}
			mine, first := slices.Collect(slices.Chunk(copies[rank], width)), slices.Collect(slices.Chunk(copies[0], width))
			if nmse := slices.Max(measure(mine, first, nil).rows); nmse > 2*productLimit {
				what := "the result"
				if project, ok := op.(*device.Project); ok {
					what = "the product with " + project.Projections[result].Matrix.Name
				} else if ports.Added != nil {
					what = "the sum over the ranks"
				}
				o.reject(index, &rank, "%s differs by %.1e between ranks 0 and %d, which must both have the same", what, nmse, rank)
				return
			}
		}
	}
	if ports.Added == nil {
		return
	}
	width := o.program.Widths[ports.Added[0]]
	for rank, rows := range taps.Parts() {
		for i, one := range seen {
			one.parts = append(one.parts, make([][]float32, max(0, rank+1-len(one.parts)))...)
			one.parts[rank] = slices.Clone(rows[i*width:][:width])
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
	for rank, values := range rows[0].parts {
		if values == nil {
			continue
		}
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
