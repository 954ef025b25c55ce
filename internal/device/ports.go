package device

// Ports are the buffers that an operation touches.
type Ports struct {
	In     []Buffer // read for the token's own row
	Cached []Buffer // read by later tokens too
	Out    []Buffer // set
	Added  []Buffer // the residual, if it has one
}

// PortsOf returns the ports of an operation of a model's own program. [Sum] and [Gather], which only ranks have, get none.
func PortsOf(op Op) Ports {
	list := func(buffers ...Buffer) []Buffer { return buffers }
	switch op := op.(type) {
	case *Embed:
		return Ports{Out: list(op.Out)}
	case *Project:
		p := Ports{In: list(op.In)}
		for _, projection := range op.Projections {
			p.Out = append(p.Out, projection.Out)
		}
		return p
	case *ProjectAdd:
		return Ports{In: list(op.In), Added: list(op.Residual)}
	case *Select:
		return Ports{In: list(op.Query, op.Weights), Cached: list(op.Key)}
	case *LatentAttention:
		return Ports{In: list(op.Query), Cached: list(op.KV), Out: list(op.Out)}
	case *GroupedAttention:
		return Ports{In: list(op.Query), Cached: list(op.Key, op.Value), Out: list(op.Out)}
	case *FeedForward:
		return Ports{In: list(op.In), Added: list(op.Residual)}
	case *Route:
		return Ports{In: list(op.In)}
	case *Experts:
		return Ports{In: list(op.In), Added: list(op.Residual)}
	case *KeepOutputs:
		return Ports{In: list(op.In), Out: list(op.Out)}
	case *Remember:
		return Ports{In: list(op.In)}
	case *Recall:
		return Ports{In: list(op.Embedding), Out: list(op.Out)}
	case *Sample:
		return Ports{In: list(op.Logits)}
	}
	return Ports{}
}
