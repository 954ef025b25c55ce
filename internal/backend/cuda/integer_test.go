package cuda

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

func fewBitTypes() []quant.Type {
	return []quant.Type{quant.IQ1_S, quant.IQ1_M, quant.TQ1_0, quant.IQ2_XXS, quant.IQ2_XS, quant.IQ2_S}
}

// TestOneTokenMeetsFewBitsAsIntegers holds them to a limit that products in bfloat16 miss, since those round the weights.
func TestOneTokenMeetsFewBitsAsIntegers(t *testing.T) {
	// At worst, one value sets the unit at 2^-13 of itself, and 255 others are rounded to it: 255/12 * 2^-26.
	const width, limit = 6400, 3.2e-7
	eachVariant(t, func(t *testing.T, device *Backend) {
		for _, kind := range fewBitTypes() {
			m := randomMatrix(kind, width, 133)
			for name, x := range hardRows(width) {
				got := projectOneToken(t, device, m, x)
				if e := relativeError(got, exactProduct(m, x)); !(e < limit) {
					t.Errorf("%s, %s: NMSE %.1e", kind, name, e)
				}
			}
		}
	})
}

// TestGatedProductsOfFewBits has an expert's row that is too long for a block's memory, one that its workers convert in
// several turns, and a dense matrix that gives each multiprocessor one block.
func TestGatedProductsOfFewBits(t *testing.T) {
	const limit = 1e-5 // The hidden row and an expert's results are rounded to bfloat16.
	eachVariant(t, func(t *testing.T, device *Backend) {
		for _, kind := range fewBitTypes() {
			for _, c := range []struct {
				width, inner int
				expert       bool
			}{{40960, 256, true}, {25600, 256, true}, {512, 12288, false}} {
				mlp := program.GatedMLP{Gate: randomMatrix(kind, c.width, c.inner), Up: randomMatrix(quant.IQ1_S, c.width, c.inner), Down: randomMatrix(kind, c.inner, c.width)}
				x := normalRow(c.width, 1)
				got := passOneToken(t, device, x, c.width, func(p *program.Program, in, out program.Buffer) {
					if !c.expert {
						p.Add(&program.FeedForward{In: in, MLP: mlp, Residual: out})
						return
					}
					routing := p.NewRouting(1, 1)
					p.Add(&program.Route{In: in, Out: routing, Router: randomMatrix(quant.Q8_0, c.width, 1), Used: 1, Gating: program.Softmax, Scale: 1})
					p.Add(&program.Experts{In: in, Routing: routing, Routed: mlp, Residual: out})
				})
				if e := relativeError(got, exactMLP(mlp, x)); !(e < limit) {
					t.Errorf("%s, %+v: NMSE %.1e", kind, c, e)
				}
			}
		}
	})
}

func TestWhatIsNotFiniteReachesTheResults(t *testing.T) {
	const width, rows = 512, 32
	eachVariant(t, func(t *testing.T, device *Backend) {
		spoiltRows := func(m *program.Matrix, x []float32) (spoilt []int) {
			for row, y := range projectOneToken(t, device, m, x) {
				if math.IsNaN(float64(y)) || math.IsInf(float64(y), 0) {
					spoilt = append(spoilt, row)
				}
			}
			return spoilt
		}
		for _, kind := range fewBitTypes() {
			for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
				x := normalRow(width, 1)
				x[301] = float32(bad)
				if spoilt := spoiltRows(randomMatrix(kind, width, rows), x); len(spoilt) != rows {
					t.Errorf("%s: an activation of %v spoils only rows %v", kind, bad, spoilt)
				}
			}
		}
		m := randomMatrix(quant.FP8, width, rows)
		m.Row(0, 3)[4], m.Row(0, 26)[m.RowBytes()-1] = 0x7f, 0xff
		if spoilt := spoiltRows(m, normalRow(width, 1)); !slices.Equal(spoilt, []int{3, 26}) {
			t.Errorf("FP8 weights that are NaN in rows 3 and 26 spoil rows %v", spoilt)
		}
	})
}

