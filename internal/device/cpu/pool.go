package cpu

import (
	"runtime"
	"runtime/debug"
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
	helpers sync.WaitGroup
	failure atomic.Pointer[any] // the first panic of the running job

	_       cacheLine
	job     job
	current atomic.Uint64 // a [tally] of the latest job's tasks
	closed  atomic.Bool
	_       cacheLine
	pending atomic.Int64 // tasks not yet finished
	_       cacheLine

	unshared atomic.Uint64 // counts the tasks of jobs that the caller ran alone
}

// A tally is a job's number and a count of its tasks, in one word.
type tally uint64

const countBits = 24

func (t tally) count() int { return int(t & (1<<countBits - 1)) }

// with returns another count of the same job.
func (t tally) with(count int) tally { return t>>countBits<<countBits | tally(count) }

// cacheLine keeps apart what different cores write. Processors fetch lines in pairs.
type cacheLine [128]byte

// A seat is a worker's run of tasks, and the means to wake it. Starting a job touches no seat, since each would cost
// a trip to another core's cache.
type seat struct {
	taken  atomic.Uint64 // a [tally]; that of an earlier job stands for none
	_      cacheLine
	parked atomic.Bool
	alarm  chan struct{}
	pinned bool // its goroutine has a thread to itself
	_      cacheLine
}

// newPool keeps its helpers on the node's processors, unless that is nil.
func newPool(workers []*worker, node *Node) *pool {
	p := &pool{workers: workers, seats: make([]seat, len(workers))}
	for i := range p.seats {
		p.seats[i].alarm, p.seats[i].pinned = make(chan struct{}, 1), node != nil
	}
	for i := 1; i < len(workers); i++ {
		p.helpers.Go(func() {
			node.enter()
			p.help(i)
		})
	}
	return p
}

// run returns when all the job's tasks are done. If one of them panics, so does run.
func (p *pool) run(tasks int, j job) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	if tasks <= 1 || len(p.seats) == 1 {
		for task := range tasks {
			j(p.workers[0], task)
			p.unshared.Add(1)
		}
		return
	}
	if tasks >= 1<<countBits {
		panic("a job has too many tasks")
	}
	p.job = j
	p.pending.Store(int64(tasks))
	p.work(0, p.announce(tasks))
	p.seats[0].await(func() bool { return p.pending.Load() == 0 })
	if p.failure.Load() != nil {
		panic(*p.failure.Swap(nil))
	}
}

func (p *pool) announce(tasks int) tally {
	next := tally(p.current.Load() + 1<<countBits).with(tasks)
	p.current.Store(uint64(next))
	for i := 1; i < len(p.seats); i++ {
		p.seats[i].wake()
	}
	return next
}

func (p *pool) help(self int) {
	debug.SetPanicOnFault(true)
	var seen uint64
	for {
		p.seats[self].await(func() bool { return p.current.Load() != seen })
		seen = p.current.Load()
		if p.closed.Load() {
			return
		}
		p.work(self, tally(seen))
	}
}

// work does tasks until none is left. Holding a task keeps its job from ending, so p.job is safe to read.
func (p *pool) work(self int, all tally) {
	for i := 0; i < len(p.seats) && tally(p.current.Load()) == all; i++ {
		index := (self + i) % len(p.seats)
		first, end := ceilDiv(all.count()*index, len(p.seats)), ceilDiv(all.count()*(index+1), len(p.seats))
		var done int64
		for task := p.take(index, all, end-first); task >= 0; task = p.take(index, all, end-first) {
			p.do(self, first+task)
			done++
		}
		if done > 0 && p.pending.Add(-done) == 0 {
			p.seats[0].wake()
			return
		}
	}
}

// take returns the place of the next task in a seat's run of size tasks, or -1 if none is left.
func (p *pool) take(index int, all tally, size int) int {
	for s := &p.seats[index]; size > 0; {
		before, taken := tally(s.taken.Load()), 0
		if before.with(0) == all.with(0) {
			taken = before.count()
		} else if tally(p.current.Load()) != all {
			break // This worker is late, and the seat is a later job's.
		}
		if taken == size {
			break
		}
		if s.taken.CompareAndSwap(uint64(before), uint64(all.with(taken+1))) {
			return taken
		}
	}
	return -1
}

// do keeps a task's panic for run's caller, since nobody could recover it on a helper. A mapped file that shrinks
// causes one.
func (p *pool) do(self, task int) {
	defer func() {
		if cause := recover(); cause != nil {
			kept := cause // or cause would escape, and every call allocate
			p.failure.CompareAndSwap(nil, &kept)
		}
	}()
	p.job(p.workers[self], task)
}

// beats changes with every task.
func (p *pool) beats() uint64 {
	beats := p.unshared.Load()
	for i := range p.seats {
		beats += p.seats[i].taken.Load()
	}
	return beats
}

func (p *pool) close() {
	p.closed.Store(true)
	p.announce(0)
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
			if !s.pinned {
				runtime.Gosched()
			}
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
