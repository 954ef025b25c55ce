package devicetest

import (
	"fmt"
	"strings"

	"github.com/lucid/lucid/internal/device"
)

// ports are the buffers that an operation touches.
type ports struct {
	in     []device.Buffer // read for the token's own row
	cached []device.Buffer // read by later tokens too
	out    []device.Buffer // set
	added  []device.Buffer // the residual, if it has one
}

func portsOf(op device.Op) ports {
	list := func(buffers ...device.Buffer) []device.Buffer { return buffers }
	switch op := op.(type) {
	case *device.Embed:
		return ports{out: list(op.Out)}
	case *device.Project:
		p := ports{in: list(op.In)}
		for _, projection := range op.Projections {
			p.out = append(p.out, projection.Out)
		}
		return p
	case *device.ProjectAdd:
		return ports{in: list(op.In), added: list(op.Residual)}
	case *device.Select:
		return ports{in: list(op.Query, op.Weights), cached: list(op.Key)}
	case *device.LatentAttention:
		return ports{in: list(op.Query), cached: list(op.KV), out: list(op.Out)}
	case *device.GroupedAttention:
		return ports{in: list(op.Query), cached: list(op.Key, op.Value), out: list(op.Out)}
	case *device.FeedForward:
		return ports{in: list(op.In), added: list(op.Residual)}
	case *device.Route:
		return ports{in: list(op.In)}
	case *device.Experts:
		return ports{in: list(op.In), added: list(op.Residual)}
	case *device.KeepOutputs:
		return ports{in: list(op.In), out: list(op.Out)}
	}
	panic(fmt.Sprintf("devicetest: there is no judge for %T", op))
}

// describe names an operation with its types and sizes. A matrix is written TYPE[cols x rows x stack].
func describe(op device.Op) string {
	text := strings.TrimPrefix(fmt.Sprintf("%T", op), "*device.")
	add := func(format string, arguments ...any) { text += " " + fmt.Sprintf(format, arguments...) }
	if site := op.Where(); site.Name != "" {
		add("%s (layer %d)", site.Name, site.Layer)
	}
	switch op := op.(type) {
	case *device.Embed:
		add("%s", shapes(op.Table))
	case *device.Project:
		add("norm=%t", op.Norm != nil)
		for _, projection := range op.Projections {
			add("%s", shapes(projection.Matrix))
		}
	case *device.ProjectAdd:
		add("%s", shapes(op.Matrix))
	case *device.Select:
		add("heads=%d top=%d halfsplit=%t", op.Heads, op.TopK, op.Rope.HalfSplit)
	case *device.LatentAttention:
		add("%s sparse=%t halfsplit=%t", shapes(op.KeyUp, op.ValueUp), op.Sparse, op.Rope.HalfSplit)
	case *device.GroupedAttention:
		add("heads=%d/%d dim=%d rope=%d halfsplit=%t", op.Heads, op.KVHeads, op.Dim, 2*len(op.Rope.Frequencies), op.Rope.HalfSplit)
	case *device.FeedForward:
		add("%s", shapes(op.MLP.Gate, op.MLP.Up, op.MLP.Down))
	case *device.Route:
		add("%s used=%d softmax=%t bias=%t", shapes(op.Router), op.Used, op.Gating == device.Softmax, op.Bias != nil)
	case *device.Experts:
		add("%s", shapes(op.Routed.Gate, op.Routed.Up, op.Routed.Down))
		if op.Shared != nil {
			add("shared %s", shapes(op.Shared.Gate, op.Shared.Up, op.Shared.Down))
		}
	}
	return text
}

func shapes(matrices ...*device.Matrix) string {
	texts := make([]string, len(matrices))
	for i, m := range matrices {
		stack := ""
		if m.Stack > 1 {
			stack = fmt.Sprintf("x%d", m.Stack)
		}
		texts[i] = fmt.Sprintf("%v[%dx%d%s]", m.Type, m.Cols, m.Rows, stack)
	}
	return strings.Join(texts, " ")
}
