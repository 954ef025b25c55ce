package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/parallel"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/check"
	"github.com/lucid/lucid/internal/verify/reference"
	"github.com/lucid/lucid/internal/verify/trace"
)

var _ check.RankTaps = parallel.RankTaps(nil)

// A scope says how much of a model is compared with the reference.
type scope struct {
	check.Coverage
	thorough bool
	onGPU    bool
	prompt   int // tokens of the prefill step
	// extraLayers are judged besides those in which a kernel first appears. 0 is all.
	extraLayers int
	deadline    time.Time // after which no more is judged, unless it is zero
	optional    bool      // the kernels have been checked already
}

// thoroughScope judges all of every operation, on as many rows as the size of a token's weights allows.
func thoroughScope(bytesPerToken int64) scope {
	return scope{Coverage: check.Coverage{Rows: int(min(max(2e9/max(bytesPerToken, 1), 2), 32))}, thorough: true, prompt: 125}
}

// A cell is one operation of the heat map.
type cell struct {
	program.Site
	NMSE   float64
	Failed bool
}

// signature names what decides an operation's kernels: its type, and the types and shapes of its matrices.
func signature(op program.Op) string {
	text := fmt.Sprintf("%T", op)
	for _, m := range program.Matrices(op) {
		text += fmt.Sprint(m.Type, m.Cols, m.Rows, m.Stack)
	}
	return text
}

// opsToJudge returns the operations in the order of judging, of which the first novel have a new signature, and their layers.
func opsToJudge(all []program.Op, extraLayers int) (ops []int, novel int, layers map[int]bool) {
	layers, known, count := map[int]bool{}, map[string]bool{}, 0
	for i, op := range all {
		count = max(count, op.Where().Layer+1)
		if name := signature(op); !known[name] {
			known[name], layers[op.Where().Layer], ops = true, true, append(ops, i)
		}
	}
	for _, layer := range reference.Spread(count, extraLayers) {
		layers[layer] = true
	}
	novel = len(ops)
	for i, op := range all {
		if layers[op.Where().Layer] && !slices.Contains(ops[:novel], i) {
			ops = append(ops, i)
		}
	}
	return ops, novel, layers
}

const operationsCheck = "engine.operations"

// checkOperations takes a few steps through the checker. Each operation is compared with the one at its index in the reference's program.
func (d *diagnostics) checkOperations(scope scope) Check {
	const name = operationsCheck
	prog, referenceOps := d.Model.Program, d.referenceProgram.Ops
	if !scope.thorough { // A wrong draft costs only time.
		referenceOps = referenceOps[:prog.Trunk()]
	}
	ops, novel, layers := opsToJudge(referenceOps, scope.extraLayers)
	scope.Layers, scope.onGPU = layers, d.onGPU()
	checker := check.New(prog, d.Executor, check.Options{
		Coverage: scope.Coverage, Limits: d.limits, FP8Cache: d.options.FP8Cache, MemoryBytes: d.memoryBytes,
		Reference: func(op int) reference.Operation { return reference.Of(d.referenceProgram.Ops[op]) },
	})
	defer func() { d.closeErr = errors.Join(d.closeErr, checker.Close()) }()
	plan := newSchedule(prog, d.Config.Limits, d.Executor.Pools().Pages, d.prose(), scope)
	for _, s := range plan.steps {
		err := d.ctx.Err()
		if err == nil {
			_, err = checker.Step(&s.batch, nil)
		}
		if err != nil {
			d.broken = fmt.Errorf("%s failed: %w", s.name, err)
			break
		}
	}
	d.report.peaks = checker.Peaks()

	findings, err := d.judgeAll(checker, scope, ops, novel)
	if err != nil {
		return failure(name, Hardware, Place{}, "set TMPDIR to a folder on another disk", "%v", err)
	}
	disagreement, _ := errors.AsType[*parallel.ChoiceError](d.broken)
	worst, denominator, rows, kinds, nonFinite := 0.0, 0.0, 0, 0, -1
	for _, index := range slices.Sorted(maps.Keys(findings)) {
		f := findings[index]
		if f.Unjudged {
			nonFinite = index
		} else if f.Fault != "" {
			// A selection over a split cache is no one rank's.
			if disagreement != nil && disagreement.Op == index && (prog.CacheDegree <= 1 || len(prog.Ops[index].State()) == 0) {
				f.Rank = new(0) // whose choice was judged
			}
			return d.describeFault(index, f, plan)
		}
		if worst, denominator, rows = max(worst, f.NMSE), max(denominator, f.Denominator), max(rows, f.Rows); slices.Contains(ops[:novel], index) {
			kinds++
		}
	}
	stepErr, _ := errors.AsType[*check.StepError](d.broken)
	switch {
	case disagreement != nil:
		place := placeOf(referenceOps[disagreement.Op])
		place.Kernel, place.Rank = d.Backend.Name(), &disagreement.Ranks[0]
		return failure(name, Engine, place, cureEngine, "%v", d.broken)
	case stepErr != nil:
		return failure(name, Engine, placeOf(referenceOps[stepErr.Op]), cureEngine, "%v", d.broken)
	case d.broken != nil:
		return failure(name, Engine, Place{}, cureEngine, "%v", d.broken)
	case nonFinite >= 0:
		return failure(name, File, placeOf(referenceOps[nonFinite]), "run `lucid doctor --full`, which reads all of the file",
			"it gives a NaN or an infinity for finite inputs, in rows that were not compared with the reference")
	case kinds < novel && !scope.optional:
		return outcome(name, Warn, "there was time to check only %d of the model's %d kinds of operation", kinds, novel)
	}
	figures := fmt.Sprintf("worst error %.1e", worst)
	if prog.CacheDegree > 1 {
		figures += fmt.Sprintf(", and %.1e in the denominators at --dcp %d", denominator, prog.CacheDegree)
	}
	if !scope.thorough && len(findings) < len(referenceOps) {
		return outcome(name, Partial, "only %d of %d operations were compared with the reference, and those agree on %d rows (%s); `lucid doctor` compares all",
			len(findings), len(referenceOps), rows, figures)
	}
	return outcome(name, Pass, "%d of %d operations agree with the reference on %d rows (%s), in %d steps that end with %s",
		len(findings), len(prog.Ops), rows, figures, len(plan.steps), plan.lastOfTrunk().name)
}

