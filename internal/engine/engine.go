// Package engine runs many requests through one executor: continuous batching, chunked prefill, prefix reuse,
// preemption and speculation. It touches no tensor and no text.
//
// One goroutine owns the executor, the cache and every sequence. Each turn of its loop takes in arrivals, drops
// cancelled requests, plans and submits a step, and hands the results of the oldest step to the streams.
package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"

	"github.com/lucid/lucid/internal/device"
)

// Config describes the executor and sets the scheduler's policy.
type Config struct {
	// Limits are those that the executor was compiled with. Context is lowered to what its cache holds.
	Limits device.Limits
	// Vocabulary is the number of token ids.
	Vocabulary int
	// Program is the one that the executor runs. With it a [NonFiniteError] names the operation at fault.
	Program *device.Program
	// MaxQueue bounds the requests that wait for their turn. Zero means [DefaultMaxQueue].
	MaxQueue int
	// Overlap queues each step before its predecessor has ended, which hides the host's time from a device that
	// runs on its own. It only delays the results of an executor that does its work inside Submit.
	Overlap bool
	// PrefillBesideDecode bounds the prompt tokens of a step that also decodes, and so the pause that a long prompt
	// causes in other streams. Zero leaves that to Limits.Tokens.
	PrefillBesideDecode int
	// Drafts is the number of tokens that are guessed ahead and checked in one step: 0 to [MaxDrafts], or [AutoDrafts].
	// They come from the program's draft stage if it has one, and else from the request's own text.
	Drafts int
	// Ranks is the number of devices that share the weights, which changes what a draft costs. Zero means 1.
	Ranks int
	// Verify, if set, says why a step's results cannot be trusted, as when a mapped file has been cut short. It is asked
	// before they are handed out, and when a step fails. Its error stops the engine.
	Verify func() error
}

// hasMTP reports whether drafts come from the program.
func (c *Config) hasMTP() bool {
	return c.Drafts != 0 && c.Program != nil && c.Program.Trunk() < len(c.Program.Ops)
}

// DefaultMaxQueue is the default of [Config.MaxQueue].
const DefaultMaxQueue = 4096

// Stats is a snapshot of the engine, taken at its last step.
type Stats struct {
	Running, Waiting int // requests
	// The cache's pages: all, those that running requests hold, and those kept only for their prefixes.
	Pages, PagesUsed, PagesCached int

	// The rest count from the start.
	Steps           int64 // of the trunk
	PromptTokens    int64 // of the requests that have had their prompt read
	CachedTokens    int64 // the part of PromptTokens that came from the prefix cache
	GeneratedTokens int64
	Preemptions     int64
	DraftRuns       int64 // times that a request had drafts checked
	DraftedTokens   int64 // that were checked
	AcceptedTokens  int64 // the part of DraftedTokens that was right

	Finished, Cancelled, Failed int64 // requests
}

// An Engine serves requests from any number of goroutines.
type Engine struct {
	config    Config
	scheduler *scheduler // belongs to the loop
	wake      chan struct{}
	done      chan struct{}

	mu       sync.Mutex
	arrivals []*sequence
	stats    Stats
	err      error // why no more requests are taken
}

// New starts an engine. It has the executor to itself until [Engine.Close] returns, and does not close it.
func New(executor device.Executor, config Config) *Engine {
	e := newEngine(executor, config)
	go e.run()
	return e
}

func newEngine(executor device.Executor, config Config) *Engine {
	if config.Verify == nil {
		config.Verify = func() error { return nil }
	}
	config.MaxQueue = cmp.Or(config.MaxQueue, DefaultMaxQueue)
	config.PrefillBesideDecode = cmp.Or(config.PrefillBesideDecode, config.Limits.Tokens)
	config.Limits.Context = min(config.Limits.Context, executor.Pages()*device.PageSize)
	e := &Engine{config: config, scheduler: newScheduler(executor, config), wake: make(chan struct{}, 1), done: make(chan struct{})}
	e.stats = e.scheduler.snapshot()
	return e
}

// Context returns the most tokens that a prompt and its continuation can have together.
func (e *Engine) Context() int { return e.config.Limits.Context }

// Vocabulary returns the number of token ids.
func (e *Engine) Vocabulary() int { return e.config.Vocabulary }

