package cuda

import (
	"math"
	"math/bits"

	"github.com/lucid/lucid/internal/blame"
	"github.com/lucid/lucid/internal/device"
)

// The one size of latent attention that the kernels are built for, which every MLA model so far has.
const (
	latentSize = 512
	latentRope = 64
	latentRow  = latentSize + latentRope
	// fp8RowBytes is FP8_ROW_BYTES in kernels/latent.cuh.
	fp8RowBytes = 656
)

func (c *compiler) latentAttention(op *device.LatentAttention) {
	heads, nope, value := op.KeyUp.Stack, op.KeyUp.Cols, op.ValueUp.Rows
	switch {
	case op.KeyUp.Rows != latentSize || 2*len(op.Rope.Frequencies) != latentRope:
		c.refuse("its latent is %d + %d wide, not %d + %d", op.KeyUp.Rows, 2*len(op.Rope.Frequencies), latentSize, latentRope)
	case nope%8 != 0 || value%4 != 0:
		c.refuse("its heads' keys (%d) are no multiple of 8, or their values (%d) none of 4", nope, value)
	case op.Sparse && c.current.selector == nil:
		c.refuse("no selection comes before it")
	}
	if c.stream.err != nil {
		return
	}
	query, kv := c.input(c.buffer(op.Query), nil), c.buffer(op.KV)
	absorbed := c.write(c.scratchBuffer("absorbed", heads*latentRow, 1), forms{staged: true})
	attended := c.write(c.scratchBuffer("attended", heads*latentSize, 1), forms{staged: true})

	absorb := c.newHeadProduct(query, nope+latentRope, op.KeyUp, absorbed, latentRow)
	absorb.besides = &latentRowsArgs{
		kv: kv.values, query: query.staged, norm: c.vector(op.LatentNorm.Weight), absorbed: absorbed.sink.staged,
		rope: c.rope(op.Rope), kvStride: int32(kv.stride), queryStride: query.stride, absorbedStride: absorbed.sink.stride,
		heads: int32(heads), nope: int32(nope), fp8: flag(c.options.FP8Cache), epsilon: op.LatentNorm.Epsilon,
	}
	c.add(func(s *stream, st *step) {
		absorb.besides.tokens = st.tokens
		absorb.launch(s, st.rows)
	})

	layout := headLayout{heads: heads, groups: 1, valueSize: latentSize, rowColumns: latentRow, allowsFew: !c.options.Deterministic}
	a := c.attend(&c.backend.kernels.attendLatent, layout, op.Sparse, op.Scale, absorbed.buffer, attended.buffer)
	rowBytes := sizeOf[bf16](latentRow)
	if c.options.FP8Cache {
		a.fp8, rowBytes = 1, fp8RowBytes
	}
	c.cache(rowBytes, &absorb.besides.cache, &a.cache)

	c.writeStaged(op.Out, func(to destination) {
		expand := c.newHeadProduct(c.input(attended.buffer, nil), latentSize, op.ValueUp, to, value)
		c.add(func(s *stream, st *step) { expand.launch(s, st.rows) })
	})
}

func (c *compiler) groupedAttention(op *device.GroupedAttention) {
	k := &c.backend.kernels
	if op.Dim > 128 || op.Dim%8 != 0 {
		c.refuse("its heads are %d wide, which is above 128 or no multiple of 8", op.Dim)
		return
	}
	if c.options.FP8Cache {
		c.stream.check(blame.Settingsf("the fp8 cache is for models with latent attention, and this one has none: leave out --kv-cache-dtype"))
	}
	attend, padded := &k.attendHeads64, 64
	if op.Dim > 64 {
		attend, padded = &k.attendHeads128, 128
	}
	heads := func(in device.Buffer, bias []float32, norm *device.Norm) headsArgs {
		h := headsArgs{values: c.buffer(in).values, stride: int32(c.buffer(in).stride)}
		if bias != nil {
			h.bias = c.vector(bias)
		}
		if norm != nil {
			h.norm, h.epsilon = c.vector(norm.Weight), norm.Epsilon
		}
		return h
	}
	rotated := c.write(c.scratchBuffer("rotated", op.Heads*padded, 1), forms{staged: true})
	args := &headRowsArgs{
		query: heads(op.Query, op.QueryBias, op.QueryNorm), key: heads(op.Key, op.KeyBias, op.KeyNorm), value: heads(op.Value, op.ValueBias, nil),
		rotated: rotated.sink.staged, rotatedStride: rotated.sink.stride, rope: c.rope(op.Rope),
		heads: int32(op.Heads), size: int32(op.Dim), padded: int32(padded),
	}
	c.add(func(s *stream, st *step) {
		args.tokens = st.tokens
		k.cacheHeads.launch(s, grid{x: st.rows, y: op.KVHeads, threads: 256}, args)
	})
	c.writeStaged(op.Out, func(to destination) {
		layout := headLayout{heads: op.Heads, groups: op.KVHeads, valueSize: op.Dim, rowColumns: 2 * padded}
		a := c.attend(attend, layout, false, op.Scale, rotated.buffer, to.buffer)
		c.cache(sizeOf[bf16](op.KVHeads*layout.rowColumns), &args.cache, &a.cache)
	})
}

