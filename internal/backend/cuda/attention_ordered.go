package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// These bound the segments of a token's ordered attention. A prompt pays for each, but a decode step needs enough to fill the GPU.
const (
	fewSegments     = 15 // with latents, where several blocks share each. The clusters of two tokens then just fit on an H100.
	deepSegments    = 24 // in their place on Hopper beyond mostTwoPassKeys, where a lone token's clusters need most of the GPU
	latentSegments  = 128
	groupedSegments = 64 // for each group of heads
)

// mostTwoPassKeys is where a lone token's two passes cost more than a prompt's further segments.
const mostTwoPassKeys = 36 << 10

// An orderedKernel says which kernels an ordered step of latent attention takes.
type orderedKernel int

const (
	blocksOfSegments   orderedKernel = iota // as in a prompt
	twoPasses                               // kernels/attention_two_passes.cu
	clustersOfASegment                      // kernels/attention_segment_cluster.cu
)

// isUncut says that an ordered plan's tokens have one segment, since only the GPU knows the number of their keys.
func (p *attentionPlan) isUncut() bool { return p.ordered && p.topK > 0 && p.stripe.Degree > 1 }

// isDenseOnHopper says that an ordered plan of latents has the kernels that take clusters: for a few tokens, and in pairs for a prompt.
func (p *attentionPlan) isDenseOnHopper() bool {
	return p.ordered && p.latent && p.promptQueries > 0 && p.topK == 0
}

// segmentLimits returns the most segments of a token with so many keys, and their least length.
func (p *attentionPlan) segmentLimits(keys int) (most, shortest int) {
	const shortUpTo = 2560
	switch {
	case p.isDenseOnHopper() && keys <= shortUpTo: // Hopper's kernel for prompts pays as much for a segment as for 200 keys.
		return fewSegments, 384
	case p.isDenseOnHopper() && keys <= mostTwoPassKeys:
		return fewSegments, 512
	case p.isDenseOnHopper():
		return deepSegments, 512
	case p.latent && (p.promptQueries > 0 || keys <= fewKeys):
		return fewSegments, 256
	case p.latent:
		return latentSegments, 256
	case keys <= shortUpTo:
		return groupedSegments, 256
	}
	return groupedSegments, 512
}

// segmentKeys returns the length of the segments of a token with so many keys. kernels/attention.cu says what they are for.
func (p *attentionPlan) segmentKeys(keys int) int {
	const endless = 1 << 28
	if !p.ordered || p.isUncut() {
		return endless
	}
	most, shortest := p.segmentLimits(keys)
	return max(kernels.RoundUp(kernels.CeilDiv(keys, most), kernels.PromptTileKeys), shortest)
}

// keysBelow returns the most keys of a token among the first positions.
func (p *attentionPlan) keysBelow(position int) int {
	return min(p.stripe.Count(position), cmp.Or(p.topK, position))
}

// segments returns their number for a token with so many keys.
func (p *attentionPlan) segments(keys int) int { return kernels.CeilDiv(keys, p.segmentKeys(keys)) }

// isTooDeep says that a step whose longest sequence has so many positions cannot take two passes.
func (p *attentionPlan) isTooDeep(longest int) bool {
	return p.ordered && p.latent && p.segments(p.keysBelow(longest)) > fewSegments
}

// mostSegments bounds those of any token, or of one in a step that is not deep.
func (p *attentionPlan) mostSegments(deep bool) int {
	if p.isUncut() {
		return 1
	}
	keys := 0
	if deep {
		keys = p.mostKeys
	}
	most, _ := p.segmentLimits(keys)
	return most
}

// mostClusteredSegments is the most, over all blocks of queries, for which clusters end sooner than a block for each.
const mostClusteredSegments = 60

// chooseOrdered returns the kernels that end soonest.
func (p *attentionPlan) chooseOrdered(tokens int, st *step) orderedKernel {
	blocks := tokens * kernels.CeilDiv(p.heads, manyQueries)
	if st.sharesKeys {
		blocks = kernels.CeilDiv(tokens*p.heads, manyQueries)
	}
	long, most := st.manyKeys && p.isDenseOnHopper(), p.mostTwoPassBlocks()
	if long { // Two passes read those keys from memory twice, but share them out more widely.
		most = 1
	}
	switch {
	case !st.tooDeep && p.twoPassBlocks(tokens) <= most:
		return twoPasses
	case long && blocks*p.mostSegments(st.tooDeep) <= mostClusteredSegments:
		return clustersOfASegment
	}
	return blocksOfSegments
}

// mostSharedItems bounds those of a step whose segments are each shared by several blocks.
func (p *attentionPlan) mostSharedItems() int {
	// Tokens that share their blocks are padded as if each had its own.
	return max(p.twoPassItems(), mostClusteredSegments*kernels.CeilDiv(manyQueries, p.heads)*kernels.CeilDiv(p.heads, manyQueries))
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

func (p *attentionPlan) twoPassItems() int { return p.mostTwoPassBlocks() * p.mostSegments(false) }

// segmentTiles returns the most tiles in a segment of two passes.
func (p *attentionPlan) segmentTiles() int {
	return kernels.CeilDiv(min(max(p.segmentKeys(min(p.mostKeys, mostTwoPassKeys)), p.segmentKeys(min(p.mostKeys, fewKeys))), p.mostKeys), kernels.TileKeys)
}

func (p *attentionPlan) reserveOrdered(memory *driver.Arena) {
	if !p.ordered || !p.latent {
		return
	}
	bytes := p.twoPassItems() * p.segmentTiles() * kernels.WeighedTileBytes
	if p.isDenseOnHopper() {
		bytes = max(bytes, kernels.CeilDiv(p.mostKeys, kernels.PromptTileKeys)*kernels.ArrangedTileBytes)
	}
	if p.tiles = memory.Reserve(bytes); p.promptQueries > 0 && p.segments(p.mostKeys) > 1 {
		p.saved = memory.Reserve(p.multiprocessors * p.mostSegments(true) * kernels.SavedSegmentBytes)
	}
}

func (p *attentionPlan) lowerTwoPasses(l *launch.List, st *step, args *kernels.AttentionArgs) {
	// So many blocks share an item's tiles that each has one of a selection's, or else that a multiprocessor has three.
	items := len(p.items)
	shares, stages := 3*p.multiprocessors/items, kernels.FewStages
	switch {
	case p.topK > 0:
		shares = kernels.CeilDiv(min(p.selectedKeys(), p.segmentKeys(p.selectedKeys())), kernels.TileKeys)
	case st.manyKeys && p.hasWGMMA: // Many stages also give each block of sum_values its own multiprocessor.
		stages = kernels.ManyStages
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
