package doctor

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/accuracy"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/reference"
)

func withRope(rope *device.Rope, change func(*device.Rope)) *device.Rope {
	own := *rope
	own.Frequencies = slices.Clone(rope.Frequencies)
	change(&own)
	return &own
}

// everyStep plants a fault in steps whether they are submitted or traced.
func everyStep(change func(*device.Batch)) []saboteur {
	return []saboteur{{submit: change, trace: change}}
}

func everyOutput(change func(*device.Output)) []saboteur {
	return everyStep(func(b *device.Batch) {
		for i := range b.Outputs {
			change(&b.Outputs[i])
		}
	})
}

func fickle(layer int, name string, when func(batch *device.Batch, traced bool) bool) []saboteur {
	return []saboteur{{fickle: &fickleNorm{layer: layer, name: name, when: when}}}
}

// unlistedFaults are of kinds that no other engine is known to have had.
func unlistedFaults() []fault {
	const operations = "engine.operations"
	asGraph := func(b *device.Batch, traced bool) bool { return !traced && len(b.Tokens) == 1 }
	return []fault{
		{name: "RoPE turns the wrong way", ranks: hidden(at(1, "attention", func(op *device.LatentAttention) {
			op.Rope = withRope(op.Rope, func(r *device.Rope) {
				for i := range r.Frequencies {
					r.Frequencies[i] *= -1
				}
			})
		})), want: []string{operations, "layer 1, operation attention"}},
		{name: "RoPE's slow pairs stand still", subtle: true, ranks: hidden(at(0, "attention", func(op *device.LatentAttention) {
			op.Rope = withRope(op.Rope, func(r *device.Rope) { clear(r.Frequencies[len(r.Frequencies)/2:]) })
		})), want: []string{operations, "layer 0, operation attention", "past top-k"}},
		{name: "a magnitude that RoPE should not have", ranks: hidden(at(0, "attention", func(op *device.LatentAttention) {
			op.Rope = withRope(op.Rope, func(r *device.Rope) { r.Magnitude = 1.37 })
		})), want: []string{operations, "layer 0, operation attention"}},
		{name: "the indexer's norm has its weights for biases", subtle: true, ranks: hidden(at(1, "indexer", func(op *device.Select) {
			op.KeyNorm = &device.LayerNorm{Weight: op.KeyNorm.Weight, Bias: op.KeyNorm.Weight, Epsilon: op.KeyNorm.Epsilon}
		})), want: []string{operations, "layer 1, operation indexer"}},
		{name: "a norm's epsilon of 0.5", subtle: true, ranks: hidden(at(-1, "logits", func(op *device.Project) {
			op.Norm = &device.Norm{Weight: op.Norm.Weight, Epsilon: 0.5}
		})), want: []string{operations, "operation logits"}},
		{name: "a residual overwritten", ranks: hidden(at(1, "attn_output", func(op *device.ProjectAdd) { op.Overwrite = true })),
			want: []string{operations, "layer 1, operation attn_output"}},
		{name: "experts numbered from 1", ranks: hidden(at(1, "experts", func(op *device.Experts) {
			cut := func(m *device.Matrix) *device.Matrix { return corner(m, m.Stack-1, m.Rows, m.Cols) }
			op.First, op.Routed = 1, device.GatedMLP{Gate: cut(op.Routed.Gate), Up: cut(op.Routed.Up), Down: cut(op.Routed.Down)}
		})), want: []string{operations, "layer 1, operation experts"}},
		{name: "groups that the model does not have", subtle: true, ranks: hidden(at(1, "route", func(op *device.Route) {
			op.Groups, op.GroupsKept, op.GroupBest = 2, 1, 2
		})), want: []string{operations, "layer 1, operation route"}},
		{name: "a page's number overflows", subtle: true, ranks: everyStep(func(b *device.Batch) {
			for _, s := range b.Sequences {
				for i := range s.Pages {
					if s.Pages[i] > 99 {
						s.Pages[i] = 1
					}
				}
			}
		}), want: []string{operations, "layer 0, operation"}},
		{name: "a kernel that panics", ranks: []saboteur{{after: func(op int) {
			if op == 3 {
				panic("index out of range")
			}
		}}}, want: []string{operations, "layer 0, operation attention", "index out of range"}},
		{name: "masks ignored", ranks: everyOutput(func(o *device.Output) { o.Allowed = nil }), want: []string{operations, "operation sample"}},
		{name: "logit biases ignored", ranks: everyOutput(func(o *device.Output) { o.Adjustments = nil }), want: []string{operations, "operation sample"}},
		{name: "top-k ignored", ranks: everyOutput(func(o *device.Output) { o.Sampling.TopK = 0 }), want: []string{operations, "operation sample"}},
		{name: "min-p ignored", subtle: true, ranks: everyOutput(func(o *device.Output) { o.Sampling.MinP = 0 }),
			want: []string{operations, "operation sample"}},

		{name: "the scheduler gives requests one page", subtle: true, ranks: []saboteur{{submit: func(b *device.Batch) {
			if !slices.ContainsFunc(b.Outputs, func(o device.Output) bool { return o.Scored }) { // as only an engine's steps are
				for i := range b.Sequences {
					b.Sequences[i].Pages[0] = b.Sequences[0].Pages[0]
				}
			}
		}}}, want: []string{"pairs.concurrent"}},
		{name: "a graph with a wrong first layer", subtle: true, ranks: fickle(0, "ffn", asGraph),
			want: []string{"pairs.decode", "in the engine: layer 0", "first differs in layer 1"}},
		{name: "a graph with wrong last experts", subtle: true, ranks: fickle(1, "experts", asGraph),
			want: []string{"pairs.decode", "in the engine: layer 1", "the same cache"}},
		{name: "a kernel for long steps alone", subtle: true, ranks: fickle(0, "ffn", func(b *device.Batch, _ bool) bool { return len(b.Tokens) > 128 }),
			want: []string{"pairs.long_step", "layer 0, operation ffn"}},
		{name: "a kernel for full batches alone", subtle: true,
			ranks: fickle(1, "attn_query", func(b *device.Batch, _ bool) bool { return len(b.Sequences) > 4 }),
			want:  []string{"pairs.full_batch", "layer 1, operation attn_query"}},
	}
}

