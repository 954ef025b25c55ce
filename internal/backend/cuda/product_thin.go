package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// writesFromRegisters says that a kernel for the common layout need only round the sums, and store them in fours.
func (p *product) writesFromRegisters() bool {
	for i := range p.segments() {
		if s := &p.args.Segments[i]; s.Sink.Values != 0 || s.Sink.Norm != 0 || s.Matrices[0].Rows%4 != 0 {
			return false
		}
	}
	return !p.general && p.args.Gated == 0
}

// thinTokens returns the most tokens that a block of kernels/gemm_thin.cu can take, or 0 if those kernels do not suit the product.
func (p *product) thinTokens() int {
	if !p.writesFromRegisters() || p.args.In.Squares != 0 || p.fixedSplit > 1 {
		return 0
	}
	const fewestOfAPrompt = 96 // With fewer, gemm is quicker.
	switch room := kernels.MaxSharedBytes / p.thinTokenBytes(); {
	case room >= fewestOfAPrompt:
		return min(room/32*32, kernels.GEMMTokens)
	case room >= kernels.GEMVTokens*kernels.FewResidentWarps/kernels.ThinWarps:
		return kernels.GEMVTokens
	}
	return 0
}

func (p *product) thinTokenBytes() (bytes int) {
	for i := range p.segments() {
		bytes = max(bytes, 2*kernels.RoundUp(int(p.args.Segments[i].Columns), kernels.SliceColumns))
	}
	return bytes
}

// layThinBlocks is layBlocks for so many runs of tokens. A block takes enough tiles to repay its start, and few enough that the
// multiprocessors end together.
func (p *product) layThinBlocks(runs, capacity int) (all, most int) {
	const blocksForEach = 12
	fewestTiles := 2 * kernels.ThinWarps
	if capacity <= kernels.FewTokens {
		fewestTiles = kernels.ThinWarps
	}
	_, tiles := p.blocks(1)
	blocks := min(kernels.CeilDiv(blocksForEach*p.backend.multiprocessors, runs), kernels.CeilDiv(tiles, fewestTiles))
	return p.layBlocks(kernels.RoundUp(kernels.CeilDiv(tiles, blocks), kernels.ThinWarps))
}

func (p *product) lowerThin(l *launch.List, g launch.Grid, capacity int) {
	kernel := kernels.GEMMThin
	if p.args.Capacity = int32(capacity); capacity <= kernels.FewTokens {
		kernel = kernels.GEMMThinFew
	}
	g.Threads, g.SharedBytes = 32*kernels.ThinWarps, int(p.args.Capacity)*p.thinTokenBytes()
	launch.AddKernel(l, kernel, g, &p.args)
}

// hasManySmallJobs says that a product of heads would take GEMV several turns of blocks, each of which ends as soon as it starts.
func (p *product) hasManySmallJobs(tokens int) bool {
	const fewestRuns, tilesOfATurn = 3, 8
	job := p.plainJob(tokens)
	return p.heads > 1 && job.runs >= fewestRuns && job.tiles*job.runs > tilesOfATurn*p.backend.multiprocessors
}
