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
	scale                float32
	compressed           bool     // queries are, as in all but DeepSeek-V2-Lite
	indexer              *indexer // nil where attention is dense

	compressedQuery, query, kv, out device.Buffer
}

func newLatentAttention(b *builder) *latentAttention {
	// Where the keys that end in _mla exist, key_length and value_length describe the cache, and not the heads.
	keyName, valueName := "attention.key_length_mla", "attention.value_length_mla"
	if !b.has(keyName) && b.anyLayerHas("attn_kv_b.weight") {
		keyName, valueName = "attention.key_length", "attention.value_length"
	}
	a := &latentAttention{
		builder:    b,
		heads:      b.size("attention.head_count"),
		latent:     b.size("attention.kv_lora_rank"),
		rotated:    b.size("rope.dimension_count"),
		value:      b.size(valueName),
		compressed: !b.anyLayerHas("attn_q.weight"),
	}
	key := b.size(keyName)
	if a.nope = key - a.rotated; a.nope < 1 {
		b.reject(keyName, key, fmt.Sprintf("must exceed the %d of rope.dimension_count", a.rotated))
	}
	a.rotation = b.rope(a.rotated, b.positive("rope.freq_base"), adjacentPairs)
	// The scale goes by a head's expanded key, although back ends multiply by the wider cached row.
	a.scale = float32(math.Pow(b.sharpening(), 2) / math.Sqrt(float64(key)))
	reason := fmt.Sprintf("%d^-0.5, by the width of a head's key and not of the cached row", key)
	if b.sharpening() != 1 {
		reason += ", times YaRN's correction"
	}
	b.checkpoint.Derive(b.key("attention.cached_width"), a.latent+a.rotated, fmt.Sprintf("a latent of %d and %d rotated values", a.latent, a.rotated))
	b.checkpoint.Derive(b.key("attention.softmax_scale"), float64(a.scale), reason)
	if a.compressed {
		a.compressedQuery = b.Program.NewBuffer(b.size("attention.q_lora_rank"))
	}
	a.query = b.Program.NewBuffer(a.heads * key)
	a.kv = b.Program.NewBuffer(a.latent + a.rotated)
	a.out = b.Program.NewBuffer(a.heads * a.value)
	return a
}

func (a *latentAttention) add(layer int) {
	a.addProjections(layer)
	op := &device.LatentAttention{
		Site: site(layer, "attention"), Query: a.query, KV: a.kv, Out: a.out,
		LatentNorm: a.norm(layer, "attn_kv_a_norm.weight", a.latent),
		Rope:       a.rotation, Scale: a.scale, Sparse: a.indexer != nil,
	}
	op.KeyUp, op.ValueUp = a.upProjections(layer)
	a.Program.Add(op)
	a.caches(a.latent + a.rotated)
	a.addAttentionOutput(layer, a.out)
}

// addProjections adds what makes the query and the row to be cached, and the indexer, which shares their inputs.
func (a *latentAttention) addProjections(layer int) {
	queryName, queryOut := "attn_q_a.weight", a.compressedQuery
	if !a.compressed {
		queryName, queryOut = "attn_q.weight", a.query
	}
	down := &device.Project{
		Site: site(layer, "attn_input"), In: a.residual, Norm: a.norm(layer, "attn_norm.weight", a.Config.Hidden),
		Projections: []device.Projection{
			a.projection(layer, queryName, a.residual, queryOut),
			a.projection(layer, "attn_kv_a_mqa.weight", a.residual, a.kv),
		},
	}
	if a.Program.Add(down); !a.compressed {
		return
	}
	up := &device.Project{
		Site: site(layer, "attn_query"), In: a.compressedQuery,
		Norm:        a.norm(layer, "attn_q_a_norm.weight", a.Program.Widths[a.compressedQuery]),
		Projections: []device.Projection{a.projection(layer, "attn_q_b.weight", a.compressedQuery, a.query)},
	}
	if a.Program.Add(up); a.indexer != nil {
		a.indexer.add(layer, down, up)
	}
}

// upProjections takes the matrices that expand a latent, from any of the three layouts that files have.
func (a *latentAttention) upProjections(layer int) (keys, values *device.Matrix) {
	split := a.checkpoint.Lookup(tensorName(layer, "attn_k_b.weight"))
	if split == nil && a.hasTensor(layer, "attn_kv_b.weight") {
		return a.splitKeysAndValues(layer)
	}
	a.checkpoint.Skip(tensorName(layer, "attn_kv_b."), "attn_k_b and attn_v_b hold the same weights")
	if split != nil && len(split.Shape) == 2 { // ik_llama.cpp's, with one head's rows after another's
		return stackOf(a.take(layer, "attn_k_b.weight", a.nope, a.latent*a.heads), a.nope, a.latent, a.heads),
			stackOf(a.take(layer, "attn_v_b.weight", a.latent, a.value*a.heads), a.latent, a.value, a.heads)
	}
	return a.stack(layer, "attn_k_b.weight", a.nope, a.latent, a.heads), a.stack(layer, "attn_v_b.weight", a.latent, a.value, a.heads)
}

// splitKeysAndValues does to the one matrix of safetensors and of old GGUF files what today's converter does. Each
// head has the rows of its keys, which must be transposed, and then those of its values.
func (a *latentAttention) splitKeysAndValues(layer int) (keys, values *device.Matrix) {
	rows := a.nope + a.value
	tensor := a.take(layer, "attn_kv_b.weight", a.latent, rows*a.heads)
	if tensor == nil {
		return &device.Matrix{}, &device.Matrix{}
	}
	parts := a.split(stackOf(tensor, a.latent, rows, a.heads), a.nope, a.value)
	keys = &device.Matrix{Name: tensor.Name, Cols: a.nope, Rows: a.latent, Stack: a.heads}
	if keys.Type, keys.Source = tensor.Transposed(rows, a.nope); keys.Type != tensor.Type {
		a.note("blocks cannot be transposed, so the keys in attn_kv_b.weight are held as %v", keys.Type)
	}
	a.widenedBytes[layer] = int64(keys.Bytes() - parts[0].Bytes())
	return keys, parts[1]
}