func TestFaultsOfOtherArchitecturesAreNamed(t *testing.T) {
	grouped := func(change func(*device.GroupedAttention)) []saboteur { return hidden(at(1, "attention", change)) }
	const attention = "layer 1, operation attention"
	for model, faults := range map[string][]fault{
		"qwen2": {
			{name: "no bias for values", ranks: grouped(func(op *device.GroupedAttention) { op.ValueBias = nil }), want: []string{attention}},
			{name: "one rank has no bias for keys", ranks: append(hidden(nil), grouped(func(op *device.GroupedAttention) { op.KeyBias = nil })...),
				want: []string{attention + ", rank 1"}},
			{name: "positions wrap at 256", ranks: everyStep(func(b *device.Batch) { b.Sequences[0].Position %= 256 }),
				want: []string{"layer 0, operation attention", "wrong in prefill in a long context"}},
		},
		"qwen3": {{name: "head norms exchanged", want: []string{attention},
			ranks: grouped(func(op *device.GroupedAttention) { op.QueryNorm, op.KeyNorm = op.KeyNorm, op.QueryNorm })}},
		"deepseek-v3": {
			{name: "groups ignored", ranks: hidden(at(1, "route", func(op *device.Route) { op.Groups = 0 })), want: []string{"layer 1, operation route"}},
			{name: "groups ranked by their best", ranks: hidden(at(1, "route", func(op *device.Route) { op.GroupBest = 1 })),
				want: []string{"layer 1, operation route"}},
		},
	} {
		fixtures := accuracy.Fixtures(t, model)
		c := open(t, fixtures[len(fixtures)-1].Path)
		architecture, err := c.String("general.architecture")
		must(t, err)
		must(t, c.Override(architecture+".context_length=1024"))
		for _, f := range faults {
			t.Run(f.name, func(t *testing.T) {
				report, err := Examine(t.Context(), c, Options{compile: compileWith(nil, f.ranks...)})
				must(t, err)
				wantFault(t, report, f.want...)
			})
		}
	}
}

// TestGroupsOfExperts has a back end choose from scores that are a little off, among many near-ties, or ignore the groups.
func TestGroupsOfExperts(t *testing.T) {
	const experts, rounding, spread = 32, 0.004, 0.2
	random := rand.New(rand.NewPCG(5, 6))
	judge, caught, swapped := oracle{effort: effort{slack: 1}}, 0, 0
	for trial := range 4000 {
		op := &device.Route{Used: 4, Groups: 8, GroupsKept: 2 + trial%3, GroupBest: 1 + trial%2}
		scores, theirs := make([]float64, experts), make([]float64, experts)
		for i := range scores {
			scores[i] = math.Round(random.Float64()*8) / 8
			theirs[i] = scores[i] + rounding*(2*random.Float64()-1)
		}
		fault := func(chosen []int32) string {
			var f finding
			judge.judgeExperts(&f, &observation{routing: reference.Routing{Experts: chosen}}, op, scores, scores, spread)
			return f.fault
		}
		right, rounded := reference.Contests(op, scores, 0)[0], reference.Contests(op, theirs, 0)[0].Winners
		if problem := fault(rounded); problem != "" {
			t.Fatalf("%+v chose %v from %v: %s", op, rounded, scores, problem)
		}
		if slices.ContainsFunc(rounded, func(e int32) bool { return math.IsInf(right.Scores[e], -1) }) {
			swapped++
		}
		if fault(reference.Contests(&device.Route{Used: op.Used}, scores, 0)[0].Winners) != "" {
			caught++
		}
	}
	if swapped < 400 || caught < 1000 {
		t.Errorf("rounding changed the groups %d times, and ignoring them was caught %d times", swapped, caught)
	}
}
