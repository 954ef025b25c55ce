package cuda

import "github.com/lucid/lucid/internal/device"

// choiceInfo mirrors Choice in kernels/sample.cu.
type choiceInfo struct {
	chosen          device.Candidate
	score           float32
	rank, nonFinite int32
	top             [device.MaxTop]device.Candidate
}

func (c *compiler) sample(op *device.Sample) {
	if !c.current.onOutputs {
		c.refuse("the outputs were not kept before it")
	}
	k, logits := &c.backend.kernels, c.buffer(op.Logits)
	adjusted := shared(c, "adjusted logits", func() *address { return new(c.memory.reserve(sizeOf[float32](c.maxRows() * logits.stride))) })
	args := &samplingArgs{
		logits: logits.values, adjusted: *adjusted, sampled: c.sampled,
		stride: int32(logits.stride), vocabulary: int32(logits.width),
	}
	c.samples = true
	c.add(func(s *stream, st *step) {
		args.outputs = st.outputs
		k.sample.launch(s, grid{x: st.rows, threads: 1024}, args)
	})
}

// describeOutputs tells the sampler what to do, and where in the flight's pinned memory to answer.
func (e *executor) describeOutputs(f *flight, outputs []device.Output, infos []outputInfo) {
	needed := 0
	for i := range outputs {
		needed += len(outputs[i].Adjustments)
	}
	if needed > len(f.adjustments) {
		// Room for the worst case would be a vocabulary for each output. Doubling bounds what is left behind.
		f.adjustments = allocatePinned[device.Adjustment](e.memory, 2*needed)
		if e.team.meet(e.stream); e.stream.err != nil {
			return
		}
	}
	free, masks := f.adjustments, f.masks
	f.tops = f.tops[:0]
	for i := range outputs {
		output := &outputs[i]
		infos[i] = outputInfo{
			seed: output.Sampling.Seed, choice: addressOf(&f.answers[i]),
			temperature: output.Sampling.Temperature, topP: output.Sampling.TopP, minP: output.Sampling.MinP, topK: output.Sampling.TopK,
			top: int32(output.Top), score: -1, adjustmentCount: int32(len(output.Adjustments)),
		}
		if output.Scored {
			infos[i].score = output.Score
		}
		if len(output.Adjustments) > 0 {
			infos[i].adjustments = addressOf(&free[0])
			free = free[copy(free, output.Adjustments):]
		}
		if output.Allowed != nil {
			infos[i].allowed = addressOf(&masks[0])
			masks = masks[copy(masks, output.Allowed):]
		}
		f.tops = append(f.tops, output.Top)
	}
}

// collect reads the sampler's answers, once the step has ended.
func (f *flight) collect() []device.Choice {
	f.choices = f.choices[:0]
	for i, top := range f.tops {
		answer := &f.answers[i]
		choice := device.Choice{NonFinite: true}
		if answer.nonFinite == 0 {
			choice = device.Choice{Candidate: answer.chosen, Score: answer.score, Rank: answer.rank}
			if top > 0 {
				choice.Top = f.top[i*device.MaxTop:][:top:top]
				copy(choice.Top, answer.top[:])
			}
		}
		f.choices = append(f.choices, choice)
	}
	return f.choices
}
