package reference

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

// Package accuracy tests the arithmetic against transformers. These tests cover what no trained model reaches.

func matrixOf(cols, rows, stack int, values ...float32) *device.Matrix {
	m := &device.Matrix{Type: quant.F32, Cols: cols, Rows: rows, Stack: stack}
	for _, x := range values {
		m.Data = binary.LittleEndian.AppendUint32(m.Data, math.Float32bits(x))
	}
	return m
}

func randomRows(random *rand.Rand, count, width int) Rows {
	rows := make(Rows, count)
	for t := range rows {
		for range width {
			rows[t] = append(rows[t], float32(random.NormFloat64()))
		}
	}
	return rows
}

func TestProductsAtEveryEdge(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for m := range 6 {
		for n := range 8 {
			a, b := normalised(nil, randomRows(random, m, 5)), normalised(nil, randomRows(random, n, 5))
			got := products(a, b)
			for i := range m {
				for j := range n {
					if want := dot(a[i], b[j]); math.Abs(got[i][j]-want) > 1e-12 {
						t.Errorf("%d by %d rows: product %d, %d is %g, want %g", m, n, i, j, got[i][j], want)
					}
				}
			}
		}
	}
}

func TestRoute(t *testing.T) {
	// The logits are log 1, log 3, log 3 and log 1: sigmoid gives 1/2, 3/4, 3/4, 1/2, and softmax 1/8, 3/8, 3/8, 1/8.
	log3 := float32(math.Log(3))
	for name, test := range map[string]struct {
		op      device.Route
		experts []int32
		weights []float32
	}{
		"ties go to the lower index": {device.Route{Gating: device.Sigmoid, Used: 3, Scale: 1}, []int32{1, 2, 0}, []float32{0.75, 0.75, 0.5}},
		"softmax is over all":        {device.Route{Gating: device.Softmax, Used: 2, Scale: 2}, []int32{1, 2}, []float32{0.75, 0.75}},
		"the bias chooses but does not weigh": {
			device.Route{Gating: device.Sigmoid, Used: 2, Scale: 2.5, Normalise: true, Bias: []float32{0, 0, 0, 1}},
			[]int32{3, 1}, []float32{1, 1.5},
		},
	} {
		test.op.Router = matrixOf(1, 4, 1, 0, log3, log3, 0)
		got := Route(&test.op, Rows{{1}})[0]
		near := func(a, b float32) bool { return math.Abs(float64(a-b)) < 1e-6 }
		if !slices.Equal(got.Experts, test.experts) || !slices.EqualFunc(got.Weights, test.weights, near) {
			t.Errorf("%s: got %v with %v, want %v with %v", name, got.Experts, got.Weights, test.experts, test.weights)
		}
	}
}

func TestSelectBreaksTiesByPositionAndForcesNone(t *testing.T) {
	// The norm turns each key into (1, -1) or (-1, 1), so relu leaves a score of 0 for the second kind.
	op := &device.Select{
		KeyNorm: &device.LayerNorm{Weight: []float32{1, 1}, Bias: []float32{0, 0}},
		Rope:    &device.Rope{}, Heads: 1, Dim: 2, TopK: 2,
	}
	key := Rows{{0, 1}, {0, 1}, {5, 3}, {0, 1}, {0, 1}}
	query := Rows{{1, 0}, nil, nil, {1, 0}, {1, 0}}
	got := Select(op, query, key, Rows{{1}, nil, nil, {1}, {-1}})
	for token, want := range [][]int32{{0}, nil, nil, {0, 2}, {0, 1}} {
		if !slices.Equal(got[token].Positions, want) {
			t.Errorf("token %d selects %v by %v, want %v", token, got[token].Positions, got[token].Scores, want)
		}
	}
}

func TestSkippingQueriesChangesNoOtherRow(t *testing.T) {
	const length = 9
	random := rand.New(rand.NewPCG(2, 2))
	rows := func(width int) Rows { return randomRows(random, length, width) }
	stack := func(cols, rows int) *device.Matrix {
		return matrixOf(cols, rows, 2, randomRows(random, 1, 2*cols*rows)[0]...)
	}
	latent := device.LatentAttention{
		LatentNorm: &device.Norm{Weight: rows(5)[0]}, Rope: plainRope(4, 100), KeyUp: stack(3, 5), ValueUp: stack(5, 6), Scale: 0.3,
	}
	sparse, selection := latent, make([]Selection, length)
	sparse.Sparse = true
	for token := range selection {
		selection[token].Positions = slices.Compact([]int32{int32(token / 2), int32(token)})
	}
	grouped := &device.GroupedAttention{Rope: plainRope(4, 100), Heads: 2, KVHeads: 1, Dim: 7, Scale: 0.3}
	query, kv, key, value := rows(2*7), rows(5+4), rows(7), rows(7)

	for name, attention := range map[string]func(Rows) Rows{
		"latent":  func(query Rows) Rows { return LatentAttention(&latent, query, kv, nil) },
		"sparse":  func(query Rows) Rows { return LatentAttention(&sparse, query, kv, selection) },
		"grouped": func(query Rows) Rows { return GroupedAttention(grouped, query, key, value) },
	} {
		all, some, want := attention(query), make(Rows, length), make(Rows, length)
		for _, token := range []int{2, 7} {
			some[token], want[token] = query[token], all[token]
		}
		if got := attention(some); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}
