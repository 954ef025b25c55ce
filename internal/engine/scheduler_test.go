package engine

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/sampler"
	"github.com/lucid/lucid/internal/engine/enginetest"
	"github.com/lucid/lucid/internal/engine/kvcache"
	"github.com/lucid/lucid/internal/program"
)

func TestEndings(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		h := newHarness(t, enginetest.Options{Script: enginetest.Say(201, 202, 203, 204, 205), Limits: backend.Limits{Context: 64}}, config)
		for _, test := range []struct {
			name    string
			request Task
			want    []int32
			finish  FinishReason
		}{
			{"stop token", Task{Prompt: prompt(0, 3), MaxTokens: 9, StopTokens: []int32{202}}, []int32{201, 202}, Stopped},
			{"stop token last", Task{Prompt: prompt(0, 3), MaxTokens: 2, StopTokens: []int32{202}}, []int32{201, 202}, Stopped},
			{"min tokens", Task{Prompt: prompt(0, 3), MaxTokens: 9, MinTokens: 1, StopTokens: []int32{202, 999}}, []int32{201, 202}, Stopped},
			{"under min tokens", Task{
				Prompt: prompt(0, 3), MaxTokens: 9, MinTokens: 2, StopTokens: []int32{7}, Sampling: SamplingParams{LogitBias: map[int32]float32{7: 1e9}},
			}, []int32{201, 202, 7}, Stopped},
			{"max tokens", Task{Prompt: prompt(0, 3), MaxTokens: 3}, []int32{201, 202, 203}, Length},
			{"context", Task{Prompt: prompt(0, 60), MaxTokens: 1 << 30}, []int32{201, 202, 203, 204}, Length},
			{"room for one", Task{Prompt: prompt(0, 63), MaxTokens: 5}, []int32{201}, Length},
			{"nothing", Task{Prompt: prompt(0, 64)}, nil, Length},
			{"tiny temperature", Task{Prompt: prompt(0, 3), MaxTokens: 1, Sampling: SamplingParams{Temperature: 1e-7}}, []int32{201}, Length},
			{"bias", Task{Prompt: prompt(0, 3), MaxTokens: 2, Sampling: SamplingParams{LogitBias: map[int32]float32{7: 100}}}, []int32{7, 7}, Length},
		} {
			if got := h.run(test.request); !slices.Equal(ids(got.Tokens), test.want) || got.Finish != test.finish {
				t.Errorf("%s: got %v and finish %d, want %v and %d", test.name, ids(got.Tokens), got.Finish, test.want, test.finish)
			}
		}
	})
}

func TestSeeds(t *testing.T) {
	h := newHarness(t, enginetest.Options{}, Config{})
	draw := func(seed uint64) []int32 {
		// At this temperature only the noise chooses.
		return ids(h.run(Task{Prompt: prompt(0, 3), MaxTokens: 40, Sampling: SamplingParams{Temperature: 1e4, Seed: seed}}).Tokens)
	}
	first, next := draw(1), draw(2)
	if !slices.Equal(first, draw(1)) {
		t.Error("one seed gave two answers")
	}
	if distinct := len(slices.Compact(slices.Sorted(slices.Values(slices.Concat(first, next))))); distinct < 60 {
		t.Errorf("positions or neighbouring seeds share their noise: %v and %v", first, next)
	}
}

func TestStepsOverlapUnlessPenaltiesNeedTheLastToken(t *testing.T) {
	for _, test := range []struct {
		sampling SamplingParams
		want     int
	}{{SamplingParams{}, 9}, {SamplingParams{LogitBias: map[int32]float32{1: 1}}, 9}, {SamplingParams{PresencePenalty: 1}, 0}} {
		early := 0
		h := newHarness(t, enginetest.Options{OnStep: func(batch *backend.Batch) error {
			if batch.Tokens[0] < 0 {
				early++
			}
			return nil
		}}, Config{Traits: gpu()})
		h.run(Task{Prompt: prompt(0, 3), MaxTokens: 10, Sampling: test.sampling})
		if early != test.want || h.executor.Steps() != 10 {
			t.Errorf("%+v: %d of %d steps were queued early, want %d of 10", test.sampling, early, h.executor.Steps(), test.want)
		}
	}
}