// writeStaged fills a buffer by kernels that can write only the staged form, with no norm. That is what the
// projection after attention reads; any other reader costs a copy.
func (c *compiler) writeStaged(out device.Buffer, write func(to destination)) {
	plain := forms{staged: true}
	if c.wanted(out) == plain {
		write(c.output(out))
		return
	}
	between := c.scratchBuffer("unconverted", c.program.Widths[out], 1)
	write(c.write(between, plain))
	c.copyRows(between, c.output(out), false)
}

// attend adds the launches of attention proper. The caller sets the cache in the arguments that it returns.
func (c *compiler) attend(variants *attentionKernels, layout headLayout, sparse bool, scale float32, query, out *buffer) *attentionArgs {
	args := &attentionArgs{
		query: query.staged, out: out.staged, queryStride: int32(query.stride), outStride: int32(out.stride),
		heads: int32(layout.heads), groups: int32(layout.groups), valueSize: int32(layout.valueSize), scale: scale * math.Log2E,
	}
	if sparse {
		layout.topK = c.current.selector.topK
		args.selection, args.topK = c.current.selector.rows, int32(layout.topK)
	}
	plan := shared(c, layout, func() *attentionPlan {
		plan := newAttentionPlan(layout, c.backend.multiprocessors, c.limits, c.options.Deterministic)
		plan.partial = c.memory.reserve(sizeOf[bf16](plan.maxParts * layout.heads * layout.valueSize))
		plan.partialWeight = c.memory.reserve(sizeOf[float32](plan.maxParts * layout.heads))
		c.plans = append(c.plans, plan)
		return plan
	})
	args.partial, args.partialWeight = plan.partial, plan.partialWeight
	merge := &mergeArgs{partial: plan.partial, partialWeight: plan.partialWeight, out: args.out, outStride: args.outStride, heads: args.heads, valueSize: args.valueSize}

	k, stash := &c.backend.kernels, c.backend.stashBytes
	c.add(func(s *stream, st *step) {
		const warps = 8
		sharedBytes := 2*sizeOf[bf16](tileKeys*layout.rowColumns) + warps*sizeOf[float32](16*tileKeys)
		args.items, args.tokens, args.tables = plan.itemsAt, st.tokens, st.tables
		chosen := &variants.plain
		if plan.ordered {
			if chosen = &variants.ordered; !st.replayable { // Decode seldom folds, and gains from leaving room.
				sharedBytes += stash
			}
		} else if plan.blockQueries == fewQueries {
			chosen = &k.attendLatentFew
		}
		chosen.launch(s, grid{x: len(plan.items), threads: 32 * warps, sharedBytes: sharedBytes}, args)
		plan.merge(s, k, merge)
	})
	return args
}

// merge launches the joining of the partial results, if the step has any.
func (p *attentionPlan) merge(s *stream, k *kernels, args *mergeArgs) {
	tokens := len(p.merges)
	if tokens == 0 {
		return
	}
	// The fewer the tokens, the more parts each can have, and the more warps share them.
	const mostWarps = 8
	sharersLog2 := min(bits.Len(uint(p.maxSplits()/tokens/8)), 3)
	if args.items = p.mergesAt; p.ordered {
		if tokens <= 16 {
			k.mergeInOrder.launch(s, grid{x: tokens, y: p.heads, z: ceilDiv(p.valueSize, 128), threads: 128}, args)
			return
		}
		sharersLog2 = 0
	}
	args.sharersLog2 = int32(sharersLog2)
	runs, warps := ceilDiv(p.heads*p.valueSize, 128), roundUp(min(tokens, mostWarps), 1<<sharersLog2)
	k.mergeAttention.launch(s, grid{x: tokens, y: ceilDiv(runs<<sharersLog2, warps), threads: 32 * warps}, args)
}
