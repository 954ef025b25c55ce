package doctor

import (
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/reference"
)

// A result is the reference's answer for one result of an operation: a row for each observation.
type result struct {
	rows    reference.Rows
	columns []int // that the rows hold, of the back end's; nil for all
	tensor  string
}

// An oracle asks the reference what an operation should have made of the inputs that the back end gave it.
//
// A coarse oracle first rounds those inputs as the roughest back end would. How far that moves the answer says how
// much error is innocent, which in a layer with huge outliers or very sharp attention is far more than usual.
type oracle struct {
	effort
	schedule    *schedule
	coarse, fp8 bool
}

// values answers for an operation whose results are numbers.
func (o oracle) values(op device.Op, r *record) []result {
	whole := func(rows reference.Rows) []result {
		return []result{{rows: rows, tensor: tensorNames(device.Matrices(op)...)}}
	}
	switch op := op.(type) {
	case *device.Embed:
		tokens := make([]int32, len(r.rows))
		for i, one := range r.rows {
			tokens[i] = one.token
		}
		return whole(reference.Embed(op, tokens))
	case *device.KeepOutputs:
		return whole(firstInputs(r.rows))
	case *device.Recall:
		states := make(reference.Rows, len(r.rows))
		for i, one := range r.rows {
			states[i] = one.in[1]
		}
		return whole(reference.Recall(op, firstInputs(r.rows), states))
	case *device.Project:
		var results []result
		in := o.input(op.Norm, firstInputs(r.rows))
		for _, matrix := range device.Matrices(op) {
			results = append(results, o.product(matrix, in))
		}
		return results
	case *device.ProjectAdd:
		return []result{o.product(op.Matrix, o.input(nil, firstInputs(r.rows)))}
	case *device.FeedForward:
		return whole(o.mlp(op.MLP, 0, o.input(op.Norm, firstInputs(r.rows))))
	case *device.Experts:
		return whole(o.experts(op, r.rows))
	case *device.LatentAttention:
		return []result{o.latentAttention(op, r)}
	case *device.GroupedAttention:
		return whole(bySequence(r, func(h history) reference.Rows { return o.groupedAttention(op, h) }))
	}
	return nil
}

func firstInputs(rows []*observation) reference.Rows {
	in := make(reference.Rows, len(rows))
	for i, one := range rows {
		in[i] = one.in[0]
	}
	return in
}

// input returns the rows as they enter a product.
func (o oracle) input(norm *device.Norm, in reference.Rows) reference.Rows {
	return o.round(reference.Normalise(norm, in), int8Blocks)
}

func (o oracle) product(matrix *device.Matrix, in reference.Rows) result {
	r := result{tensor: matrix.Name}
	if o.matrixRows > 0 && matrix.Rows > o.matrixRows {
		some := device.Matrix{Type: matrix.Type, Cols: matrix.Cols, Rows: o.matrixRows, Stack: 1}
		r.columns = spread(matrix.Rows, o.matrixRows)
		for _, row := range r.columns {
			some.Data = append(some.Data, matrix.Row(0, row)...)
		}
		matrix = &some
	}
	r.rows = reference.ProjectAdd(&device.ProjectAdd{Matrix: matrix}, in)
	return r
}

// mlp applies one MLP of a stack.
func (o oracle) mlp(stack device.GatedMLP, index int, in reference.Rows) reference.Rows {
	mlp := device.GatedMLP{Gate: someOfStack(stack.Gate, index), Up: someOfStack(stack.Up, index), Down: someOfStack(stack.Down, index)}
	if !o.coarse {
		return reference.FeedForward(&device.FeedForward{MLP: mlp}, in)
	}
	inner := reference.Project(&device.Project{Projections: []device.Projection{{Matrix: mlp.Gate}, {Matrix: mlp.Up}}}, in)
	for t, gates := range inner[0] {
		for i, gate := range gates {
			gates[i] = gate / float32(1+math.Exp(-float64(gate))) * inner[1][t][i]
		}
	}
	return reference.ProjectAdd(&device.ProjectAdd{Matrix: mlp.Down}, o.round(inner[0], int8Blocks))
}

// experts follows the back end's own routing. A rank's operation has only the experts from its First on.
func (o oracle) experts(op *device.Experts, rows []*observation) reference.Rows {
	in := o.input(op.Norm, firstInputs(rows))
	sums := make(reference.Rows, len(in))
	for t := range sums {
		sums[t] = make([]float32, op.Routed.Down.Rows)
	}
	if op.Shared != nil {
		sums = o.mlp(*op.Shared, 0, in)
	}
	for expert := range op.Routed.Gate.Stack {
		var inputs, outputs reference.Rows
		var weights []float32
		for t, one := range rows {
			if i := slices.Index(one.routing.Experts, int32(op.First+expert)); i >= 0 {
				inputs, outputs, weights = append(inputs, in[t]), append(outputs, sums[t]), append(weights, one.routing.Weights[i])
			}
		}
		if inputs == nil {
			continue
		}
		for t, row := range o.mlp(op.Routed, expert, inputs) {
			for i, x := range row {
				outputs[t][i] += weights[t] * x
			}
		}
	}
	return sums
}

// someOfStack returns the matrices at the given indices, which it copies if they are not consecutive.
func someOfStack(m *device.Matrix, indices ...int) *device.Matrix {
	size := device.Extent{Stack: len(indices), Rows: m.Rows, Cols: m.Cols}
	if indices[len(indices)-1]-indices[0] < len(indices) {
		return m.Cut(device.Extent{Stack: indices[0]}, size)
	}
	bytes := m.Rows * m.RowBytes()
	some := &device.Matrix{Name: m.Name, Type: m.Type, Cols: m.Cols, Rows: m.Rows, Stack: len(indices), Data: make([]byte, len(indices)*bytes)}
	for i, index := range indices {
		m.ReadRows(some.Data[i*bytes:][:bytes], index*m.Rows)
	}
	return some
}

// pick returns some columns of a row, or all for nil.
func pick(row []float32, columns []int) []float32 {
	if columns == nil {
		return row
	}
	picked := make([]float32, len(columns))
	for i, column := range columns {
		picked[i] = row[column]
	}
	return picked
}

// round returns the rows as they are, or to a coarse oracle rounded copies.
func (o oracle) round(rows reference.Rows, rounding func([]float32)) reference.Rows {
	if !o.coarse {
		return rows
	}
	rounded := make(reference.Rows, len(rows))
	for t, row := range rows {
		rounded[t] = slices.Clone(row)
		rounding(rounded[t])
	}
	return rounded
}

// int8Blocks rounds to 255 levels, with a scale for each block of 256.
func int8Blocks(row []float32) {
	for block := range slices.Chunk(row, 256) {
		if step := float64(max(slices.Max(block), -slices.Min(block))) / 127; step > 0 {
			for i, x := range block {
				block[i] = float32(math.Round(float64(x)/step) * step)
			}
		}
	}
}

func bfloat16(row []float32) { keepBits(row, 7) }
func float8(row []float32)   { keepBits(row, 3) }

// keepBits rounds each mantissa.
func keepBits(row []float32, bits int) {
	dropped := 23 - bits
	for i, x := range row {
		row[i] = math.Float32frombits((math.Float32bits(x) + 1<<(dropped-1)) >> dropped << dropped)
	}
}
