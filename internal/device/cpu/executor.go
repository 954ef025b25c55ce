package cpu

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

var errClosed = errors.New("cpu: the executor is closed")

// An executor finishes each step before Submit returns, and keeps the choices for Wait.
type executor struct {
	kernels    kernels
	limits     device.Limits
	vocabulary int
	workers    []*worker
	pool       *pool
	batches    chan *device.Batch // to lead
	results    chan error         // and back
	steps      []func()           // one for each operation
	trunk      int                // the steps before the draft stage
	assembled  *assembled
	states     states
	memory     []byte // scratch and the cache; nil once closed
	buffers    []buffer
	cache      cache
	counting   []int32 // 0, 1, 2 and so on: the tokens of a product that takes them all

	group  device.Group // nil for a rank that runs alone
	broken error        // by the group

	// Scratch that operations share.
	input     activations
	outliers  []outliers // of each row of input, whose groups lack them
	hidden    activations
	ropes     []*ropeTable
	routing   routing
	selection selection
	attention attentionScratch

	// The running step.
	tokens  []token
	rows    int // tokens, or outputs once they alone are kept
	outputs []device.Output
	choices []device.Choice

	sampled          []int32 // what the latest step chose
	answers          [device.MaxInFlight][]device.Choice
	oldest, inFlight int
}

// A worker is one thread's scratch.
type worker struct {
	product   productScratch
	outliers  outlierScratch
	block     block
	sums, ups []sumRow
	row       []float32
	decoded   []float32   // weights for an exact product
	input     activations // for products whose input is the task's own
	gathered  []byte      // cached rows of selected positions
	whole     attended
	part      attended
	best      shortlist
}

// A token is a row of the running step.
type token struct {
	id       int32
	position int
	pages    []int32
}

// A buffer holds a row of activations for each token.
type buffer struct {
	width  int
	values []float32
}

func (b *buffer) row(i int) []float32 { return b.values[i*b.width:][:b.width] }

func (e *executor) Pages() int { return e.cache.pages }

func (e *executor) Submit(batch *device.Batch) error {
	if e.memory == nil {
		return errClosed
	}
	if e.inFlight == device.MaxInFlight {
		return fmt.Errorf("cpu: %d steps are in flight already: wait for one first", e.inFlight)
	}
	e.batches <- batch
	if err := <-e.results; err != nil {
		return err
	}
	e.inFlight++
	return nil
}

// lead runs the submitted steps, as the pool's first worker. The caller's goroutine would serve badly if it is
// locked to its thread: each time Go preempted it, that thread would go to sleep and might wake on a busy core.
func (e *executor) lead() {
	debug.SetPanicOnFault(true) // A model's file may be cut short under its mapping.
	for batch := range e.batches {
		// The workers may fill every core until the step ends, so those who wait for the last step's tokens go first.
		runtime.Gosched()
		e.results <- e.guardedStep(batch)
	}
}

// guardedStep hands a panic to the caller as an error, since no caller can recover it on this goroutine.
func (e *executor) guardedStep(batch *device.Batch) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("cpu: panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return e.step(batch, nil)
}

func (e *executor) Wait() ([]device.Choice, error) {
	if e.inFlight == 0 {
		return nil, errors.New("cpu: no step is in flight")
	}
	choices := e.answers[e.oldest]
	e.oldest = (e.oldest + 1) % device.MaxInFlight
	e.inFlight--
	return choices, nil
}

func (e *executor) Trace(batch *device.Batch, visit func(op int, taps device.Taps) error) ([]device.Choice, error) {
	if e.memory == nil {
		return nil, errClosed
	}
	if e.inFlight > 0 {
		return nil, errors.New("cpu: a trace cannot start while a step is in flight")
	}
	if err := e.step(batch, visit); err != nil {
		return nil, err
	}
	return e.choices, nil
}

func (e *executor) step(batch *device.Batch, visit func(op int, taps device.Taps) error) error {
	if err := batch.Check(e.limits, e.cache.pages, e.vocabulary, len(e.sampled)); err != nil {
		return fmt.Errorf("cpu: %w", err)
	}
	if err := batch.CheckStates(e.states.held); err != nil {
		return fmt.Errorf("cpu: %w", err)
	}
	first, end := 0, e.trunk
	if batch.Drafts() {
		first, end = e.trunk, len(e.steps)
	}
	e.states.held, e.states.wanted = 0, batch.States
	slot := (e.oldest + e.inFlight) % device.MaxInFlight
	e.begin(batch, e.answers[slot])
	defer e.end(len(batch.Tokens))
	for i := first; i < end; i++ {
		if e.rows > 0 {
			e.steps[i]()
		}
		if e.broken != nil {
			return fmt.Errorf("cpu: %w", e.broken)
		}
		if visit != nil {
			if err := visit(i, taps{e}); err != nil {
				return err
			}
		}
	}
	e.answers[slot] = e.choices
	if len(e.choices) > 0 {
		e.sampled = e.sampled[:len(e.choices)]
	}
	for i := range e.choices {
		e.sampled[i] = e.choices[i].ID
	}
	return nil
}

func (e *executor) begin(batch *device.Batch, choices []device.Choice) {
	e.rows, e.outputs, e.choices = 0, batch.Outputs, choices[:0]
	for _, sequence := range batch.Sequences {
		for i := range sequence.Count {
			id := batch.Tokens[e.rows]
			if id < 0 {
				id = e.sampled[^id]
			}
			e.tokens[e.rows] = token{id: id, position: sequence.Position + i, pages: sequence.Pages}
			e.rows++
		}
	}
	for _, table := range e.ropes {
		table.fill()
	}
}

// end lets go of the batch.
func (e *executor) end(tokens int) {
	clear(e.tokens[:tokens])
	e.outputs, e.states.wanted = nil, nil
}

func (e *executor) Close() error {
	if e.memory == nil {
		return nil
	}
	close(e.batches)
	e.pool.close()
	memory := e.memory
	e.memory, e.inFlight = nil, 0
	return errors.Join(release(memory), e.assembled.release())
}

// rowsPerTask is how many rows of light work are worth handing to another thread.
const rowsPerTask = 4

// overRows returns a step that calls do for each of the running step's rows.
func (e *executor) overRows(do func(w *worker, row int)) func() {
	some := func(w *worker, task int) {
		for row := task * rowsPerTask; row < min((task+1)*rowsPerTask, e.rows); row++ {
			do(w, row)
		}
	}
	return func() { e.pool.run(ceilDiv(e.rows, rowsPerTask), some) }
}

type taps struct{ *executor }

func (t taps) Values(id device.Buffer) []float32 {
	b := &t.buffers[id]
	return slices.Clone(b.values[:t.rows*b.width])
}

func (t taps) Selection() [][]int32 {
	all := make([][]int32, t.rows)
	for row := range all {
		count := t.tokens[row].position + 1
		if count > t.selection.topK {
			all[row] = slices.Clone(t.selection.row(row))
			continue
		}
		for position := range int32(count) {
			all[row] = append(all[row], position)
		}
	}
	return all
}

func (t taps) Routing() (experts []int32, weights []float32) {
	count := t.rows * t.routing.used
	return slices.Clone(t.routing.experts[:count]), slices.Clone(t.routing.weights[:count])
}
