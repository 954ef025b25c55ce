package device

type ports[B any] struct {
	In     []B // read for the token's own row
	Cached []B // read by later tokens too
	Out    []B // set
	Added  []B // the residual, if it has one
}

type (
	// Ports are the buffers that an operation touches.
	Ports = ports[Buffer]
	// PortFields are the fields of an operation that name its [Ports].
	PortFields = ports[*Buffer]
)

// PortsOf returns the ports of an operation of a model's own program. [Sum] and [Gather], which only ranks have, get none.
func PortsOf(op Op) Ports {
	values := func(fields []*Buffer) (buffers []Buffer) {
		for _, field := range fields {
			buffers = append(buffers, *field)
		}
		return buffers
	}
	f := PortFieldsOf(op)
	return Ports{In: values(f.In), Cached: values(f.Cached), Out: values(f.Out), Added: values(f.Added)}
}

// PortFieldsOf is [PortsOf] for those who rewrite an operation.
func PortFieldsOf(op Op) PortFields {
	list := func(buffers ...*Buffer) []*Buffer { return buffers }
	switch op := op.(type) {
	case *Embed:
		return PortFields{Out: list(&op.Out)}
	case *Project:
		p := PortFields{In: list(&op.In)}
		for i := range op.Projections {
			p.Out = append(p.Out, &op.Projections[i].Out)
		}
		return p
	case *ProjectAdd:
		return PortFields{In: list(&op.In), Added: list(&op.Residual)}
	case *Select:
		return PortFields{In: list(&op.Query, &op.Weights), Cached: list(&op.Key)}
	case *LatentAttention:
		return PortFields{In: list(&op.Query), Cached: list(&op.KV), Out: list(&op.Out)}
	case *GroupedAttention:
		return PortFields{In: list(&op.Query), Cached: list(&op.Key, &op.Value), Out: list(&op.Out)}
	case *FeedForward:
		return PortFields{In: list(&op.In), Added: list(&op.Residual)}
	case *Route:
		return PortFields{In: list(&op.In)}
	case *Experts:
		return PortFields{In: list(&op.In), Added: list(&op.Residual)}
	case *KeepOutputs:
		return PortFields{In: list(&op.In), Out: list(&op.Out)}
	case *Remember:
		return PortFields{In: list(&op.In)}
	case *Recall:
		return PortFields{In: list(&op.Embedding), Out: list(&op.Out)}
	case *Sample:
		return PortFields{In: list(&op.Logits)}
	}
	return PortFields{}
}
