package model

import (
	"fmt"
	"math"

	"github.com/lucid/lucid/internal/device"
)

// groupedAttention holds the sizes and buffers of grouped-query attention, which all layers share.
type groupedAttention struct {
	*builder
	heads, kvHeads, dim int
	rotation            *device.Rope
	biased, normed      bool // queries, keys and values have biases; heads of queries and keys have a norm

	queries, keys, values, out device.Buffer
}

// newGroupedAttention reads the settings. halfSplit says how the architecture's RoPE pairs values.
func newGroupedAttention(b *builder, halfSplit bool) *groupedAttention {
	a := &groupedAttention{builder: b, heads: b.size("attention.head_count")}
	a.kvHeads = b.intOr("attention.head_count_kv", 1, a.heads, "each head has its own keys")
	if a.heads%a.kvHeads != 0 {
		b.reject("attention.head_count_kv", a.kvHeads, fmt.Sprintf("must divide the %d of attention.head_count", a.heads))
	}
	a.dim = b.intOr("attention.key_length", 1, b.Config.Hidden/a.heads, "the heads share out the embedding length")
	if value := b.intOr("attention.value_length", 1, a.dim, "values are as wide as keys"); value != a.dim {
		b.refuse(fmt.Sprintf("a head whose values are %d wide (%s) and whose keys are %d wide",
			value, b.key("attention.value_length"), a.dim), useAnother)
	}
	rotated := b.intOr("rope.dimension_count", 1, a.dim, "whole heads are rotated")
	if rotated > a.dim {
		b.reject("rope.dimension_count", rotated, fmt.Sprintf("a head is only %d wide", a.dim))
	}
	a.rotation = b.rope(rotated, b.positiveOr("rope.freq_base", 1e4, "the original Llama has this"), halfSplit)
	b.stretch(a.rotation)
	b.checkpoint.Derive(b.key("attention.softmax_scale"), 1/math.Sqrt(float64(a.dim)), fmt.Sprintf("%d^-0.5, by the width of a head", a.dim))

	a.queries, a.out = b.Program.NewBuffer(a.heads*a.dim), b.Program.NewBuffer(a.heads*a.dim)
	a.keys, a.values = b.Program.NewBuffer(a.kvHeads*a.dim), b.Program.NewBuffer(a.kvHeads*a.dim)
	return a
}

func (a *groupedAttention) add(layer int) {
	hidden, queries, keys := a.Config.Hidden, a.heads*a.dim, a.kvHeads*a.dim
	input := &device.Project{Site: site(layer, "attn_input"), In: a.residual, Norm: a.norm(layer, "attn_norm.weight", hidden)}
	if a.hasTensor(layer, "attn_qkv.weight") {
		parts := a.split(a.matrix(layer, "attn_qkv.weight", hidden, queries+2*keys), queries, keys, keys)
		input.Projections = []device.Projection{{Matrix: parts[0], Out: a.queries}, {Matrix: parts[1], Out: a.keys}, {Matrix: parts[2], Out: a.values}}
	} else {
		input.Projections = []device.Projection{
			a.projection(layer, "attn_q.weight", a.residual, a.queries),
			a.projection(layer, "attn_k.weight", a.residual, a.keys),
			a.projection(layer, "attn_v.weight", a.residual, a.values),
		}
	}
	op := &device.GroupedAttention{
		Site: site(layer, "attention"), Query: a.queries, Key: a.keys, Value: a.values, Out: a.out,
		Rope: a.rotation, Heads: a.heads, KVHeads: a.kvHeads, Dim: a.dim,
		Scale: float32(1 / math.Sqrt(float64(a.dim))),
	}
	switch {
	case !a.biased:
	case !a.hasTensor(layer, "attn_qkv.bias"):
		op.QueryBias = a.vector(layer, "attn_q.bias", queries)
		op.KeyBias, op.ValueBias = a.vector(layer, "attn_k.bias", keys), a.vector(layer, "attn_v.bias", keys)
	default:
		if all := a.vector(layer, "attn_qkv.bias", queries+2*keys); all != nil {
			op.QueryBias, op.KeyBias, op.ValueBias = all[:queries], all[queries:][:keys], all[queries+keys:]
		}
	}
	if a.normed {
		op.QueryNorm, op.KeyNorm = a.norm(layer, "attn_q_norm.weight", a.dim), a.norm(layer, "attn_k_norm.weight", a.dim)
	}
	a.Program.Add(input, op)
	a.caches(2 * keys)
	a.addAttentionOutput(layer, a.out)
}
