package doctor

import (
	"cmp"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/reference"
)

// nearTie is the share of the scores' standard deviation within which candidates may change places.
const nearTie = 0.05

func (o oracle) judgeRoute(f *finding, op *device.Route, rows []*observation) {
	bare, coarse := *op, oracle{coarse: true}
	bare.Norm = nil
	wanted, rough := reference.Route(op, firstInputs(rows)), reference.Route(&bare, coarse.input(op.Norm, firstInputs(rows)))
	// A few experts may all score alike by chance, which makes rounding no smaller.
	usual := 0.0
	for _, want := range wanted {
		usual += deviation(want.Scores) / float64(len(wanted))
	}
	var got, want, roughWeights reference.Rows
	for i, one := range rows {
		chosen := one.routing.Experts
		o.judgeExperts(f, one, op, wanted[i].Scores, rough[i].Scores, max(usual, deviation(wanted[i].Scores)))
		got, want = append(got, one.routing.Weights), append(want, reference.Weigh(op, wanted[i].Gates, chosen))
		roughWeights = append(roughWeights, reference.Weigh(op, rough[i].Gates, chosen))
	}
	if f.tensor = op.Router.Name; f.fault == "" {
		o.compare(f, rows, got, result{rows: want}, productLimit, func() reference.Rows { return roughWeights })
		f.column = -1
	}
}

// judgeChoice accepts any set in which no candidate left out clearly beats one taken.
func (o oracle) judgeChoice(f *finding, one *observation, noun string, chosen []int32, scores []float64, spread float64, rough func() []float64) {
	if slices.ContainsFunc(scores, math.IsNaN) {
		f.inFile = true
		f.fail(one, "the reference's scores are NaN")
		return
	}
	worst, best := closestCall(chosen, scores)
	if excess := scores[best] - scores[worst] - nearTie*o.slack*spread; excess > 0 && excess > 4*moved(scores, rough()) {
		f.fail(one, "it chose %s %d, which scores %.4g, over %d, which scores %.4g", noun, worst, scores[worst], best, scores[best])
	}
}

// closestCall returns the worst candidate taken and the best left out, which is the same one if none was.
func closestCall(chosen []int32, scores []float64) (worst, best int) {
	worst = int(slices.MinFunc(chosen, func(a, b int32) int { return cmp.Compare(scores[a], scores[b]) }))
	if len(chosen) == len(scores) {
		return worst, worst
	}
	best = -1
	taken := make([]bool, len(scores))
	for _, i := range chosen {
		taken[i] = true
	}
	for i, score := range scores {
		if !taken[i] && (best < 0 || score > scores[best]) {
			best = i
		}
	}
	return worst, best
}

// moved returns the most that rounding changed a score. Candidates that are ruled out do not count.
func moved(scores, rough []float64) (most float64) {
	for i, score := range scores {
		if !math.IsInf(score, -1) {
			most = max(most, math.Abs(rough[i]-score))
		}
	}
	return most
}

// judgeExperts first finds a set of groups that the chosen experts may have come from, in which no group left out
// clearly beats one kept. They are then judged against the other experts of those groups.
func (o oracle) judgeExperts(f *finding, one *observation, op *device.Route, scores, rough []float64, spread float64) {
	chosen := one.routing.Experts
	if op.Grouped() && !slices.ContainsFunc(scores, math.IsNaN) {
		margin := nearTie*o.slack*spread + 4*moved(scores, rough)
		kept := plausibleGroups(op, chosen, scores, float64(op.GroupBest)*margin, margin)
		if kept == nil {
			f.fail(one, "it chose the experts %v, which do not come from the best %d of the %d groups", chosen, op.GroupsKept, op.Groups)
			return
		}
		scores = slices.Clone(scores)
		for expert := range scores {
			if !slices.Contains(kept, int32(expert*op.Groups/len(scores))) {
				scores[expert] = math.Inf(-1)
			}
		}
	}
	o.judgeChoice(f, one, "expert", chosen, scores, spread, func() []float64 { return rough })
}

// plausibleGroups returns nil if there are none. A kept group need not have any of the chosen experts.
func plausibleGroups(op *device.Route, chosen []int32, scores []float64, groupMargin, expertMargin float64) []int32 {
	size := len(scores) / op.Groups
	totals, tops := make([]float64, op.Groups), make([]float64, op.Groups)
	var used, spare []int32
	for group := range int32(op.Groups) {
		sorted := slices.Sorted(slices.Values(scores[int(group)*size:][:size]))
		totals[group], tops[group] = mean(sorted[size-op.GroupBest:])*float64(op.GroupBest), sorted[size-1]
		if slices.ContainsFunc(chosen, func(expert int32) bool { return expert/int32(size) == group }) {
			used = append(used, group)
		} else {
			spare = append(spare, group)
		}
	}
	if len(used) > op.GroupsKept {
		return nil
	}
	slices.SortFunc(spare, func(a, b int32) int { return cmp.Compare(totals[b], totals[a]) })
	// A group with an expert that clearly beats a chosen one cannot have been kept, unless that choice was the fault.
	weakest, _ := closestCall(chosen, scores)
	harmless := slices.DeleteFunc(slices.Clone(spare), func(group int32) bool { return tops[group] > scores[weakest]+expertMargin })
	for _, others := range [][]int32{harmless, spare} {
		if lacking := op.GroupsKept - len(used); lacking <= len(others) {
			kept := slices.Concat(used, others[:lacking])
			if worst, best := closestCall(kept, totals); totals[best]-totals[worst] <= groupMargin {
				return kept
			}
		}
	}
	return nil
}
