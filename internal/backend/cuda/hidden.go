package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// hiddenRows returns the rows that one step saves for the draft stage of the next.
func (c *compiler) hiddenRows(width int) *buffer {
	saved := shared(c, "hidden rows", func() *buffer { return newBuffer(width, c.limits.Tokens) })
	if width != saved.width || width%16 != 0 {
		c.refuse("its rows are %d wide, which is not the saved rows' %d or no multiple of 16", width, saved.width)
	}
	return saved
}

func (c *compiler) normalised(from *buffer, norm *program.Norm) kernels.NormalisedPart {
	return kernels.NormalisedPart{Values: from.values, Weights: c.vector(norm.Weight), Stride: int32(from.stride), Epsilon: norm.Epsilon}
}

func (c *compiler) saveHidden(op *program.SaveHidden) {
	in := c.buffer(op.In)
	args := &kernels.NormalisationArgs{Sink: c.write(c.hiddenRows(in.width), forms{values: true}).sink, Width: int32(in.width), End: int32(in.width)}
	args.Parts[0], c.current.savesHidden = c.normalised(in, op.Norm), true
	c.add(func(l *launch.List, st *step) {
		launch.AddKernel(l, kernels.NormaliseRows, launch.Grid{X: st.rows, Threads: 1024}, args)
	})
}

func (c *compiler) loadHidden(op *program.LoadHidden) {
	embedding := c.buffer(op.Embedding)
	saved := c.hiddenRows(embedding.width)
	if c.index < c.trunk || c.current.onOutputs || saved.values == 0 {
		c.refuse("it belongs in the draft stage of a trunk that saves hidden rows, before the outputs are kept")
	}
	args := &kernels.NormalisationArgs{
		Parts: [2]kernels.NormalisedPart{c.normalised(embedding, op.EmbeddingNorm), c.normalised(saved, op.StateNorm)},
		Sink:  c.output(op.Out).sink, Width: int32(embedding.width), First: int32(op.Columns.Start), End: int32(op.Columns.End),
	}
	c.add(func(l *launch.List, st *step) {
		args.Parts[1].Rows = st.hiddenRows
		launch.AddKernel(l, kernels.NormaliseRows, launch.Grid{X: st.rows, Y: 2, Threads: 1024}, args)
	})
}
