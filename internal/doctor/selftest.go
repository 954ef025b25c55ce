package doctor

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cpu"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/load"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/parallel"
)

// SelfTestTime is when the self-test starts no more comparisons. What is then left to do keeps it under 5 seconds.
const SelfTestTime = 2500 * time.Millisecond

// selfTestSlack multiplies the doctor's limits.
const selfTestSlack = 4

// SelfTest checks a compiled model before its engine starts: all of its program and placement, each of its kernels
// on a slice of the weights, and a few requests through an engine of its own. Its limits are wider than those of
// [Examine]. The error says where the engine is wrong. A model that only predicts badly gives warnings in the report.
func SelfTest(ctx context.Context, c *checkpoint.Checkpoint, parts *load.Parts, compiled *load.Compiled, options load.Options,
	allowance time.Duration,
) (*Report, error) {
	e := newExam(ctx, c, Options{Load: options})
	e.Parts, e.Compiled, e.held = parts, compiled, math.MaxInt // it watches only a few layers
	e.selfTest(time.Now().Add(allowance))
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// Damaged weights harm only the requests that meet them.
	for i, check := range e.report.Checks {
		if check.Status == Fail && check.blame == File {
			e.report.Checks[i].Status = Warn
		}
	}
	e.report.conclude(e.noise)
	if fault, failed := e.report.Fault(); failed {
		return &e.report, fmt.Errorf("the self-test failed, and %s: %s", e.report.Summary, strings.TrimSuffix(fault.Detail, "."))
	}
	return &e.report, nil
}

func selfTestEffort(deadline time.Time, ranks int) effort {
	return effort{prompt: 65, rows: 2, matrixRows: 256, heads: max(2, ranks), layers: 4, slack: selfTestSlack, deadline: deadline}
}

func (e *exam) selfTest(deadline time.Time) {
	// The whole test takes about as long as this many single tokens, and the short one as that many.
	const wholeTokens, shortTokens = 80, 10
	if e.examineProgram(parallel.Audit{Limit: max(time.Until(deadline)/5, 1)}); e.failed() {
		return
	}
	effort, probes := selfTestEffort(deadline, len(e.shares())), true
	// How much a CPU has time for depends on the model and the machine, and one token may already be too much.
	if !e.onGPU() && e.Model.Footprint.ReadBytesPerToken > smallBytes && e.scorer().room() > 1 {
		if e.add(e.checkSlices(effort)...); e.failed() {
			return
		}
		token, err := e.timeToken(deadline, shortTokens)
		switch left := time.Until(deadline); {
		case err != nil:
			e.add(failure("engine.operations", Engine, Place{}, cureEngine, "a step failed: %v", err))
			return
		case left < 2*token:
			e.add(outcome("engine.operations", Warn, "a token takes about %v, so only slices of the weights were checked, and no whole step",
				token.Round(time.Millisecond)))
			return
		case left < shortTokens*token:
			effort.prompt, probes = 0, false
		case left < wholeTokens*token:
			effort.prompt, probes = 4, false
		}
		effort.optional = true
	}
	if e.add(e.checkOperations(effort)); !probes || e.failed() {
		return
	}
	generation, _ := e.checkGeneration(6, selfTestSlack)
	if e.add(generation); !e.failed() && time.Now().Before(deadline.Add(2*overtime)) {
		e.add(e.checkContinuations())
	}
}

