package cpu

import (
	"encoding/binary"
	"math"

	"github.com/lucid/lucid/internal/quant"
)

// portable is the path in plain Go, and the twin that each assembly kernel is tested against. Scalar integer
// products are no faster than float ones, so it decodes the weights and leaves the activations as they are.
type portable struct{}

func (portable) quantises(quant.Type) bool { return false }

func (portable) quantise(dst []group, src []float32) {
	for i := range dst {
		values := src[i*groupSize:][:groupSize]
		var peak float32
		for _, x := range values {
			peak = max(peak, x, -x)
		}
		g := group{scale: peak / 127}
		inverse, sum := 127/max(peak, tiniestPeak), 0
		for j, x := range values {
			g.values[j] = int8(math.RoundToEven(float64(x * inverse)))
			sum += int(g.values[j])
		}
		g.sum = g.scale * float32(sum)
		dst[i] = g
	}
}

// tiniestPeak keeps the inverse of a group's scale finite.
const tiniestPeak = 1e-30

// decodeCols is how much of a row is decoded at once: whole blocks of every type.
const decodeCols = 1024

func (portable) multiply(s *productScratch, b *block, in *activations, tokens []int32, sums []sumRow) {
	clear(sums[:len(tokens)])
	for col := 0; col < b.cols; col += decodeCols {
		weights := s.tile[:min(decodeCols, b.cols-col)]
		start, size := b.kind.RowBytes(col), b.kind.RowBytes(len(weights))
		for row := range b.rows {
			quant.Decode(b.kind, weights, b.data[row*b.stride+start:][:size])
			for i, token := range tokens {
				sums[i][row] += dot(weights, in.floatRow(int(token))[col:])
			}
		}
	}
}

// dot keeps four sums, so that an addition need not wait for the one before.
func dot(a, b []float32) float32 {
	var s0, s1, s2, s3 float32
	b = b[:len(a)]
	for len(a) >= 4 && len(b) >= 4 {
		s0 += a[0] * b[0]
		s1 += a[1] * b[1]
		s2 += a[2] * b[2]
		s3 += a[3] * b[3]
		a, b = a[4:], b[4:]
	}
	for i, x := range a {
		s0 += x * b[i]
	}
	return (s0 + s1) + (s2 + s3)
}

func exp(x float32) float32 { return float32(math.Exp(float64(x))) }

func (portable) soften(scores []sumRow, heads []softmax) {
	for h := range heads {
		row, peak := &scores[h], heads[h].peak
		for _, score := range row {
			peak = max(peak, score)
		}
		var total float32
		for i, score := range row {
			row[i] = exp(score - peak)
			total += row[i]
		}
		decay := exp(heads[h].peak - peak)
		heads[h] = softmax{peak: peak, total: heads[h].total*decay + total, decay: decay}
	}
}

func (p portable) mix(out []float32, width int, weights []sumRow, heads []softmax, values *block) {
	for h := range heads {
		row := out[h*width:][:width]
		p.scale(row, row, heads[h].decay)
	}
	var piece [widest]float32
	for r := range values.rows {
		for col := 0; col < width; col += widest {
			halves := values.data[r*values.stride+2*col:][:2*widest]
			for i := range piece {
				piece[i] = quant.HalfToFloat(binary.LittleEndian.Uint16(halves[2*i:]))
			}
			for h := range heads {
				p.addScaled(out[h*width+col:][:widest], piece[:], weights[h][r])
			}
		}
	}
}

func (portable) addRectified(total *sumRow, scores []sumRow, weights []float32) {
	for h, weight := range weights {
		for i, score := range &scores[h] {
			total[i] += weight * max(score, 0)
		}
	}
}

func (portable) gate(gates, ups []float32) {
	for i, x := range gates {
		gates[i] = x / (1 + exp(-x)) * ups[i]
	}
}

func (portable) sumSquares(x []float32) float32 { return dot(x, x) }

func (portable) weigh(dst, x, weights []float32, factor float32) {
	for i, value := range x {
		dst[i] = value * factor * weights[i]
	}
}

func (portable) scale(dst, x []float32, factor float32) {
	for i, value := range x {
		dst[i] = value * factor
	}
}

func (portable) addScaled(dst, x []float32, factor float32) {
	dst = dst[:len(x)]
	for i, value := range x {
		dst[i] += value * factor
	}
}

func (portable) toHalves(dst []byte, x []float32) {
	for i, value := range x {
		binary.LittleEndian.PutUint16(dst[2*i:], quant.FloatToHalf(value))
	}
}
