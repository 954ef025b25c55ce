//go:build amd64 && !noasm

package cpu

import (
	"unsafe"

	"github.com/lucid/lucid/internal/quant"
)

// vector is a path in assembly. The generator in _asm fills in its kernels and says what each one does. The methods
// here cut the work to the kernels' sizes, check its bounds, and give what fills no vector to the portable twin.
type vector struct {
	lanes int

	quantised      map[quant.Type]*quantisedKernels
	quantiseGroups func(dst *byte, src *float32, groups int)
	dots           map[quant.Type][]dotsKernel // for 1 token, 2 and so on

	turnKeys   func(dst, rows *byte, stride, cols int)
	scoreHeads []scoreKernel // for 1 head, 2 and so on
	softenRows func(scores, heads *float32, count int)
	mixHeads   []mixKernel // for 1 head, 2 and so on
	rectify    func(total, scores, weights *float32, count int)

	gateValues   func(gates, ups *float32, count int)
	squareValues func(x *float32, count int) float32
	weighValues  func(dst, x, weights *float32, count int, factor float32)
	scaleValues  func(dst, x *float32, count int, factor float32)
	addValues    func(dst, x *float32, count int, factor float32)
	halveValues  func(dst *byte, x *float32, count int)
}

type (
	scoreKernel func(scores, queries *float32, keys *byte, cols int, ahead uintptr, step int)
	mixKernel   func(out *float32, width int, weights, heads *float32, values *byte, stride, rows int)
)

// span returns the address of the first count elements, having checked that they are there.
func span[T any](s []T, count int) *T {
	_ = s[count-1]
	return &s[0]
}

func bytesOf[T any](p *T) *byte { return (*byte)(unsafe.Pointer(p)) }

// share returns how many of the items left to give the next kernel, which takes at most most. Equal shares are
// faster than full ones followed by a small one.
func share(left, most int) int { return ceilDiv(left, ceilDiv(left, most)) }

// whole returns how many of count values fill whole vectors.
func (v *vector) whole(count int) int { return count &^ (v.lanes - 1) }

func (v *vector) quantises(kind quant.Type) bool { return v.quantised[kind] != nil }

func (v *vector) quantise(dst []group, src []float32) {
	v.quantiseGroups(bytesOf(&dst[0]), span(src, len(dst)*groupSize), len(dst))
}

// score gives each key a lane, so that no sum crosses lanes. It prefetches the next block, a share in each call.
func (v *vector) score(s *productScratch, keys *block, queries []float32, scores []sumRow) {
	panel, cols := 2*v.lanes, keys.cols
	turned, ahead, step := span(s.turned, 2*panel*cols), keys.ahead(keys.rows), 0
	if keys.next != nil {
		step = min(ceilDiv(8*panel, ceilDiv(len(scores), len(v.scoreHeads))), 64)
	}
	for row := 0; row < keys.rows; row += panel {
		v.turnKeys(turned, span(keys.data[row*keys.stride:], (panel-1)*keys.stride+2*cols), keys.stride, cols)
		for h := 0; h < len(scores); {
			n := share(len(scores)-h, len(v.scoreHeads))
			v.scoreHeads[n-1](&scores[h : h+n][0][row], span(queries[h*cols:], n*cols), turned, cols, ahead, step)
			h, ahead = h+n, ahead+uintptr(cols/4*step)
		}
	}
}

func (v *vector) soften(scores []sumRow, heads []softmax) {
	v.softenRows(&span(scores, len(heads))[0], &heads[0].peak, len(heads))
}

func (v *vector) mix(out []float32, width int, weights []sumRow, heads []softmax, values *block) {
	rows := span(values.data, (values.rows-1)*values.stride+2*width)
	for h := 0; h < len(heads); {
		n := share(len(heads)-h, len(v.mixHeads))
		v.mixHeads[n-1](span(out[h*width:], n*width), width, &span(weights[h:], n)[0], &heads[h].peak, rows, values.stride, values.rows)
		h += n
	}
}

func (v *vector) addRectified(total *sumRow, scores []sumRow, weights []float32) {
	v.rectify(&total[0], &span(scores, len(weights))[0], &weights[0], len(weights))
}

func (v *vector) gate(gates, ups []float32) {
	n := v.whole(len(gates))
	if n > 0 {
		v.gateValues(&gates[0], span(ups, n), n)
	}
	portable{}.gate(gates[n:], ups[n:])
}

func (v *vector) sumSquares(x []float32) (total float32) {
	n := v.whole(len(x))
	if n > 0 {
		total = v.squareValues(&x[0], n)
	}
	return total + portable{}.sumSquares(x[n:])
}

func (v *vector) weigh(dst, x, weights []float32, factor float32) {
	n := v.whole(len(x))
	if n > 0 {
		v.weighValues(span(dst, n), &x[0], span(weights, n), n, factor)
	}
	portable{}.weigh(dst[n:], x[n:], weights[n:], factor)
}

func (v *vector) scale(dst, x []float32, factor float32) {
	n := v.whole(len(x))
	if n > 0 {
		v.scaleValues(span(dst, n), &x[0], n, factor)
	}
	portable{}.scale(dst[n:], x[n:], factor)
}

func (v *vector) addScaled(dst, x []float32, factor float32) {
	n := v.whole(len(x))
	if n > 0 {
		v.addValues(span(dst, n), &x[0], n, factor)
	}
	portable{}.addScaled(dst[n:], x[n:], factor)
}

func (v *vector) toHalves(dst []byte, x []float32) {
	n := v.whole(len(x))
	if n > 0 {
		v.halveValues(span(dst, 2*n), &x[0], n)
	}
	portable{}.toHalves(dst[2*n:], x[n:])
}
