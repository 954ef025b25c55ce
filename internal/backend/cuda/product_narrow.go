package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// isNarrow says that kernels/gemv_narrow.cu suits a plain product. Its bits are not those of the other kernels.
func (p *product) isNarrow() bool {
	const mostTiles = 33 // of the most experts, and the shared one's gate
	if tiles, _ := p.blocks(1); tiles > mostTiles || p.general || p.heads > 1 || p.args.Gated != 0 || p.args.Deterministic != 0 {
		return false
	}
	for i := range p.segments() {
		s := &p.args.Segments[i]
		if !s.Matrices[0].HasFloats() || s.Sink.Staged != 0 || s.Sink.Add != 0 {
			return false
		}
	}
	return true
}

func (p *product) lowerNarrow(l *launch.List) {
	args, blocks := kernels.ProductArgs{Tokens: 1, SegmentCount: p.args.SegmentCount, In: p.args.In}, 0
	for i, s := range p.segments() {
		args.Segments[i], args.FirstBlocks[i] = kernels.Segment{Matrices: s.Matrices, Sink: s.Sink, Columns: s.Columns}, int32(blocks)
		blocks += s.Matrices[0].Tiles() * kernels.NarrowTileBlocks
	}
	workers := min(kernels.CeilDiv(p.mostChunks(), kernels.NarrowWorkerChunks), kernels.NarrowWorkers)
	grid := launch.Grid{X: blocks, Threads: 32 * (workers + 1)}
	if blocks <= p.backend.multiprocessors {
		grid.SharedBytes = p.backend.modules.SpreadingBytes(kernels.ID(kernels.GEMV))
	}
	launch.AddKernel(l, kernels.GEMVNarrow, grid, &args)
}
