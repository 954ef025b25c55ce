package cpu

import (
	"fmt"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/mapped"
	"github.com/lucid/lucid/internal/quant"
)

// Routed computes routed experts for a GPU, which does the rest of each step.
type Routed struct {
	executor *executor
	used     int
}

// The buffers of a [Routed]'s program.
const routedIn, routedOut device.Buffer = 0, 1

// CompileRouted prepares the experts of some layers, which are all as wide, for up to rows tokens that each use so many.
func (b *Backend) CompileRouted(layers []device.GatedMLP, used, rows int) (*Routed, error) {
	width, experts := layers[0].Gate.Cols, used
	for _, layer := range layers {
		experts = max(experts, layer.Gate.Stack)
	}
	// The router never runs. It only has the routing's scratch made.
	router := &device.Matrix{Name: "no router", Type: quant.F32, Cols: width, Rows: experts, Stack: 1, Data: make([]byte, 4*width*experts)}
	program := &device.Program{Widths: []int{width, width}}
	program.Add(&device.Route{In: routedIn, Router: router, Gating: device.Sigmoid, Used: used})
	for _, layer := range layers {
		program.Add(&device.Experts{In: routedIn, Routed: layer, Residual: routedOut, Overwrite: true})
	}
	compiled, err := b.Compile(program, device.Options{Limits: device.Limits{Tokens: rows, Sequences: 1, Outputs: 1, Context: 1}, MemoryShare: 1})
	if err != nil {
		return nil, err
	}
	return &Routed{compiled.(*executor), used}, nil
}

// Run sets each row of out to the weighted sum of a layer's experts on that row of in. Experts outside the layer's stack
// add nothing. One goroutine at a time may call it.
func (r *Routed) Run(layer int, out, in []float32, experts []int32, weights []float32) error {
	e := r.executor
	e.rows, e.routing.used = len(experts)/r.used, r.used
	copy(e.buffers[routedIn].values, in)
	copy(e.routing.experts, experts)
	copy(e.routing.weights, weights)
	if err := mapped.Catch(e.steps[1+layer]); err != nil {
		return fmt.Errorf("cpu: the experts could not be computed: %w: check that the model's files are whole and unchanged", err)
	}
	copy(out, e.buffers[routedOut].values)
	return e.broken
}

// Close releases the threads and the scratch.
func (r *Routed) Close() error { return r.executor.Close() }

// A Slab is zeroed memory outside Go's heap, in huge pages where the system has them.
type Slab []byte

// NewSlab takes at most nine tenths of this back end's share of the available memory.
func (b *Backend) NewSlab(bytes int) (Slab, error) {
	if available := availableMemory() / int64(b.ranks); int64(bytes) > available/10*9 {
		return nil, fmt.Errorf("%d MiB of memory are needed, and %d available", bytes>>20, available>>20)
	}
	return reserve(bytes)
}

// Free gives the memory back.
func (s Slab) Free() error { return release(s) }

// Threads returns the number of threads that run a step.
func (b *Backend) Threads() int { return b.threads }
