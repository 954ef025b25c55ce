// Package devicetest is the conformance suite that every back end passes.
//
// Its core is [Checker], which traces any program and compares each operation with package reference. [Run] applies
// it to small programs with crafted inputs, at real and at awkward sizes.
//
// A failure names the operation with its types and sizes (a matrix is TYPE[cols x rows x stack]), the first bad step,
// its worst row and column, and the sizes of the steps that failed and passed. Each case is a subtest with a fixed
// seed, so -run repeats it alone.
package devicetest

import (
	"fmt"
	"regexp"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
)

// A testCase is a program and a schedule.
type testCase struct {
	name  string
	build func(*builder)
	large bool // it has real sizes or thousands of positions
	// replay, if set, runs the schedule again through Submit and Wait.
	replay func(*replay) error
}

// Run checks the back end against the whole suite, or under -short as [RunSmall] does. It goes on after a failure.
func Run(t *testing.T, backend device.Backend) {
	t.Helper()
	runCases(t, backend, allCases(), testing.Short())
}

// RunSmall leaves out the real sizes, the long contexts and the largest batches. It is for back ends without vector
// instructions, on which the whole suite takes many minutes.
func RunSmall(t *testing.T, backend device.Backend) {
	t.Helper()
	runCases(t, backend, allCases(), true)
}

// RunMatching runs the cases whose names match a pattern, for a mode of a back end that changes only some operations.
func RunMatching(t *testing.T, backend device.Backend, pattern string) {
	t.Helper()
	wanted := regexp.MustCompile(pattern)
	runCases(t, backend, slices.DeleteFunc(allCases(), func(c testCase) bool { return !wanted.MatchString(c.name) }), false)
}

func allCases() []testCase {
	return slices.Concat(matrixCases(), expertCases(), attentionCases(), selectCases(), sampleCases(), maskCases(), stepCases(),
		variantCases(), realSizeCases(), unalignedCases())
}

func runCases(t *testing.T, backend device.Backend, cases []testCase, small bool) {
	t.Helper()
	const mostShown = 3 // of one case's faults: the rest are usually the same one
	for _, c := range cases {
		if small && c.large {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			faults, nmse := c.run(backend, small)
			for _, fault := range faults[:min(mostShown, len(faults))] {
				t.Error(fault)
			}
			if len(faults) > mostShown {
				t.Errorf("and %d more", len(faults)-mostShown)
			} else if len(faults) == 0 && nmse > 0 {
				t.Logf("NMSE %.1e", nmse)
			}
		})
	}
}

// run returns the case's faults and its worst NMSE.
func (c testCase) run(backend device.Backend, small bool) (faults []string, nmse float64) {
	defer func() {
		if cause := recover(); cause != nil {
			faults = append(faults, fmt.Sprintf("panic: %v\n%s", cause, debug.Stack()))
		}
	}()
	b := newBuilder(c.name, small)
	c.build(b)
	b.shufflePages()
	pages := b.pages
	if c.replay != nil {
		pages *= 2
	}
	executor, err := backend.Compile(b.Program, device.Options{Limits: b.limits(), MaxPages: pages})
	if err != nil {
		return []string{fmt.Sprintf("Compile: %v", err)}, 0
	}
	defer func() {
		if err := executor.Close(); err != nil {
			faults = append(faults, fmt.Sprintf("Close: %v", err))
		}
	}()
	if executor.Pages() != pages {
		return []string{fmt.Sprintf("the cache has %d pages, want MaxPages, %d", executor.Pages(), pages)}, 0
	}

	checker := NewChecker(b.Program, executor, b.coverage)
	checker.poison, checker.clearZeros = b.poison(), b.clearZeros
	traced := make([][]device.Choice, len(b.batches))
	for i, batch := range b.batches {
		if traced[i], err = checker.Step(batch); err != nil {
			faults = append(faults, err.Error())
			break
		}
	}
	for _, verdict := range checker.Verdicts() {
		if b.onlyChoices && !is[*device.Sample](b.Ops[verdict.Op]) {
			continue
		}
		if nmse = max(nmse, verdict.NMSE); verdict.Failed() {
			faults = append(faults, verdict.String())
		}
	}
	if c.replay != nil && err == nil {
		if err := c.replay(&replay{builder: b, executor: executor, traced: traced}); err != nil {
			faults = slices.Insert(faults, 0, err.Error())
		}
	}
	return faults, nmse
}
