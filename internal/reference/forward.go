package reference

import (
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device"
)

// Forward returns the logits that follow each token of a sequence.
//
// It works the model out from the checkpoint by itself, and takes sizes from the tensors where package model takes
// them from the settings. It is no validator: give it only checkpoints that package model accepts.
func Forward(c *checkpoint.Checkpoint, tokens []int32) (Rows, error) {
	p := newPass(c)
	attention := p.latentAttention
	if p.grouped() {
		attention = p.groupedAttention
	}
	table := p.matrix("token_embd")
	for _, id := range tokens {
		if id < 0 || int(id) >= table.Rows {
			p.fail(fmt.Errorf("token %d is outside the vocabulary of %d", id, table.Rows))
		}
	}
	if p.err != nil {
		return nil, p.err
	}

	hidden := Embed(&device.Embed{Table: table}, tokens)
	for p.layer = 0; p.layer < p.layers && p.err == nil; p.layer++ {
		p.prefix = fmt.Sprintf("blk.%d.", p.layer)
		add(hidden, p.project(attention(p.normalise(hidden, "attn_norm")), "attn_output"))
		add(hidden, p.feedForward(p.normalise(hidden, p.feedForwardNorm())))
	}
	p.prefix = ""
	return p.project(p.normalise(hidden, "output_norm"), p.head()), p.err
}

func newPass(c *checkpoint.Checkpoint) *pass {
	p := &pass{source: source{checkpoint: c}}
	p.architecture, p.err = c.String("general.architecture")
	if !slices.Contains([]string{"glm-dsa", "deepseek2", "deepseek32"}, p.architecture) && !p.grouped() {
		p.fail(fmt.Errorf("the reference has no architecture %q", p.architecture))
	}
	p.layers = p.integer("block_count") - p.integerOr("nextn_predict_layers", 0)
	return p
}

// grouped says that attention is grouped-query, and not latent.
func (p *pass) grouped() bool {
	return slices.Contains([]string{"llama", "qwen2", "qwen3", "qwen3moe", "glm4moe"}, p.architecture)
}

func (p *pass) feedForwardNorm() string {
	if p.architecture == "glm4moe" {
		return "post_attention_norm"
	}
	return "ffn_norm"
}

// head names the matrix that gives the logits. The prefix must be empty.
func (p *pass) head() string {
	if p.hasTensor("output.weight") {
		return "output"
	}
	return "token_embd"
}

// Logprob returns the log-probability that a row of logits gives a token.
func Logprob(logits []float32, id int32) float64 {
	x := widen(logits)
	softmax(x)
	return math.Log(x[id])
}

// A pass is one run through the layers. After an error its steps return nothing.
type pass struct {
	source
	layer, layers int
	selection     []Selection // of the latest layer that ran an indexer
}

func (p *pass) normalise(in Rows, name string) Rows {
	norm := p.norm(name)
	if p.err != nil {
		return nil
	}
	return narrow(normalised(norm, in))
}

func (p *pass) project(in Rows, name string) Rows { return p.multiply(in, p.matrix(name)) }

func (p *pass) multiply(in Rows, matrix *device.Matrix) Rows {
	if p.err != nil {
		return nil
	}
	return narrow(apply(matrix, 0, normalised(nil, in)))
}

func (p *pass) latentAttention(x Rows) Rows {
	op := p.latentOp()
	var query Rows
	if p.hasTensor("attn_q.weight") {
		query = p.project(x, "attn_q")
	} else {
		compressed := p.normalise(p.project(x, "attn_q_a"), "attn_q_a_norm")
		if query = p.project(compressed, "attn_q_b"); op.Sparse && p.runsIndexer() {
			p.index(x, compressed, op.Rope)
		}
	}
	kv := p.project(x, "attn_kv_a_mqa")
	if p.err != nil {
		return nil
	}
	return LatentAttention(op, query, kv, p.selection)
}

func (p *pass) index(x, compressedQuery Rows, rope *device.Rope) {
	op := p.selectOp(rope)
	query := p.project(compressedQuery, "indexer.attn_q_b")
	key, weights := p.project(x, "indexer.attn_k"), p.project(x, "indexer.proj")
	if p.err == nil {
		p.selection = Select(op, query, key, weights)
	}
}

// runsIndexer says whether the layer selects for itself: by the file's list, else by its tensors if some layer has
// none, else by transformers' rule with the frequency and offset of the GLM that has this context length.
func (p *pass) runsIndexer() bool {
	if p.architecture == "deepseek32" {
		return true
	}
	if p.layer == 0 || p.layer >= p.layers { // the MTP block has its own
		return true
	}
	if key := p.key("attention.indexer.types"); p.checkpoint.Has(key) {
		full, err := p.checkpoint.Bools(key)
		p.fail(err)
		return p.layer >= len(full) || full[p.layer]
	}
	for layer := range p.layers {
		if !p.checkpoint.HasTensor(fmt.Sprintf("blk.%d.indexer.attn_k.weight", layer)) {
			return p.hasTensor("indexer.attn_k.weight")
		}
	}
	frequency, offset := 1, 2
	if p.integer("context_length") >= 1048576 {
		frequency, offset = 4, 3
	}
	return max(p.layer-offset+1, 0)%frequency == 0
}

func (p *pass) groupedAttention(x Rows) Rows {
	op, inputs := p.groupedOp()
	if p.err != nil {
		return nil
	}
	return GroupedAttention(op, p.multiply(x, inputs[0]), p.multiply(x, inputs[1]), p.multiply(x, inputs[2]))
}

func (p *pass) feedForward(x Rows) Rows {
	if !p.hasTensor("ffn_gate_inp.weight") {
		op := &device.FeedForward{MLP: p.mlp("")}
		if p.err != nil {
			return nil
		}
		return FeedForward(op, x)
	}
	route, experts := p.mixture()
	if p.err != nil {
		return nil
	}
	return Experts(experts, x, Route(route, x))
}

func add(hidden, branch Rows) {
	for t, row := range branch {
		for i, x := range row {
			hidden[t][i] += x
		}
	}
}
