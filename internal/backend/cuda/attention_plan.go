package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// The queries of a block of kernels/attention.cu, and of one for decode.
const (
	manyQueries = 64
	fewQueries  = kernels.DecodeQueries
)

// A headLayout is what attention's work depends on, the batch aside. Layers with equal ones share a plan.
type headLayout struct {
	heads, groups                   int
	valueSize, rowColumns, rowBytes int
	// topK is the most positions that are selected, in blocks if ratio is above 1. It is 0 for dense attention.
	topK, ratio int
	stripe      program.Stripe
	// latent says that the keys are latents, whose decode steps have kernels of their own.
	latent                bool
	hasWGMMA, hasClusters bool
	// precedesChain says that a chain can start beside a lone token's attention, on the multiprocessors that this leaves.
	precedesChain bool
	// promptQueries, unless 0, is the size of the blocks of Hopper's kernel for prompts.
	promptQueries int
	takes         runChoice
}

// A runChoice says which of a step's runs a plan is for, given its [expandedRun].
type runChoice int

const (
	allRuns runChoice = iota
	allButExpanded
	onlyExpanded
)

// selectedKeys returns the keys that are planned for a token with a selection. A stripe's share of it is known only on the
// GPU, where the blocks share out what there is as they would these: a little more than an even share.
func (h headLayout) selectedKeys() int {
	if h.stripe.Degree <= 1 {
		return h.topK
	}
	return kernels.RoundUp(kernels.CeilDiv(5*h.topK, 4*h.stripe.Degree), kernels.TileKeys)
}

// An attentionPlan cuts a step's attention into blocks' work. Keys are split only as far as it takes to give every
// multiprocessor a share, and in proportion to their number, so one long sequence among short ones is no straggler.
type attentionPlan struct {
	headLayout
	multiprocessors int
	// blocks is the most that the keys are spread over.
	blocks int
	// ordered cuts keys only between segments, and gives each segment of a split run a partial result.
	ordered                  bool
	maxParts, maxPolledParts int // partial results

	items        []kernels.AttentionItem
	merges       []kernels.MergeItem
	blockQueries int
	// prompt says that the step takes the kernels for prompts, and packed that a token's heads may span two blocks.
	prompt, packed bool
	// unsplit says that selections, which bound the keys, fill the GPU well enough without a merge.
	unsplit bool
	// members, unless 0, is the size of the clusters that then take the items.
	members int
	// With any kernel but blocksOfSegments, an item is one segment.
	kernel orderedKernel
	// paired counts the last items, which pairs of blocks take.
	paired int
	// mostKeys is those of a token in the longest context.
	mostKeys int
	runs     []tokenRun

	// These are on the GPU.
	itemsAt, mergesAt      driver.Address
	partial, partialWeight driver.Address
	// polled and polledWeight take their place if the merge polls for them, and are zero between its launches.
	polled, polledWeight driver.Address
	// Ordered latent attention has saved for the results of segments, and tiles for the weights of two passes or the keys of pairs.
	saved, tiles driver.Address
}

// A tokenRun is the tokens that share blocks.
type tokenRun struct {
	token, tokens, keys int
	// paired says that they are of the step's [expandedRun], if that has pairs of blocks and not expanded heads.
	selected, paired bool
}

func newAttentionPlan(layout headLayout, multiprocessors int, limits backend.Limits, ordered bool) *attentionPlan {
	p := &attentionPlan{headLayout: layout, multiprocessors: multiprocessors, blocks: multiprocessors, ordered: ordered, runs: make([]tokenRun, 0, limits.Tokens)}
	items := 0
	forPrompts := max(layout.promptQueries, manyQueries)
	for _, blocks := range []struct {
		queries int
		packed  bool
	}{{fewQueries, false}, {fewQueries, true}, {manyQueries, false}, {manyQueries, true}, {forPrompts, false}, {forPrompts, true}} {
		p.blockQueries, p.packed = blocks.queries, blocks.packed
		// A run that is split has more than one share of the keys, so rounding up at most doubles its parts.
		items, p.maxParts = max(items, (limits.Tokens+p.maxSplits())*p.headBlocks()), max(p.maxParts, 2*p.maxSplits()*p.runTokens())
		if layout.latent && p.decodes() && !p.packed {
			p.maxPolledParts = p.maxParts
		}
	}
	if p.mostKeys = p.keysBelow(limits.Context); ordered {
		// Runs that find no room are not split, which is slower and gives the same bits. Those of a few tokens always find it.
		const scratchBytes = 128 << 20
		parts := min(min(limits.Tokens, p.maxParts)*p.mostSegments(true), scratchBytes/driver.SizeOf[bf16](p.heads*p.valueSize))
		few := p.mostSharedItems()
		p.maxParts, items = max(parts, few), max(items, few)+mostIdleItems(limits.Tokens)
	}
	p.items, p.merges = make([]kernels.AttentionItem, 0, items), make([]kernels.MergeItem, 0, limits.Tokens)
	return p
}

// blockHeads returns the most heads of a token that a block takes.
func (p *attentionPlan) blockHeads() int { return min(p.heads/p.groups, p.blockQueries) }

