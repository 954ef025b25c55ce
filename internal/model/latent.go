package model

import (
	"fmt"
	"math"

	"github.com/lucid/lucid/internal/device"
)

// latentAttention holds the sizes and buffers of multi-head latent attention, which all layers share.
type latentAttention struct {
	*builder
	heads, latent        int
	nope, rotated, value int // of each head
	rotation             *device.Rope
	indexer              *indexer // nil where attention is dense

	compressedQuery, query, kv, out device.Buffer
}

func newLatentAttention(b *builder) *latentAttention {
	if b.anyLayerHas("attn_kv_b.weight") && (!b.has("attention.key_length_mla") || !b.anyLayerHas("attn_k_b.weight")) {
		b.refuse("the legacy layout of latent attention, with attn_kv_b.weight,",
			"use a GGUF made by a current llama.cpp, which has attn_k_b and attn_v_b by head")
	}
	if b.anyLayerHas("attn_q.weight") {
		b.refuse("latent attention without query compression (attn_q.weight), as in DeepSeek-V2-Lite,", useAnother)
	}
	// key_length, value_length and head_count_kv describe the cache, not the heads.
	a := &latentAttention{
		builder: b,
		heads:   b.size("attention.head_count"),
		latent:  b.size("attention.kv_lora_rank"),
		rotated: b.size("rope.dimension_count"),
		value:   b.size("attention.value_length_mla"),
	}
	key := b.size("attention.key_length_mla")
	if a.nope = key - a.rotated; a.nope < 1 {
		b.reject("attention.key_length_mla", key, fmt.Sprintf("must exceed the %d of rope.dimension_count", a.rotated))
	}
	a.rotation = b.rope(a.rotated, b.positive("rope.freq_base"))
	a.compressedQuery = b.Program.NewBuffer(b.size("attention.q_lora_rank"))
	a.query = b.Program.NewBuffer(a.heads * key)
	a.kv = b.Program.NewBuffer(a.latent + a.rotated)
	a.out = b.Program.NewBuffer(a.heads * a.value)
	return a
}

func (a *latentAttention) add(layer int) {
	down := &device.Project{
		Site: site(layer, "attn_input"), In: a.residual, Norm: a.norm(layer, "attn_norm.weight", a.Config.Hidden),
		Projections: []device.Projection{
			a.projection(layer, "attn_q_a.weight", a.residual, a.compressedQuery),
			a.projection(layer, "attn_kv_a_mqa.weight", a.residual, a.kv),
		},
	}
	up := &device.Project{
		Site: site(layer, "attn_query"), In: a.compressedQuery,
		Norm:        a.norm(layer, "attn_q_a_norm.weight", a.Program.Widths[a.compressedQuery]),
		Projections: []device.Projection{a.projection(layer, "attn_q_b.weight", a.compressedQuery, a.query)},
	}
	a.Program.Add(down, up)
	if a.indexer != nil {
		a.indexer.add(layer, down, up)
	}
	a.Program.Add(&device.LatentAttention{
		Site: site(layer, "attention"), Query: a.query, KV: a.kv, Out: a.out,
		LatentNorm: a.norm(layer, "attn_kv_a_norm.weight", a.latent),
		Rope:       a.rotation,
		KeyUp:      a.stack(layer, "attn_k_b.weight", a.nope, a.latent, a.heads),
		ValueUp:    a.stack(layer, "attn_v_b.weight", a.latent, a.value, a.heads),
		// The scale goes by a head's expanded key, although back ends multiply by the wider cached row.
		Scale:  float32(1 / math.Sqrt(float64(a.nope+a.rotated))),
		Sparse: a.indexer != nil,
	})
	a.checkpoint.Skip(tensorName(layer, "attn_kv_b."), "attn_k_b and attn_v_b hold the same weights")
	a.caches(a.latent + a.rotated)
	a.addAttentionOutput(layer, a.out)
}
