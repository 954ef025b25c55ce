package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

const (
	// fewestMixed is the fewest tokens for which one launch is quicker than those of a [moe].
	fewestMixed = 5
	// A block needs fewestMixingWorkers to keep the memory busy.
	fewestMixingWorkers = 12
	// shortFlightBytes is what each asks for at a time if the tokens are few. That launch is short, and starts and ends sooner so.
	shortFlightBytes = 5400
)

// A mixture runs a [moe] for a few tokens as one launch of kernels/gemv_mixture.cu. Like a chain, that needs the whole GPU. Large experts
// keep their own launches, which are too long for the start of one to count.
type mixture struct {
	args kernels.MixtureArgs
	// blocks is 0 if the kernel cannot run it.
	blocks, sharedBytes int
	hasShared           bool
	// used is the routed experts of a token, and held those of the rank.
	used, held int
	// fixedSplit, unless 0, is the workers of a team, who then have the parts of a deterministic product.
	fixedSplit int
	later      weightRange
}

func (c *compiler) newMixture(m *moe) mixture {
	blocks := c.chainer.blocks
	if !m.small || m.gated.general || m.down.general || blocks == 0 || blocks > kernels.MixtureBlocks || c.stream.Err != nil {
		return mixture{}
	}
	if split := m.gated.fixedSplit; split > 0 && !m.gated.cutsAtRuns(split) {
		return mixture{}
	}
	gated, down, in := m.gated.segments(), m.down.segments(), &m.gated.args.In
	rows := down[0].Matrices[0].Rows
	x := mixture{blocks: blocks, sharedBytes: c.backend.modules.SharedBytes(kernels.ID(kernels.GEMVMixture)), hasShared: len(gated) > 1}
	x.used, x.held, x.later = int(m.args.Used), int(m.args.Held), c.laterWeights()
	x.args = *shared(c, "scratch of a mixture", func() *kernels.MixtureArgs {
		return &kernels.MixtureArgs{Scales: driver.Allocate[float32](c.memory, kernels.MixtureTokens), Progress: driver.Allocate[uint32](c.memory, blocks)}
	})
	a := &x.args
	x.fixedSplit, a.Ordered = m.gated.fixedSplit, m.gated.args.Deterministic
	a.In, a.InStride, a.Hidden, a.HiddenStride, a.Sink = in.Staged, in.Stride, gated[0].Sink.Staged, gated[0].Sink.Stride, m.combination.Sink
	a.Experts, a.Weights, a.Slots, a.SharedExpert = m.experts, m.weights, int32(m.slots), m.args.Experts
	a.Runs, a.Rows, a.BlockTiles = gated[0].Columns/partUnit, rows, int32(kernels.CeilDiv(int(rows)/kernels.TileRows, blocks))
	runBytes := func(s *kernels.Segment) int32 { return int32(s.Matrices[0].TileBytes()) / (s.Columns / partUnit) }
	for i := range a.Kinds {
		g, d := &gated[min(i, len(gated)-1)], &down[min(i, len(gated)-1)]
		if g.Matrices[0].Type != g.Matrices[1].Type || g.Columns%partUnit != 0 || d.Columns%partUnit != 0 || rows%kernels.TileRows != 0 {
			return mixture{}
		}
		a.Kinds[i] = kernels.ExpertMatrices{
			Gate: g.Matrices[0].Data, Up: g.Matrices[1].Data, Down: d.Matrices[0].Data, GateType: g.Matrices[0].Type, DownType: d.Matrices[0].Type,
			GateRunBytes: runBytes(g), DownRunBytes: runBytes(d), GateTiles: int32(g.Matrices[0].Tiles()), Clamp: g.Clamp,
		}
	}
	return x
}

// takes says whether the kernel should run a step. If so, it is ready to be lowered.
func (x *mixture) takes(tokens int) bool {
	a := &x.args
	if x.blocks == 0 || tokens < fewestMixed || tokens > kernels.MixtureTokens || tokens*int(a.Slots) > kernels.MixtureSlots {
		return false
	}
	a.Tokens, a.SharedGroups = int32(tokens), kernels.Flag(x.hasShared)*int32(kernels.CeilDiv(tokens, kernels.MixtureGroupTokens))
	workerRuns := 2 // A team waits for its slowest worker, so their shares should be even.
	if a.Runs%3 == 0 {
		workerRuns = 3
	}
	if a.Runs%6 == 0 && tokens > kernels.MixtureTokens/2 { // More teams end less evenly, which counts for less in a long launch.
		workerRuns = 6
	}
	for workers := kernels.MixtureWorkers; workers >= fewestMixingWorkers; workers-- {
		a.TeamWorkers = int32(cmp.Or(x.fixedSplit, min(kernels.CeilDiv(int(a.Runs), workerRuns), workers)))
		if a.Teams = min(int32(workers)/a.TeamWorkers, kernels.MixtureTeams); x.fit() {
			return x.fixedSplit == 0 || x.workers() >= fewestMixingWorkers
		}
	}
	return false
}

// fit shares the memory among the workers, and says whether each has room for its largest group.
func (x *mixture) fit() bool {
	a := &x.args
	a.BufferBytes = int32((x.sharedBytes - x.bytesOfSums()) / x.workers() / 128 * 128)
	if a.FlightBytes = a.BufferBytes; a.Tokens <= kernels.MixtureGroupTokens {
		a.FlightBytes = min(a.BufferBytes, shortFlightBytes)
	}
	activations := int32(driver.SizeOf[bf16](min(int(a.Tokens), kernels.MixtureGroupTokens) * partUnit))
	room, needed := a.BufferBytes-int32(driver.SizeOf[bf16](partUnit)), a.FlightBytes // Most groups have one token.
	for i := range a.Kinds {
		m := &a.Kinds[i]
		if m.JobTiles = 1; m.GateTiles*kernels.TileRows == partUnit {
			m.JobTiles = max(min(room, a.FlightBytes)/m.DownRunBytes, 1)
		}
		needed = max(needed, activations+max(m.DownRunBytes, 2*m.GateRunBytes))
	}
	fits := needed <= a.BufferBytes
	a.BufferBytes = int32(kernels.RoundUp(int(needed), 128)) // The rest lets it start beside the router.
	return fits
}

func (x *mixture) workers() int { return int(x.args.Teams * x.args.TeamWorkers) }

// bytesOfSums returns the shared memory beside the workers' buffers.
func (x *mixture) bytesOfSums() int {
	a := &x.args
	return driver.SizeOf[float32](x.workers()*2*kernels.TileRows*kernels.MixtureGroupTokens) + driver.SizeOf[bf16](int(a.Tokens*a.Slots*a.BlockTiles)*kernels.TileRows)
}

// lowerRouting adds the choice of experts, which also finds the scales of the input's norm.
func (x *mixture) lowerRouting(l *launch.List, m *moe) {
	routing := m.routing(int(x.args.Tokens), m.slots)
	routing.In, routing.Scales = m.gated.args.In, x.args.Scales
	launch.AddKernel(l, kernels.Route, launch.Grid{X: kernels.CeilDiv(int(x.args.Tokens), 4), Threads: 256}, &routing)
}

func (x *mixture) lower(l *launch.List) {
	x.lookAhead()
	grid := launch.Grid{X: x.blocks, Threads: 32 * (x.workers() + 2), SharedBytes: x.workers()*int(x.args.BufferBytes) + x.bytesOfSums()}
	launch.AddKernel(l, kernels.GEMVMixture, grid, &x.args)
}
