package parallel

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lucid/lucid/internal/device"
)

// A Breaker is a [device.Group] that can be told of a rank's failure, so that the others stop waiting for it.
type Breaker interface {
	// Break makes every rank's calls, those under way too, fail with the first cause given. Any goroutine may call it.
	Break(cause error)
}

// NewGroup returns, by rank, the members of a group whose ranks are goroutines. Each is a [Breaker].
func NewGroup(size int) []device.Group {
	r := &room{calls: make([]call, size)}
	r.changed.L = &r.mutex
	members := make([]device.Group, size)
	for rank := range members {
		members[rank] = &member{r, rank}
	}
	return members
}

// A room is what the members of a group share.
type room struct {
	calls   []call // by rank, what each has brought
	arrived atomic.Int64
	round   atomic.Int64 // meetings held
	cause   atomic.Pointer[error]

	mutex   sync.Mutex
	changed sync.Cond
}

type call struct {
	summing bool
	values  []float32
	bytes   []byte
}

func (c *call) String() string {
	if c.summing {
		return fmt.Sprintf("a sum of %d values", len(c.values))
	}
	return "an exchange"
}

// meet returns once all ranks have called it.
func (r *room) meet() error {
	// A wake-up costs more than most waits last. Yielding lets ranks that share a core take turns.
	const spins = 200
	if cause := r.cause.Load(); cause != nil {
		return *cause
	}
	round := r.round.Load()
	if r.arrived.Add(1) == int64(len(r.calls)) {
		r.arrived.Store(0)
		r.mutex.Lock()
		r.round.Add(1)
		r.mutex.Unlock()
		r.changed.Broadcast()
		return nil
	}
	for range spins {
		if r.round.Load() != round {
			return nil
		}
		runtime.Gosched()
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for r.round.Load() == round {
		if cause := r.cause.Load(); cause != nil {
			return *cause
		}
		r.changed.Wait()
	}
	return nil
}

func (r *room) Break(cause error) {
	r.mutex.Lock()
	r.cause.CompareAndSwap(nil, &cause)
	r.mutex.Unlock()
	r.changed.Broadcast()
}

func (r *room) Size() int { return len(r.calls) }

type member struct {
	*room
	rank int
}

func (m *member) Rank() int { return m.rank }

// bring shows the others this rank's call, and checks that all have made the same.
func (m *member) bring(mine call) error {
	if cause := m.cause.Load(); cause != nil {
		return *cause
	}
	m.calls[m.rank] = mine
	if err := m.meet(); err != nil {
		return err
	}
	first := &m.calls[0]
	for rank := range m.calls {
		if other := &m.calls[rank]; other.summing != first.summing || len(other.values) != len(first.values) {
			m.Break(fmt.Errorf("the ranks are out of step: rank 0 asked for %v, and rank %d for %v", first, rank, other))
			return *m.cause.Load()
		}
	}
	return nil
}

func (m *member) Exchange(mine []byte) ([][]byte, error) {
	if err := m.bring(call{bytes: mine}); err != nil {
		return nil, err
	}
	all := make([][]byte, len(m.calls))
	for rank := range all {
		all[rank] = slices.Clone(m.calls[rank].bytes)
	}
	return all, m.meet()
}

// Sum has each rank add up one stretch of the values, in rank order, and hand it to all.
func (m *member) Sum(values []float32) error {
	const cacheLine = 16
	if err := m.bring(call{summing: true, values: values}); err != nil {
		return err
	}
	own := deal(len(values), cacheLine, m.rank, len(m.calls))
	total, others := m.calls[0].values[own.Start:own.End], m.calls[1:]
	for i := range others {
		for j, x := range others[i].values[own.Start:own.End] {
			total[j] += x
		}
	}
	for i := range others {
		copy(others[i].values[own.Start:], total)
	}
	return m.meet()
}
