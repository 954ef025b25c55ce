package device

import "slices"

// Matrices returns the weight matrices that an operation uses.
func Matrices(op Op) (all []*Matrix) {
	withMatrices(op, func(m *Matrix) *Matrix {
		all = append(all, m)
		return m
	})
	return all
}

// WithMatrices returns a copy of the program in which each use of a matrix is replaced.
func (p *Program) WithMatrices(replace func(*Matrix) *Matrix) *Program {
	changed := &Program{Widths: p.Widths, Vocabulary: p.Vocabulary}
	for _, op := range p.Ops {
		changed.Add(withMatrices(op, replace))
	}
	return changed
}

func withMatrices(op Op, replace func(*Matrix) *Matrix) Op {
	mlp := func(m GatedMLP) GatedMLP { return GatedMLP{replace(m.Gate), replace(m.Up), replace(m.Down)} }
	switch op := op.(type) {
	case *Embed:
		return changed(op, func(op *Embed) { op.Table = replace(op.Table) })
	case *Project:
		return changed(op, func(op *Project) {
			op.Projections = slices.Clone(op.Projections)
			for i := range op.Projections {
				op.Projections[i].Matrix = replace(op.Projections[i].Matrix)
			}
		})
	case *ProjectAdd:
		return changed(op, func(op *ProjectAdd) { op.Matrix = replace(op.Matrix) })
	case *LatentAttention:
		return changed(op, func(op *LatentAttention) { op.KeyUp, op.ValueUp = replace(op.KeyUp), replace(op.ValueUp) })
	case *FeedForward:
		return changed(op, func(op *FeedForward) { op.MLP = mlp(op.MLP) })
	case *Route:
		return changed(op, func(op *Route) { op.Router = replace(op.Router) })
	case *Experts:
		return changed(op, func(op *Experts) {
			if op.Routed = mlp(op.Routed); op.Shared != nil {
				op.Shared = new(mlp(*op.Shared))
			}
		})
	}
	return op
}

func changed[T any](original *T, change func(*T)) *T {
	duplicate := *original
	change(&duplicate)
	return &duplicate
}
