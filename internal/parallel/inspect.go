package parallel

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/device"
)

// A ReadBacker is an executor that keeps its own copy of the weights, and can compare that with the file.
type ReadBacker interface {
	// ReadBack returns the first matrix that differs, or nil. It compares all bytes if full is set, and else a few of each
	// matrix. No step may be in flight.
	ReadBack(full bool) (differing *device.Matrix, err error)
}

// A Copy is what one rank found when it read its weights back.
type Copy struct {
	Rank      int
	Differing *device.Matrix // nil if all that was read equals the file
}

// ReadBack asks each local rank that is a [ReadBacker]. A rank's failure to read does not break the group.
func (e *Executor) ReadBack(full bool) ([]Copy, error) {
	if err := e.idle(); err != nil {
		return nil, err
	}
	copies, errs := make([]*Copy, len(e.shares)), make([]error, len(e.shares))
	e.all(order{verb: inspect, work: func(w *worker) error {
		reader, ok := w.executor.(ReadBacker)
		if !ok {
			return nil
		}
		if full { // which may rightly outlast the patience
			w.group.turns.Add(1)
			defer w.group.turns.Add(1)
		}
		if differing, err := reader.ReadBack(full); err != nil {
			errs[w.Rank] = fmt.Errorf("rank %d: %w", w.Rank, err)
		} else {
			copies[w.Rank] = &Copy{w.Rank, differing}
		}
		return nil
	}})
	if err := e.failure(); err != nil {
		return nil, err
	}
	var read []Copy
	for _, one := range copies {
		if one != nil {
			read = append(read, *one)
		}
	}
	return read, errors.Join(errs...)
}

// A profiler is an executor that names its kernels as it runs a whole step.
type profiler interface {
	Profile(batch *device.Batch, record func(op int, kernel string, elapsed time.Duration)) error
}

// ProfileRanks runs one step, and then tells record of each rank's kernels, by the whole program's operations. It does
// nothing unless all ranks are local and name their kernels, since a step needs them all.
func (e *Executor) ProfileRanks(batch *device.Batch, record func(rank, op int, kernel string)) error {
	if err := e.idle(); err != nil {
		return err
	}
	if len(e.ranks) < len(e.shares) || slices.ContainsFunc(e.ranks, func(w *worker) bool {
		_, ok := w.executor.(profiler)
		return !ok
	}) {
		return nil
	}
	if err := e.admit(batch); err != nil {
		return err
	}
	type launch struct {
		op     int
		kernel string
	}
	launches := make([][]launch, len(e.shares))
	e.all(order{verb: inspect, work: func(w *worker) error {
		return w.executor.(profiler).Profile(batch, func(op int, kernel string, _ time.Duration) {
			launches[w.Rank] = append(launches[w.Rank], launch{w.Origins[op], kernel})
		})
	}})
	if err := e.failure(); err != nil {
		return err
	}
	for rank, own := range launches {
		for _, l := range own {
			record(rank, l.op, l.kernel)
		}
	}
	return nil
}

func (e *Executor) idle() error {
	if e.inFlight > 0 {
		return cmp.Or(e.usable(), errors.New("the ranks cannot be inspected while a step is in flight"))
	}
	return e.usable()
}
