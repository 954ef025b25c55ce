package cpu

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// The operations that join the ranks of a model that is cut by tensor parallelism.

// sumOverRanks leaves the values as they are if the rank runs alone.
func (e *executor) sumOverRanks(values []float32) {
	if e.group != nil {
		e.broken = e.group.Sum(values)
	}
}

func (c *compiler) sum(op *device.Sum) func() {
	e, residual := c.executor, c.buffer(op.Residual, anyWidth)
	part := c.buffer(op.Part, residual.width)
	c.require(op.Part != op.Residual, "its part and its residual are one buffer")
	finish := e.overRows(func(_ *worker, row int) {
		if op.Overwrite {
			copy(residual.row(row), part.row(row))
		} else {
			e.kernels.addScaled(residual.row(row), part.row(row), 1)
		}
	})
	return func() {
		values := part.values[:e.rows*part.width]
		if op.Idle {
			clear(values)
		}
		e.sumOverRanks(values)
		finish()
	}
}

// gather is a sum in which each rank has zeros in the others' columns.
func (c *compiler) gather(op *device.Gather) func() {
	if c.require(op.Rank >= 0 && op.Rank < len(op.Widths) && slices.Min(op.Widths) > 0 && op.In != op.Out,
		"rank %d cannot gather the widths %v from buffer %d to %d", op.Rank, op.Widths, op.In, op.Out); c.err != nil {
		return nil
	}
	first, total := 0, 0
	for rank, width := range op.Widths {
		if rank == op.Rank {
			first = total
		}
		total += width
	}
	e, in, out := c.executor, c.buffer(op.In, op.Widths[op.Rank]), c.buffer(op.Out, total)
	spread := e.overRows(func(_ *worker, row int) {
		clear(out.row(row))
		copy(out.row(row)[first:], in.row(row))
	})
	return func() {
		spread()
		e.sumOverRanks(out.values[:e.rows*total])
	}
}

// Beats changes with every task, which tells a slow step from one that hangs.
func (e *executor) Beats() uint64 { return e.pool.beats() }
