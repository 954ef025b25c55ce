package mpi

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/lucid/lucid/internal/device"
)

// Groups returns the groups of this process's ranks. Every process must ask for the same number, and process p then has
// the ranks from p*local on. A world has one set of groups in use at a time.
func (w *World) Groups(local int) []device.Group {
	m := &meeting{channel: w.newChannel(groupTag), calls: make([]call, local)}
	groups := make([]device.Group, local)
	for i := range groups {
		m.calls[i].arrived, m.calls[i].done = make(chan struct{}), make(chan error, 1)
		groups[i] = &group{meeting: m, index: i}
	}
	return groups
}

// A meeting joins the ranks of one process. The first of them speaks to the other processes for all.
type meeting struct {
	*channel
	calls []call // by local rank
	total buffer
}

// A call holds one rank's arguments and results.
type call struct {
	values  []float32
	mine    []byte
	all     [][]byte
	arrived chan struct{}
	done    chan error
}

type group struct {
	*meeting
	index int
}

func (g *group) Rank() int { return g.world.rank*len(g.calls) + g.index }
func (g *group) Size() int { return g.world.Size() * len(g.calls) }

// Break frees the other ranks from waiting for one that has failed.
func (g *group) Break(err error) { _ = g.world.Break(err) }

func (g *group) Exchange(mine []byte) ([][]byte, error) {
	c := &g.calls[g.index]
	c.mine, c.all = mine, nil
	err := g.meet((*meeting).exchangeAll)
	return c.all, err
}

func (g *group) Sum(values []float32) error {
	g.calls[g.index].values = values
	return g.meet((*meeting).sum)
}

// meet has the first rank do the work once all have come. A rank whose arrival was taken always waits for the answer,
// so its arguments are not touched after it returns.
func (g *group) meet(work func(*meeting) error) error {
	w := g.world
	if c := &g.calls[g.index]; g.index > 0 {
		select {
		case c.arrived <- struct{}{}:
			return <-c.done
		case <-w.Broken():
			return w.Err()
		}
	}
	present := 1
	for present < len(g.calls) && w.Err() == nil {
		select {
		case <-g.calls[present].arrived:
			present++
		case <-w.Broken():
		}
	}
	err := w.Err()
	if err == nil {
		err = w.Break(work(g.meeting))
	}
	for i := 1; i < present; i++ {
		g.calls[i].done <- err
	}
	return err
}

func (m *meeting) exchangeAll() error {
	var encoded encoder
	for i := range m.calls {
		encoded.integer(len(m.calls[i].mine))
		encoded = append(encoded, m.calls[i].mine...)
	}
	processes, err := m.exchange(encoded)
	if err != nil {
		return err
	}
	for process, encoded := range processes {
		d := decoder{data: encoded}
		for range m.calls {
			size := d.count()
			for i := range m.calls { // each of which may change its own copy
				m.calls[i].all = append(m.calls[i].all, slices.Clone(d.data[:size]))
			}
			d.data = d.data[size:]
		}
		if d.damaged || len(d.data) > 0 {
			return fmt.Errorf("%s is out of step: it did not join an exchange with %d ranks", m.world.name(process), len(m.calls))
		}
	}
	return nil
}

// scatterFrom is the number of values from which a sum is bound by bandwidth, and no longer by latency.
const scatterFrom = 16 << 10

// sum adds each value's parts in the order of the ranks, so the bits depend neither on the number of values nor on how
// the ranks are spread over processes. A short sum takes one round of messages: every process gets all parts, and adds
// them. In a long one each process adds only its stretch of the values, and a second round spreads the results.
func (m *meeting) sum() error {
	w, local, count := m.world, len(m.calls), len(m.calls[0].values)
	scatter := count >= scatterFrom
	stretch := func(process int) (start, end int) {
		if !scatter {
			return 0, count
		}
		return count * process / w.Size(), count * (process + 1) / w.Size()
	}
	first, last := stretch(w.rank)
	width := last - first
	out, err := m.floats(&m.out, local*count)
	if err != nil {
		return err
	}
	in, err := m.floats(&m.in, w.Size()*local*width)
	if err != nil {
		return err
	}
	total, err := m.floats(&m.total, count)
	if err != nil {
		return err
	}

	for i := range m.calls {
		values := m.calls[i].values
		if len(values) != count {
			return fmt.Errorf("rank %d adds %d values where rank %d adds %d", w.rank*local+i, len(values), w.rank*local, count)
		}
		part := out[i*count:][:count]
		copy(part, values)
		copy(in[(w.rank*local+i)*width:], values[first:last])
		for process := range m.others {
			start, end := stretch(process)
			m.receive(asBytes(in[(process*local+i)*width:][:width]), process)
			m.send(asBytes(part[start:end]), process)
		}
	}
	if err := m.wait(); err != nil {
		return err
	}
	mine := total[first:last]
	copy(mine, in)
	for rank := 1; rank < w.Size()*local; rank++ {
		for i, value := range in[rank*width:][:len(mine)] {
			mine[i] += value
		}
	}
	if scatter {
		for process := range m.others {
			start, end := stretch(process)
			m.receive(asBytes(total[start:end]), process)
			m.send(asBytes(mine), process)
		}
		if err := m.wait(); err != nil {
			return err
		}
	}
	for i := range m.calls {
		copy(m.calls[i].values, total)
	}
	return nil
}

func (m *meeting) floats(b *buffer, count int) ([]float32, error) {
	memory, err := m.resize(b, 4*count)
	return unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/4), err
}

func asBytes(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}
