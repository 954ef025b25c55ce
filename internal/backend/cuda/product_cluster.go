package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// mostMembers is the largest cluster that every GPU with clusters allows.
const mostMembers = 8

// A clusterShape says how kernels/gemm_cluster.cu shares a product.
type clusterShape struct{ members, blockTiles, workers, sharedBytes int }

// clustersOf returns how many clusters of a size are likely to run at once. Each lies within one group of multiprocessors, and the
// groups differ between cards of one model. Those must sum alike, so the driver is not asked.
func clustersOf(members, multiprocessors int) int {
	switch {
	case members <= 2:
		return multiprocessors / members
	case members <= 4:
		return multiprocessors * 10 / 11 / members
	}
	return multiprocessors * 7 / 8 / members
}

// suitsCluster says that a product is small enough for the launch that it saves to count.
func (p *product) suitsCluster(tokens int) bool {
	const mostWeights = 20 << 20
	tiles, _ := p.blocks(1)
	return p.backend.modules.Capability >= 90 && tokens > kernels.GEMVTokens && tokens <= kernels.ClusterTokens &&
		!p.general && p.args.Gated == 0 && p.args.Deterministic == 0 &&
		tiles*kernels.TileRows*int(p.args.Segments[0].Columns) <= mostWeights && (p.heads == 1 || p.heads*tiles <= 2*p.backend.multiprocessors)
}

// clusterShapeFor returns a shape whose blocks all run at once, if there is one.
func (p *product) clusterShapeFor(tokens int) (shape clusterShape, ok bool) {
	const mostWorkers, fewestParts = 20, 256
	if !p.suitsCluster(tokens) {
		return shape, false
	}
	room := p.backend.modules.SharedBytes(kernels.ID(kernels.GEMMCluster))
	mostStagedBytes := room - 16<<10 // The rest is for the inbox.
	runs := p.runs()
	stagedBytes := func() int {
		return driver.SizeOf[bf16](kernels.ClusterTokens * kernels.CeilDiv(runs, shape.members) * partUnit)
	}
	clusters := func(blockTiles int) int {
		all, _ := p.blocks(blockTiles)
		return all * p.heads
	}
	// Columns are cut until a block's part of them fits, and the tiles have parts enough to fill the GPU. Extra blocks cannot be in a cluster.
	shape.members = 1
	for p.latentRows == nil && 2*shape.members <= min(runs, mostMembers) &&
		(stagedBytes() > mostStagedBytes || p.heads == 1 && clusters(1)*shape.members < fewestParts) {
		shape.members *= 2
	}
	for shape.blockTiles = 1; clusters(shape.blockTiles) > clustersOf(shape.members, p.backend.multiprocessors); shape.blockTiles++ {
		if shape.blockTiles == mostWorkers {
			return shape, false
		}
	}
	chunks := kernels.CeilDiv(int(p.args.Segments[0].Matrices[0].Chunks), shape.members)
	shape.workers = shape.blockTiles * cmp.Or(p.fixedSplit, kernels.CeilDiv(chunks, kernels.CeilDiv(chunks, mostWorkers/shape.blockTiles)))
	pitch := kernels.CeilDiv(tokens, shape.members) | 1
	inbox := kernels.RoundUp(driver.SizeOf[float32](shape.members*pitch*shape.blockTiles*kernels.TileRows), 128)
	shape.sharedBytes = inbox + max(stagedBytes(), driver.SizeOf[float32](shape.workers*kernels.ClusterTokens*kernels.ClusterPitch))
	return shape, shape.sharedBytes <= room
}

func (p *product) lowerCluster(l *launch.List, tokens int, shape clusterShape) {
	all, _ := p.layBlocks(shape.blockTiles)
	p.args.Capacity = int32(tokens)
	grid := launch.Grid{X: shape.members, Y: all, Z: p.heads, Threads: 32 * (shape.workers + 1), SharedBytes: shape.sharedBytes, Clustered: shape.members > 1}
	if launch.AddKernel(l, kernels.GEMMCluster, grid, &p.args); p.latentRows != nil {
		lowerLatentRows(l, p.latentRows, tokens)
	}
}
