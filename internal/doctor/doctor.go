// Package doctor finds out whether a model runs rightly, and if not, where the fault is.
//
// [Examine] is `lucid doctor`. Its checks go from cause to effect, and stop at the first stage that fails: the file,
// the program and its placement, each operation against package reference, pairs of ways that must agree, the text
// formats, and the model's behaviour and settings. [SelfTest] is the part of that which `lucid serve` has time for.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/lucid/lucid/internal/blame"
	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/load"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/parallel"
	"github.com/lucid/lucid/internal/reference"
)

// Options are the choices of an examination.
type Options struct {
	// Load says how the model is run, as for serving it.
	Load load.Options
	// Full reads every byte of the weights, from the file and from a GPU, in place of a sample.
	Full bool
	// Checked, if set, is told of each check as it ends.
	Checked func(Check)
	// Progress, if set, is told how many items of a task are done.
	Progress func(task string, done, total int64)

	// held stands in for [heldBytes] in tests.
	held int
	// compile stands in for [load.Compile] in tests.
	compile func(*model.Model, load.Options) (*load.Compiled, error)
}

// An exam is the state of one examination.
type exam struct {
	*load.Parts
	*load.Compiled
	ctx        context.Context
	checkpoint *checkpoint.Checkpoint
	options    load.Options
	full       bool
	checked    func(Check)
	progress   func(task string, done, total int64)
	held       int

	meant   *device.Program // the reference's reading of the checkpoint
	opening []int32
	report  Report
	broken  error // why the executor can run no more
	untidy  error // of cleaning up
	// textErr is why the tokenizer or the template cannot be read. Parts then has only the model, which runs on bare ids.
	textErr error
	// noise and doubtful say that the model predicts nothing, or predicts badly.
	noise, doubtful bool
}

func newExam(ctx context.Context, c *checkpoint.Checkpoint, options Options) *exam {
	e := &exam{ctx: ctx, checkpoint: c, options: options.Load, full: options.Full, checked: options.Checked, progress: options.Progress}
	if e.held = cmp.Or(options.held, heldBytes); e.progress == nil {
		e.progress = func(string, int64, int64) {}
	}
	e.report.Model = c.Name
	return e
}

// Unopened returns the report on a model whose files could not be opened.
func Unopened(name string, err error) *Report {
	r := &Report{Model: name, Checks: []Check{failure("file.tensors", File, Place{File: name}, "", "%v", err)}}
	r.conclude(false)
	return r
}

// Examine checks a model. What is wrong with the model is in the report, and an error means that the examination
// was cancelled or could not clean up. It leaves the checkpoint open.
func Examine(ctx context.Context, c *checkpoint.Checkpoint, options Options) (report *Report, err error) {
	e := newExam(ctx, c, options)
	if e.examineFiles(); !e.failed() {
		compile := options.compile
		if compile == nil {
			compile = load.Compile
		}
		if e.Compiled, err = compile(e.Model, e.options); err != nil {
			e.add(uncompiled(err))
		} else {
			e.examineRunning()
		}
	}
	if e.textErr != nil {
		e.add(e.unreadableText())
	}
	e.report.conclude(e.noise)
	if err = ctx.Err(); e.Compiled != nil {
		err = errors.Join(err, e.untidy, e.Close())
	}
	return &e.report, err
}

func (e *exam) examineFiles() {
	var err error
	if e.Parts, err = load.Read(e.checkpoint, e.options); err != nil {
		m, modelErr := model.Load(e.checkpoint)
		if modelErr != nil || e.checkpoint.CheckOverrides() != nil {
			e.add(unreadable(err))
			return
		}
		e.Parts, e.textErr = &load.Parts{Model: m}, err
	}
	e.report.Fingerprint = e.checkpoint.Fingerprint()
	e.add(checkAccount(e.checkpoint))
	progress := func(int64, int64) {}
	if e.full && e.options.Progress != nil {
		progress = func(done, total int64) { e.options.Progress("reading weights", done, total) }
	}
	e.add(checkWeights(e.ctx, e.checkpoint, e.stride(), progress)...)
}

// stride returns how many bytes of the weights there are for each one that is read.
func (e *exam) stride() int {
	if e.full {
		return 1
	}
	return max(1, int(e.Model.Footprint.WeightBytes/max(leastSample, e.Model.Footprint.ReadBytesPerToken/8)))
}