// runTokens returns the most tokens that share blocks. Packed, they are the fewest that fill theirs, if those are few.
func (p *attentionPlan) runTokens() int {
	const mostPacked = 16
	for tokens := 1; p.packed && tokens <= max(mostPacked, p.blockQueries/p.blockHeads()); tokens++ {
		if tokens*p.blockHeads()%p.blockQueries == 0 {
			return tokens
		}
	}
	return p.blockQueries / p.blockHeads()
}

// headBlocks returns the number of blocks that a run's heads need.
func (p *attentionPlan) headBlocks() int {
	return p.groups * kernels.CeilDiv(p.heads/p.groups, p.blockQueries) * kernels.CeilDiv(p.runTokens()*p.blockHeads(), p.blockQueries)
}

// maxSplits is the number of parts that the keys of all runs are cut into, before each run's is rounded up.
func (p *attentionPlan) maxSplits() int { return max(p.blocks/p.headBlocks(), 1) }

// maxItems is the length that a step's items are padded to. With few tokens [attentionPlan.share] makes them all run at once, and
// further blocks, which would wait for room, would hold back the start of the next kernels.
func (p *attentionPlan) maxItems(tokens int, deep bool) int {
	switch {
	case p.kernel != blocksOfSegments:
		return tokens * kernels.CeilDiv(p.heads, p.blockQueries) * p.mostSegments(deep)
	case p.unsplit:
		return tokens * p.headBlocks()
	case 2*tokens <= p.maxSplits():
		return p.maxSplits() * p.headBlocks()
	}
	return (tokens + p.maxSplits()) * p.headBlocks()
}

// suitsFewQueries says that small blocks end sooner. They read a token's keys again for each few heads, which pays only while the GPU has room.
func (p *attentionPlan) suitsFewQueries(tokens int, manyKeys bool) bool {
	blocks := kernels.CeilDiv(p.heads, fewQueries)
	deepBatch := manyKeys && tokens > 1 && p.topK == 0
	return blocks == 1 || blocks == 2 && !p.hasWGMMA && !deepBatch || !manyKeys && tokens*blocks <= p.multiprocessors
}

// decodes says that the step takes kernels/attention_decode.cu.
func (p *attentionPlan) decodes() bool { return p.blockQueries == fewQueries }

// clusterSize returns how many blocks should share a selection's keys and merge their results, or 0 if those would take too long.
func (p *attentionPlan) clusterSize(tokens int) int {
	items, tiles := tokens*p.headBlocks(), kernels.CeilDiv(p.selectedKeys(), kernels.TileKeys)
	for members := kernels.MergingMembers; members > 1 && p.hasClusters; members-- {
		// A launch that merges takes about as long as two turns.
		if turns := kernels.CeilDiv(tiles, members); items <= clustersOf(members, p.multiprocessors) && turns <= 1+kernels.CeilDiv(tiles, max(p.maxSplits()/tokens, 1)) && turns < tiles {
			return kernels.CeilDiv(tiles, turns)
		}
	}
	return 0
}

// update plans a batch. In a replayable step the lists' lengths depend only on its shape.
func (p *attentionPlan) update(batch *backend.Batch, st *step) {
	tokens, fixed, expanded := len(batch.Tokens), st.replayable, st.expanded
	if p.blockQueries = manyQueries; p.latent && !p.ordered && !st.sharesKeys && p.suitsFewQueries(tokens, st.manyKeys) {
		p.blockQueries = fewQueries
	}
	if p.prompt = p.promptQueries > 0 && (!fixed || p.ordered && p.latent); p.prompt {
		p.blockQueries = p.promptQueries
	}
	p.packed = !fixed && tokens*p.heads >= p.blockQueries*p.multiprocessors
	switch p.kernel = p.chooseOrdered(tokens, st); p.kernel {
	case twoPasses:
		p.blockQueries, p.prompt, p.packed = kernels.TwoPassQueries, false, true
	case clustersOfASegment:
		p.blockQueries, p.prompt, p.packed = manyQueries, false, true
	}
	if p.blocks = p.multiprocessors; p.precedesChain && fixed && tokens == 1 && !st.manyKeys && p.decodes() {
		if p.blocks /= 2; p.topK > 0 {
			p.blocks = min(p.blocks, kernels.CeilDiv(p.selectedKeys(), kernels.TileKeys)*p.headBlocks())
		}
	}
	if p.unsplit, p.members = p.isUncut(), 0; fixed && p.topK > 0 && p.decodes() {
		p.members = p.clusterSize(tokens)
		p.unsplit = p.members > 0 || 2*tokens > p.maxSplits()
	}
	p.findRuns(batch, expanded)
	p.items, p.merges = p.items[:0], p.merges[:0]
	share, part := p.share(), 0
	// In a prompt the later tokens have more keys, and long blocks should start first.
	for _, run := range slices.Backward(p.runs) {
		if run.paired {
			continue
		}
		parts := p.split(run, kernels.CeilDiv(run.keys, share*kernels.TileKeys), part)
		for i := 0; parts > 1 && i < run.tokens; i++ {
			p.merges = append(p.merges, kernels.MergeItem{Token: int32(run.token + i), Part: int32(part), Parts: int32(parts)})
			part += parts
		}
	}
	if p.addPairedItems(); !fixed || p.takes == onlyExpanded {
		return
	}
	if p.items = padded(p.items, p.maxItems(tokens, st.tooDeep)); !p.unsplit {
		p.merges = padded(p.merges, tokens)
	}
}

