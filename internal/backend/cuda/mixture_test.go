package cuda

import (
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/check"
	"github.com/lucid/lucid/internal/verify/conformance"
)

// rankShape has the products of one of GLM-5's eight ranks, and layers of both its types.
const rankShape = "glm5,dense=0,moe=2,heads=8,expert-width=256,experts=48,vocabulary=512"

// streamOptions has room for so many streams, each of up to so many positions.
func streamOptions(count, positions int) backend.Options {
	return backend.Options{MaxPages: count, Limits: backend.Limits{Tokens: count, Sequences: count, Outputs: count, Context: positions}}
}

// streams returns a step in which each of so many sequences decodes a token.
func streams(count, position int) *backend.Batch {
	batch := &backend.Batch{}
	for i := range count {
		batch.Tokens, batch.Outputs = append(batch.Tokens, int32((7*count+37*i)%512)), append(batch.Outputs, backend.Output{Token: i})
		batch.Sequences = append(batch.Sequences, backend.NewRun(i, position, 1, slices.Repeat([]int32{int32(i)}, program.PagesFor(position+1))))
	}
	return batch
}

// checkStreams compares each operation with the reference, in steps of so many streams.
func checkStreams(t *testing.T, device backend.Backend, prog *program.Program, counts ...int) {
	var batches []*backend.Batch
	for _, count := range counts {
		batches = append(batches, streams(count, 0))
	}
	checkBatches(t, device, prog, streamOptions(slices.Max(counts), program.PageSize), check.Coverage{}, batches)
}

// checkBatches compares each operation of some steps with the reference.
func checkBatches(t *testing.T, device backend.Backend, prog *program.Program, options backend.Options, coverage check.Coverage, batches []*backend.Batch) {
	executor, err := device.Compile(prog, options)
	if err != nil {
		t.Fatal(err)
	}
	for _, fault := range conformance.NewMemo(prog).Check(executor, coverage, batches...).Faults {
		t.Error(fault)
	}
	if err := executor.Close(); err != nil {
		t.Error(err)
	}
}

// The conformance suite's experts are too small to give a block more than one job, or a cluster more than two blocks.
func TestFewTokensAtTrueWidths(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) {
		for _, shape := range []string{rankShape, "flash,dense=0,moe=2,experts=12,vocabulary=512", "qwen3.5-35b,moe=1,experts=24,vocabulary=512"} {
			t.Run(shape, func(t *testing.T) { checkStreams(t, device, synthModel(t, shape).Program, 32, 5, 8, 13, 2, 3, 4, 6, 7) })
		}
	})
}

// Experts of one block's width are dealt out whole, so some of a token's are on the other rank, and at times all.
func TestRanksWithWholeExpertsSumTheirMixtures(t *testing.T) {
	ranks := sharedRanks(t, 2, func(_ int, b *Backend) { b.alwaysFuse = true })
	checkStreams(t, ranks, synthModel(t, "tiny,hidden=512,dense=0,moe=3").Program, 8, 5, 6, 5, 9)
}

// An eighth of one of GLM-5's experts is small, and a half is not.
func TestEightStreamsTakeOneMixtureIfExpertsAreSmall(t *testing.T) {
	prog := synthModel(t, "glm5,dense=0,moe=2,experts=16,vocabulary=512").Program
	for ranks, want := range map[int][]string{8: {"multiply_router_parts", "route_from_parts", "gemv_mixture+sum"}, 2: {"gemv", "group_slots", "gemv", "gemm_thin_few", "combine_experts"}} {
		share, err := program.Shard(prog, 0, ranks)
		if err != nil {
			t.Fatal(err)
		}
		var experts []string
		records := lowerStep(dryRun(t, share, backend.Options{}, nil), streams(8, 5000))
		for i, r := range records {
			if r.Op < 0 || !slices.Contains([]program.Site{{Name: "route"}, {Name: "experts"}}, share.Ops[r.Op].Where()) {
				continue
			}
			experts = append(experts, r.Kernel.String())
			if mixture := argsAt(records, i, kernels.GEMVMixture); mixture != nil && mixture.Sum.Outbox.Members > 0 {
				experts[len(experts)-1] += "+sum"
			}
		}
		if !slices.Equal(experts, want) {
			t.Errorf("the experts of one of %d ranks launch %v, want %v", ranks, experts, want)
		}
	}
}
