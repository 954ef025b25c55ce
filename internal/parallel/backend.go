package parallel

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/lucid/lucid/internal/device"
)

// A Backend runs programs on several ranks, as if they were one device. Its executors are of type [*Executor].
type Backend struct {
	// Build identifies this binary. Ranks whose builds differ refuse to work together.
	Build string
	// Patience is how long a rank may go without a sign of life before it is taken to hang. Zero means 22 seconds,
	// which lets a GPU's own wait end first: that can tell which rank is missing.
	Patience time.Duration

	ranks  []device.Backend
	groups []device.Group // nil if all ranks are here
	hung   sync.Map       // has the index of each rank that an executor gave up on
}

// NewBackend joins the back ends of all ranks, in rank order, and takes them over.
func NewBackend(ranks ...device.Backend) *Backend { return &Backend{ranks: ranks} }

// NewPartialBackend is for a process that has only some of the ranks: ranks[i] reaches the others through groups[i],
// which should be a [Breaker]. Every process must make the same calls of Compile, and of its executor's Submit, Wait
// and Trace, with the same arguments, and each gets the same choices. Only rank 0's process visits a
// trace's operations. A group notices for itself that a rank of
// another process has died or hangs.
func NewPartialBackend(ranks []device.Backend, groups []device.Group) *Backend {
	return &Backend{ranks: ranks, groups: groups}
}

// Name implements [device.Backend].
func (b *Backend) Name() string {
	var names []string
	for _, rank := range b.ranks {
		if name := rank.Name(); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	size := len(b.ranks)
	if len(b.groups) > 0 {
		size = b.groups[0].Size()
	}
	return fmt.Sprintf("%s (tp %d)", strings.Join(names, "; "), size)
}

// Close implements [device.Backend].
func (b *Backend) Close() error {
	var err error
	for i, rank := range b.ranks {
		if _, hung := b.hung.Load(i); !hung { // Closing it would hang too.
			err = errors.Join(err, rank.Close())
		}
	}
	return err
}

// Compile implements [device.Backend]. It checks that the ranks agree and can reach each other, and then compiles
// their shares at the same time.
func (b *Backend) Compile(program *device.Program, options device.Options) (device.Executor, error) {
	groups := b.groups
	if groups == nil {
		groups = NewGroup(len(b.ranks))
	}
	if len(b.ranks) == 0 || len(groups) != len(b.ranks) {
		return nil, fmt.Errorf("there are %d back ends and %d groups; each rank needs one of each", len(b.ranks), len(groups))
	}
	e := &Executor{backend: b, program: program, limits: options.Limits, patience: cmp.Or(b.Patience, 22*time.Second)}
	for rank := range groups[0].Size() {
		share, err := NewShare(program, rank, groups[0].Size())
		if err != nil {
			return nil, err
		}
		e.shares = append(e.shares, share)
	}
	if err := CheckShares(program, e.shares); err != nil {
		return nil, err
	}
	for _, group := range groups {
		e.ranks = append(e.ranks, &worker{Share: e.shares[group.Rank()], group: &watchedGroup{Group: group}})
	}

	card, progress := newCard(b.Build, program, options), totalProgress(options.Progress, len(groups))
	var compiling sync.WaitGroup
	for i, w := range e.ranks {
		own := options
		own.Group, own.Progress = w.group, progress(i)
		compiling.Go(func() {
			e.fail(w, guard(func() error {
				if err := greet(w.group, card); err != nil {
					return groupError{err}
				}
				return w.compile(b.ranks[i], own)
			}))
		})
	}
	compiling.Wait()
	e.start()
	if err := e.failure(); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// compile also agrees with the other ranks on the size of the cache, which is the smallest of theirs.
func (w *worker) compile(backend device.Backend, options device.Options) error {
	executor, err := backend.Compile(w.Program, options)
	if err != nil {
		return err
	}
	w.executor, w.pages = executor, executor.Pages()
	all, err := w.group.Exchange(binary.LittleEndian.AppendUint64(nil, uint64(w.pages)))
	if err != nil {
		return err
	}
	for rank, pages := range all {
		if len(pages) != 8 {
			return fmt.Errorf("rank %d sent %d bytes for the size of its cache", rank, len(pages))
		}
		w.pages = min(w.pages, int(binary.LittleEndian.Uint64(pages)))
	}
	return nil
}

// totalProgress makes a callback for each rank, and reports their totals once all have been heard from.
func totalProgress(report func(done, total int64), ranks int) func(rank int) func(done, total int64) {
	var mutex sync.Mutex
	latest := map[int][2]int64{}
	return func(rank int) func(done, total int64) {
		if report == nil {
			return nil
		}
		return func(done, total int64) {
			mutex.Lock()
			defer mutex.Unlock()
			if latest[rank] = [2]int64{done, total}; len(latest) < ranks {
				return
			}
			done, total = 0, 0
			for _, counts := range latest {
				done, total = done+counts[0], total+counts[1]
			}
			report(done, total)
		}
	}
}
