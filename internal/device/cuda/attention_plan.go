package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// The shape of a block of kernels/attention.cu.
const (
	blockQueries = 64
	tileKeys     = 32
)

// A headLayout is what attention's work depends on, the batch aside. Layers with equal ones share a plan.
type headLayout struct {
	heads, groups         int
	valueSize, rowColumns int
	topK                  int // 0 for dense attention
}

// An attentionPlan cuts a step's attention into blocks' work. Keys are split only as far as it takes to give every
// multiprocessor a share, and in proportion to their number, so one long sequence among short ones is no straggler.
type attentionPlan struct {
	headLayout
	multiprocessors int

	items  []attentionItem
	merges []mergeItem
	// mostQueries is the most that one item has.
	mostQueries int
	runs        []tokenRun

	// These are on the GPU.
	itemsAt, mergesAt      address
	partial, partialWeight address
}

// A tokenRun is the tokens that share blocks.
type tokenRun struct {
	token, tokens, keys int
	selected            bool
}

func newAttentionPlan(layout headLayout, multiprocessors, maxTokens int) *attentionPlan {
	p := &attentionPlan{headLayout: layout, multiprocessors: multiprocessors, runs: make([]tokenRun, 0, maxTokens)}
	p.items, p.merges = make([]attentionItem, 0, p.maxItems(maxTokens)), make([]mergeItem, 0, maxTokens)
	return p
}

// blockHeads and blockTokens return the most heads and tokens that a block takes.
func (p *attentionPlan) blockHeads() int  { return min(p.heads/p.groups, blockQueries) }
func (p *attentionPlan) blockTokens() int { return blockQueries / p.blockHeads() }

// headBlocks returns the number of blocks that a token's heads need.
func (p *attentionPlan) headBlocks() int { return p.groups * ceilDiv(p.heads/p.groups, blockQueries) }

// maxSplits is the number of parts that the keys of all runs are cut into, before each run's is rounded up.
func (p *attentionPlan) maxSplits() int { return max(p.multiprocessors/p.headBlocks(), 1) }

func (p *attentionPlan) maxItems(tokens int) int { return (tokens + p.maxSplits()) * p.headBlocks() }

// maxParts bounds the partial results. A run that is split has more than one share, so rounding up at most doubles it.
func (p *attentionPlan) maxParts() int { return 2 * p.maxSplits() * p.blockTokens() }

// update plans a batch. With fixed set, the lists' lengths depend only on the number of tokens, as a graph needs.
func (p *attentionPlan) update(batch *device.Batch, fixed bool) {
	p.findRuns(batch)
	p.items, p.merges, p.mostQueries = p.items[:0], p.merges[:0], 0
	share, part := p.share(), 0
	// In a prompt the later tokens have more keys, and long blocks should start first.
	for _, run := range slices.Backward(p.runs) {
		tiles := ceilDiv(run.keys, tileKeys)
		parts := ceilDiv(tiles, share)
		for split := range parts {
			p.addItems(attentionItem{
				token: int32(run.token), tokens: int32(run.tokens), selected: flag(run.selected),
				firstKey: int32(tiles * split / parts * tileKeys), endKey: int32(min(tiles*(split+1)/parts*tileKeys, run.keys)),
				part: int32(part + split), parts: int32(parts),
			})
		}
		for i := 0; parts > 1 && i < run.tokens; i++ {
			p.merges = append(p.merges, mergeItem{int32(run.token + i), int32(part), int32(parts)})
			part += parts
		}
		p.mostQueries = max(p.mostQueries, run.tokens*p.blockHeads())
	}
	if fixed {
		p.items, p.merges = padded(p.items, p.maxItems(len(batch.Tokens))), padded(p.merges, len(batch.Tokens))
	}
}

// share returns the most tiles of keys that a block takes: the fewest with which all blocks run at once, if that is
// near an even share.
func (p *attentionPlan) share() int {
	blocks := func(share int) (n int) {
		for _, run := range p.runs {
			n += ceilDiv(run.keys, share*tileKeys)
		}
		return n
	}
	even := ceilDiv(blocks(1), p.maxSplits())
	for share := even; share <= 2*even; share += ceilDiv(even, 8) {
		if blocks(share) <= p.maxSplits() {
			return share
		}
	}
	return even
}

func (p *attentionPlan) findRuns(batch *device.Batch) {
	p.runs = p.runs[:0]
	token := 0
	for _, sequence := range batch.Sequences {
		for position, end := sequence.Position, sequence.Position+sequence.Count; position < end; {
			run := tokenRun{token: token, tokens: 1, keys: p.topK, selected: p.topK > 0 && position >= p.topK}
			if !run.selected {
				if run.tokens = min(p.blockTokens(), end-position); p.topK > 0 {
					run.tokens = min(run.tokens, p.topK-position)
				}
				run.keys = position + run.tokens
			}
			p.runs = append(p.runs, run)
			token, position = token+run.tokens, position+run.tokens
		}
	}
}

// addItems adds the item once for each block of heads.
func (p *attentionPlan) addItems(item attentionItem) {
	inGroup := p.heads / p.groups
	for first := 0; first < p.heads; first += int(item.heads) {
		item.head, item.heads = int32(first), int32(min(inGroup-first%inGroup, blockQueries))
		p.items = append(p.items, item)
	}
}

// padded extends a list with zeros, within its capacity.
func padded[T any](list []T, length int) []T {
	clear(list[len(list):length])
	return list[:length]
}
