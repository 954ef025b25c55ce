package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
	"github.com/lucid/lucid/internal/trace"
)

// An effort says how much of a model is compared with the reference.
type effort struct {
	thorough bool
	prompt   int // tokens of the prefill step
	// The most that are judged: rows of a step, rows of a matrix (0 for all), heads of an attention, and layers besides
	// those in which a kernel first appears.
	rows, matrixRows, heads, layers int
	slack                           float64   // multiplies the limits
	deadline                        time.Time // after which no more is judged, unless it is zero
	optional                        bool      // the kernels have been checked already
}

// thoroughEffort judges all of every operation, on as many rows as the size of a token's weights allows.
func thoroughEffort(bytesPerToken int64) effort {
	rows := int(min(max(2e9/max(bytesPerToken, 1), 2), 32))
	return effort{thorough: true, prompt: 125, rows: rows, heads: math.MaxInt, layers: math.MaxInt, slack: 1}
}

// A cell is one operation of the heat map.
type cell struct {
	device.Site
	NMSE   float64
	Failed bool
}

// signature names what decides an operation's kernels: its kind, and the types and shapes of its matrices.
func signature(op device.Op) string {
	text := fmt.Sprintf("%T", op)
	for _, m := range device.Matrices(op) {
		text += fmt.Sprint(m.Type, m.Cols, m.Rows, m.Stack)
	}
	return text
}

