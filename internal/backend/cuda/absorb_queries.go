package cuda

import (
	"cmp"
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// absorbBesideChain is a rule of [fuser.fuse]. It replaces an absorption that follows a chain by kernels/absorb_queries.cu, if that needs no
// more than a block on each multiprocessor.
func (f *fuser) absorbBesideChain(kept, next []launch.Record, byOp bool) {
	const fewestWarps = 4
	pair := kept[max(len(kept)-2, 0):]
	chain, absorb := chainAt(pair, 0), argsAt(pair, 1, kernels.GEMV)
	if chain == nil || absorb == nil || absorb.FirstExtra == 0 || absorb.Segments[0].Columns > kernels.AbsorbedSlices*kernels.SliceColumns {
		return
	}
	if argsAt(next, 0, kernels.AttendLatent) != nil || argsAt(next, 0, kernels.AttendLatentOrdered) != nil { // Those were slower after it.
		return
	}
	segment, tokens := &absorb.Segments[0], int(absorb.Tokens)
	args := kernels.QueryAbsorptionArgs{
		Index: absorb.Index, Latent: absorb.Latent, Matrix: segment.Matrices[0], HeadStep: absorb.In.HeadStep, Tokens: absorb.Tokens,
		Slices: int32(kernels.CeilDiv(int(segment.Columns), kernels.SliceColumns)),
	}
	attention, heads := cmp.Or(argsAt(next, 0, kernels.AttendLatentDecode), argsAt(next, 0, kernels.WeighKeys)), int(args.Latent.Heads)
	mails := tokens == 1 && args.Index.Jobs == 0 && attention != nil && attention.Selection == 0 && !byOp
	for warps := fewestWarps; warps <= kernels.AbsorbingWarps; warps++ {
		args.Writers, args.HeadBlocks = int32(tokens+kernels.CeilDiv(tokens*int(args.Index.Jobs), warps)), int32(kernels.CeilDiv(args.Matrix.Tiles(), warps))
		grid := launch.Grid{X: int(args.Writers) + heads*int(args.HeadBlocks), Threads: 32 * warps, SharedBytes: tokens * kernels.StagedQueryBytes, AllShared: pair[1].Grid.AllShared}
		rotating := int(kernels.Flag(mails)) * kernels.CeilDiv(heads, warps)
		if grid.X+rotating > f.multiprocessors {
			continue
		}
		if mails && handOver(chain, &args, attention) {
			args.Writers, grid.X, grid.SharedBytes = args.Writers+int32(rotating), grid.X+rotating, kernels.AbsorbingWarps*kernels.StagedQueryBytes
		}
		f.made.Op = pair[1].Op
		pair[1] = *launch.AddKernel(&f.made, kernels.AbsorbQueries, grid, &args)
		return
	}
}

// handOver puts the inputs and the results of a token's absorption at the end of the chain's mail, if it makes both inputs and has room.
func handOver(chain *kernels.ChainArgs, args *kernels.QueryAbsorptionArgs, attention *kernels.AttentionArgs) bool {
	rows := &args.Latent
	latent := slices.IndexFunc(chain.Stages[:], func(s kernels.ChainStage) bool { return s.Sink.Values == rows.KV })
	queries := slices.IndexFunc(chain.Stages[:], func(s kernels.ChainStage) bool { return s.Sink.Staged == rows.Query })
	latentAt := int(chain.MailBytes) - handoverBytes
	absorbedAt := latentAt + driver.SizeOf[float32](kernels.LatentRow)
	queriesAt := absorbedAt + driver.SizeOf[bf16](int(rows.Heads)*kernels.LatentRow)
	if latent < 0 || queries < 0 || attention.Queries.Slots != rows.Absorbed || queriesAt+driver.SizeOf[bf16](int(rows.Heads*args.HeadStep)) > int(chain.MailBytes) {
		return false
	}
	chain.Stages[latent].Mail.Values, chain.Stages[queries].Mail.Staged = int32(latentAt/4), int32(queriesAt/4)
	rows.KV, rows.Query, rows.Absorbed = chain.Mail.Plus(latentAt), chain.Mail.Plus(queriesAt), chain.Mail.Plus(absorbedAt)
	args.Mailed, attention.Mailed, attention.Queries.Slots = 1, 1, rows.Absorbed
	return true
}
