package cuda

import (
	"math/bits"
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// stripeOf returns the positions whose state a rank's program keeps. The kernels need them to be the same for all its
// operations, which [compiler.compileOps] checks.
func stripeOf(prog *program.Program) program.Stripe {
	for _, op := range prog.Ops {
		for _, state := range program.PagedStates(op) {
			return state.Stripe.Of(1)
		}
	}
	return program.Stripe{}
}

func stripeArgs(s program.Stripe) kernels.Stripe {
	rows := max(s.Rows(), 1)
	return kernels.Stripe{
		Index: int32(s.Index), Degree: int32(max(s.Degree, 1)), PageRows: int32(s.Rows()), Reciprocal: uint32((1<<31 + rows - 1) / rows),
		RatioLog2: int32(bits.TrailingZeros(uint(max(s.Ratio, 1)))),
	}
}

// sizeGatheredBuffers makes every rank's part of an all-gather as long as the widest, since messages are.
func (c *compiler) sizeGatheredBuffers() {
	for _, op := range c.program.Ops {
		if gather, ok := op.(*program.Gather); ok {
			in := newBuffer(c.program.Width(gather.In), min(c.limits.Outputs, c.limits.Tokens))
			c.buffers[gather.In], in.stride = in, kernels.Stride(slices.Max(gather.Widths))
		}
	}
}

func (c *compiler) allReduce(op *program.Sum) {
	part := c.buffers[op.Part]
	if op.Idle {
		part = c.write(c.scratchBuffer("zeros", c.program.Width(op.Residual), 1), forms{staged: true}).buffer
	}
	collectives, in, to := c.collectives, c.input(part, nil), c.residual(op.Residual, op.Overwrite)
	sum := &collective.AllReduce{Part: in.Staged, Stride: part.stride, Width: part.width, To: to.sink}
	collectives.ReserveAllReduce(c.maxRows(), sum.Width)
	var sliced lowering
	if c.slicing.sums++; c.isSliced(c.index) {
		sliced = c.sliceSum(op.Residual, sum, to)
	}
	c.add(func(l *launch.List, st *step) {
		if sliced != nil && st.sliced {
			sliced(l, st)
		} else {
			collectives.LowerAllReduce(l, sum, st.rows)
		}
	})
}

func (c *compiler) allGather(op *program.Gather) {
	in, to, collectives := c.buffer(op.In), c.output(op.Out).sink, c.collectives
	if !c.current.onOutputs || to.Staged != 0 {
		c.refuse("only logits can be gathered")
		return
	}
	gather := &collective.AllGather{Part: in.values, Stride: in.stride, Widths: op.Widths, To: to}
	collectives.ReserveAllGather(gather, c.maxRows())
	c.add(func(l *launch.List, st *step) { collectives.LowerAllGather(l, gather, st.rows) })
}
