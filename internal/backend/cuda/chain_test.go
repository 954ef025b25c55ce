package cuda

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// chainShape gives one or two ranks products with no padding, which can be chained.
const chainShape = "tiny,hidden=512,heads=4,query-rank=256,value=128,dense=1,moe=2,dense-width=512,expert-width=512,experts=16,used=2,vocabulary=512"

// eachChainedProgram has each family's chains, with the true widths.
func eachChainedProgram(t *testing.T, test func(*testing.T, *program.Program)) {
	for _, c := range []struct {
		shape string
		ranks int
	}{
		{chainShape, 1}, {chainShape, 2}, {"glm5,dense=1,moe=2,experts=16,vocabulary=512", 8}, {"flash,dense=1,moe=2,experts=16,vocabulary=512", 1},
		{"qwen3.5-35b,moe=4,experts=16,vocabulary=512", 1},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			share, err := program.Shard(synthModel(t, c.shape).Program.WithCacheDegree(c.ranks), 0, c.ranks)
			if err != nil {
				t.Fatal(err)
			}
			dry := dryRun(t, share, backend.Options{}, nil)
			if lowerStep(dry, sampleBatches(share)[1]); len(dry.chainer.made.Records) == 0 {
				t.Fatal("a token's step has no chain")
			}
			test(t, share)
		})
	}
}

// Deterministic chains match plain launches. Others match the chains of single operations, which traces check.
func TestChainsChangeNoBit(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) {
		eachChainedProgram(t, func(t *testing.T, prog *program.Program) {
			run := func(deterministic, unfused bool, fewestChained int) []uint32 {
				device.unfused, device.fewestChained = unfused, fewestChained
				return transcript(t, device, prog, backend.Options{Deterministic: deterministic}, false, 5, 1, 1, 2, 1, 100, 100, 100, 1, 1, 1, 3, 4)
			}
			compareTranscripts(t, run(true, false, 0), run(true, false, math.MaxInt))
			compareTranscripts(t, run(false, false, 0), run(false, true, 0))
		})
	})
}

func TestRanksChainsExchangeTheirSums(t *testing.T) {
	prog := synthModel(t, chainShape).Program.WithCacheDegree(2)
	run := func(fewestChained ...int) []uint32 {
		ranks := sharedRanks(t, 2, func(rank int, b *Backend) { b.alwaysFuse, b.fewestChained = true, fewestChained[rank] })
		return transcript(t, ranks, prog, backend.Options{Deterministic: true}, false, 5, 1, 1, 2, 1, 6, 3, 4)
	}
	plain := run(math.MaxInt, math.MaxInt)
	compareTranscripts(t, run(0, 0), plain)
	compareTranscripts(t, run(0, math.MaxInt), plain)
}

// Chains of single operations leave the sums to a kernel of their own.
func TestRanksChainsExchangeABatchsSums(t *testing.T) {
	prog := synthModel(t, chainShape).Program.WithCacheDegree(2)
	run := func(unfused bool) []uint32 {
		ranks := sharedRanks(t, 2, func(_ int, b *Backend) { b.alwaysFuse, b.unfused = true, unfused })
		return transcript(t, ranks, prog, backend.Options{}, false, 5, 2, 1, 6, 3, 4)
	}
	compareTranscripts(t, run(false), run(true))
}

// Steps whose tokens are all outputs are graphs, in which attention's results and the absorbed queries pass as mail. With a split cache a rank that
// runs alone only imitates the selection, and for over 4 tokens it does so differently if it polls.
func TestDecodeStepsMailChangesNoBit(t *testing.T) {
	const rank, flash = "glm5,dense=0,moe=2,experts=64,vocabulary=512", "flash,dense=0,moe=2,experts=8,vocabulary=512"
	eachVariant(t, func(t *testing.T, device *Backend) {
		for _, c := range []struct {
			shape         string
			ranks, degree int
		}{{rank, 8, 8}, {rank, 8, 1}, {flash, 1, 1}} {
			share, err := program.Shard(synthModel(t, c.shape).Program.WithCacheDegree(c.degree), 0, c.ranks)
			if err != nil {
				t.Fatal(err)
			}
			steps := [][]int{{1}, {0, 1}, {0, 0, 1}, {0, 0, 0, 1}, {0, 0, 0, 4}, {1, 1, 1}, {0, 2, 0, 0, 2}}
			if c.degree == 1 {
				steps = append(steps, []int{1, 1, 1, 2, 1})
			}
			run := func(unfused bool) []uint32 {
				device.unfused = unfused
				return unevenTranscript(t, device, share, []int{0, 31, 100, 2200, 2046}, steps)
			}
			t.Run(fmt.Sprint(c), func(t *testing.T) { compareTranscripts(t, run(false), run(true)) })
		}
	})
}

