package device

// Matrices returns the weight matrices that an operation uses.
func Matrices(op Op) []*Matrix {
	switch op := op.(type) {
	case *Embed:
		return []*Matrix{op.Table}
	case *Project:
		all := make([]*Matrix, len(op.Projections))
		for i, projection := range op.Projections {
			all[i] = projection.Matrix
		}
		return all
	case *ProjectAdd:
		return []*Matrix{op.Matrix}
	case *LatentAttention:
		return []*Matrix{op.KeyUp, op.ValueUp}
	case *FeedForward:
		return op.MLP.matrices()
	case *Route:
		return []*Matrix{op.Router}
	case *Experts:
		return append(op.Routed.matrices(), op.Shared.matrices()...)
	}
	return nil
}

func (m *GatedMLP) matrices() []*Matrix {
	if m == nil {
		return nil
	}
	return []*Matrix{m.Gate, m.Up, m.Down}
}
