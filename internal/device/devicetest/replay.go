package devicetest

import (
	"fmt"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// maxReplayError is the most that a log-probability from Wait may differ from Trace's. They use the same kernels.
const maxReplayError = 1e-4

// A replay runs a traced schedule again through Submit and Wait, and expects the same choices. It uses the second
// half of the cache, where the trace has left nothing that could stand in for a missing write.
type replay struct {
	*builder
	executor device.Executor
	traced   [][]device.Choice
}

func (r *replay) oneAtATime() error { return r.run(1, func(int) error { return nil }) }

func (r *replay) overlapped() error { return r.run(device.MaxInFlight, func(int) error { return nil }) }

// amongBadBatches offers spoilt copies of each batch before it. They must be refused, and change nothing.
func (r *replay) amongBadBatches() error {
	limits := r.limits()
	faults := map[string]func(*device.Batch){
		"no tokens":                   func(b *device.Batch) { *b = device.Batch{} },
		"a token past the vocabulary": func(b *device.Batch) { b.Tokens[0] = int32(r.Vocabulary) },
		"a token never sampled":       func(b *device.Batch) { b.Tokens[0] = device.Sampled(limits.Outputs) },
		"a page past the cache":       func(b *device.Batch) { b.Sequences[0].Pages[0] = int32(r.executor.Pages()) },
		"a negative page":             func(b *device.Batch) { b.Sequences[0].Pages[0] = -1 },
		"no page table":               func(b *device.Batch) { b.Sequences[0].Pages = nil },
		"a position past the context": func(b *device.Batch) { b.Sequences[0].Position = limits.Context },
		"a token in no sequence":      func(b *device.Batch) { b.Tokens = append(b.Tokens, 0) },
		"an output past the tokens":   func(b *device.Batch) { b.Outputs[len(b.Outputs)-1].Token = len(b.Tokens) },
		"too many alternatives":       func(b *device.Batch) { b.Outputs[0].Top = device.MaxTop + 1 },
		"an adjustment past the vocabulary": func(b *device.Batch) {
			b.Outputs[0].Adjustments = []device.Adjustment{{ID: int32(r.Vocabulary), Repetition: 1}}
		},
		"too many tokens": func(b *device.Batch) {
			b.Tokens = append(b.Tokens, make([]int32, limits.Tokens)...)
			b.Sequences[0].Count += limits.Tokens
		},
	}
	return r.run(device.MaxInFlight, func(step int) error {
		for name, spoil := range faults {
			batch := r.batch(step)
			if spoil(batch); r.executor.Submit(batch) == nil {
				return fmt.Errorf("a batch with %s was accepted", name)
			}
		}
		return nil
	})
}

// run keeps depth steps in flight, and calls before ahead of each.
func (r *replay) run(depth int, before func(step int) error) error {
	waited := 0
	for step := range r.batches {
		if err := before(step); err != nil {
			return err
		}
		batch := r.batch(step)
		if err := r.executor.Submit(batch); err != nil {
			return fmt.Errorf("step %d: Submit: %w", step, err)
		}
		erase(batch)
		for ; waited <= step+1-depth || step == len(r.batches)-1 && waited <= step; waited++ {
			if err := r.wait(waited); err != nil {
				batch := r.batches[waited]
				return fmt.Errorf("step %d (%d tokens, %d sequences, %d in flight): %w", waited, len(batch.Tokens), len(batch.Sequences), depth, err)
			}
		}
	}
	return nil
}

// batch returns a copy of a step's batch, moved to the second half of the cache.
func (r *replay) batch(step int) *device.Batch {
	batch := cloneBatch(r.batches[step])
	for _, sequence := range batch.Sequences {
		for i := range sequence.Pages {
			sequence.Pages[i] += int32(r.pages)
		}
	}
	return batch
}

func cloneBatch(b *device.Batch) *device.Batch {
	b = &device.Batch{Tokens: slices.Clone(b.Tokens), Sequences: slices.Clone(b.Sequences), Outputs: slices.Clone(b.Outputs), States: slices.Clone(b.States)}
	for i := range b.Sequences {
		b.Sequences[i].Pages = slices.Clone(b.Sequences[i].Pages)
	}
	for i := range b.Outputs {
		b.Outputs[i].Adjustments = slices.Clone(b.Outputs[i].Adjustments)
		b.Outputs[i].Allowed = slices.Clone(b.Outputs[i].Allowed)
	}
	return b
}

// erase overwrites a batch, as a caller that reuses it does.
func erase(batch *device.Batch) {
	for _, sequence := range batch.Sequences {
		clear(sequence.Pages)
	}
	for _, output := range batch.Outputs {
		clear(output.Adjustments)
		clear(output.Allowed)
	}
	clear(batch.Tokens)
	clear(batch.States)
	clear(batch.Sequences)
	clear(batch.Outputs)
}

func (r *replay) wait(step int) error {
	choices, err := r.executor.Wait()
	if err != nil {
		return fmt.Errorf("in Wait: %w", err)
	}
	if len(choices) != len(r.traced[step]) {
		return fmt.Errorf("%d choices came from Wait, and %d from Trace", len(choices), len(r.traced[step]))
	}
	for i, got := range choices {
		if want := r.traced[step][i]; !sameChoice(got, want, r.batches[step].Outputs[i].Scored) {
			got.Top, want.Top = got.Top[:min(2, len(got.Top))], want.Top[:min(2, len(want.Top))]
			return fmt.Errorf("output %d is %+v from Wait, and %+v from Trace", i, got, want)
		}
	}
	return nil
}

func sameChoice(a, b device.Choice, scored bool) bool {
	if a.NonFinite || b.NonFinite {
		return a.NonFinite == b.NonFinite && a.ID == b.ID
	}
	same := func(a, b device.Candidate) bool {
		return a.ID == b.ID && distance(a.Logprob, b.Logprob) <= maxReplayError
	}
	return same(a.Candidate, b.Candidate) && slices.EqualFunc(a.Top, b.Top, same) &&
		(!scored || a.Rank == b.Rank && distance(a.Score, b.Score) <= maxReplayError)
}
