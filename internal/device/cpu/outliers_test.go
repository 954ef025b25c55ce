package cpu

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"unsafe"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

// projected returns a matrix's products with the normalised rows of x, which take steps of chunk tokens.
func projected(t *testing.T, path Path, b *block, x []float32, chunk int) (all []float32) {
	t.Helper()
	tokens := len(x) / b.cols
	p := &device.Program{Vocabulary: tokens}
	in, out := p.NewBuffer(b.cols), p.NewBuffer(b.rows)
	table := unsafe.Slice((*byte)(unsafe.Pointer(&x[0])), 4*len(x))
	p.Add(
		&device.Embed{Table: &device.Matrix{Type: quant.F32, Cols: b.cols, Rows: tokens, Stack: 1, Data: table}, Out: in},
		&device.Project{In: in, Norm: &device.Norm{Weight: slices.Repeat([]float32{1}, b.cols)}, Projections: []device.Projection{
			{Matrix: &device.Matrix{Type: b.kind, Cols: b.cols, Rows: b.rows, Stack: 1, Data: b.data}, Out: out},
		}},
	)
	executor := compiled(t, p, Options{Path: path, Threads: 1}, testLimits())
	for ids := range slices.Chunk(upTo(tokens), chunk) {
		batch := &device.Batch{Tokens: ids, Sequences: []device.Sequence{{Count: len(ids), Pages: upTo(1)}}}
		_, err := executor.Trace(batch, func(op int, taps device.Taps) error {
			if op == 1 {
				all = append(all, taps.Values(out)...)
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return all
}

func TestOutliersDoNotCoarsenTheirGroups(t *testing.T) {
	const rows, cols, size = 75, maxOutliers * blocksPerOutlier * largestBlock, 1000
	places := [][]int{{}, {0}, {cols - 1, 300}, {300, 301}, {255, 256}, {300}, {}}
	x := randomFloats(len(places)*cols, 1, 1)
	for token, own := range places {
		for i, col := range own {
			x[token*cols+col] = size * float32(1-i%2*2) * (1 + float32(i)/8)
		}
	}
	onPaths(t, architecturePaths(), func(t *testing.T, path Path) {
		for _, kind := range quant.Supported() {
			b := randomBlock(kind, rows, cols)
			want, got := projected(t, Portable, b, x, len(places)), projected(t, path, b, x, len(places))
			for token, own := range places {
				var squares float64
				for i := token * rows; i < (token+1)*rows; i++ {
					squares += math.Pow(float64(got[i]-want[i]), 2)
				}
				// An ordinary value is this large once it is normalised. Rounding takes 0.5% of it, and beside an outlier 6%.
				row := x[token*cols:][:cols]
				ordinary := math.Sqrt(cols / float64(dot(row, row)))
				if share := math.Sqrt(squares/rows) / ordinary; !(share < 0.015) {
					t.Errorf("%v with outliers at %v: the error is %.3f of an ordinary value", kind, own, share)
				}
			}
			for _, chunk := range []int{1, 3} {
				requireClose(t, fmt.Sprintf("%v in steps of %d", kind, chunk), projected(t, path, b, x, chunk), got, 0, 0)
			}
		}
	})
}
