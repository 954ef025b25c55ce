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

// A placement says where some stages should run: on at most so many blocks if they can, and on the first ones or the last. A product that
// follows several segments takes the first, since most products take the last.
type placement struct {
	most  int
	first bool
}

// addProducts shares the blocks among some stages, which each have so many copies.
func (ch *chain) addProducts(p *kernels.ProductArgs, stages []kernels.ChainStage, copies int, at placement) bool {
	early := ch.records <= ch.early.records && stages[0].Kind == kernels.StageByHead
	if early {
		at.most = ch.early.blocks
	}
	blocks, ok := ch.shareTiles(stages, copies, at.most)
	if early = early && ok; !ok {
		blocks, ok = ch.shareTiles(stages, copies, ch.blocks)
	}
	first := ch.blocks - blocks
	if early || at.first {
		first = 0
	}
	for i := 0; i < len(stages) && ok; i++ {
		s, fixedSplit := &stages[i], p.Split*p.Deterministic
		if s.Kind == kernels.StageByPart {
			fixedSplit = p.Deterministic
		}
		s.Integers = kernels.Flag(p.Deterministic == 0 && !ch.isBatch() && !s.Matrices[0].HasFloats() && !s.Matrices[1].HasFloats())
		jobs := ch.splitStage(s, int(fixedSplit))
		ok = jobs > 0 && s.Columns > 0 && (copies == 1 || s.Sink.HeadStep == s.Matrices[0].Rows) && ch.addStage(s, first, copies*int(s.CopyBlocks), jobs, copies*int(s.Matrices[0].Rows))
		first += copies * int(s.CopyBlocks)
	}
	return ok
}

// shareTiles gives up to so many blocks as few bytes as they can have, and returns their number. It fails if those are too many.
func (ch *chain) shareTiles(stages []kernels.ChainStage, copies, most int) (blocks int, ok bool) {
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
			if s.BlockTiles > ch.limits().blockTiles || bytes(s, s.BlockTiles) > mostChainedBytes {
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
func (ch *chain) splitStage(s *kernels.ChainStage, fixedSplit int) int {
	// Beside its weights a job costs about as much as these.
	const jobCost = 1500
	least, streams := 0, int(s.BlockTiles*s.Streams)
	for split := 1; split <= min(int(s.CopyChunks), int(s.Matrices[1].Chunks), kernels.ChainJobs/streams); split++ {
		bytes := jobBytes(s, split)
		cost := kernels.CeilDiv(streams*split, kernels.ChainWorkers) * (bytes + jobCost)
		if split == fixedSplit || fixedSplit == 0 && bytes <= ch.limits().jobBytes && (least == 0 || cost < least) {
			s.Split, least = int32(split), cost
		}
	}
	return streams * int(s.Split)
}

// needs returns the shared memory of a stage's activations, with a batch's sums, and that of its largest job.
func (ch *chain) needs(s *kernels.ChainStage) (activations, job int) {
	row, units, job := driver.SizeOf[bf16](int(s.Columns)), driver.SizeOf[float32](int(s.Columns)/32), jobBytes(s, int(s.Split))
	if !ch.isBatch() {
		return row + units, job
	}
	sums := s.BlockTiles * s.Streams * s.Split
	if s.Kind == kernels.StageAllSlots {
		sums, job = s.BlockTiles*kernels.ChainWorkers, job*int(s.BlockTiles)
	}
	return int(ch.args.Tokens) * (row + 16 + driver.SizeOf[float32](int(sums)*kernels.TileRows)), job
}

// fit divides a block's shared memory, and says whether that and the mail have room.
func (ch *chain) fit(room, batchRoom int) bool {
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
			activations, job := ch.needs(s)
			a.MostJobs, largestJob = max(a.MostJobs, jobs), max(largestJob, job)
			a.ActivationBytes = max(a.ActivationBytes, int32(kernels.RoundUp(activations, 128)))
		}
	}
	leastRing := largestJob
	if ch.isBatch() { // It frees the ring slowly, so a short one would leave the memory idle.
		room, leastRing = batchRoom, max(largestJob, batchRoom/2)
	}
	a.OverhangBytes = int32(largestJob)
	rest := int(a.ActivationBytes) + largestJob + int(a.MostJobs)*kernels.ChainJobBytes
	a.RingBytes = int32((room - rest) / 128 * 128)
	ch.sharedBytes = rest + int(a.RingBytes)
	return int(a.RingBytes) >= leastRing && ch.spareMailBytes() >= 0
}
