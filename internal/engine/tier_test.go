package engine

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/engine/enginetest"
	"github.com/lucid/lucid/internal/engine/kvcache"
)

func TestAnEvictedContextComesBackFromTheHost(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		for hostPages, want := range map[int]CacheUse{0: {RecomputedTokens: 192}, 5: {CachedTokens: 192, HostTokens: 192}, 8: {CachedTokens: 192, HostTokens: 192}} {
			h := newHarness(t, enginetest.Options{Pages: 4, HostPages: hostPages}, withMTP(config, 2))
			request := Task{Prompt: prompt(0, 200), MaxTokens: 20}
			cold := h.run(request)
			h.run(Task{Prompt: prompt(1, 200), MaxTokens: 20})
			if got := h.run(request); got.CacheUse != want || !slices.Equal(ids(got.Tokens), ids(cold.Tokens)) || h.Stats().HostTokens != int64(want.HostTokens) {
				t.Errorf("with %d host pages: %+v and %v, after %v", hostPages, got.CacheUse, ids(got.Tokens), ids(cold.Tokens))
			}
		}
	})
}

func TestAPreemptedRequestComesBackByCopying(t *testing.T) {
	inBothModes(t, func(t *testing.T, config Config) {
		computed := 0
		h := newHarness(t, counting(enginetest.Options{Pages: 8, HostPages: 16}, &computed), config)
		for i := range int32(2) {
			h.submit(Task{Prompt: prompt(i, 130), MaxTokens: 380})
		}
		h.drain()
		s := h.Stats()
		if again := computed - 2*509; s.Preemptions == 0 || s.Tiers[kvcache.Device].CopiedIn == 0 || again > 64*int(s.Preemptions) {
			t.Errorf("%d tokens were computed again: %+v", again, s)
		}
	})
}

func TestAFailedCopyGivesNoAnswer(t *testing.T) {
	h := start(t, enginetest.Options{Pages: 4, HostPages: 8, OnStep: func(batch *backend.Batch) error {
		if slices.ContainsFunc(batch.Copies, func(c backend.Copy) bool { return c.Direction == backend.FromHost }) {
			return errors.New("the bus has failed")
		}
		return nil
	}}, Config{Traits: gpu()})
	for i, first := range []int32{0, 1, 0} {
		got, err := gather(h.submit(Task{Prompt: prompt(first, 200), MaxTokens: 1}))
		if failed := err != nil && strings.Contains(err.Error(), "the bus"); failed != (i == 2) || failed && len(got.Tokens) > 0 {
			t.Errorf("request %d gave %d tokens and %v", i, len(got.Tokens), err)
		}
	}
}

func TestCopiesDoNotAllocate(t *testing.T) {
	for _, hostPages := range []int{20, 80} {
		h := newHarness(t, enginetest.Options{Pages: 24, HostPages: hostPages, Limits: backend.Limits{Context: 1024}}, Config{Traits: gpu()})
		var streams []*Stream
		for i := range int32(4) {
			streams = append(streams, h.submit(Task{Prompt: prompt(i, 3), MaxTokens: 1000}))
		}
		allocations := allocationsIn(func() {
			for range 700 {
				h.turn()
				for _, s := range streams {
					s.generated.tokens = s.generated.tokens[:0]
				}
			}
		})
		if stats := h.Stats(); allocations != nil || stats.Tiers[kvcache.Device].CopiedIn == 0 {
			t.Errorf("allocations in %q, and %+v", allocations, stats)
		}
	}
}
