package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// A token's ordered attention has up to manySegments, or fewSegments where a decode step shares each out over blocks. The clusters of two
// tokens' segments then just fit on an H100.
const fewSegments, manySegments = 15, 64

// An orderedKernel says which kernels an ordered step of latent attention takes.
type orderedKernel int

const (
	blocksOfSegments   orderedKernel = iota // as in a prompt
	twoPasses                               // kernels/attention_two_passes.cu
	clustersOfASegment                      // kernels/attention_segment_cluster.cu
)

// isUncut says that an ordered plan's tokens have one segment, since only the GPU knows the number of their keys.
func (p *attentionPlan) isUncut() bool { return p.ordered && p.topK > 0 && p.stripe.Degree > 1 }

// segmentKeys returns the length of the segments of a token with so many keys. kernels/attention.cu says what they are for.
func (p *attentionPlan) segmentKeys(keys int) int {
	const endless, shortUpTo = 1 << 28, 2560
	shortest, most := 256, manySegments
	switch {
	case !p.ordered || p.isUncut():
		return endless
	case p.latent && (p.promptQueries > 0 || keys <= fewKeys): // Hopper's kernel for prompts pays dearly for each.
		most = fewSegments
	case keys <= shortUpTo:
		shortest = 128
	}
	return max(kernels.RoundUp(kernels.CeilDiv(keys, most), kernels.PromptTileKeys), shortest)
}

// keysBelow returns the most keys of a token among the first positions.
func (p *attentionPlan) keysBelow(position int) int {
	return min(p.stripe.Count(position), cmp.Or(p.topK, position))
}

// segments returns their number for a token with so many keys.
func (p *attentionPlan) segments(keys int) int { return kernels.CeilDiv(keys, p.segmentKeys(keys)) }

// mostTwoPassKeys is where a lone token's clusters become quicker than two passes.
const mostTwoPassKeys = 48 << 10

// isTooDeep says that a step whose longest sequence has so many positions cannot take two passes.
func (p *attentionPlan) isTooDeep(longest int) bool {
	keys := p.keysBelow(longest)
	return p.ordered && p.latent && (p.segments(keys) > fewSegments || keys > mostTwoPassKeys)
}

// mostSegments bounds those of any token, or with few of one in a step that has no more than fewSegments.
func (p *attentionPlan) mostSegments(few bool) int {
	switch {
	case p.isUncut():
		return 1
	case few || p.latent && p.segments(p.mostKeys) <= fewSegments:
		return fewSegments
	}
	return manySegments
}

// mostClusteredBlocks is the most blocks of queries for which clusters end sooner than a block for each segment.
const mostClusteredBlocks = 4

func (p *attentionPlan) mostClusteredTokens() int {
	return max(mostClusteredBlocks*manyQueries/p.heads, mostClusteredBlocks)
}

// chooseOrdered returns the kernels that end soonest.
func (p *attentionPlan) chooseOrdered(tokens int, st *step) orderedKernel {
	blocks := tokens * kernels.CeilDiv(p.heads, manyQueries)
	if st.sharesKeys {
		blocks = kernels.CeilDiv(tokens*p.heads, manyQueries)
	}
	long, most := st.manyKeys && p.hasPairs(), p.mostTwoPassBlocks()
	if long { // Two passes read those keys from memory twice, but share them out more widely.
		most = 1
	}
	switch {
	case !st.tooDeep && p.twoPassBlocks(tokens) <= most:
		return twoPasses
	case long && blocks <= mostClusteredBlocks:
		return clustersOfASegment
	}
	return blocksOfSegments
}

// twoPassBlocks returns the most blocks of queries that so many tokens have in two passes.
func (p *attentionPlan) twoPassBlocks(tokens int) int {
	return tokens * kernels.CeilDiv(p.heads, kernels.TwoPassQueries)
}

// mostTwoPassBlocks bounds those of a step. With more, a block for each segment ends sooner.
func (p *attentionPlan) mostTwoPassBlocks() int {
	switch {
	case !p.ordered || !p.latent:
		return 0
	case p.topK > 0:
		return 16
	}
	return 4
}

func (p *attentionPlan) twoPassItems() int { return p.mostTwoPassBlocks() * p.mostSegments(true) }

// segmentTiles returns the most tiles in a segment of two passes.
func (p *attentionPlan) segmentTiles() int {
	return kernels.CeilDiv(min(max(p.segmentKeys(min(p.mostKeys, mostTwoPassKeys)), p.segmentKeys(min(p.mostKeys, fewKeys))), p.mostKeys), kernels.TileKeys)
}

func (p *attentionPlan) reserveOrdered(memory *driver.Arena) {
	if !p.ordered || !p.latent {
		return
	}
	bytes := p.twoPassItems() * p.segmentTiles() * kernels.WeighedTileBytes
	if p.hasPairs() {
		bytes = max(bytes, kernels.CeilDiv(p.mostKeys, kernels.PromptTileKeys)*kernels.ArrangedTileBytes)
	}
	if p.tiles = memory.Reserve(bytes); p.promptQueries > 0 && p.segments(p.mostKeys) > 1 {
		p.saved = memory.Reserve(p.multiprocessors * p.mostSegments(false) * kernels.SavedSegmentBytes)
	}
}

func (p *attentionPlan) lowerTwoPasses(l *launch.List, st *step, args *kernels.AttentionArgs) {
	// So many blocks share an item's tiles that a lone token's each have about one, or else that a multiprocessor has three.
	items := len(p.items)
	shares, stages := p.multiprocessors/items, kernels.FewStages
	switch {
	case p.topK > 0:
		shares = kernels.CeilDiv(min(p.selectedKeys(), p.segmentKeys(p.selectedKeys())), kernels.TileKeys)
	case st.manyKeys && p.hasWGMMA: // Many stages also give each block of sum_values its own multiprocessor.
		shares, stages = 3*p.multiprocessors/items, kernels.ManyStages
	}
	weighing := launch.Grid{X: max(shares, 1), Y: items, Threads: 256, SharedBytes: kernels.WeighingSharedBytes + int(args.FP8)*kernels.FP8LandingBytes}
	launch.AddKernel(l, kernels.WeighKeys, weighing, args)
	launch.AddKernel(l, kernels.SumValues, launch.Grid{X: kernels.Latent / 64, Y: items, Threads: 256, SharedBytes: stages * kernels.StageBytes}, args)
}

func (p *attentionPlan) lowerSegmentClusters(l *launch.List, args *kernels.AttentionArgs) {
	args.ItemCount = int32(len(p.items))
	launch.AddKernel(l, kernels.AttendSegmentInCluster, launch.Grid{
		X: kernels.SegmentMembers, Y: min(len(p.items), clustersOf(kernels.SegmentMembers, p.multiprocessors)),
		Threads: 256, SharedBytes: kernels.SegmentClusterSharedBytes, Clustered: true,
	}, args)
}
