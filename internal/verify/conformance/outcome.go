package conformance

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/check"
	"github.com/lucid/lucid/internal/verify/reference"
)

// An Outcome is how a back end fared over some steps.
type Outcome struct {
	Faults []string
	Failed []int // the operations that had one
	// NMSE is that of the worst group of rows, and NearTie the widest lead that a choice overlooked. Denominator is
	// the worst of a split cache's.
	NMSE, NearTie, Denominator float64

	choices [][]backend.Choice // of each step that ran
}

// Check takes batches through an executor and the checker, at this suite's limits. An operation that writes something and
// has none of it compared is a fault.
func (m *Memo) Check(executor backend.Executor, coverage check.Coverage, batches ...*backend.Batch) Outcome {
	return m.trace(executor, check.Options{Coverage: coverage}, batches, make([][]bool, len(batches)))
}

func (m *Memo) trace(executor backend.Executor, options check.Options, batches []*backend.Batch, excused [][]bool) (o Outcome) {
	options.Limits, options.Reference = check.Conformance.Limits(), func(op int) reference.Operation { return m.ops[op] }
	checker, spared := check.New(m.program, executor, options), false // It keeps all in memory, so it has nothing to close.
	for step, batch := range batches {
		choices, err := checker.Step(batch, excused[step])
		if err != nil {
			o.Faults = append(o.Faults, fmt.Sprintf("%s: %v", describeStep(batches, step), err))
			break
		}
		o.choices, spared = append(o.choices, choices), spared || slices.Contains(excused[step], true)
	}
	whole := len(o.choices) == len(batches)
	for i := 0; i < len(m.ops) && checker.Judgeable(i); i++ {
		f, err := checker.Judge(i)
		op := m.program.Ops[i]
		o.Denominator = max(o.Denominator, f.Denominator)
		switch o.NMSE, o.NearTie = max(o.NMSE, f.GroupNMSE), max(o.NearTie, f.NearTie); {
		case err != nil:
			f.Fault = err.Error()
		case len(f.Wrong) > 0:
			f.Fault = fmt.Sprintf("%s, %s; tokens(/sequences) failing [%s], passing [%s]",
				describeStep(batches, f.Wrong[0]), f.Fault, sizes(batches, f.Wrong), sizes(batches, f.Right))
		case f.Rows == 0 && whole && !spared && len(op.Ports().With(program.Outputs)) > 0:
			f.Fault = cmp.Or(f.Fault, "none of its rows was compared")
		}
		if f.Fault != "" {
			o.Faults, o.Failed = append(o.Faults, fmt.Sprintf("op %d %s: %s", i, describeOp(m.program, op), f.Fault)), append(o.Failed, i)
		}
	}
	return o
}

func describeStep(batches []*backend.Batch, step int) string {
	return fmt.Sprintf("step %d (%d tokens, %d sequences)", step, len(batches[step].Tokens), len(batches[step].Sequences))
}

// describeOp names an operation with its matrices and what its ports hold.
func describeOp(prog *program.Program, op program.Op) string {
	words := []string{strings.TrimPrefix(fmt.Sprintf("%T", op), "*program.")}
	if site := op.Where(); site.Name != "" {
		words = append(words, fmt.Sprintf("%s (layer %d)", site.Name, site.Layer))
	}
	for _, m := range program.Matrices(op) {
		words = append(words, strings.Replace(fmt.Sprintf("%v[%dx%dx%d]", m.Type, m.Cols, m.Rows, m.Stack), "x1]", "]", 1))
	}
	var ports []string
	for _, port := range op.Ports() {
		ports = append(ports, fmt.Sprint(prog.Width(*port.Buffer), " ", port.Kind))
	}
	return fmt.Sprintf("%s on %s", strings.Join(words, " "), strings.Join(ports, ", "))
}

// sizes lists the distinct shapes of some steps, which usually tells which kernel is at fault.
func sizes(batches []*backend.Batch, steps []int) string {
	const most = 14
	steps = slices.SortedFunc(slices.Values(steps), func(a, b int) int {
		return cmp.Or(len(batches[a].Tokens)-len(batches[b].Tokens), len(batches[a].Sequences)-len(batches[b].Sequences))
	})
	var texts []string
	for _, step := range steps {
		texts = append(texts, strings.TrimSuffix(fmt.Sprintf("%d/%d", len(batches[step].Tokens), len(batches[step].Sequences)), "/1"))
	}
	if texts = slices.Compact(texts); len(texts) > most {
		texts = slices.Replace(texts, most/2, len(texts)-most/2, "...")
	}
	return strings.Join(texts, " ")
}
