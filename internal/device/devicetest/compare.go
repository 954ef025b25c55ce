package devicetest

import (
	"fmt"
	"math"
	"slices"
)

// MaxNMSE is the most normalised mean square error that a group of rows may have. A group is up to 16 judged rows of
// one step.
const MaxNMSE = 5e-4

const (
	groupRows = 16
	// A mean hides one bad row among small ones, or one bad value in a wide row, so each has a limit of its own that
	// rounding does not approach.
	maxRowNMSE = 10 * MaxNMSE
	// maxValueError is a share of the row's root mean square plus the value's own size.
	maxValueError = 0.25
	// fewValues is a count below which values may all be small by chance. They are then measured against the
	// operation's typical value.
	fewValues = 64
	// nearTie is the share of the scores' standard deviation within which back ends, which round their inputs to
	// bfloat16 or int8, may rank two candidates otherwise than the reference.
	nearTie = 0.03
)

// A pair is one row as the back end and the reference computed it.
type pair struct {
	*observation
	got, want []float32
}

// compare judges rows, given in step order. label tells one of the operation's outputs from another.
func (l *ledger) compare(label string, pairs []pair) {
	var all squares
	for _, p := range pairs {
		all.add(p)
	}
	typical := all.want / float64(all.count)
	for len(pairs) > 0 {
		rows := 1
		for rows < len(pairs) && pairs[rows].step == pairs[0].step {
			rows++
		}
		groups := (rows + groupRows - 1) / groupRows
		for g := range groups {
			l.compareGroup(label, pairs[g*rows/groups:(g+1)*rows/groups], typical)
		}
		pairs = pairs[rows:]
	}
}

func (l *ledger) compareGroup(label string, group []pair, typical float64) {
	var sum squares
	var worst pair
	worstNMSE, failed := -1.0, false
	for _, p := range group {
		var row squares
		row.add(p)
		sum.add(p)
		nmse, stray := row.nmse(typical), strayValues(p, row.size(typical))
		if bad := nmse > maxRowNMSE || len(stray) > 0; bad && !failed || bad == failed && nmse > worstNMSE {
			worst, worstNMSE, failed = p, nmse, bad
		}
	}
	nmse := sum.nmse(typical)
	l.nmse = max(l.nmse, nmse)
	if failed || nmse > MaxNMSE {
		l.fail(worst.observation, "%sNMSE %.1e in rows %d-%d, %s", label, nmse, group[0].row, group[len(group)-1].row, diagnose(worst, typical))
	}
}

// diagnose says how a row is wrong: by a factor, in some columns, or all over.
func diagnose(p pair, typical float64) string {
	var row squares
	row.add(p)
	column, product := 0, 0.0
	for i := range p.want {
		product += float64(p.got[i]) * float64(p.want[i])
		if distance(p.got[i], p.want[i]) > distance(p.got[column], p.want[column]) {
			column = i
		}
	}
	text := fmt.Sprintf("%.1e in this (slope %.3g); column %d got %.4g, want %.4g", row.nmse(typical), product/row.want, column, p.got[column], p.want[column])
	if stray := strayValues(p, row.size(typical)); len(stray) > 0 {
		text += fmt.Sprintf("; %d of %d columns far off, from %d to %d", len(stray), len(p.want), stray[0], stray[len(stray)-1])
	}
	return text
}

func strayValues(p pair, size float64) []int {
	var columns []int
	for i, want := range p.want {
		if distance(p.got[i], want) > maxValueError*(size+distance(want, 0)) || nonFinite(want) {
			columns = append(columns, i)
		}
	}
	return columns
}

// distance is infinite if either value is not finite, so that no comparison lets a NaN through.
func distance(a, b float32) float64 {
	if nonFinite(a) || nonFinite(b) {
		return math.Inf(1)
	}
	return math.Abs(float64(a) - float64(b))
}

// squares sums the squares of errors and of wanted values.
type squares struct {
	errors, want float64
	count        int
}

func (s *squares) add(p pair) {
	for i, want := range p.want {
		d := distance(p.got[i], want)
		s.errors += d * d
		if !nonFinite(want) {
			s.want += float64(want) * float64(want)
		}
	}
	s.count += len(p.want)
}

// size returns the root mean square against which errors are measured.
func (s *squares) size(typical float64) float64 {
	mean := s.want / float64(s.count)
	if s.count < fewValues {
		mean = max(mean, typical)
	}
	return math.Sqrt(mean)
}

func (s *squares) nmse(typical float64) float64 {
	if s.errors == 0 {
		return 0
	}
	size := s.size(typical)
	return s.errors / float64(s.count) / (size * size)
}

// A ranking holds the reference's scores, for judging a back end's choice of the best.
type ranking struct {
	scores []float64
	// slack returns how far a candidate's score may be from the back end's.
	slack func(candidate int) float64
	// zerosTie says that scores of zero tie exactly. Otherwise rounding may have lifted one past a relu.
	zerosTie bool
}

// checkSet returns what is wrong with the set chosen, where best is the reference's, or "".
func (r ranking) checkSet(noun string, chosen, best []int32) string {
	taken, due := make([]bool, len(r.scores)), make([]bool, len(r.scores))
	cut := math.Inf(1)
	for i := range chosen {
		taken[chosen[i]], due[best[i]] = true, true
		cut = min(cut, r.scores[best[i]])
	}
	differing, worst, worstExcess := 0, -1, 0.0
	passedOver := map[float64]int{}
	for i, score := range r.scores {
		if math.IsNaN(score) {
			return fmt.Sprintf("the score of %s %d is NaN", noun, i)
		}
		if lower, known := passedOver[score]; known && taken[i] && r.exact(score) {
			return fmt.Sprintf("%s %d is chosen over %d, though both score exactly %.5g", noun, i, lower, score)
		} else if !known && !taken[i] && math.Abs(score-cut) <= r.slack(i) {
			passedOver[score] = i
		}
		if taken[i] != due[i] {
			differing++
			if excess := math.Abs(score-cut) - r.slack(i); excess > worstExcess {
				worst, worstExcess = i, excess
			}
		}
	}
	if worst < 0 {
		return ""
	}
	return fmt.Sprintf("%d of %d choices differ; %s %d (chosen: %t) scores %.5g, the cut is %.5g ± %.2g",
		differing/2, len(chosen), noun, worst, taken[worst], r.scores[worst], cut, r.slack(worst))
}

// checkOrder returns what is wrong with the order of a list that should be best first, or "".
func (r ranking) checkOrder(chosen []int32) string {
	for i, later := range chosen {
		for _, earlier := range chosen[:i] {
			a, b := r.scores[earlier], r.scores[later]
			if b-a > r.slack(int(later)) || a == b && earlier > later {
				return fmt.Sprintf("in %v, %d (score %.5g) comes before %d (score %.5g)", chosen, earlier, a, later, b)
			}
		}
	}
	return ""
}

func (r ranking) exact(score float64) bool {
	return score != 0 || r.zerosTie || !slices.ContainsFunc(r.scores, func(s float64) bool { return s != 0 })
}

func deviation(values []float64) float64 {
	mean, sum := 0.0, 0.0
	for _, x := range values {
		mean += x / float64(len(values))
	}
	for _, x := range values {
		sum += (x - mean) * (x - mean)
	}
	return math.Sqrt(sum / float64(len(values)))
}
