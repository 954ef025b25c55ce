// Package conformance is the suite that every back end passes: small programs with crafted inputs, at real and at awkward
// sizes, taken through package check. Only tests may import it.
//
// A failure names the operation with its types and sizes (a matrix is TYPE[cols x rows x stack]), the first bad step and
// position, and the sizes of the steps that failed and passed. Each case is a subtest with a fixed seed, so -run repeats it alone.
package conformance

import (
	"fmt"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/longtest"
	"github.com/lucid/lucid/internal/verify/check"
)

// A testCase is a program and a schedule.
type testCase struct {
	name          string
	build         func(*builder)
	large         bool // it has real sizes or thousands of positions
	deterministic bool
	// replay, if set, runs the schedule again through Submit and Wait.
	replay func(*replay) error
}

// Long reports whether a back end is given the long sweeps: a GPU always, and a CPU if LUCID_TEST_LONG=1.
func Long(device backend.Backend) bool {
	return device.Traits().Kind != backend.CPU || longtest.Enabled()
}

// Run checks back ends against the whole suite if they are given the [Long] sweeps, and else as [RunSmall] does. Several
// share each case's weights, and the reference's results wherever they give it the same inputs.
func Run(t *testing.T, devices ...backend.Backend) {
	t.Helper()
	runCases(t, devices, allCases(), !Long(devices[0]))
}

// RunSmall leaves out the real sizes, the long contexts and the largest batches. It still has every operation and block type.
func RunSmall(t *testing.T, devices ...backend.Backend) {
	t.Helper()
	runCases(t, devices, allCases(), true)
}

// RunMatching runs the cases whose names match a pattern, for a mode of a back end that changes only some operations.
func RunMatching(t *testing.T, device backend.Backend, pattern string) {
	t.Helper()
	wanted := regexp.MustCompile(pattern)
	runCases(t, []backend.Backend{device}, slices.DeleteFunc(allCases(), func(c testCase) bool { return !wanted.MatchString(c.name) }), false)
}

func allCases() []testCase {
	return slices.Concat(matrixCases(), expertCases(), attentionCases(), selectCases(), sampleCases(), maskCases(), stepCases(),
		copyCases(), deltaCases(), streamCases(), blockCases(), variantCases(), realSizeCases(), unalignedCases())
}

func runCases(t *testing.T, devices []backend.Backend, cases []testCase, small bool) {
	t.Helper()
	const mostShown = 3 // of one case's faults: the rest are usually the same one
	limits := check.Conformance.Limits()
	for _, c := range cases {
		if small && c.large {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			built := c.prepare(small)
			for _, device := range devices {
				outcome := built.run(device)
				if faults := outcome.Faults; len(faults) > 0 {
					t.Errorf("%s has %d faults:\n%s", device.Name(), len(faults), strings.Join(faults[:min(mostShown, len(faults))], "\n"))
				}
				if outcome.NMSE > 0 {
					LogFigure(t, "NMSE on "+device.Name(), outcome.NMSE, limits.Group)
				}
				if outcome.Denominator > 0 {
					LogFigure(t, "denominators on "+device.Name(), outcome.Denominator, limits.Denominator)
				}
				if outcome.NearTie > 0 {
					LogFigure(t, "near-tie on "+device.Name(), outcome.NearTie, limits.NearTie)
				}
			}
		})
	}
}

// LogFigure logs what a test measured beside its limit, in a line that `grep measured=` finds.
func LogFigure(t *testing.T, what string, measured, limit float64) {
	t.Helper()
	t.Logf("measured=%.3g limit=%.3g %s in %s", measured, limit, what, t.Name())
}

// A preparedCase can be run on any number of back ends.
type preparedCase struct {
	testCase
	*builder
	memo *Memo
}

func (c testCase) prepare(small bool) preparedCase {
	b := newBuilder(c.name, small)
	c.build(b)
	b.shufflePages()
	return preparedCase{c, b, NewMemo(b.Program)}
}

func (c preparedCase) run(device backend.Backend) (outcome Outcome) {
	fail := func(format string, args ...any) Outcome {
		outcome.Faults = slices.Insert(outcome.Faults, 0, fmt.Sprintf(format, args...))
		return outcome
	}
	defer func() {
		if cause := recover(); cause != nil {
			fail("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	sets := 1
	if c.replay != nil {
		sets = 2
	}
	options := backend.Options{Limits: c.limits(), MaxPages: sets * c.pages, HostPages: sets * c.hostPages, Deterministic: c.deterministic}
	if c.HasSlots() {
		options.Slots, options.HostSlots = sets*c.slots, sets*c.hostSlots
	}
	executor, err := device.Compile(c.Program, options)
	if err != nil {
		return fail("Compile: %v", err)
	}
	defer func() {
		if err := executor.Close(); err != nil {
			fail("Close: %v", err)
		}
	}()
	pools, want := executor.Pools(), backend.Pools{Pages: options.MaxPages, HostPages: options.HostPages, Slots: options.Slots, HostSlots: options.HostSlots}
	if want.PageBytes, want.SlotBytes = pools.PageBytes, pools.SlotBytes; pools != want {
		return fail("the pools are %+v, want %+v", pools, want)
	}

	excused, doomed := c.followNaN()
	outcome = c.memo.trace(executor, check.Options{Coverage: c.coverage, ZerosTie: c.zerosTie}, c.batches, excused)
	for step, choices := range outcome.choices {
		for i, choice := range choices {
			if token := c.batches[step].Outputs[i].Token; doomed[step][token] && !choice.NonFinite {
				fail("step %d, token %d: a NaN in the sequence's embeddings was lost on its way to the choice", step, token)
			}
		}
	}
	if c.replay != nil && len(outcome.choices) == len(c.batches) {
		if err := c.replay(&replay{builder: c.builder, executor: executor, traced: outcome.choices}); err != nil {
			fail("%v", err)
		}
	}
	return outcome
}
