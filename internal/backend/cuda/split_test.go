package cuda

import (
	"fmt"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/conformance"
	"github.com/lucid/lucid/internal/verify/modeltest"
)

func splitRanks(t *testing.T, ranks, degree int) backend.Backend {
	return modeltest.SplitCache(sharedRanks(t, ranks, nil), degree)
}

func TestSplitCache(t *testing.T) {
	for _, c := range [][2]int{{2, 2}, {3, 3}, {4, 2}, {4, 4}, {8, 2}, {8, 4}, {8, 8}} {
		t.Run(fmt.Sprint("tp", c[0], "dcp", c[1]), func(t *testing.T) {
			device := splitRanks(t, c[0], c[1])
			t.Run("PicoAnswers", func(t *testing.T) { modeltest.PicoAnswers(t, device) })
			t.Run("PicoScores", func(t *testing.T) { modeltest.PicoScoresBriefly(t, device) })
			t.Run("Tiny", func(t *testing.T) { modeltest.Tiny(t, device) })
			t.Run("TinyOperations", func(t *testing.T) { modeltest.TinyOperations(t, device) })
		})
	}
}

// The lengths reach each way of holding scores: in registers, in two stages, and read again. The last top does not fit in
// shared memory.
func TestSelectionIsExact(t *testing.T) {
	for _, c := range []struct{ degree, topK, length int }{
		{1, 64, 700}, {1, 2048, 20000}, {1, 2048, 70000}, {2, 2048, 40000}, {3, 64, 700}, {8, 2048, 20000}, {2, 4099, 12000},
	} {
		t.Run(fmt.Sprint("dcp", c.degree), func(t *testing.T) {
			modeltest.ExactSelection(t, splitRanks(t, c.degree, c.degree), c.degree, c.topK, c.length)
		})
	}
	for _, c := range []struct{ degree, topK, ratio, length int }{{3, 64, 1, 700}, {4, 2048, 1, 9000}, {2, 2048, 1, 34000}, {2, 2048, 1, 52000}, {3, 16, 4, 701}} {
		t.Run(fmt.Sprint("polled/dcp", c.degree), func(t *testing.T) {
			ranks := sharedRanks(t, c.degree, func(_ int, b *Backend) { b.alwaysFuse = true })
			modeltest.ExactBlockSelection(t, modeltest.SplitCache(ranks, c.degree), c.degree, c.topK, c.ratio, c.length)
		})
	}
	// With blocks of 16, some of 8 stripes have none.
	for _, c := range []struct{ degree, topK, ratio, length int }{{1, 512, 4, 9001}, {3, 16, 4, 701}, {8, 4, 16, 701}} {
		t.Run(fmt.Sprint("blocks/dcp", c.degree), func(t *testing.T) {
			modeltest.ExactBlockSelection(t, splitRanks(t, c.degree, c.degree), c.degree, c.topK, c.ratio, c.length)
		})
	}
}

func TestSplitCacheConforms(t *testing.T) {
	const cases = `^(select/(ties-top-8|32-heads)|sparse/(top-8|top-256|shared-indexer|live)|latent/(mixed|high|decode)|soiled|copies/|step/(drafts|glm/(in-flight|nan))|blocks/(4-r|4-s|32|model/same))`
	t.Run("plain", func(t *testing.T) { conformance.RunMatching(t, splitRanks(t, 3, 3), cases) })
	t.Run("deterministic", func(t *testing.T) {
		conformance.RunMatching(t, modeltest.With(splitRanks(t, 2, 2), func(o *backend.Options) { o.Deterministic = true }), cases)
	})
}

func TestSplitCacheIsDeterministic(t *testing.T) { modeltest.Deterministic(t, splitRanks(t, 2, 2)) }

func TestSplitCacheInEachMode(t *testing.T) {
	for name, change := range map[string]func(*backend.Options){
		"fp8":            func(o *backend.Options) { o.FP8Cache = true },
		"experts in RAM": func(o *backend.Options) { o.Offload = &backend.Offload{All: true, Threads: 2} },
	} {
		t.Run(name, func(t *testing.T) { modeltest.PicoAnswers(t, modeltest.With(splitRanks(t, 2, 2), change)) })
	}
	t.Run("sm_80", func(t *testing.T) {
		t.Setenv(baselineVariable, "1")
		modeltest.PicoAnswers(t, splitRanks(t, 2, 2))
	})
	// On GPUs of their own, kernels wait for the other ranks themselves. A short answer's are small enough to do so on one.
	t.Run("fused waits", func(t *testing.T) {
		modeltest.PicoAnswer(t, modeltest.SplitCache(sharedRanks(t, 2, func(_ int, b *Backend) { b.alwaysFuse = true }), 2), "capital")
	})
}

// Above 16 tokens the bytes that every rank would get cost more than an exchange of cutoffs.
func TestAStepOfManyStreamsSendsEachHeadToOneRank(t *testing.T) {
	share, err := program.Shard(synthModel(t, "glm5,dense=1,moe=0,vocabulary=512").Program.WithCacheDegree(8), 0, 8)
	if err != nil {
		t.Fatal(err)
	}
	c := dryRun(t, share, streamOptions(33, 8192), nil)
	for tokens, want := range map[int]string{1: "to all", 16: "to all", 17: "to one", 32: "to one", 33: "whole lists"} {
		got, records := "whole lists", lowerStep(c, streams(tokens, 5000))
		for i := range records {
			if args := argsAt(records, i, kernels.MergeHeads); args != nil {
				got = []string{"to all", "to one"}[args.Heads.Cutoffs]
			}
		}
		if got != want {
			t.Errorf("a step of %d tokens sends %s, want %s", tokens, got, want)
		}
	}
}
