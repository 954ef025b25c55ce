package cuda

import (
	"fmt"
	"math"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// unevenTranscript returns the bits of the choices of sequences of some lengths, in four rounds of steps. A step has a count for each.
func unevenTranscript(t *testing.T, device backend.Backend, prog *program.Program, lengths []int, steps [][]int) (bits []uint32) {
	const pages = 320
	positions := make([]int, len(lengths))
	// A longer step would be cut into slices, but only where launches are fused.
	limits := backend.Limits{Tokens: 128, Sequences: len(lengths), Outputs: 32, Context: pages * program.PageSize}
	compiled, err := device.Compile(prog, backend.Options{MaxPages: pages * len(lengths), Limits: limits})
	if err != nil {
		t.Fatal(err)
	}
	step := func(counts []int, decodes bool) {
		batch := &backend.Batch{}
		for i, count := range counts {
			table := make([]int32, pages)
			for page := range table {
				table[page] = int32(page*len(lengths) + i)
			}
			if count > 0 {
				batch.Sequences = append(batch.Sequences, backend.NewRun(i, positions[i], count, table))
			}
			for range count {
				if decodes {
					batch.Outputs = append(batch.Outputs, backend.Output{Token: len(batch.Tokens), Top: 4})
				}
				batch.Tokens = append(batch.Tokens, int32((positions[i]*positions[i]/7+i)%prog.Vocabulary))
				positions[i]++
			}
		}
		if err := compiled.Submit(batch); err != nil {
			t.Fatal(err)
		}
		choices, err := compiled.Wait()
		if err != nil {
			t.Fatal(err)
		}
		for _, choice := range choices {
			for _, candidate := range choice.Top {
				bits = append(bits, math.Float32bits(candidate.Logprob))
			}
		}
	}
	for i, length := range lengths {
		for positions[i] < length {
			step(append(make([]int, i), min(length-positions[i], limits.Tokens)), false)
		}
	}
	for range 4 {
		for _, counts := range steps {
			step(counts, true)
		}
	}
	if err := compiled.Close(); err != nil {
		t.Error(err)
	}
	return bits
}

// eachIndexer runs a test on a model with each kind of RoPE. The second splits its cache, and its heads do not fill an operand.
func eachIndexer(t *testing.T, test func(t *testing.T, prog *program.Program, degree int)) {
	for _, c := range []struct {
		degree, heads int
		halfSplit     bool
	}{{1, 32, false}, {2, 40, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			prog := synthModel(t, fmt.Sprint("tiny,hidden=512,heads=8,dense=2,moe=0,top-k=160,index-heads=", c.heads)).Program
			for _, op := range prog.Ops {
				if selects, ok := op.(*program.Select); ok {
					selects.Rope.HalfSplit = c.halfSplit
				}
			}
			test(t, prog.WithCacheDegree(c.degree), c.degree)
		})
	}
}

// The sequences are from too short to select to long enough for several runs of keys in a warp.
func TestScoringWhileAbsorbingOrInPairsChangesNoBit(t *testing.T) {
	lengths, steps := []int{3, 157, 700, 20000, 2047}, [][]int{{1, 1, 1, 1, 1}, {0, 0, 0, 1}, {2, 4, 1, 4, 3}, {0, 0, 1}, {1, 1, 1, 28, 1}, {0, 0, 0, 0, 6}, {0, 2}, {0, 0, 0, 4}, {2, 0, 2}}
	eachVariant(t, func(t *testing.T, device *Backend) {
		eachIndexer(t, func(t *testing.T, prog *program.Program, degree int) {
			run := func(unfused bool) []uint32 {
				if degree > 1 {
					return unevenTranscript(t, sharedRanks(t, degree, func(_ int, b *Backend) { b.unfused = unfused }), prog, lengths, steps)
				}
				device.unfused = unfused
				return unevenTranscript(t, device, prog, lengths, steps)
			}
			compareTranscripts(t, run(false), run(true))
		})
	})
}

func TestDecodeStepsScoreWhileTheyAbsorb(t *testing.T) {
	eachIndexer(t, func(t *testing.T, prog *program.Program, degree int) {
		c := dryRanks(t, prog, degree)[0]
		for count, want := range map[int]int{1: 2, 4: 0, 5: 2} {
			launches, records := 0, lowerStep(c, streams(count, 5000))
			for i := range records {
				if argsAt(records, i, kernels.AbsorbAndScore) != nil {
					launches++
				}
			}
			if launches != want {
				t.Errorf("a step of %d streams has %d such launches in two layers, want %d", count, launches, want)
			}
		}
	})
}
