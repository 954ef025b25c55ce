package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// lowerLatentRows has the list's last product write the latent cache's rows, or else adds a launch that does.
func lowerLatentRows(l *launch.List, rows *kernels.LatentRowsArgs, tokens int) {
	const headsOfAWarp, mostWarps = 8, 8
	if last := l.Records[len(l.Records)-1:]; takingCacheRows(last) != nil {
		addCacheRows(&last[0], rows, nil)
		return
	}
	launch.AddKernel(l, kernels.CacheLatent, launch.Grid{X: tokens, Threads: 32 * min(1+kernels.CeilDiv(int(rows.Heads), headsOfAWarp), mostWarps)}, rows)
}

// takingCacheRows returns the arguments of the first record, if its kernel can have extra blocks, and else nil.
func takingCacheRows(records []launch.Record) *kernels.ProductArgs {
	return cmp.Or(gemvAt(records), argsAt(records, 0, kernels.GEMMCluster), argsAt(records, 0, kernels.GEMMHeld), argsAt(records, 0, kernels.GEMMThinFew))
}

// addCacheRows gives a plain product's launch the extra blocks that write these rows. The second may be nil.
func addCacheRows(r *launch.Record, latent *kernels.LatentRowsArgs, index *kernels.IndexRowsArgs) {
	args := launch.ArgsOf[kernels.ProductArgs](r)
	if args.Latent, args.FirstExtra = *latent, cmp.Or(args.FirstExtra, int32(r.Grid.Y)); index != nil {
		args.Index = *index
	}
	tokens := int(min(args.Capacity, args.Tokens))
	r.Grid.Y = int(args.FirstExtra) + kernels.CeilDiv(tokens+kernels.CeilDiv(tokens*int(args.Index.Jobs), r.Grid.Threads/32), max(r.Grid.Z, 1))
}