// overtime is how long after the deadline the first operation of a kind may still be judged.
const overtime = 500 * time.Millisecond

// judgeAll returns the findings that there is time for, by operation.
func (d *diagnostics) judgeAll(checker *check.Checker, scope scope, ops []int, novel int) (map[int]check.Finding, error) {
	findings, began, work := map[int]check.Finding{}, time.Now(), 0.0
	if least := began.Add(overtime); !scope.deadline.IsZero() && scope.deadline.Before(least) && !scope.optional {
		scope.deadline = least // or slow steps would have been run for nothing
	}
	for done, index := range ops {
		if !scope.deadline.IsZero() {
			// A novel operation may run a little past the deadline, but a huge one on a few cores would take seconds.
			own, left := checker.Work(index), time.Until(scope.deadline)
			if done < novel {
				left += overtime
			}
			if left < 0 || work > 0 && time.Since(began).Seconds()*own/work > left.Seconds() {
				continue
			}
			work += own
		}
		if d.ctx.Err() != nil {
			break
		}
		if checker.Judgeable(index) {
			var err error
			if findings[index], err = checker.Judge(index); err != nil {
				return nil, err
			}
		}
		if scope.thorough {
			d.progress("judging operations", int64(done+1), int64(len(ops)))
		}
	}
	if last := checker.LastJudgeable(); last < len(d.Model.Program.Ops)-1 && findings[last].Fault == "" {
		var err error
		if findings[last], err = checker.Judge(last); err != nil {
			return nil, err
		}
	}
	for _, index := range slices.Sorted(maps.Keys(findings)) {
		d.report.cells = append(d.report.cells, cell{d.Model.Program.Ops[index].Where(), findings[index].NMSE, findings[index].Fault != ""})
	}
	return findings, nil
}

// describeFault describes the first operation that is wrong.
func (d *diagnostics) describeFault(index int, f check.Finding, plan *schedule) Check {
	place := placeOf(d.referenceProgram.Ops[index])
	place.Tensor, place.Rank = cmp.Or(tensorNames(f.Matrices...), place.Tensor), f.Rank
	switch {
	case f.InWeights:
		return failure(operationsCheck, File, place, cureFile, "%s", f.Fault)
	case len(f.Wrong) == 0:
		return failure(operationsCheck, Engine, place, cureEngine, "%s", f.Fault)
	case d.broken == nil:
		place.Kernel = d.kernelOf(index, place.Rank, plan.steps[f.Wrong[0]].batches()...)
	}
	place.Kernel = cmp.Or(place.Kernel, d.Backend.Name())
	names := func(steps []int) string {
		var all []string
		for _, step := range slices.Compact(slices.Sorted(slices.Values(steps))) {
			all = append(all, plan.steps[step].name)
		}
		return strings.Join(all, ", ")
	}
	where := names(f.Wrong)
	if len(f.Right) > 0 {
		where += ", and right in " + names(f.Right)
	} else if len(f.Wrong) > 1 {
		where = "every step"
	}
	return failure(operationsCheck, Engine, place, cureEngine, "%s; it is wrong in %s", f.Fault, where)
}

// restarted returns a batch that can run whatever its slots hold by now.
func restarted(batch *backend.Batch) *backend.Batch {
	own := *batch
	own.Copies, own.Sequences = nil, slices.Clone(own.Sequences)
	for i := range own.Sequences {
		s := &own.Sequences[i]
		s.Restart, s.Settled = true, s.Position+s.Count
	}
	return &own
}

// kernelOf runs steps again to name an operation's kernels in the last, on one rank or else on all. It is empty if they have no names.
func (d *diagnostics) kernelOf(index int, rank *int, batches ...*backend.Batch) string {
	for _, batch := range batches[:len(batches)-1] {
		if _, err := d.scorer().step(restarted(batch), false); err != nil {
			return ""
		}
	}
	kernels, err := trace.Kernels(d.Executor, restarted(batches[len(batches)-1]))
	switch {
	case err != nil:
		return ""
	case rank != nil:
		return kernels[index].On(*rank)
	}
	return kernels[index].String()
}
