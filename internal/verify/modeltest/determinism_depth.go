package modeltest

import (
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/check"
	"github.com/lucid/lucid/internal/verify/conformance"
)

// mostReferenceDepth bounds the reference's time.
const mostReferenceDepth = 4096

// A deepStep has some tokens of the long text, beside so many sequences of one token.
type deepStep struct{ count, others int }

// stepsAround reaches each depth in long steps. It takes small ones of each kind before and after it, and one across it.
func stepsAround(depths []int, longest int) (steps []deepStep) {
	small := []deepStep{{1, 0}, {1, 0}, {2, 0}, {4, 0}, {9, 0}, {1, 1}, {1, 3}, {1, 9}, {70, 2}}
	position, tokens := 0, 0
	for _, step := range small {
		tokens += step.count
	}
	for _, depth := range depths {
		const across = 30
		for start := depth - tokens - across/2; position < start; position += steps[len(steps)-1].count {
			steps = append(steps, deepStep{min(longest, start-position), 1})
		}
		steps = append(append(append(steps, small...), deepStep{across, 0}), small...)
		position += 2*tokens + across
	}
	return steps
}

// DeterministicAtDepth is [Deterministic] around some positions of a long text, such as those where a back end changes how it cuts
// attention's sums. Up to mostReferenceDepth, it also compares the steps with the reference. The shape is that of a synthetic model.
func DeterministicAtDepth(t *testing.T, device backend.Backend, shape string, depths ...int) {
	skipUnlessLong(t, device)
	prog := sensitiveProgram(t, shape)
	executor, batches := sameBitsAround(t, device, prog, depths)
	if optionsOf(device).FP8Cache { // The conformance suite's limits are for a 16-bit cache.
		return
	}
	wantSound(t, conformance.NewMemo(prog).Check(executor, check.Coverage{Rows: 2, Heads: 1, MatrixRows: 16}, batches...))
}

// DeterministicWithSteepScores is [DeterministicAtDepth] with attention's scores so many times as far apart. A late key can then outweigh
// all before it, and most weights underflow. The scores' own rounding is then too large for a comparison with the reference.
func DeterministicWithSteepScores(t *testing.T, device backend.Backend, shape string, factor float32, depths ...int) {
	skipUnlessLong(t, device)
	prog := sensitiveProgram(t, shape)
	for _, op := range prog.Ops {
		switch op := op.(type) {
		case *program.LatentAttention:
			op.Scale *= factor
		case *program.GroupedAttention:
			op.Scale *= factor
		}
	}
	sameBitsAround(t, device, prog, depths)
}

// sameBitsAround compares the steps around some depths with one prompt. It returns those that the reference should check, and what ran them.
func sameBitsAround(t *testing.T, device backend.Backend, prog *program.Program, depths []int) (backend.Executor, []*backend.Batch) {
	const slots, longest = 10, 2000
	context := depths[len(depths)-1] + 200
	pages := program.PagesFor(context)
	ids := randomTokens(prog, context)
	device = With(device, func(o *backend.Options) {
		o.Deterministic, o.Tokens, o.Outputs, o.MaxPages = true, longest+slots, longest, pages+slots
	})
	r, table := newRunner(t, device, prog, slots, context), make([]int32, pages)
	for i := range table {
		table[i] = int32(slots + pages - 1 - i)
	}
	r.pages[0] = table
	want := r.score(t, []text{{IDs: ids}}, longest)[0]

	var batches []*backend.Batch
	position := 0
	for _, step := range stepsAround(depths, longest-1) {
		batch := &backend.Batch{}
		for slot := 1; slot <= step.others; slot++ {
			batch.Sequences, batch.Tokens = append(batch.Sequences, backend.NewRun(slot, 0, 1, []int32{int32(slot)})), append(batch.Tokens, ids[slot])
			if step.count == 1 { // A decode step has an output for each token.
				batch.Outputs = append(batch.Outputs, backend.Output{Token: slot - 1})
			}
		}
		batch.Sequences = append(batch.Sequences, backend.NewRun(0, position, step.count, table))
		for p := position; p < position+step.count; p++ {
			batch.Outputs, batch.Tokens = append(batch.Outputs, backend.Output{Token: len(batch.Tokens), Score: ids[p+1], Scored: true}), append(batch.Tokens, ids[p])
		}
		choices := r.step(t, batch)
		for i, choice := range choices[len(choices)-step.count:] {
			if float64(choice.Score) != want[position+i] {
				t.Errorf("in a step of %+v, token %d has %v, and %v in one prompt", step, position+i, choice.Score, want[position+i])
				break
			}
		}
		if position += step.count; position < mostReferenceDepth+200 {
			batches = append(batches, batch)
		}
	}
	return r.executor, batches
}