func TestALongPromptHoldsUpNobody(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		config.Traits.PrefillBesideDecode = 16
		h := newHarness(t, enginetest.Options{OnStep: func(batch *backend.Batch) error {
			if batch.Sequences[0].Count != 1 || len(batch.Tokens) > 1+16 {
				return errors.New("a step left out the decoding stream, or had too much prompt")
			}
			return nil
		}}, config)
		h.submit(Task{Prompt: prompt(0, 1), MaxTokens: 200})
		h.turns(2)
		longest := h.submit(Task{Prompt: prompt(1, 400), MaxTokens: 1})
		// Short prompts never stop coming. Each is answered at once, and the long one still gets half of every step.
		for i := 0; longest.ctx.Err() == nil; i++ {
			short := h.submit(Task{Prompt: prompt(2, 16), MaxTokens: 1})
			if h.turns(3); short.ctx.Err() == nil {
				t.Fatal("a short prompt waited for the long one")
			}
			if 3*i > 400/8 {
				t.Fatal("the long prompt starves")
			}
		}
	})
}

func TestShortPromptsCannotStarveALongOne(t *testing.T) {
	h := newHarness(t, enginetest.Options{}, Config{})
	longest := h.submit(Task{Prompt: prompt(0, 320), MaxTokens: 1})
	for range 320 / 32 {
		h.submit(Task{Prompt: prompt(1, 60), MaxTokens: 1})
		h.submit(Task{Prompt: prompt(2, 60), MaxTokens: 1})
		h.turn()
	}
	if longest.ctx.Err() == nil {
		t.Error("the oldest prompt got less than half of each step")
	}
}

func TestTheNextTurnReusesPromptAndAnswer(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		computed := 0
		h := newHarness(t, counting(enginetest.Options{}, &computed), config)
		answer := h.run(Task{Prompt: prompt(0, 100), MaxTokens: 100})
		computed = 0
		next := h.run(Task{Prompt: slices.Concat(prompt(0, 100), ids(answer.Tokens), prompt(5, 10)), MaxTokens: 1})
		if next.CachedTokens != 192 || computed != 210-192 {
			t.Errorf("%d tokens were cached and %d computed, want 192 and 18", next.CachedTokens, computed)
		}
		if got := h.run(Task{Prompt: prompt(0, 64), MaxTokens: 1}).CachedTokens; got != 0 {
			t.Errorf("%d tokens were cached, but the last is needed for its logits", got)
		}
		if got := h.run(Task{Prompt: prompt(0, 100), PromptLogprobs: true}); got.CachedTokens != 0 || len(got.PromptTokens) != 99 {
			t.Errorf("a scored prompt had %d cached tokens and %d scores", got.CachedTokens, len(got.PromptTokens))
		}
		want := Stats{
			Pages: 64, PagesCached: 3, Tiers: [kvcache.Tiers]kvcache.TierStats{{Pages: 64, Filled: 3, PageBytes: enginetest.PageBytes}, {PageBytes: enginetest.PageBytes}}, Steps: int64(h.executor.Steps()),
			PromptTokens: 100 + 210 + 64 + 100, CachedTokens: 192, PrefillTokens: 100 + 18 + 64 + 99, GeneratedTokens: 102, Finished: 4,
		}
		if got := h.Stats(); got != want {
			t.Errorf("the statistics are\n%+v, want\n%+v", got, want)
		}
	})
}

func TestRequestsThatArriveTogetherComputeTheirPromptOnce(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		computed := 0
		h := newHarness(t, counting(enginetest.Options{Limits: backend.Limits{Tokens: 100}}, &computed), config)
		for range 4 {
			h.submit(Task{Prompt: prompt(0, 330), MaxTokens: 1})
		}
		if h.drain(); computed != 330+3*10 {
			t.Errorf("%d tokens were computed, want 360", computed)
		}
	})
}

