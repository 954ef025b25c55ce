package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/operand"
)

// A floatType is a type whose values are stored one by one.
type floatType struct {
	name  string // as in package quant
	bytes int
	load  func(from op) vector
}

func (m *machine) floatKernels() string {
	types := []floatType{
		{"F32", 4, m.load},
		{"F16", 2, func(from op) vector { return m.apply(m.VCVTPH2PS, from) }},
		{"BF16", 2, func(from op) vector { return m.shift(m.apply(m.VPMOVZXWD, from), 16) }},
	}
	most := 3 // Each token takes a register, and one for each of four rows.
	if m.wide() {
		most = 6
	}
	var table strings.Builder
	for _, t := range types {
		fmt.Fprintf(&table, "quant.%s: %s,\n", t.name, series(most, func(tokens int) string { return m.dotsKernel(t, tokens) }))
	}
	fmt.Fprintf(&table, "quant.FP8: %s,\n", series(most, m.fp8Kernel))
	return fmt.Sprintf("dots: map[quant.Type][]dotsKernel{\n%s},\n", &table)
}

// dotsKernel sets the sums of some tokens with count rows, four at a time, over cols values: whole vectors. It
// prefetches from ahead as many bytes as it reads.
func (m *machine) dotsKernel(t floatType, tokens int) string {
	name := fmt.Sprint("Dots", t.name, "x", tokens)
	return m.kernel(name, "(sums *float32, rows *byte, stride, count, cols int, inputs **byte, ahead uintptr)", func() {
		// There are no registers left for the outer loop, so it counts in its arguments.
		offset, stride, ahead := m.GP64(), m.integer("stride"), m.pointer("ahead")
		inputs, triple := m.pointers("inputs", tokens, offset), m.triple(stride)
		m.loop(m.argument("count"), 4, func() {
			base, sums := m.integer("rows"), make([][4]vector, tokens)
			for token := range sums {
				sums[token] = [4]vector{m.zero(), m.zero(), m.zero(), m.zero()}
			}
			m.MOVQ(operand.U32(0), offset)
			m.loop(m.integer("cols"), m.lanes, func() {
				values := make([]vector, tokens)
				for token := range values {
					values[token] = m.load(inputs[token])
				}
				for row, start := range fourRows(base, stride, triple) {
					weights := t.load(start)
					for token := range values {
						m.VFMADD231PS(weights, values[token], sums[token][row])
					}
				}
				m.prefetch(ahead, lines(4*m.lanes*t.bytes))
				m.advance(ahead.Base, 4*m.lanes*t.bytes)
				m.advance(base, m.lanes*t.bytes)
				m.advance(offset, m.vectorBytes())
			})
			out := m.pointer("sums")
			for token, four := range sums {
				m.VMOVUPS(m.sumEach(four), out.Offset(token*sumRowBytes))
			}
			m.ADDQ(operand.U8(16), m.argument("sums"))
			m.ADDQ(stride, m.argument("rows"))
			m.ADDQ(triple, m.argument("rows"))
		})
	})
}

// sumEach returns the sums of four vectors' lanes, each added in the same order.
func (m *machine) sumEach(v [4]vector) vector {
	merge := func(low, high func(...op), a, b vector) vector {
		sum := m.apply(low, b, a)
		high(b, a, a)
		m.VADDPS(a, sum, sum)
		return sum
	}
	first, second := merge(m.VUNPCKLPS, m.VUNPCKHPS, v[0], v[1]), merge(m.VUNPCKLPS, m.VUNPCKHPS, v[2], v[3])
	return m.foldQuarters(m.VADDPS, merge(m.VUNPCKLPD, m.VUNPCKHPD, first, second))
}
