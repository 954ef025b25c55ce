package devicetest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/device"
)

// A Verdict says how one operation fared over all of a checker's steps.
type Verdict struct {
	Op          int    // its index in the program
	Description string // its kind, site, types and sizes
	Rows        int    // compared with the reference
	// NMSE is the normalised mean square error of the worst group of rows. For Route it is that of the weights;
	// Select and Sample have none.
	NMSE float64
	// Fault describes the first fault, and lists the steps that had any. It is empty if the operation passed.
	Fault string
}

// Failed reports whether the operation had a fault.
func (v Verdict) Failed() bool { return v.Fault != "" }

func (v Verdict) String() string {
	if v.Failed() {
		return fmt.Sprintf("op %d %s: %s", v.Op, v.Description, v.Fault)
	}
	return fmt.Sprintf("op %d %s: %d rows, NMSE %.1e", v.Op, v.Description, v.Rows, v.NMSE)
}

// A ledger gathers one operation's observations and faults.
type ledger struct {
	observations []*observation
	nmse         float64
	faults       map[*step]string // the first of each step
}

func (l *ledger) fail(at *observation, format string, arguments ...any) {
	if l.faults == nil {
		l.faults = map[*step]string{}
	}
	if _, known := l.faults[at.step]; !known {
		l.faults[at.step] = fmt.Sprintf("%v, row %d at position %d: ", at.step, at.row, at.position.index) + fmt.Sprintf(format, arguments...)
	}
}

func (l *ledger) verdict(index int, op device.Op) Verdict {
	verdict := Verdict{Op: index, Description: describe(op), Rows: len(l.observations), NMSE: l.nmse}
	if len(l.faults) == 0 {
		return verdict
	}
	failed := slices.SortedFunc(maps.Keys(l.faults), func(a, b *step) int { return cmp.Compare(a.index, b.index) })
	var passed []*step
	for _, one := range l.observations {
		if _, bad := l.faults[one.step]; !bad {
			passed = append(passed, one.step)
		}
	}
	verdict.Fault = fmt.Sprintf("%s; tokens(/sequences) failing [%s], passing [%s]", l.faults[failed[0]], sizes(failed), sizes(passed))
	return verdict
}

// sizes lists the distinct shapes of the steps, which usually tells which kernel is at fault.
func sizes(steps []*step) string {
	const most = 14
	steps = slices.SortedFunc(slices.Values(steps), func(a, b *step) int {
		return cmp.Or(cmp.Compare(a.tokens, b.tokens), cmp.Compare(a.sequences, b.sequences))
	})
	var texts []string
	for _, s := range steps {
		texts = append(texts, strings.TrimSuffix(fmt.Sprintf("%d/%d", s.tokens, s.sequences), "/1"))
	}
	if texts = slices.Compact(texts); len(texts) > most {
		texts = slices.Replace(texts, most/2, len(texts)-most/2, "...")
	}
	return strings.Join(texts, " ")
}

func (s *step) String() string {
	return fmt.Sprintf("step %d (%d tokens, %d sequences)", s.index, s.tokens, s.sequences)
}
