package cuda

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/lucid/lucid/internal/device"
)

// hostPatience bounds the GPU's wait for one layer's experts, which may have to come from a disk.
const hostPatience = 2 * time.Minute

// An offload keeps every routed expert in the host's memory, and a share of each layer's on the GPU too. In a small step
// the processor computes the others while the GPU does its own. In a large one they visit the GPU, a batch at a time.
type offload struct {
	layers []*offloadedLayer
	used   int
	// hostRows is the most rows that the processor takes.
	hostRows int
	// frozen keeps each expert where it is, since the processor and the GPU round differently.
	frozen bool

	mailbox mailbox
	host    *hostService
	ferry   ferry
	// nextToBalance is the layer whose experts are next considered for a move.
	nextToBalance int
}

// An offloadedLayer is a compiled [device.Experts] of an [offload]. Its experts are counted from the rank's first.
type offloadedLayer struct {
	op    int
	first int
	// ram holds all the experts.
	ram device.GatedMLP
	// order lists the experts by place. The first resident places are on the GPU. places is its inverse on the GPU, by
	// the router's numbering.
	order    []int32
	resident int
	places   address
	// uses counts how often each expert was chosen of late.
	uses []atomic.Int32

	own, visiting *mixture
	// batch is the most experts that visit at once.
	batch int

	question questionArgs
	answer   answerArgs
}

// stacks returns the gate, up and down matrices.
func stacks(mlp *device.GatedMLP) [3]*device.Matrix {
	return [3]*device.Matrix{mlp.Gate, mlp.Up, mlp.Down}
}

// expertBytes returns the size of one expert, as stored.
func (l *offloadedLayer) expertBytes() int {
	return (l.ram.Gate.Bytes() + l.ram.Up.Bytes() + l.ram.Down.Bytes()) / len(l.order)
}

// placedRows reads one of a layer's stacks in the order of the experts' places.
type placedRows struct {
	layer *offloadedLayer
	stack int
}

func (p placedRows) ReadRow(dst []byte, place, row, col int) {
	m := stacks(&p.layer.ram)[p.stack]
	copy(dst, m.Row(int(p.layer.order[place]), row)[m.Type.RowBytes(col):])
}

// firstPlaces returns the experts in the first places.
func (l *offloadedLayer) firstPlaces(count int) device.GatedMLP {
	view := func(stack int) *device.Matrix {
		m := stacks(&l.ram)[stack]
		return &device.Matrix{Name: m.Name, Type: m.Type, Cols: m.Cols, Rows: m.Rows, Stack: count, Source: placedRows{l, stack}}
	}
	return device.GatedMLP{Gate: view(0), Up: view(1), Down: view(2)}
}

func (c *compiler) offloadedExperts(op *device.Experts) {
	router, width := c.current.router.args, c.program.Widths[op.Residual]
	if c.offload == nil {
		c.startOffload(int(router.used), int(router.experts), width)
	}
	o, k := c.offload, &c.backend.kernels
	if int(router.used) != o.used || width != int(o.mailbox.args.width) || c.program.Widths[op.In] != width || width%4 != 0 {
		c.refuse("its experts cannot stay in RAM unless all layers have one width, a multiple of 4, and use as many")
		return
	}
	l := c.newOffloadedLayer(op, int(router.experts))
	o.layers = append(o.layers, l)

	// The input may be the residual's staged form, so only the last kernel may stage.
	in := c.input(c.buffer(op.In), op.Norm)
	adding := c.write(c.buffer(op.Residual), forms{values: true})
	starting := adding
	adding.sink.add, starting.sink.add = 1, flag(!op.Overwrite)
	l.own = c.newMixture(in, l.firstPlaces(l.resident), op.Shared, starting)
	l.own.hold(l.places, 0, l.resident)
	l.visiting = c.newMixture(in, l.firstPlaces(0), nil, adding)
	c.placements = slices.DeleteFunc(c.placements, func(p placement) bool { return p.from.Stack == 0 })

	router.first, router.held = int32(l.first), int32(len(l.order))
	l.question = questionArgs{o.mailbox.args, in, router, l.places, int32(l.resident)}
	l.answer = answerArgs{mailbox: o.mailbox.args, sink: c.residual(op.Residual, false).sink}
	c.add(func(s *stream, st *step) {
		g := grid{x: st.rows, threads: 512}
		if o.asksHost(st.rows) {
			k.askHost.launch(s, g, &l.question)
			l.own.launch(s, st.rows)
			l.answer.patience = hostPatience
		} else {
			l.own.launch(s, st.rows)
			o.visit(s, l, st.rows)
			l.answer.patience = 0
		}
		k.addHostsAnswer.launch(s, g, &l.answer)
	})
}

