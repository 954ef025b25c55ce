package cuda

import (
	"cmp"
	"errors"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cpu"
	"github.com/lucid/lucid/internal/mapped"
)

// onGPU is ON_GPU in kernels/offload.cu.
const onGPU = 1 << 16

// A mailbox is the host's view of the pinned memory that kernels/offload.cu describes.
type mailbox struct {
	asked, answered  []atomic.Int32
	experts          []int32
	weights, in, out []float32
	args             mailboxArgs
}

func newMailbox(memory *arena, rows, used, width int) mailbox {
	m := mailbox{
		asked: allocatePinned[atomic.Int32](memory, rows), answered: allocatePinned[atomic.Int32](memory, rows),
		experts: allocatePinned[int32](memory, rows*used), weights: allocatePinned[float32](memory, rows*used),
		in: allocatePinned[float32](memory, rows*width), out: allocatePinned[float32](memory, rows*width),
	}
	clear(m.asked)
	clear(m.answered)
	m.args = mailboxArgs{
		addressOf(unsafe.SliceData(m.asked)), addressOf(unsafe.SliceData(m.answered)), addressOf(unsafe.SliceData(m.experts)),
		addressOf(unsafe.SliceData(m.weights)), addressOf(unsafe.SliceData(m.in)), addressOf(unsafe.SliceData(m.out)), int32(width),
	}
	return m
}

// An errand is a question that the GPU is going to ask. One with no rows ends a step.
type errand struct{ layer, rows int }

// A hostService answers the GPU's questions, on a goroutine that never calls the driver.
type hostService struct {
	routed *cpu.Routed
	// slab holds the experts, unless they stay in their files. pinned says that the GPU can copy straight from it.
	slab    cpu.Slab
	pinned  bool
	threads int

	errands  chan errand
	ended    chan error // one for each step
	checkUp  *time.Ticker
	stopping atomic.Bool
	stopped  chan struct{}
}

// bytes returns the size of all the experts.
func (o *offload) bytes() (total int) {
	if o != nil {
		for _, l := range o.layers {
			total += len(l.order) * l.expertBytes()
		}
	}
	return total
}

// startHost moves the experts to memory that the bus can read, and readies the processor to compute them.
func (c *compiler) startHost(progress func(done int64)) error {
	o := c.offload
	backend, err := cpu.New(cpu.Options{Threads: c.options.Offload.Threads, Ranks: c.team.inThisProcess()})
	if err != nil {
		return err
	}
	h := &hostService{
		threads: backend.Threads(), errands: make(chan errand, device.MaxInFlight*(len(o.layers)+1)),
		ended: make(chan error, device.MaxInFlight), stopped: make(chan struct{}),
	}
	o.host = h
	var whyUnpinned error
	if h.slab, whyUnpinned = backend.NewSlab(o.bytes()); whyUnpinned == nil {
		if err := o.moveToSlab(progress); err != nil {
			return err
		}
		if whyUnpinned = c.backend.pinRefusal; whyUnpinned == nil {
			const forAllContexts = 1
			whyUnpinned = c.backend.driver.registerHost.call(uintptr(unsafe.Pointer(&h.slab[0])), uintptr(len(h.slab)), forAllContexts)
		}
	}
	if h.pinned = whyUnpinned == nil; !h.pinned {
		c.backend.log.Warn("the experts are not in pinned memory, so long prompts will be slower, and all else too if they must come from disk", "reason", whyUnpinned)
	}
	layers := make([]device.GatedMLP, len(o.layers))
	for i, l := range o.layers {
		layers[i] = l.ram
	}
	if h.routed, err = backend.CompileRouted(layers, o.used, o.hostRows); err != nil {
		return err
	}
	c.backend.log.Info("experts in RAM", "size", gibibytes(o.bytes()), "on_gpu", o.layers[0].resident, "of", len(o.layers[0].order), "computed_by", backend.Name())
	h.checkUp = time.NewTicker(time.Hour)
	go o.serve()
	return nil
}

func (o *offload) moveToSlab(progress func(done int64)) error {
	free, evict := o.host.slab, mapped.NewEvicter()
	for _, l := range o.layers {
		for _, stack := range []**device.Matrix{&l.ram.Gate, &l.ram.Up, &l.ram.Down} {
			from := *stack
			*stack = &device.Matrix{Name: from.Name, Type: from.Type, Cols: from.Cols, Rows: from.Rows, Stack: from.Stack, Data: free[:from.Bytes()]}
			whole := len(from.Data) == from.Bytes() // Otherwise other ranks read the same pages.
			if whole {
				mapped.Prefetch(from.Data)
			}
			if err := cpu.CopyRows((*stack).Data, from, o.host.threads); err != nil {
				return err
			}
			if whole {
				evict(from.Data)
			}
			free = free[from.Bytes():]
			progress(int64(len(o.host.slab) - len(free)))
		}
	}
	return nil
}

func (o *offload) serve() {
	h, box := o.host, &o.mailbox
	defer close(h.stopped)
	var failure error
	for e := range h.errands {
		if e.rows == 0 {
			h.ended <- failure
			continue
		}
		for row := range e.rows {
			if !h.await(&box.asked[row]) {
				return
			}
		}
		// After a failure the GPU still gets answers, so that its step ends.
		values, slots := e.rows*int(box.args.width), e.rows*o.used
		if failure == nil {
			failure = h.routed.Run(e.layer, box.out[:values], box.in[:values], box.experts[:slots], box.weights[:slots])
		}
		o.layers[e.layer].count(box.experts[:slots])
		for row := range e.rows {
			box.answered[row].Store(1)
		}
	}
}

// await waits for a flag, and lowers it. It returns false if the service is to stop.
func (h *hostService) await(flag *atomic.Int32) bool {
	const eagerSpins, patience, nap = 1 << 10, 2 * time.Millisecond, 50 * time.Microsecond
	start := time.Now()
	for spins := 1; flag.Load() == 0; spins++ {
		switch {
		case spins%eagerSpins != 0:
		case h.stopping.Load():
			return false
		case time.Since(start) < patience:
			runtime.Gosched()
		default:
			time.Sleep(nap)
		}
	}
	flag.Store(0)
	return true
}

// finishStep waits for the processor's part of the oldest step. The driver's own wait would spin on one of its cores.
func (h *hostService) finishStep(s *stream, stepEnded handle) {
	h.checkUp.Reset(100 * time.Millisecond)
	defer h.checkUp.Stop()
	for s.err == nil {
		select {
		case err := <-h.ended:
			s.check(err)
			return
		case <-h.checkUp.C: // A GPU that has failed asks no more.
			s.reached(stepEnded)
		}
	}
}

// close follows the last kernel.
func (o *offload) close(d *driver) error {
	err := o.ferry.close()
	h := o.host
	if h == nil {
		return err
	}
	if h.routed != nil {
		h.stopping.Store(true)
		close(h.errands)
		<-h.stopped
		h.checkUp.Stop()
		err = errors.Join(err, h.routed.Close())
	}
	if h.pinned {
		err = cmp.Or(err, d.unregisterHost.call(uintptr(unsafe.Pointer(&h.slab[0]))))
	}
	if h.slab != nil {
		err = errors.Join(err, h.slab.Free())
	}
	return err
}
