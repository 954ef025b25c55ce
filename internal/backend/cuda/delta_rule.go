package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// chunksSuit says that no delta rule of the program has a decay which would overflow in a chunk.
func chunksSuit(prog *program.Program) bool {
	return !slices.ContainsFunc(prog.Ops, func(op program.Op) bool {
		rule, ok := op.(*program.DeltaRule)
		return ok && rule.Decay.ByChannel && (rule.Decay.LowerBound >= 0 || rule.Decay.LowerBound < kernels.LeastChunkedDecay)
	})
}

// A deltaPrompt is a form of the delta rule for long runs. Of its three kernels only the second goes through the chunks in order.
type deltaPrompt struct {
	prepare, advance, finish kernels.Kernel[kernels.DeltaRuleArgs]
	// chunkBytes is the scratch for a chunk of a head. The others describe a block of the second kernel.
	chunkBytes, columns, threads, sharedBytes int
}

func (s *slots) deltaPrompt() deltaPrompt {
	if s.scans {
		return deltaPrompt{
			kernels.PrepareDeltaScan, kernels.DeltaRuleScan, kernels.FinishDeltaScan,
			kernels.DeltaInputBytes, kernels.DeltaScanColumns, kernels.DeltaScanThreads, 2 * kernels.DeltaInputBytes,
		}
	}
	return deltaPrompt{
		kernels.PrepareDeltaChunks, kernels.DeltaRuleChunks, kernels.FinishDeltaChunks,
		kernels.ChunkOperandBytes, kernels.DeltaBlockColumns, kernels.DeltaThreads, kernels.DeltaChunksSharedBytes,
	}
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
	device, form := c.backend, s.deltaPrompt()
	own := shared(c, key{op.Heads, op.KeyHeads}, func() *scratch {
		return &scratch{driver.Allocate[int32](c.memory, cap(s.runs)*op.KeyHeads), c.memory.Reserve(op.Heads * cap(s.chunks) * form.chunkBytes)}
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
				chunked.Z, chunked.Threads, chunked.SharedBytes = kernels.CeilDiv(op.ValueDim, form.columns), form.threads, form.sharedBytes
				if s.scans && chunked.Blocks() <= device.multiprocessors {
					chunked.SharedBytes = max(form.sharedBytes, device.modules.SpreadingBytes(kernels.ID(form.advance)))
				}
				launch.AddKernel(l, form.prepare, byChunk, &args)
				launch.AddKernel(l, form.advance, chunked, &args)
				byChunk.Threads = 128
				launch.AddKernel(l, form.finish, byChunk, &args)
			}
			launch.AddKernel(l, kernels.DeltaRuleSteps, byRun, &args)
		})
	})
}
