package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

func (c *compiler) poolBlock(op *program.PoolBlock) {
	if op.Width() != kernels.PooledWidth {
		c.refuse("its keys are %d wide, not %d", op.Width(), kernels.PooledWidth)
		return
	}
	args := &kernels.PoolingArgs{Ring: c.slotRegion(0), Bias: c.vector(op.Bias), Ratio: int32(op.Ratio)}
	args.In, args.InStride = c.values(op.In)
	args.Gates, args.GateStride = c.values(op.Gate)
	if op.Norm != nil {
		args.NormWeight, args.NormBias, args.Epsilon = c.vector(op.Norm.Weight), c.vector(op.Norm.Bias), op.Norm.Epsilon
	}
	args.Sink = c.output(op.Out).sink
	s := &c.slots
	c.add(func(l *launch.List, st *step) {
		grid := launch.Grid{X: len(s.runs), Y: 1, Threads: 32 * kernels.PoolingWarps}
		if args.Slots = st.slots; !st.replayable {
			grid.Y = kernels.CeilDiv(st.rows, op.Ratio*kernels.PoolingWarps)
		}
		launch.AddKernel(l, kernels.PoolBlocks, grid, args)
	})
}

// expandBlocks adds the way from a selection of blocks to the rows that attention reads.
func (c *compiler) expandBlocks(s *selection) {
	args := &kernels.BlockExpansionArgs{
		Blocks: s.Keys, Rows: s.attended, Counts: s.Counts, Stripe: stripeArgs(c.stripe), TopK: int32(s.Width), Ratio: int32(s.Ratio), Room: int32(s.Positions()),
	}
	c.add(func(l *launch.List, st *step) {
		if args.Tokens, args.Tables = st.tokens, st.tables; st.selects {
			launch.AddKernel(l, kernels.ExpandBlocks, launch.Grid{X: st.rows, Threads: 512}, args)
		}
	})
}
