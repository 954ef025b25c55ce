package conformance

import (
	"slices"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// variantCases cover what only some architectures and checkpoints have.
func variantCases() []testCase {
	return []testCase{
		{name: "grouped/biases-and-norms", build: biasedHeads},
		{name: "rope/magnitude", build: magnifiedRope},
		{name: "route/groups", build: routeGroups},
		{name: "step/sources", build: sourcedMatrices},
		{name: "step/drafts", build: drafts, replay: (*replay).overlapped},
	}
}

func biasedHeads(b *builder) {
	b.Vocabulary = attentionVocabulary
	for i, shape := range []groupedShape{
		{heads: 14, kvHeads: 2, dim: 64, rope: 64, halfSplit: true},
		{heads: 4, kvHeads: 2, dim: 128, rope: 128, halfSplit: true},
		{heads: 6, kvHeads: 3, dim: 80, rope: 40, halfSplit: true},
	} {
		queries, keys := shape.heads*shape.dim, shape.kvHeads*shape.dim
		op := b.groupedAttentionOn(b.input(queries, 2), b.input(keys, 0.8), b.input(keys, 1), shape)
		if i != 1 {
			op.QueryBias, op.KeyBias, op.ValueBias = b.vector(queries, -1, 1), b.vector(keys, -1, 1), b.vector(keys, -1, 1)
		}
		if i != 0 {
			op.QueryNorm, op.KeyNorm = b.norm(shape.dim), b.norm(shape.dim)
		}
	}
	brief(b)
}

func magnifiedRope(b *builder) {
	const magnitude = 1.14
	b.Vocabulary = attentionVocabulary
	b.latentAttention(latentShape{heads: 2, nope: 64, value: 64, keyUp: quant.Q8_0, valueUp: quant.Q8_0}).Rope.Magnitude = magnitude
	shape := groupedShape{heads: 4, kvHeads: 2, dim: 64, rope: 32}
	b.groupedAttentionOn(b.input(256, 2), b.input(128, 1), b.input(128, 1), shape).Rope.Magnitude = magnitude
	brief(b)
}

func routeGroups(b *builder) {
	v3 := b.moe(tinyExperts(96, 256, 8))
	v3.Groups, v3.GroupsKept, v3.GroupBest = 8, 4, 2
	shape := tinyExperts(96, 160, 6)
	shape.softmax = true
	v2 := b.moe(shape)
	v2.Groups, v2.GroupsKept, v2.GroupBest = 8, 3, 1
	// Excluded experts must lose even to scores below zero.
	low := b.moe(tinyExperts(96, 12, 4))
	low.Groups, low.GroupsKept, low.GroupBest, low.Bias = 6, 2, 2, b.vector(12, -3.2, -2.8)
	b.chunks(1, 130, 2, 3, 9, 33)
}

// A sourced matrix is read only through the interface.
type sourced struct{ *program.Matrix }

func (s sourced) ReadRow(dst []byte, index, row, col int) {
	copy(dst, s.Row(index, row)[s.Type.RowBytes(col):])
}

func sourcedMatrices(b *builder) {
	b.poisoned = true
	b.glm(true)
	b.Program = b.WithMatrices(func(m *program.Matrix) *program.Matrix {
		return &program.Matrix{Name: m.Name, Type: m.Type, Cols: m.Cols, Rows: m.Rows, Stack: m.Stack, Source: sourced{m}}
	})
	brief(b)
}

// drafts follows each step of a trunk with two of its draft stage. The trunk then checks as many tokens at once.
func drafts(b *builder) {
	b.poisoned = true
	x := b.input(modelWidth, 1)
	layer := func(keepsEarly bool) {
		shape := latentShape{heads: 4, nope: 64, value: 64, keyUp: quant.Q8_0, valueUp: quant.Q8_0}
		in := b.project(x, b.norm(modelWidth), b.matrix(quant.Q8_0, modelWidth, 4*(64+ropeWidth)), b.matrix(quant.Q8_0, modelWidth, latentWidth+ropeWidth))
		b.Add(&program.ProjectAdd{In: b.latentAttentionOn(in[0], in[1], shape).Out, Matrix: b.matrix(quant.Q5_K, 4*64, modelWidth), Residual: x})
		rows := x
		if keepsEarly {
			rows = b.keepOutputs(x)
		}
		b.moeOn(rows, rows, tinyExperts(modelWidth, 8, 2))
		if b.Add(&program.SaveHidden{In: rows, Norm: b.norm(modelWidth)}); !keepsEarly {
			rows = b.keepOutputs(x)
		}
		b.head(rows)
	}
	layer(false)
	load := &program.LoadHidden{Embedding: b.input(modelWidth, 3), EmbeddingNorm: b.norm(modelWidth), StateNorm: b.norm(modelWidth), Out: b.NewBuffer(2 * modelWidth)}
	load.Columns.End = 2 * modelWidth
	b.Add(load, &program.ProjectAdd{In: load.Out, Matrix: b.matrix(quant.Q8_0, 2*modelWidth, modelWidth), Residual: x, Overwrite: true})
	layer(true)

	sequences := newSequences(2)
	for _, counts := range [][2]int{{70, 5}, {3, 3}, {1, 1}, {4, 2}, {3, 3}} {
		trunk := b.step(run{sequences[0], counts[0]}, run{sequences[1], counts[1]})
		first := &backend.Batch{Sequences: slices.Clone(trunk.Sequences), Outputs: trunk.Outputs}
		for i, state := range b.random.Perm(len(trunk.Tokens)) {
			first.Tokens, first.Hidden = append(first.Tokens, int32(i%31)), append(first.Hidden, int32(state))
		}
		for i := range first.Sequences {
			first.Sequences[i].Pages = slices.Clone(first.Sequences[i].Pages)
		}
		if len(trunk.Tokens) < 10 {
			trunk.Outputs = nil
			for token := range trunk.Tokens {
				trunk.Outputs = append(trunk.Outputs, backend.Output{Token: token, Top: 3})
			}
		}
		b.batches = append(b.batches, first)
		second := b.decode(sequences...)
		second.Tokens, second.Hidden = []int32{backend.Sampled(0), backend.Sampled(1)}, []int32{1, 0}
		sequences[0].length--
		sequences[1].length--
	}
	// A draft step without outputs leaves the trunk's tokens to the next step.
	b.decode(sequences...)
	sequences[0].length--
	sequences[1].length--
	filling := b.decode(sequences...)
	filling.Tokens, filling.Hidden, filling.Outputs = []int32{backend.Sampled(0), backend.Sampled(1)}, []int32{0, 1}, nil
	b.decode(sequences...).Tokens = []int32{backend.Sampled(0), backend.Sampled(1)}
}
