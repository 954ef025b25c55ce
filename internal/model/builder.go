package model

import (
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device"
)

// A builder assembles a model. It keeps the first error, and from then on hands out harmless values, so that an
// architecture reads straight through.
type builder struct {
	*Model
	checkpoint *checkpoint.Checkpoint
	err        error

	epsilon  float32
	mlpNorm  string // the name of the norm before a layer's second half
	residual device.Buffer
	// widenedBytes is what each layer's transposed keys take beyond their stored size.
	widenedBytes map[int]int64
	unreadBytes  int64 // of the weights, by a step that decodes one token

	attention, mlp func(layer int) // the halves of a layer, kept for the MTP block
}

// newBuilder reads the settings that all architectures have.
func newBuilder(c *checkpoint.Checkpoint, architecture string) *builder {
	b := &builder{Model: &Model{Config: Config{Architecture: architecture}}, checkpoint: c, mlpNorm: "ffn_norm.weight", widenedBytes: map[int]int64{}}
	b.refuseUnimplementedSettings()
	b.Config.Layers = b.trunkLayers()
	b.Config.Hidden = b.size("embedding_length")
	b.Config.ContextLength = b.within("context_length", 1, math.MaxInt32)
	b.Config.Vocabulary = b.vocabulary()
	b.epsilon = float32(b.positive("attention.layer_norm_rms_epsilon"))
	b.Program = &device.Program{Vocabulary: b.Config.Vocabulary}
	b.residual = b.Program.NewBuffer(b.Config.Hidden)
	return b
}

// trunkLayers returns the number of layers that run, and sets aside the MTP blocks that block_count includes.
func (b *builder) trunkLayers() int {
	const mostBlocks = 4096
	blocks := b.within("block_count", 1, mostBlocks)
	drafting := b.intOr("nextn_predict_layers", 0, 0, "no block is an MTP block")
	if drafting >= blocks {
		b.reject("nextn_predict_layers", drafting, fmt.Sprintf("must be less than the %d of block_count", blocks))
		return 1
	}
	layers := blocks - drafting
	for block := range blocks {
		isMTP := b.hasTensor(block, "nextn.eh_proj.weight")
		switch {
		case block < layers && isMTP:
			b.reject("nextn_predict_layers", drafting, fmt.Sprintf("block %d is an MTP block", block))
		case block >= layers && !isMTP && b.hasTensor(block, "attn_norm.weight"):
			b.reject("nextn_predict_layers", drafting, fmt.Sprintf("block %d has no nextn.eh_proj.weight, so it is no MTP block", block))
		case isMTP && !b.anyLayerBelow(layers, "attn_norm.weight"):
			b.fail(inFile(b.checkpoint, fmt.Errorf("the file holds only a model's MTP block, blk.%d; give the model itself", block)))
		case block >= layers:
			b.checkpoint.Skip(tensorName(block, ""), "the MTP block only drafts tokens for speculative decoding")
		}
	}
	return layers
}

func (b *builder) vocabulary() int {
	if table := b.checkpoint.Lookup(embeddingName); !b.has("vocab_size") && table != nil && len(table.Shape) == 2 {
		return b.intOr("vocab_size", 1, table.Shape[1], "the rows of "+embeddingName)
	}
	return b.size("vocab_size")
}

const embeddingName = "token_embd.weight"

// transformer adds the embedding, the layers and the head. Each half of a layer adds its branch to b.residual.
func (b *builder) transformer(attention, mlp func(layer int)) {
	b.builder, b.attention, b.mlp = b, attention, mlp
	hidden, vocabulary := b.Config.Hidden, b.Config.Vocabulary
	table := b.matrix(outside, embeddingName, hidden, vocabulary)
	b.Program.Add(&device.Embed{Site: site(outside, "embed"), Table: table, Out: b.residual})

	for layer := 0; layer < b.Config.Layers && b.err == nil; layer++ {
		attention(layer)
		if layer == b.Config.Layers-1 {
			kept := b.Program.NewBuffer(hidden)
			b.Program.Add(&device.KeepOutputs{Site: site(layer, "keep_outputs"), In: b.residual, Out: kept})
			b.residual = kept
		}
		mlp(layer)
	}

	head := table
	if b.hasTensor(outside, "output.weight") {
		head = b.matrix(outside, "output.weight", hidden, vocabulary)
		b.unreadBytes += int64(table.Bytes())
	} else {
		b.checkpoint.Derive(b.key("tied_embeddings"), true, "there is no output.weight, so "+embeddingName+" is the head")
	}
	logits := b.Program.NewBuffer(vocabulary)
	b.Program.Add(
		&device.Project{
			Site: site(outside, "logits"), In: b.residual, Norm: b.norm(outside, "output_norm.weight", hidden),
			Projections: []device.Projection{{Matrix: head, Out: logits}},
		},
		&device.Sample{Site: site(outside, "sample"), Logits: logits},
	)
}

// addAttentionOutput projects the heads' results onto the residual stream.
func (b *builder) addAttentionOutput(layer int, heads device.Buffer) {
	matrix := b.matrix(layer, "attn_output.weight", b.Program.Widths[heads], b.Config.Hidden)
	b.Program.Add(&device.ProjectAdd{Site: site(layer, "attn_output"), In: heads, Matrix: matrix, Residual: b.residual})
}

// caches counts values that each position leaves in the cache.
func (b *builder) caches(values int) { b.Footprint.CacheBytesPerToken += 2 * int64(values) }

// note adds a line for the user, once.
func (b *builder) note(format string, args ...any) {
	if line := fmt.Sprintf(format, args...); !slices.Contains(b.Notes, line) {
		b.Notes = append(b.Notes, line)
	}
}

// fail keeps err if it is the first, and reports whether there has been any.
func (b *builder) fail(err error) bool {
	if b.err == nil {
		b.err = err
	}
	return b.err != nil
}

func site(layer int, name string) device.Site { return device.Site{Layer: layer, Name: name} }
