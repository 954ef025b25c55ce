package parallel

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// Trace implements [device.Executor]. It visits the whole program's operations, and its taps give whole buffers, joined
// from the ranks' parts. It fails if ranks differ in the experts or the positions that they choose. visit runs on a
// rank's goroutine while the others wait, and may be nil in a process that only follows.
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
	visit func(op int, taps device.Taps) error // nil on all but one rank
	next  int                                  // the operation that the ranks meet after next
	end   int                                  // of the operations that run
}

func (e *Executor) traceRank(w *worker, batch *device.Batch, visit func(int, device.Taps) error) ([]device.Choice, error) {
	t := &tracer{Executor: e, worker: w, end: len(e.program.Ops)}
	if w == e.ranks[0] {
		t.visit = visit
	}
	if keep := slices.IndexFunc(e.program.Ops, func(op device.Op) bool {
		_, keeps := op.(*device.KeepOutputs)
		return keeps
	}); keep >= 0 && len(batch.Outputs) == 0 {
		t.end = keep + 1
	}
	if err := t.passOver(0); err != nil {
		return nil, err
	}
	return w.executor.Trace(batch, func(op int, taps device.Taps) error {
		origin := w.Origins[op]
		if origin >= t.end {
			return nil
		}
		if e.Observe != nil {
			if err := t.callOut(func() error {
				e.observing.Lock()
				defer e.observing.Unlock()
				return e.Observe(w.Rank, op, taps)
			}); err != nil {
				return err
			}
		}
		if op+1 < len(w.Origins) && w.Origins[op+1] == origin {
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

// callOut runs the caller's code, whose slowness and errors are not the rank's.
func (t *tracer) callOut(call func() error) error {
	t.group.turns.Add(1)
	defer t.group.turns.Add(1)
	if err := call(); err != nil {
		return groupError{err}
	}
	return nil
}

// meet joins the ranks' results of the next operation. taps is nil if this rank had no share of it.
func (t *tracer) meet(taps device.Taps) error {
	index := t.next
	t.next++
	op := t.program.Ops[index]
	whole := &wholeTaps{Taps: taps, share: t.Share, op: index, joined: map[device.Buffer][]float32{}}
	_, sets := ports(op)
	for _, buffer := range sets {
		if t.heldWhole(value{index, *buffer}) {
			continue
		}
		var err error
		if whole.joined[*buffer], err = t.join(value{index, *buffer}, taps); err != nil {
			return err
		}
	}
	if t.visit != nil {
		if err := t.callOut(func() error { return t.visit(index, whole) }); err != nil {
			return err
		}
	}
	// This follows the visit, so that the caller can tell whether it is the first rank that chose wrongly.
	if err := t.compareChoices(index, taps); err != nil {
		return err
	}
	// No rank may run ahead into a sum, where a GPU does not wait for long.
	_, err := t.group.Exchange(nil)
	return err
}

// heldWhole reports whether every rank has all of a value.
func (t *tracer) heldWhole(v value) bool {
	return !slices.ContainsFunc(t.shares, func(s *Share) bool { return s.places[v].columns.Len() != t.program.Widths[v.buffer] })
}

// join returns a buffer that the ranks hold parts of, or nil to a rank that has no use for it.
func (t *tracer) join(v value, taps device.Taps) ([]float32, error) {
	var mine []byte
	if own, has := t.places[v]; has {
		for _, x := range taps.Values(own.buffer) {
			mine = binary.LittleEndian.AppendUint32(mine, math.Float32bits(x))
		}
	}
	parts, err := t.group.Exchange(mine)
	if err != nil || t.visit == nil {
		return nil, err
	}
	width := t.program.Widths[v.buffer]
	rows := len(parts[0]) / 4 / t.shares[0].places[v].columns.Len() // rank 0 has a share of everything
	values := make([]float32, rows*width)
	for rank, part := range parts {
		columns := t.shares[rank].places[v].columns
		if len(part) != 4*rows*columns.Len() {
			return nil, groupError{fmt.Errorf("rank %d has %d values of buffer %d, want %d rows of %d", rank, len(part)/4, v.buffer, rows, columns.Len())}
		}
		for i := range len(part) / 4 {
			values[i/columns.Len()*width+columns.Start+i%columns.Len()] = math.Float32frombits(binary.LittleEndian.Uint32(part[4*i:]))
		}
	}
	return values, nil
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

// wholeTaps are one rank's taps, in the whole program's terms.
type wholeTaps struct {
	device.Taps
	share  *Share
	op     int
	joined map[device.Buffer][]float32
}

func (t *wholeTaps) Values(buffer device.Buffer) []float32 {
	if values, isCut := t.joined[buffer]; isCut {
		return slices.Clone(values)
	}
	own, has := t.share.places[value{t.op, buffer}]
	if !has {
		return nil
	}
	return t.Taps.Values(own.buffer)
}