// unreadable blames the stage of reading that fails. The loader's own error names the place and the cure.
func unreadable(err error) Check {
	if blame.OnSettings(err) {
		return failure("settings.read", Settings, Place{}, "", "%v", err)
	}
	return failure("file.tensors", File, Place{}, "", "%v", err)
}

// uncompiled blames the user's choices if the error offers other ones, and else the device.
func uncompiled(err error) Check {
	if blame.OnSettings(err) {
		return failure("settings.fit", Settings, Place{}, "", "%v", err)
	}
	return failure("hardware.device", Hardware, Place{}, "", "%v", err)
}

func (e *exam) examineRunning() {
	audit := parallel.Audit{Full: e.full, Stride: e.stride()}
	if e.full {
		audit.Progress = e.options.Progress
	}
	if e.examineProgram(audit); e.failed() {
		return
	}
	// Hardware that cannot repeat itself fails the reference too, so it takes the blame first. It is tried second, since
	// ranks that fall out with each other break the executor for good, and only a trace says where.
	operations := e.checkOperations(thoroughEffort(e.Model.Footprint.ReadBytesPerToken))
	if e.broken == nil {
		if repeat := e.checkRepeat(); operations.Status != Fail || repeat.blame == Hardware {
			e.add(repeat)
		}
	}
	if e.add(operations); e.failed() {
		return
	}
	if e.checkPairs(); e.failed() {
		return
	}
	generation, written := e.checkGeneration(pairTokens, 1)
	if e.add(generation); e.failed() {
		return
	}
	if e.add(e.checkConcurrent()); e.failed() || e.textErr != nil {
		return
	}
	e.add(checkTokenizer(e.Parts))
	e.add(checkTemplate(e.Parts)...)
	e.add(e.checkContinuations(), e.checkOutput(written), checkPeaks(e.report.peaks))
	if !e.failed() {
		e.add(e.checkSettings())
	}
}

// examineProgram makes the checks that run nothing.
func (e *exam) examineProgram(audit parallel.Audit) {
	e.report.Device, e.opening = e.Backend.Name(), opening(e.Parts)
	var err error
	if e.meant, err = e.describe(); err != nil {
		e.add(failure("engine.program", Engine, Place{}, cureEngine, "the reference cannot read the model: %v", err))
		return
	}
	if e.add(checkWiring(e.Model.Program, e.meant)); !e.failed() {
		e.add(e.checkPlacement(audit))
	}
}

// describe returns the reference's twin of the model's program.
func (e *exam) describe() (*device.Program, error) {
	if program := e.Model.Program; program.Trunk() < len(program.Ops) {
		return reference.DescribeWithDrafts(e.checkpoint)
	}
	return reference.Describe(e.checkpoint)
}

func (e *exam) add(checks ...Check) {
	for _, check := range checks {
		if e.report.Checks = append(e.report.Checks, check); e.checked != nil {
			e.checked(check)
		}
	}
}

func (e *exam) failed() bool {
	_, failed := e.report.Fault()
	return failed || e.ctx.Err() != nil
}

// shares returns each rank's program, or nil for a single device.
func (e *exam) shares() []*parallel.Share {
	if ranks, ok := e.Executor.(parallel.Ranks); ok {
		return ranks.Shares()
	}
	return nil
}

func (e *exam) scorer() scorer { return scorer{e.Executor, e.Config.Limits} }

// onGPU says that the device does all the work on its own, and so is quick at any size that it holds.
func (e *exam) onGPU() bool { return e.Config.Overlap && !e.Offloaded }

// moving says that experts move between a GPU and the CPU, which round differently, so that no step need repeat its bits.
func (e *exam) moving() bool { return e.Offloaded && !e.options.Deterministic && !e.options.CPUMoE }

func (e *exam) onCPU() bool { return strings.HasPrefix(e.Backend.Name(), load.CPU) }

// exact says that a token's bits do not depend on the batch.
func (e *exam) exact() bool { return e.onCPU() || e.options.Deterministic }

// affords says whether so many tokens of prompt take no more than seconds.
func (e *exam) affords(tokens int) bool {
	const cpuBytes = 1e12 // of weights that a processor multiplies by in that time
	if e.Offloaded {      // the GPU has about half of a token's weights
		tokens /= 2
	}
	return e.onGPU() || float64(tokens)*float64(e.Model.Footprint.ReadBytesPerToken) < cpuBytes
}
