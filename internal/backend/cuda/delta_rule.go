package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// chunksSuit says that the program has delta rules, and that none has a decay which would overflow in a chunk.
func chunksSuit(prog *program.Program) (suit bool) {
	for _, op := range prog.Ops {
		if rule, ok := op.(*program.DeltaRule); ok {
			if decay := rule.Decay; decay.ByChannel && (decay.LowerBound >= 0 || decay.LowerBound < kernels.LeastChunkedDecay) {
				return false
			}
			suit = true
		}
	}
	return suit
}

func (c *compiler) deltaRule(op *program.DeltaRule) {
	if max(op.KeyDim, op.ValueDim) > kernels.DeltaDim || op.KeyDim%4 != 0 || op.ValueDim%4 != 0 || op.Taps > kernels.DeltaTaps {
		c.refuse("its heads are %d by %d, with %d taps; they must be multiples of 4 up to %d, with up to %d", op.KeyDim, op.ValueDim, op.Taps, kernels.DeltaDim, kernels.DeltaTaps)
		return
	}
	convolution := func(of program.Convolution) kernels.Convolution {
		return kernels.Convolution{In: c.buffer(of.In).values, Weights: c.vector(of.Weights), Stride: int32(c.buffer(of.In).stride)}
	}
	type key struct{ deltaHeads, keyHeads int }
	s, decays, betas, gates := &c.slots, c.buffer(op.Decay.In), c.buffer(op.Beta), c.buffer(op.Gate)
	type scratch struct{ readers, operands driver.Address }
	own := shared(c, key{op.Heads, op.KeyHeads}, func() *scratch {
		return &scratch{driver.Allocate[int32](c.memory, cap(s.runs)*op.KeyHeads), c.memory.Reserve(op.Heads * cap(s.chunks) * kernels.ChunkOperandBytes)}
	})
	args := kernels.DeltaRuleArgs{
		Readers: own.readers, Operands: own.operands, State: c.slotRegion(0), InputRing: c.slotRegion(1), DecayRing: c.slotRegion(2),
		Convolutions: [3]kernels.Convolution{convolution(op.Query), convolution(op.Key), convolution(op.Value)},
		Decays:       decays.values, DecayBias: c.vector(op.Decay.Bias), DecayRates: c.vector(op.Decay.A), Betas: betas.values, Gates: gates.values, Norm: c.vector(op.Norm.Weight),
		DecayStride: int32(decays.stride), BetaStride: int32(betas.stride), GateStride: int32(gates.stride),
		KeyHeads: int32(op.KeyHeads), Group: int32(op.Group()), KeyDim: int32(op.KeyDim), ValueDim: int32(op.ValueDim), Taps: int32(op.Taps),
		Tiled: kernels.Flag(op.Tiled), ByChannel: kernels.Flag(op.Decay.ByChannel), SigmoidGate: kernels.Flag(op.SigmoidGate),
		LowerBound: op.Decay.LowerBound, Epsilon: op.Epsilon, Scale: op.Scale, NormEpsilon: op.Norm.Epsilon,
	}
	c.writeStaged(op.Out, func(to destination) {
		args.Out, args.OutStride = to.sink.Staged, to.sink.Stride
		c.add(func(l *launch.List, st *step) {
			args.Slots, args.Chunks, args.ChunkCount = st.slots, st.chunks, int32(len(s.chunks))
			byRun := launch.Grid{X: op.Heads, Y: len(s.runs), Threads: kernels.DeltaThreads}
			if len(s.chunks) > 0 {
				byChunk, chunked := launch.Grid{X: op.Heads, Y: len(s.chunks), Threads: kernels.DeltaThreads}, byRun
				chunked.Z, chunked.SharedBytes = kernels.CeilDiv(op.ValueDim, kernels.DeltaBlockColumns), kernels.DeltaChunksSharedBytes
				launch.AddKernel(l, kernels.PrepareDeltaChunks, byChunk, &args)
				launch.AddKernel(l, kernels.DeltaRuleChunks, chunked, &args)
				byChunk.Threads = 128
				launch.AddKernel(l, kernels.FinishDeltaChunks, byChunk, &args)
			}
			launch.AddKernel(l, kernels.DeltaRuleSteps, byRun, &args)
		})
	})
}
