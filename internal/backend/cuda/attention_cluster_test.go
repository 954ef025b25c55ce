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
	"github.com/lucid/lucid/internal/verify/check"
)

// checkRuns compares each operation with the reference, in steps of so many tokens of one sequence.
func checkRuns(t *testing.T, device *Backend, prog *program.Program, counts ...int) {
	options := backend.Options{MaxPages: 5, Limits: backend.Limits{Tokens: 256, Sequences: 1, Outputs: 8, Context: 5 * program.PageSize}}
	var batches []*backend.Batch
	position := 0
	for _, count := range counts {
		batch := streams(count, 0)
		batch.Sequences, position = []backend.Sequence{backend.NewRun(0, position, count, []int32{4, 2, 0, 1, 3})}, position+count
		batch.Outputs = batch.Outputs[max(count-8, 0):]
		batches = append(batches, batch)
	}
	checkBatches(t, device, prog, options, check.Coverage{}, batches)
}

// A lone token's cluster has a block for each tile of its selection. The second block of heads is not full, and the step of 8 tokens
// has some that select and some that do not.
func TestClustersOfEachSizeMergeAttention(t *testing.T) {
	for members := 2; members <= kernels.MergingMembers; members++ {
		t.Run(fmt.Sprint(members), func(t *testing.T) {
			topK := members * kernels.TileKeys
			prog := synthModel(t, fmt.Sprint("tiny,heads=20,dense=1,moe=0,vocabulary=512,top-k=", topK)).Program
			records, size := lowerStep(dryRun(t, prog, backend.Options{}, nil), loneToken(500)), 0
			for i, r := range records {
				if argsAt(records, i, kernels.AttendLatentCluster) != nil {
					size = r.Grid.X
				}
			}
			if size != members {
				t.Fatalf("a token's cluster has %d blocks", size)
			}
			checkRuns(t, openGPU(t), prog, 5, 1, topK-10, 8, 1, 2)
		})
	}
}

// With few multiprocessors a block of decode attention takes 3 to 10 tiles, so each of its two buffers is filled again.
func TestDecodeAttentionTakesManyTiles(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) {
		device.multiprocessors, device.fewestChained = 3, math.MaxInt
		for _, topK := range []int{270, 1024} {
			checkRuns(t, device, synthModel(t, fmt.Sprint("tiny,heads=12,dense=1,moe=0,vocabulary=512,top-k=", topK)).Program, 250, 1, 40, 1, 2)
		}
	})
}

// Many short streams take blocks of few queries, though their keys are many in all.
func TestManyShortStreamsTakeSmallBlocks(t *testing.T) {
	const count, pages = 32, 5
	prog := synthModel(t, thinFlash).Program
	options := backend.Options{MaxPages: count * pages, Limits: backend.Limits{Tokens: pages * program.PageSize, Sequences: count, Outputs: count, Context: pages * program.PageSize}}
	var batches []*backend.Batch
	decode := streams(count, 0)
	for i := range int32(count) {
		length, table := fewKeys/count+int(i), []int32{i, i + count, i + 2*count, i + 3*count, i + 4*count}
		prompt := streams(length, 0)
		prompt.Sequences, prompt.Outputs = []backend.Sequence{backend.NewRun(int(i), 0, length, table)}, prompt.Outputs[:1]
		batches, decode.Sequences[i] = append(batches, prompt), backend.NewRun(int(i), length, 1, table)
	}
	if !slices.ContainsFunc(lowerStep(dryRun(t, prog, options, nil), streams(count, fewKeys/count)), func(r launch.Record) bool { return r.Kernel == kernels.ID(kernels.AttendLatentDecode) }) {
		t.Fatal("the step takes no attend_latent_decode")
	}
	checkBatches(t, openGPU(t), prog, options, check.Coverage{Rows: 4, Heads: 3, MatrixRows: 16}, append(batches, decode))
}
