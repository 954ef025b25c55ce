package cuda

import (
	"math"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// An expandedRun is the run of a step whose dense latent attention is not absorbed. Each head's keys and values are then made
// from the latents, which halves the arithmetic for each pair of a token and a key. See also [attentionPlan.addPairedItems].
type expandedRun struct {
	token, count int // 0 if there is none
	table, keys  int
}

// expandingPays compares a head's times on an H100, in nanoseconds.
func expandingPays(run backend.Sequence) bool {
	const savedOnAPair, toExpandAKey, toLaunch = 1.9e-3, 1.9, 15e3
	pairs, keys := float64(run.Count)*float64(run.Position+run.Count/2), float64(run.Position+run.Count)
	return savedOnAPair*pairs > toExpandAKey*keys+toLaunch
}

func (b *Backend) findExpandedRun(batch *backend.Batch) (longest expandedRun) {
	token, table := 0, 0
	for _, run := range batch.Sequences {
		keys := run.Position + run.Count
		if run.Count > longest.count && (b.alwaysExpand || run.AsLong || expandingPays(run)) {
			longest = expandedRun{token, run.Count, table, keys}
		}
		token, table = token+run.Count, table+program.PagesFor(keys)
	}
	return longest
}

// canExpand reports whether an attention may have an [expandedRun].
func (c *compiler) canExpand(op *program.LatentAttention) bool {
	nope, value, rope := op.KeyUp.Cols, op.ValueUp.Rows, 2*len(op.Rope.Frequencies)
	largest := backend.Sequence{Position: c.limits.Context - c.limits.Tokens, Count: c.limits.Tokens}
	return c.backend.modules.Hopper() && !c.options.Deterministic && !op.Sparse && op.Split == nil && c.options.Offload == nil && (c.backend.alwaysExpand || expandingPays(largest)) &&
		packing.AllCommon([]quant.Type{op.KeyUp.Type, op.ValueUp.Type}) && nope%kernels.SliceColumns == 0 && max(nope+rope, value) <= kernels.ExpandedHead
}

// attendExpanded overwrites the run's rows of out, which absorbed attention has left undefined. rows have rotated its queries.
func (c *compiler) attendExpanded(op *program.LatentAttention, rows *kernels.LatentRowsArgs, out destination) {
	heads, nope, value, rope := op.KeyUp.Stack, op.KeyUp.Cols, op.ValueUp.Rows, 2*len(op.Rope.Frequencies)
	const rowColumns = 2 * kernels.ExpandedHead
	keyUp := packing.Describe(&program.Matrix{Type: quant.BF16, Cols: kernels.Latent, Rows: nope, Stack: heads}, false)
	type key struct{ heads, nope, rope, value int }
	type scratch struct{ transposed, queries, latents, expanded driver.Address }
	own := shared(c, key{heads, nope, rope, value}, func() *scratch {
		return &scratch{
			transposed: c.memory.Reserve(heads * keyUp.Size()),
			queries:    driver.Allocate[bf16](c.memory, c.limits.Tokens*heads*kernels.ExpandedHead),
			latents:    driver.Allocate[bf16](c.memory, c.limits.Context*kernels.Latent),
			expanded:   driver.Allocate[bf16](c.memory, c.limits.Context*rowColumns),
		}
	})
	transposed, queries, expanded := own.transposed, own.queries, own.expanded
	transposition := &kernels.TranspositionArgs{From: c.place(op.KeyUp, false, false), To: transposed, Slices: int32(nope / kernels.SliceColumns)}
	joining := &kernels.QueryJoiningArgs{
		Queries: rows.Query, Absorbed: rows.Absorbed, Joined: queries, QueryStride: rows.QueryStride, AbsorbedStride: rows.AbsorbedStride,
		JoinedStride: int32(heads * kernels.ExpandedHead), Heads: int32(heads), Nope: int32(nope), Rope: int32(rope),
	}
	gathering := &kernels.LatentGatheringArgs{Latents: own.latents, RowBytes: rows.RowBytes, FP8: rows.FP8}
	if rope > 0 {
		gathering.Rotated = expanded.Plus(driver.SizeOf[bf16](nope))
	}

	p, valueUp := &product{backend: c.backend, heads: 1}, c.place(op.ValueUp, false, false)
	p.args.SegmentCount, p.args.In = 2, kernels.Source{Staged: own.latents, Stride: kernels.Latent, Slots: 1}
	for i, m := range []kernels.Matrix{keyUp, valueUp} {
		to := kernels.Sink{Staged: expanded.Plus(driver.SizeOf[bf16](i * kernels.ExpandedHead)), Stride: rowColumns}
		p.args.Segments[i] = kernels.Segment{Matrices: [2]kernels.Matrix{m}, Sink: to, Columns: kernels.Latent}
	}
	plan := c.attentionPlan(headLayout{heads: 1, groups: 1, valueSize: value, rowColumns: rowColumns, promptQueries: kernels.HeadsPromptQueries, takes: onlyExpanded})
	args := &kernels.AttentionArgs{
		Stripe: stripeArgs(c.stripe), Unpaged: 1, Cache: expanded, Partial: plan.partial, PartialWeight: plan.partialWeight, QueryStride: joining.JoinedStride,
		OutStride: out.sink.Stride, MemberHeads: 1, Heads: 1, Groups: 1, ValueSize: int32(value), RowBytes: 2 * rowColumns, Scale: op.Scale * math.Log2E,
	}
	merge := &kernels.MergeArgs{Partial: plan.partial, PartialWeight: plan.partialWeight, OutStride: args.OutStride, Heads: 1, ValueSize: args.ValueSize}

	c.expands = true
	c.add(func(l *launch.List, st *step) {
		run := st.expanded
		if run.count == 0 {
			return
		}
		gathering.Cache, gathering.Pages, gathering.Count, p.args.Tokens = st.cache, st.tables.Plus(driver.SizeOf[int32](run.table)), int32(run.keys), int32(run.keys)
		joining.FirstToken, args.Items, args.Tokens = int32(run.token), plan.itemsAt, st.tokens
		launch.AddKernel(l, kernels.TransposeMatrices, launch.Grid{X: transposition.From.Tiles() / 4, Y: heads, Threads: 128}, transposition)
		launch.AddKernel(l, kernels.JoinQueries, launch.Grid{X: run.count, Threads: 256}, joining)
		launch.AddKernel(l, kernels.GatherLatents, launch.Grid{X: kernels.CeilDiv(run.keys, 8), Threads: 256}, gathering)
		capacity := p.thinTokens()
		blocks, _ := p.layBlocks(kernels.ExpandedHead / kernels.TileRows)
		for head := range heads {
			p.args.Segments[0].Matrices[0].Data, p.args.Segments[1].Matrices[0].Data = transposed.Plus(head*keyUp.Size()), valueUp.Data.Plus(head*valueUp.Size())
			p.lowerThin(l, launch.Grid{X: kernels.CeilDiv(run.keys, capacity), Y: blocks}, capacity)
			args.Queries.Slots, args.Out = queries.Plus(driver.SizeOf[bf16](head*kernels.ExpandedHead)), out.sink.Staged.Plus(driver.SizeOf[bf16](head*value))
			p.backend.lowerAttention(l, st, plan, attentionKernels{}, args)
			merge.Out = args.Out
			plan.lowerMerge(l, merge)
		}
	})
}