// checkSlices checks each kernel that the model uses, on a program of its own. A GPU that leaves some experts to the CPU
// has both kinds. Ranks have no room for another program, so a CPU stands in for them.
func (e *exam) checkSlices(effort effort) (checks []Check) {
	const name = "engine.kernels"
	program, limits := sliceProgram(e.Model.Program), e.Config.Limits
	limits.Tokens, limits.Sequences, limits.Outputs = min(limits.Tokens, effort.prompt), 1, effort.rows
	effort.layers = math.MaxInt
	check := func(backend device.Backend) error {
		return compileBeside(backend, program, limits, func(executor device.Executor) error {
			sliced := &exam{
				Parts:    &load.Parts{Model: &model.Model{Program: program, Config: model.Config{Vocabulary: sliceTokens}}},
				Compiled: &load.Compiled{Backend: backend, Executor: executor, Config: engine.Config{Limits: limits}},
				ctx:      e.ctx, meant: program, held: math.MaxInt,
			}
			checks = append(checks, sliced.checkOperations(effort))
			checks[len(checks)-1].Name = name
			return nil
		})
	}
	var err error
	if e.shares() == nil {
		err = check(e.Backend)
	}
	if e.shares() != nil || !e.onCPU() {
		err = errors.Join(err, e.withCPU(check))
	}
	if err != nil {
		checks = append(checks, outcome(name, Warn, "slices of the weights could not be run: %v", err))
	}
	return checks
}

// withCPU lends a back end with all the threads that the user allows.
func (e *exam) withCPU(use func(device.Backend) error) error {
	backend, err := cpu.New(cpu.Options{Threads: e.options.Threads})
	if err != nil {
		return err
	}
	return errors.Join(use(backend), backend.Close())
}

// compileBeside lends an executor of a small program, which takes little memory from the model's.
func compileBeside(backend device.Backend, program *device.Program, limits device.Limits, use func(device.Executor) error) error {
	const pages = 8
	executor, err := backend.Compile(program, device.Options{Limits: limits, MaxPages: pages})
	if err != nil {
		return err
	}
	return errors.Join(use(executor), executor.Close())
}

// timeToken returns how long one token takes. It runs none unless an estimate says that there is time, and runs a second
// if there is time for so many, since the first also paid for mapping the weights.
func (e *exam) timeToken(deadline time.Time, many float64) (time.Duration, error) {
	token, err := e.estimateToken()
	for _, needed := range []float64{2, many} {
		if err != nil || needed*token.Seconds() > time.Until(deadline).Seconds() {
			break
		}
		began := time.Now()
		_, err = e.scorer().score(e.proseOf(2), way{})
		token = time.Since(began)
	}
	return token, err
}

// estimateToken times products with pieces of matrices from all over the model, which like a token's may have to come from the disk.
func (e *exam) estimateToken() (time.Duration, error) {
	const pieces, pieceBytes = 48, 1 << 20
	var all []*device.Matrix
	for _, op := range e.Model.Program.Ops {
		if _, embeds := op.(*device.Embed); !embeds {
			all = append(all, device.Matrices(op)...)
		}
	}
	program, bytes := &device.Program{Vocabulary: 1}, 0
	for _, i := range spread(len(all), pieces) {
		m := all[i]
		size := device.Extent{Stack: 1, Rows: min(m.Rows, 1+pieceBytes/m.RowBytes()), Cols: m.Cols}
		piece, in := m.Cut(device.Extent{Stack: m.Stack - 1, Rows: m.Rows - size.Rows}, size), program.NewBuffer(m.Cols)
		program.Add(&device.Project{In: in, Projections: []device.Projection{{Matrix: piece, Out: program.NewBuffer(piece.Rows)}}})
		bytes += piece.Bytes()
	}
	var took time.Duration
	began := time.Now()
	err := e.withCPU(func(backend device.Backend) error {
		return compileBeside(backend, program, device.Limits{Tokens: 1, Sequences: 1, Outputs: 1, Context: 1}, func(executor device.Executor) error {
			_, err := scorer{executor: executor}.step(&device.Batch{Tokens: []int32{0}, Sequences: []device.Sequence{{Count: 1, Pages: []int32{0}}}}, false)
			took = time.Since(began)
			return err
		})
	})
	return time.Duration(float64(took) * float64(e.Model.Footprint.ReadBytesPerToken) / float64(bytes)), err
}
