package cuda

import (
	"math"

	"github.com/lucid/lucid/internal/device"
)

const (
	// indexSize is the one width of the indexer's heads that the kernels are built for.
	indexSize = 128
	// maxScores bounds the scratch for the indexer's scores. A step whose tokens times context is more takes turns.
	maxScores = 32 << 20
	// Selection takes two stages, with up to listParts blocks for each token, in steps of at most listTokens.
	listTokens, listParts = 32, 8
)

// A selector holds the latest selection, and the scratch that makes it.
type selector struct {
	topK                          int
	queries, headWeights, scores  address
	scoreCount                    int
	listedScores, listedPositions address
	// positions and rows list the selection of each token that sees more than topK positions.
	positions, rows address
}

func (c *compiler) selectPositions(op *device.Select) {
	if op.Dim != indexSize {
		c.refuse("its heads are %d wide, not %d", op.Dim, indexSize)
		return
	}
	k, tokens, context := &c.backend.kernels, c.limits.Tokens, roundUp(c.limits.Context, 4)
	heads, topK := roundUp(op.Heads, 16), min(op.TopK, context)
	type key struct{ indexHeads, topK int }
	sel := shared(c, key{heads, topK}, func() *selector {
		scores := max(min(tokens*context, maxScores), context)
		return &selector{
			topK: topK, scoreCount: scores, scores: allocate[float32](c.memory, scores),
			queries: allocate[bf16](c.memory, tokens*heads*indexSize), headWeights: allocate[float32](c.memory, tokens*heads),
			listedScores: allocate[float32](c.memory, listTokens*listParts*topK), listedPositions: allocate[int32](c.memory, listTokens*listParts*topK),
			positions: allocate[int32](c.memory, tokens*topK), rows: allocate[int32](c.memory, tokens*topK),
		}
	})
	c.current.selector = sel
	if c.smallestTopK == 0 || topK < c.smallestTopK {
		c.smallestTopK = topK
	}

	query, indexKey, weights := c.buffer(op.Query), c.buffer(op.Key), c.buffer(op.Weights)
	rows := &indexRowsArgs{
		query: query.values, key: indexKey.values, weights: weights.values,
		normWeight: c.vector(op.KeyNorm.Weight), normBias: c.vector(op.KeyNorm.Bias),
		queries: sel.queries, headWeights: sel.headWeights, rope: c.rope(op.Rope),
		queryStride: int32(query.stride), keyStride: int32(indexKey.stride), weightsStride: int32(weights.stride),
		heads: int32(op.Heads), paddedHeads: int32(heads), topK: int32(topK),
		epsilon: op.KeyNorm.Epsilon, scale: float32(1 / math.Sqrt(float64(op.Heads*op.Dim))),
	}
	scoring := &scoringArgs{
		queries: sel.queries, headWeights: sel.headWeights, scores: sel.scores, positions: sel.positions, rows: sel.rows,
		listedScores: sel.listedScores, listedPositions: sel.listedPositions, listedStride: int32(listParts * topK),
		paddedHeads: int32(heads), topK: int32(topK),
	}
	c.cache(sizeOf[bf16](indexSize), &rows.cache, &scoring.cache)

	multiprocessors := c.backend.multiprocessors
	c.add(func(s *stream, st *step) {
		rows.tokens, scoring.tokens, scoring.tables = st.tokens, st.tokens, st.tables
		if !st.selects {
			k.cacheIndex.launch(s, grid{x: st.rows, threads: indexSize}, rows)
			return
		}
		k.cacheIndex.launch(s, grid{x: st.rows, y: heads/16 + 1, threads: indexSize}, rows)
		// Tokens of one sequence share a block's keys. Those of a decode step share none.
		stride, blockTokens := roundUp(st.longest, 4), 32
		if st.replayable {
			stride, blockTokens = context, 1
		}
		scoring.stride, scoring.blockTokens = int32(stride), int32(blockTokens)
		if scoring.parts = 1; st.rows <= listTokens {
			scoring.parts = listParts
		}
		turn := ceilDiv(st.rows, ceilDiv(st.rows, sel.scoreCount/stride))
		for first := 0; first < st.rows; first += turn {
			count := min(turn, st.rows-first)
			scoring.firstToken, scoring.endToken = int32(first), int32(first+count)
			g := grid{x: ceilDiv(stride, 256), y: ceilDiv(count, blockTokens), threads: 256}
			if st.replayable {
				g.x = min(g.x, max(2*multiprocessors/count, 32))
			}
			k.scorePositions.launch(s, g, scoring)
			if scoring.parts > 1 {
				k.shortlistPositions.launch(s, grid{x: count, y: listParts, threads: 1024}, scoring)
			}
			k.selectPositions.launch(s, grid{x: count, threads: 1024}, scoring)
		}
	})
}
