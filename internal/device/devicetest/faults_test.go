package devicetest

import (
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cpu"
)

// faulty is the CPU back end with a fault planted in it. Each field that is set alters what passes through.
type faulty struct {
	device.Backend
	op        func(device.Op)
	batch     func(*device.Batch) // of Trace
	values    func(op device.Op, rows int, values []float32)
	selection func(row int, positions []int32)
	experts   func([]int32)
	choice    func(*device.Choice)
	executor  func(device.Executor) device.Executor
}

func (f faulty) Compile(program *device.Program, options device.Options) (device.Executor, error) {
	altered := *program
	altered.Ops = nil
	for _, op := range program.Ops {
		clone := reflect.New(reflect.TypeOf(op).Elem())
		clone.Elem().Set(reflect.ValueOf(op).Elem())
		altered.Add(clone.Interface().(device.Op))
		if f.op != nil {
			f.op(altered.Ops[len(altered.Ops)-1])
		}
	}
	executor, err := f.Backend.Compile(&altered, options)
	if err != nil {
		return nil, err
	}
	if f.executor != nil {
		executor = f.executor(executor)
	}
	return faultyExecutor{executor, f, &altered}, nil
}

type faultyExecutor struct {
	device.Executor
	fault   faulty
	program *device.Program
}

func (e faultyExecutor) Trace(batch *device.Batch, visit func(int, device.Taps) error) ([]device.Choice, error) {
	if batch = cloneBatch(batch); e.fault.batch != nil {
		e.fault.batch(batch)
	}
	choices, err := e.Executor.Trace(batch, func(op int, taps device.Taps) error {
		return visit(op, faultyTaps{taps, e.fault, e.program.Ops[op], len(batch.Tokens)})
	})
	for i := 0; e.fault.choice != nil && i < len(choices); i++ {
		e.fault.choice(&choices[i])
	}
	return choices, err
}

type faultyTaps struct {
	device.Taps
	fault faulty
	op    device.Op
	rows  int
}

func (t faultyTaps) Values(buffer device.Buffer) []float32 {
	values := t.Taps.Values(buffer)
	if t.fault.values != nil {
		t.fault.values(t.op, t.rows, values)
	}
	return values
}

func (t faultyTaps) Selection() [][]int32 {
	selection := t.Taps.Selection()
	for row := 0; t.fault.selection != nil && row < len(selection); row++ {
		t.fault.selection(row, selection[row])
	}
	return selection
}

func (t faultyTaps) Routing() ([]int32, []float32) {
	experts, weights := t.Taps.Routing()
	if t.fault.experts != nil {
		t.fault.experts(experts)
	}
	return experts, weights
}

// in alters the operations of one kind.
func in[T device.Op](alter func(T)) faulty {
	return faulty{op: func(op device.Op) {
		if op, ok := op.(T); ok {
			alter(op)
		}
	}}
}

func inOutputs(alter func(*device.Output)) faulty {
	return faulty{batch: func(batch *device.Batch) {
		for i := range batch.Outputs {
			alter(&batch.Outputs[i])
		}
	}}
}

// inProducts alters what Project writes in steps of the given size.
func inProducts(tokens int, alter func(values []float32)) faulty {
	return faulty{values: func(op device.Op, rows int, values []float32) {
		if is[*device.Project](op) && rows == tokens {
			alter(values)
		}
	}}
}

func flipped(r *device.Rope) *device.Rope {
	return &device.Rope{Frequencies: r.Frequencies, HalfSplit: !r.HalfSplit}
}

// withoutLastRow returns a copy of a matrix whose last row is zeros.
func withoutLastRow(m *device.Matrix) *device.Matrix {
	altered := *m
	altered.Data = slices.Clone(m.Data)
	clear(altered.Row(m.Stack-1, m.Rows-1))
	return &altered
}

// submitter replaces an executor's Submit.
type submitter struct {
	device.Executor
	submit func(*device.Batch) error
}

func (s submitter) Submit(batch *device.Batch) error { return s.submit(batch) }

func inSubmit(submit func(device.Executor, *device.Batch) error) faulty {
	return faulty{executor: func(e device.Executor) device.Executor {
		return submitter{e, func(batch *device.Batch) error { return submit(e, batch) }}
	}}
}

// staleTokens keeps the first tokens that it saw in a step of each size, as a recorded step might.
func staleTokens() faulty {
	recorded := map[int][]int32{}
	return inSubmit(func(e device.Executor, batch *device.Batch) error {
		if recorded[len(batch.Tokens)] == nil {
			recorded[len(batch.Tokens)] = slices.Clone(batch.Tokens)
		}
		copy(batch.Tokens, recorded[len(batch.Tokens)])
		return e.Submit(batch)
	})
}

