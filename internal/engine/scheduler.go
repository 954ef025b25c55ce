package engine

import (
	"slices"
	"time"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/kvcache"
)

// The scheduler decides what each step computes. It is not safe for concurrent use.
//
// Requests keep their order of arrival through running and then waiting. They are admitted from the front and
// preempted from the back, so the oldest always advances and each becomes the oldest in time.
//
// Steps run in order, so a page can be given to a new owner while a step that uses it is still in flight.
type scheduler struct {
	executor device.Executor
	config   Config
	cache    *kvcache.Cache

	running, waiting []*sequence
	batch            device.Batch
	runs             []*sequence                // of each of the batch's runs
	flights          [device.MaxInFlight]flight // oldest first
	inFlight, trunks int                        // steps in flight, and those of them that are the trunk's
	stats            Stats
	collected        time.Time // when the latest step was

	policy      policy
	mtp         bool
	draftBatch  device.Batch
	drawers     []*sequence         // that may draft next
	adjustments []device.Adjustment // of the batch's draws that follow drafts

	suspects    []*sequence // they have met non-finite values, and keep their pages until the cause is found
	nextInquiry time.Time   // before which running requests have the device to themselves

	masked    chan struct{} // signalled by a guide that has finished a mask
	maskTimer *time.Timer
	blocked   bool // the last turn could do nothing until a mask is finished
}

func newScheduler(executor device.Executor, config Config) *scheduler {
	limits := config.Limits
	sc := &scheduler{
		executor:   executor,
		config:     config,
		masked:     make(chan struct{}, 1),
		maskTimer:  time.NewTimer(maskGrace),
		cache:      kvcache.New(executor.Pages()),
		running:    make([]*sequence, 0, limits.Sequences),
		waiting:    make([]*sequence, 0, limits.Sequences),
		runs:       make([]*sequence, 0, limits.Sequences),
		drawers:    make([]*sequence, 0, limits.Sequences),
		batch:      newBatch(limits),
		draftBatch: newBatch(limits),
		policy:     newPolicy(&config),
		mtp:        config.hasMTP(),
	}
	for i := range sc.flights {
		sc.flights[i].claims = make([]claim, 0, limits.Outputs)
	}
	return sc
}

func newBatch(limits device.Limits) device.Batch {
	return device.Batch{
		Tokens:    make([]int32, 0, limits.Tokens),
		Sequences: make([]device.Sequence, 0, limits.Sequences),
		Outputs:   make([]device.Output, 0, limits.Outputs),
		States:    make([]int32, 0, limits.Tokens),
	}
}

func (sc *scheduler) add(s *sequence) {
	if s.end == 0 { // nothing to score and nothing to generate
		s.stream.admit()
		sc.countPrompt(s)
		sc.report(s, nil, Token{}, Length)
		return
	}
	sc.waiting = append(sc.waiting, s)
}

func (sc *scheduler) idle() bool {
	return len(sc.running) == 0 && len(sc.waiting) == 0 && len(sc.suspects) == 0 && sc.inFlight == 0
}

// turn submits a step if it can, and then waits for the oldest unless another can be queued behind it.
func (sc *scheduler) turn() error {
	sc.sweep()
	sc.admit()
	sc.gatherMasks()
	inquiryDue := len(sc.suspects) > 0 && !time.Now().Before(sc.nextInquiry)
	if sc.inFlight > 0 && (inquiryDue || sc.full() || sc.draftsComeFirst() || sc.worthWaiting()) {
		return sc.collect()
	}
	if inquiryDue {
		return sc.inquire()
	}
	sc.plan()
	if len(sc.batch.Tokens) > 0 {
		err := sc.submit(&sc.batch)
		if err == nil && sc.mtp {
			err = sc.echo()
		}
		if err != nil || !sc.full() {
			return err
		}
	}
	switch {
	case sc.inFlight > 0:
		return sc.collect()
	case len(sc.suspects) > 0:
		return sc.inquire()
	case sc.idle():
		return nil
	case slices.ContainsFunc(sc.running, func(s *sequence) bool { return s.ready() < s.known() }):
		sc.blocked = true
		return nil
	default:
		return errStalled
	}
}

// submit queues a step whose claims have been made.
func (sc *scheduler) submit(batch *device.Batch) error {
	if err := sc.executor.Submit(batch); err != nil {
		return err
	}
	sc.flights[sc.inFlight].draft = batch.Drafts()
	if sc.inFlight++; !batch.Drafts() {
		sc.trunks++
		sc.stats.Steps++
	}
	return nil
}

