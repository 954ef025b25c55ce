package modeltest

import (
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/checkpoint"
)

// chunk is the number of tokens in a step of a prompt. It is no multiple of a page or of any tile.
const chunk = 203

func load(t *testing.T, c *checkpoint.Checkpoint) *model.Model {
	t.Helper()
	m, err := model.Load(c)
	must(t, err)
	must(t, c.CheckOverrides())
	return m
}

// A runner steps a few sequences through an executor. A sequence overwrites the pages of the last one in its slot.
type runner struct {
	executor backend.Executor
	pages    [][]int32 // of each slot
}

func newRunner(t *testing.T, device backend.Backend, prog *program.Program, slots, context int) *runner {
	t.Helper()
	limits := backend.Limits{Tokens: chunk, Sequences: slots, Outputs: chunk, Context: context}
	executor, err := device.Compile(prog, backend.Options{Limits: limits})
	must(t, err)
	t.Cleanup(func() { must(t, executor.Close()) })
	r := &runner{executor, make([][]int32, slots)}
	// Pages are dealt out backwards and in turn, so that no sequence has neighbouring ones in order.
	for page := slots*program.PagesFor(context) - 1; page >= 0; page-- {
		r.pages[page%slots] = append(r.pages[page%slots], int32(page))
	}
	return r
}

func (r *runner) step(t *testing.T, batch *backend.Batch) []backend.Choice {
	t.Helper()
	must(t, r.executor.Submit(batch))
	choices, err := r.executor.Wait()
	must(t, err)
	if len(choices) != len(batch.Outputs) {
		t.Fatalf("%d outputs got %d choices", len(batch.Outputs), len(choices))
	}
	for _, choice := range choices {
		if choice.NonFinite {
			t.Fatalf("the step from position %d gave logits that are not finite", batch.Sequences[0].Position)
		}
	}
	return choices
}

// scoreTogether returns the log-probabilities of the texts, giving each step up to count tokens of every one.
func (r *runner) scoreTogether(t *testing.T, texts []text, count int) [][]float64 {
	t.Helper()
	return r.scoreFrom(t, texts, 0, count)
}

// scoreFrom is scoreTogether for texts whose first positions are in the cache already.
func (r *runner) scoreFrom(t *testing.T, texts []text, first, count int) [][]float64 {
	t.Helper()
	logprobs := make([][]float64, len(texts))
	for position := first; ; position += count {
		var batch backend.Batch
		var owners []int
		for slot, text := range texts {
			end := min(position+count, len(text.IDs)-1)
			if end <= position {
				continue
			}
			batch.Sequences = append(batch.Sequences, backend.NewRun(slot, position, end-position, r.pages[slot]))
			for p := position; p < end; p++ {
				batch.Outputs = append(batch.Outputs, backend.Output{Token: len(batch.Tokens), Score: text.IDs[p+1], Scored: true})
				batch.Tokens, owners = append(batch.Tokens, text.IDs[p]), append(owners, slot)
			}
		}
		if owners == nil {
			return logprobs
		}
		for i, choice := range r.step(t, &batch) {
			logprobs[owners[i]] = append(logprobs[owners[i]], float64(choice.Score))
		}
	}
}

// score is scoreTogether for one text after another.
func (r *runner) score(t *testing.T, texts []text, count int) (logprobs [][]float64) {
	t.Helper()
	for i := range texts {
		logprobs = append(logprobs, r.scoreTogether(t, texts[i:i+1], count)...)
	}
	return logprobs
}

// continuation returns the given number of greedy tokens after a prompt.
func (r *runner) continuation(t *testing.T, prompt []int32, length int) (ids []int32) {
	t.Helper()
	for position, pending := 0, prompt; len(ids) < length; {
		count := min(len(pending), chunk)
		batch := backend.Batch{Tokens: pending[:count], Sequences: []backend.Sequence{backend.NewRun(0, position, count, r.pages[0])}}
		if position, pending = position+count, pending[count:]; len(pending) == 0 {
			batch.Outputs, pending = []backend.Output{{Token: count - 1}}, []int32{backend.Sampled(0)}
		}
		for _, choice := range r.step(t, &batch) {
			ids = append(ids, choice.ID)
		}
	}
	return ids
}

func (r *runner) reversePages() {
	for _, pages := range r.pages {
		slices.Reverse(pages)
	}
}
