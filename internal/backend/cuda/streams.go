package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

func (c *compiler) spreadStreams(op *program.SpreadStreams) {
	c.addStreams(kernels.SpreadStreams, c.streamsOf(op.In, op.Streams, c.program.Width(op.In)), op.Out)
}

func (c *compiler) readStreams(op *program.ReadStreams) {
	args := c.streamsOf(op.In, op.Streams, c.program.Width(op.Out))
	if op.Gate != nil {
		args.Logits, args.LogitStride = c.values(op.Logits)
		args.Gate, args.Epsilon = c.affine(op.Gate), op.Epsilon
	}
	c.addStreams(kernels.ReadStreams, args, op.Out)
}

func (c *compiler) writeStreams(op *program.WriteStreams) {
	args := c.streamsOf(op.In, op.Streams, c.program.Width(op.Branch))
	args.Branch, args.BranchStride = c.values(op.Branch)
	args.Logits, args.LogitStride = c.values(op.Logits)
	args.Gate, args.Mix, args.Iterations, args.Epsilon = c.affine(&op.Gate), c.affine(&op.Mix), int32(op.Iterations), op.Epsilon
	c.addStreams(kernels.WriteStreams, args, op.Out)
}

func (c *compiler) streamsOf(in program.Buffer, streams, width int) *kernels.StreamsArgs {
	if streams > kernels.MaxStreams {
		c.refuse("its residual has %d streams, and the most is %d", streams, kernels.MaxStreams)
	}
	args := &kernels.StreamsArgs{Streams: int32(streams), Width: int32(width)}
	args.In, args.InStride = c.values(in)
	return args
}

func (c *compiler) affine(a *program.Affine) kernels.Affine {
	return kernels.Affine{Bias: c.vector(a.Bias), First: int32(a.First), Scale: a.Scale}
}

func (c *compiler) addStreams(kernel kernels.Kernel[kernels.StreamsArgs], args *kernels.StreamsArgs, out program.Buffer) {
	want := c.wanted(out)
	if args.Width%kernels.TileRows != 0 { // Sums of squares would span two streams.
		want = forms{values: true}
	}
	args.Sink = c.write(c.buffer(out), want).sink
	c.add(func(l *launch.List, st *step) { launch.AddKernel(l, kernel, launch.RowGrid(st.rows, args.Width), args) })
}
