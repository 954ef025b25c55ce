package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/operand"
)

// A product of quantised weights has two forms. For one token the unpacked codes are multiplied at once. For more
// they go to a tile, which then serves every token. Both do the same arithmetic in the same order.

// tileTokens is the most tokens of a tile kernel: with a panel of two vectors, their sums fill AVX2's registers.
const tileTokens = 6

func (m *machine) quantisedKernels(types *machine) string {
	var table strings.Builder
	tiles := map[codeKind]string{}
	for _, t := range blockTypes() {
		l := m.layoutOf(t.codes)
		if tiles[l.name] == "" {
			tiles[l.name] = series(tileTokens, func(tokens int) string { return m.tileKernel(l, tokens) })
		}
		fmt.Fprintf(&table, "quant.%s: {\ndirect: %s,\nunpack: %s,\ntile: []tileKernel%s,\ntileGroupBytes: %d,\n},\n",
			t.name, types.directKernel(t, l), types.unpackKernel(t, l), tiles[l.name], l.slots()*panelVectors*m.vectorBytes())
	}
	return fmt.Sprintf("quantised: map[quant.Type]*quantisedKernels{\n%s},\nquantiseGroups: %s,\n", &table, m.quantiseKernel())
}

func (t blockType) identifier() string { return strings.ReplaceAll(t.name, "_", "") }

// A directSink multiplies by one token.
type directSink struct {
	*machine
	layout layout
	groups mem
	sums   map[[2]int]vector // by group and run
	total  vector
}

func (d *directSink) group(group int) mem { return d.groups.Offset(group * groupBytes) }

func (d *directSink) codes(group, run, index int, codes vector) {
	sum, started := d.sums[[2]int{group, run}]
	if !started {
		sum = d.startSum(d.layout.runs[run], d.group(group))
	}
	sums := []vector{sum}
	d.addProducts(d.layout.runs[run], sums, []vector{codes}, d.broadcast(d.group(group).Offset(4*index)))
	d.sums[[2]int{group, run}] = sums[0]
}

func (d *directSink) scale(group, run int, scale vector) {
	sum := d.sums[[2]int{group, run}]
	d.scaleSums(d.layout.runs[run], []vector{sum}, func(int) vector { return scale })
	d.VFMADD213PS(d.total, d.broadcast(d.group(group).Offset(groupScale)), sum)
	d.total = sum
}

func (d *directSink) minimum(group, index int, minimum vector) {
	d.VFNMADD231PS(minimum, d.broadcast(d.group(group).Offset(d.layout.minimums[index])), d.total)
}

// directKernel multiplies count rows in each lane, and stores a vector of sums for each. A lane's rows lie skip bytes
// from the end of one to the start of the next. See [lookout] for limit and jump.
func (m *machine) directKernel(t blockType, l layout) string {
	const signature = "(sums *float32, rows *byte, stride, blocks int, groups *byte, spare *float32, count, skip int, limit, jump uintptr)"
	return m.kernel("Direct"+t.identifier(), signature, func() {
		in := m.newRows()
		m.loop(m.argument("count"), 1, func() {
			total := m.zero()
			out := &directSink{machine: m, layout: l, groups: m.pointer("groups"), sums: map[[2]int]vector{}, total: total}
			prefetching, t := newLookout(splitter{m, l, out}, in, t)
			in.eachStep(t, prefetching, func() {
				m.VMOVAPS(out.total, total)
				m.advance(out.groups.Base, t.stepValues()/groupSize*groupBytes)
			})
			m.store(total, m.pointer("sums"))
			m.ADDQ(operand.U8(m.vectorBytes()), m.argument("sums"))
			for _, base := range in.bases {
				m.ADDQ(m.argument("skip"), base)
			}
		})
	})
}

// A tileSink fills one half of a panel's tile.
type tileSink struct {
	*machine
	layout layout
	tile   mem
}

func (s tileSink) put(group, slot int, v vector) {
	s.store(v, s.slot(s.tile, group*s.layout.slots()+slot, 0))
}

func (s tileSink) codes(group, run, index int, v vector) {
	s.put(group, s.layout.codeSlot(run, index), v)
}
func (s tileSink) scale(group, run int, v vector)     { s.put(group, s.layout.scaleSlot(run), v) }
func (s tileSink) minimum(group, index int, v vector) { s.put(group, s.layout.minimumSlot(index), v) }

