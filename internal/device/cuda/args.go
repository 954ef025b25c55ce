package cuda

import "time"

// These structs mirror those in kernels/, which say what each field means. A test compares their sizes.

// bf16 is a bfloat16 value's bits.
type bf16 = uint16

func flag(set bool) int32 {
	if set {
		return 1
	}
	return 0
}

// activations.cuh

type tokenInfo struct{ id, position, table, row int32 }

type source struct {
	staged, squares                address
	stride, parts, headStep, slots int32
	epsilon, inverseWidth          float32
}

type sink struct {
	values, staged, norm, squares address
	stride, parts, headStep, add  int32
}

// rope.cuh, latent.cuh and router.cuh

type ropeArgs struct {
	turns            address
	pairs, halfSplit int32
	gain             float32
}

type latentRowsArgs struct {
	tokens, kv, query, norm, cache, absorbed address
	rope                                     ropeArgs
	kvStride, queryStride, absorbedStride    int32
	heads, nope, fp8                         int32
	epsilon                                  float32
}

type routerArgs struct {
	logits, bias, places                                               address
	biasStride, stride, experts, used, first, held, softmax, normalise int32
	scale                                                              float32
}

// product.cuh and pack.cu

type packedMatrix struct {
	data                           address
	kind, chunkBytes, rows, chunks int32
}

type segment struct {
	matrix, up          packedMatrix
	sink                sink
	firstBlock, columns int32
}

type group [3]int32 // which only kernels read and write

const maxSegments = 4

type productMode int32

const (
	modePlain productMode = iota
	modeGrouped
	modeBySlot
	modeSummed
)

type productArgs struct {
	in                                 source
	segments                           [maxSegments]segment
	groups, order                      address
	router                             routerArgs
	latent                             latentRowsArgs
	mode                               productMode
	segmentCount, tokens, slots, gated int32
	blockTiles, split, capacity        int32
	repeatable                         int32
}

type packingArgs struct {
	matrix                       packedMatrix
	source                       address
	firstTile, rowBytes, columns int32
}

// attention.cu

type attentionItem struct {
	token, tokens, head, heads, firstKey, endKey, selected, part, parts int32
}

type attentionArgs struct {
	items, tokens, tables, selection, query, cache, out, partial, partialWeight address
	queryStride, outStride, topK, heads, groups, valueSize, fp8                 int32
	scale                                                                       float32
}

type mergeItem struct{ token, part, parts int32 }

type mergeArgs struct {
	items, partial, partialWeight, out       address
	outStride, heads, valueSize, sharersLog2 int32
}

// cache.cu

type headsArgs struct {
	values, bias, norm address
	stride             int32
	epsilon            float32
}

type headRowsArgs struct {
	tokens                             address
	key, value, query                  headsArgs
	rotated, cache                     address
	rope                               ropeArgs
	rotatedStride, heads, size, padded int32
}

// groups.cu

type groupExclusionArgs struct {
	router             routerArgs
	biases             address
	groups, kept, best int32
}

// draft.cu

type normalisedPart struct {
	values, weights, rows address
	stride                int32
	epsilon               float32
}

type normalisationArgs struct {
	parts [2]normalisedPart
	sink  sink
	width int32
}

// select.cu

type indexRowsArgs struct {
	tokens, query, key, weights, normWeight, normBias, cache, queries, headWeights address
	rope                                                                           ropeArgs
	queryStride, keyStride, weightsStride, heads, paddedHeads, topK                int32
	epsilon, scale                                                                 float32
}

type scoringArgs struct {
	tokens, tables, cache, queries, headWeights, scores, positions, rows address
	listedScores, listedPositions                                        address
	parts, listedStride                                                  int32
	firstToken, endToken, blockTokens, stride, paddedHeads, topK         int32
}

// sample.cu

type outputInfo struct {
	seed                              uint64
	adjustments, allowed, choice      address
	temperature, topP, minP           float32
	topK, top, score, adjustmentCount int32
}

type samplingArgs struct {
	outputs, logits, adjusted, sampled address
	stride, vocabulary                 int32
}

// rows.cu

type embeddingArgs struct {
	tokens, sampled, table              address
	sink                                sink
	kind, rowBytes, width, first, count int32
}

type rowCopyArgs struct {
	values, staged, rows address
	sink                 sink
	stride, width        int32
}

type combinationArgs struct {
	results, experts, weights address
	sink                      sink
	stride, width, slots      int32
}

type routingArgs struct {
	router           routerArgs
	experts, weights address
	tokens, slots    int32
}

type groupingArgs struct {
	experts, order, groups address
	slots, run, maxGroups  int32
}

type stampArgs struct{ time address }

// offload.cu

type mailboxArgs struct {
	asked, answered, experts, weights, in, out address
	width                                      int32
}

type questionArgs struct {
	mailbox  mailboxArgs
	in       source
	router   routerArgs
	places   address
	resident int32
}

type answerArgs struct {
	mailbox  mailboxArgs
	sink     sink
	patience time.Duration
}

// exchange.cu

type exchangeArgs struct {
	inboxes                                  [maxRanks]address
	ledger, missing                          address
	patience                                 time.Duration
	part                                     address
	sink                                     sink
	starts                                   [maxRanks + 1]int32
	gather, rank, ranks, rows, stride, width int32
}
