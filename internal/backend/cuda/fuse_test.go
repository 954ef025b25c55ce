package cuda

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// evenShape gives each of two ranks a share of every operation.
const evenShape = "tiny,hidden=512,heads=8,dense=1,moe=2"

// transcript returns the bits of some steps' choices and, if they are traced, of every operation's rows. A draft stage follows each step.
func transcript(t *testing.T, device backend.Backend, prog *program.Program, options backend.Options, traced bool, steps ...int) (bits []uint32) {
	t.Helper()
	options.Limits = backend.Limits{Tokens: slices.Max(steps), Sequences: 1, Outputs: 1, Context: 512}
	executor, err := device.Compile(prog, options)
	if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if err := executor.Close(); err != nil {
			t.Error(err)
		}
	}()
	keep := func(values ...float32) {
		for _, value := range values {
			bits = append(bits, math.Float32bits(value))
		}
	}
	run := func(batch *backend.Batch) {
		var choices []backend.Choice
		if traced {
			choices, err = executor.Trace(batch, func(op int, taps backend.Taps) error {
				for _, port := range prog.Ops[op].Ports().With(program.Outputs) {
					if port.Kind == program.Activations {
						keep(taps.Values(*port.Buffer)...)
					}
				}
				return nil
			})
		} else if err = executor.Submit(batch); err == nil {
			choices, err = executor.Wait()
		}
		if err != nil || choices[0].NonFinite {
			t.Fatalf("a step of %d tokens gave %+v, %v", len(batch.Tokens), choices, err)
		}
		for _, candidate := range choices[0].Top {
			keep(float32(candidate.ID), candidate.Logprob)
		}
	}
	sequence := backend.Sequence{Pages: []int32{0, 1, 2, 3, 4, 5, 6, 7}}
	for _, sequence.Count = range steps {
		sequence.Settled = sequence.Position + sequence.Count
		batch := &backend.Batch{Sequences: []backend.Sequence{sequence}, Outputs: []backend.Output{{Token: sequence.Count - 1, Top: 8}}}
		for i := range sequence.Count {
			batch.Tokens = append(batch.Tokens, int32((sequence.Position+i)*37%prog.Vocabulary))
		}
		if run(batch); prog.Trunk() < len(prog.Ops) {
			for i := range sequence.Count {
				batch.Hidden = append(batch.Hidden, int32(i))
			}
			run(batch)
		}
		sequence.Position += sequence.Count
	}
	return bits
}

func compareTranscripts(t *testing.T, fused, plain []uint32) {
	t.Helper()
	for i := range plain {
		if fused[i] != plain[i] {
			t.Fatalf("value %d of %d is %v, and %v in plain steps", i, len(plain), math.Float32frombits(fused[i]), math.Float32frombits(plain[i]))
		}
	}
}

// A slice of the rows is summed in other parts than all of them, unless sums are deterministic.
func TestSlicesAndFusedWaitsChangeNoBit(t *testing.T) {
	drafting, err := synthModel(t, evenShape+",mtp=1").WithDrafts()
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		degree         int
		traced, drafts bool
	}{{2, false, false}, {2, true, false}, {1, false, false}, {2, false, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			prog := synthModel(t, evenShape).Program.WithCacheDegree(c.degree)
			if c.drafts {
				prog = drafting.Program.WithCacheDegree(c.degree)
			}
			run := func(change func(int, *Backend)) []uint32 {
				return transcript(t, sharedRanks(t, 2, change), prog, backend.Options{Deterministic: true}, c.traced, 131, 3, 1, 1)
			}
			compareTranscripts(t, run(func(_ int, b *Backend) { b.alwaysFuse = true }), run(func(_ int, b *Backend) { b.unfused = true }))
		})
	}
}

// Only a rank with a GPU to itself has kernels that start early. Its sums take one shot for a token, and two for 8.
func TestALoneRanksFusedStepsChangeNoBit(t *testing.T) {
	share, err := program.Shard(synthModel(t, "tiny,hidden=4096,heads=16,dense=1,moe=2,top-k=160").Program.WithCacheDegree(2), 0, 2)
	if err != nil {
		t.Fatal(err)
	}
	steps := slices.Concat([]int{128, 8, 8, 8, 8, 8}, slices.Repeat([]int{1, 1, 2, 1, 4}, 8))
	fused, plain := openGPU(t), openGPU(t)
	plain.unfused = true
	compareTranscripts(t, transcript(t, fused, share, backend.Options{}, false, steps...), transcript(t, plain, share, backend.Options{}, false, steps...))
}

// A sum of two shots has blocks of 1,024 columns, and here its last is not whole.
func TestALoneRankSumsRowsOfAnyWidth(t *testing.T) {
	share, err := program.Shard(synthModel(t, "tiny,hidden=1280,heads=8,dense=1,moe=0").Program, 0, 2)
	if err != nil {
		t.Fatal(err)
	}
	if bits := transcript(t, openGPU(t), share, backend.Options{}, false, 32); len(bits) == 0 {
		t.Error("the step chose nothing")
	}
}

func TestADecodeStepsSmallLaunchesAreFused(t *testing.T) {
	c := dryRanks(t, synthModel(t, evenShape).Program.WithCacheDegree(2), 2)[0]
	c.backend.fewestChained = math.MaxInt
	batch := &backend.Batch{Tokens: []int32{1}, Sequences: []backend.Sequence{{Position: 5000, Count: 1, Pages: make([]int32, 128)}}, Outputs: []backend.Output{{}}}
	var layer []string
	for _, r := range lowerStep(c, batch) {
		if r.Kind == launch.Kernel && r.Op != launch.NoOp && c.program.Ops[r.Op].Where().Layer == 1 {
			layer = append(layer, r.Kernel.String())
			if slices.ContainsFunc(r.Accesses(), func(a launch.Access) bool { return a.Name == "Sum.State" }) {
				layer[len(layer)-1] += "+sum"
			}
		}
	}
	want := []string{
		"gemv", "gemv", "absorb_and_score", "propose_heads", "merge_heads", "attend_latent_decode", "merge_polled_stripes", "gemv",
		"gemv+sum", "polling_all_reduce+sum", "gemv_narrow", "gemv", "gemv+sum", "polling_all_reduce+sum",
	}
	if !slices.Equal(layer, want) {
		t.Errorf("a layer launches %v, want %v", layer, want)
	}
}

// The copy does not wait for the queries, so only a kernel that has may let it start.
func TestAPromptsQueriesAreCopiedBesideTheScoring(t *testing.T) {
	c := dryRanks(t, synthModel(t, evenShape+",index-heads=32").Program.WithCacheDegree(2), 2)[0]
	batch := &backend.Batch{Tokens: make([]int32, 200), Sequences: []backend.Sequence{{Position: 5000, Count: 200, Pages: make([]int32, 128)}}}
	records, beside := lowerStep(c, batch), 0
	for i, r := range records {
		if argsAt(records, i, kernels.BroadcastBeside) == nil || r.OnCopyStream && r.NoPDL {
			continue
		}
		if beside++; r.OnCopyStream || argsAt(records, i-1, kernels.ScorePromptPositions) == nil {
			t.Errorf("the copy follows %v", records[i-1].Kernel)
		}
	}
	if beside != 3 {
		t.Errorf("%d layers of 3 copy their queries beside the scoring", beside)
	}
}
