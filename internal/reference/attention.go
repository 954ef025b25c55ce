package reference

import (
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// A Selection is the positions that one token attends to. [LatentAttention] reads only Positions.
type Selection struct {
	Positions []int32 // ascending
	// Scores holds the indexer's score of every position up to the token's own. It tells a near-tie from a fault.
	Scores []float64
}

// Select returns the selection of each token of a sequence. A token whose row of query is nil is skipped: its row
// of weights is not read, and its selection is empty. Every row of key is needed.
func Select(op *device.Select, query, key, weights Rows) []Selection {
	keys := normalised(nil, key)
	for s, k := range keys {
		layerNorm(op.KeyNorm, k)
		turnAt(op.Rope, s).rotate(k)
	}
	scale := 1 / math.Sqrt(float64(op.Dim*op.Heads))
	out := make([]Selection, len(query))
	spread(len(query), func(t int) {
		if query[t] == nil {
			return
		}
		heads := rotatedHeads(op.Rope, t, query[t], op.Dim, 0)
		scores := make([]float64, t+1)
		for s, dots := range products(keys[:t+1], heads) {
			for j, dot := range dots {
				scores[s] += scale * float64(weights[t][j]) * max(dot, 0)
			}
		}
		positions := best(scores, op.TopK)
		slices.Sort(positions)
		out[t] = Selection{Positions: positions, Scores: scores}
	})
	return out
}

// LatentAttention returns the attention of each token of a sequence. A token whose row of query is nil is skipped,
// and its row of the result is nil. Every row of kv is needed. selection is read if the operation is sparse.
//
// The latent rows are expanded into each head's keys and values, at every position that some token attends to.
// That is most of the cost, so ask for all the tokens of a long sequence in one call.
func LatentAttention(op *device.LatentAttention, query, kv Rows, selection []Selection) Rows {
	nope, rank, width := op.KeyUp.Cols, op.KeyUp.Rows, op.ValueUp.Rows
	visible := causal(query)
	queries := make([][][]float64, len(query))
	for t, row := range query {
		if row == nil {
			continue
		}
		queries[t] = rotatedHeads(op.Rope, t, row, len(row)/op.KeyUp.Stack, nope)
		if op.Sparse {
			visible[t] = selection[t].Positions
		}
	}

	seen := union(visible, len(kv))
	latents, rotated := make([][]float64, len(seen)), make([][]float64, len(seen))
	for i, s := range seen {
		row := widen(kv[s])
		latents[i], rotated[i] = row[:rank], row[rank:]
		rmsNorm(op.LatentNorm, latents[i])
		turnAt(op.Rope, int(s)).rotate(rotated[i])
	}

	out := rowsLike(query, op.KeyUp.Stack*width)
	spread(op.KeyUp.Stack, func(head int) {
		// KeyUp is stored transposed, for back ends that apply it to the query.
		headKeys := products(latents, transposed(decoded(op.KeyUp, head, 0, rank)))
		headValues := products(latents, decoded(op.ValueUp, head, 0, width))
		keys, values := make([][]float64, len(kv)), make([][]float64, len(kv))
		for i, s := range seen {
			keys[s], values[s] = slices.Concat(headKeys[i], rotated[i]), headValues[i]
		}
		for t, heads := range queries {
			if heads != nil {
				attend(out[t][head*width:][:width], heads[head], keys, values, visible[t], op.Scale)
			}
		}
	})
	return out
}

// GroupedAttention returns the attention of each token of a sequence. A token whose row of query is nil is skipped,
// and its row of the result is nil. Every row of key and value is needed.
func GroupedAttention(op *device.GroupedAttention, query, key, value Rows) Rows {
	keys, values := make([][][]float64, op.KVHeads), make([][][]float64, op.KVHeads)
	heads := func(position int, row, bias []float32, norm *device.Norm, rotated bool) [][]float64 {
		wide, turn := widen(row), turnAt(op.Rope, position)
		for i := range min(len(wide), len(bias)) {
			wide[i] += float64(bias[i])
		}
		all := slices.Collect(slices.Chunk(wide, op.Dim))
		for _, head := range all {
			if norm != nil {
				rmsNorm(norm, head)
			}
			if rotated {
				turn.rotate(head)
			}
		}
		return all
	}
	for s := range key {
		v := heads(s, value[s], op.ValueBias, nil, false)
		for head, k := range heads(s, key[s], op.KeyBias, op.KeyNorm, true) {
			keys[head], values[head] = append(keys[head], k), append(values[head], v[head])
		}
	}
	visible, out := causal(query), rowsLike(query, op.Heads*op.Dim)
	spread(len(query), func(t int) {
		for head, q := range heads(t, query[t], op.QueryBias, op.QueryNorm, true) {
			group := head / (op.Heads / op.KVHeads)
			attend(out[t][head*op.Dim:][:op.Dim], q, keys[group], values[group], visible[t], op.Scale)
		}
	})
	return out
}

// attend sets out to one head's attention for one token.
func attend(out []float32, query []float64, keys, values [][]float64, positions []int32, scale float32) {
	shares := make([]float64, len(positions))
	for i, s := range positions {
		shares[i] = float64(scale) * dot(query, keys[s])
	}
	softmax(shares)
	sum := make([]float64, len(out))
	for i, s := range positions {
		addScaled(sum, shares[i], values[s])
	}
	for i, x := range sum {
		out[i] = float32(x)
	}
}

// causal returns the positions up to its own for each token that has a query.
func causal(query Rows) [][]int32 {
	all, visible := upTo(len(query)), make([][]int32, len(query))
	for t, row := range query {
		if row != nil {
			visible[t] = all[:t+1]
		}
	}
	return visible
}

// union returns the positions below length that are in any of the lists.
func union(lists [][]int32, length int) []int32 {
	listed := make([]bool, length)
	for _, list := range lists {
		for _, s := range list {
			listed[s] = true
		}
	}
	return slices.DeleteFunc(upTo(length), func(s int32) bool { return !listed[s] })
}

// rowsLike returns a row of the given width for each token that has a query.
func rowsLike(query Rows, width int) Rows {
	out := make(Rows, len(query))
	for t, row := range query {
		if row != nil {
			out[t] = make([]float32, width)
		}
	}
	return out
}

// rotatedHeads cuts a row into heads of dim values, and rotates those from offset on in each.
func rotatedHeads(rope *device.Rope, position int, row []float32, dim, offset int) [][]float64 {
	turn := turnAt(rope, position)
	heads := slices.Collect(slices.Chunk(widen(row), dim))
	for _, head := range heads {
		turn.rotate(head[offset:])
	}
	return heads
}

// A turn is the rotation of one position.
type turn struct {
	sines, cosines []float64
	halfSplit      bool
}

func turnAt(rope *device.Rope, position int) turn {
	pairs := len(rope.Frequencies)
	t := turn{make([]float64, pairs), make([]float64, pairs), rope.HalfSplit}
	for i, frequency := range rope.Frequencies {
		sin, cos := math.Sincos(float64(position) * frequency)
		t.sines[i], t.cosines[i] = sin*rope.Gain(), cos*rope.Gain()
	}
	return t
}

// rotate turns the first values of x.
func (t turn) rotate(x []float64) {
	for i, sin := range t.sines {
		a, b := 2*i, 2*i+1
		if t.halfSplit {
			a, b = i, i+len(t.sines)
		}
		cos := t.cosines[i]
		x[a], x[b] = x[a]*cos-x[b]*sin, x[a]*sin+x[b]*cos
	}
}
