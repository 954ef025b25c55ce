package devicetest

import (
	"fmt"
	"strings"

	"github.com/lucid/lucid/internal/device"
)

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
