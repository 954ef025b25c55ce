package parallel

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// Trace implements [device.Executor]. It visits the whole program's operations, and its taps, which are [RankTaps], give
// whole buffers. It fails if ranks differ in the experts or the positions that they choose. visit runs on rank 0's
// goroutine while the others wait, and so not at all in a process that only follows.
func (e *Executor) Trace(batch *device.Batch, visit func(op int, taps device.Taps) error) ([]device.Choice, error) {
	if e.inFlight > 0 {
		return nil, cmp.Or(e.usable(), errors.New("a trace cannot start while a step is in flight"))
	}
	if err := e.admit(batch); err != nil {
		return nil, err
	}
	e.all(order{verb: trace, batch: batch, visit: visit})
	return e.agreedChoices()
}

// A tracer takes one rank through a trace. The ranks meet after each of the whole program's operations.
type tracer struct {
	*Executor
	*worker
	batch *device.Batch
	visit func(op int, taps device.Taps) error
	next  int       // the operation that the ranks meet after next
	end   int       // of the operations that run
	part  []float32 // the outputs' rows of this rank's part of that operation's sum
}

func (e *Executor) traceRank(w *worker, batch *device.Batch, visit func(int, device.Taps) error) ([]device.Choice, error) {
	t := &tracer{Executor: e, worker: w, batch: batch, visit: visit, end: e.program.Trunk()}
	if batch.Drafts() {
		t.next, t.end = t.end, len(e.program.Ops)
	}
	if keep := slices.IndexFunc(e.program.Ops[t.next:t.end], func(op device.Op) bool {
		_, keeps := op.(*device.KeepOutputs)
		return keeps
	}); keep >= 0 && len(batch.Outputs) == 0 {
		t.end = t.next + keep + 1
	}
	first, _ := slices.BinarySearch(w.Origins, t.next)
	if err := t.passOver(first); err != nil {
		return nil, err
	}
	return w.executor.Trace(batch, func(op int, taps device.Taps) error {
		origin := w.Origins[op]
		if origin >= t.end {
			return nil
		}
		if op+1 < len(w.Origins) && w.Origins[op+1] == origin {
			// The sum that follows overwrites the part.
			if added := device.PortsOf(w.Program.Ops[op]).Added; added != nil {
				t.part = t.outputRows(taps, added[0])
			}
			return nil
		}
		if err := t.meet(taps); err != nil {
			return err
		}
		return t.passOver(op + 1)
	})
}

// passOver attends the meetings for operations in which the rank has no share, up to one of its own.
func (t *tracer) passOver(own int) error {
	end := t.end
	if own < len(t.Origins) {
		end = min(end, t.Origins[own])
	}
	for t.next < end {
		if err := t.meet(nil); err != nil {
			return err
		}
	}
	return nil
}

// meet lets the caller look at the next operation. taps is nil if this rank had no share of it. No rank leaves before
// all have come, since it would run ahead into a sum, where a GPU does not wait for long.
func (t *tracer) meet(taps device.Taps) error {
	m := &meeting{tracer: t, Taps: taps, op: t.next}
	t.next++
	attend := m.serve
	if t.Rank == 0 {
		attend = m.host
	}
	if err := attend(); err != nil {
		return err
	}
	t.part = nil
	// This follows the visit, so that the caller can tell whether it is the first rank that chose wrongly.
	return t.compareChoices(m.op, taps)
}

// A ChoiceError says that ranks chose other experts or positions than rank 0.
type ChoiceError struct {
	Op    int // of the whole program
	Ranks []int
	text  string
}

func (e *ChoiceError) Error() string { return e.text }

// compareChoices checks that all ranks that made a selection or a routing made the same.
func (t *tracer) compareChoices(index int, taps device.Taps) error {
	op := t.program.Ops[index]
	var what string
	var lists [][]int32
	switch op.(type) {
	case *device.Select:
		if what = "positions"; taps != nil {
			lists = taps.Selection()
		}
	case *device.Route:
		if what = "experts"; taps != nil {
			experts, _ := taps.Routing()
			lists = [][]int32{experts}
		}
	default:
		return nil
	}
	var digest []byte
	if taps != nil {
		hash := fnv.New128a()
		for _, list := range lists {
			if err := binary.Write(hash, binary.LittleEndian, append(list, -1)); err != nil {
				return err
			}
		}
		digest = hash.Sum(nil)
	}
	digests, err := t.group.Exchange(digest)
	if err != nil {
		return err
	}
	var others []int
	for rank, digest := range digests {
		if len(digest) > 0 && !slices.Equal(digest, digests[0]) {
			others = append(others, rank)
		}
	}
	if len(others) > 0 {
		site := op.Where()
		return groupError{&ChoiceError{index, others, fmt.Sprintf("%s chose other %s than rank 0 in %s of layer %d", rankNames(others), what, site.Name, site.Layer)}}
	}
	return nil
}
