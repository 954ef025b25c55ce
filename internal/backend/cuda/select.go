package cuda

import (
	"math"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

const (
	// maxScores bounds the scratch for the indexer's scores. A step whose tokens times keys is more takes turns.
	maxScores = 64 << 20
	// Of more scores than one block holds, selection takes two stages, with up to listParts blocks for each token, in steps
	// of at most listTokens.
	listTokens, listParts = 32, 8
	// mostPairedTokens is the largest step whose tokens are scored in pairs. A larger one is scored as it absorbs its queries.
	mostPairedTokens = 4
)

// A selection is a buffer of the kind [program.Selection]. It lists the keys of each token that has more candidates than it keeps.
type selection struct {
	program.Row
	kernels.Winners
	// attended lists the rows of attention's cache. They are the winners' own, unless those are blocks.
	attended driver.Address
}

// indexerScratch is private to a [program.Select] while it runs.
type indexerScratch struct {
	queries, headWeights, scores driver.Address
	scoreCount                   int
}

// A selector turns scores into a selection.
type selector interface {
	// begin and end surround the turns of a step, in each of which take gets the scores of some tokens.
	begin(l *launch.List, st *step)
	take(l *launch.List, st *step, scoring *kernels.ScoringArgs)
	end(l *launch.List, st *step)
}

func (c *compiler) selectPositions(op *program.Select) {
	if op.Dim != kernels.IndexSize {
		c.refuse("its heads are %d wide, not %d", op.Dim, kernels.IndexSize)
		return
	}
	if op.TopK != c.program.Width(op.Out) {
		c.refuse("it selects %d positions for a buffer of %d", op.TopK, c.program.Width(op.Out))
	}
	tokens, stripe := c.limits.Tokens, c.stripe.Of(op.Ratio)
	heads, topK, mostKeys := kernels.RoundUp(op.Heads, 16), min(op.TopK, c.limits.Context), scoreStride(stripe, c.limits.Context)
	if topK > kernels.MaxTopK && topK < c.limits.Context {
		c.refuse("it selects %d positions, and the most is %d", topK, kernels.MaxTopK)
	}
	type key struct{ indexHeads int }
	scratch := shared(c, key{heads}, func() *indexerScratch {
		scores := max(min(tokens*mostKeys, maxScores), min(tokens, mostPolledTokens)*mostKeys) // Polled heads need one turn.
		return &indexerScratch{
			scoreCount: scores, scores: driver.Allocate[float32](c.memory, scores),
			queries: driver.Allocate[bf16](c.memory, tokens*heads*kernels.IndexSize), headWeights: driver.Allocate[float32](c.memory, tokens*heads),
		}
	})
	out := c.selections[op.Out]
	if out == nil {
		out = &selection{Row: program.Row{Width: topK, Ratio: op.Ratio}}
		out.TopK = int32(topK)
		out.Keys, out.attended = driver.Allocate[int32](c.memory, tokens*topK), driver.Allocate[int32](c.memory, tokens*out.Positions())
		if op.Ratio <= 1 {
			out.Rows = out.attended
		}
		c.selections[op.Out] = out
	}
	if c.denseUpTo == 0 || out.Positions() < c.denseUpTo {
		c.denseUpTo = out.Positions()
	}

	query, indexKey, weights := c.buffer(op.Query), c.buffer(op.Key), c.buffer(op.HeadWeights)
	rows := &kernels.IndexRowsArgs{
		Query: query.values, Key: indexKey.values, Weights: weights.values,
		Queries: scratch.queries, HeadWeights: scratch.headWeights, Rope: c.rope(op.Rope), Stripe: stripeArgs(stripe),
		QueryStride: int32(query.stride), KeyStride: int32(indexKey.stride), WeightsStride: int32(weights.stride),
		Heads: int32(op.Heads), PaddedHeads: int32(heads), TopK: int32(topK),
		Scale: float32(0.5 / math.Sqrt(float64(op.Heads*op.Dim))), // The kernels double the ReLU.
	}
	if op.KeyNorm != nil {
		rows.NormWeight, rows.NormBias, rows.Epsilon = c.vector(op.KeyNorm.Weight), c.vector(op.KeyNorm.Bias), op.KeyNorm.Epsilon
	}
	scoring := &kernels.ScoringArgs{
		Queries: scratch.queries, HeadWeights: scratch.headWeights, Scores: scratch.scores, Stripe: stripeArgs(stripe),
		PaddedHeads: int32(heads), TopK: int32(topK),
	}
	var choose selector
	if stripe.Degree > 1 {
		choose = c.newGroupSelector(out)
	} else {
		choose = c.newWholeSelector(out)
	}

	device := c.backend
	c.add(func(l *launch.List, st *step) {
		rows.Tokens, rows.Tables, scoring.Tokens, scoring.Tables = st.tokens, st.tables, st.tokens, st.tables
		rows.Cache, scoring.Cache = st.cache, st.cache
		if rows.Jobs = 1; st.selects {
			rows.Jobs = kernels.IndexJobs
		}
		if launch.AddKernel(l, kernels.CacheIndex, launch.Grid{X: st.rows, Threads: 32 * int(rows.Jobs)}, rows); !st.selects {
			return
		}
		stride := scoreStride(stripe, st.longest)
		if st.replayable {
			stride = mostKeys
		}
		scoring.Stride = int32(stride)
		choose.begin(l, st)
		turn := kernels.CeilDiv(st.rows, kernels.CeilDiv(st.rows, scratch.scoreCount/stride))
		for first := 0; first < st.rows; first += turn {
			scoring.FirstToken, scoring.EndToken = int32(first), int32(min(first+turn, st.rows))
			device.lowerScoring(l, st, scoring)
			choose.take(l, st, scoring)
		}
		choose.end(l, st)
	})
	if op.Ratio > 1 {
		c.expandBlocks(out)
	}
}

// lowerScoring adds the scoring of a turn's tokens. Those of one sequence share a block's keys, and those of a decode step none.
func (b *Backend) lowerScoring(l *launch.List, st *step, a *kernels.ScoringArgs) {
	tokens, keys := int(a.EndToken-a.FirstToken), int(a.Stride)
	stagedBytes := int(a.PaddedHeads) * (driver.SizeOf[bf16](kernels.IndexSize) + driver.SizeOf[float32](1))
	switch {
	case st.replayable && st.pairs && tokens == st.rows && tokens <= mostPairedTokens && 2*stagedBytes <= kernels.MaxSharedBytes:
		shares := min(kernels.CeilDiv(keys, 32), max(b.multiprocessors/(tokens/2), 1))
		launch.AddKernel(l, kernels.ScorePairPositions, launch.Grid{X: shares, Y: tokens / 2, Threads: 256, SharedBytes: 2 * stagedBytes}, a)
	case st.replayable && stagedBytes <= kernels.MaxSharedBytes:
		const fewestShares = 16 // of a long context among short ones
		shares := min(kernels.CeilDiv(keys, 32), max(2*b.multiprocessors/tokens, fewestShares), b.multiprocessors)
		launch.AddKernel(l, kernels.ScoreTokenPositions, launch.Grid{X: shares, Y: tokens, Threads: 256, SharedBytes: stagedBytes}, a)
	case b.modules.Hopper() && a.PaddedHeads == kernels.PromptHeads:
		// A block's queries take as long to load as a few hundred keys to score, so keys are split only to fill the GPU, and
		// to keep a block of many sequences from straggling.
		const blockKeys = 8192
		runs := kernels.CeilDiv(tokens, kernels.PromptTokens)
		wave := max(b.multiprocessors/runs, 1)
		splits := min(wave*max(keys/blockKeys/wave, 1), kernels.CeilDiv(keys, kernels.PromptKeys))
		launch.AddKernel(l, kernels.ScorePromptPositions, launch.Grid{X: splits, Y: runs, Threads: kernels.PromptThreads, SharedBytes: kernels.PromptSharedBytes}, a)
	default:
		launch.AddKernel(l, kernels.ScorePositions, launch.Grid{X: kernels.CeilDiv(keys, 256), Y: kernels.CeilDiv(tokens, 32), Threads: 256}, a)
	}
}

// scoreStride returns the room for the scores of a token that sees so many positions, in whole cache lines.
func scoreStride(s program.Stripe, positions int) int {
	return kernels.RoundUp(max(s.Count(positions/max(s.Ratio, 1)), 1), 32)
}

// topKGrid returns a block for each of some tokens that have up to so many scores. With many tokens, smaller blocks hide each
// other's barriers.
func topKGrid(tokens, scores, topK, multiprocessors int) launch.Grid {
	const fewScores = 8 // for each thread
	threads := 1024
	if tokens > multiprocessors && scores <= 3*512*kernels.HeldScores { // That gains more than reading them again loses.
		threads = 512
	}
	for threads > 256 && (tokens*threads > 1024*multiprocessors && scores <= threads/2*kernels.HeldScores || scores <= threads/2*fewScores) {
		threads /= 2
	}
	return launch.Grid{X: tokens, Threads: threads, SharedBytes: kernels.SelectionBytes(topK)}
}

// A wholeSelector has all of a token's scores.
type wholeSelector struct {
	args            kernels.SelectingArgs
	multiprocessors int
}

func (c *compiler) newWholeSelector(out *selection) *wholeSelector {
	type key struct{ listedTopK int }
	args := *shared(c, key{out.Width}, func() *kernels.SelectingArgs {
		count := listTokens * listParts * out.Width
		return &kernels.SelectingArgs{ListedScores: driver.Allocate[float32](c.memory, count), ListedKeys: driver.Allocate[int32](c.memory, count)}
	})
	args.Stripe, args.Winners = stripeArgs(c.stripe.Of(out.Ratio)), out.Winners
	return &wholeSelector{args, c.backend.multiprocessors}
}

func (s *wholeSelector) begin(*launch.List, *step) {}
func (s *wholeSelector) end(*launch.List, *step)   {}

func (s *wholeSelector) take(l *launch.List, st *step, scoring *kernels.ScoringArgs) {
	a, tokens := &s.args, int(scoring.EndToken-scoring.FirstToken)
	a.Tokens, a.Winners.Tables, a.Scores, a.FirstToken, a.Stride, a.MostParts = st.tokens, st.tables, scoring.Scores, scoring.FirstToken, scoring.Stride, 1
	if st.rows <= listTokens && a.Stride > kernels.OneStageScores {
		a.MostParts = listParts
		launch.AddKernel(l, kernels.ShortlistPositions, launch.Grid{X: tokens, Y: listParts, Threads: 1024, SharedBytes: kernels.SelectionBytes(int(a.Winners.TopK))}, a)
	}
	launch.AddKernel(l, kernels.SelectPositions, topKGrid(tokens, int(a.Stride), int(a.Winners.TopK), s.multiprocessors), a)
}
