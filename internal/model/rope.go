package model

import (
	"fmt"
	"math"

	"github.com/lucid/lucid/internal/device"
)

// rope returns the rotation of the given number of values, paired as the file's format has them unless a key says.
func (b *builder) rope(dims int, base float64) *device.Rope {
	if dims%2 != 0 {
		b.reject("rope.dimension_count", dims, "must be even")
	}
	if b.err != nil {
		return &device.Rope{}
	}
	frequencies := make([]float64, dims/2)
	for i := range frequencies {
		frequencies[i] = math.Pow(base, -2*float64(i)/float64(dims))
	}
	rope := &device.Rope{Frequencies: frequencies, HalfSplit: b.checkpoint.HalfSplitRope}
	if b.has("rope.half_split") {
		rope.HalfSplit = b.boolOr("rope.half_split", false, "")
	}
	return rope
}

// stretch divides each frequency by its factor in rope_freqs.weight, where Llama 3.1 and later keep their scaling.
func (b *builder) stretch(rope *device.Rope) {
	const name = "rope_freqs.weight"
	if !b.hasTensor(outside, name) {
		return
	}
	for i, factor := range b.vector(outside, name, len(rope.Frequencies)) {
		if !(factor > 0) {
			b.fail(inFile(b.checkpoint, fmt.Errorf("tensor %s holds %g, but its factors must be positive; download the model again", name, factor)))
		}
		rope.Frequencies[i] /= float64(factor)
	}
}

func (b *builder) refuseRopeScaling() {
	const name = "rope.scaling.type"
	if !b.has(name) {
		// llama.cpp takes a factor without a type as linear.
		if factor := "rope.scaling.factor"; b.has(factor) {
			if value := b.floatOr(factor, 1, ""); value != 0 && value != 1 {
				b.refuse(fmt.Sprintf("linear RoPE scaling (%s is %g)", b.key(factor), value), useAnother)
			}
		}
		return
	}
	kind, err := b.checkpoint.String(b.key(name))
	switch {
	case b.fail(err), kind == "none":
	case kind == "yarn":
		b.refuse(fmt.Sprintf("YaRN (%s is %q), which DeepSeek's and Kimi's models need,", b.key(name), kind), useAnother)
	default:
		b.refuse(fmt.Sprintf("RoPE scaling (%s is %q)", b.key(name), kind), useAnother)
	}
}