// agenda returns the operations to judge, of which the first novel have a new signature, and the layers that they are in.
func agenda(all []device.Op, extraLayers int) (ops []int, novel int, layers map[int]bool) {
	layers, known, count := map[int]bool{}, map[string]bool{}, 0
	for i, op := range all {
		count = max(count, op.Where().Layer+1)
		if name := signature(op); !known[name] {
			known[name], layers[op.Where().Layer], ops = true, true, append(ops, i)
		}
	}
	for _, layer := range spread(count, extraLayers) {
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

// checkOperations traces a few steps, and compares each operation with the reference given the inputs that the back
// end computed. So errors do not pile up, and a fault shows in the operation that has it.
func (e *exam) checkOperations(effort effort) Check {
	const name = "engine.operations"
	program, executor := e.Model.Program, e.Executor
	all := e.meant.Ops
	if !effort.thorough { // A wrong draft costs only time.
		all = all[:e.meant.Trunk()]
	}
	ops, novel, layers := agenda(all, effort.layers)
	plan := newSchedule(e.meant, e.Config.Limits, executor.Pages(), e.prose(), effort)
	watch := newObserver(program, e.meant, func(op int) bool { return layers[program.Ops[op].Where().Layer] }, newShelf(e.held))
	defer func() { e.untidy = errors.Join(e.untidy, watch.shelf.close()) }()
	var stepErr error
	for _, s := range plan.steps {
		if stepErr = e.ctx.Err(); stepErr == nil {
			stepErr = watch.trace(executor, s)
		}
		if stepErr != nil {
			stepErr = fmt.Errorf("%s failed: %w", s.name, stepErr)
			e.broken = stepErr
			break
		}
	}
	for _, layer := range slices.Sorted(maps.Keys(watch.peaks)) {
		e.report.peaks = append(e.report.peaks, watch.peaks[layer])
	}

	if least := time.Now().Add(overtime); !effort.deadline.IsZero() && effort.deadline.Before(least) && !effort.optional {
		effort.deadline = least // or slow steps would have been run for nothing
	}
	judge := oracle{effort: effort, schedule: plan, fp8: e.options.FP8Cache}
	findings, err := e.judgeAll(judge, watch, ops, novel)
	quarrel, _ := errors.AsType[*parallel.ChoiceError](stepErr)
	worst, rows, kinds := 0.0, 0, 0
	for _, index := range slices.Sorted(maps.Keys(findings)) {
		if f := findings[index]; f.fault != "" {
			if err = watch.shelf.fetch(index); err != nil {
				break
			}
			check := e.departure(name, judge, index, f, &watch.records[index], stepErr == nil)
			if quarrel != nil && quarrel.Op == index {
				check.Place.Rank = new(0) // whose choice was judged
			}
			return check
		}
		worst, rows = max(worst, findings[index].nmse), max(rows, len(watch.records[index].rows))
		if slices.Contains(ops[:novel], index) {
			kinds++
		}
	}
	switch {
	case err != nil:
		return failure(name, Hardware, Place{}, "set TMPDIR to a folder on another disk", "%v", err)
	case quarrel != nil:
		place := placeOf(e.meant.Ops[quarrel.Op])
		place.Kernel, place.Rank = e.Backend.Name(), &quarrel.Ranks[0]
		return failure(name, Engine, place, cureEngine, "%v", stepErr)
	case stepErr != nil:
		return failure(name, Engine, placeOf(e.meant.Ops[watch.running]), cureEngine, "%v", stepErr)
	case watch.nonFinite:
		return failure(name, File, placeOf(e.meant.Ops[watch.sound-1]), "run `lucid doctor --full`, which reads all of the file",
			"it gives a NaN or an infinity for finite inputs, in rows that were not compared with the reference")
	case kinds < novel && !effort.optional:
		return outcome(name, Warn, "there was time to check only %d of the model's %d kinds of operation", kinds, novel)
	}
	return outcome(name, Pass, "%d of %d operations agree with the reference on %d rows (worst error %.1e), in %d steps that end with %s",
		len(findings), len(program.Ops), rows, worst, len(plan.steps), plan.last())
}

func (e *exam) judgeAll(judge oracle, watch *observer, ops []int, novel int) (map[int]finding, error) {
	findings, began, decoded := map[int]finding{}, time.Now(), 0.0
	for done, index := range ops {
		r, op := &watch.records[index], e.meant.Ops[index]
		// Each row brings other experts to decode, so two must do: the last of the prefill, and a decode.
		if _, routed := op.(*device.Experts); routed && !judge.thorough && len(r.rows) > 3 {
			r.rows = r.rows[2:4]
		}
		if !judge.deadline.IsZero() {
			// A novel operation may run a little past the deadline, but a huge one on a few cores would take seconds.
			weights := judge.weightsOf(op, r)
			left := time.Until(judge.deadline)
			if done < novel {
				left += overtime
			}
			if left < 0 || decoded > 0 && time.Since(began).Seconds()*weights/decoded > left.Seconds() {
				continue
			}
			decoded += weights
		}
		if e.ctx.Err() != nil {
			break
		}
		if r.malformed != "" {
			findings[index] = finding{fault: r.malformed, bad: []*observation{{step: r.step}}, column: -1}
		} else if index < watch.sound {
			if err := watch.shelf.fetch(index); err != nil {
				return nil, err
			}
			findings[index] = judge.judge(op, r)
			watch.shelf.drop(index)
		}
		if judge.thorough {
			e.progress("judging operations", int64(done+1), int64(len(ops)))
		}
	}
	for _, index := range slices.Sorted(maps.Keys(findings)) {
		e.report.cells = append(e.report.cells, cell{e.meant.Ops[index].Where(), findings[index].nmse, findings[index].fault != ""})
	}
	return findings, nil
}

// overtime is how long after the deadline the first operation of a kind may still be judged.
const overtime = 500 * time.Millisecond

// weightsOf returns about how many weights are decoded to judge an operation. Even one that has none takes some time.
func (e effort) weightsOf(op device.Op, r *record) float64 {
	weights := 2e6
	for _, m := range device.Matrices(op) {
		rows, stack := m.Rows, m.Stack
		switch op.(type) {
		case *device.Embed:
			rows = len(r.rows)
		case *device.Project, *device.ProjectAdd:
			rows = min(rows, e.matrixRows)
		case *device.LatentAttention:
			stack = min(stack, e.heads) * (1 + len(r.cached)/8) // each is also applied to every position
		case *device.Experts:
			if len(r.rows) > 0 {
				stack = min(stack, len(r.rows)*len(r.rows[0].routing.Experts))
			}
		}
		weights += float64(stack) * float64(rows) * float64(m.Cols)
	}
	return weights
}

// departure describes the first operation that is wrong.
func (e *exam) departure(name string, judge oracle, index int, f finding, r *record, canRun bool) Check {
	op := e.meant.Ops[index]
	place := placeOf(op)
	place.Tensor, place.Rank = cmp.Or(f.tensor, place.Tensor), r.rank
	if f.inFile {
		return failure(name, File, place, cureFile, "%s", f.fault)
	}
	detail := f.fault
	if shares := e.shares(); len(shares) > 1 && r.malformed == "" {
		var more string
		place.Rank, more = judge.blameRank(shares, index, e.Model.Program.Ops[index], f)
		detail += more
	}
	if canRun {
		place.Kernel = e.kernelOf(index, place.Rank, f.bad[0].step.batches()...)
	}
	place.Kernel = cmp.Or(place.Kernel, e.Backend.Name())
	if _, routed := op.(*device.Experts); routed && r.malformed == "" {
		detail += suspectExperts(r.rows, f.bad)
	}
	var wrong, right []string
	for _, one := range f.bad {
		wrong = append(wrong, one.step.name)
	}
	for _, one := range r.rows {
		if !slices.Contains(wrong, one.step.name) {
			right = append(right, one.step.name)
		}
	}
	if detail += "; it is wrong in "; len(right) == 0 && len(wrong) > 1 {
		detail += "every step"
	} else if detail += strings.Join(slices.Compact(wrong), ", "); len(right) > 0 {
		detail += ", and right in " + strings.Join(slices.Compact(right), ", ")
	}
	return failure(name, Engine, place, cureEngine, "%s", detail)
}

// kernelOf runs steps again to name an operation's kernels in the last, on one rank or else on all. It is empty if they have no names.
func (e *exam) kernelOf(index int, rank *int, batches ...*device.Batch) string {
	for _, batch := range batches[:len(batches)-1] {
		if _, err := e.scorer().step(batch, false); err != nil {
			return ""
		}
	}
	kernels, err := trace.Kernels(e.Executor, batches[len(batches)-1])
	switch {
	case err != nil:
		return ""
	case rank != nil:
		return kernels[index].On(*rank)
	}
	return kernels[index].String()
}

// suspectExperts names the experts that only wrong rows used, if some rows were right.
func suspectExperts(all, bad []*observation) string {
	suspects := map[int32]bool{}
	for _, one := range bad {
		for _, expert := range one.routing.Experts {
			suspects[expert] = true
		}
	}
	for _, one := range all {
		if !slices.Contains(bad, one) {
			for _, expert := range one.routing.Experts {
				delete(suspects, expert)
			}
		}
	}
	if len(suspects) == 0 || len(bad) == len(all) {
		return ""
	}
	return fmt.Sprintf("; only wrong rows use experts %v", slices.Sorted(maps.Keys(suspects)))
}
