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
		Norm: d.norm(layer, d.mlpNorm, d.Config.Hidden),
		MLP:  d.gatedMLP(layer, "", d.width, 1),
	})
}

// gatedMLP takes the three matrices, or stacks of them, whose names end in suffix.
func (b *builder) gatedMLP(layer int, suffix string, width, count int) device.GatedMLP {
	hidden := b.Config.Hidden
	if fused := "ffn_gate_up" + suffix + ".weight"; b.hasTensor(layer, fused) {
		halves := b.split(b.stack(layer, fused, hidden, 2*width, count), width, width)
		return device.GatedMLP{Gate: halves[0], Up: halves[1], Down: b.stack(layer, "ffn_down"+suffix+".weight", width, hidden, count)}
	}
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

	biased        bool
	experts       int
	shared, width int
	route         device.Route // with the settings that every layer's has
}

// routers is what an architecture says of its routers, and its files may not.
type routers struct {
	biased bool
	plain  bool // as Qwen's: softmax, normalised weights and no shared expert
}

// newMixture reads the settings of the kinds of layer that the model has.
func newMixture(b *builder, kind routers) *mixture {
	m := &mixture{builder: b, biased: kind.biased}
	m.denseLayers = b.intOr("leading_dense_block_count", 0, 0, "every layer has experts")
	if m.denseLayers > 0 {
		m.dense = newDense(b)
	}
	if m.denseLayers >= b.Config.Layers {
		return m
	}
	m.experts, m.route.Used = b.size("expert_count"), b.size("expert_used_count")
	if m.route.Used > m.experts {
		b.reject("expert_used_count", m.route.Used, fmt.Sprintf("there are only %d experts", m.experts))
	}
	m.width = b.size("expert_feed_forward_length")
	m.route.Gating = m.readGating(kind)
	m.readGroups()
	if kind.plain {
		m.shared = b.intOr("expert_shared_count", 0, 0, "the architecture has no shared expert")
		m.route.Normalise = b.boolOr("expert_weights_norm", true, "every published model of the architecture normalises")
	} else {
		m.shared = b.within("expert_shared_count", 0, largestSize)
		m.route.Normalise = b.boolOr("expert_weights_norm", false, "converters write it only when it is true")
	}
	m.route.Scale = 1
	if b.floatOr("expert_weights_scale", 1, "the weights are not scaled") != 0 { // llama.cpp takes 0 for "not set"
		m.route.Scale = float32(b.positiveOr("expert_weights_scale", 1, "the weights are not scaled"))
	}
	return m
}

// readGroups knows DeepSeek's models by their shapes, since files from before late 2025 do not have these keys.
func (m *mixture) readGroups() {
	const countName, keptName = "expert_group_count", "expert_group_used_count"
	groups, kept, reason := 1, 1, "experts are not grouped"
	switch [2]int{m.Config.Hidden, m.experts} {
	case [2]int{7168, 256}:
		groups, kept, reason = 8, 4, "the shape is DeepSeek-V3's, whose early files leave this out"
	case [2]int{5120, 160}:
		if !m.biased { // GLM-4.5 has this shape too.
			groups, kept, reason = 8, 3, "the shape is DeepSeek-V2's, whose early files leave this out"
		}
	}
	if groups > 1 && !m.has(countName) {
		m.note("there is no %s, so experts are chosen from %d of %d groups: %s", m.key(countName), kept, groups, reason)
	}
	if groups = m.intOr(countName, 0, groups, reason); groups > 1 && kept == 1 {
		kept = m.size(keptName)
	} else {
		kept = m.intOr(keptName, 0, kept, reason)
	}
	if groups <= 1 || kept == groups {
		return
	}
	best := 1 // DeepSeek-V2 ranks a group by its best expert, and V3, which brought the bias, by its best two.
	if m.biased {
		best = 2
	}
	switch size := m.experts / groups; {
	case size*groups != m.experts || size < best:
		m.reject(countName, groups, fmt.Sprintf("must divide the %d experts into groups of at least %d", m.experts, best))
	case kept > groups || kept*size < m.route.Used:
		m.reject(keptName, kept, fmt.Sprintf("must be at most the %d groups, and hold the %d experts that are used", groups, m.route.Used))
	}
	m.route.Groups, m.route.GroupsKept, m.route.GroupBest = groups, kept, best
}

// readGating infers the function where a file names none, as the first ones of GLM-4.7-Flash do not.
func (m *mixture) readGating(kind routers) device.Gating {
	const name = "expert_gating_func"
	gating, reason := device.Softmax, "softmax, since the routers have no bias"
	if m.biased {
		gating, reason = device.Sigmoid, "sigmoid, since the routers have a bias"
	}
	if !m.has(name) && !kind.plain {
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
	norm := m.norm(layer, m.mlpNorm, m.Config.Hidden)
	route := new(m.route)
	route.Site, route.In, route.Norm = site(layer, "route"), m.residual, norm
	route.Router = m.matrix(layer, "ffn_gate_inp.weight", m.Config.Hidden, m.experts)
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
		m.unreadBytes += int64(stack.Bytes() / m.experts * (m.experts - route.Used))
	}
}
