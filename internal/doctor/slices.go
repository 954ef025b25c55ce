package doctor

import (
	"math/rand/v2"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

const (
	// sliceRows is the most rows in a slice of a matrix. It is whole blocks of every type, since an MLP's are also columns.
	sliceRows   = 256
	sliceHeads  = 4
	sliceTokens = 128
)

// sliceProgram returns a program that runs each kind of operation that a model has once, on a slice of its weights and on
// random inputs. It has a few megabytes for each, however large the model is.
func sliceProgram(whole *device.Program) *device.Program {
	s := slicer{whole: whole, Program: &device.Program{Vocabulary: sliceTokens}, pitch: max(sliceRows, sliceTokens)}
	for _, op := range whole.Ops {
		ports := device.PortsOf(op)
		if _, samples := op.(*device.Sample); !samples {
			for _, buffer := range slices.Concat(ports.In, ports.Cached) {
				s.pitch = max(s.pitch, whole.Widths[buffer])
			}
		}
	}
	random := rand.New(rand.NewPCG(1, 2))
	s.noise = make([]float32, (sliceTokens+1)*s.pitch)
	for i := range s.noise {
		s.noise[i] = 2*random.Float32() - 1
	}
	known := map[string]bool{}
	for _, op := range whole.Ops {
		switch op := op.(type) {
		case *device.Route:
			s.route = op
		case *device.Select:
			s.selector = op
		}
		if name := signature(op); !known[name] {
			known[name], s.site = true, op.Where()
			s.add(op)
		}
	}
	s.site = device.Site{Layer: -1, Name: "keep_outputs"}
	logits := s.NewBuffer(sliceTokens)
	s.Add(&device.KeepOutputs{Site: s.site, In: s.input(sliceTokens), Out: logits})
	s.Add(&device.Sample{Site: device.Site{Layer: -1, Name: "sample"}, Logits: logits})
	return s.Program
}

type slicer struct {
	*device.Program
	whole    *device.Program
	site     device.Site
	route    *device.Route // the latest
	selector *device.Select
	// noise has a row of pitch values for each token, and one to spare, since each input starts at another column.
	noise []float32
	pitch int
}

// input returns a buffer of random values.
func (s *slicer) input(width int) device.Buffer {
	out := s.NewBuffer(width)
	table := &device.Matrix{Name: "random inputs", Type: quant.F32, Cols: width, Rows: sliceTokens, Stack: 1, RowStep: 4 * s.pitch}
	table.Data = bytesOf(s.noise[int(out)%s.pitch:][:(sliceTokens-1)*s.pitch+width])
	s.Add(&device.Embed{Site: device.Site{Layer: s.site.Layer, Name: "embed"}, Table: table, Out: out})
	return out
}

// like returns an input as wide as a buffer of the whole program.
func (s *slicer) like(buffer device.Buffer) device.Buffer { return s.input(s.whole.Widths[buffer]) }

func corner(m *device.Matrix, stack, rows, cols int) *device.Matrix {
	return m.Cut(device.Extent{}, device.Extent{Stack: min(stack, m.Stack), Rows: min(rows, m.Rows), Cols: min(cols, m.Cols)})
}

func topRows(m *device.Matrix, rows int) *device.Matrix { return corner(m, 1, rows, m.Cols) }

func sliceMLP(m device.GatedMLP, stack int) device.GatedMLP {
	return device.GatedMLP{
		Gate: corner(m.Gate, stack, sliceRows, m.Gate.Cols), Up: corner(m.Up, stack, sliceRows, m.Up.Cols), Down: corner(m.Down, stack, sliceRows, sliceRows),
	}
}

// add leaves out what has no kernels of its own. A router and an indexer come with the operation that uses their choice.
func (s *slicer) add(op device.Op) {
	switch op := op.(type) {
	case *device.Embed:
		s.Add(&device.Embed{Site: s.site, Table: topRows(op.Table, sliceTokens), Out: s.NewBuffer(op.Table.Cols)})
	case *device.Project:
		own := &device.Project{Site: s.site, In: s.like(op.In), Norm: op.Norm}
		for _, whole := range device.Matrices(op) {
			m := topRows(whole, sliceRows)
			own.Projections = append(own.Projections, device.Projection{Matrix: m, Out: s.NewBuffer(m.Rows)})
		}
		s.Add(own)
	case *device.ProjectAdd:
		m := topRows(op.Matrix, sliceRows)
		s.Add(&device.ProjectAdd{Site: s.site, In: s.like(op.In), Matrix: m, Residual: s.input(m.Rows)})
	case *device.LatentAttention:
		s.addLatentAttention(*op)
	case *device.GroupedAttention:
		own := *op
		own.Query, own.Key, own.Value, own.Out = s.like(op.Query), s.like(op.Key), s.like(op.Value), s.NewBuffer(op.Heads*op.Dim)
		s.Add(&own)
	case *device.FeedForward:
		mlp := sliceMLP(op.MLP, 1)
		s.Add(&device.FeedForward{Site: s.site, In: s.like(op.In), Norm: op.Norm, MLP: mlp, Residual: s.input(mlp.Down.Rows)})
	case *device.Experts:
		s.addExperts(*s.route, *op)
	}
}

func (s *slicer) addLatentAttention(op device.LatentAttention) {
	if op.Sparse {
		own := *s.selector
		own.Query, own.Key, own.Weights = s.like(own.Query), s.like(own.Key), s.like(own.Weights)
		s.Add(&own)
	}
	headWidth := s.whole.Widths[op.Query] / op.KeyUp.Stack
	op.KeyUp, op.ValueUp = corner(op.KeyUp, sliceHeads, op.KeyUp.Rows, op.KeyUp.Cols), corner(op.ValueUp, sliceHeads, op.ValueUp.Rows, op.ValueUp.Cols)
	op.Query, op.KV, op.Out = s.input(op.KeyUp.Stack*headWidth), s.like(op.KV), s.NewBuffer(op.ValueUp.Stack*op.ValueUp.Rows)
	s.Add(&op)
}

// addExperts keeps just enough experts for there to be a choice.
func (s *slicer) addExperts(route device.Route, op device.Experts) {
	count := route.Used + 2
	if route.Grouped() {
		count = route.Groups * max(route.GroupBest, route.Used/route.GroupsKept+1)
	}
	route.In, route.Router = s.like(route.In), topRows(route.Router, count)
	if count = route.Router.Rows; route.Bias != nil {
		route.Bias = route.Bias[:count]
	}
	if op.Routed = sliceMLP(op.Routed, count); op.Shared != nil {
		op.Shared = new(sliceMLP(*op.Shared, 1))
	}
	op.In, op.Residual = route.In, s.input(op.Routed.Down.Rows)
	s.Add(&route, &op)
}
