package cpu

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/quant"
	"github.com/lucid/lucid/internal/synth"
)

// BenchmarkMultiply times one thread on weights that are in the cache.
func BenchmarkMultiply(b *testing.B) {
	const cols = 2048
	for _, path := range Paths() {
		k := kernelsFor(path)
		in := exactInput(k, cols, randomFloats(blockTokens*cols, 1, 1))
		for _, kind := range quant.Supported() {
			weights := randomBlock(kind, blockRows, cols)
			for _, count := range []int{1, 2, 8, 32, blockTokens} {
				b.Run(fmt.Sprintf("%s/%v/tokens=%d", path, kind, count), func(b *testing.B) {
					scratch, tokens, sums := scratchFor(weights), upTo(count), make([]sumRow, count)
					b.SetBytes(int64(len(weights.data)))
					for b.Loop() {
						k.multiply(scratch, weights, in, tokens, sums)
					}
					b.ReportMetric(float64(b.N*count*blockRows*cols)/float64(b.Elapsed()), "GMAC/s")
				})
			}
		}
	}
}

// BenchmarkScoreAndMix times one thread on a page of latents that is in the cache.
func BenchmarkScoreAndMix(b *testing.B) {
	const cols, latent = 576, 512
	for _, path := range Paths() {
		for _, heads := range []int{fewHeads, 20, 64} {
			b.Run(fmt.Sprintf("%s/heads=%d", path, heads), func(b *testing.B) {
				k, page, queries := kernelsFor(path), randomBlock(quant.F16, blockRows, cols), randomFloats(heads*cols, 1, 1)
				scratch, scores := scratchFor(page), make([]sumRow, heads)
				scratch.turned = make([]byte, widest*page.stride)
				states, out := make([]softmax, heads), make([]float32, heads*latent)
				for b.Loop() {
					k.score(scratch, page, queries, scores)
					k.soften(scores, states)
					k.mix(out, latent, scores, states, page)
				}
				b.ReportMetric(float64(b.N*heads*blockRows*(cols+latent))/float64(b.Elapsed()), "GMAC/s")
			})
		}
	}
}

func syntheticProgram(t testing.TB, description string) *device.Program {
	t.Helper()
	shape, err := synth.Parse(description)
	if err != nil {
		t.Fatal(err)
	}
	weights, err := shape.Open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = weights.Close() })
	m, err := model.Load(weights)
	if err != nil {
		t.Fatal(err)
	}
	return m.Program
}

func compiled(t testing.TB, program *device.Program, options Options, limits device.Limits) device.Executor {
	t.Helper()
	executor, err := newBackend(t, options).Compile(program, device.Options{Limits: limits})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := executor.Close(); err != nil {
			t.Error(err)
		}
	})
	return executor
}

func runStep(t testing.TB, executor device.Executor, batch *device.Batch) []device.Choice {
	if err := executor.Submit(batch); err != nil {
		t.Fatal(err)
	}
	choices, err := executor.Wait()
	if err != nil {
		t.Fatal(err)
	}
	return choices
}

// streamsAt makes a batch of count tokens in each of some sequences, with an output for the last of each.
func streamsAt(streams, position, count int) *device.Batch {
	batch, pages := &device.Batch{Tokens: make([]int32, streams*count)}, device.PagesFor(position+count)
	for i := range streams {
		batch.Sequences = append(batch.Sequences, device.Sequence{Position: position, Count: count, Pages: upTo(streams * pages)[i*pages:]})
		batch.Outputs = append(batch.Outputs, device.Output{Token: (i+1)*count - 1})
	}
	return batch
}

// BenchmarkStep times whole steps of the true shapes, for profiling. Deep steps read a cache of random rows.
func BenchmarkStep(b *testing.B) {
	for _, shape := range []string{"flash,moe=3", "glm5,dense=1,moe=3,experts=32"} {
		b.Run(shape, func(b *testing.B) {
			program := syntheticProgram(b, shape)
			e := compiled(b, program, Options{}, device.Limits{Tokens: 512, Sequences: 8, Outputs: 8, Context: 16385})
			cache := e.(*executor).cache
			synth.Fill(quant.F16, cache.data[:device.PagesFor(16385)*cache.pageBytes], 1, 1)
			for _, work := range [][3]int{{1, 16, 1}, {8, 512, 1}, {1, 16384, 1}, {1, 0, 512}} {
				b.Run(fmt.Sprintf("streams=%d,depth=%d,tokens=%d", work[0], work[1], work[2]), func(b *testing.B) {
					batch, random := streamsAt(work[0], work[1], work[2]), rand.New(rand.NewPCG(1, 1))
					runStep(b, e, batch)
					for b.Loop() {
						for i := range batch.Tokens {
							batch.Tokens[i] = random.Int32N(int32(program.Vocabulary))
						}
						runStep(b, e, batch)
					}
					b.ReportMetric(float64(b.N*len(batch.Tokens))/b.Elapsed().Seconds(), "tokens/s")
				})
			}
		})
	}
}
