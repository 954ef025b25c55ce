package doctor

import (
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/reference"
)

// latentAttention follows the back end's own selection.
func (o oracle) latentAttention(op *device.LatentAttention, r *record) result {
	total := op.KeyUp.Stack
	heads := spread(total, o.heads)
	some := *op
	some.KeyUp, some.ValueUp, some.Sparse = someOfStack(op.KeyUp, heads...), someOfStack(op.ValueUp, heads...), true
	columnsOf := func(width int) (columns []int) {
		for _, head := range heads {
			for i := range width {
				columns = append(columns, head*width+i)
			}
		}
		return columns
	}
	queryColumns, cacheRounding := columnsOf(len(r.rows[0].in[0])/total), int8Blocks
	if o.fp8 {
		cacheRounding = float8
	}
	rows := bySequence(r, func(h history) reference.Rows {
		query, visible := h.input(0), make([]reference.Selection, len(h.observed))
		for position, one := range h.observed {
			if one == nil {
				continue
			}
			query[position] = pick(query[position], queryColumns)
			for s := range int32(position + 1) {
				if _, selected := slices.BinarySearch(one.selection, s); selected || !op.Sparse {
					visible[position].Positions = append(visible[position].Positions, int32(o.schedule.source(one.spot, int(s))))
				}
			}
		}
		return reference.LatentAttention(&some, o.round(query, int8Blocks), o.round(h.cached(0), cacheRounding), visible)
	})
	return result{rows: rows, columns: columnsOf(op.ValueUp.Rows), tensor: tensorNames(op.KeyUp, op.ValueUp)}
}

// groupedAttention gives the tokens after a jump a history of their own, made of the pages that their table repeats.
// The reference rotates each key for its place, so the key is first turned from there to where it was cached.
func (o oracle) groupedAttention(op *device.GroupedAttention, h history) reference.Rows {
	query, keys, values := o.round(h.input(0), bfloat16), o.round(h.cached(0), bfloat16), o.round(h.cached(1), bfloat16)
	far := o.schedule.far
	if far == 0 || len(query) <= far {
		return reference.GroupedAttention(op, query, keys, values)
	}
	near := slices.IndexFunc(keys, func(row []float32) bool { return len(row) == 0 })
	if near < 0 {
		near = far
	}
	rows := reference.GroupedAttention(op, query[:near], keys[:near], values[:near])
	clear(query[:near])
	bare := *op
	bare.KeyBias, bare.KeyNorm = nil, nil
	farKeys, farValues := make(reference.Rows, len(keys)), make(reference.Rows, len(keys))
	for position := range keys {
		source := o.schedule.source(spot{position: far}, position)
		farKeys[position], farValues[position] = turnedKey(op, keys[source], source-position), values[source]
	}
	return append(rows, reference.GroupedAttention(&bare, query, farKeys, farValues)[near:]...)
}

// turnedKey returns a row of keys with their bias and norm, rotated by so many positions.
func turnedKey(op *device.GroupedAttention, row []float32, positions int) []float32 {
	row = slices.Clone(row)
	for i, bias := range op.KeyBias {
		row[i] += bias
	}
	heads := reference.Normalise(op.KeyNorm, slices.Collect(slices.Chunk(row, op.Dim)))
	for i, frequency := range op.Rope.Frequencies {
		sin, cos := math.Sincos(float64(positions) * frequency)
		a, b := 2*i, 2*i+1
		if op.Rope.HalfSplit {
			a, b = i, i+len(op.Rope.Frequencies)
		}
		for _, head := range heads {
			x, y := float64(head[a]), float64(head[b])
			head[a], head[b] = float32(x*cos-y*sin), float32(x*sin+y*cos)
		}
	}
	return slices.Concat(heads...)
}

// scores returns the indexer's score of each position up to each observation's own.
func (o oracle) scores(op *device.Select, r *record) [][]float64 {
	return bySequence(r, func(h history) [][]float64 {
		keys, blank := o.round(h.cached(0), int8Blocks), make([]float32, op.Dim)
		for position, key := range keys {
			if key == nil {
				keys[position] = blank
			}
		}
		scores := make([][]float64, len(keys))
		for position, want := range reference.Select(op, o.round(h.input(0), int8Blocks), keys, h.input(1)) {
			for s := range want.Scores {
				scores[position] = append(scores[position], want.Scores[o.schedule.source(h.observed[position].spot, s)])
			}
		}
		return scores
	})
}

// A history is one sequence from position 0, as one operation saw it. Positions that were jumped over have no rows.
type history struct {
	*record
	sequence int
	observed []*observation // nil where the position is not judged
}

// bySequence returns, for each observation, what compute gives for its position in its sequence.
func bySequence[T any](r *record, compute func(history) []T) []T {
	results := make([]T, len(r.rows))
	for sequence := range 2 {
		h := history{record: r, sequence: sequence}
		for _, one := range r.rows { // whose positions ascend
			if one.sequence == sequence {
				h.observed = append(append(h.observed, make([]*observation, one.position-len(h.observed))...), one)
			}
		}
		if h.observed == nil {
			continue
		}
		byPosition := compute(h)
		for i, one := range r.rows {
			if one.sequence == sequence {
				results[i] = byPosition[one.position]
			}
		}
	}
	return results
}

func (h history) input(which int) reference.Rows {
	rows := make(reference.Rows, len(h.observed))
	for position, one := range h.observed {
		if one != nil {
			rows[position] = one.in[which]
		}
	}
	return rows
}

func (h history) cached(which int) reference.Rows {
	rows := make(reference.Rows, len(h.observed))
	for position := range rows {
		if cached := h.record.cached[spot{h.sequence, position}]; cached != nil {
			rows[position] = cached[which]
		}
	}
	return rows
}
