package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// A slicing has each rank work on a slice of a prompt's rows between the halves of a sum (sequence parallelism). A rank keeps the
// residual of its own rows only, and multiplies them by the matrices that every rank has. The ranks then gather what later
// operations read, where possible while the next product runs.
type slicing struct {
	gathers []*collective.RowGather
	sums    int // so far, sliced or not
	// projects says that some projection is sliced. With none, the gathers would carry more than the sums did.
	projects bool
	// product is the operation after the latest sum, if it is sliced, and else 0.
	product int
	// posted, unless nil, is on its way until the operation awaitedBy. It has that product's outputs, or else the sum.
	posted       *collective.RowGather
	awaitedBy    int
	postsOutputs bool
}

func (s *slicing) newGather(posted bool) *collective.RowGather {
	s.gathers = append(s.gathers, &collective.RowGather{Posted: posted, Sum: s.sums})
	return s.gathers[len(s.gathers)-1]
}

func addValues(g *collective.RowGather, d destination) {
	g.Add(d.sink.Values, driver.SizeOf[float32](d.buffer.stride), driver.SizeOf[float32](d.buffer.width))
}

func addStaged(g *collective.RowGather, d destination) {
	g.Add(d.sink.Staged, driver.SizeOf[bf16](d.buffer.stride), driver.SizeOf[bf16](d.buffer.width))
	g.Add(d.sink.Squares, driver.SizeOf[float32](d.buffer.squareParts()), driver.SizeOf[float32](d.buffer.squareParts()))
}

// A use is what the operations after one do with a buffer, up to the next that writes it.
type use struct {
	readers []int
	writer  int // past the last operation if there is none
	// values says that the staged form does not serve all the readers, and added that the writer adds to the buffer.
	values, added bool
}

func (c *compiler) useAfter(op int, b program.Buffer) use {
	u := use{writer: len(c.ports)}
	var norm *program.Norm
	for i := op + 1; i < u.writer; i++ {
		for _, port := range c.ports[i] {
			switch {
			case *port.Buffer != b:
			case port.Access&program.Outputs != 0:
				u.writer, u.added = i, port.Access == program.Add
			default:
				u.values = u.values || !port.Multiplied || len(u.readers) > 0 && port.Norm != norm
				u.readers, norm = append(u.readers, i), port.Norm
			}
		}
	}
	return u
}

// isSliced reports whether an operation is a sum that only products read, before another sum of all the step's tokens.
func (c *compiler) isSliced(op int) bool {
	sum, ok := c.program.Ops[op].(*program.Sum)
	if !ok || c.options.Offload != nil {
		return false
	}
	u := c.useAfter(op, sum.Residual)
	if u.values || len(u.readers) == 0 || u.writer >= c.program.Stage(op >= c.trunk).Keep {
		return false
	}
	_, ok = c.program.Ops[u.writer].(*program.Sum)
	return ok
}

// isReplicated reports whether an operation is one product, which is the same on all ranks.
func isReplicated(op program.Op) bool {
	project, projects := op.(*program.Project)
	_, routes := op.(*program.Route)
	return routes || projects && project.Replicated && len(project.Projections) <= kernels.MaxSegments
}

// sliceSum returns the lowering of the current operation, a sum, for sliced steps.
func (c *compiler) sliceSum(residual program.Buffer, sum *collective.AllReduce, to destination) lowering {
	s, u, collectives := &c.slicing, c.useAfter(c.index, residual), c.collectives
	if next := c.index + 1; u.readers[0] == next && isReplicated(c.program.Ops[next]) {
		s.product, u.readers = next, u.readers[1:]
	}
	staged, values := s.newGather(s.product > c.index), s.newGather(false)
	if addValues(values, to); len(u.readers) > 0 {
		addStaged(staged, to)
	}
	if staged.Posted && !staged.Empty() {
		s.posted, s.awaitedBy = staged, s.product
		if experts, ok := c.program.Ops[s.product+1].(*program.Experts); ok && experts.In == residual {
			s.awaitedBy++ // They first group their slots.
		}
	}
	nextIsWhole, deterministic := !c.isSliced(u.writer), c.options.Deterministic
	return func(l *launch.List, st *step) {
		collectives.LowerReduceScatter(l, sum, st.rows, deterministic)
		if collectives.LowerRowGather(l, staged, st.rows); nextIsWhole || st.traced {
			collectives.LowerRowGather(l, values, st.rows)
		}
	}
}

// multiplyReplicated is multiply for a product that may be sliced. The terms fill outputs, or else only this back end's own buffers.
func (c *compiler) multiplyReplicated(in kernels.Source, terms []term, outputs []program.Buffer) {
	s, collectives := &c.slicing, c.collectives
	if s.product == 0 || s.product != c.index {
		c.multiply(in, terms...)
		return
	}
	p, now, later, tapped := c.plainProduct(in, terms...), s.newGather(false), s.newGather(true), s.newGather(false)
	c.reservePartials(p)
	_, nextProjects := c.program.Ops[c.index+1].(*program.Project)
	for i, t := range terms {
		g := now
		if outputs != nil && s.posted == nil && nextProjects && !slices.Contains(c.ports[c.index+1].Buffers(), outputs[i]) {
			g = later
		}
		if addStaged(g, t.to); outputs != nil {
			if u := c.useAfter(c.index, outputs[i]); !u.values && !u.added {
				g = tapped
			}
		}
		addValues(g, t.to)
	}
	if s.projects = s.projects || outputs != nil; !later.Empty() {
		s.posted, s.awaitedBy, s.postsOutputs = later, c.index+1, true
	}
	c.add(func(l *launch.List, st *step) {
		if !st.sliced {
			p.lower(l, st.rows)
			return
		}
		first, count := collectives.OwnSlice(st.rows)
		p.lowerRows(l, first, count)
		collectives.LowerRowGather(l, now, st.rows)
		if st.traced {
			collectives.LowerRowGather(l, tapped, st.rows)
		}
		if collectives.LowerRowGather(l, later, st.rows); st.traced { // The taps read every output at once.
			collectives.AwaitRowGather(l, later, st.rows)
		}
	})
}

// awaitSlices adds the end of the gather that has travelled beside the current operation so far, if there is one.
func (c *compiler) awaitSlices() {
	s, collectives := &c.slicing, c.collectives
	if s.posted == nil || s.awaitedBy != c.index {
		return
	}
	g, ofOutputs := s.posted, s.postsOutputs
	s.posted, s.postsOutputs = nil, false
	c.add(func(l *launch.List, st *step) {
		if st.sliced && (!st.traced || !ofOutputs) {
			collectives.AwaitRowGather(l, g, st.rows)
		}
	})
}

// agreeOnSlices follows the last operation. Ranks with uneven shares may read different things, and then slice nothing.
func (c *compiler) agreeOnSlices() {
	if !c.slicing.projects || !c.collectives.Slices(c.limits.Tokens) {
		c.slicing.gathers = nil
	}
	c.slicesRows = c.collectives.ReserveSlices(c.slicing.gathers, c.limits.Tokens)
}
