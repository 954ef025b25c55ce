package program

// ProjectAdd adds Matrix * In to Residual.
type ProjectAdd struct {
	Site
	In       Buffer
	Matrix   *Matrix
	Residual Buffer
	// Overwrite puts the result in Residual in place of adding it. A rank does so with its part of a [Sum].
	Overwrite bool
}

func (op *ProjectAdd) Ports() Ports {
	result := residual(&op.Residual, op.Overwrite)
	result.Matrix = op.Matrix
	return Ports{multiplies(&op.In, nil), result}
}

func (op *ProjectAdd) Weights() Weights   { return matrices(&op.Matrix) }
func (op *ProjectAdd) State() []State     { return nil }
func (op *ProjectAdd) Cost(*Program) Cost { return products(op.Matrix) }
func (op *ProjectAdd) Clone() Op          { return new(*op) }

// split keeps the columns that go with this rank's part of the input, if that is cut.
func (op *ProjectAdd) split(s *splitter) {
	columns, isCut := s.inputCut(op.In)
	if !isCut {
		s.add(op)
		return
	}
	s.summed(op, &op.Residual, &op.Overwrite, columns.First, func() { op.Matrix = columns.columns(op.Matrix) })
}
