package cpu

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// A job is work cut into numbered tasks, which may run in any order and on any worker.
type job func(w *worker, task int)

const (
	// eagerSpins is how often a waiting thread looks for news before it offers its core to others.
	eagerSpins = 256
	// patience is how long a thread waits before it parks. It spans the gap between two steps.
	patience = time.Millisecond
)

// A pool runs jobs on the caller's goroutine and on helpers that spin between jobs, since waking a goroutine costs
// more than a small job. Each worker is dealt a run of consecutive tasks, which keeps its reads sequential, and
// then takes from the others' runs. A job ends when its tasks are done, not when every worker has reported, so a
// helper that has lost its core holds nobody up unless it is in the middle of a task.
type pool struct {
	workers []*worker
	seats   []seat
	job     job
	helpers sync.WaitGroup

	_       cacheLine
	round   atomic.Int64 // counts jobs
	closed  atomic.Bool
	_       cacheLine
	pending atomic.Int64 // tasks not yet finished
	_       cacheLine

	unshared atomic.Uint64 // counts the tasks of jobs that the caller ran alone
}

// cacheLine keeps apart what different cores write. Processors fetch lines in pairs.
type cacheLine [128]byte

// A seat is a worker's run of tasks, and the means to wake it.
type seat struct {
	left   atomic.Int64 // the next task is end-left; none if not positive
	end    int
	_      cacheLine
	parked atomic.Bool
	alarm  chan struct{}
	_      cacheLine
}

func newPool(workers []*worker) *pool {
	p := &pool{workers: workers, seats: make([]seat, len(workers))}
	for i := range p.seats {
		p.seats[i].alarm = make(chan struct{}, 1)
	}
	for i := 1; i < len(workers); i++ {
		p.helpers.Go(func() { p.help(i) })
	}
	return p
}

// run returns when all the job's tasks are done.
func (p *pool) run(tasks int, j job) {
	if tasks <= 1 || len(p.seats) == 1 {
		for task := range tasks {
			j(p.workers[0], task)
			p.unshared.Add(1)
		}
		return
	}
	p.job = j
	p.pending.Store(int64(tasks))
	start := 0
	for i := range p.seats {
		end := ceilDiv(tasks*(i+1), len(p.seats))
		p.seats[i].end = end
		p.seats[i].left.Store(int64(end - start))
		start = end
	}
	p.announce()
	p.work(0)
	p.seats[0].await(func() bool { return p.pending.Load() == 0 })
}

func (p *pool) announce() {
	p.round.Add(1)
	for i := 1; i < len(p.seats); i++ {
		p.seats[i].wake()
	}
}

func (p *pool) help(self int) {
	var seen int64
	for {
		p.seats[self].await(func() bool { return p.round.Load() != seen })
		seen = p.round.Load()
		if p.closed.Load() {
			return
		}
		p.work(self)
	}
}

// work does tasks until none is left. Holding a task keeps its job from ending, so job and end are safe to read.
func (p *pool) work(self int) {
	var done int64
	for i := range p.seats {
		s := &p.seats[(self+i)%len(p.seats)]
		for s.left.Load() > 0 {
			left := s.left.Add(-1)
			if left < 0 {
				break
			}
			p.job(p.workers[self], s.end-1-int(left))
			done++
		}
	}
	if done > 0 && p.pending.Add(-done) == 0 {
		p.seats[0].wake()
	}
}

func (p *pool) close() {
	p.closed.Store(true)
	p.announce()
	p.helpers.Wait()
}

// await returns once ready is true. Whoever makes it true must then call wake.
func (s *seat) await(ready func() bool) {
	var since time.Time
	for spins := 1; !ready(); spins++ {
		switch {
		case spins%eagerSpins != 0:
			pause()
		case since.IsZero():
			since = time.Now()
		case time.Since(since) < patience:
			// What we wait for may be waiting for this core, in Go's queue or in the kernel's.
			runtime.Gosched()
			yieldCore()
		default:
			s.parked.Store(true)
			if !ready() || !s.parked.CompareAndSwap(true, false) {
				<-s.alarm
			}
		}
	}
}

func (s *seat) wake() {
	if s.parked.Load() && s.parked.CompareAndSwap(true, false) {
		s.alarm <- struct{}{}
	}
}
