package cuda

import (
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/measure/synth"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// GLM-5's sizes, but that few experts are held beside those that are used.
const (
	benchWidth, benchDense, benchExpert, benchVocabulary = 6144, 12288, 2048, 154880
	benchHeld, benchUsed                                 = 9, 8
)

// A benchProgram is made of matrices of one type, which all read the same random bytes.
type benchProgram struct {
	*program.Program
	kind   quant.Type
	data   []byte
	norm   *program.Norm
	hidden program.Buffer
}

func newBenchProgram(kind quant.Type) *benchProgram {
	p := &benchProgram{
		Program: &program.Program{Vocabulary: 8}, kind: kind, data: make([]byte, kind.RowBytes(benchVocabulary*256+benchDense)),
		norm: &program.Norm{Weight: slices.Repeat([]float32{1}, benchWidth), Epsilon: 1e-5},
	}
	synth.Fill(kind, p.data, 0.01, 1)
	p.hidden = p.NewBuffer(benchWidth)
	p.Add(&program.Embed{Table: p.matrix(benchWidth, p.Vocabulary, 1), Out: p.hidden})
	return p
}

// matrix returns one whose rows overlap in the host's memory.
func (p *benchProgram) matrix(cols, rows, stack int) *program.Matrix {
	step := p.kind.RowBytes(256)
	return &program.Matrix{Type: p.kind, Cols: cols, Rows: rows, Stack: stack, RowStep: step, Data: p.data[:(stack*rows-1)*step+p.kind.RowBytes(cols)]}
}

func (p *benchProgram) mlp(inner, stack int) program.GatedMLP {
	return program.GatedMLP{Gate: p.matrix(benchWidth, inner, stack), Up: p.matrix(benchWidth, inner, stack), Down: p.matrix(inner, benchWidth, stack)}
}

// The next three add layers that take turns among more weights than L2 holds, and return how many a token meets.

func (p *benchProgram) addHeads() (weights int) {
	head := program.Projection{Matrix: p.matrix(benchWidth, benchVocabulary, 1), Out: p.NewBuffer(benchVocabulary)}
	for range 4 {
		p.Add(&program.Project{In: p.hidden, Norm: p.norm, Projections: []program.Projection{head}})
	}
	return 4 * benchWidth * benchVocabulary
}

func (p *benchProgram) addDense() (weights int) {
	for _, mlp := range slices.Repeat([]program.GatedMLP{p.mlp(benchDense, 1), p.mlp(benchDense, 1), p.mlp(benchDense, 1)}, 6) {
		p.Add(&program.FeedForward{In: p.hidden, Norm: p.norm, MLP: mlp, Residual: p.hidden})
	}
	return 18 * 3 * benchWidth * benchDense
}

func (p *benchProgram) addExperts() (weights int) {
	routing := p.NewRouting(benchUsed, benchHeld)
	p.Add(&program.Route{In: p.hidden, Out: routing, Norm: p.norm, Router: p.matrix(benchWidth, benchHeld, 1), Used: benchUsed, Gating: program.Softmax, Scale: 1})
	layer := func() program.Experts {
		return program.Experts{In: p.hidden, Routing: routing, Norm: p.norm, Routed: p.mlp(benchExpert, benchHeld), Shared: new(p.mlp(benchExpert, 1)), Residual: p.hidden}
	}
	for _, op := range slices.Repeat([]program.Experts{layer(), layer()}, 9) {
		p.Add(&op)
	}
	return 18 * 3 * benchWidth * benchExpert * (benchUsed + 1)
}

// BenchmarkProducts reports for each type the share of a plain copy's bandwidth at which one token reads GLM-5's head,
// dense layers and experts, and how fast 8 and 1,024 tokens pass its dense layers.
func BenchmarkProducts(b *testing.B) {
	device := openGPU(b)
	for _, kind := range quant.Supported() {
		b.Run(kind.String(), func(b *testing.B) {
			for _, load := range []struct {
				name          string
				add           func(*benchProgram) int
				tokens        int
				deterministic bool
			}{
				{"head", (*benchProgram).addHeads, 1, false}, {"dense", (*benchProgram).addDense, 1, false}, {"experts", (*benchProgram).addExperts, 1, false},
				{"batch", (*benchProgram).addDense, 8, false}, {"prompt", (*benchProgram).addDense, 1024, false},
				{"deterministic-dense", (*benchProgram).addDense, 1, true}, {"deterministic-batch", (*benchProgram).addDense, 8, true},
				{"deterministic-prompt", (*benchProgram).addDense, 1024, true},
			} {
				b.Run(load.name, func(b *testing.B) {
					prog := newBenchProgram(kind)
					weights := load.add(prog)
					bandwidth := timeSteps(b, device, prog.Program, load.tokens, load.deterministic)
					perNanosecond := float64(b.N) / float64(b.Elapsed().Nanoseconds())
					if load.tokens > kernels.GEMVTokens {
						b.ReportMetric(2*float64(weights*load.tokens)*perNanosecond/1000, "TFLOP/s")
						return
					}
					b.ReportMetric(float64(kind.RowBytes(weights))*perNanosecond, "GB/s")
					b.ReportMetric(float64(kind.RowBytes(weights))*perNanosecond/bandwidth*100, "%bandwidth")
				})
			}
		})
	}
}

// timeSteps runs the benchmark's loop with a step always queued, and returns the GB/s of a plain copy.
func timeSteps(b *testing.B, device *Backend, prog *program.Program, tokens int, deterministic bool) float64 {
	check := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	compiled, err := device.Compile(prog, backend.Options{Deterministic: deterministic, Limits: backend.Limits{Tokens: tokens, Sequences: 1, Outputs: 1, Context: 1024}})
	check(err)
	defer func() { check(compiled.Close()) }()
	batch := plainBatch(compiled, tokens)
	step := func() {
		check(compiled.Submit(batch))
		_, err := compiled.Wait()
		check(err)
	}
	check(compiled.Submit(batch))
	step()
	for b.Loop() {
		step()
	}
	_, err = compiled.Wait()
	check(err)
	bandwidth, err := compiled.(*executor).Bandwidth()
	check(err)
	return bandwidth
}

// BenchmarkPack reports how fast experts' matrices are rearranged once they are on the GPU.
func BenchmarkPack(b *testing.B) {
	device := openGPU(b)
	for _, kind := range quant.Supported() {
		if kind == quant.Q2_0 { // It is packed as Q4_0.
			continue
		}
		b.Run(kind.String(), func(b *testing.B) {
			defer device.modules.Context.Leave()
			if err := device.modules.Context.Enter(); err != nil {
				b.Fatal(err)
			}
			runner, memory := launch.NewRunner(device.modules)
			m := &program.Matrix{Type: kind, Cols: benchWidth, Rows: benchExpert, Stack: 8}
			p := &packing.Placement{From: m, To: packing.Describe(m, !packing.IsCommon(kind))}
			source := memory.Reserve(m.Bytes())
			p.To.Data = memory.Reserve(m.Stack * p.To.Size())
			b.SetBytes(int64(m.Bytes()))
			var l launch.List
			packing.Lower(&l, m, p.To, source, 0, p.Tiles())
			for b.Loop() {
				runner.Run(l.Records)
				runner.Stream.Sync()
			}
			if err := memory.Close(); err != nil {
				b.Fatal(err)
			}
		})
	}
}
