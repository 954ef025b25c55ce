package mpi

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
)

// An order is a call of the leader's executor: its kind, the digest of all tokens chosen so far, and its arguments.
const orderHeader = 1 + 8

// The kinds of order.
const (
	submitOrder byte = iota
	waitOrder
	traceOrder
	launchesOrder
	auditOrder
	closeOrder
)

// Lead returns, in process 0, an executor that runs each step in every process. local runs this process's ranks, and
// was compiled with these limits and this vocabulary. Its pages must be ones that every process has. It is closed with the
// result, which is a [parallel.Ranks] if local is. The other processes call [World.Follow].
func (w *World) Lead(local device.Executor, limits device.Limits, vocabulary int) device.Executor {
	l := &leader{world: w, local: local, limits: limits, vocabulary: vocabulary, waits: make(chan struct{}), answers: make(chan answer, 1)}
	go l.serveWaits()
	if ranks, ok := local.(parallel.Ranks); ok {
		return &ranksLeader{l, ranks}
	}
	return l
}

type leader struct {
	world      *World
	local      device.Executor
	limits     device.Limits
	vocabulary int

	sampled, inFlight int
	chosen            digest
	order             []byte
	closed            bool

	// A GPU may wait for ever for one that is lost. Another goroutine does the waiting, so that requests can still end.
	waits   chan struct{}
	answers chan answer
}

type answer struct {
	choices []device.Choice
	err     error
}

func (l *leader) Pages() int { return l.local.Pages() }

func (l *leader) send(kind byte, batch *device.Batch, arguments ...byte) error {
	if l.closed {
		return errors.New("mpi: the executor is closed")
	}
	l.order = binary.LittleEndian.AppendUint64(append(l.order[:0], kind), uint64(l.chosen))
	if batch != nil {
		// A batch that is refused must not reach the others, for whom it would be a fault.
		if err := batch.Check(l.limits, l.Pages(), l.vocabulary, l.sampled); err != nil {
			return err
		}
		if err := batch.CheckStates(l.limits.Tokens); err != nil {
			return err
		}
		l.order, l.sampled = appendBatch(l.order, batch), cmp.Or(len(batch.Outputs), l.sampled)
	}
	return l.world.orders.broadcast(append(l.order, arguments...))
}

func (l *leader) Submit(batch *device.Batch) error {
	if l.inFlight == device.MaxInFlight {
		return fmt.Errorf("mpi: %d steps are in flight already: wait for one first", l.inFlight)
	}
	if err := l.send(submitOrder, batch); err != nil {
		return err
	}
	l.inFlight++
	return l.world.Break(l.local.Submit(batch))
}

func (l *leader) Wait() ([]device.Choice, error) {
	if l.inFlight == 0 {
		return nil, errors.New("mpi: no step is in flight")
	}
	if err := l.send(waitOrder, nil); err != nil {
		return nil, err
	}
	l.inFlight--
	l.waits <- struct{}{}
	select {
	case a := <-l.answers:
		l.chosen.add(a.choices)
		return a.choices, l.world.Break(a.err)
	case <-l.world.Broken():
		return nil, l.world.Err()
	}
}

func (l *leader) serveWaits() {
	defer close(l.answers)
	for range l.waits {
		choices, err := l.local.Wait()
		l.answers <- answer{choices, err}
	}
}

func (l *leader) Trace(batch *device.Batch, visit func(op int, taps device.Taps) error) ([]device.Choice, error) {
	if l.inFlight > 0 {
		return nil, errors.New("mpi: a trace cannot start while a step is in flight")
	}
	if err := l.send(traceOrder, batch); err != nil {
		return nil, err
	}
	choices, err := l.local.Trace(batch, visit)
	l.chosen.add(choices)
	return choices, l.world.Break(err)
}

// Close leaves a fault of the world to [World.Leave].
func (l *leader) Close() error {
	if l.closed {
		return nil
	}
	_ = l.send(closeOrder, nil)
	l.closed = true
	close(l.waits)
	for range l.answers { // that of a wait which was given up
	}
	return l.local.Close()
}

// Follow makes each call of process 0's executor on this one, until that is closed or the world breaks. It leaves the
// executor open.
func (w *World) Follow(local device.Executor) error {
	f := follower{local: local}
	for {
		order, err := w.orders.take(0)
		if err != nil {
			return err
		}
		if closed, err := f.obey(order); closed || err != nil {
			return w.Break(err)
		}
	}
}

type follower struct {
	local   device.Executor
	decoder decoder
	chosen  digest
}

func (f *follower) obey(order []byte) (closed bool, err error) {
	if len(order) < orderHeader || order[0] > closeOrder {
		return false, errors.New("an order from MPI rank 0 arrived damaged")
	}
	if digest(binary.LittleEndian.Uint64(order[1:])) != f.chosen {
		return false, errors.New("it chose other tokens than MPI rank 0 from the same step, so the processes no longer compute the same; " +
			"check that the hosts have the same hardware and drivers, and undamaged copies of the model")
	}
	var batch *device.Batch
	if kind := order[0]; kind == submitOrder || kind == traceOrder || kind == launchesOrder {
		if batch, err = f.decoder.decode(order[orderHeader:]); err != nil {
			return false, err
		}
	}
	var choices []device.Choice
	switch order[0] {
	case submitOrder:
		err = f.local.Submit(batch)
	case waitOrder:
		choices, err = f.local.Wait()
	case traceOrder:
		choices, err = f.local.Trace(batch, func(int, device.Taps) error { return nil })
	case launchesOrder, auditOrder:
		err = f.inspect(batch, order[orderHeader:])
	}
	f.chosen.add(choices)
	return order[0] == closeOrder, err
}

// A digest is a hash of chosen tokens. Every process samples for itself, and feeds its own choice to the next step, so a
// difference would spoil the answer without any other sign.
type digest uint64

func (d *digest) add(choices []device.Choice) {
	const fnvPrime = 1099511628211
	for i := range choices {
		*d = (*d ^ digest(choices[i].ID+1)) * fnvPrime
	}
}