// A NaN loses every comparison, so its expert might be passed over without a trace.
func TestARoutersNaNReachesTheResults(t *testing.T) {
	const width, experts = 256, 8
	stack := func() *program.Matrix {
		m := randomMatrix(quant.Q8_0, width, experts*width)
		m.Rows, m.Stack = width, experts
		return m
	}
	norm := &program.Norm{Weight: slices.Repeat([]float32{1}, width), Epsilon: 1e-5}
	eachVariant(t, func(t *testing.T, device *Backend) {
		for _, gating := range []program.Gating{program.Sigmoid, program.Softmax} {
			for _, nan := range []uint32{0x7fc00000, 0xffc00000} {
				router := randomMatrix(quant.F32, width, experts)
				binary.LittleEndian.PutUint32(router.Row(0, 5), nan)
				got := passOneToken(t, device, normalRow(width, 1), width, func(p *program.Program, in, out program.Buffer) {
					routing := p.NewRouting(2, experts)
					p.Add(&program.Route{In: in, Out: routing, Norm: norm, Router: router, Used: 2, Gating: gating, Scale: 1})
					p.Add(&program.Experts{In: in, Routing: routing, Norm: norm, Routed: program.GatedMLP{Gate: stack(), Up: stack(), Down: stack()}, Residual: out})
				})
				if !math.IsNaN(float64(got[0])) {
					t.Errorf("with gating %v and a router's weight of %#x, the result is %v", gating, nan, got[0])
				}
			}
		}
	})
}

// hardRows returns inputs of the kinds that integers could get wrong, by name.
func hardRows(width int) map[string][]float32 {
	rows := map[string][]float32{
		"usual": normalRow(width, 1), "tiny": normalRow(width, 1e-25), "huge": normalRow(width, 1e25),
		"outliers": normalRow(width, 1), "uniform": slices.Repeat([]float32{-255. / 128}, width), "sparse": make([]float32, width),
	}
	for i := 5; i < width; i += 701 {
		rows["outliers"][i] *= 1 << 14
		rows["sparse"][i] = 255
	}
	return rows
}

// normalRow returns values that bfloat16 holds exactly.
func normalRow(width int, deviation float64) []float32 {
	random, row := rand.New(rand.NewPCG(1, 2)), make([]float32, width)
	for i := range row {
		row[i] = math.Float32frombits(math.Float32bits(float32(random.NormFloat64()*deviation)) &^ 0xffff)
	}
	return row
}

func exactProduct(m *program.Matrix, x []float32) []float64 {
	product, weights := make([]float64, m.Rows), make([]float32, m.Cols)
	for row := range product {
		quant.Decode(m.Type, weights, m.Row(0, row))
		for i, w := range weights {
			product[row] += float64(w) * float64(x[i])
		}
	}
	return product
}

func relativeError(got []float32, want []float64) float64 {
	var wrong, all float64
	for i, w := range want {
		wrong, all = wrong+(float64(got[i])-w)*(float64(got[i])-w), all+w*w
	}
	return wrong / all
}

func projectOneToken(t *testing.T, device *Backend, m *program.Matrix, x []float32) []float32 {
	t.Helper()
	return passOneToken(t, device, x, m.Rows, func(p *program.Program, in, out program.Buffer) {
		p.Add(&program.ProjectAdd{In: in, Matrix: m, Residual: out})
	})
}

func passOneToken(t *testing.T, device *Backend, x []float32, outputs int, add func(p *program.Program, in, out program.Buffer)) []float32 {
	t.Helper()
	return passTokens(t, device, x, 1, outputs, add)[0]
}

// passTokens returns what some operations on the rows of x add to rows of zeros.
func passTokens(t *testing.T, device *Backend, x []float32, tokens, outputs int, add func(p *program.Program, in, out program.Buffer)) (rows [][]float32) {
	t.Helper()
	p := &program.Program{Vocabulary: tokens}
	embed := func(values []float32) program.Buffer {
		data, _ := binary.Append(nil, binary.LittleEndian, values)
		out := p.NewBuffer(len(values) / tokens)
		p.Add(&program.Embed{Table: &program.Matrix{Type: quant.F32, Cols: p.Width(out), Rows: tokens, Stack: 1, Data: data}, Out: out})
		return out
	}
	in, out := embed(x), embed(make([]float32, tokens*outputs))
	add(p, in, out)
	compiled, err := device.Compile(p, backend.Options{Limits: backend.Limits{Tokens: tokens, Sequences: 1, Outputs: 1, Context: 64}})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = compiled.Close() }()
	e := compiled.(*executor)
	stepAndRead(t, e, tokens)
	e.enter()
	defer e.leave()
	for token := range tokens {
		rows = append(rows, driver.Read[float32](e.stream, e.buffers[out].values.Plus(driver.SizeOf[float32](token*e.buffers[out].stride)), outputs))
	}
	return rows
}

func exactMLP(mlp program.GatedMLP, x []float32) []float64 {
	gate, up, hidden := exactProduct(mlp.Gate, x), exactProduct(mlp.Up, x), make([]float32, mlp.Gate.Rows)
	for i, g := range gate {
		hidden[i] = float32(g / (1 + math.Exp(-g)) * up[i])
	}
	return exactProduct(mlp.Down, hidden)
}