// A chain wants every multiprocessor, so only one of the models has chains. Deterministic sums give both the same bits.
func TestTwoModelsShareAGPU(t *testing.T) {
	prog, steps := synthModel(t, chainShape).Program, slices.Repeat([]int{1}, 200)
	options := backend.Options{MaxPages: 8, Deterministic: true}
	want := transcript(t, openGPU(t), prog, options, false, steps...)
	var both sync.WaitGroup
	for range 2 {
		both.Go(func() {
			t.Run("", func(t *testing.T) {
				compareTranscripts(t, transcript(t, openGPU(t), prog, options, false, steps...), want)
			})
		})
	}
	both.Wait()
}

func TestAChainMultipliesBlocksAsIntegers(t *testing.T) {
	// At worst, one value sets the unit at 2^-13 of itself, and 31 others are rounded to it: 31/12 * 2^-26.
	const width, limit = 6400, 3.9e-8
	eachVariant(t, func(t *testing.T, device *Backend) {
		device.fewestChained = 1
		for _, kind := range []quant.Type{quant.Q4_K, quant.Q5_K, quant.Q6_K, quant.Q8_0} {
			m := randomMatrix(kind, width, 144)
			for name, x := range hardRows(width) {
				if e := relativeError(projectOneToken(t, device, m, x), exactProduct(m, x)); !(e < limit) {
					t.Errorf("%s, %s: NMSE %.1e", kind, name, e)
				}
			}
			for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
				x := normalRow(width, 1)
				x[301] = float32(bad)
				if slices.ContainsFunc(projectOneToken(t, device, m, x), func(y float32) bool { return math.Abs(float64(y)) <= math.MaxFloat32 }) {
					t.Errorf("%s: an activation of %v leaves a finite result", kind, bad)
				}
			}
		}
	})
}

func loneToken(position int) *backend.Batch {
	return &backend.Batch{Tokens: []int32{1}, Sequences: []backend.Sequence{{Position: position, Count: 1, Settled: position + 1, Pages: make([]int32, 128)}}, Outputs: []backend.Output{{}}}
}

// Nothing orders the writes of a chain's blocks.
func TestAChainWritesEachPlaceOnce(t *testing.T) {
	eachChainedProgram(t, func(t *testing.T, prog *program.Program) {
		c := dryRun(t, prog, backend.Options{}, nil)
		checkWriters(t, lowerStep(c, loneToken(0)))
		checkWriters(t, lowerStep(c, streams(4, 0)))
	})
}

func checkWriters(t *testing.T, records []launch.Record) {
	for i := range records {
		chain, writers := chainAt(records, i), map[driver.Address]int{}
		for n := 0; chain != nil && n < len(chain.Stages); n++ {
			s := chain.Stages[n]
			if s.Mail.Values != 0 {
				s.Sink.Values = 0
			}
			for _, place := range []driver.Address{s.Sink.Values, s.Sink.Staged, s.Sink.Squares} {
				if earlier, ok := writers[place]; ok && place != 0 {
					t.Errorf("stages %d and %d of launch %d write the same place", earlier, n, i)
				}
				writers[place] = n
			}
		}
	}
}

