package program

// LoadHidden joins EmbeddingNorm(Embedding) and StateNorm of the saved hidden row that the batch names for the token, and sets Out to some
// Columns of that.
type LoadHidden struct {
	Site
	Embedding                Buffer
	EmbeddingNorm, StateNorm *Norm
	Out                      Buffer
	Columns                  Span
}

func (op *LoadHidden) Ports() Ports { return Ports{reads(&op.Embedding), writes(&op.Out)} }
func (op *LoadHidden) Weights() Weights {
	return Weights{}.norm("EmbeddingNorm", op.EmbeddingNorm).norm("StateNorm", op.StateNorm)
}
func (op *LoadHidden) State() []State     { return nil }
func (op *LoadHidden) Cost(*Program) Cost { return Cost{} }
func (op *LoadHidden) Clone() Op          { return new(*op) }

// split shares out the columns of the product that reads them, if there are enough for all ranks.
func (op *LoadHidden) split(s *splitter) {
	if m := s.outputMatrix(op.Out); m != nil && m.Cols >= s.ranks*columnUnit(m) {
		op.Columns = Deal(m.Cols, columnUnit(m), s.Rank, s.ranks)
		s.cutOutput(op.Out, op.Columns)
	}
	s.add(op)
}
