package cuda

import "github.com/lucid/lucid/internal/device"

// sizeDraftBuffers gives a row for each token to the buffers that the draft stage needs so, since the trunk may use
// them first for its outputs alone.
func (c *compiler) sizeDraftBuffers() {
	for _, op := range c.program.Ops[c.trunk:] {
		if _, keeps := op.(*device.KeepOutputs); keeps {
			return
		}
		for _, a := range accesses(op) {
			c.buffer(a.buffer)
		}
	}
}

func (c *compiler) states(width int) *buffer {
	states := shared(c, "states", func() *buffer { return newBuffer(width, c.limits.Tokens) })
	if width != states.width || width%16 != 0 {
		c.refuse("its rows are %d wide, which is not the states' %d or no multiple of 16", width, states.width)
	}
	return states
}

func (c *compiler) normalised(from *buffer, norm *device.Norm) normalisedPart {
	return normalisedPart{values: from.values, weights: c.vector(norm.Weight), stride: int32(from.stride), epsilon: norm.Epsilon}
}

func (c *compiler) remember(op *device.Remember) {
	k, in := &c.backend.kernels, c.buffer(op.In)
	args := &normalisationArgs{sink: c.write(c.states(in.width), forms{values: true}).sink, width: int32(in.width)}
	args.parts[0], c.current.remembers = c.normalised(in, op.Norm), true
	c.add(func(s *stream, st *step) { k.normaliseRows.launch(s, grid{x: st.rows, threads: 1024}, args) })
}

func (c *compiler) recall(op *device.Recall) {
	k, embedding := &c.backend.kernels, c.buffer(op.Embedding)
	states := c.states(embedding.width)
	if c.index < c.trunk || c.current.onOutputs || states.values == 0 {
		c.refuse("it belongs in the draft stage of a trunk that leaves states, before the outputs are kept")
	}
	args := &normalisationArgs{
		parts: [2]normalisedPart{c.normalised(embedding, op.EmbeddingNorm), c.normalised(states, op.StateNorm)},
		sink:  c.output(op.Out).sink, width: int32(embedding.width),
	}
	c.add(func(s *stream, st *step) {
		args.parts[1].rows = st.states
		k.normaliseRows.launch(s, grid{x: st.rows, y: 2, threads: 1024}, args)
	})
}

// stage returns the indices of the operations that the current step runs.
func (e *executor) stage() (first, end int) {
	if e.step.drafts {
		return e.trunk, len(e.ops)
	}
	return 0, e.trunk
}

// statesLeft returns the number of states that the current step leaves.
func (e *executor) statesLeft() (states int) {
	first, end := e.stage()
	for i := first; i < end; i++ {
		if e.ops[i].remembers {
			states = e.rowsOf(i)
		}
	}
	return states
}
