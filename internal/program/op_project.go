package program

import "slices"

// Project multiplies one input, normalised if Norm is set, by several matrices. Each keeps its own type and its
// own output.
type Project struct {
	Site
	In          Buffer
	Norm        *Norm
	Projections []Projection
	// Replicated says that the program is a rank's, and that every rank has the whole operation.
	Replicated bool
}

// A Projection is one product of a [Project]: Out = Matrix * input.
type Projection struct {
	Matrix *Matrix
	Out    Buffer
}

func (op *Project) Ports() Ports {
	ports := Ports{multiplies(&op.In, op.Norm)}
	for i := range op.Projections {
		p := &op.Projections[i]
		ports = append(ports, Port{Buffer: &p.Out, Access: Write, Matrix: p.Matrix})
	}
	return ports
}

func (op *Project) Weights() (w Weights) {
	for i := range op.Projections {
		w.Matrices = append(w.Matrices, &op.Projections[i].Matrix)
	}
	return w.norm("Norm", op.Norm)
}

func (op *Project) State() []State     { return nil }
func (op *Project) Cost(*Program) Cost { return products(Matrices(op)...) }

func (op *Project) Clone() Op {
	own := *op
	own.Projections = slices.Clone(op.Projections)
	return &own
}

// split keeps the rows that this rank's heads read, or its part of the vocabulary. Any other matrix is replicated.
func (op *Project) split(s *splitter) {
	if head := op.Projections; len(head) == 1 && head[0].Matrix.Rows >= s.ranks && s.isLogits(head[0].Out) {
		op.splitLogits(s)
		return
	}
	var own []Projection
	op.Replicated = true
	for _, projection := range op.Projections {
		if rows, isCut := s.outputCut(projection.Out); isCut {
			if op.Replicated = false; rows.Len() == 0 {
				continue
			}
			projection.Matrix = rows.rows(projection.Matrix)
		}
		own = append(own, projection)
	}
	if op.Projections = own; len(own) > 0 {
		s.add(op)
	}
}

func (op *Project) splitLogits(s *splitter) {
	head := &op.Projections[0]
	gather := &Gather{Site: after(op, "gather"), Rank: s.Rank, Widths: make([]int, s.ranks)}
	for rank := range gather.Widths {
		gather.Widths[rank] = s.tokens(head.Matrix.Rows, rank).Len()
	}
	gather.In = s.private("part", head.Out, gather.Widths[s.Rank])
	head.Matrix = s.table(head.Matrix)
	gather.Out = s.bindWhole(head.Out)
	s.add(op)
	head.Out = gather.In
	s.append(gather)
}