func TestScopesShareNothing(t *testing.T) {
	computed := 0
	h := newHarness(t, counting(enginetest.Options{}, &computed), Config{})
	request := func(scope string) Task { return Task{Prompt: prompt(0, 130), MaxTokens: 1, Scope: scope} }
	h.submit(request("a"))
	h.submit(request("b"))
	if h.drain(); computed != 2*130 {
		t.Errorf("two scopes computed %d tokens together", computed)
	}
	for scope, want := range map[string]int{"a": 128, "b": 128, "": 0} {
		if got := h.run(request(scope)).CachedTokens; got != want {
			t.Errorf("scope %q found %d tokens, want %d", scope, got, want)
		}
	}
}

func TestWaitingChoicesShareTheirLists(t *testing.T) {
	const size = 1 << 16
	h := newHarness(t, enginetest.Options{Limits: backend.Limits{Sequences: 1, Context: 2 * size}, Vocabulary: size}, Config{Drafts: 2})
	request := Task{Prompt: prompt(0, size), MaxTokens: size, MinTokens: 1, StopTokens: prompt(0, size)}
	request.Sampling = SamplingParams{RepetitionPenalty: 2, LogitBias: map[int32]float32{}}
	for id := range int32(size) {
		request.Sampling.LogitBias[id] = 1
	}
	choices := slices.Repeat([]Task{request}, 128)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := h.SubmitChoices(t.Context(), choices)
	if runtime.ReadMemStats(&after); err != nil || after.TotalAlloc-before.TotalAlloc > 128*4096 {
		t.Errorf("128 choices took %d bytes, and gave %v", after.TotalAlloc-before.TotalAlloc, err)
	}
	choices[1].Prompt = []int32{size}
	if _, err := h.SubmitChoices(t.Context(), choices); err == nil || h.Stats().Waiting != 128 {
		t.Errorf("a bad second choice gave %v, and left %d waiting", err, h.Stats().Waiting)
	}
}

func TestAFullCacheDelaysRequestsAndFailsNone(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		options := enginetest.Options{Limits: backend.Limits{Tokens: 512, Context: 2048}, Pages: 2048 / program.PageSize}
		crowded, roomy := newHarness(t, options, config), newHarness(t, options, config)
		request := func(i int) Task { return Task{Prompt: prompt(int32(i), 700), MaxTokens: 400} }
		var streams []*Stream
		for i := range 4 {
			streams = append(streams, crowded.submit(request(i)))
		}
		if crowded.drain(); crowded.Stats().Preemptions == 0 {
			t.Error("nothing was preempted")
		}
		for i, stream := range streams {
			if got, err := gather(stream); err != nil || !slices.Equal(ids(got.Tokens), ids(roomy.run(request(i)).Tokens)) {
				t.Errorf("request %d differs from its run alone; its error is %v", i, err)
			}
		}
	})
}

func TestCancellationTakesNoFurtherStep(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		for phase, turns := range map[string]int{"queued": 0, "prefill": 2, "decode": 12} {
			h := newHarness(t, enginetest.Options{Limits: backend.Limits{Sequences: 1}}, config)
			ctx, cancel := context.WithCancel(t.Context())
			stream, err := h.Submit(ctx, Task{Prompt: prompt(0, 300), MaxTokens: 200})
			if err != nil {
				t.Fatal(err)
			}
			h.turns(turns)
			cancel()
			steps := h.executor.Steps()
			h.run(Task{Prompt: prompt(1, 5), MaxTokens: 1})
			if _, err := gather(stream); !errors.Is(err, context.Canceled) || h.executor.Steps() != steps+1 || h.Stats().Cancelled != 1 {
				t.Errorf("%s: the error is %v, and the next request ended after %d steps", phase, err, h.executor.Steps()-steps)
			}
		}
	})
}

