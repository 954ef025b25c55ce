package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// scoreWhileAbsorbing is a rule of [fuser.fuse]. It replaces an absorption that writes both caches' rows, and the scoring that
// follows, by kernels/absorb_and_score.cu.
func (f *fuser) scoreWhileAbsorbing(last, next []launch.Record) bool {
	// With these, two blocks fit on a multiprocessor of any GPU, and a lone token's beside a chain.
	const mostBytes, threads, loneThreads = 46 << 10, 256, 128
	absorb, scoring := takingCacheRows(last), argsAt(next, 0, kernels.ScoreTokenPositions)
	if absorb == nil || scoring == nil || last[0].Kernel == kernels.ID(kernels.GEMVGeneral) || !suitsOneLaunch(absorb, scoring) || scoring.PaddedHeads > loneThreads {
		return false
	}
	tokens, matrix := int(absorb.Tokens), &absorb.Segments[0].Matrices[0]
	args := kernels.AbsorbingScoringArgs{
		Scoring: *scoring, Index: absorb.Index, Latent: absorb.Latent, Matrix: *matrix, HeadStep: absorb.In.HeadStep, Lone: kernels.Flag(tokens == 1),
		StagedBytes: int32(kernels.RoundUp(next[0].Grid.SharedBytes, 128)),
		BufferBytes: int32(kernels.RoundUp(driver.SizeOf[bf16](min(tokens, kernels.AbsorbedTokens)*partUnit)+matrix.TileBytes(), 128)),
	}
	args.Scoring.Queries, args.Scoring.HeadWeights, args.Index.Queries, args.Index.HeadWeights = 0, 0, 0, 0
	grid := launch.Grid{X: 2 * f.multiprocessors, Threads: threads, AllShared: next[0].Grid.AllShared}
	if args.LatentWarps = 2; tokens == 1 {
		grid.X, grid.Threads, args.LatentWarps = f.multiprocessors, loneThreads, loneThreads/32
	}
	args.LatentBlocks = int32(kernels.CeilDiv(32*tokens*int(args.LatentWarps), grid.Threads))
	grid.X = max(grid.X, int(args.LatentBlocks)+tokens)
	jobs := int(absorb.Latent.Heads) * matrix.Tiles() * kernels.CeilDiv(tokens, kernels.AbsorbedTokens)
	blockJobs := kernels.CeilDiv(jobs, grid.X-int(args.LatentBlocks))
	if grid.SharedBytes = int(args.StagedBytes) + blockJobs*int(args.BufferBytes); 32*blockJobs > grid.Threads || grid.SharedBytes > mostBytes {
		return false
	}
	f.made.Op = next[0].Op
	last[0] = *launch.AddKernel(&f.made, kernels.AbsorbAndScore, grid, &args)
	return true
}

// suitsOneLaunch says that the kernel can do the work, and sooner. It gains nothing for the few tokens of one stream with drafts.
func suitsOneLaunch(absorb *kernels.ProductArgs, scoring *kernels.ScoringArgs) bool {
	const fewestOfABatch = 5
	tokens, index := absorb.Tokens, &absorb.Index
	return (tokens == 1 || tokens >= fewestOfABatch && tokens <= kernels.AbsorbingTokens) && scoring.EndToken == tokens &&
		absorb.Segments[0].Columns <= partUnit && index.Jobs > 0 && index.Stripe.RatioLog2 == 0 && index.Rope.Pairs%4 == 0 && index.Rope.Pairs <= 32
}
