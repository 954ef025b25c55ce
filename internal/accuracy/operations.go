package accuracy

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/devicetest"
	"github.com/lucid/lucid/internal/pico"
	"github.com/lucid/lucid/internal/synth"
)

// TrueSize checks each operation of GLM-5's program, at its true sizes and types, against package reference given
// the same input: over a prompt in two steps, and then in decode. Final logits would prove nothing on random
// weights, where they hardly move when attention is deleted. It takes about 3 GB, and -short skips it.
func TrueSize(t *testing.T, backend device.Backend) {
	skipIfShort(t)
	shape, err := synth.Parse("glm5,dense=1,moe=1,experts=32")
	must(t, err)
	c, err := shape.Open()
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	program := load(t, c).Program

	counts := []int{70, 19, 1, 1}
	ids, random := make([]int32, 70+19+1+1), rand.New(rand.NewPCG(1, 2))
	for i := range ids {
		ids[i] = random.Int32N(int32(program.Vocabulary))
	}
	for _, verdict := range trace(t, backend, program, program, ids, counts, devicetest.Coverage{Rows: 4}) {
		report(t, verdict)
	}
}

// Selection checks each operation of pico-glm5 with a top-k of 8, at lengths on both sides of it, and that an indexer
// with the wrong layout of RoPE is found out. Such a fault shows only in texts longer than the top-k.
func Selection(t *testing.T, backend device.Backend) {
	program := load(t, open(t, pico.Dir(), "glm-dsa.attention.indexer.top_k=8")).Program
	ids, counts := pico.Expected().Score("short 0").IDs[:64], []int{7, 1, 1, 54, 1}
	t.Run("sound", func(t *testing.T) {
		for _, verdict := range trace(t, backend, program, program, ids, counts, devicetest.Coverage{}) {
			report(t, verdict)
		}
	})
	t.Run("flipped RoPE fails", func(t *testing.T) {
		faulty := *program
		faulty.Ops = slices.Clone(program.Ops)
		index := slices.IndexFunc(program.Ops, func(op device.Op) bool { return op.Where() == device.Site{Layer: 2, Name: "indexer"} })
		flipped := *program.Ops[index].(*device.Select)
		flipped.Rope = &device.Rope{Frequencies: flipped.Rope.Frequencies, HalfSplit: true}
		faulty.Ops[index] = &flipped
		verdicts := trace(t, backend, &faulty, program, ids, counts, devicetest.Coverage{})
		t.Log(verdicts[index])
		for _, verdict := range verdicts {
			if verdict.Failed() != (verdict.Op == index) {
				t.Errorf("op %d should fail and no other, but: %v", index, verdict)
			}
		}
	})
}

// trace runs one program over a sequence, in steps of the given numbers of tokens, and judges it as another.
func trace(t *testing.T, backend device.Backend, running, meant *device.Program, ids []int32, counts []int,
	coverage devicetest.Coverage,
) []devicetest.Verdict {
	t.Helper()
	r := newRunner(t, backend, running, 1, len(ids))
	checker := devicetest.NewChecker(meant, r.executor, coverage)
	position := 0
	for _, count := range counts {
		batch := device.Batch{
			Tokens:    ids[position:][:count],
			Sequences: []device.Sequence{{Position: position, Count: count, Pages: r.pages[0]}},
		}
		// Every token is an output, or the last layer's MLP would never see a large batch.
		for token := range count {
			batch.Outputs = append(batch.Outputs, device.Output{Token: token})
		}
		_, err := checker.Step(&batch)
		must(t, err)
		position += count
	}
	return checker.Verdicts()
}

func report(t *testing.T, verdict devicetest.Verdict) {
	t.Helper()
	if verdict.Failed() || verdict.Rows == 0 {
		t.Error(verdict)
	} else {
		t.Log(verdict)
	}
}