func TestACancelledRequestLeavesTheQueueWhileOthersRun(t *testing.T) {
	h := newHarness(t, enginetest.Options{Limits: backend.Limits{Sequences: 1}}, Config{MaxQueue: 1})
	request := Task{Prompt: prompt(0, 5), MaxTokens: 200}
	h.submit(request)
	h.turn()
	queued := h.submit(request)
	h.turn()
	if _, err := h.Submit(t.Context(), request); !errors.Is(err, ErrQueueFull) {
		t.Fatalf("a full queue gave %v", err)
	}
	queued.Close()
	h.turn()
	h.submit(request)
}

func TestNonFiniteLogitsFailOnlyTheirRequest(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		broken := true
		h := newHarness(t, enginetest.Options{Limits: backend.Limits{Tokens: 256}, Script: func(history []int32) int32 {
			if broken && history[0] == 13 {
				return enginetest.NaN
			}
			return 1
		}}, config)
		healthy := h.submit(Task{Prompt: prompt(0, 5), MaxTokens: 20})
		request := Task{Prompt: prompt(13, 200), MaxTokens: 20}
		failing := h.submit(request)
		h.drain()
		got, err := gather(failing)
		if nonFinite, ok := errors.AsType[*NonFiniteError](err); !ok || nonFinite.Position != 199 || len(got.Tokens) > 0 {
			t.Errorf("the failing request gave %d tokens and %v", len(got.Tokens), err)
		}
		if got, err := gather(healthy); err != nil || len(got.Tokens) != 20 {
			t.Errorf("the healthy request gave %d tokens and %v", len(got.Tokens), err)
		}
		broken = false
		if cached := h.run(request).CachedTokens; cached != 0 {
			t.Errorf("%d tokens of the failed request were in the prefix cache", cached)
		}
	})
}

func TestTheLoopDoesNotAllocate(t *testing.T) {
	for _, penalty := range []float32{0, 1} {
		h := newHarness(t, enginetest.Options{Limits: backend.Limits{Context: 1024}}, Config{Traits: gpu()})
		var streams []*Stream
		for i, sampling := range []SamplingParams{{}, {Temperature: 1, TopP: 0.9}, {LogitBias: map[int32]float32{1: 1}}, {FrequencyPenalty: penalty}} {
			streams = append(streams, h.submit(Task{Prompt: prompt(int32(i), 3), MaxTokens: 1000, TopLogprobs: i, Sampling: sampling}))
		}
		// One run of many turns, so that a rare allocation is not rounded away. They cross several pages.
		allocations := allocationsIn(func() {
			for range 400 {
				h.turn()
				for _, s := range streams { // as a reader that keeps up would, but without its copy
					s.generated.tokens, s.generated.tops = s.generated.tokens[:0], s.generated.tops[:0]
				}
			}
		})
		if stats := h.Stats(); allocations != nil || stats.Running != 4 {
			t.Errorf("with a penalty of %v: allocations in %q, and %+v", penalty, allocations, stats)
		}
	}
}

func TestAPanicInOneRequestsStateFailsOnlyThatRequest(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		config.Drafts = 2
		for name, spoil := range map[string]func(*sequence){
			"recording a token":  func(s *sequence) { s.adjuster = &sampler.Adjuster{} },
			"looking for drafts": func(s *sequence) { s.lookup.latest = nil },
		} {
			h := newHarness(t, enginetest.Options{}, config)
			broken, healthy := h.submit(Task{Prompt: prompt(0, 9), MaxTokens: 20}), h.submit(Task{Prompt: prompt(1, 9), MaxTokens: 20})
			h.turns(3)
			spoil(h.scheduler.queues.running[0])
			h.drain()
			_, failure := gather(broken)
			got, err := gather(healthy)
			if _, ok := errors.AsType[*PanicError](failure); !ok || err != nil || len(got.Tokens) != 20 {
				t.Errorf("%s: the error is %v, beside %d tokens and %v", name, failure, len(got.Tokens), err)
			}
		}
	})
}
