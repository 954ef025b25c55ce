package cpu

import (
	"github.com/lucid/lucid/internal/program"
)

// savedHidden carries hidden rows from one step to the draft stage of a later one.
type savedHidden struct {
	buffer
	held   int
	wanted []int32 // by the running step
}

func (c *compiler) saveHidden(op *program.SaveHidden) func() {
	e, in := c.executor, c.buffer(op.In, anyWidth)
	c.require(e.saved.width == 0 || e.saved.width == in.width, "it has rows of %d values, and those saved %d", in.width, e.saved.width)
	c.norm(op.Norm, in.width)
	e.saved.width = in.width
	need(&c.arena, &e.saved.values, c.maxRows*in.width)
	store := e.overRows(func(_ *worker, row int) { e.normalise(e.saved.row(row), in.row(row), op.Norm.Weight, op.Norm.Epsilon) })
	return func() {
		store()
		e.saved.held = e.rows
	}
}

func (c *compiler) loadHidden(op *program.LoadHidden) func() {
	e, width := c.executor, c.saved.width
	c.require(len(c.steps) >= c.trunk && !c.kept, "it belongs in the draft stage, before the outputs are kept")
	embedding, out := c.buffer(op.Embedding, width), c.buffer(op.Out, op.Columns.Len())
	c.needRow(2 * width)
	c.norm(op.EmbeddingNorm, width)
	c.norm(op.StateNorm, width)
	return e.overRows(func(w *worker, row int) {
		e.normalise(w.row[:width], embedding.row(row), op.EmbeddingNorm.Weight, op.EmbeddingNorm.Epsilon)
		e.normalise(w.row[width:2*width], e.saved.row(int(e.saved.wanted[row])), op.StateNorm.Weight, op.StateNorm.Epsilon)
		copy(out.row(row), w.row[op.Columns.Start:])
	})
}
