package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// The shape of a block of kernels/attention.cu.
const (
	manyQueries = 64
	fewQueries  = 32
	tileKeys    = 32
)

// A headLayout is what attention's work depends on, the batch aside. Layers with equal ones share a plan.
type headLayout struct {
	heads, groups         int
	valueSize, rowColumns int
	topK                  int // 0 for dense attention
	// allowsFew says that decode steps may use blocks of fewQueries.
	allowsFew bool
}

// An attentionPlan cuts a step's attention into blocks' work. Keys are split only as far as it takes to give every
// multiprocessor a share, and in proportion to their number, so one long sequence among short ones is no straggler.
type attentionPlan struct {
	headLayout
	multiprocessors int
	// ordered cuts keys only between segments, and gives each segment of a split run a partial result.
	ordered  bool
	maxParts int // partial results

	items        []attentionItem
	merges       []mergeItem
	blockQueries int
	runs         []tokenRun

	// These are on the GPU.
	itemsAt, mergesAt      address
	partial, partialWeight address
}

// A tokenRun is the tokens that share blocks.
type tokenRun struct {
	token, tokens, keys int
	selected            bool
}

func newAttentionPlan(layout headLayout, multiprocessors int, limits device.Limits, ordered bool) *attentionPlan {
	p := &attentionPlan{headLayout: layout, multiprocessors: multiprocessors, ordered: ordered, runs: make([]tokenRun, 0, limits.Tokens)}
	items := 0
	for _, p.blockQueries = range []int{fewQueries, manyQueries} {
		// A run that is split has more than one share of the keys, so rounding up at most doubles its parts.
		items, p.maxParts = max(items, p.maxItems(limits.Tokens)), max(p.maxParts, 2*p.maxSplits()*p.blockTokens())
	}
	if ordered {
		// Runs that find no room are not split, which is slower and gives the same bits.
		const scratchBytes = 256 << 20
		p.maxParts = min(limits.Tokens*segments(limits.Context), scratchBytes/sizeOf[bf16](p.heads*p.valueSize))
	}
	p.items, p.merges = make([]attentionItem, 0, items), make([]mergeItem, 0, limits.Tokens)
	return p
}

// Segments are short at first, so that a short context is spread over many blocks. ends_segment in
// kernels/attention.cu knows the same lengths.
const shortSegment, shortSegments, longSegment = 128, 16, 256

// segments returns the number of segments that hold the first keys.
func segments(keys int) int {
	short := min(keys, shortSegment*shortSegments)
	return ceilDiv(short, shortSegment) + ceilDiv(keys-short, longSegment)
}

// segmentStart returns the first key of a segment.
func segmentStart(index int) int {
	return min(index, shortSegments)*shortSegment + max(index-shortSegments, 0)*longSegment
}

// blockHeads and blockTokens return the most heads and tokens that a block takes.
func (p *attentionPlan) blockHeads() int  { return min(p.heads/p.groups, p.blockQueries) }
func (p *attentionPlan) blockTokens() int { return p.blockQueries / p.blockHeads() }

// headBlocks returns the number of blocks that a token's heads need.
func (p *attentionPlan) headBlocks() int { return p.groups * ceilDiv(p.heads/p.groups, p.blockQueries) }

// maxSplits is the number of parts that the keys of all runs are cut into, before each run's is rounded up.
func (p *attentionPlan) maxSplits() int { return max(p.multiprocessors/p.headBlocks(), 1) }

func (p *attentionPlan) maxItems(tokens int) int { return (tokens + p.maxSplits()) * p.headBlocks() }

// update plans a batch. With fixed set, the lists' lengths depend only on the number of tokens, as a graph needs.
func (p *attentionPlan) update(batch *device.Batch, fixed, sharesKeys bool) {
	// Blocks of few queries read a token's keys once for each 32 heads, which pays only while the GPU has room.
	const mostRereads = 8
	tokens := len(batch.Tokens)
	if p.blockQueries = manyQueries; p.allowsFew && !sharesKeys && tokens*(ceilDiv(p.heads, fewQueries)-1) <= mostRereads {
		p.blockQueries = fewQueries
	}
	p.findRuns(batch)
	p.items, p.merges = p.items[:0], p.merges[:0]
	share, part := p.share(), 0
	// In a prompt the later tokens have more keys, and long blocks should start first.
	for _, run := range slices.Backward(p.runs) {
		parts := p.split(run, ceilDiv(run.keys, share*tileKeys), part)
		for i := 0; parts > 1 && i < run.tokens; i++ {
			p.merges = append(p.merges, mergeItem{int32(run.token + i), int32(part), int32(parts)})
			part += parts
		}
	}
	if fixed {
		p.items, p.merges = padded(p.items, p.maxItems(tokens)), padded(p.merges, tokens)
	}
}

// split adds a run's items, with its keys cut over about the given number of blocks. It returns how many partial
// results each token gets, which are numbered from firstPart.
func (p *attentionPlan) split(run tokenRun, blocks, firstPart int) (parts int) {
	parts = blocks
	if p.ordered && blocks > 1 {
		if parts = segments(run.keys); firstPart+parts*run.tokens > p.maxParts {
			blocks, parts = 1, 1
		}
	}
	tiles := ceilDiv(run.keys, tileKeys)
	// start returns a block's first key, and its first partial result.
	start := func(block int) (key, part int) {
		if key = tiles * block / blocks * tileKeys; !p.ordered {
			return key, block
		}
		return segmentStart(segments(key)), segments(key)
	}
	for block := range blocks {
		first, part := start(block)
		if end, _ := start(block + 1); first < min(end, run.keys) {
			p.addItems(attentionItem{
				token: int32(run.token), tokens: int32(run.tokens), selected: flag(run.selected),
				firstKey: int32(first), endKey: int32(min(end, run.keys)), part: int32(firstPart + part), parts: int32(parts),
			})
		}
	}
	return parts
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
	if len(p.runs) > p.maxSplits() {
		return 2 * even // The GPU is full anyway, so merging pays only for a straggler.
	}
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
		item.head, item.heads = int32(first), int32(min(inGroup-first%inGroup, p.blockQueries))
		p.items = append(p.items, item)
	}
}

// padded extends a list with zeros, within its capacity.
func padded[T any](list []T, length int) []T {
	clear(list[len(list):length])
	return list[:length]
}