func (m *machine) unpackKernel(t blockType, l layout) string {
	return m.kernel("Unpack"+t.identifier(), "(tile *float32, rows *byte, stride, blocks int, spare *float32)", func() {
		in, tile := m.newRows(), m.pointer("tile")
		in.eachStep(t, splitter{m, l, tileSink{m, l, tile}}, func() {
			m.advance(tile.Base, m.slot(tile, t.stepValues()/groupSize*l.slots(), 0).Disp)
		})
	})
}

// panelGroupBytes is the most bytes that a group of a panel can take in the weights.
func (m *machine) panelGroupBytes(l layout) (most int) {
	for _, t := range blockTypes() {
		if m.layoutOf(t.codes).name == l.name {
			most = max(most, panelVectors*m.lanes*t.bytes*groupSize/t.values)
		}
	}
	return most
}

// tileKernel adds a tile's products with some tokens to their sums. The float sums stay in memory, which leaves
// the registers to the integer ones. For each group it prefetches, and moves the streams on by step.
func (m *machine) tileKernel(l layout, tokens int) string {
	name := fmt.Sprint("Tile", l.name, tokens)
	return m.kernel(name, "(sums, tile *float32, groups int, inputs **byte, offset int, ahead uintptr, gap, step int)", func() {
		offset := m.integer("offset")
		inputs := m.pointers("inputs", tokens, offset)
		sums, tile, ahead := m.pointer("sums"), m.pointer("tile"), m.newStreams()
		m.loop(m.integer("groups"), 1, func() {
			m.prefetchStreams(ahead, 0, streamCount*lines(m.panelGroupBytes(l)/streamCount))
			for run := range l.runs {
				m.scaleRun(l, run, m.sumRun(l, run, tile, inputs), tile, inputs, sums)
			}
			m.advance(tile.Base, m.slot(tile, l.slots(), 0).Disp)
			m.advance(offset, groupBytes)
			m.ADDQ(m.argument("step"), ahead[0].Base)
		})
	})
}

// sumRun returns the integer sums of a run, for each token and each half of the panel.
func (m *machine) sumRun(l layout, run int, tile mem, inputs []mem) []vector {
	r, sums := l.runs[run], make([]vector, panelVectors*len(inputs))
	for i := range sums {
		sums[i] = m.startSum(r, inputs[i/panelVectors])
	}
	for index := r.first; index < r.first+r.count; index++ {
		codes := m.loadSlot(tile, l.codeSlot(run, index))
		for token, group := range inputs {
			m.addProducts(r, sums[token*panelVectors:][:panelVectors], codes, m.broadcast(group.Offset(4*index)))
		}
	}
	return sums
}

func (m *machine) loadSlot(tile mem, slot int) []vector {
	return []vector{m.load(m.slot(tile, slot, 0)), m.load(m.slot(tile, slot, 1))}
}

// scaleRun adds a run's sums to the totals in memory.
func (m *machine) scaleRun(l layout, run int, sums []vector, tile mem, inputs []mem, totals mem) {
	// each calls do for every sum, with a field of its token's group in every lane.
	each := func(field int, do func(i int, value vector)) {
		for token, group := range inputs {
			value := m.broadcast(group.Offset(field))
			for half := range panelVectors {
				do(token*panelVectors+half, value)
			}
		}
	}
	total := func(i int) mem { return totals.Offset(i/panelVectors*sumRowBytes + i%panelVectors*m.vectorBytes()) }
	scales := m.loadSlot(tile, l.scaleSlot(run))
	m.scaleSums(l.runs[run], sums, func(i int) vector { return scales[i%panelVectors] })
	each(groupScale, func(i int, scale vector) { m.VFMADD213PS(total(i), scale, sums[i]) })
	if run == len(l.runs)-1 {
		for index, field := range l.minimums {
			minimums := m.loadSlot(tile, l.minimumSlot(index))
			each(field, func(i int, sum vector) { m.VFNMADD231PS(minimums[i%panelVectors], sum, sums[i]) })
		}
	}
	for i, sum := range sums {
		m.store(sum, total(i))
	}
}
