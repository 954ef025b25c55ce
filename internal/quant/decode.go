package quant

import (
	"encoding/binary"
	"fmt"
	"math"
)

// Decode fills dst from the first blocks of src. It panics unless t is supported, dst is whole blocks and src
// holds that many.
func Decode(t Type, dst []float32, src []byte) {
	switch t {
	case F32:
		for i := range dst {
			dst[i] = math.Float32frombits(binary.LittleEndian.Uint32(src[4*i:]))
		}
	case F16:
		for i := range dst {
			dst[i] = half(src[2*i:])
		}
	case BF16:
		for i := range dst {
			dst[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(src[2*i:])) << 16)
		}
	case Q8_0:
		eachBlock(t, dst, src, decodeQ8)
	case Q4_K:
		eachBlock(t, dst, src, decodeQ4K)
	case Q5_K:
		eachBlock(t, dst, src, decodeQ5K)
	case Q6_K:
		eachBlock(t, dst, src, decodeQ6K)
	default:
		panic(fmt.Sprintf("quant: no decoder for %s", t))
	}
}

func eachBlock(t Type, dst []float32, src []byte, decode func(dst []float32, block []byte)) {
	values, bytes := t.Block()
	if len(dst)%values != 0 || len(src) < len(dst)/values*bytes {
		panic(fmt.Sprintf("quant: %d bytes are not %d values of %s", len(src), len(dst), t))
	}
	for ; len(dst) > 0; dst, src = dst[values:], src[bytes:] {
		decode(dst[:values], src[:bytes])
	}
}

func half(b []byte) float32 { return HalfToFloat(binary.LittleEndian.Uint16(b)) }

// A Q8_0 block is a half-precision scale and 32 signed bytes.
func decodeQ8(dst []float32, block []byte) {
	d := half(block)
	for i, q := range block[2:34] {
		dst[i] = d * float32(int8(q))
	}
}

// groupScale returns the step and the offset of one of the 8 groups of 32 values in a Q4_K or Q5_K block.
// Such a block opens with two halves, d and dmin, and 12 bytes that pack a 6-bit multiple of each for each group.
// Step times a code fits float32 exactly, so a fused multiply-add gives the same bits as two operations.
func groupScale(block []byte, group int) (step, offset float32) {
	packed := block[4:16]
	var scale, minimum byte
	if group < 4 {
		scale, minimum = packed[group]&63, packed[group+4]&63
	} else {
		scale = packed[group+4]&15 | packed[group-4]>>6<<4
		minimum = packed[group+4]>>4 | packed[group]>>6<<4
	}
	return half(block) * float32(scale), half(block[2:]) * float32(minimum)
}

// In a Q4_K block, each run of 32 bytes after the scales holds two groups, the first in the low nibbles.
func decodeQ4K(dst []float32, block []byte) {
	for group := range 8 {
		step, offset := groupScale(block, group)
		out, shift := dst[32*group:][:32], group&1*4
		for i, q := range block[16+group/2*32:][:32] {
			out[i] = step*float32(q>>shift&15) - offset
		}
	}
}

// A Q5_K block is a Q4_K block with 32 bytes before the nibbles. Their bit g is the fifth bit of group g.
func decodeQ5K(dst []float32, block []byte) {
	high := block[16:48]
	for group := range 8 {
		step, offset := groupScale(block, group)
		out, shift := dst[32*group:][:32], group&1*4
		for i, q := range block[48+group/2*32:][:32] {
			out[i] = step*float32(q>>shift&15|high[i]>>group&1<<4) - offset
		}
	}
}

// A Q6_K block is 128 bytes of low nibbles, 64 of high bit pairs, a signed scale for each 16 values, and a half.
// Each half of the block is four runs of 32 values, which share 64 bytes of nibbles and 32 of pairs.
func decodeQ6K(dst []float32, block []byte) {
	d := half(block[208:])
	for group := range 16 {
		side, run, start := group/8, group/2%4, group%2*16
		low, high := block[64*side+run%2*32+start:][:16], block[128+32*side+start:][:16]
		step, out := d*float32(int8(block[192+group])), dst[16*group:][:16]
		for i := range out {
			code := low[i]>>(run/2*4)&15 | high[i]>>(2*run)&3<<4
			out[i] = step * float32(int(code)-32)
		}
	}
}
