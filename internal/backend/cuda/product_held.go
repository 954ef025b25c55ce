package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// runs returns the number of runs of partUnit that the columns have.
func (p *product) runs() int { return kernels.CeilDiv(int(p.args.Segments[0].Columns), partUnit) }

// heldTilesFor returns the tiles of a block of kernels/gemm_held.cu, or 0 if that does not suit the product. It gains only where a kernel can
// start early, and only if no multiprocessor needs a second block.
func (p *product) heldTilesFor(tokens int) int {
	const mostRuns = 4 // Every block loads all of the tokens' columns.
	runs := p.runs()
	if p.backend.modules.Capability < 90 || tokens <= kernels.GEMVTokens || tokens > kernels.HeldTokens || runs > mostRuns ||
		p.args.SegmentCount > 1 || !p.writesFromRegisters() || cmp.Or(p.fixedSplit, runs) != runs {
		return 0
	}
	if p.fixedSplit > 1 && p.args.Segments[0].Columns%partUnit != 0 { // The other kernels' parts are of one length.
		return 0
	}
	extra := tokens * int(kernels.Flag(p.latentRows != nil))
	for tiles := 2; tiles*runs <= kernels.HeldWarps; tiles++ {
		if blocks, _ := p.blocks(tiles); blocks*p.heads+extra <= p.backend.multiprocessors {
			return tiles
		}
	}
	return 0
}

func (p *product) lowerHeld(l *launch.List, tokens, blockTiles int) {
	blocks, _ := p.layBlocks(blockTiles)
	runs := p.runs()
	p.args.Split, p.args.Capacity = int32(runs), int32(tokens)
	grid := launch.Grid{X: 1, Y: blocks, Z: p.heads, Threads: 32 * runs * blockTiles, SharedBytes: runs * (kernels.HeldRunBytes + blockTiles*kernels.HeldWarpBytes)}
	if launch.AddKernel(l, kernels.GEMMHeld, grid, &p.args); p.latentRows != nil {
		lowerLatentRows(l, p.latentRows, tokens)
	}
}