// split adds a run's items, with its keys cut over about the given number of blocks. It returns how many partial
// results each token gets, which are numbered from firstPart.
func (p *attentionPlan) split(run tokenRun, blocks, firstPart int) (parts int) {
	if p.unsplit {
		blocks = 1
	}
	blocks = max(blocks, 1) // A stripe may have no key yet, and must still give a result.
	unit := kernels.TileKeys
	if p.ordered {
		unit = p.segmentKeys(run.keys)
	}
	units := max(kernels.CeilDiv(run.keys, unit), 1)
	if p.kernel != blocksOfSegments {
		blocks = units
	}
	if parts = blocks; p.ordered && blocks > 1 {
		// A few blocks with one segment more would run on alone, when they no longer fill the memory's bandwidth.
		if blocks, parts = kernels.CeilDiv(units, kernels.CeilDiv(units, blocks)), units; firstPart+parts*run.tokens > p.maxParts {
			blocks, parts = 1, 1
		}
	}
	if p.decodes() { // Those blocks take the tiles in turn.
		for block := range blocks {
			p.addItems(run, block*kernels.TileKeys, run.keys, firstPart+block, parts)
		}
		return parts
	}
	for block := range blocks {
		first, end, part := units*block/blocks, units*(block+1)/blocks, block
		if p.ordered {
			part = first
		}
		p.addItems(run, first*unit, min(end*unit, run.keys), firstPart+part, parts)
	}
	return parts
}

// share returns the most tiles of keys that a block takes: the fewest with which all blocks run at once, if that is
// near an even share.
func (p *attentionPlan) share() int {
	blocks := func(share int) (n int) {
		for _, run := range p.runs {
			n += max(kernels.CeilDiv(run.keys, share*kernels.TileKeys), 1)
		}
		return n
	}
	even := max(kernels.CeilDiv(blocks(1), p.maxSplits()), 1)
	if len(p.runs) > p.maxSplits() {
		return 2 * even // The GPU is full anyway, so merging pays only for a straggler.
	}
	for share := even; share < 2*even; share += kernels.CeilDiv(even, 8) {
		if blocks(share) <= p.maxSplits() {
			return share
		}
	}
	if blocks(2*even) <= p.maxSplits() { // always, if the runs are at most half of that
		return 2 * even
	}
	return even
}

func (p *attentionPlan) findRuns(batch *backend.Batch, expanded expandedRun) {
	p.runs = p.runs[:0]
	token := 0
	for _, sequence := range batch.Sequences {
		isExpanded := expanded.count > 0 && token == expanded.token
		if p.takes != allRuns && isExpanded != (p.takes == onlyExpanded) {
			token += sequence.Count
			continue
		}
		for position, end := sequence.Position, sequence.Position+sequence.Count; position < end; {
			run := tokenRun{token: token, tokens: 1, keys: p.selectedKeys(), selected: p.topK > 0 && position >= p.topK, paired: isExpanded && p.prompt && p.isDenseOnHopper()}
			if run.selected && p.ratio > 1 && p.stripe.Degree <= 1 {
				run.keys -= p.ratio - 1 - (position+1)%p.ratio // what the open block lacks
			} else if !run.selected {
				if run.tokens = min(p.runTokens(), end-position); p.topK > 0 {
					run.tokens = min(run.tokens, p.topK-position)
				}
				for p.segmentKeys(p.stripe.Count(position+run.tokens)) != p.segmentKeys(p.stripe.Count(position+1)) {
					run.tokens--
				}
				run.keys = p.stripe.Count(position + run.tokens)
			}
			p.runs = append(p.runs, run)
			token, position = token+run.tokens, position+run.tokens
		}
	}
}

// addItems adds an item of a run's keys for each block of heads.
func (p *attentionPlan) addItems(run tokenRun, firstKey, endKey, part, parts int) {
	item := kernels.AttentionItem{
		Token: int32(run.token), Tokens: int32(run.tokens), Selected: kernels.Flag(run.selected),
		FirstKey: int32(firstKey), EndKey: int32(endKey), Part: int32(part), Parts: int32(parts), SegmentKeys: int32(p.segmentKeys(run.keys)),
	}
	inGroup := p.heads / p.groups
	for first := 0; first < p.heads; first += int(item.Heads) {
		item.Head, item.Heads = int32(first), int32(min(inGroup-first%inGroup, p.blockQueries))
		for item.FirstQuery = 0; item.FirstQuery < item.Tokens*item.Heads; item.FirstQuery += int32(p.blockQueries) {
			p.items = append(p.items, item)
		}
	}
}

// padded extends a list with zeros, within its capacity.
func padded[T any](list []T, length int) []T {
	clear(list[len(list):length])
	return list[:length]
}
