package engine

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/engine/enginetest"
)

func withMTP(config Config, drafts int) Config {
	config.Drafts, config.Program = drafts, enginetest.DraftingProgram()
	return config
}

func TestRightDraftsSaveSteps(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		for name, request := range map[string]Task{
			"greedy":  {},
			"sampled": {Sampling: SamplingParams{Temperature: 1, TopP: 0.9, Seed: 7}}, // a draft has the noise of its draw
			"biased":  {Sampling: SamplingParams{LogitBias: map[int32]float32{9: 1.5}}},
		} {
			for _, drafts := range []int{1, 2, MaxDrafts} {
				const runs = 20
				h := newHarness(t, enginetest.Options{}, withMTP(config, drafts))
				request.Prompt, request.MaxTokens = prompt(0, 50), 1+runs*(1+drafts)
				h.run(request)
				if s := h.Stats(); s.Steps != 1+runs || s.DraftRuns != runs || s.DraftedTokens != int64(runs*drafts) || s.AcceptedTokens != s.DraftedTokens {
					t.Errorf("%s, %d drafts: %+v", name, drafts, s)
				}
			}
		}
	})
}

func TestDraftsAreCheckedUnderMasksAndPenalties(t *testing.T) {
	options := enginetest.Options{Script: func(history []int32) int32 { return int32(len(history) % 32) }}
	for name, test := range map[string]struct {
		request  func() Task
		accepted int64
	}{
		"penalty": {func() Task { return Task{Sampling: SamplingParams{FrequencyPenalty: 0.5, RepetitionPenalty: 1.1}} }, 30},
		"mask":    {func() Task { return Task{Constraint: only(func(told int) int { return (told + 3) % 32 })} }, 30},
		"against": {func() Task { return Task{Constraint: only(func(told int) int { return (told + 4) % 32 })} }, 0},
	} {
		inBubble(t, options, func(t *testing.T, plain *harness) {
			h := newHarness(t, options, withMTP(Config{Traits: gpu()}, 3))
			run := func(h *harness) []int32 {
				request := test.request()
				request.Prompt, request.MaxTokens = prompt(0, 3), 41
				return ids(h.run(request).Tokens)
			}
			if got, want := run(h), run(plain); !slices.Equal(got, want) || h.Stats().AcceptedTokens != test.accepted || h.Stats().DraftedTokens != test.accepted {
				t.Errorf("%s: got %v, want %v; %+v", name, got, want, h.Stats())
			}
		})
	}
}

// With no room for drafts, the MTP block's cache is still filled, and each step is still queued before its tokens are known.
func TestAFullBatchKeepsItsOverlap(t *testing.T) {
	early := 0
	options := enginetest.Options{Limits: backend.Limits{Sequences: 4, Outputs: 4}, OnStep: func(batch *backend.Batch) error {
		if !batch.Drafts() && len(batch.Tokens) == 4 && slices.Max(batch.Tokens) < 0 {
			early++
		}
		return nil
	}}
	h := newHarness(t, options, withMTP(Config{Traits: gpu()}, 2))
	for i, length := range []int{100, 100, 100, 201} {
		h.submit(Task{Prompt: prompt(int32(i), 3), MaxTokens: length})
	}
	if h.drain(); early != 99 || h.Stats().AcceptedTokens < 60 {
		t.Errorf("%d of 99 full steps were queued early, and the last request had %d drafts accepted", early, h.Stats().AcceptedTokens)
	}
}

// A spiller is a device on which a NaN in one row of a run reaches all its rows, as it can through masked attention.
type spiller struct{ *enginetest.Executor }

func (s spiller) Wait() ([]backend.Choice, error) {
	choices, err := s.Executor.Wait()
	if slices.ContainsFunc(choices, func(c backend.Choice) bool { return c.NonFinite }) {
		for i := range choices {
			choices[i].NonFinite = true
		}
	}
	return choices, err
}

func TestANaNFailsARequestOnlyIfItsOwnTokensLeadToIt(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		for _, nanAt := range []int{20, 1000} {
			executor := enginetest.New(enginetest.Options{Misses: 0.3, Script: func(history []int32) int32 {
				if len(history) == nanAt || history[len(history)-1] != 1 { // so after every wrong draft
					return enginetest.NaN
				}
				return 1
			}})
			h := &harness{Engine: newEngine(spiller{executor}, configFor(executor, withMTP(config, 2))), t: t, executor: executor}
			stream := h.submit(Task{Prompt: []int32{1}, MaxTokens: 50})
			h.drain()
			got, err := gather(stream)
			failure, failed := errors.AsType[*NonFiniteError](err)
			if len(got.Tokens) != min(nanAt-1, 50) || failed != (nanAt == 20) || failed && failure.Position != nanAt-1 || h.Stats().DraftRuns == 0 {
				t.Errorf("a NaN after %d tokens: %d were generated, and the error is %v", nanAt, len(got.Tokens), err)
			}
		}
	})
}

