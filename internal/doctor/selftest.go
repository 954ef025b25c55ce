package doctor

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/load"
)

// SelfTestTime is when the self-test starts no more comparisons. What is then left to do keeps it under 5 seconds.
const SelfTestTime = 2500 * time.Millisecond

// SelfTest checks a compiled model before its engine starts: all of its program and placement, each of its kernels
// on a slice of the weights, and a few requests through an engine of its own. Its limits are wider than those of
// [Examine]. The error says where the engine is wrong. A model that only predicts badly gives warnings in the report.
func SelfTest(ctx context.Context, c *checkpoint.Checkpoint, parts *load.Parts, compiled *load.Compiled, options load.Options,
	allowance time.Duration,
) (*Report, error) {
	e := newExam(ctx, c, Options{Load: options})
	e.Parts, e.Compiled = parts, compiled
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

func (e *exam) selfTest(deadline time.Time) {
	const (
		slack = 4
		// The whole test takes about as long as this many single tokens, and the short one as that many.
		wholeTokens, shortTokens = 80, 10
	)
	if e.examineProgram(); e.failed() {
		return
	}
	effort := effort{prompt: 65, rows: 2, matrixRows: 256, heads: max(2, len(e.shares())), layers: 4, slack: slack, deadline: deadline}
	probes := true
	// How much a CPU has time for depends on the model and the machine, so a token is timed first.
	if !e.onGPU() && e.Model.Footprint.ReadBytesPerToken > smallBytes && e.scorer().room() > 1 {
		token, err := e.timeToken()
		if err == nil && shortTokens*token < time.Until(deadline) { // the first also paid for mapping the weights
			token, err = e.timeToken()
		}
		switch left := time.Until(deadline); {
		case err != nil:
			e.add(failure("engine.operations", Engine, Place{}, cureEngine, "a step failed: %v", err))
			return
		case left < token:
			e.add(outcome("engine.operations", Warn, "one token took %v, which left no time to check the kernels", token.Round(time.Millisecond)))
			return
		case left < shortTokens*token:
			effort.prompt, probes = 0, false
		case left < wholeTokens*token:
			effort.prompt, probes = 4, false
		}
	}
	if e.add(e.checkOperations(effort)); !probes || e.failed() {
		return
	}
	generation, _ := e.checkGeneration(6, slack)
	if e.add(generation); !e.failed() && (e.onGPU() || time.Now().Before(deadline)) {
		e.add(e.checkContinuations())
	}
}
