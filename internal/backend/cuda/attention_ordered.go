package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// twoPassSegments is the most segments of a token in two passes. Their panels then give most multiprocessors a block.
const twoPassSegments = 16

// Hopper's kernel for prompts pays for each segment, so a token has few up to manySegmentsFrom keys. Above that, its decode step is
// much quicker in one pass over many.
const manySegmentsFrom = 80 << 10

// isUncut says that an ordered plan's tokens have one segment, since only the GPU knows the number of their keys.
func (p *attentionPlan) isUncut() bool { return p.ordered && p.topK > 0 && p.stripe.Degree > 1 }

// segmentKeys returns the length of the segments of a token with so many keys. kernels/attention.cu says what they are for.
func (p *attentionPlan) segmentKeys(keys int) int {
	const endless = 1 << 28
	shortest, most := 128, kernels.MostSegments
	switch {
	case !p.ordered || p.isUncut():
		return endless
	case p.latent && p.promptQueries > 0 && keys <= manySegmentsFrom:
		shortest, most = 256, twoPassSegments
	case p.latent:
		shortest = 256
	}
	return max(kernels.RoundUp(kernels.CeilDiv(keys, most), kernels.PromptTileKeys), shortest)
}

// keysBelow returns the most keys of a token among the first positions.
func (p *attentionPlan) keysBelow(position int) int {
	return min(p.stripe.Count(position), cmp.Or(p.topK, position))
}

// segments returns their number for a token with so many keys.
func (p *attentionPlan) segments(keys int) int { return kernels.CeilDiv(keys, p.segmentKeys(keys)) }

// hasManySegments says that a step whose longest sequence has so many positions is too deep for two passes.
func (p *attentionPlan) hasManySegments(longest int) bool {
	return p.latent && p.segments(p.keysBelow(longest)) > twoPassSegments
}

// mostSegments bounds those of any token, or with twoPasses of one that can take them.
func (p *attentionPlan) mostSegments(twoPasses bool) int {
	switch {
	case p.isUncut():
		return 1
	case twoPasses || p.latent && p.segments(p.mostKeys) <= twoPassSegments:
		return twoPassSegments
	}
	return kernels.MostSegments
}

// twoPassBlocks returns the most blocks of queries that so many tokens have in two passes.
func (p *attentionPlan) twoPassBlocks(tokens int) int {
	return tokens * kernels.CeilDiv(p.heads, kernels.TwoPassQueries)
}

// mostTwoPassBlocks bounds those of a step. With more, a block for each segment ends sooner.
func (p *attentionPlan) mostTwoPassBlocks(manyKeys bool) int {
	switch {
	case !p.ordered || !p.latent:
		return 0
	case p.topK > 0:
		return 16
	case manyKeys: // They come from memory twice.
		return 2
	}
	return 4
}

func (p *attentionPlan) twoPassItems() int { return p.mostTwoPassBlocks(false) * p.mostSegments(true) }

// segmentTiles returns the most tiles in a segment of two passes.
func (p *attentionPlan) segmentTiles() int {
	return kernels.CeilDiv(min(p.segmentKeys(min(p.mostKeys, manySegmentsFrom)), p.mostKeys), kernels.TileKeys)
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
	// So many blocks share an item's tiles that a lone token's each have one, or else that a multiprocessor has three.
	items := len(p.items)
	shares := max(p.multiprocessors/items, 1)
	switch {
	case p.topK > 0:
		shares = kernels.CeilDiv(min(p.selectedKeys(), p.segmentKeys(p.selectedKeys())), kernels.TileKeys)
	case st.manyKeys:
		shares *= 3
	}
	weighing := launch.Grid{X: shares, Y: items, Threads: 256, SharedBytes: kernels.WeighingSharedBytes + int(args.FP8)*kernels.FP8LandingBytes}
	launch.AddKernel(l, kernels.WeighKeys, weighing, args)
	summing := launch.Grid{X: kernels.Latent / 64, Y: items, Threads: 256, SharedBytes: kernels.FewStages * kernels.StageBytes}
	if st.manyKeys && p.topK == 0 && p.hasWGMMA { // That keeps the memory busy, and gives each block its own multiprocessor.
		summing.SharedBytes = kernels.ManyStages * kernels.StageBytes
	}
	launch.AddKernel(l, kernels.SumValues, summing, args)
}
