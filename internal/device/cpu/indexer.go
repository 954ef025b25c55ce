package cpu

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// selection is what the latest Select chose.
type selection struct {
	topK      int
	positions []int32 // topK for each row, ascending; unset for a row that has no more positions than that
	broken    []bool  // for each row: a score was not finite, so attention must give NaN

	parts []shortlist // for each token and part of its positions, when threads share a token
}

func (s *selection) row(row int) []int32 { return s.positions[row*s.topK:][:s.topK] }

// An indexer scores positions a page at a time and keeps only the best, so its scratch does not grow with the context.
type indexer struct {
	*executor
	op                  *device.Select
	query, key, weights *buffer
	rope                *ropeTable
	keys                shelf
	topK                int
	parts               int // for each token
}

func (c *compiler) selectPositions(op *device.Select) func() {
	c.require(min(op.Heads, op.Dim, op.TopK) > 0, "it has %d heads of %d values and keeps %d positions", op.Heads, op.Dim, op.TopK)
	c.require(len(op.KeyNorm.Weight) == op.Dim && len(op.KeyNorm.Bias) == op.Dim, "its norm is not for keys of %d values", op.Dim)
	x := &indexer{
		executor: c.executor, op: op, topK: min(op.TopK, c.limits.Context), rope: c.rope(op.Rope, op.Dim), keys: c.addShelf(op.Dim),
		query: c.buffer(op.Query, op.Heads*op.Dim), key: c.buffer(op.Key, op.Dim), weights: c.buffer(op.Weights, op.Heads),
	}
	s := &c.selection
	if !c.selects {
		c.selects, s.parts = true, make([]shortlist, 4*len(c.workers))
	}
	need(&c.arena, &s.positions, c.maxRows*x.topK)
	need(&c.arena, &s.broken, c.maxRows)
	for i := range s.parts {
		need(&c.arena, &s.parts[i].room, shortlistRoom(x.topK))
	}
	for _, w := range c.workers {
		need(&c.arena, &w.best.room, shortlistRoom(x.topK))
		need(&c.arena, &w.input.floats, op.Heads*x.keys.width)
	}
	c.needRow(op.Dim)

	remember, whole, part, merge := c.overRows(x.remember), x.wholeTask, x.partTask, x.mergeTask
	return func() {
		s.topK = x.topK
		clear(s.broken[:x.rows])
		remember()
		if !slices.ContainsFunc(x.tokens[:x.rows], func(t token) bool { return t.position >= x.topK }) {
			return
		}
		if x.parts = len(s.parts) / x.rows; x.parts < 2 || len(x.workers) == 1 {
			x.pool.run(x.rows, whole)
			return
		}
		x.pool.run(x.rows*x.parts, part)
		x.pool.run(x.rows, merge)
	}
}

func (x *indexer) remember(w *worker, row int) {
	key, norm := w.row[:x.op.Dim], x.op.KeyNorm
	var sum float32
	for _, value := range x.key.row(row) {
		sum += value
	}
	mean := sum / float32(len(key))
	for i, value := range x.key.row(row) {
		key[i] = value - mean
	}
	x.normalise(key, key, norm.Weight, norm.Epsilon)
	x.kernels.addScaled(key, norm.Bias, 1)
	x.rope.rotate(key, row)
	x.write(x.keys, &x.tokens[row], key)
}

func (x *indexer) wholeTask(w *worker, row int) {
	if count := x.tokens[row].position + 1; count > x.topK {
		x.score(w, row, 0, count, &w.best)
		x.choose(row, &w.best)
	}
}

func (x *indexer) partTask(w *worker, task int) {
	row := task / x.parts
	if count := x.tokens[row].position + 1; count > x.topK {
		size := roundUp(ceilDiv(count, x.parts), device.PageSize)
		from := task % x.parts * size
		x.score(w, row, from, min(from+size, count), &x.selection.parts[task])
	}
}

func (x *indexer) mergeTask(w *worker, row int) {
	if x.tokens[row].position < x.topK {
		return
	}
	w.best.reset(x.topK)
	for i := range x.parts {
		w.best.absorb(&x.selection.parts[row*x.parts+i])
	}
	x.choose(row, &w.best)
}

func (x *indexer) choose(row int, best *shortlist) {
	best.positions(x.selection.row(row))
	x.selection.broken[row] = best.broken
}

// score fills best from a range of positions that starts a page. The scores' constant factor changes no rank.
func (x *indexer) score(w *worker, row, from, to int, best *shortlist) {
	best.reset(x.topK)
	w.input.cols = x.keys.width
	for head := range x.op.Heads {
		q := w.input.floatRow(head)
		clear(q[copy(q, x.query.row(row)[head*x.op.Dim:][:x.op.Dim]):])
		x.rope.rotate(q, row)
	}
	t, total := &x.tokens[row], &w.ups[0]
	for at := from; at < to; at += blockRows {
		w.block = cachedBlock(x.keys, x.cache.from(x.keys, t, at), min(blockRows, to-at))
		if at+blockRows < to {
			w.block.next = x.cache.from(x.keys, t, at+blockRows)
		}
		clear(total[:])
		for head := 0; head < x.op.Heads; head += blockTokens {
			heads := min(blockTokens, x.op.Heads-head)
			x.kernels.score(&w.product, &w.block, w.input.floats[head*w.input.cols:], w.sums[:heads])
			x.kernels.addRectified(total, w.sums, x.weights.row(row)[head:][:heads])
		}
		for i, score := range total[:w.block.rows] {
			best.broken = best.broken || !finite(score)
			best.offer(rank(score, at+i))
		}
	}
}
