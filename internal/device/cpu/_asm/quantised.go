package main

import (
	"fmt"
	"strings"
)

// A product of quantised weights has two forms. For one token the unpacked codes are multiplied at once. For more
// they go to a tile, which then serves every token. Both do the same arithmetic in the same order.

// tileTokens is the most tokens of a tile kernel: with a panel of two vectors, their sums fill AVX2's registers.
const tileTokens = 6

func (m *machine) quantisedKernels() string {
	var table strings.Builder
	tiles := map[codeKind]string{}
	for _, t := range blockTypes() {
		l := m.layoutOf(t.codes)
		if tiles[l.name] == "" {
			tiles[l.name] = series(tileTokens, func(tokens int) string { return m.tileKernel(l, tokens) })
		}
		fmt.Fprintf(&table, "quant.%s: {\ndirect: %s,\nunpack: %s,\ntile: []tileKernel%s,\ntileGroupBytes: %d,\n},\n",
			t.name, m.directKernel(t, l), m.unpackKernel(t, l), tiles[l.name], l.slots()*panelVectors*m.vectorBytes())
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
	d.sums[[2]int{group, run}] = d.addProducts(sum, codes, d.apply(d.VPBROADCASTD, d.group(group).Offset(4*index)))
}

func (d *directSink) scale(group, run int, scale vector) {
	sum := d.sums[[2]int{group, run}]
	d.scaleSum(sum, scale, d.broadcast(d.group(group).Offset(groupScale)), d.total)
	d.total = sum
}

func (d *directSink) minimum(group int, minimum vector) {
	d.VFNMADD231PS(minimum, d.broadcast(d.group(group).Offset(groupSum)), d.total)
}

func (m *machine) directKernel(t blockType, l layout) string {
	return m.kernel("Direct"+t.identifier(), "(sums *float32, rows *byte, stride, blocks int, groups *byte, spare *float32, ahead uintptr)", func() {
		in, ahead, total := m.newRows(), m.pointer("ahead"), m.zero()
		out := &directSink{machine: m, layout: l, groups: m.pointer("groups"), sums: map[[2]int]vector{}, total: total}
		groups, bytes := t.values/groupSize, t.bytes*m.lanes
		m.loop(m.integer("blocks"), 1, func() {
			t.unpack(m, in, splitter{m, l, out, func(group int) {
				m.prefetch(ahead, lines(bytes)*group/groups, lines(bytes)*(group+1)/groups)
			}})
			m.VMOVAPS(out.total, total)
			in.next(t.bytes)
			m.advance(out.groups.Base, groups*groupBytes)
			m.advance(ahead.Base, bytes)
		})
		m.store(total, m.pointer("sums"))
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
func (s tileSink) scale(group, run int, v vector) { s.put(group, s.layout.scaleSlot(run), v) }
func (s tileSink) minimum(group int, v vector)    { s.put(group, s.layout.minimumSlot(), v) }

func (m *machine) unpackKernel(t blockType, l layout) string {
	return m.kernel("Unpack"+t.identifier(), "(tile *float32, rows *byte, stride, blocks int, spare *float32)", func() {
		in, tile := m.newRows(), m.pointer("tile")
		m.loop(m.integer("blocks"), 1, func() {
			t.unpack(m, in, splitter{m, l, tileSink{m, l, tile}, func(int) {}})
			in.next(t.bytes)
			m.advance(tile.Base, m.slot(tile, t.values/groupSize*l.slots(), 0).Disp)
		})
	})
}

// groupLines is the most cache lines that a group of a panel can take in the weights.
func (m *machine) groupLines(l layout) (most int) {
	for _, t := range blockTypes() {
		if m.layoutOf(t.codes).name == l.name {
			most = max(most, lines(panelVectors*m.lanes*t.bytes*groupSize/t.values))
		}
	}
	return most
}

// tileKernel adds a tile's products with some tokens to their sums. The float sums stay in memory, which leaves
// the registers to the integer ones. For each group it prefetches at ahead, and moves that on by step.
func (m *machine) tileKernel(l layout, tokens int) string {
	name := fmt.Sprint("Tile", l.name, tokens)
	return m.kernel(name, "(sums, tile *float32, groups int, inputs **byte, offset int, ahead uintptr, step int)", func() {
		offset := m.integer("offset")
		inputs := m.pointers("inputs", tokens, offset)
		sums, tile, ahead, step := m.pointer("sums"), m.pointer("tile"), m.pointer("ahead"), m.integer("step")
		m.loop(m.integer("groups"), 1, func() {
			m.prefetch(ahead, 0, m.groupLines(l))
			for run := range l.runs {
				m.scaleRun(l, run, m.sumRun(l, run, tile, inputs), tile, inputs, sums)
			}
			m.advance(tile.Base, m.slot(tile, l.slots(), 0).Disp)
			m.advance(offset, groupBytes)
			m.ADDQ(step, ahead.Base)
		})
	})
}

func (m *machine) sumRun(l layout, run int, tile mem, inputs []mem) [][panelVectors]vector {
	r, sums := l.runs[run], make([][panelVectors]vector, len(inputs))
	for index := r.first; index < r.first+r.count; index++ {
		slot := l.codeSlot(run, index)
		codes := [panelVectors]vector{m.load(m.slot(tile, slot, 0)), m.load(m.slot(tile, slot, 1))}
		for token, group := range inputs {
			activations := m.apply(m.VPBROADCASTD, group.Offset(4*index))
			for half := range codes {
				if index == r.first {
					sums[token][half] = m.startSum(r, group)
				}
				sums[token][half] = m.addProducts(sums[token][half], codes[half], activations)
			}
		}
	}
	return sums
}

func (m *machine) scaleRun(l layout, run int, runSums [][panelVectors]vector, tile mem, inputs []mem, sums mem) {
	slot := l.scaleSlot(run)
	scales := [panelVectors]vector{m.load(m.slot(tile, slot, 0)), m.load(m.slot(tile, slot, 1))}
	for token, group := range inputs {
		activationScale := m.broadcast(group.Offset(groupScale))
		var activationSum vector
		if l.minimum && run == len(l.runs)-1 {
			activationSum = m.broadcast(group.Offset(groupSum))
		}
		for half, sum := range runSums[token] {
			total := sums.Offset(token*sumRowBytes + half*m.vectorBytes())
			m.scaleSum(sum, scales[half], activationScale, total)
			if activationSum != nil {
				m.VFNMADD231PS(m.slot(tile, l.minimumSlot(), half), activationSum, sum)
			}
			m.store(sum, total)
		}
	}
}
