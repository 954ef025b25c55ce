package cpu

import (
	"maps"
	"slices"
	"sync"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

// NameKernels runs one step, and tells record which kernels each operation called, in the order of their names. Those
// that only scale, add or round rows are left out. No step may be in flight.
func (e *executor) NameKernels(batch *device.Batch, record func(op int, kernel string)) error {
	n := &namedKernels{kernels: e.kernels, called: map[string]bool{}}
	path := Portable
	if assembly, ok := e.kernels.(interface{ path() Path }); ok {
		path = assembly.path()
	}
	e.kernels = n
	defer func() { e.kernels = n.kernels }()
	_, err := e.Trace(batch, func(op int, _ device.Taps) error {
		for _, name := range slices.Sorted(maps.Keys(n.called)) {
			record(op, string(path)+" "+name)
		}
		clear(n.called)
		return nil
	})
	return err
}

// namedKernels notes the calls that pass through it.
type namedKernels struct {
	kernels
	mutex  sync.Mutex
	called map[string]bool
}

func (n *namedKernels) note(name string) {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.called[name] = true
}

func (n *namedKernels) multiply(s *productScratch, b *block, in *activations, tokens []int32, sums []sumRow) {
	form := " dots"
	if n.quantises(b.kind) {
		form = " tiles"
		if assembly, ok := n.kernels.(interface{ directTokens(quant.Type) int }); ok && len(tokens) <= assembly.directTokens(b.kind) {
			form = " direct"
		}
	}
	n.note(b.kind.String() + form)
	n.kernels.multiply(s, b, in, tokens, sums)
}

func (n *namedKernels) score(s *productScratch, keys *block, queries []float32, scores []sumRow) {
	n.note("score")
	n.kernels.score(s, keys, queries, scores)
}

func (n *namedKernels) soften(scores []sumRow, heads []softmax) {
	n.note("soften")
	n.kernels.soften(scores, heads)
}

func (n *namedKernels) mix(out []float32, width int, weights []sumRow, heads []softmax, values *block) {
	n.note("mix")
	n.kernels.mix(out, width, weights, heads, values)
}

func (n *namedKernels) addRectified(total *sumRow, scores []sumRow, weights []float32) {
	n.note("rectify")
	n.kernels.addRectified(total, scores, weights)
}

func (n *namedKernels) gate(gates, ups []float32) {
	n.note("gate")
	n.kernels.gate(gates, ups)
}
