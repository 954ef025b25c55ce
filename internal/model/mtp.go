package model

import (
	"errors"
	"slices"

	"github.com/lucid/lucid/internal/program"
)

// ErrNoMTP says that a file has no block that drafts tokens.
var ErrNoMTP = errors.New("the model has no MTP block")

// WithDrafts returns the model with its MTP block as the program's draft stage. From the trunk's state at a position
// and the token that follows it, that stage predicts the token after. The receiver stays as it is.
func (m *Model) WithDrafts() (*Model, error) {
	b, block := m.builder, m.Config.Layers
	if !b.hasTensor(block, mtpProjection) {
		return nil, ErrNoMTP
	}
	if b.lacksExperts {
		return nil, errors.New("an MTP block is supported only after layers with experts")
	}
	drafting := *m
	drafting.plain = m
	drafting.Program = &program.Program{Ops: slices.Clone(m.Program.Ops[:b.keepAt]), Buffers: slices.Clone(m.Program.Buffers), Vocabulary: m.Program.Vocabulary}
	b.Model, b.residual, b.err = &drafting, *m.Program.Ops[b.keepAt].Ports()[0].Buffer, nil

	// The block needs every token's hidden state, so the trunk now keeps its outputs after the last MLP.
	b.mlp(block - 1)
	if b.streams != nil {
		b.streams.mean(b.allTokens)
	}
	b.Program.Add(&program.SaveHidden{Site: site(outside, "state"), In: b.residual, Norm: b.head.norm})
	b.keepOutputs(block - 1)
	b.addHead(outside, b.head)

	if b.addDraftStage(block); b.err != nil {
		return nil, b.err
	}
	drafting.Footprint = measure(b.checkpoint, drafting.Program)
	drafting.Footprint.ReadBytesPerToken = m.Footprint.ReadBytesPerToken // A plain step reads none of the block's norms.
	return &drafting, nil
}

// WithoutDrafts returns the model that [Model.WithDrafts] was called on, or nil if this is not one of its results.
func (m *Model) WithoutDrafts() *Model { return m.plain }

// addDraftStage adds the MTP block: one more layer, between a projection of its two inputs and a head.
func (b *builder) addDraftStage(block int) {
	w := b.mtpWeights(block)

	//	h = Weh [rms(embedding[next token]) ; rms(saved hidden state)]
	embedding, joined := b.Program.NewBuffer(b.Config.Hidden), b.Program.NewBuffer(2*b.Config.Hidden)
	b.residual = b.allTokens
	b.Program.Add(
		&program.Embed{Site: site(block, "embed"), Table: w.embedding, Out: embedding},
		&program.LoadHidden{
			Site: site(block, "recall"), Embedding: embedding, EmbeddingNorm: w.embeddingNorm, StateNorm: w.hiddenNorm,
			Out: joined, Columns: program.Span{End: 2 * b.Config.Hidden},
		},
		&program.ProjectAdd{Site: site(block, "join"), In: joined, Matrix: w.projection, Residual: b.residual, Overwrite: true},
	)

	b.mixer(block)
	b.keepOutputs(block)
	b.mlp(block)

	// The next draft starts from this one's hidden state.
	b.Program.Add(&program.SaveHidden{Site: site(block, "state"), In: b.residual, Norm: w.head.norm})
	b.addHead(block, w.head)
}
