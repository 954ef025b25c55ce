package offload

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// A Layer is the routed experts of one [program.Experts]. They are counted from the rank's first.
type Layer struct {
	// Order lists the experts by place. The first Resident places are on the GPU. Places is its inverse on the GPU, by the
	// router's numbering.
	Order    []int32
	Resident int
	Places   driver.Address
	// The compiler points these to the gate, up and down stacks of its products.
	ResidentStacks, StreamedStacks [3]*kernels.Matrix

	index, first int
	// ram holds all the experts.
	ram program.GatedMLP
	// uses counts how often each expert was chosen of late.
	uses []atomic.Int32
	// batch is the most experts that are streamed at once.
	batch int
}

// AddLayer offloads an operation's routed experts, which are some of all that its router chooses from.
func (e *Experts) AddLayer(op *program.Experts, allExperts int, residentShare float64) *Layer {
	const usualStreamBytes = 128 << 20 // a few milliseconds of the bus
	count := op.Routed.Gate.Stack
	l := &Layer{
		index: len(e.Layers), first: op.First, ram: op.Routed, Order: make([]int32, count), uses: make([]atomic.Int32, count),
		Resident: int(residentShare * float64(count)),
	}
	l.batch = max(min(cmp.Or(e.StreamBytes, usualStreamBytes)/l.expertBytes(), count), 1)
	places := slices.Repeat([]int32{-1}, allExperts)
	for i := range int32(count) {
		l.Order[i], places[op.First+int(i)] = i, i
	}
	l.Places, e.Layers = driver.Upload(e.memory, places), append(e.Layers, l)
	return l
}

// stacks returns the gate, up and down matrices.
func (l *Layer) stacks() [3]*program.Matrix {
	return [3]*program.Matrix{l.ram.Gate, l.ram.Up, l.ram.Down}
}

// expertBytes returns the size of one expert, as stored.
func (l *Layer) expertBytes() int {
	return (l.ram.Gate.Bytes() + l.ram.Up.Bytes() + l.ram.Down.Bytes()) / len(l.Order)
}

// placedRows reads one of a layer's stacks in the order of the experts' places.
type placedRows struct {
	layer *Layer
	stack int
}

func (p placedRows) ReadRow(dst []byte, place, row, col int) {
	m := p.layer.stacks()[p.stack]
	copy(dst, m.Row(int(p.layer.Order[place]), row)[m.Type.RowBytes(col):])
}

// FirstPlaces returns the experts in the first places.
func (l *Layer) FirstPlaces(count int) program.GatedMLP {
	view := func(stack int) *program.Matrix {
		m := l.stacks()[stack]
		return &program.Matrix{Name: m.Name, Type: m.Type, Cols: m.Cols, Rows: m.Rows, Stack: count, Source: placedRows{l, stack}}
	}
	return program.GatedMLP{Gate: view(0), Up: view(1), Down: view(2), Clamp: l.ram.Clamp}
}

// bestSwap returns the places of the least used resident expert and of the most used other one.
func (l *Layer) bestSwap() (cold, hot int, worthwhile bool) {
	if l.Resident == 0 || l.Resident == len(l.Order) {
		return 0, 0, false
	}
	uses := func(place int) int32 { return l.uses[l.Order[place]].Load() }
	hot = l.Resident
	for place := range l.Order {
		if place < l.Resident && uses(place) < uses(cold) {
			cold = place
		} else if place >= l.Resident && uses(place) > uses(hot) {
			hot = place
		}
	}
	// The margin keeps chance from moving experts to and fro.
	return cold, hot, uses(hot) > uses(cold)+uses(cold)/2+8
}

// count notes a step's choices, and lets the older ones fade.
func (l *Layer) count(experts []int32) {
	const mostUses = 1 << 10
	for _, expert := range experts {
		if expert >= 0 && l.uses[expert%kernels.OnGPU].Add(1) > mostUses {
			for i := range l.uses {
				l.uses[i].Store(l.uses[i].Load() / 2)
			}
		}
	}
}
