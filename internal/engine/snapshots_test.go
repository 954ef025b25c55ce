package engine

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/engine/enginetest"
	"github.com/lucid/lucid/internal/engine/kvcache"
	"github.com/lucid/lucid/internal/program"
)

func recurrent(slots, hostSlots int) enginetest.Options {
	return enginetest.Options{Slots: slots, HostSlots: hostSlots, Pages: 1000, Vocabulary: 8, Limits: backend.Limits{Tokens: 500, Context: 1 << 14}}
}

func newConversation(seed uint64, toolCalls int) *enginetest.Conversation {
	return &enginetest.Conversation{Random: rand.New(rand.NewPCG(seed, 0)), Vocabulary: 8, ToolCalls: toolCalls, Longest: 200}
}

func randomPrompt(seed uint64, n int) []int32 {
	r, tokens := rand.New(rand.NewPCG(seed, 1)), make([]int32, n)
	for i := range tokens {
		tokens[i] = r.Int32N(8)
	}
	return tokens
}

// talk runs a turn, and returns the tokens that it computed though an earlier one had them.
func (h *harness) talk(c *enginetest.Conversation, answer int) int {
	h.t.Helper()
	request := Task{MaxTokens: answer}
	request.Prompt, request.AfterTool = c.Next()
	shared, got := c.Shared(), h.run(request)
	c.Answer(ids(got.Tokens))
	return shared - got.CachedTokens
}

const mostRecomputed = 256

func TestNoTurnOfAConversationComputesMuchAgain(t *testing.T) {
	for _, toolCalls := range []int{0, 6} {
		for name, config := range map[string]Config{"serial": {Traits: processor(t)}, "overlapped": {Traits: gpu()}, "drafts": withMTP(Config{Traits: gpu()}, 4)} {
			t.Run(fmt.Sprint(toolCalls, " calls, ", name), func(t *testing.T) {
				options := recurrent(4, 0) // the fewest that can do
				options.Misses = 0.3
				h, c := newHarness(t, options, config), newConversation(1, toolCalls)
				h.run(Task{Prompt: randomPrompt(1, 9000), MaxTokens: 70}) // whose snapshots are worth more
				for turn := range 20 {
					if again := h.talk(c, 290+turn); again > mostRecomputed {
						t.Fatalf("turn %d computed %d tokens again", turn, again)
					}
				}
			})
		}
	}
}

func TestAConversationGoesOnFromTheHostAndFromDisk(t *testing.T) {
	config := Config{Traits: gpu()}
	t.Run("host", func(t *testing.T) {
		h, c := newHarness(t, recurrent(4, 8), config), newConversation(1, 3)
		for turn := range 12 {
			if again := h.talk(c, 300); again > mostRecomputed {
				t.Fatalf("turn %d computed %d tokens again", turn, again)
			}
			for i := range 4 { // These take every slot.
				h.submit(Task{Prompt: randomPrompt(uint64(4*turn+i), 20), MaxTokens: 3})
			}
			h.drain()
		}
		if s := h.Stats().Tiers[kvcache.Host].Snapshots; s.Restored != 11 {
			t.Errorf("%+v", s)
		}
	})
	t.Run("disk", func(t *testing.T) {
		disk, c := soundDisk(), newConversation(1, 3)
		for turn := range 12 {
			h := newDiskHarness(t, recurrent(4, 1), config, disk, 4)
			if again := h.talk(c, 300); again > mostRecomputed || h.Stats().Tiers[kvcache.Disk].Snapshots.Restored != min(int64(turn), 1) {
				t.Fatalf("turn %d computed %d tokens again: %+v", turn, again, h.Stats())
			}
			h.settleDisk()
		}
	})
}

func TestSnapshotsThatLaterOnesReplaceLeaveTheDisk(t *testing.T) {
	h, c := newDiskHarness(t, recurrent(8, 1), Config{Traits: gpu()}, soundDisk(), 4), newConversation(1, 100)
	h.scheduler.builder.snapshots.interval = 1 << 20
	for range 10 {
		h.talk(c, 150)
		h.settleDisk()
	}
	// What is left is at the person's message, and at the last prompt's end and its answer's.
	if s := h.Stats().Tiers[kvcache.Disk]; s.Snapshots.Stored < 15 || s.Filled-int(s.CopiedIn) > 3 {
		t.Errorf("%+v", s)
	}
}

func TestASharedPrefixGetsASnapshot(t *testing.T) {
	system := randomPrompt(0, 900)
	ask := func(seed uint64) Task {
		return Task{Prompt: slices.Concat(system, randomPrompt(seed, 100)), MaxTokens: 5}
	}
	inBothModes(t, func(t *testing.T, config Config) {
		h := newHarness(t, recurrent(8, 0), config)
		for seed, want := range []CacheUse{{}, {SnapshotMissTokens: 896}, {CachedTokens: 896}, {CachedTokens: 896}} {
			if got := h.run(ask(uint64(1 + seed))); got.CacheUse != want {
				t.Errorf("request %d of those that come in turn: %+v", seed, got.CacheUse)
			}
		}
		for name, seeds := range map[string][]uint64{"requests": {1, 2, 3, 4}, "choices": {1, 1, 1, 1}} {
			computed := 0
			h = newHarness(t, counting(recurrent(12, 0), &computed), config)
			for _, seed := range seeds {
				h.submit(ask(seed))
			}
			if h.drain(); computed > 896+4*(104+5) {
				t.Errorf("%s that come together computed %d tokens", name, computed)
			}
		}
	})
}