func TestAChainStartsBesideAttention(t *testing.T) {
	for shape, ranks := range map[string]int{"glm5,dense=0,moe=3,experts=16,vocabulary=512": 8, "flash,dense=0,moe=3,experts=16,vocabulary=512": 1} {
		share, err := program.Shard(synthModel(t, shape).Program.WithCacheDegree(ranks), 0, ranks)
		if err != nil {
			t.Fatal(err)
		}
		c, layers := dryRun(t, share, backend.Options{}, nil), 0
		records := lowerStep(c, loneToken(5000))
		for i := range records {
			chain, at := argsAt(records, i, kernels.GEMVChain), lastAttention(records[:i], records[i].Op)
			if chain == nil || at < 0 {
				continue
			}
			if free := c.backend.multiprocessors - records[at].Grid.Blocks(); int(max(chain.EndBlocks[0], chain.EndBlocks[1])) > free || chain.Stages[0].Polled == 0 {
				t.Errorf("%s: the first products end at blocks %v, of %d that are free, and polling is %d", shape, chain.EndBlocks[:2], free, chain.Stages[0].Polled)
			}
			if layers++; layers > 1 && decodeAttentionAt(records, at).HoldsNext != 0 {
				t.Errorf("%s: attention %d holds back the chain", shape, layers)
			}
		}
		if layers < 2 {
			t.Errorf("%s: %d chains follow attention", shape, layers)
		}
	}
}

func TestAChainPollsForOrderedAttention(t *testing.T) {
	prog := synthModel(t, "flash,dense=0,moe=2,experts=16,vocabulary=512").Program
	records := lowerStep(dryRun(t, prog, backend.Options{Deterministic: true}, nil), loneToken(5000))
	i := slices.IndexFunc(records, func(r launch.Record) bool { return r.Kernel == kernels.ID(kernels.SumValues) })
	attention, merge, first := argsAt(records, i, kernels.SumValues), argsAt(records, i+1, kernels.MergeAttentionInOrder), &chainAt(records, i+2).Stages[0]
	if first.Polled == 0 || first.In.Staged != attention.Out || first.In.Staged != merge.Out {
		t.Errorf("attention writes to %v and its merge to %v, and the chain reads %v with polling of %d", attention.Out, merge.Out, first.In.Staged, first.Polled)
	}
}

// A layer's chain reaches from its attention's results to the next one's queries. On sm_120 it has room for two tokens.
func TestALayerHasOneChain(t *testing.T) {
	const rank, flash = "glm5,dense=0,moe=3,experts=16,vocabulary=512", "flash,dense=0,moe=3,experts=16,vocabulary=512"
	const selection = " propose_heads merge_heads attend_latent_cluster merge_polled_stripes"
	for _, c := range []struct {
		shape         string
		ranks, tokens int
		change        func(*Backend)
		want          string
	}{
		{rank, 8, 1, nil, "gemv_chain absorb_and_score" + selection},
		{rank, 8, 1, asSM120, "gemv_chain absorb_and_score" + selection},
		{rank, 8, 4, nil, "gemv_chain_batch absorb_queries score_pair_positions" + selection},
		{rank, 8, 2, asSM120, "gemv_chain_batch absorb_queries score_pair_positions" + selection},
		{rank, 8, 6, nil, "gemv_chain_batch absorb_and_score" + selection},
		{flash, 1, 1, nil, "gemv_chain absorb_queries+mail attend_latent_decode merge_attention_few"},
	} {
		share, err := program.Shard(synthModel(t, c.shape).Program.WithCacheDegree(c.ranks), 0, c.ranks)
		if err != nil {
			t.Fatal(err)
		}
		batch := streams(c.tokens, 5000)
		batch.Sequences = []backend.Sequence{backend.NewRun(0, 5000, c.tokens, make([]int32, 128))}
		records := lowerStep(dryRun(t, share, backend.Options{}, c.change), batch)
		var layer []string
		for i, r := range records {
			if chainAt(records, i) != nil && layer != nil {
				break
			} else if layer != nil || chainAt(records, i) != nil {
				layer = append(layer, r.Kernel.String())
			}
			if absorb := argsAt(records, i, kernels.AbsorbQueries); absorb != nil && absorb.Mailed != 0 {
				layer[len(layer)-1] += "+mail"
			}
		}
		if got := strings.Join(layer, " "); got != c.want {
			t.Errorf("%s: a layer of %d tokens launches %s, want %s", c.shape, c.tokens, got, c.want)
		}
	}
}
