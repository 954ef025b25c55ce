package conformance

import (
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

func matrixCases() []testCase {
	cases := []testCase{{name: "embed", build: embedEveryType}}
	for _, t := range commonTypes() {
		cases = append(cases,
			testCase{name: "project/" + t.String(), build: func(b *builder) { projectOneType(b, t) }},
			testCase{name: "feedforward/" + t.String(), build: func(b *builder) { feedForwardOneType(b, t) }},
		)
	}
	return append(append(cases, rareCases()...),
		testCase{name: "project/mixed", build: projectMixed},
		testCase{name: "project/long", build: projectLong},
		testCase{name: "project/shared-norm", build: projectSharedNorm},
		testCase{name: "feedforward/mixed", build: feedForwardMixed},
		testCase{name: "feedforward/beyond-float16", build: feedForwardBeyondFloat16},
	)
}

func embedEveryType(b *builder) {
	for _, t := range quant.Supported() {
		b.embed(b.weights(t, max(96, 3*blockOf(t)), b.Vocabulary, 1, 1))
	}
	b.embed(b.weights(quant.F32, 9, b.Vocabulary, 1, 1))
	batch := b.step(run{new(sequence), 2})
	batch.Tokens[0], batch.Tokens[1] = int32(b.Vocabulary-1), 0
	b.everySize()
}

func (b *builder) projectAdd(in program.Buffer, m *program.Matrix) {
	b.Add(&program.ProjectAdd{In: in, Matrix: m, Residual: b.input(m.Rows, 0.5)})
}

func projectOneType(b *builder, t quant.Type) {
	b.project(b.varied(512), b.norm(512), b.matrix(t, 512, 128), b.matrix(t, 512, 37))
	b.project(b.varied(768), nil, b.matrix(t, 768, 200))
	b.project(b.varied(256), b.norm(256), b.matrix(t, 256, 3), b.matrix(t, 256, 281))
	b.projectAdd(b.varied(1280), b.matrix(t, 1280, 133))
	b.projectAdd(b.varied(4352), b.matrix(t, 4352, 64))
	if blockOf(t) <= 32 {
		b.project(b.varied(96), b.norm(96), b.matrix(t, 96, 76))
		b.project(b.varied(576), b.norm(576), b.matrix(t, 576, 192))
		b.projectAdd(b.varied(192), b.matrix(t, 192, 70))
		b.projectAdd(b.varied(32), b.matrix(t, 32, 96))
	}
	b.everySize()
}

func projectMixed(b *builder) {
	types := commonTypes()
	in, norm := b.varied(512), b.norm(512)
	for i := range types {
		var matrices []*program.Matrix
		for j, rows := range []int{72, 131, 32, 20}[:2+i%3] {
			matrices = append(matrices, b.matrix(types[(i+2*j)%len(types)], 512, rows))
		}
		b.project(in, norm, matrices...)
	}
	b.everySize()
}

// projectLong has few rows of many columns, which a back end may cut into parts, the last of them short.
func projectLong(b *builder) {
	const width, widest = 4352, 15488
	b.project(b.varied(width), b.norm(width), b.matrix(quant.Q4_K, width, 581), b.matrix(quant.Q8_0, width, 70), b.matrix(quant.BF16, width, 19))
	b.project(b.varied(widest), b.norm(widest), b.matrix(quant.F32, widest, 21), b.matrix(quant.F16, widest, 1))
	b.chunks(1, 270)
}

// projectSharedNorm catches a back end that reuses a normalised or quantised row when it may not.
func projectSharedNorm(b *builder) {
	const width = 256
	x, y, norm := b.input(width, 1), b.input(width, 1), b.norm(width)
	observe := func(in program.Buffer, norm *program.Norm) { b.project(in, norm, b.matrix(quant.Q8_0, width, 64)) }
	observe(x, norm)
	observe(y, norm)
	observe(y, b.norm(width))
	observe(y, nil)
	observe(x, norm)
	b.Add(&program.ProjectAdd{In: y, Matrix: b.matrix(quant.Q8_0, width, width), Residual: x})
	observe(x, norm)
	b.Add(&program.FeedForward{In: x, Norm: norm, MLP: b.mlp(all(quant.Q8_0), width, 512, 1), Residual: x})
	observe(x, norm)
	b.Add(&program.Project{In: y, Projections: []program.Projection{{Matrix: b.matrix(quant.Q8_0, width, width), Out: x}}})
	observe(x, norm)
	b.Add(&program.Embed{Table: b.weights(quant.F32, width, b.Vocabulary, 1, 1), Out: x})
	observe(x, norm)
	b.chunks(1, 1, 3, 3, 17, 17, 70)
}

// feedForward adds a FeedForward on inputs of its own, and returns it.
func (b *builder) feedForward(types mlpTypes, width, inner int, inPlace bool) *program.FeedForward {
	op := &program.FeedForward{In: b.varied(width), Norm: b.norm(width), MLP: b.mlp(types, width, inner, 1)}
	if op.Residual = op.In; !inPlace {
		op.Residual = b.input(width, 0.5)
	}
	b.Add(op)
	return op
}

func feedForwardOneType(b *builder, t quant.Type) {
	b.feedForward(all(t), 512, 1280, true)
	b.feedForward(all(t), 256, 768, false)
	if blockOf(t) <= 32 {
		b.feedForward(all(t), 576, 192, true)
		b.feedForward(all(t), 96, 160, false)
	}
	b.everySize()
}

// mixedTypes returns the i-th of some mixes that between them put every type on every matrix.
func mixedTypes(i int) mlpTypes {
	types := commonTypes()
	return mlpTypes{types[i%len(types)], types[(i+3)%len(types)], types[(i+5)%len(types)]}
}

func feedForwardMixed(b *builder) {
	for i := range commonTypes() {
		b.feedForward(mixedTypes(i), 256, 768, i%2 == 0)
	}
	b.feedForward(mlpTypes{quant.Q4_K, quant.Q4_K, quant.Q8_0}, 256, 352, true)
	b.everySize()
}

// overflowFloat16 scales a norm so that it gives about 1e5, and a gated MLP after it about 1e10.
func overflowFloat16(norm *program.Norm) {
	for i := range norm.Weight {
		norm.Weight[i] *= 1e5
	}
}

func feedForwardBeyondFloat16(b *builder) {
	for _, t := range commonTypes() {
		overflowFloat16(b.feedForward(all(t), 256, 768, true).Norm)
		b.projectAdd(b.input(256, 1e6), b.matrix(t, 256, 64))
		b.project(b.input(256, 1e6), b.norm(256), b.matrix(t, 256, 64))
	}
	b.chunks(1, 3, 9, 17, 70)
}

// unalignedCases run last, since a misaligned access ends all work on a GPU.
func unalignedCases() []testCase {
	return []testCase{{name: "unaligned", build: func(b *builder) {
		b.unaligned = true
		for i, t := range commonTypes() {
			b.embed(b.weights(t, 256, b.Vocabulary, 1, 1))
			b.project(b.varied(256), b.norm(256), b.matrix(t, 256, 37))
			b.feedForward(all(t), 256, 512, true)
			b.moe(moeShape{width: 256, inner: 512, experts: 3, used: 2, router: t, routed: mixedTypes(i)})
		}
		for _, t := range rareTypes() {
			b.project(b.embed(b.weights(t, 256, b.Vocabulary, 1, 1)), nil, b.matrix(t, 256, 5))
		}
		b.latentAttention(latentShape{heads: 3, nope: 64, value: 64, keyUp: quant.Q8_0, valueUp: quant.Q6_K})
		b.latentAttention(latentShape{heads: 3, nope: 64, value: 64, keyUp: quant.F32, valueUp: quant.F16})
		b.chunks(1, 3, 17, 70)
	}}}
}
