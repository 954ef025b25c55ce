package cuda

import (
	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

func (c *compiler) sample(op *program.Sample) {
	if !c.current.onOutputs {
		c.refuse("the outputs were not kept before it")
	}
	logits := c.buffer(op.Logits)
	adjusted := shared(c, "adjusted logits", func() *driver.Address {
		return new(c.memory.Reserve(driver.SizeOf[float32](c.maxRows() * logits.stride)))
	})
	surveys := shared(c, "surveys of logits", func() *driver.Address {
		return new(driver.Allocate[kernels.Survey](c.memory, c.maxRows()*kernels.SurveyParts))
	})
	args := &kernels.SamplingArgs{
		Logits: logits.values, Adjusted: *adjusted, Surveys: *surveys, Sampled: c.sampled,
		Stride: int32(logits.stride), Vocabulary: int32(logits.width),
	}
	c.samples = true
	c.add(func(l *launch.List, st *step) {
		args.Outputs = st.outputs
		launch.AddKernel(l, kernels.SurveyLogits, launch.Grid{X: st.rows, Y: kernels.SurveyParts, Threads: kernels.SurveyThreads}, args)
		launch.AddKernel(l, kernels.Sample, launch.Grid{X: st.rows, Threads: 1024}, args)
	})
}

// describeOutputs tells the sampler what to do, and where in the flight's pinned memory to answer.
func (e *executor) describeOutputs(f *flight, outputs []backend.Output, infos []kernels.Output) {
	needed := 0
	for i := range outputs {
		needed += len(outputs[i].Adjustments)
	}
	if needed > len(f.adjustments) {
		// Room for the worst case would be a vocabulary for each output. Doubling bounds what is left behind.
		f.adjustments = driver.AllocatePinned[kernels.Adjustment](e.memory, 2*needed)
		if e.collectives.Barrier(); e.stream.Err != nil {
			return
		}
	}
	free, masks := f.adjustments, f.masks
	for i := range outputs {
		output := &outputs[i]
		infos[i] = kernels.Output{
			Seed: output.Sampling.Seed, Choice: driver.AddressOf(&f.answers[i]),
			Temperature: output.Sampling.Temperature, TopP: output.Sampling.TopP, MinP: output.Sampling.MinP, TopK: output.Sampling.TopK,
			Top: int32(output.Top), Score: -1, AdjustmentCount: int32(len(output.Adjustments)),
		}
		if output.Scored {
			infos[i].Score = output.Score
		}
		if len(output.Adjustments) > 0 {
			infos[i].Adjustments = driver.AddressOf(&free[0])
			for j, adjustment := range output.Adjustments {
				free[j] = kernels.Adjustment(adjustment)
			}
			free = free[len(output.Adjustments):]
		}
		if output.Allowed != nil {
			infos[i].Allowed = driver.AddressOf(&masks[0])
			masks = masks[copy(masks, output.Allowed):]
		}
		f.tops = append(f.tops, output.Top)
	}
}

// collect reads the sampler's answers, once the step has ended.
func (f *flight) collect() []backend.Choice {
	f.choices = f.choices[:0]
	for i, top := range f.tops {
		answer := &f.answers[i]
		choice := backend.Choice{NonFinite: true}
		if answer.NonFinite == 0 {
			choice = backend.Choice{Candidate: backend.Candidate(answer.Chosen), Score: answer.Score, Rank: answer.Rank}
			if top > 0 {
				choice.Top = f.top[i*backend.MaxTop:][:top:top]
				for j := range choice.Top {
					choice.Top[j] = backend.Candidate(answer.Top[j])
				}
			}
		}
		f.choices = append(f.choices, choice)
	}
	return f.choices
}
