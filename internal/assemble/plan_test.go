package assemble

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/measure/synth"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/program"
)

const gib = 1 << 30

func headersOf(t *testing.T, text string) *model.Model {
	t.Helper()
	shape, err := synth.Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	recipe, err := shape.Model()
	if err != nil {
		t.Fatal(err)
	}
	c, err := recipe.OpenHeaders()
	if err != nil {
		t.Skipf("the system does not give so many addresses: %v", err)
	}
	t.Cleanup(func() { _ = c.Close() })
	m, err := model.Load(c)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func planFor(t *testing.T, m *model.Model, options Options, count, memory int) *Plan {
	t.Helper()
	p, err := NewPlan(m, options, slices.Repeat([]int{memory}, count))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestGLM5FitsOnEightLargeGPUs(t *testing.T) {
	m := headersOf(t, "glm5")
	p := planFor(t, m, Options{CacheDegree: 1}, 8, 96*gib)
	if p.Err() != nil || p.Context != 202752 || p.Cures() != nil {
		t.Errorf("the context is %d, the error %v and the cures %v", p.Context, p.Err(), p.Cures())
	}
	const tokenBytes = 78 * 2 * (576 + 128)
	for rank, r := range p.Ranks {
		left, eighth := r.Usable-r.Weights-r.Scratch-r.Cache, int(m.Footprint.WeightBytes/8)
		// Replicated matrices add between 2 and 3 GB.
		if r.Cache != p.CacheTokens*tokenBytes || left < 0 || left >= r.PageBytes || r.Weights < eighth+15e8 || r.Weights > eighth+3e9 {
			t.Errorf("rank %d has %+v and a cache of %d, of %d", rank, r.Memory, r.Cache, r.Usable)
		}
	}
}

func TestEveryCureFits(t *testing.T) {
	m, tried := headersOf(t, "flash,moe=11"), map[string]bool{}
	for _, memory := range []int{3 * gib, 4 * gib, 5 * gib, 6 * gib, 7 * gib} {
		for _, context := range []int{0, 150000} {
			p := planFor(t, m, Options{Context: context, TensorParallel: 2}, 16, memory)
			if p.Short > 0 && len(p.Cures()) == 0 && memory > 4*gib || p.Fits != (p.Err() == nil) {
				t.Errorf("%d bytes lack %d, with the cures %v and the error %v", memory, p.Short, p.Cures(), p.Err())
			}
			for _, cure := range p.Cures() {
				options := p.options
				for flag := range slices.Chunk(strings.Fields(cure.Flags), 2) {
					number, _ := strconv.ParseFloat(flag[1], 64)
					switch tried[flag[0]] = true; flag[0] {
					case "--tp":
						options.TensorParallel = int(number)
					case "--ctx":
						options.Context = int(number)
					case "--gpu-memory-utilization":
						options.MemoryShare = number
					case "--kv-cache-dtype":
						options.FP8Cache = true
					}
				}
				if cured := planFor(t, m, options, 16, memory); !cured.Fits || cured.Context != cure.Context {
					t.Errorf("%+v on GPUs of %d bytes gives a context of %d", cure, memory, cured.Context)
				}
			}
		}
	}
	if !tried["--tp"] || !tried["--ctx"] || !tried["--kv-cache-dtype"] {
		t.Errorf("only %v were offered", tried)
	}
}

func TestRanksOnGPUs(t *testing.T) {
	t.Setenv("LUCID_CUDA_SHARE", "")
	m := headersOf(t, "flash") // 16.7 GiB of weights, and 10.2 of cache for a whole context
	for _, c := range []struct {
		gpus, memory, tp, context int
		want                      string
	}{
		{8, 80, 0, 0, "1"},
		{8, 24, 0, 0, "4"},
		{8, 24, 0, 8192, "1"},
		{1, 24, 0, 0, "1"},
		{2, 16, 0, 0, "2"},
		{8, 80, 8, 0, "8"},
		{2, 80, 4, 0, "4 ranks need a GPU each, and this host has 2 GPUs"},
		{2, 16, 1, 0, "--tp 2"},
		{1, 24, 0, 200000, "--ctx"},
	} {
		count, err := countGPURanks(m, Options{Context: c.context}, slices.Repeat([]int{c.memory * gib}, c.gpus), c.tp, true)
		if err == nil && strconv.Itoa(count) != c.want || err != nil && (len(c.want) == 1 || !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%+v gave %d and %v", c, count, err)
		}
	}
	t.Setenv("LUCID_CUDA_SHARE", "1")
	if count, err := countGPURanks(m, Options{}, []int{80 * gib}, 8, true); count != 8 || err != nil {
		t.Errorf("sharing gave %d and %v", count, err)
	}
}

// Whole, this matrix would be about a third of what a rank reads for a draft.
func TestRanksShareTheMTPBlocksProjection(t *testing.T) {
	m, err := headersOf(t, "glm5,mtp=1").WithDrafts()
	succeed(t, err)
	for rank := range 8 {
		share, err := program.Shard(m.Program, rank, 8)
		succeed(t, err)
		i := slices.IndexFunc(share.Ops, func(op program.Op) bool { return op.Where().Name == "recall" })
		load, join := share.Ops[i].(*program.LoadHidden), share.Ops[i+1].(*program.ProjectAdd)
		if want := (program.Span{Start: 1536 * rank, End: 1536 * (rank + 1)}); load.Columns != want || join.Matrix.Cols != want.Len() {
			t.Errorf("rank %d makes the columns %v, and multiplies %d", rank, load.Columns, join.Matrix.Cols)
		}
	}
}

func TestGLM5TakesAllEightGPUsAndSplitsItsCache(t *testing.T) {
	m, err := headersOf(t, "glm5,mtp=1").WithDrafts()
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		options             Options
		gpus, memory        int
		tp, degree, atLeast int
	}{
		{Options{CacheDegree: 8}, 8, 80, 8, 8, 1_200_000},
		{Options{NVLink: true}, 8, 80, 8, 8, 1_200_000},
		{Options{Context: 100 << 10}, 8, 96, 8, 4, 1_100_000},
		{Options{}, 10, 96, 8, 4, 1_100_000},
		{Options{}, 7, 96, 6, 3, 200_000}, // None that fits cuts evenly, and 7 could not split the cache.
	} {
		p, err := DefaultPlan(m, c.options, slices.Repeat([]int{c.memory * gib}, c.gpus))
		if err != nil {
			t.Fatal(err)
		}
		if len(p.Ranks) != c.tp || p.CacheDegree != c.degree || p.CacheTokens < c.atLeast {
			t.Errorf("%+v gives --tp %d --dcp %d and %d tokens", c, len(p.Ranks), p.CacheDegree, p.CacheTokens)
		}
	}
	for _, cure := range planFor(t, m, Options{CacheDegree: 1}, 8, 80*gib).Cures() {
		if strings.Contains(cure.Flags, "--tp") {
			t.Errorf("8 GPUs are all in use, and the advice is %s", cure.Flags)
		}
	}
}

func TestAGroupStaysOnOneHost(t *testing.T) {
	prog := headersOf(t, "glm5,moe=1").Program
	for hosts, want := range map[string]int{"a a a a a a a a": 8, "a a a a b b b b": 4, "a a b b c c d d": 2, "a b a b a b a b": 1, "a a a a a a b b": 2} {
		options := Options{NVLink: true, hostRanks: processesOnAHost(strings.Fields(hosts))}
		if split, _, err := splitCache(prog, options, backend.CUDA, 8); err != nil || split.CacheDegree != want {
			t.Errorf("on the hosts %s the degree is %d (%v), want %d", hosts, split.CacheDegree, err, want)
		}
	}
}
