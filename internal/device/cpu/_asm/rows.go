package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// rows reads the same block of as many rows as a vector has lanes, and gives each row a lane. Sums then never
// cross lanes, and scales are decoded for all the rows at once.
type rows struct {
	*machine
	starts []mem
	bases  []reg.Register
	spare  mem // the next free place for setAside

	kind   blockType
	moved  int          // bytes by which starts have passed the start of the block
	cursor reg.Register // the step's place in a column, counted back from the column's end
}

func (m *machine) newRows() *rows {
	r := &rows{machine: m, spare: m.pointer("spare")}
	r.starts, r.bases = m.strided(m.integer("rows"), m.integer("stride"), m.lanes)
	return r
}

// eachStep unpacks as many blocks as the argument blocks says, and calls after at the end of each step.
func (r *rows) eachStep(t blockType, out sink, after func()) {
	r.kind, r.cursor = t, r.GP64()
	r.loop(r.integer("blocks"), 1, func() {
		unpack := t.open(r.machine, r)
		if t.steps > 1 {
			r.MOVQ(operand.I32(-t.steps*r.vectorBytes()), r.cursor)
			r.Label("step")
		}
		unpack(out)
		after()
		if t.steps > 1 {
			r.advance(r.cursor, r.vectorBytes())
			r.JNZ(operand.LabelRef("step"))
		}
		r.next(t.bytes - t.steps*r.moved)
	})
}

// next moves on in each row. A step may do so, and the next step's offsets are then that much further on.
func (r *rows) next(bytes int) {
	r.moved += bytes
	for _, base := range r.bases {
		r.advance(base, bytes)
	}
}

// transposed reads 16 bytes of each row. Vector i of the result holds each row's bytes from offset + 4i on.
func (r *rows) transposed(offset int) []vector {
	var v [4]vector
	for i := range v {
		var places []mem
		for row := i; row < r.lanes; row += 4 {
			places = append(places, r.starts[row].Offset(offset))
		}
		v[i] = r.quarters(places)
	}
	low01, high01 := r.apply(r.VPUNPCKLDQ, v[1], v[0]), r.apply(r.VPUNPCKHDQ, v[1], v[0])
	low23, high23 := r.apply(r.VPUNPCKLDQ, v[3], v[2]), r.apply(r.VPUNPCKHDQ, v[3], v[2])
	return []vector{
		r.apply(r.VPUNPCKLQDQ, low23, low01), r.apply(r.VPUNPCKHQDQ, low23, low01),
		r.apply(r.VPUNPCKLQDQ, high23, high01), r.apply(r.VPUNPCKHQDQ, high23, high01),
	}
}

// halves reads an F16 from each row.
func (r *rows) halves(offset int) vector {
	eight := func(starts []mem) vector {
		v := r.YMM()
		r.VPBROADCASTW(starts[0].Offset(offset), v)
		for i := 1; i < 8; i++ {
			r.VPINSRW(operand.U8(i), starts[i].Offset(offset), v.AsX(), v.AsX())
		}
		return v
	}
	v := eight(r.starts)
	if !r.wide() {
		return r.apply(r.VCVTPH2PS, v.AsX())
	}
	r.VINSERTI32X4(operand.U8(1), eight(r.starts[8:]).AsX(), v, v)
	return r.apply(r.VCVTPH2PS, v)
}

// spareVectors is the room that package cpu gives setAside.
const spareVectors = 64

// setAside moves vectors to memory, since AVX2 has too few registers to hold a block.
func (r *rows) setAside(vectors ...vector) (places []mem) {
	for _, v := range vectors {
		if r.spare.Disp >= spareVectors*r.vectorBytes() {
			panic("a block sets too many vectors aside")
		}
		r.store(v, r.spare)
		places, r.spare = append(places, r.spare), r.spare.Offset(r.vectorBytes())
	}
	return places
}