func TestAnAnswerThatComesBackRespeltKeepsItsStart(t *testing.T) {
	for _, same := range []int{100, 470, 830, 990} {
		h, c := newHarness(t, recurrent(16, 0), Config{Traits: gpu()}), newConversation(1, 100)
		for range 8 { // These fill the slots with spares.
			h.talk(c, 400)
		}
		text, _ := c.Next()
		text = append(text, ids(h.run(Task{Prompt: text, MaxTokens: 1000}).Tokens)[:same]...)
		if got := h.run(Task{Prompt: slices.Concat(text, randomPrompt(1, 500)), MaxTokens: 1}); len(text)-got.CachedTokens > mostRecomputed {
			t.Errorf("%d tokens are shared, %d of them the answer's: %+v", len(text), same, got.CacheUse)
		}
	}
}

func TestAnEditFarBackLosesAtMostAnInterval(t *testing.T) {
	h, text := newHarness(t, recurrent(12, 0), Config{Traits: gpu()}), randomPrompt(0, 8000)
	h.run(Task{Prompt: text, MaxTokens: 1})
	got := h.run(Task{Prompt: slices.Concat(text[:5000], randomPrompt(1, 500)), MaxTokens: 1})
	if 5000-got.CachedTokens > leastInterval+2*500 {
		t.Errorf("%+v, and %+v", got.CacheUse, h.Stats())
	}
}

func TestARecurrentRequestKeepsItsProgress(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		computed, options := 0, recurrent(8, 0)
		options.Pages, options.HostPages, options.Limits.Context = 16, 32, 1024
		h := newHarness(t, counting(options, &computed), config)
		for i := range uint64(2) {
			h.submit(Task{Prompt: randomPrompt(i, 130), MaxTokens: 800})
		}
		h.drain()
		if again, s := computed-2*929, h.Stats(); s.Preemptions == 0 || again > 2*program.PageSize*int(s.Preemptions) {
			t.Errorf("%d tokens were computed again after preemption: %+v", again, s)
		}

		computed = 0
		h, request := newHarness(t, counting(recurrent(4, 0), &computed), config), Task{Prompt: randomPrompt(0, 8000), MaxTokens: 1}
		stream := h.submit(request)
		h.turns(12)
		stream.Close()
		h.drain()
		read := computed
		if got := h.run(request); read-got.CachedTokens > 3*500 {
			t.Errorf("%d tokens had been read when it was cancelled, and its retry had %+v", read, got.CacheUse)
		}
	})
}

func TestTooFewSlotsLoseOnlySomeConversations(t *testing.T) {
	const slots, rounds = 12, 8
	for _, count := range []int{8, 10, 12, 16} {
		h, hits := newHarness(t, recurrent(slots, 0), Config{Traits: gpu()}), 0
		h.scheduler.builder.snapshots.interval = 1 << 20
		var all []*enginetest.Conversation
		for i := range count {
			all = append(all, newConversation(uint64(i), 0))
			h.talk(all[i], 600)
		}
		for range rounds {
			for _, c := range all {
				if h.talk(c, 70) <= mostRecomputed {
					hits++
				}
			}
		}
		// The request that runs needs three.
		if least := rounds * min(count, slots-3) * 3 / 4; hits < least {
			t.Errorf("of %d conversations that take turns, %d turns found their snapshot, and %d should", count, hits, least)
		}
	}
}

func TestSnapshotsAreOnlyForTheirScope(t *testing.T) {
	h, request := newHarness(t, recurrent(8, 0), Config{Traits: gpu()}), Task{Prompt: randomPrompt(0, 300), MaxTokens: 1}
	h.run(request)
	if request.Scope = "other"; h.run(request).CacheUse != (CacheUse{}) || h.Stats().Tiers[kvcache.Device].Snapshots.Restored > 0 {
		t.Errorf("%+v", h.Stats())
	}
}

func TestANaNIsTracedFromTheLastSnapshotAndLeavesNone(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		const firstBad = 5*program.PageSize - 1
		computed, options := 0, recurrent(8, 0)
		options.Script = func(history []int32) int32 {
			if len(history) > firstBad {
				return enginetest.NaN
			}
			return 0
		}
		config.Program = &program.Program{}
		h := newHarness(t, counting(options, &computed), config)
		stream := h.submit(Task{Prompt: randomPrompt(0, 100), MaxTokens: 300})
		h.drain()
		_, err := gather(stream)
		if fault, ok := errors.AsType[*NonFiniteError](err); !ok || fault.Position != firstBad || !fault.retried || computed > firstBad+2+program.PageSize {
			t.Errorf("%v, after %d tokens", err, computed)
		}
		// Those at the prompt's end and at the last finite page stay, with a spare between.
		if s := h.Stats().Tiers[kvcache.Device].Snapshots; s.Held != 3 {
			t.Errorf("%+v", s)
		}
	})
}

func TestSnapshotsDoNotAllocate(t *testing.T) {
	h := newHarness(t, recurrent(6, 3), withMTP(Config{Traits: gpu()}, 2))
	var streams []*Stream
	for i := range uint64(4) {
		streams = append(streams, h.submit(Task{Prompt: randomPrompt(i, 100), MaxTokens: 2000}))
	}
	allocations := allocationsIn(func() {
		for range 300 {
			h.turn()
			for _, s := range streams {
				s.generated.tokens = s.generated.tokens[:0]
			}
		}
	})
	if tiers := h.Stats().Tiers; allocations != nil || tiers[kvcache.Host].Snapshots.Stored == 0 {
		t.Errorf("allocations in %q, and %+v", allocations, tiers)
	}
}
