package reference

import (
	"math"
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/mapped"
	"github.com/lucid/lucid/internal/quant"
)

// apply multiplies each row of x by one matrix of a stack.
func apply(m *device.Matrix, index int, x [][]float64) [][]float64 {
	if len(x) == 0 {
		return nil
	}
	const band = 32 // rows decoded at a time, so that no matrix is ever held in float64
	out := zeros(len(x), m.Rows)
	spread((m.Rows+band-1)/band, func(i int) {
		first := i * band
		for t, y := range products(x, decoded(m, index, first, min(first+band, m.Rows))) {
			copy(out[t][first:], y)
		}
	})
	return out
}

// decoded returns rows first to end-1 of one matrix of a stack.
func decoded(m *device.Matrix, index, first, end int) [][]float64 {
	rows, values := make([][]float64, end-first), make([]float32, m.Cols)
	for i := range rows {
		quant.Decode(m.Type, values, m.Row(index, first+i))
		rows[i] = widen(values)
	}
	return rows
}

// products returns a[i] . b[j] for every i and j. Six sums at a time keep the processor busy, where one would wait
// on its own additions. At an edge the last row stands in for the missing ones.
func products(a, b [][]float64) [][]float64 {
	out := zeros(len(a), len(b))
	for i0 := 0; i0 < len(a); i0 += 2 {
		i1 := min(i0+1, len(a)-1)
		y0, y1 := out[i0], out[i1]
		for j0 := 0; j0 < len(b); j0 += 3 {
			j1, j2 := min(j0+1, len(b)-1), min(j0+2, len(b)-1)
			y0[j0], y0[j1], y0[j2], y1[j0], y1[j1], y1[j2] = sixDots(a[i0], a[i1], b[j0], b[j1], b[j2])
		}
	}
	return out
}

func sixDots(a0, a1, b0, b1, b2 []float64) (s00, s01, s02, s10, s11, s12 float64) {
	n := len(a0)
	a1, b0, b1, b2 = a1[:n], b0[:n], b1[:n], b2[:n]
	for k, x := range a0 {
		s00 += x * b0[k]
		s01 += x * b1[k]
		s02 += x * b2[k]
		s10 += a1[k] * b0[k]
		s11 += a1[k] * b1[k]
		s12 += a1[k] * b2[k]
	}
	return s00, s01, s02, s10, s11, s12
}

func dot(a, b []float64) float64 {
	sum := 0.0
	for i, y := range b[:len(a)] {
		sum += a[i] * y
	}
	return sum
}

func addScaled(sum []float64, scale float64, x []float64) {
	for i, y := range x[:len(sum)] {
		sum[i] += scale * y
	}
}

func transposed(rows [][]float64) [][]float64 {
	out := zeros(len(rows[0]), len(rows))
	for i, row := range rows {
		for j, x := range row {
			out[j][i] = x
		}
	}
	return out
}

// normalised returns a float64 copy of the rows, normalised if norm is set.
func normalised(norm *device.Norm, in Rows) [][]float64 {
	out := make([][]float64, len(in))
	for t, row := range in {
		out[t] = widen(row)
		if norm != nil {
			rmsNorm(norm, out[t])
		}
	}
	return out
}

func rmsNorm(norm *device.Norm, x []float64) {
	size := math.Sqrt(dot(x, x)/float64(len(x)) + float64(norm.Epsilon))
	for i := range x {
		x[i] *= float64(norm.Weight[i]) / size
	}
}

func layerNorm(norm *device.LayerNorm, x []float64) {
	mean := 0.0
	for _, v := range x {
		mean += v / float64(len(x))
	}
	for i := range x {
		x[i] -= mean
	}
	rmsNorm(&device.Norm{Weight: norm.Weight, Epsilon: norm.Epsilon}, x)
	addScaled(x, 1, widen(norm.Bias))
}

func softmax(x []float64) {
	top, sum := slices.Max(x), 0.0
	for i := range x {
		x[i] = math.Exp(x[i] - top)
		sum += x[i]
	}
	for i := range x {
		x[i] /= sum
	}
}

func zeros(rows, width int) [][]float64 {
	out, values := make([][]float64, rows), make([]float64, rows*width)
	for i := range out {
		out[i] = values[i*width:][:width]
	}
	return out
}

func widen(row []float32) []float64 {
	out := make([]float64, len(row))
	for i, x := range row {
		out[i] = float64(x)
	}
	return out
}

func narrow(rows [][]float64) Rows {
	out := make(Rows, len(rows))
	for t, row := range rows {
		out[t] = make([]float32, len(row))
		for i, x := range row {
			out[t][i] = float32(x)
		}
	}
	return out
}

// spread calls job for 0 to n-1 on all cores. Jobs write to separate places, so no result depends on their order.
func spread(n int, job func(i int)) {
	var next atomic.Int64
	var workers mapped.Readers
	for range min(n, runtime.GOMAXPROCS(0)) {
		workers.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				job(i)
			}
		})
	}
	workers.Wait()
}
