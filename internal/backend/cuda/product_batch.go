package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/weights/quant"
)

// suitsBatch says that kernels/gemv_batch_general.cu is the quickest for a plain product.
func (p *product) suitsBatch(tokens int) bool {
	const fewestTokens, weightsPerMultiprocessor = 3, 1 << 19
	if tokens > kernels.GEMVTokens || !p.takesBatches() {
		return false
	}
	tiles, _ := p.blocks(1)
	large := tiles*p.streams()*kernels.TileRows*int(p.args.Segments[0].Columns) >= weightsPerMultiprocessor*p.backend.multiprocessors
	// Fewer tokens make up for its slow start only on a large matrix. Even there integers are quicker, and so is GEMV in IQ2_S,
	// whose wide grid has just two copies.
	kind := packing.TypeOf(&p.args.Segments[0].Matrices[0])
	inIntegers := tokens == 1 && p.args.Deterministic == 0 && packing.TakesIntegers(kind)
	return tokens >= fewestTokens || large && !inIntegers && kind != quant.IQ2_S
}

// takesBatches says that the kernel can run it.
func (p *product) takesBatches() bool {
	if !p.general || p.heads > 1 || p.latentRows != nil || !p.hasUnderBits(4) {
		return false
	}
	for _, s := range p.segments() {
		for _, m := range s.Matrices[:p.streams()] {
			if m.Chunks*partUnit != s.Columns {
				return false
			}
		}
	}
	return true
}

// lowerBatch takes the smallest blocks that need the fewest turns on the multiprocessors.
func (p *product) lowerBatch(l *launch.List, tokens int) {
	gridBytes := int(p.args.GridBytes)
	if matrices := &p.args.Segments[0].Matrices; p.args.Gated != 0 && matrices[0].Type != matrices[1].Type {
		gridBytes *= 2
	}
	turns := func(blockTiles int) int {
		all, _ := p.blocks(blockTiles)
		return kernels.CeilDiv(all, p.backend.multiprocessors)
	}
	blockTiles := (kernels.MaxSharedBytes - gridBytes) / (kernels.BatchWarps * kernels.BatchTileBytes)
	for blockTiles > 1 && turns(blockTiles-1) == turns(blockTiles) {
		blockTiles--
	}
	all, _ := p.layBlocks(blockTiles)
	split, shares := splitBatch(p.mostChunks(), blockTiles, kernels.BatchWarps/p.streams())
	if p.fixedSplit > 0 {
		split, shares = p.fixedSplit, kernels.BatchWarps/p.streams()/p.fixedSplit
	}
	p.args.Split, p.args.Capacity = int32(split), int32(tokens)
	sums := split * p.streams() * blockTiles * kernels.BatchTileBytes
	launch.AddKernel(l, kernels.GEMVBatchGeneral, launch.Grid{X: 1, Y: all, Threads: 32 * split * p.streams() * shares, SharedBytes: gridBytes + sums}, &p.args)
}

// splitBatch cuts a matrix's chunks into parts and a block's tiles into shares, for so many warps. Loading a chunk's activations costs
// about as much as a tile.
func splitBatch(chunks, tiles, warps int) (split, shares int) {
	least := 0
	for parts := 1; parts <= min(chunks, warps); parts++ {
		if cost := kernels.CeilDiv(chunks, parts) * (1 + kernels.CeilDiv(tiles, warps/parts)); parts == 1 || cost < least {
			split, least = parts, cost
		}
	}
	return split, warps / split
}