// Check returns the [PromptTooLongError] or [InvalidError] that Submit would, without running anything.
func (e *Engine) Check(request Request) error { return request.validate(e.Context(), e.Vocabulary()) }

// Submit queues a request, and keeps only its constraint. Ending ctx or closing the stream cancels it before the next
// step is planned. The error is that of [Engine.Check], of [Engine.Err] or of ctx, or [ErrQueueFull].
func (e *Engine) Submit(ctx context.Context, request Request) (*Stream, error) {
	if err := cmp.Or(e.Check(request), ctx.Err()); err != nil {
		return nil, err
	}
	s := newSequence(newStream(ctx), &request, &e.config)
	if request.Constraint != nil && request.MaxTokens > 0 {
		s.guide = newGuide(s.stream.ctx, request.Constraint, e.Vocabulary(), e.scheduler.masked)
		context.AfterFunc(s.stream.ctx, e.signal) // the loop may be waiting for this request's mask
	}
	if err := e.enqueue(s); err != nil {
		s.stream.Close()
		return nil, err
	}
	e.signal()
	return s.stream, nil
}

func (e *Engine) enqueue(s *sequence) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.err != nil {
		return e.err
	}
	if e.stats.Waiting >= e.config.MaxQueue {
		return fmt.Errorf("%w: the limit of the queue is %d; try again later", ErrQueueFull, e.config.MaxQueue)
	}
	e.arrivals = append(e.arrivals, s)
	e.stats.Waiting++
	return nil
}

// Stats returns a snapshot.
func (e *Engine) Stats() Stats {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.stats
}

// Err returns nil while the engine takes requests, and afterwards a [DeviceError] or [ErrClosed].
func (e *Engine) Err() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.err
}

// Done is closed when the engine has stopped, whether it was closed or died.
func (e *Engine) Done() <-chan struct{} { return e.done }

// Close ends all requests with [ErrClosed], and returns once the engine has let go of the executor.
func (e *Engine) Close() {
	e.refuse(ErrClosed)
	e.signal()
	<-e.done
}

// refuse takes no more requests. The first reason stands.
func (e *Engine) refuse(reason error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.err = cmp.Or(e.err, reason)
}

func (e *Engine) signal() {
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

func (e *Engine) run() {
	// Drivers keep state for each thread, and a step's latency should not depend on the Go scheduler.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer close(e.done)

	e.refuse(e.loop())
	reason := e.exchange()
	e.scheduler.abort(reason)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stats = e.scheduler.snapshot()
}

// loop runs steps until the engine is closed or fails, and returns why.
func (e *Engine) loop() (err error) {
	// A mapped file that shrinks or loses its disk becomes a panic, and so an error, in place of a crash.
	debug.SetPanicOnFault(true)
	defer func() {
		if cause := recover(); cause != nil {
			err = e.died(fmt.Errorf("panic: %v", cause), debug.Stack())
		}
	}()
	for {
		if err := e.exchange(); err != nil {
			return err
		}
		if e.scheduler.idle() {
			<-e.wake
		} else if err := e.scheduler.turn(); err != nil {
			return e.died(err, nil)
		}
		e.awaitMask()
	}
}

// died prefers the cause that [Config.Verify] finds to the symptom that a step met.
func (e *Engine) died(symptom error, stack []byte) error {
	if cause := e.config.Verify(); cause != nil {
		return &DeviceError{Err: cause}
	}
	return &DeviceError{Err: symptom, Stack: stack}
}

// awaitMask sleeps, if the scheduler can do nothing until a mask is finished, until that or anything else happens.
func (e *Engine) awaitMask() {
	if e.scheduler.blocked {
		e.scheduler.blocked = false
		_ = e.exchange() // for the figures; an arrival or an error also signals wake
		select {
		case <-e.scheduler.masked:
		case <-e.wake:
		}
	}
}

// exchange hands the arrivals to the scheduler, publishes its figures, and returns [Engine.Err].
func (e *Engine) exchange() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, s := range e.arrivals {
		e.scheduler.add(s)
	}
	clear(e.arrivals)
	e.arrivals = e.arrivals[:0]
	e.stats = e.scheduler.snapshot()
	return e.err
}

// errStalled would be a fault in the scheduler. It is reported, since the alternative is to spin for ever.
var errStalled = errors.New("the scheduler has requests but found nothing to run")
