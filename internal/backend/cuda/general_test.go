package cuda

import (
	"maps"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/measure/synth"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// TestGeneralKernelsRoundAlike has a token pass through each type alone, beside one other and 7, and in a prompt.
func TestGeneralKernelsRoundAlike(t *testing.T) {
	const width, inner, prompt = 2560, 1024, 1024
	p := &program.Program{Vocabulary: 8}
	var results []program.Buffer
	table, up, down := randomMatrix(quant.Q4_0, width, p.Vocabulary), randomMatrix(quant.IQ2_XS, width, inner), randomMatrix(quant.Q5_0, inner, width)
	for _, kind := range quant.Supported() {
		h := p.NewBuffer(width)
		results = append(results, h)
		p.Add(&program.Embed{Table: table, Out: h})
		p.Add(&program.FeedForward{In: h, MLP: program.GatedMLP{Gate: randomMatrix(kind, width, inner), Up: up, Down: down}, Residual: h})
	}
	eachVariant(t, func(t *testing.T, device *Backend) {
		compiled, err := device.Compile(p, backend.Options{Deterministic: true, Limits: backend.Limits{Tokens: prompt, Sequences: 1, Outputs: 1, Context: prompt}})
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = compiled.Close() }()
		e, alone := compiled.(*executor), map[quant.Type][]float32{}
		for _, tokens := range []int{1, 2, kernels.GEMVTokens, prompt} {
			for i, got := range stepAndRead(t, e, tokens, results...) {
				kind := quant.Supported()[i]
				if tokens == 1 {
					alone[kind] = got
				}
				if !slices.Equal(got, alone[kind]) || slices.Max(got) <= 0 {
					t.Errorf("%s among %d tokens gives %v..., and alone %v...", kind, tokens, got[:3], alone[kind][:3])
				}
			}
			ran := map[string]bool{}
			for _, r := range e.body.Records {
				ran[r.Kernel.String()] = true
			}
			want := []string{"embed", "gemv_general"}
			switch tokens {
			case kernels.GEMVTokens:
				want = []string{"embed", "gemv_batch_general", "gemv_general"}
			case prompt:
				want = []string{"embed", "gemm_general"}
			}
			if got := slices.Sorted(maps.Keys(ran)); !slices.Equal(got, want) {
				t.Errorf("%d tokens ran %v, want %v", tokens, got, want)
			}
		}
	})
}

func randomMatrix(kind quant.Type, cols, rows int) *program.Matrix {
	m := &program.Matrix{Type: kind, Cols: cols, Rows: rows, Stack: 1, Data: make([]byte, rows*kind.RowBytes(cols))}
	synth.Fill(kind, m.Data, 0.02, uint64(rows))
	return m
}

// stepAndRead runs a plain batch, and returns the first token's row of each buffer.
func stepAndRead(t *testing.T, e *executor, tokens int, buffers ...program.Buffer) (rows [][]float32) {
	t.Helper()
	if err := e.Submit(plainBatch(e, tokens)); err != nil {
		t.Fatal(err)
	}
	if _, err := e.Wait(); err != nil {
		t.Fatal(err)
	}
	e.enter()
	defer e.leave()
	for _, b := range buffers {
		rows = append(rows, driver.Read[float32](e.stream, e.buffers[b].values, e.buffers[b].width))
	}
	return rows
}

// plainBatch returns a step that starts a sequence, and has no outputs.
func plainBatch(e backend.Executor, tokens int) *backend.Batch {
	batch := &backend.Batch{Sequences: []backend.Sequence{{Count: tokens}}}
	for page := range e.Pools().Pages {
		batch.Sequences[0].Pages = append(batch.Sequences[0].Pages, int32(page))
	}
	for i := range tokens {
		batch.Tokens = append(batch.Tokens, int32(i%8))
	}
	return batch
}