// full reports whether as many steps are in flight as can be: one of the trunk, and with overlap one more behind it.
func (sc *scheduler) full() bool {
	return sc.trunks > 1 || sc.trunks > 0 && !sc.config.Overlap || sc.mtp && sc.inFlight+2 > device.MaxInFlight
}

// worthWaiting reports whether the next step should wait for the one in flight, for the sake of sequences that need
// its tokens. Waiting costs every sequence the host's time, about a tenth of a step on a GPU. Going on costs only those
// sequences, but a whole step, since they sit it out.
func (sc *scheduler) worthWaiting() bool {
	const oneIn = 8
	needy := 0
	for _, s := range sc.running {
		if s.needsLastToken() {
			needy++
		}
	}
	return needy*oneIn > len(sc.running)
}

// sweep drops the requests that have been cancelled.
func (sc *scheduler) sweep() {
	cancelled := func(s *sequence) bool {
		if s.stream.ctx.Err() == nil {
			return false
		}
		sc.retire(s)
		sc.stats.Cancelled++
		return true
	}
	sc.running = slices.DeleteFunc(sc.running, cancelled)
	sc.waiting = slices.DeleteFunc(sc.waiting, cancelled)
	sc.suspects = slices.DeleteFunc(sc.suspects, cancelled)
}

// admit starts waiting requests while the cache can hold every token that they and the running ones already have.
// One page more is kept for each running request, or a newcomer would be preempted as soon as another grew.
func (sc *scheduler) admit() {
	// A token for each sequence must fit in a step.
	seats := min(sc.config.Limits.Sequences, sc.config.Limits.Tokens) - len(sc.running)
	if seats == 0 || len(sc.waiting) == 0 {
		return
	}
	promised := 0
	for _, s := range sc.running {
		promised += pagesAhead(s)
	}
	admitted := 0
	for _, s := range sc.waiting[:min(seats, len(sc.waiting))] {
		shared := sc.cache.Shared(s.reusable())
		if device.PagesFor(s.known())-shared+promised > sc.cache.Available() {
			break
		}
		s.stream.admit()
		sc.reuse(s)
		promised += pagesAhead(s)
		sc.running = append(sc.running, s)
		admitted++
	}
	sc.waiting = slices.Delete(sc.waiting, 0, admitted)
}

// pagesAhead returns the pages that a running sequence will take for its known tokens and its next page of new ones.
func pagesAhead(s *sequence) int {
	return device.PagesFor(min(len(s.tokens)+device.PageSize, s.end)) - len(s.table.Pages())
}

// reuse moves a sequence that has computed nothing of its own over whatever the prefix cache holds of it.
func (sc *scheduler) reuse(s *sequence) {
	if s.scheduled != s.table.Cached() {
		return
	}
	sc.cache.Reuse(&s.table, s.reusable())
	s.scheduled = s.table.Cached()
}

// preempt takes the pages of the youngest running request, which goes to the front of the queue. What it had
// computed stays in the prefix cache for as long as the others leave it there.
func (sc *scheduler) preempt() {
	last := len(sc.running) - 1
	s := sc.running[last]
	sc.running = slices.Delete(sc.running, last, last+1)
	sc.waiting = slices.Insert(sc.waiting, 0, s)
	sc.release(s)
	sc.stats.Preemptions++
}

// release gives back a sequence's pages, and disowns its outputs in the steps in flight.
func (sc *scheduler) release(s *sequence) {
	sc.cache.Release(&s.table)
	s.scheduled, s.sound = 0, 0
	s.disown()
}

// retire is release for good. The caller takes the sequence off its list.
func (sc *scheduler) retire(s *sequence) {
	s.ended = true
	sc.release(s)
}

// abort ends every request with an error. It trusts no state but the lists, since it also follows a panic.
func (sc *scheduler) abort(err error) {
	for _, s := range slices.Concat(sc.running, sc.waiting, sc.suspects) {
		if s != nil && s.stream.ctx.Err() == nil {
			s.stream.fail(err)
			sc.stats.Failed++
		}
	}
	sc.running, sc.waiting, sc.suspects = nil, nil, nil
	sc.cache = kvcache.New(sc.cache.Size())
}

func (sc *scheduler) snapshot() Stats {
	stats := sc.stats
	stats.Running, stats.Waiting = len(sc.running)+len(sc.suspects), len(sc.waiting)
	stats.Pages, stats.PagesUsed, stats.PagesCached = sc.cache.Size(), sc.cache.Size()-sc.cache.Available(), sc.cache.Idle()
	return stats
}
