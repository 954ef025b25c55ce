package cuda

import (
	"errors"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/device"
)

// runAlone runs one step through launch, and waits for it.
func (e *executor) runAlone(batch *device.Batch, launch func() error) ([]device.Choice, error) {
	if e.submitted != e.waited {
		return nil, errors.New("a step cannot be traced while another is in flight")
	}
	if err := e.submit(batch, launch); err != nil {
		return nil, err
	}
	return e.Wait()
}

func (e *executor) Trace(batch *device.Batch, visit func(op int, taps device.Taps) error) ([]device.Choice, error) {
	return e.runAlone(batch, func() error {
		for i, end := e.stage(); i < end; i++ {
			e.launch(i)
			if e.team.sync(e.stream); e.stream.err != nil {
				return e.failure()
			}
			if err := visit(i, taps{e, &e.ops[i], batch}); err != nil {
				return err
			}
		}
		return nil
	})
}

// taps implements [device.Taps] for the operation that has just run.
type taps struct {
	*executor
	op    *compiledOp
	batch *device.Batch
}

func (t taps) Values(b device.Buffer) []float32 {
	return t.buffers[b].readBack(t.stream, t.op.holds[b], t.step.rows)
}

func (t taps) Selection() [][]int32 {
	topK := t.op.selector.topK
	listed := read[int32](t.stream, t.op.selector.positions, t.step.rows*topK)
	selection := slices.Collect(slices.Chunk(listed, topK))
	token := 0
	for _, sequence := range t.batch.Sequences {
		// Until there is a choice to make, attention reads every position and no list is written.
		for position := sequence.Position; position < min(sequence.Position+sequence.Count, topK); position++ {
			all := selection[token+position-sequence.Position][:position+1]
			for i := range all {
				all[i] = int32(i)
			}
			selection[token+position-sequence.Position] = all
		}
		token += sequence.Count
	}
	return selection
}

func (t taps) Routing() (experts []int32, weights []float32) {
	r, rows := t.op.router, t.step.rows
	if rows > 0 {
		r.choose(t.stream, &t.backend.kernels, new(routingArgs), rows, int(r.args.used))
	}
	return read[int32](t.stream, r.experts, rows*int(r.args.used)), read[float32](t.stream, r.weights, rows*int(r.args.used))
}

// Profile runs one step, and reports for each kernel the time from its predecessor's end to its own. The kernels run
// as a graph and overlap as they do in service, but a one-thread kernel that reads the clock follows each, and adds
// about a microsecond to its time.
func (e *executor) Profile(batch *device.Batch, record func(op int, kernel string, elapsed time.Duration)) error {
	const maxLaunches = 1 << 16
	type launch struct {
		op     int
		kernel string
	}
	var launches []launch
	var times []uint64
	_, err := e.runAlone(batch, func() error {
		s, d := e.stream, e.backend.driver
		scratch := arena{stream: newStream(d, false)}
		stamps, op := scratch.reserve(sizeOf[uint64](maxLaunches)), 0
		var stamp func(kernel string)
		stamp = func(kernel string) {
			if s.afterLaunch = nil; len(launches) < maxLaunches {
				e.backend.kernels.stamp.launch(s, grid{x: 1, threads: 1}, &stampArgs{stamps.plus(sizeOf[uint64](len(launches)))})
				launches, s.afterLaunch = append(launches, launch{op, kernel}), stamp
			}
		}
		s.check(scratch.stream.err)
		launchStamped := func() {
			stamp("")
			first, end := e.stage()
			for op = first; op < end; op++ {
				e.launch(op)
			}
			s.afterLaunch = nil
		}
		if e.offload != nil && !e.offload.asksHost(e.step.tokenCount) { // Experts visit on a second stream.
			launchStamped()
		} else {
			graph := s.capture(launchStamped)
			e.team.meet(s)
			s.replay(graph)
			s.sync()
			s.check(d.destroyInstantiatedGraph.call(graph))
		}
		times = read[uint64](s, stamps, len(launches))
		s.check(scratch.close())
		return nil
	})
	for i := 1; err == nil && i < len(launches); i++ {
		record(launches[i].op, launches[i].kernel, time.Duration(times[i]-times[i-1]))
	}
	return err
}
