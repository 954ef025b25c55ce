package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	// maskGrace is how long a step waits for the masks that were asked for since the last. A sequence whose mask is
	// later sits the step out, and its next mask is not waited for at all.
	maskGrace = 500 * time.Microsecond
	// steadyMasks is how often a mask must have repeated for the scheduler to guess that it will again, as it does all
	// through thinking or a long string. The next draw can then be queued early. A wrong guess wastes that draw.
	steadyMasks = 16
)

// A guide runs one request's constraint on a goroutine of its own, one mask at a time.
type guide struct {
	tokens  chan int32
	results chan maskResult
	masked  chan<- struct{}
	start   func() // of the goroutine, which a queued request does without; nil once called

	mask    []uint32 // the latest that has come back
	repeats int      // of that mask, in a row
	busy    bool     // the next draw's mask has not come back
	awaited bool     // the next step is to wait for it
	slow    bool     // the latest took longer than maskGrace
}

type maskResult struct {
	mask []uint32 // nil if it is the same as the last
	took time.Duration
	err  error
}

func newGuide(ctx context.Context, constraint Constraint, vocabulary int, masked chan<- struct{}) *guide {
	g := &guide{tokens: make(chan int32, 1), results: make(chan maskResult, 1), masked: masked, busy: true, awaited: true}
	g.start = func() { go g.work(ctx, constraint, vocabulary) }
	return g
}

// work makes a mask at the start and after each token, until the request ends. It never writes the mask that it last
// sent, which the scheduler may be using.
func (g *guide) work(ctx context.Context, constraint Constraint, vocabulary int) {
	send := func(result maskResult) {
		g.results <- result
		select {
		case g.masked <- struct{}{}:
		default:
		}
	}
	defer func() {
		if cause := recover(); cause != nil {
			send(maskResult{err: fmt.Errorf("panic: %v", cause)})
		}
	}()
	words := (vocabulary + 31) / 32
	last, next := make([]uint32, words), make([]uint32, words)
	var err error
	for began := time.Now(); ; {
		if err == nil {
			err = constraint.Mask(next)
		}
		next[words-1] &= ^uint32(0) >> (32*words - vocabulary)
		if err == nil && !slices.ContainsFunc(next, func(word uint32) bool { return word != 0 }) {
			err = errors.New("the constraint allows no token")
		}
		result := maskResult{took: time.Since(began), err: err}
		if !slices.Equal(next, last) {
			result.mask, last, next = next, next, last
		}
		send(result)
		select {
		case token := <-g.tokens:
			began = time.Now()
			err = constraint.Advance(token)
		case <-ctx.Done():
			return
		}
	}
}

// advance asks for the mask that follows a token.
func (g *guide) advance(token int32) {
	g.busy, g.awaited = true, !g.slow
	g.tokens <- token
}

// predictable reports whether the draw in flight has the right mask, and the next will probably have the same.
func (g *guide) predictable() bool { return !g.busy && g.repeats >= steadyMasks }

// gatherMasks takes in the masks that are finished, or will be within maskGrace.
func (sc *scheduler) gatherMasks() {
	if sc.pollMasks() {
		sc.maskTimer.Reset(maskGrace)
		for waiting := true; waiting; {
			select {
			case <-sc.masked:
				waiting = sc.pollMasks()
			case <-sc.maskTimer.C:
				sc.pollMasks()
				waiting = false
			}
		}
		sc.maskTimer.Stop()
		for _, s := range sc.running {
			if s.guide != nil {
				s.guide.awaited = false
			}
		}
	}
	sc.running = slices.DeleteFunc(sc.running, func(s *sequence) bool { return s.ended })
}

// pollMasks takes in the masks that are finished, and reports whether any other is worth waiting for.
func (sc *scheduler) pollMasks() (awaited bool) {
	for _, s := range sc.running {
		g := s.guide
		if g == nil || !g.busy {
			continue
		}
		if g.start != nil {
			g.start()
			g.start = nil
		}
		select {
		case result := <-g.results:
			g.busy, g.slow = false, result.took > maskGrace
			g.repeats++
			if result.err != nil {
				sc.fail(s, &ConstraintError{Err: result.err})
			} else if result.mask != nil {
				g.mask, g.repeats = result.mask, 0
				s.redraw()
			}
		default:
			awaited = awaited || g.awaited
		}
	}
	return awaited
}

// redraw disowns the sequence's draw in flight, if it has one, so that its position is computed again.
func (s *sequence) redraw() {
	if s.scheduled == len(s.tokens) {
		s.scheduled--
		s.epoch++
	}
}
