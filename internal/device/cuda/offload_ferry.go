package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cpu"
)

// usualVisitBytes is the size of a batch of visiting experts: a few milliseconds of the bus.
const usualVisitBytes = 128 << 20

// A ferry takes experts from the host's memory to the GPU. It copies on a stream of its own, up to a few batches ahead
// of the kernels, so that the bus is never idle.
type ferry struct {
	kernels *kernels
	copies  *stream
	threads int
	berths  [3]berth
	next    int
}

// A berth is where a batch lands, as stored, before it is packed.
type berth struct {
	landing address
	// staging is pinned memory on the way, if the experts' own is not.
	staging         []byte
	arrived, packed handle // events
	packing         packingArgs
}

// placeVisitors takes the GPU's memory for experts on their way, once all the layers are known.
func (c *compiler) placeVisitors() (storedBytes int) {
	const alignment = 256
	o, packedBytes := c.offload, 0
	for _, l := range o.layers {
		storedBytes = max(storedBytes, l.batch*l.expertBytes()+3*alignment)
		bytes := 0
		for _, m := range l.visiting.routed() {
			bytes += roundUp(l.batch*m.size(), alignment)
		}
		packedBytes = max(packedBytes, bytes)
	}
	room := c.memory.reserve(packedBytes)
	for _, l := range o.layers {
		at := room
		for _, m := range l.visiting.routed() {
			m.data, at = at, at.plus(roundUp(l.batch*m.size(), alignment))
		}
		l.visiting.summed.args.segments[0].matrix = *l.visiting.routed()[2]
	}
	for i := range o.ferry.berths {
		o.ferry.berths[i].landing = c.memory.reserve(storedBytes)
	}
	return storedBytes
}

func (c *compiler) startFerry(storedBytes int) {
	f, host := &c.offload.ferry, c.offload.host
	f.kernels, f.copies, f.threads = &c.backend.kernels, newStream(c.backend.driver, false), host.threads
	for i := range f.berths {
		b := &f.berths[i]
		if b.arrived, b.packed = c.stream.newEvent(), c.stream.newEvent(); !host.pinned {
			b.staging = allocatePinned[byte](c.memory, storedBytes)
		}
	}
	c.stream.check(f.copies.err)
}

// carry puts some of a layer's experts in a mixture's stacks, from the given index on, after what s has queued.
func (f *ferry) carry(s *stream, l *offloadedLayer, experts []int32, to *mixture, index int) {
	b := &f.berths[f.next]
	f.next = (f.next + 1) % len(f.berths)
	if b.staging != nil {
		f.copies.check(s.driver.syncEvent.call(b.arrived))
	}
	f.copies.waitFor(b.packed)
	var starts [3]int
	at := 0
	for i, m := range stacks(&l.ram) {
		starts[i] = at
		at = roundUp(f.copyStack(b, at, m, experts), 256)
	}
	f.copies.record(b.arrived)
	s.check(f.copies.err)
	s.waitFor(b.arrived)

	// Packing does not wait for its predecessor by itself, and that may still read the stacks.
	overlap := s.config.attributeCount
	s.config.attributeCount = 0
	for i, m := range stacks(&l.ram) {
		packed := to.routed()[i]
		f.kernels.pack(s, &b.packing, m, *packed, b.landing.plus(starts[i]), index*packed.tiles(), len(experts)*packed.tiles())
	}
	s.config.attributeCount = overlap
	s.record(b.packed)
}

// copyStack copies some matrices of a stack to an offset in a berth, and returns where they end.
func (f *ferry) copyStack(b *berth, at int, m *device.Matrix, experts []int32) int {
	size := m.Rows * m.RowBytes()
	for len(experts) > 0 {
		first, count := int(experts[0]), 1
		for count < len(experts) && int(experts[count]) == first+count {
			count++
		}
		if b.staging == nil {
			copyIn(f.copies, b.landing.plus(at), m.Data[first*size:][:count*size])
		} else {
			staged := b.staging[at:][:count*size]
			f.copies.check(cpu.CopyRows(staged, m.Cut(device.Extent{Stack: first}, device.Extent{Stack: count, Rows: m.Rows, Cols: m.Cols}), f.threads))
			copyIn(f.copies, b.landing.plus(at), staged)
		}
		at, experts = at+count*size, experts[count:]
	}
	return at
}

func (f *ferry) close() error {
	if f.copies == nil {
		return nil
	}
	err := f.copies.close()
	for _, b := range f.berths {
		for _, event := range []handle{b.arrived, b.packed} {
			if event != 0 {
				err = cmp.Or(err, f.copies.driver.destroyEvent.call(event))
			}
		}
	}
	return err
}
