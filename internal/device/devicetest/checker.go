package devicetest

import (
	"fmt"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/reference"
)

// Coverage says how much of a run is compared with the reference. The zero value is all of it. Whatever it says,
// every row must be finite, and every selection and routing well formed.
type Coverage struct {
	// Rows is the most rows of each step to judge. They are spread evenly, and include the first and the last.
	Rows int
	// Heads is the most heads of a latent attention to judge, spread likewise. The reference takes about 230,000
	// multiplications for each head and position at GLM-5's size.
	Heads int
}

// A Checker runs steps through [device.Executor.Trace], and compares each operation with package reference, given
// the inputs that the back end itself computed. So a fault shows in the operation that has it, and in no other.
type Checker struct {
	program  *device.Program
	executor device.Executor
	coverage Coverage

	// poison is a token whose embedding is NaN on purpose, or -1. Its sequence alone is excused.
	poison int32
	// clearZeros says that a selection score of zero is no near thing, so that zeros tie exactly on any back end.
	clearZeros bool

	cache   map[slot]*position // mirrors the executor's pages
	steps   []*step
	sampled []int32        // by the previous step
	states  reference.Rows // likewise
	ledgers []ledger       // one for each operation
}

type slot struct {
	page  int32
	row   int
	draft bool
}

// A position is one token of a sequence. Sequences that share a prefix share its positions.
type position struct {
	index    int
	previous *position
	cached   map[int][][]float32 // by operation: the inputs that it caches
	excused  bool                // the poison is in this position's run or before it
	doomed   bool                // the poison must reach this position's logits
}

// A step is what a report says of a batch.
type step struct {
	index, tokens, sequences int
}

// NewChecker returns a checker for an executor of the program. Every step of the sequences that it is to judge must
// go through [Checker.Step].
func NewChecker(program *device.Program, executor device.Executor, coverage Coverage) *Checker {
	return &Checker{
		program: program, executor: executor, coverage: coverage, poison: -1,
		cache: map[slot]*position{}, ledgers: make([]ledger, len(program.Ops)),
	}
}

// Step traces one batch, keeps what [Checker.Verdicts] needs, and returns a copy of the choices. An error means that
// the step could not be run or observed; wrong values are left for the verdicts.
func (c *Checker) Step(batch *device.Batch) ([]device.Choice, error) {
	info := &step{index: len(c.steps), tokens: len(batch.Tokens), sequences: len(batch.Sequences)}
	c.steps = append(c.steps, info)
	choices, err := c.trace(batch, info)
	if err != nil {
		return nil, fmt.Errorf("%v: %w", info, err)
	}
	if len(choices) > 0 {
		c.sampled = c.sampled[:0]
	}
	for _, choice := range choices {
		c.sampled = append(c.sampled, choice.ID)
	}
	return choices, nil
}

func (c *Checker) trace(batch *device.Batch, info *step) ([]device.Choice, error) {
	limits := device.Limits{Tokens: len(batch.Tokens), Sequences: len(batch.Sequences), Outputs: len(batch.Outputs), Context: 1 << 30}
	if err := batch.Check(limits, c.executor.Pages(), c.program.Vocabulary, len(c.sampled)); err != nil {
		return nil, err
	}
	if err := batch.CheckStates(len(c.states)); err != nil {
		return nil, err
	}
	tokens := slices.Clone(batch.Tokens)
	for i, id := range tokens {
		if id < 0 {
			tokens[i] = c.sampled[^id]
		}
	}
	positions, err := c.place(batch, tokens)
	if err != nil {
		return nil, err
	}
	watch := &observer{
		Checker: c, step: info, batch: batch, tokens: tokens, positions: positions,
		buffers: make([][]float32, len(c.program.Widths)), end: c.program.Trunk(),
	}
	if batch.Drafts() {
		watch.next, watch.end = watch.end, len(c.program.Ops)
	}
	choices, err := c.executor.Trace(batch, watch.visit)
	if err != nil {
		return nil, err
	}
	choices = cloneChoices(choices)
	return choices, watch.finish(choices)
}

// place enters the batch's tokens in the mirror of the cache, and returns their positions.
func (c *Checker) place(batch *device.Batch, tokens []int32) ([]*position, error) {
	sparse := slices.ContainsFunc(c.program.Ops, is[*device.Select])
	var positions []*position
	for i, sequence := range batch.Sequences {
		at := func(p int) slot { return slot{sequence.Pages[p/device.PageSize], p % device.PageSize, batch.Drafts()} }
		var last *position
		for p := range sequence.Position {
			next := c.cache[at(p)]
			if next == nil || next.previous != last {
				return nil, fmt.Errorf("sequence %d: its page table does not lead to a position %d that the checker saw written", i, p)
			}
			last = next
		}
		run := tokens[len(positions):][:sequence.Count]
		// A tile of attention may spread a NaN to the earlier tokens of its own run.
		excused := slices.Contains(run, c.poison) || last != nil && last.excused
		for j, id := range run {
			doomed := id == c.poison || !sparse && last != nil && last.doomed
			last = &position{index: sequence.Position + j, previous: last, cached: map[int][][]float32{}, excused: excused, doomed: doomed}
			c.cache[at(last.index)] = last
			positions = append(positions, last)
		}
	}
	return positions, nil
}

// Verdicts judges the steps so far, and returns a verdict for each operation. Call it once, after the last step:
// the reference then decodes each matrix and expands each sequence only once.
func (c *Checker) Verdicts() []Verdict {
	verdicts := make([]Verdict, len(c.ledgers))
	for i, op := range c.program.Ops {
		c.judge(i)
		verdicts[i] = c.ledgers[i].verdict(i, op)
	}
	return verdicts
}

func is[T device.Op](op device.Op) bool {
	_, ok := op.(T)
	return ok
}

func cloneChoices(choices []device.Choice) []device.Choice {
	choices = slices.Clone(choices)
	for i := range choices {
		choices[i].Top = slices.Clone(choices[i].Top)
	}
	return choices
}

// spreadOver returns at most limit of the numbers below n, evenly spread and with both ends. A limit of 0 is none.
func spreadOver(n, limit int) []int {
	if limit == 0 || limit > n {
		limit = n
	}
	picked := make([]int, limit)
	for i := range picked {
		picked[i] = n - 1 - (limit-1-i)*(n-1)/max(limit-1, 1)
	}
	return picked
}
