package cuda

import (
	"fmt"
	"math"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/errs"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

func (c *compiler) latentAttention(op *program.LatentAttention) {
	heads, nope, value := op.KeyUp.Stack, op.KeyUp.Cols, op.ValueUp.Rows
	rope, rowBytes := 2*len(op.Rope.Frequencies), rowFormat(c.options.FP8Cache)(op.State()[0])
	switch {
	case op.KeyUp.Rows != kernels.Latent || rope != kernels.LatentRope && rope != 0:
		c.refuse("its latent is %d + %d wide, not %d + %d or 0", op.KeyUp.Rows, rope, kernels.Latent, kernels.LatentRope)
	case nope%8 != 0 || value%4 != 0:
		c.refuse("its heads' keys (%d) are no multiple of 8, or their values (%d) none of 4", nope, value)
	}
	if c.stream.Err != nil {
		return
	}
	room := memberHeads(heads, op.Split)
	if room == 0 { // Nobody attends to this group's cache.
		return
	}
	kv := c.buffer(op.KV)
	absorbed := c.write(c.scratchBuffer(fmt.Sprint("absorbed, with a RoPE of ", rope), room*kernels.LatentRow, 1), forms{staged: true})
	attended := c.write(c.scratchBuffer("attended", room*kernels.Latent, 1), forms{staged: true})
	rows := &kernels.LatentRowsArgs{
		KV: kv.values, Norm: c.vector(op.LatentNorm.Weight), Absorbed: absorbed.sink.Staged, Rope: c.rope(op.Rope),
		KVStride: int32(kv.stride), AbsorbedStride: absorbed.sink.Stride,
		Heads: int32(heads), Nope: int32(nope), FP8: kernels.Flag(c.options.FP8Cache), RowBytes: int32(rowBytes), Epsilon: op.LatentNorm.Epsilon,
	}
	var absorb *product
	if heads > 0 {
		query := c.input(c.buffer(op.Query), nil)
		absorb = c.newHeadProduct(query, nope+rope, op.KeyUp, absorbed, kernels.LatentRow)
		absorb.latentRows, rows.Query, rows.QueryStride = rows, query.Staged, query.Stride
		if (op.Sparse && nope <= partUnit || nope <= kernels.AbsorbedSlices*kernels.SliceColumns) && !absorb.general { // The kernels that may take its place sum the columns whole.
			absorb.fixedSplit = 1
		}
	}
	c.add(func(l *launch.List, st *step) {
		if rows.Tokens, rows.Cache = st.tokens, st.cache; absorb != nil {
			absorb.lower(l, st.rows)
		} else {
			launch.AddKernel(l, kernels.CacheLatent, launch.Grid{X: st.rows, Threads: 256}, rows)
		}
	})

	layout := headLayout{heads: room, groups: 1, valueSize: kernels.Latent, rowColumns: kernels.LatentRow, rowBytes: rowBytes, latent: true, hasWGMMA: c.backend.modules.Hopper()}
	layout.hasClusters = c.backend.modules.Capability >= 90
	layout.precedesChain = c.chainer.blocks > 0 && c.runner.PDL && packing.AllCommon([]quant.Type{op.ValueUp.Type})
	if layout.hasWGMMA && !c.options.FP8Cache {
		layout.promptQueries = manyQueries
	}
	if c.canExpand(op) {
		layout.takes = allButExpanded
	}
	var selected *selection
	if op.Sparse {
		selected = c.selections[op.Selection]
	}
	c.attend(attentionKernels{kernels.AttendLatent, kernels.AttendLatentOrdered}, layout, selected, op.Split, op.Scale, absorbed.buffer, attended.buffer)
	if heads == 0 {
		return
	}
	c.writeStaged(op.Out, func(to destination) {
		expand := c.newHeadProduct(c.input(attended.buffer, nil), kernels.Latent, op.ValueUp, to, value)
		c.add(func(l *launch.List, st *step) {
			if layout.takes != allButExpanded || st.expanded.count < st.rows {
				expand.lower(l, st.rows)
			}
		})
		if layout.takes == allButExpanded {
			c.attendExpanded(op, rows, to)
		}
	})
}

func (c *compiler) groupedAttention(op *program.GroupedAttention) {
	if op.Dim > 256 || op.Dim%8 != 0 {
		c.refuse("its heads are %d wide, which is above 256 or no multiple of 8", op.Dim)
		return
	}
	if c.options.FP8Cache {
		c.stream.Check(errs.Settingsf("the fp8 cache is for models with latent attention, and this one has none: leave out --kv-cache-dtype"))
	}
	room := memberHeads(op.Heads, op.Split)
	if room == 0 { // Nobody attends to this group's cache.
		return
	}
	padded := paddedHead(op.Dim)
	attend := map[int]attentionKernels{
		64: {kernels.AttendHeads64, kernels.AttendHeads64Ordered}, 128: {kernels.AttendHeads128, kernels.AttendHeads128Ordered},
		256: {kernels.AttendHeads256, kernels.AttendHeads256Ordered},
	}[padded]
	heads := func(in program.Buffer, bias []float32, norm *program.Norm) kernels.Heads {
		h := kernels.Heads{Values: c.buffer(in).values, Stride: int32(c.buffer(in).stride), Step: int32(op.Dim)}
		if bias != nil {
			h.Bias = c.vector(bias)
		}
		if norm != nil {
			h.Norm, h.Epsilon = c.vector(norm.Weight), norm.Epsilon
		}
		return h
	}
	rotated := c.write(c.scratchBuffer("rotated", room*padded, 1), forms{staged: true})
	var query kernels.Heads
	if op.Heads > 0 {
		query = heads(op.Query, op.QueryBias, op.QueryNorm)
		query.Step = int32(op.QueryStep())
	}
	key, value := heads(op.Key, op.KeyBias, op.KeyNorm), heads(op.Value, op.ValueBias, nil)
	args := &kernels.HeadRowsArgs{
		Kinds:   [3]kernels.Heads{key, value, query},
		Rotated: rotated.sink.Staged, RotatedStride: rotated.sink.Stride, Rope: c.rope(op.Rope),
		Heads: int32(op.Heads), Size: int32(op.Dim), Padded: int32(padded),
	}
	c.add(func(l *launch.List, st *step) {
		args.Tokens, args.Cache = st.tokens, st.cache
		launch.AddKernel(l, kernels.CacheHeads, launch.Grid{X: st.rows, Y: op.KVHeads, Threads: 256}, args)
	})
	layout := headLayout{heads: room, groups: op.KVHeads, valueSize: op.Dim, rowColumns: 2 * padded, rowBytes: driver.SizeOf[bf16](2 * padded)}
	if c.backend.modules.Hopper() && padded == 256 && op.Split == nil {
		layout.promptQueries = kernels.HeadsPromptQueries
	}
	attendTo := func(to destination) { c.attend(attend, layout, nil, op.Split, op.Scale, rotated.buffer, to.buffer) }
	switch {
	case op.Heads == 0:
		attendTo(destination{})
	case op.Gated:
		ungated := c.write(c.scratchBuffer("ungated", op.Heads*op.Dim, 1), forms{staged: true})
		attendTo(ungated)
		gating := &kernels.HeadGatingArgs{
			Attended: ungated.sink.Staged, Queries: query.Values, Sink: c.output(op.Out).sink,
			AttendedStride: ungated.sink.Stride, QueryStride: query.Stride, Size: int32(op.Dim), Width: int32(op.Heads * op.Dim),
		}
		c.add(func(l *launch.List, st *step) {
			launch.AddKernel(l, kernels.GateHeads, launch.RowGrid(st.rows, gating.Width), gating)
		})
	default:
		c.writeStaged(op.Out, attendTo)
	}
}

// writeStaged fills a buffer by kernels that can write only the staged form, with no norm. That is what the
// projection after attention reads; any other reader costs a copy.
func (c *compiler) writeStaged(out program.Buffer, write func(to destination)) {
	plain := forms{staged: true}
	if c.wanted(out) == plain {
		write(c.output(out))
		return
	}
	between := c.scratchBuffer("unconverted", c.program.Width(out), 1)
	write(c.write(between, plain))
	c.copyRows(between, c.output(out), false)
}

// attentionKernels are the two forms of attention for one size of heads.
type attentionKernels struct {
	plain, ordered kernels.Kernel[kernels.AttentionArgs]
}

// attend adds the launches of attention proper, which is dense if selected is nil. The layout has one rank's heads.
func (c *compiler) attend(variants attentionKernels, layout headLayout, selected *selection, split *program.SplitAttention, scale float32, query, out *buffer) {
	args := &kernels.AttentionArgs{
		Stripe: stripeArgs(c.stripe), MemberHeads: int32(layout.heads), Groups: int32(layout.groups), ValueSize: int32(layout.valueSize),
		QueryStride: int32(query.stride), Scale: scale * math.Log2E, FP8: kernels.Flag(c.options.FP8Cache), RowBytes: int32(layout.rowBytes),
	}
	var group *groupAttention
	if split == nil {
		args.Queries.Slots, args.Out, args.OutStride = query.staged, out.staged, int32(out.stride)
	} else {
		group, layout.stripe, layout.heads = c.newGroupAttention(split, layout.valueSize, query, out), split.Stripe, split.Degree*layout.heads
	}
	c.startEarly()
	if args.Heads = int32(layout.heads); selected != nil {
		layout.topK, layout.ratio, args.TopK = selected.Positions(), selected.Ratio, int32(selected.Positions())
		args.PlannedTiles = int32(layout.selectedKeys() / kernels.TileKeys)
	}
	plan := c.attentionPlan(layout)
	args.Saved, args.SavedSegments = plan.saved, int32(plan.mostSegments(true))
	args.Weighed, args.ItemTiles, args.WholeScores = plan.tiles, int32(plan.segmentTiles()), kernels.Flag(layout.promptQueries > 0)
	merge := &kernels.MergeArgs{Out: args.Out, OutStride: args.OutStride, Heads: args.Heads, ValueSize: args.ValueSize}

	device, cache, nextSelect := c.backend, &c.cache, c.nextSelect()
	c.add(func(l *launch.List, st *step) {
		if nextSelect >= 0 && layout.ratio <= 1 {
			args.NextKeys = device.lookAheadToKeys(st, cache.of(nextSelect), args.Stripe)
		}
		args.Items, args.Tokens, args.Tables, args.Cache, args.Selection, args.Counts = plan.itemsAt, st.tokens, st.tables, st.cache, 0, 0
		if selected != nil && st.selects {
			args.Selection, args.Counts = selected.attended, selected.Counts
		}
		if group != nil {
			group.lowerQueries(l, st, args)
			merge.Partials = args.Partials
		}
		merge.Partial, merge.PartialWeight, merge.Polled = plan.partial, plan.partialWeight, 0
		if st.replayable && plan.decodes() && plan.mergeWarps() > 1 {
			merge.Partial, merge.PartialWeight, merge.Polled = plan.polled, plan.polledWeight, 1
		}
		args.Partial, args.PartialWeight, args.MergePolls, args.HoldsNext = merge.Partial, merge.PartialWeight, merge.Polled, merge.Polled|args.Partials.Layout.Polled
		device.lowerAttention(l, st, plan, variants, args)
		if plan.lowerMerge(l, merge); group != nil {
			group.lowerMerge(l, st)
		}
	})
}

func (c *compiler) attentionPlan(layout headLayout) *attentionPlan {
	return shared(c, layout, func() *attentionPlan {
		plan := newAttentionPlan(layout, c.backend.multiprocessors, c.limits, c.options.Deterministic)
		plan.partial = c.memory.Reserve(driver.SizeOf[bf16](plan.maxParts * layout.heads * layout.valueSize))
		plan.partialWeight = c.memory.Reserve(driver.SizeOf[float32](plan.maxParts * layout.heads))
		if rows := plan.maxPolledParts * layout.heads; rows > 0 {
			plan.polled, plan.polledWeight = driver.Allocate[bf16](c.memory, rows*layout.valueSize), driver.Allocate[float32](c.memory, rows*layout.valueSize/128*kernels.PolledWeightStep)
		}
		plan.reserveOrdered(c.memory)
		c.expands = c.expands || plan.isDenseOnHopper()
		c.plans = append(c.plans, plan)
		return plan
	})
}

func (b *Backend) lowerAttention(l *launch.List, st *step, plan *attentionPlan, variants attentionKernels, args *kernels.AttentionArgs) {
	if len(plan.items) == 0 {
		return
	}
	const warps = 8
	chosen, grid := variants.plain, launch.Grid{X: len(plan.items), Threads: 32 * warps}
	grid.SharedBytes = 2*driver.SizeOf[bf16](kernels.TileKeys*plan.rowColumns) + warps*driver.SizeOf[float32](16*kernels.TileKeys)
	switch {
	case plan.kernel == twoPasses:
		plan.lowerTwoPasses(l, st, args)
		return
	case plan.kernel == clustersOfASegment:
		plan.lowerSegmentClusters(l, args)
		return
	case plan.prompt && plan.latent:
		plan.lowerLatentPrompt(l, st, *args)
		return
	case plan.prompt:
		if chosen, grid.SharedBytes = kernels.AttendHeads256Prompt, kernels.HeadsPromptSharedBytes; plan.ordered {
			chosen = kernels.AttendHeads256PromptOrdered
		}
	case plan.ordered:
		if chosen = variants.ordered; !st.replayable { // Decode seldom spills, and gains from leaving room.
			grid.SharedBytes += b.modules.SpillBytes
		}
	case plan.members > 0:
		chosen, grid = kernels.AttendLatentCluster, launch.Grid{X: plan.members, Y: grid.X, Threads: kernels.DecodeThreads, SharedBytes: kernels.DecodeSharedBytes, Clustered: true}
	case plan.blockQueries == fewQueries:
		chosen, grid.Threads, grid.SharedBytes = kernels.AttendLatentDecode, kernels.DecodeThreads, kernels.DecodeSharedBytes
	}
	launch.AddKernel(l, chosen, grid, args)
}

// fewMerges is the most tokens whose merges need more than a thread for every four columns to fill the GPU.
const fewMerges = 16

// mergeWarps returns how many warps share a token's parts. The fewer the tokens, the more parts each can have.
func (p *attentionPlan) mergeWarps() int {
	if len(p.merges) == 0 || len(p.merges) > fewMerges {
		return 1
	}
	parts := p.maxSplits() / len(p.merges)
	if p.topK > 0 {
		parts = min(parts, p.selectedKeys()/kernels.TileKeys)
	}
	return min(kernels.CeilDiv(parts, kernels.FewMergeLoads), 32)
}

// lowerMerge adds the joining of the partial results, if the step has any.
func (p *attentionPlan) lowerMerge(l *launch.List, args *kernels.MergeArgs) {
	tokens := len(p.merges)
	if tokens == 0 {
		return
	}
	kernel, grid := kernels.MergeAttention, launch.RowGrid(tokens, int32(p.heads*p.valueSize))
	byHead := launch.Grid{X: tokens, Y: p.heads, Z: kernels.CeilDiv(p.valueSize, 128), Threads: 128}
	switch args.Items = p.mergesAt; {
	case tokens > fewMerges:
	case p.ordered:
		kernel, grid = kernels.MergeAttentionInOrder, byHead
	case p.mergeWarps() > 1:
		kernel, grid = kernels.MergeAttentionFew, byHead
		grid.Threads = 32 * p.mergeWarps()
		grid.SharedBytes = driver.SizeOf[float32](4 * grid.Threads)
	}
	launch.AddKernel(l, kernel, grid, args)
}
