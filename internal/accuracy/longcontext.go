package accuracy

import (
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/devicetest"
)

// LongContext fills GLM-5's whole context, in steps so large that rows times context passes 2^31, and in pages whose
// offsets pass 2^31 values. It needs a GPU's speed, and about 8 GB on the host and on the device.
func LongContext(t *testing.T, backend device.Backend) {
	skipIfShort(t)
	const context, hugeStep, decoded, firstPage = 202752, 16384, 3, 60000
	program := sensitiveProgram(t, "tiny,dense=1,moe=0,top-k=2048,context=202752")
	ids := randomTokens(program, context)
	// steps gives run each step of the text, and decodes its end.
	steps := func(size, firstPage int, run func(*device.Batch)) {
		pages := make([]int32, device.PagesFor(context))
		for i := range pages {
			pages[i] = int32(firstPage + len(pages) - 1 - i)
		}
		for position := 0; position < context; {
			count := max(min(size, context-decoded-position), 1)
			run(&device.Batch{
				Tokens: ids[position:][:count], Sequences: []device.Sequence{{Position: position, Count: count, Pages: pages}},
				Outputs: []device.Output{{Token: count - 1}},
			})
			position += count
		}
	}
	compile := func(t *testing.T, deterministic bool) device.Executor {
		executor, err := backend.Compile(program, device.Options{
			Limits:   device.Limits{Tokens: hugeStep, Sequences: 1, Outputs: 1, Context: context},
			MaxPages: firstPage + device.PagesFor(context), Deterministic: deterministic,
		})
		must(t, err)
		t.Cleanup(func() { must(t, executor.Close()) })
		return executor
	}

	t.Run("against the reference", func(t *testing.T) {
		checker := devicetest.NewChecker(program, compile(t, false), devicetest.Coverage{Rows: 2, Heads: 1})
		steps(hugeStep, firstPage, func(batch *device.Batch) {
			_, err := checker.Step(batch)
			must(t, err)
		})
		for _, verdict := range checker.Verdicts() {
			if t.Log(verdict); verdict.Failed() {
				t.Fail()
			}
		}
	})
	for _, attention := range []string{"sparse", "dense"} {
		t.Run(attention+" against small chunks", func(t *testing.T) {
			setSparse(program, attention == "sparse")
			r := runner{executor: compile(t, true)}
			want := map[int]device.Candidate{}
			end := func(batch *device.Batch) int { return batch.Sequences[0].Position + batch.Sequences[0].Count }
			steps(512, 0, func(batch *device.Batch) { want[end(batch)] = r.step(t, batch)[0].Candidate })
			steps(hugeStep, firstPage, func(batch *device.Batch) {
				if got := r.step(t, batch)[0].Candidate; got != want[end(batch)] {
					t.Errorf("after %d tokens the choice is %v, and %v in small chunks", end(batch), got, want[end(batch)])
				}
			})
		})
	}
}

func setSparse(program *device.Program, sparse bool) {
	for _, op := range program.Ops {
		if attention, ok := op.(*device.LatentAttention); ok {
			attention.Sparse = sparse
		}
	}
}
