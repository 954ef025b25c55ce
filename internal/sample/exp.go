package sample

import "math"

// negligible is how far below the peak a logit stops counting: a million such tokens hold under 1e-7 of the mass.
const negligible = 30

// expNegative returns e^x for x in [-negligible, 0], to a few units in the last place. It inlines, and is several
// times quicker than math.Exp.
func expNegative(x float32) float32 {
	const rounder = 3 << 22 // adding it leaves the nearest integer in the low bits
	t := float32(x * math.Log2E)
	rounded := t + rounder
	f := t - (rounded - rounder)
	p := 1 + f*(0.69314718+f*(0.24022211+f*(0.05550357+f*(0.00967077+f*0.00133953))))
	return math.Float32frombits(math.Float32bits(p) + math.Float32bits(rounded)<<23)
}

// sumExp returns the sum of e^(v-peak) over values that are at most peak.
func sumExp(values []float32, peak float32) float64 {
	sum := 0.0
	for _, v := range values {
		if x := v - peak; x > -negligible {
			sum += float64(expNegative(x))
		}
	}
	return sum
}
