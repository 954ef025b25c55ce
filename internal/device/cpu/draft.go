package cpu

import "github.com/lucid/lucid/internal/device"

// states carry hidden rows from one step to the draft stage of a later one.
type states struct {
	buffer
	held   int
	wanted []int32 // by the running step
}

func (c *compiler) remember(op *device.Remember) func() {
	e, in := c.executor, c.buffer(op.In, anyWidth)
	c.require(e.states.width == 0 || e.states.width == in.width, "it has rows of %d values, and the states %d", in.width, e.states.width)
	c.norm(op.Norm, in.width)
	e.states.width = in.width
	need(&c.arena, &e.states.values, c.maxRows*in.width)
	store := e.overRows(func(_ *worker, row int) { e.normalise(e.states.row(row), in.row(row), op.Norm.Weight, op.Norm.Epsilon) })
	return func() {
		store()
		e.states.held = e.rows
	}
}

func (c *compiler) recall(op *device.Recall) func() {
	e, width := c.executor, c.states.width
	c.require(len(c.steps) >= c.trunk && !c.kept, "it belongs in the draft stage, before the outputs are kept")
	embedding, out := c.buffer(op.Embedding, width), c.buffer(op.Out, 2*width)
	c.norm(op.EmbeddingNorm, width)
	c.norm(op.StateNorm, width)
	return e.overRows(func(_ *worker, row int) {
		e.normalise(out.row(row)[:width], embedding.row(row), op.EmbeddingNorm.Weight, op.EmbeddingNorm.Epsilon)
		e.normalise(out.row(row)[width:], e.states.row(int(e.states.wanted[row])), op.StateNorm.Weight, op.StateNorm.Epsilon)
	})
}
