package cuda

import (
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
	"github.com/lucid/lucid/internal/synth"
)

func TestBlockGridBytesCountsTheTwoLargestGrids(t *testing.T) {
	for _, c := range []struct {
		kinds []quant.Type
		want  int
	}{
		{[]quant.Type{quant.IQ4_XS, quant.Q8_0, quant.NVFP4}, 0},
		{[]quant.Type{quant.IQ1_S, quant.Q5_K, quant.IQ1_M, quant.IQ1_S}, 8192},
		{[]quant.Type{quant.IQ3_S, quant.IQ2_XS, quant.IQ3_S}, 4096},
		{[]quant.Type{quant.IQ2_XXS, quant.IQ1_M, quant.IQ1_S, quant.IQ2_S, quant.IQ3_XXS}, 12288},
	} {
		if got := blockGridBytes(c.kinds); got != c.want {
			t.Errorf("%v take %d bytes, want %d", c.kinds, got, c.want)
		}
	}
}

// TestGeneralKernelsRoundAlike has a token pass through each type alone, among 7 others, and in a prompt.
func TestGeneralKernelsRoundAlike(t *testing.T) {
	const width, inner, prompt = 2560, 1024, 1024
	p := &device.Program{Vocabulary: 8}
	var results []device.Buffer
	table, up, down := randomMatrix(quant.Q4_0, width, p.Vocabulary), randomMatrix(quant.IQ2_XS, width, inner), randomMatrix(quant.Q5_0, inner, width)
	for _, kind := range quant.Supported() {
		h := p.NewBuffer(width)
		results = append(results, h)
		p.Add(&device.Embed{Table: table, Out: h})
		p.Add(&device.FeedForward{In: h, MLP: device.GatedMLP{Gate: randomMatrix(kind, width, inner), Up: up, Down: down}, Residual: h})
	}
	eachVariant(t, func(t *testing.T, backend *Backend) {
		compiled, err := backend.Compile(p, device.Options{Deterministic: true, Limits: device.Limits{Tokens: prompt, Sequences: 1, Outputs: 1, Context: prompt}})
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = compiled.Close() }()
		e, alone := compiled.(*executor), map[quant.Type][]float32{}
		for _, tokens := range []int{1, thinRun, prompt} {
			want := map[bool]string{false: "thin_general_product", true: "wide_general_product"}[tokens == prompt]
			e.stream.afterLaunch = func(kernel string) {
				if kernel != want && kernel != "embed" {
					t.Errorf("%d tokens ran %s", tokens, kernel)
				}
			}
			for i, got := range stepAndRead(t, e, tokens, results...) {
				kind := quant.Supported()[i]
				if tokens == 1 {
					alone[kind] = got
				}
				if !slices.Equal(got, alone[kind]) || slices.Max(got) <= 0 {
					t.Errorf("%s among %d tokens gives %v..., and alone %v...", kind, tokens, got[:3], alone[kind][:3])
				}
			}
		}
	})
}

func randomMatrix(kind quant.Type, cols, rows int) *device.Matrix {
	m := &device.Matrix{Type: kind, Cols: cols, Rows: rows, Stack: 1, Data: make([]byte, rows*kind.RowBytes(cols))}
	synth.Fill(kind, m.Data, 0.02, uint64(rows))
	return m
}

// stepAndRead runs a plain batch, and returns the first token's row of each buffer.
func stepAndRead(t *testing.T, e *executor, tokens int, buffers ...device.Buffer) (rows [][]float32) {
	t.Helper()
	if err := e.Submit(plainBatch(e, tokens)); err != nil {
		t.Fatal(err)
	}
	if _, err := e.Wait(); err != nil {
		t.Fatal(err)
	}
	e.stream.check(e.backend.enter())
	defer e.backend.leave()
	for _, b := range buffers {
		rows = append(rows, read[float32](e.stream, e.buffers[b].values, e.buffers[b].width))
	}
	return rows
}

// plainBatch returns a step that starts a sequence, and has no outputs.
func plainBatch(e device.Executor, tokens int) *device.Batch {
	batch := &device.Batch{Sequences: []device.Sequence{{Count: tokens}}}
	for page := range e.Pages() {
		batch.Sequences[0].Pages = append(batch.Sequences[0].Pages, int32(page))
	}
	for i := range tokens {
		batch.Tokens = append(batch.Tokens, int32(i%8))
	}
	return batch
}
