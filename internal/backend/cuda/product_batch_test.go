package cuda

import (
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// The cases have one grid or two in a block, parts of uneven length, more tiles than shared memory holds, and a last tile that is not whole.
// The last two are large enough for fewer than three tokens.
func TestBatchesOfFewBits(t *testing.T) {
	const limit = 5e-5 // Three matrices and their scales are rounded to bfloat16, and so is the hidden row.
	eachVariant(t, func(t *testing.T, device *Backend) {
		device.multiprocessors = 3
		for _, kind := range append(fewBitTypes(), quant.Q2_K, quant.Q3_K, quant.IQ3_XXS, quant.IQ3_S) {
			for _, c := range []struct {
				width, inner, outputs, tokens int
				up                            quant.Type
			}{{4864, 256, 133, 8, kind}, {256, 1280, 901, 3, quant.IQ2_XS}, {768, 256, 16, 5, quant.Q6_K}, {3328, 256, 16, 2, kind}, {3328, 256, 16, 1, kind}} {
				mlp := program.GatedMLP{Gate: randomMatrix(kind, c.width, c.inner), Up: randomMatrix(c.up, c.width, c.inner), Down: randomMatrix(kind, c.inner, c.outputs)}
				x := normalRow(c.tokens*c.width, 1)
				rows := passTokens(t, device, x, c.tokens, c.outputs, func(p *program.Program, in, out program.Buffer) {
					p.Add(&program.FeedForward{In: in, MLP: mlp, Residual: out})
				})
				var got []float32
				var want []float64
				for token, row := range rows {
					got, want = append(got, row...), append(want, exactMLP(mlp, x[token*c.width:][:c.width])...)
				}
				if e := relativeError(got, want); !(e < limit) {
					t.Errorf("%s, %+v: NMSE %.1e", kind, c, e)
				}
			}
		}
	})
}

func TestALoneTokenTakesTheBatchKernelOnALargeMatrix(t *testing.T) {
	for _, kind := range append(fewBitTypes(), quant.Q2_K, quant.Q3_K, quant.IQ3_XXS, quant.IQ3_S) {
		prog := newBenchProgram(kind)
		prog.addDense()
		for _, deterministic := range []bool{false, true} {
			records := lowerStep(dryRun(t, prog.Program, backend.Options{Deterministic: deterministic}, nil), &backend.Batch{
				Sequences: []backend.Sequence{backend.NewRun(0, 0, 1, []int32{0})}, Tokens: []int32{0},
			})
			got := slices.ContainsFunc(records, func(r launch.Record) bool { return r.Kernel == kernels.ID(kernels.GEMVBatchGeneral) })
			if want := kind != quant.IQ2_S && (deterministic || !slices.Contains(fewBitTypes(), kind)); got != want {
				t.Errorf("%s, deterministic %t: takes gemv_batch_general: %t", kind, deterministic, got)
			}
		}
	}
}
