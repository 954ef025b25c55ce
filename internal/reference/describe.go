package reference

import (
	"fmt"
	"math"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device"
)

// Describe returns the pass of [Forward] as a list of operations, cut where package model cuts its own. Every tensor
// and setting is fetched from the checkpoint by name, so an operation judged by its twin here is found out if it was
// built wrongly, and not only if it is run wrongly. Each value has a buffer of its own.
func Describe(c *checkpoint.Checkpoint) (*device.Program, error) {
	d := &describer{pass: *newPass(c), program: &device.Program{}}
	attention := d.addLatentAttention
	if d.grouped() {
		attention = d.addGroupedAttention
	}
	table := d.matrix("token_embd")
	d.program.Vocabulary, d.residual = table.Rows, d.program.NewBuffer(table.Cols)
	d.layer = -1
	d.program.Add(&device.Embed{Site: d.site("embed"), Table: table, Out: d.residual})

	for d.layer = 0; d.layer < d.layers && d.err == nil; d.layer++ {
		d.prefix = fmt.Sprintf("blk.%d.", d.layer)
		heads := attention()
		d.program.Add(&device.ProjectAdd{Site: d.site("attn_output"), In: heads, Matrix: d.matrix("attn_output"), Residual: d.residual})
		if d.layer == d.layers-1 {
			kept := d.program.NewBuffer(table.Cols)
			d.program.Add(&device.KeepOutputs{Site: d.site("keep_outputs"), In: d.residual, Out: kept})
			d.residual = kept
		}
		d.addFeedForward()
	}

	d.layer, d.prefix = -1, ""
	logits := d.addProject("logits", d.residual, "output_norm", d.head())
	d.program.Add(&device.Sample{Site: d.site("sample"), Logits: logits[0]})
	return d.program, d.err
}

// Normalise returns the rows as an operation with this norm multiplies them. A nil norm leaves them as they are.
func Normalise(norm *device.Norm, in Rows) Rows { return narrow(normalised(norm, in)) }

type describer struct {
	pass
	program  *device.Program
	residual device.Buffer
}

func (d *describer) site(name string) device.Site { return device.Site{Layer: d.layer, Name: name} }

// halfSplit says whether RoPE pairs each value with the one half a rotation on, and not with its neighbour.
func (p *pass) halfSplit() bool {
	if p.checkpoint.Has(p.key("rope.half_split")) {
		return p.flag("rope.half_split")
	}
	return p.checkpoint.HalfSplitRope
}

// addProject returns the buffer of each matrix's product.
func (d *describer) addProject(name string, in device.Buffer, norm string, matrices ...string) []device.Buffer {
	op := &device.Project{Site: d.site(name), In: in, Norm: d.norm(norm)}
	for _, stem := range matrices {
		matrix := d.matrix(stem)
		op.Projections = append(op.Projections, device.Projection{Matrix: matrix, Out: d.program.NewBuffer(matrix.Rows)})
	}
	d.program.Add(op)
	return device.PortsOf(op).Out
}

func (d *describer) addLatentAttention() device.Buffer {
	op := &device.LatentAttention{
		Site: d.site("attention"), LatentNorm: d.norm("attn_kv_a_norm"), KeyUp: d.matrix("attn_k_b"), ValueUp: d.matrix("attn_v_b"),
		Sparse: d.architecture == "glm-dsa",
	}
	rotated := d.matrix("attn_kv_a_mqa").Rows - op.KeyUp.Rows
	op.Rope, op.Scale = rope(rotated, d.number("rope.freq_base")), float32(math.Pow(float64(op.KeyUp.Cols+rotated), -0.5))
	op.Rope.HalfSplit = d.halfSplit()

	inputs, queries := []string{"attn_q_a", "attn_kv_a_mqa"}, []string{"attn_q_b"}
	selects := op.Sparse && d.runsIndexer()
	if selects {
		inputs, queries = append(inputs, "indexer.attn_k", "indexer.proj"), append(queries, "indexer.attn_q_b")
	}
	down := d.addProject("attn_input", d.residual, "attn_norm", inputs...)
	up := d.addProject("attn_query", down[0], "attn_q_a_norm", queries...)
	if selects {
		d.program.Add(&device.Select{
			Site: d.site("indexer"), Query: up[1], Key: down[2], Weights: down[3],
			KeyNorm: &device.LayerNorm{
				Weight: d.vector("indexer.k_norm.weight"), Bias: d.vector("indexer.k_norm.bias"),
				Epsilon: float32(d.numberOr("attention.layer_norm_epsilon", 1e-6)),
			},
			Rope: op.Rope, Heads: d.matrix("indexer.proj").Rows, Dim: d.matrix("indexer.attn_k").Rows,
			TopK: d.integer("attention.indexer.top_k"),
		})
	}
	op.Query, op.KV, op.Out = up[0], down[1], d.program.NewBuffer(op.ValueUp.Stack*op.ValueUp.Rows)
	d.program.Add(op)
	return op.Out
}

func (d *describer) addGroupedAttention() device.Buffer {
	in := d.addProject("attn_input", d.residual, "attn_norm", "attn_q", "attn_k", "attn_v")
	heads := d.integer("attention.head_count")
	if d.err != nil {
		return 0
	}
	dim := d.matrix("attn_q").Rows / heads
	op := &device.GroupedAttention{
		Site: d.site("attention"), Query: in[0], Key: in[1], Value: in[2], Out: d.program.NewBuffer(heads * dim),
		Rope:  rope(d.integerOr("rope.dimension_count", dim), d.numberOr("rope.freq_base", 10000)),
		Heads: heads, KVHeads: d.matrix("attn_k").Rows / dim, Dim: dim, Scale: float32(math.Pow(float64(dim), -0.5)),
	}
	op.Rope.HalfSplit = d.halfSplit()
	if factors := d.checkpoint.Lookup("rope_freqs.weight"); factors != nil {
		for i, factor := range factors.Floats() {
			op.Rope.Frequencies[i] /= float64(factor)
		}
	}
	d.program.Add(op)
	return op.Out
}

func (d *describer) addFeedForward() {
	norm := d.norm("ffn_norm")
	if !d.hasTensor("ffn_gate_inp.weight") {
		d.program.Add(&device.FeedForward{Site: d.site("ffn"), In: d.residual, Norm: norm, MLP: d.mlp(""), Residual: d.residual})
		return
	}
	route, experts := d.mixture()
	route.Site, route.In, route.Norm = d.site("route"), d.residual, norm
	experts.Site, experts.In, experts.Norm, experts.Residual = d.site("experts"), d.residual, norm, d.residual
	d.program.Add(route, experts)
}

// mixture returns the weights and settings of the layer's router and experts.
func (p *pass) mixture() (*device.Route, *device.Experts) {
	route := &device.Route{
		Router: p.matrix("ffn_gate_inp"), Gating: device.Softmax, Used: p.integer("expert_used_count"),
		Normalise: p.flag("expert_weights_norm"), Scale: float32(p.numberOr("expert_weights_scale", 1)),
	}
	if route.Scale == 0 {
		route.Scale = 1
	}
	if p.hasTensor("exp_probs_b.bias") {
		route.Bias, route.Gating = p.vector("exp_probs_b.bias"), device.Sigmoid
	}
	route.Gating = device.Gating(p.integerOr("expert_gating_func", int(route.Gating)))
	experts := &device.Experts{Routed: p.mlp("_exps")}
	if p.hasTensor("ffn_up_shexp.weight") {
		shared := p.mlp("_shexp")
		experts.Shared = &shared
	}
	return route, experts
}
