package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/operand"
)

// mixHeads is the most heads of a mix kernel: with two vectors of columns, their sums fill AVX2's registers.
const mixHeads = 6

func (m *machine) attentionKernels() string {
	return fmt.Sprintf("softenRows: %s,\nmixHeads: []mixKernel%s,\nrectify: %s,\n",
		m.softenKernel(), series(mixHeads, m.mixKernel), m.rectifyKernel())
}

// sumRow returns the places of a row of sums, vector by vector.
func (m *machine) sumRow(row mem) (places []mem) {
	for offset := 0; offset < sumRowBytes; offset += m.vectorBytes() {
		places = append(places, row.Offset(offset))
	}
	return places
}

func (m *machine) softenKernel() string {
	return m.kernel("Soften", "(scores, heads *float32, count int)", func() {
		scores, head := m.pointer("scores"), m.pointer("heads")
		m.loop(m.integer("count"), 1, func() {
			// A NaN may slip past the peak, but not past the total.
			before := m.broadcast(head.Offset(softmaxPeak))
			peak, total := before, m.zero()
			for _, place := range m.sumRow(scores) {
				peak = m.apply(m.VMAXPS, place, peak)
			}
			peak = m.broadcast(m.fold(m.VMAXPS, peak))
			for _, place := range m.sumRow(scores) {
				weight := m.exp(m.apply(m.VSUBPS, peak, m.load(place)))
				m.store(weight, place)
				m.VADDPS(weight, total, total)
			}
			decay := m.exp(m.apply(m.VSUBPS, peak, before))
			total = m.fold(m.VADDPS, total)
			m.VFMADD231SS(head.Offset(softmaxTotal), decay.AsX(), total)
			m.VMOVSS(peak.AsX(), head.Offset(softmaxPeak))
			m.VMOVSS(total, head.Offset(softmaxTotal))
			m.VMOVSS(decay.AsX(), head.Offset(softmaxDecay))
			m.advance(scores.Base, sumRowBytes)
			m.advance(head.Base, softmaxBytes)
		})
	})
}

func (m *machine) mixKernel(heads int) string {
	return m.kernel(fmt.Sprint("Mix", heads), "(out *float32, width int, weights, heads *float32, values *byte, stride, rows int)", func() {
		out, states, values := m.pointer("out"), m.pointer("heads"), m.integer("values")
		stride, outStride := m.integer("stride"), m.integer("width")
		m.SHLQ(operand.U8(2), outStride)
		eachOut := func(do func(head int, row mem)) {
			row := mem{Base: m.copyOf(out.Base)}
			for head := range heads {
				do(head, row)
				m.ADDQ(outStride, row.Base)
			}
		}
		m.loop(m.integer("width"), 2*m.lanes, func() {
			sums := make([][2]vector, heads)
			eachOut(func(head int, row mem) {
				decay := m.broadcast(states.Offset(head*softmaxBytes + softmaxDecay))
				sums[head] = [2]vector{m.apply(m.VMULPS, row, decay), m.apply(m.VMULPS, row.Offset(m.vectorBytes()), decay)}
			})
			row, weights := mem{Base: m.copyOf(values)}, m.pointer("weights")
			m.loop(m.integer("rows"), 1, func() {
				first, second := m.apply(m.VCVTPH2PS, row), m.apply(m.VCVTPH2PS, row.Offset(2*m.lanes))
				for head := range sums {
					weight := m.broadcast(weights.Offset(head * sumRowBytes))
					m.VFMADD231PS(first, weight, sums[head][0])
					m.VFMADD231PS(second, weight, sums[head][1])
				}
				m.ADDQ(stride, row.Base)
				m.advance(weights.Base, 4)
			})
			eachOut(func(head int, row mem) {
				m.store(sums[head][0], row)
				m.store(sums[head][1], row.Offset(m.vectorBytes()))
			})
			m.advance(out.Base, 2*m.vectorBytes())
			m.advance(values, m.vectorBytes())
		})
	})
}

func (m *machine) rectifyKernel() string {
	return m.kernel("Rectify", "(total, scores, weights *float32, count int)", func() {
		places, scores, weights, zero := m.sumRow(m.pointer("total")), m.pointer("scores"), m.pointer("weights"), m.zero()
		var totals []vector
		for _, place := range places {
			totals = append(totals, m.load(place))
		}
		m.loop(m.integer("count"), 1, func() {
			weight := m.broadcast(weights)
			for i, score := range m.sumRow(scores) {
				m.VFMADD231PS(m.apply(m.VMAXPS, score, zero), weight, totals[i]) // The first operand wins if it is NaN.
			}
			m.advance(scores.Base, sumRowBytes)
			m.advance(weights.Base, 4)
		})
		for i, place := range places {
			m.store(totals[i], place)
		}
	})
}
