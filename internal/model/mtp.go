package model

import (
	"errors"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// ErrNoMTP says that a file has no block that drafts tokens.
var ErrNoMTP = errors.New("the model has no MTP block")

// WithDrafts returns the model with its MTP block as the program's draft stage. From the trunk's state at a position
// and the token that follows it, that stage predicts the token after. The receiver stays as it is.
func (m *Model) WithDrafts() (*Model, error) {
	b, block := m.builder, m.Config.Layers
	if !b.hasTensor(block, "nextn.eh_proj.weight") {
		return nil, ErrNoMTP
	}
	ops := m.Program.Ops
	keepAt := slices.IndexFunc(ops, func(op device.Op) bool { _, ok := op.(*device.KeepOutputs); return ok })
	embed, keep, logits := ops[0].(*device.Embed), ops[keepAt].(*device.KeepOutputs), ops[len(ops)-2].(*device.Project)
	if _, routed := ops[len(ops)-3].(*device.Experts); !routed {
		return nil, errors.New("an MTP block is supported only after layers with experts")
	}

	drafting := *m
	drafting.plain = m
	drafting.Program = &device.Program{Ops: slices.Clone(ops[:keepAt]), Widths: slices.Clone(m.Program.Widths), Vocabulary: m.Program.Vocabulary}
	b.Model, b.residual, b.err = &drafting, keep.In, nil

	// Every token's state is wanted, so the last layer can no longer leave out those that need no logits.
	b.mlp(block - 1)
	b.Program.Add(&device.Remember{Site: site(outside, "state"), In: b.residual, Norm: logits.Norm}, keep, logits, ops[len(ops)-1])

	b.addDraftStage(block, embed, keep, logits)
	if b.err != nil {
		return nil, b.err
	}
	b.countWeights()
	return &drafting, nil
}

// WithoutDrafts returns the model that [Model.WithDrafts] was called on, or nil if this is not one of its results.
func (m *Model) WithoutDrafts() *Model { return m.plain }

// addDraftStage takes the trunk's two ends, whose matrices serve where the block has none of its own.
func (b *builder) addDraftStage(block int, embed *device.Embed, keep *device.KeepOutputs, logits *device.Project) {
	hidden := b.Config.Hidden
	own := func(name string, trunks *device.Matrix) *device.Matrix {
		if b.hasTensor(block, name) {
			return b.matrix(block, name, hidden, b.Config.Vocabulary)
		}
		return trunks
	}
	embedding, joined := b.Program.NewBuffer(hidden), b.Program.NewBuffer(2*hidden)
	b.Program.Add(
		&device.Embed{Site: site(block, "embed"), Table: own("nextn.embed_tokens.weight", embed.Table), Out: embedding},
		&device.Recall{
			Site: site(block, "recall"), Embedding: embedding, Out: joined,
			EmbeddingNorm: b.norm(block, "nextn.enorm.weight", hidden), StateNorm: b.norm(block, "nextn.hnorm.weight", hidden),
		},
		&device.ProjectAdd{
			Site: site(block, "join"), In: joined, Matrix: b.matrix(block, "nextn.eh_proj.weight", 2*hidden, hidden),
			Residual: b.residual, Overwrite: true,
		},
	)
	b.attention(block)
	b.Program.Add(&device.KeepOutputs{Site: site(block, "keep_outputs"), In: b.residual, Out: keep.Out})
	b.residual = keep.Out
	b.mlp(block)

	norm, head := logits.Norm, logits.Projections[0]
	if b.hasTensor(block, "nextn.shared_head_norm.weight") {
		norm = b.norm(block, "nextn.shared_head_norm.weight", hidden)
	}
	head.Matrix = own("nextn.shared_head_head.weight", head.Matrix)
	b.Program.Add(
		&device.Remember{Site: site(block, "state"), In: b.residual, Norm: norm},
		&device.Project{Site: site(block, "logits"), In: b.residual, Norm: norm, Projections: []device.Projection{head}},
		&device.Sample{Site: site(block, "sample"), Logits: head.Out},
	)
}