func TestPlantedFaultsAreCaught(t *testing.T) {
	backend, err := cpu.New(cpu.Options{Threads: 1})
	if err != nil {
		t.Fatal(err)
	}
	defer backend.Close()
	cases, sound := allCases(), map[string]bool{}
	for _, test := range []struct {
		name, testCase, want string
		fault                faulty
	}{
		{"one NaN", "project/mixed", "is NaN", inProducts(17, func(v []float32) { v[len(v)/2] = float32(math.NaN()) })},
		{"one size of step", "project/mixed", "failing [17], passing [1 2 2/2 3 9 65]", inProducts(17, func(v []float32) { clear(v[len(v)-20:]) })},
		{"3% too large", "project/mixed", "slope 1.03", inProducts(1, func(v []float32) {
			for i := range v {
				v[i] *= 1.03
			}
		})},
		{"epsilon", "project/Q4_K", "Project", in(func(op *device.Project) {
			if op.Norm != nil {
				op.Norm = &device.Norm{Weight: op.Norm.Weight, Epsilon: 1e-6}
			}
		})},
		{"last row", "project/Q4_K", "1 of 133 columns far off, from 132", in(func(op *device.ProjectAdd) { op.Matrix = withoutLastRow(op.Matrix) })},
		{"gate for up", "feedforward/Q4_K", "FeedForward", in(func(op *device.FeedForward) { op.MLP.Gate, op.MLP.Up = op.MLP.Up, op.MLP.Gate })},

		{"no routing bias", "route/ties", "choices differ", in(func(op *device.Route) { op.Bias = nil })},
		{"routing scale", "route/ties", "weights", in(func(op *device.Route) { op.Scale *= 1.03 })},
		{"ties to the higher expert", "route/ties", "score", in(func(op *device.Route) {
			op.Bias = slices.Clone(op.Bias)
			for i := range op.Bias {
				op.Bias[i] += 1e-6 * float32(i)
			}
		})},
		{"experts out of order", "route/ties", "comes before", faulty{experts: func(e []int32) { slices.Reverse(e[:4]) }}},
		{"expert out of range", "route/ties", "out of range", faulty{experts: func(e []int32) { e[0] = -1 }}},
		{"no shared expert", "experts/Q4_K", "Experts", in(func(op *device.Experts) { op.Shared = nil })},
		{"last row of the last expert", "experts/crowded", "column 255", in(func(op *device.Experts) { op.Routed.Down = withoutLastRow(op.Routed.Down) })},

		{"attention scale", "latent/Q8_0", "LatentAttention", in(func(op *device.LatentAttention) { op.Scale *= 1.03 })},
		{"attention rope", "latent/Q8_0", "LatentAttention", in(func(op *device.LatentAttention) { op.Rope = flipped(op.Rope) })},
		{"dense for sparse", "sparse/shared-indexer", "sparse=true", in(func(op *device.LatentAttention) { op.Sparse = false })},
		{"pages taken as adjacent", "grouped/high-scores", "GroupedAttention", faulty{batch: func(batch *device.Batch) {
			for _, s := range batch.Sequences {
				slices.Sort(s.Pages)
			}
		}}},
		{"one position early", "grouped/high-scores", "GroupedAttention", faulty{batch: func(batch *device.Batch) {
			if len(batch.Tokens) == 1 {
				batch.Sequences[0].Position--
			}
		}}},

		{"indexer rope", "select/9-heads-top-32", "choices differ", in(func(op *device.Select) { op.Rope = flipped(op.Rope) })},
		{"no indexer bias", "select/9-heads-top-32", "choices differ", in(func(op *device.Select) {
			op.KeyNorm = &device.LayerNorm{Weight: op.KeyNorm.Weight, Bias: make([]float32, op.Dim), Epsilon: op.KeyNorm.Epsilon}
		})},
		{"one position short", "select/ties-top-8", "want 8", in(func(op *device.Select) { op.TopK-- })},
		{"selection out of order", "select/ties-top-8", "does not ascend", faulty{selection: func(_ int, s []int32) { slices.Reverse(s) }}},
		{"ties to the higher position", "select/ties-top-8", "both score exactly", in(func(op *device.Select) {
			// A trace of the rotated half, far below the allowance for rounding, is enough to break the ties.
			bias := slices.Clone(op.KeyNorm.Bias)
			bias[0] = 1e-3
			op.KeyNorm = &device.LayerNorm{Weight: op.KeyNorm.Weight, Bias: bias, Epsilon: op.KeyNorm.Epsilon}
		})},

		{"top-k one over", "sample/filters", "drew", inOutputs(func(o *device.Output) { o.Sampling.TopK += min(o.Sampling.TopK, 1) })},
		{"top-k one under", "sample/filters", "drew", inOutputs(func(o *device.Output) {
			if o.Sampling.TopK > 1 {
				o.Sampling.TopK--
			}
		})},
		{"top-p", "sample/filters", "drew", inOutputs(func(o *device.Output) { o.Sampling.TopP *= 0.995 })},
		{"min-p", "sample/filters", "drew", inOutputs(func(o *device.Output) { o.Sampling.MinP *= 0.98 })},
		{"seed", "sample/filters", "drew", inOutputs(func(o *device.Output) { o.Sampling.Seed &= math.MaxUint32 })},
		{"no repetition penalty", "sample/adjustments", "want", inOutputs(func(o *device.Output) {
			for i := range o.Adjustments {
				o.Adjustments[i].Repetition = 1
			}
		})},
		{"greedy ties", "sample/greedy", "chose", inOutputs(func(o *device.Output) { o.Sampling = device.Sampling{Temperature: device.MinTemperature} })},
		{"rank", "sample/greedy", "rank", faulty{choice: func(c *device.Choice) { c.Rank-- }}},
		{"log-probability", "sample/greedy", "log-probability", faulty{choice: func(c *device.Choice) { c.Logprob -= 0.01 }}},
		{"alternatives", "sample/greedy", "alternative", faulty{choice: func(c *device.Choice) { slices.Reverse(c.Top) }}},
		{"NonFinite unset", "sample/non-finite", "NonFinite is false", faulty{choice: func(c *device.Choice) { c.NonFinite = false }}},

		{"NaN swallowed", "step/llama/nan", "was lost", faulty{batch: func(batch *device.Batch) {
			for i, id := range batch.Tokens {
				batch.Tokens[i] = min(id, 209)
			}
		}}},
		{"NaN spread", "step/llama/nan", "is NaN", faulty{values: func(op device.Op, _ int, v []float32) {
			if is[*device.GroupedAttention](op) && slices.ContainsFunc(v, nonFinite) {
				v[0] = float32(math.NaN())
			}
		}}},
		{"wrong rows kept", "step/llama/outputs", "KeepOutputs", faulty{batch: func(batch *device.Batch) {
			if len(batch.Outputs) == 1 {
				batch.Outputs[0].Token = 0
			}
		}}},
		{"stale recorded step", "step/llama/same-shape", "from Wait", staleTokens()},
		{"sampled token by place", "step/llama/in-flight", "from Wait", inSubmit(func(e device.Executor, batch *device.Batch) error {
			if batch.Tokens[0] < 0 {
				batch.Tokens[0] = device.Sampled(0)
			}
			return e.Submit(batch)
		})},
		{"bad batch accepted", "step/glm/bad-batch", "was accepted", inSubmit(func(e device.Executor, batch *device.Batch) error {
			_ = e.Submit(batch)
			return nil
		})},
		{"panic", "sample/greedy", "panic: planted", faulty{batch: func(*device.Batch) { panic("planted") }}},
	} {
		t.Run(test.name, func(t *testing.T) {
			c := cases[slices.IndexFunc(cases, func(c testCase) bool { return c.name == test.testCase })]
			if !sound[c.name] {
				if faults, _ := c.run(backend, true); len(faults) > 0 {
					t.Fatalf("%s fails with no fault planted: %s", c.name, faults[0])
				}
				sound[c.name] = true
			}
			test.fault.Backend = backend
			faults, _ := c.run(test.fault, true)
			if !slices.ContainsFunc(faults, func(fault string) bool { return strings.Contains(fault, test.want) }) {
				t.Fatalf("%s reports %q, want a fault with %q", c.name, faults, test.want)
			}
			t.Log(faults[0])
		})
	}
}

func TestCheckerRefusesAHistoryThatItDidNotSee(t *testing.T) {
	backend, err := cpu.New(cpu.Options{Threads: 1})
	if err != nil {
		t.Fatal(err)
	}
	defer backend.Close()
	b := newBuilder(t.Name(), true)
	b.selection(4, 8, false)
	b.chunks(5, 1)
	executor, err := backend.Compile(b.Program, device.Options{Limits: b.limits()})
	if err != nil {
		t.Fatal(err)
	}
	defer executor.Close()
	if _, err := NewChecker(b.Program, executor, Coverage{}).Step(b.batches[1]); err == nil {
		t.Error("a step at position 5 was judged without the steps before it")
	}
}

func TestSpreadOver(t *testing.T) {
	for _, test := range []struct {
		n, limit int
		want     []int
	}{{3, 0, []int{0, 1, 2}}, {2, 5, []int{0, 1}}, {64, 8, []int{0, 9, 18, 27, 36, 45, 54, 63}}, {9, 1, []int{8}}, {0, 4, nil}} {
		if got := spreadOver(test.n, test.limit); !slices.Equal(got, test.want) {
			t.Errorf("spreadOver(%d, %d) = %v, want %v", test.n, test.limit, got, test.want)
		}
	}
}