func (c *compiler) startOffload(used, experts, width int) {
	// With fewer tokens for each expert than this, the processor is done before the bus could have carried the weights.
	const tokensThatRepayAVisit = 6
	o := &offload{used: used, frozen: c.options.Deterministic, hostRows: c.limits.Tokens}
	if !o.frozen {
		o.hostRows = min(o.hostRows, max(maxGraphTokens, tokensThatRepayAVisit*experts/used))
	}
	o.mailbox = newMailbox(c.memory, o.hostRows, used, width)
	c.offload = o
}

func (c *compiler) newOffloadedLayer(op *device.Experts, allExperts int) *offloadedLayer {
	count := op.Routed.Gate.Stack
	l := &offloadedLayer{
		op: c.index, first: op.First, ram: op.Routed, order: make([]int32, count), uses: make([]atomic.Int32, count),
		resident: int(c.residentShare * float64(count)),
	}
	l.batch = max(min(cmp.Or(c.backend.visitBytes, usualVisitBytes)/l.expertBytes(), count), 1)
	places := slices.Repeat([]int32{-1}, allExperts)
	for i := range int32(count) {
		l.order[i], places[op.First+int(i)] = i, i
	}
	l.places = upload(c.memory, places)
	return l
}

func (o *offload) asksHost(rows int) bool { return rows <= o.hostRows }

// visit brings the experts that are not resident through the GPU.
func (o *offload) visit(s *stream, l *offloadedLayer, rows int) {
	for first := l.resident; first < len(l.order); first += l.batch {
		experts := l.order[first:min(first+l.batch, len(l.order))]
		o.ferry.carry(s, l, experts, l.visiting, 0)
		l.visiting.hold(l.places, first, len(experts))
		l.visiting.launch(s, rows)
	}
}

// begin readies the processor for the executor's current step, which is about to be launched.
func (o *offload) begin(e *executor) {
	first, end := e.stage()
	for index, l := range o.layers {
		if rows := e.rowsOf(l.op); l.op >= first && l.op < end && rows > 0 && o.asksHost(rows) {
			o.host.errands <- errand{index, rows}
		}
	}
	o.host.errands <- errand{}
	if !o.frozen {
		o.balance(e.stream)
	}
}

// balance looks at a few layers, and in each lets the most used expert in RAM replace the least used on the GPU.
func (o *offload) balance(s *stream) {
	const layersInAStep = 2
	for range layersInAStep {
		l := o.layers[o.nextToBalance]
		o.nextToBalance = (o.nextToBalance + 1) % len(o.layers)
		if cold, hot, worthwhile := l.bestTrade(); worthwhile {
			l.order[cold], l.order[hot] = l.order[hot], l.order[cold]
			o.ferry.carry(s, l, l.order[cold:cold+1], l.own, cold)
			for _, place := range [...]int{cold, hot} {
				s.setWord(l.places.plus(sizeOf[int32](l.first+int(l.order[place]))), uint32(place))
			}
		}
	}
}

// bestTrade returns the places of the least used resident expert and of the most used other one.
func (l *offloadedLayer) bestTrade() (cold, hot int, worthwhile bool) {
	if l.resident == 0 || l.resident == len(l.order) {
		return 0, 0, false
	}
	uses := func(place int) int32 { return l.uses[l.order[place]].Load() }
	hot = l.resident
	for place := range l.order {
		if place < l.resident && uses(place) < uses(cold) {
			cold = place
		} else if place >= l.resident && uses(place) > uses(hot) {
			hot = place
		}
	}
	// The margin keeps chance from moving experts to and fro.
	return cold, hot, uses(hot) > uses(cold)+uses(cold)/2+8
}

// count notes a step's choices, and lets the older ones fade.
func (l *offloadedLayer) count(experts []int32) {
	const mostUses = 1 << 10
	for _, expert := range experts {
		if expert >= 0 && l.uses[expert%onGPU].Add(1) > mostUses {
			for i := range l.uses {
				l.uses[i].Store(l.uses[i].Load() / 2)
			}
		}
	}
}
