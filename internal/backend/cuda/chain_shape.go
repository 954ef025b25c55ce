package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
)

// mostChainedBytes bounds a block's part of one product. A larger one keeps the memory busy as a launch of its own.
const mostChainedBytes = 256 << 10

func productStage(p *kernels.ProductArgs, s *kernels.Segment, kind int32) kernels.ChainStage {
	stage := kernels.ChainStage{Matrices: s.Matrices, In: p.In, Sink: s.Sink, Kind: kind, Streams: 1 + p.Gated, CopyChunks: s.Matrices[0].Chunks, Sum: -1, Clamp: s.Clamp}
	if p.Gated == 0 {
		stage.Matrices[1] = s.Matrices[0]
	}
	if hasWholeChunks(s) {
		stage.Columns = s.Columns
	}
	return stage
}

// hasWholeChunks says that a segment has no padding, for which no mail would come.
func hasWholeChunks(s *kernels.Segment) bool {
	for i := range s.Matrices {
		if m := &s.Matrices[i]; m.Chunks > 0 && (int(m.Chunks)*packing.ChunkColumns(m) != int(s.Columns) || m.Rows%kernels.TileRows != 0) {
			return false
		}
	}
	return true
}

// addProducts shares the blocks among some stages, which each have so many copies.
func (ch *chain) addProducts(p *kernels.ProductArgs, stages []kernels.ChainStage, copies int) bool {
	blocks, ok := 0, false
	if ch.records <= ch.early.records && stages[0].Kind == kernels.StageByHead {
		blocks, ok = shareTiles(stages, copies, ch.early.blocks)
	}
	early := ok
	if !early {
		blocks, ok = shareTiles(stages, copies, ch.blocks)
	}
	// Most products take the last blocks. The shared expert runs beside the router, and a product beside the last one's other segments.
	first := ch.blocks - blocks
	if shared := p.Mode == kernels.ModeBySlot && stages[0].Kind == kernels.StageByHead; early || shared || ch.branched {
		first = 0
	}
	for i := 0; i < len(stages) && ok; i++ {
		s, fixedSplit := &stages[i], p.Split*p.Deterministic
		if s.Kind == kernels.StageByPart {
			fixedSplit = p.Deterministic
		}
		s.Integers = kernels.Flag(p.Deterministic == 0 && !s.Matrices[0].HasFloats() && !s.Matrices[1].HasFloats())
		jobs := splitStage(s, int(fixedSplit))
		ok = jobs > 0 && s.Columns > 0 && (copies == 1 || s.Sink.HeadStep == s.Matrices[0].Rows) && ch.addStage(s, first, copies*int(s.CopyBlocks), jobs, copies*int(s.Matrices[0].Rows))
		first += copies * int(s.CopyBlocks)
	}
	return ok
}

// shareTiles gives up to so many blocks as few bytes as they can have, and returns their number. It fails if those are too many.
func shareTiles(stages []kernels.ChainStage, copies, most int) (blocks int, ok bool) {
	bytes := func(s *kernels.ChainStage, tiles int32) int {
		return int(tiles*s.Streams*s.CopyChunks) * int(s.Matrices[0].ChunkBytes)
	}
	for i := range stages {
		stages[i].BlockTiles = 1
	}
	for {
		least := &stages[0]
		blocks = 0
		for i := range stages {
			s := &stages[i]
			if s.BlockTiles > kernels.ChainBlockTiles || bytes(s, s.BlockTiles) > mostChainedBytes {
				return 0, false
			}
			s.CopyBlocks = int32(kernels.CeilDiv(s.Matrices[0].Tiles(), int(s.BlockTiles)))
			if blocks += copies * int(s.CopyBlocks); bytes(s, s.BlockTiles+1) < bytes(least, least.BlockTiles+1) {
				least = s
			}
		}
		if blocks <= most {
			return blocks, true
		}
		least.BlockTiles++
	}
}

// jobBytes returns the most weights that a job of a product has, if its columns are cut into so many parts.
func jobBytes(s *kernels.ChainStage, split int) (most int) {
	for _, m := range s.Matrices {
		if s.Kind == kernels.StageByPart {
			m.Chunks = s.CopyChunks
		}
		most = max(most, kernels.CeilDiv(int(m.Chunks), split)*int(m.ChunkBytes))
	}
	return most
}

// splitStage cuts the columns into the parts that end soonest, unless their number is fixed. It returns a block's jobs, or 0 if no cut will do.
func splitStage(s *kernels.ChainStage, fixedSplit int) int {
	// Beside its weights a job costs about as much as these. Larger jobs than the most would leave too few in flight.
	const jobCost, mostJobBytes = 1500, 16 << 10
	least, streams := 0, int(s.BlockTiles*s.Streams)
	for split := 1; split <= min(int(s.CopyChunks), int(s.Matrices[1].Chunks), kernels.ChainJobs/streams); split++ {
		bytes := jobBytes(s, split)
		cost := kernels.CeilDiv(streams*split, kernels.ChainWorkers) * (bytes + jobCost)
		if split == fixedSplit || fixedSplit == 0 && bytes <= mostJobBytes && (least == 0 || cost < least) {
			s.Split, least = int32(split), cost
		}
	}
	return streams * int(s.Split)
}

// fit divides a block's shared memory, and says whether that and the mail have room.
func (ch *chain) fit(room int) bool {
	a, largestJob := &ch.args, 0
	a.MostJobs, a.ActivationBytes = 0, 0
	for i := range ch.stages {
		jobs := int32(0) // of this stage's first block, since one of those has the most
		for j := range ch.stages {
			if a.FirstBlocks[j] <= a.FirstBlocks[i] && a.FirstBlocks[i] < a.EndBlocks[j] {
				jobs += a.Jobs[j]
			}
		}
		if s := &a.Stages[i]; a.Jobs[i] > 0 {
			a.MostJobs, largestJob = max(a.MostJobs, jobs), max(largestJob, jobBytes(s, int(s.Split)))
			a.ActivationBytes = max(a.ActivationBytes, int32(kernels.RoundUp(driver.SizeOf[bf16](int(s.Columns))+driver.SizeOf[float32](int(s.Columns)/32), 128)))
		}
	}
	a.OverhangBytes = int32(largestJob)
	rest := int(a.ActivationBytes) + largestJob + int(a.MostJobs)*kernels.ChainJobBytes
	a.RingBytes = int32((room - rest) / 128 * 128)
	ch.sharedBytes = rest + int(a.RingBytes)
	return int(a.RingBytes) >= largestJob && ch.spareMailBytes() >= 0
}
