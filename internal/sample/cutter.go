package sample

import (
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// Scores are binned by their distance below the peak, 128 bins to an octave from 2^-10 to 2^6, so that a cut is
// found by sorting one bin in place of the vocabulary.
const (
	bins     = 16 * 128
	firstBin = (127 - 10) * 128
)

func binOf(distance float32) int {
	return min(max(int(math.Float32bits(distance)&^(1<<31)>>16)-firstBin, 0), bins-1)
}

// A cutter finds where the filters of [device.Sampling] cut the scores.
type cutter struct {
	weights [bins]float64
	scratch []float32 // one for each token
}

// floor returns the lowest score that passes all the filters.
func (c *cutter) floor(scores []float32, peak float32, sampling *device.Sampling) float32 {
	c.scratch = slices.Grow(c.scratch[:0], len(scores))[:len(scores)]
	floor := float32(-math.MaxFloat32)
	if sampling.MinP > 0 {
		floor = peak + float32(math.Log(float64(min(sampling.MinP, 1))))
	}
	if sampling.TopK > 0 && int(sampling.TopK) < len(scores) {
		floor = max(floor, c.topK(scores, peak, int(sampling.TopK)))
	}
	if sampling.TopP > 0 && sampling.TopP < 1 {
		floor = c.topP(scores, peak, floor, float64(sampling.TopP))
	}
	return floor
}

// topK returns the k-th highest score.
func (c *cutter) topK(scores []float32, peak float32, k int) float32 {
	clear(c.weights[:])
	for _, score := range scores {
		c.weights[binOf(peak-score)]++
	}
	members, left := c.crossing(scores, peak, float32(math.Inf(-1)), float64(k))
	return members[len(members)-int(left)]
}

// topP returns the lowest of the fewest best scores that hold the given share of the mass at or above floor.
func (c *cutter) topP(scores []float32, peak, floor float32, share float64) float32 {
	clear(c.weights[:])
	exponentiate(c.scratch, scores, peak)
	for i, score := range scores {
		if score >= floor {
			c.weights[binOf(peak-score)] += float64(c.scratch[i])
		}
	}
	total := 0.0
	for _, weight := range &c.weights {
		total += weight
	}
	members, left := c.crossing(scores, peak, floor, share*total)
	for _, score := range slices.Backward(members) {
		floor = score
		if left -= float64(expNegative(score - peak)); left <= 0 {
			break
		}
	}
	return floor
}

// crossing finds the bin in which the running sum of weights reaches target. It returns that bin's scores from
// floor up, in ascending order, and the part of the target that they must supply.
func (c *cutter) crossing(scores []float32, peak, floor float32, target float64) (members []float32, left float64) {
	bin := 0
	for ; bin < bins-1 && c.weights[bin] < target; bin++ {
		target -= c.weights[bin]
	}
	members = c.scratch[:0]
	for _, score := range scores {
		if binOf(peak-score) == bin && score >= floor {
			members = append(members, score)
		}
	}
	slices.Sort(members)
	return members, target
}