func TestLookUpCopiesFromThePrompt(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		config.Program = flash(t).WithoutDrafts().Program
		for _, config.Drafts = range []int{3, AutoDrafts} {
			h := newHarness(t, enginetest.Options{Script: func(history []int32) int32 { return (history[len(history)-1] + 1) % 100 }}, config)
			got := h.run(Task{Prompt: prompt(0, 100), MaxTokens: 100})
			if s := h.Stats(); !slices.Equal(ids(got.Tokens), prompt(0, 100)) || s.Steps > 30 || s.AcceptedTokens != s.DraftedTokens {
				t.Errorf("%d drafts: %v and %+v", config.Drafts, ids(got.Tokens), s)
			}
		}
	})
}

func TestLookUpFindsAnEndingThatOccurredBefore(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	tokens := make([]int32, 0, 2000)
	l, found := newLookup(tokens), 0
	for len(tokens) < cap(tokens) {
		for range min(1+r.IntN(3), cap(tokens)-len(tokens)) {
			tokens = append(tokens, r.Int32N(12))
		}
		occurred := false
		for place := shortestMatch; place < len(tokens); place++ {
			occurred = occurred || slices.Equal(tokens[place-shortestMatch:place], tokens[len(tokens)-shortestMatch:])
		}
		if l.match(tokens) != occurred || occurred && !slices.Equal(tokens[l.from-l.length:l.from], tokens[len(tokens)-l.length:]) {
			t.Fatalf("after %d tokens the match is %d long, before %d", len(tokens), l.length, l.from)
		}
		if occurred {
			found++
		}
	}
	if found < 100 {
		t.Errorf("only %d endings had occurred", found)
	}
	cycle := []int32{9, 1, 2, 1, 2, 1}
	if l = newLookup(cycle); !l.match(cycle) || !slices.Equal(l.follow(nil, cycle, 5), []int32{2, 1, 2, 1, 2}) {
		t.Errorf("a cycle is continued with %v", l.follow(nil, cycle, 5))
	}
}

// TestSamplingKeepsItsDistribution compares how often each continuation is drawn with its probability under the model,
// which comes from scoring it. The drafts are often right and often wrong.
func TestSamplingKeepsItsDistribution(t *testing.T) {
	const vocabulary, length, outcomes, draws = 3, 5, 243, 20_000
	start := []int32{0, 1, 2, 0, 0, 1, 1, 2, 2, 1, 0, 2, 0, 1, 2, 1, 1, 0}
	options := enginetest.Options{Vocabulary: vocabulary, Misses: 0.5, Limits: backend.Limits{Context: 64, Outputs: 64}}
	var expected [outcomes]float64
	scorer := newHarness(t, options, Config{})
	for outcome := range outcomes {
		text := slices.Clone(start)
		for unit := outcomes / vocabulary; unit > 0; unit /= vocabulary {
			text = append(text, int32(outcome/unit%vocabulary))
		}
		expected[outcome] = draws
		for _, token := range scorer.run(Task{Prompt: text, PromptLogprobs: true}).PromptTokens[len(start)-1:] {
			expected[outcome] *= math.Exp(float64(token.Logprob))
		}
	}
	for name, config := range map[string]Config{"MTP": withMTP(Config{Traits: gpu()}, 2), "look-up": {Drafts: 2}} {
		h := newHarness(t, options, config)
		var seen [outcomes]float64
		for seed := range uint64(draws) {
			outcome := 0
			for _, token := range h.run(Task{Prompt: start, MaxTokens: length, Sampling: SamplingParams{Temperature: 1, Seed: seed}}).Tokens {
				outcome = outcome*vocabulary + int(token.ID)
			}
			seen[outcome]++
		}
		chiSquared := 0.0
		for outcome, want := range expected {
			chiSquared += (seen[outcome] - want) * (seen[outcome] - want) / want
		}
		const limit = 316 // which chance exceeds once in a thousand, with 242 degrees of freedom
		s := h.Stats()
		t.Logf("%s: chi-squared is %.0f; %d of %d drafts were accepted", name, chiSquared, s.AcceptedTokens, s.DraftedTokens)
		if chiSquared > limit || min(s.AcceptedTokens, s.DraftedTokens-s.AcceptedTokens) < draws/10 {
			t.Errorf("%s: the draws do not follow the model, or the drafts leave a path untried", name)
		}
	}
}

func TestSpeculationDoesNotAllocate(t *testing.T) {
	for _, config := range []Config{{Traits: gpu(), Drafts: AutoDrafts, Program: flash(t).Program}, {Traits: gpu(), Drafts: 3}} {
		h := newHarness(t, enginetest.Options{Vocabulary: 4, Misses: 0.3, Limits: backend.Limits{Context: 2048, Outputs: 64}}, config)
		var streams []*Stream
		for _, sampling := range []SamplingParams{{}, {Temperature: 1}, {FrequencyPenalty: 0.01}} {
			streams = append(streams, h.submit(Task{Prompt: prompt(0, 3), MaxTokens: 2000, Sampling: sampling}))
		}
		allocations := allocationsIn(func() {
			for range 200 {
				h.turn()
				for _, s := range streams {
					s.generated.tokens = s.generated.tokens[:0]
				}
			}
		})
		if stats := h.Stats(); allocations != nil || stats.Running != 3 || stats.AcceptedTokens == 0 {
			t.Errorf("%d drafts: allocations in %q, and %+v", config.Drafts, allocations, stats)
		}
	}
}
