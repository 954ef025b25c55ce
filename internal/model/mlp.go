package model

import (
	"fmt"

	"github.com/lucid/lucid/internal/device"
)

// dense is the feed-forward half of a layer without experts.
type dense struct {
	*builder
	width int
}

func newDense(b *builder) *dense { return &dense{b, b.size("feed_forward_length")} }

func (d *dense) add(layer int) {
	d.Program.Add(&device.FeedForward{
		Site: site(layer, "ffn"), In: d.residual, Residual: d.residual,
		Norm: d.norm(layer, "ffn_norm.weight", d.Config.Hidden),
		MLP:  d.gatedMLP(layer, "", d.width, 1),
	})
}

// gatedMLP takes the three matrices, or stacks of them, whose names end in suffix.
func (b *builder) gatedMLP(layer int, suffix string, width, count int) device.GatedMLP {
	hidden := b.Config.Hidden
	return device.GatedMLP{
		Gate: b.stack(layer, "ffn_gate"+suffix+".weight", hidden, width, count),
		Up:   b.stack(layer, "ffn_up"+suffix+".weight", hidden, width, count),
		Down: b.stack(layer, "ffn_down"+suffix+".weight", width, hidden, count),
	}
}

// A mixture is the feed-forward half of a model whose first layers are dense and whose others have experts.
type mixture struct {
	*builder
	denseLayers int
	dense       *dense

	experts, used, shared, width int
	biased, normalise            bool
	gating                       device.Gating
	scale                        float32
}

// newMixture reads the settings of the kinds of layer that the model has. biased says that routers have a bias.
func newMixture(b *builder, biased bool) *mixture {
	m := &mixture{builder: b, biased: biased}
	m.denseLayers = b.intOr("leading_dense_block_count", 0, 0, "every layer has experts")
	if m.denseLayers > 0 {
		m.dense = newDense(b)
	}
	if m.denseLayers >= b.Config.Layers {
		return m
	}
	if b.anyLayerHas("ffn_gate_up_exps.weight") {
		b.refuse("the fused tensor ffn_gate_up_exps.weight",
			"use a GGUF converted without fusing, which has ffn_gate_exps and ffn_up_exps")
	}
	m.experts, m.used = b.size("expert_count"), b.size("expert_used_count")
	if m.used > m.experts {
		b.reject("expert_used_count", m.used, fmt.Sprintf("there are only %d experts", m.experts))
	}
	m.width = b.size("expert_feed_forward_length")
	m.shared = b.within("expert_shared_count", 0, largestSize)
	m.refuseGroups()
	m.gating = m.readGating()
	m.normalise = b.boolOr("expert_weights_norm", false, "converters write it only when it is true")
	m.scale = 1
	if b.floatOr("expert_weights_scale", 1, "the weights are not scaled") != 0 { // llama.cpp takes 0 for "not set"
		m.scale = float32(b.positiveOr("expert_weights_scale", 1, "the weights are not scaled"))
	}
	return m
}

func (m *mixture) refuseGroups() {
	groups, kept, reason := 1, 1, "experts are not grouped"
	if m.Config.Hidden == 7168 && m.experts == 256 {
		groups, kept, reason = 8, 4, "the shape is DeepSeek-V3's, whose early files leave this out"
	}
	groups, kept = m.intOr("expert_group_count", 0, groups, reason), m.intOr("expert_group_used_count", 0, kept, reason)
	if groups > 1 && kept != groups {
		m.refuse(fmt.Sprintf("routing to %d of %d expert groups (%s)", kept, groups, m.key("expert_group_count")), useAnother)
	}
}

// readGating infers the function where a file names none, as the first ones of GLM-4.7-Flash do not.
func (m *mixture) readGating() device.Gating {
	const name = "expert_gating_func"
	gating, reason := device.Softmax, "softmax, since the routers have no bias"
	if m.biased {
		gating, reason = device.Sigmoid, "sigmoid, since the routers have a bias"
	}
	if !m.has(name) {
		m.note("there is no %s, so experts are gated by %s", m.key(name), reason)
	}
	gating = device.Gating(m.intOr(name, 0, int(gating), reason))
	if gating != device.Softmax && gating != device.Sigmoid {
		m.reject(name, gating, "only 1 (softmax) and 2 (sigmoid) are supported")
	}
	return gating
}

func (m *mixture) add(layer int) {
	if layer < m.denseLayers {
		m.dense.add(layer)
		return
	}
	norm := m.norm(layer, "ffn_norm.weight", m.Config.Hidden)
	route := &device.Route{
		Site: site(layer, "route"), In: m.residual, Norm: norm,
		Router: m.matrix(layer, "ffn_gate_inp.weight", m.Config.Hidden, m.experts),
		Gating: m.gating, Used: m.used, Normalise: m.normalise, Scale: m.scale,
	}
	if m.biased {
		route.Bias = m.vector(layer, "exp_probs_b.bias", m.experts)
	}
	experts := &device.Experts{
		Site: site(layer, "experts"), In: m.residual, Residual: m.residual, Norm: norm,
		Routed: m.gatedMLP(layer, "_exps", m.width, m.experts),
	}
	if m.shared > 0 { // several shared experts are stored as one wider MLP
		shared := m.gatedMLP(layer, "_shexp", m.shared*m.width, 1)
		experts.Shared = &shared
	}
	m.Program.Add(route, experts)
	for _, stack := range []*device.Matrix{experts.Routed.Gate, experts.Routed.Up, experts.Routed.Down} {
		m.unreadBytes += int64(len(stack.Data) / m.experts * (m.experts - m.used))
	}
}
