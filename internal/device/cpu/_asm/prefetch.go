package main

// streamCount is the number of places at which quantised weights are prefetched side by side. Two read faster than
// one or four, and so do prefetches that are spread evenly among the arithmetic.
const streamCount = 2

func lines(bytes int) int { return (bytes + cacheLine - 1) / cacheLine }

// prefetch asks for count cache lines.
func (m *machine) prefetch(from mem, count int) {
	for line := range count {
		if m.wide() { // A panel is twice the size here, and would push the tile out of the first level.
			m.PREFETCHT1(from.Offset(line * cacheLine))
		} else {
			m.PREFETCHT0(from.Offset(line * cacheLine))
		}
	}
}

// newStreams loads the arguments ahead and gap: where the first stream starts, and the distance between streams.
// The streams share a base, and so move together.
func (m *machine) newStreams() []mem {
	ahead := m.integer("ahead")
	return []mem{{Base: ahead}, {Base: ahead, Index: m.integer("gap"), Scale: 1}}
}

// prefetchStreams asks for the lines from first to before end, which are counted across the streams.
func (m *machine) prefetchStreams(streams []mem, first, end int) {
	for i := first; i < end; i++ {
		m.prefetch(streams[i%streamCount].Offset(i/streamCount*cacheLine), 1)
	}
}

// A prefetcher is a sink that spreads the prefetches of a block over its codes.
type prefetcher struct {
	sink
	machine      *machine
	streams      []mem
	lines, calls int // in a block
	done         int // calls
}

func (p *prefetcher) codes(group, index int, codes vector) {
	p.sink.codes(group, index, codes)
	p.machine.prefetchStreams(p.streams, p.lines*p.done/p.calls, p.lines*(p.done+1)/p.calls)
	p.done++
}
