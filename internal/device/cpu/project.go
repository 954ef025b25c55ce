package cpu

import (
	"math"

	"github.com/lucid/lucid/internal/device"
)

// forms says in which forms an input is wanted.
type forms struct{ floats, groups bool }

func (c *compiler) formsFor(matrices ...*device.Matrix) (f forms) {
	for _, m := range matrices {
		quantised := c.kernels.quantises(m.Type)
		f.groups = f.groups || quantised
		f.floats = f.floats || !quantised
	}
	return f
}

// needActivations makes room for values in the given forms.
func (c *compiler) needActivations(a *activations, f forms, values int) {
	if f.floats {
		need(&c.arena, &a.floats, values)
	}
	if f.groups {
		need(&c.arena, &a.groups, values/groupSize)
	}
}

// store writes values into a row of a, from the column col on.
func (e *executor) store(a *activations, f forms, row, col int, values []float32) {
	if f.floats {
		copy(a.floatRow(row)[col:], values)
	}
	if f.groups {
		e.kernels.quantise(a.groupRow(row)[col/groupSize:][:len(values)/groupSize], values)
	}
}

func (e *executor) normalise(dst, x, weights []float32, epsilon float32) {
	meanSquare := float64(e.kernels.sumSquares(x)) / float64(len(x))
	if math.IsInf(meanSquare, 0) {
		meanSquare = math.NaN() // An overflow must not pass as a row of zeros.
	}
	e.kernels.weigh(dst, x, weights, float32(1/math.Sqrt(meanSquare+float64(epsilon))))
}

// stage returns a step that makes the executor's input from a buffer, and takes up to so many outliers from each row.
func (c *compiler) stage(in *buffer, norm *device.Norm, f forms, outliers int) func() {
	e := c.executor
	c.norm(norm, in.width)
	c.needActivations(&e.input, f, c.maxRows*in.width)
	c.needRow(in.width)
	need(&c.arena, &e.outliers, c.maxRows)
	rows := e.overRows(func(w *worker, row int) {
		values := in.row(row)
		if norm != nil {
			e.normalise(w.row[:in.width], values, norm.Weight, norm.Epsilon)
			values = w.row[:in.width]
		}
		if e.store(&e.input, f, row, 0, values); f.groups {
			e.outliers[row].take(e.kernels, e.input.groupRow(row), values, outliers, &w.outliers.group)
		}
	})
	return func() {
		e.input.cols = in.width
		rows()
	}
}

func (c *compiler) needRow(width int) {
	for _, w := range c.workers {
		need(&c.arena, &w.row, width)
	}
}

// tokenBlock returns one of the ceilDiv(len(tokens), blockTokens) blocks of tokens, and the index of its first.
// Blocks are about equal, so that none is too small to repay unpacking the weights.
func tokenBlock(tokens []int32, index int) (block []int32, first int) {
	const kernelTokens = 6 // The kernels are fastest on this many at once.
	size := roundUp(ceilDiv(len(tokens), ceilDiv(len(tokens), blockTokens)), kernelTokens)
	first = min(index*size, len(tokens))
	return tokens[first:min(first+size, len(tokens))], first
}

const (
	// taskBytes is the size at which a task for one token has streams long enough for the memory's full speed.
	taskBytes = 512 << 10
	// tasksEach is the number of tasks for each thread that lets them all end together.
	tasksEach = 4
	// leastRows fill the widest vector.
	leastRows = widest / 2
	// cacheWayBytes is the distance at which addresses share a set of the first-level cache.
	cacheWayBytes = 4 << 10
)

// A cut says how many rows of a matrix make a task.
type cut struct{ single, many int } // for one token, and for more

// cutOf returns tasks that are large enough to be read at full speed, unless that would leave threads short of
// them. The job has allRows rows like m's, and a task for one token no fewer than least.
func (e *executor) cutOf(m *device.Matrix, allRows, least int) cut {
	c := cut{single: least, many: blockRows}
	if allRows < tasksEach*blockRows*len(e.workers) {
		c.many = widest
	}
	for c.single < tallRows && c.single*m.RowBytes() < taskBytes && allRows >= tasksEach*2*c.single*len(e.workers) {
		c.single *= 2
	}
	if c.single >= 4*least && c.single/leastRows*m.RowBytes()%(cacheWayBytes/4) == 0 {
		c.single -= least // Or the lanes' streams would all fall in the same few sets of the cache.
	}
	return c
}

func (c cut) height(tokens int) int {
	if tokens == 1 {
		return c.single
	}
	return c.many
}

// A product multiplies the executor's input by several matrices.
type product struct {
	*executor
	matrices []*device.Matrix
	outs     []*buffer
	add      bool // to the outputs
	exact    bool // the input is never rounded, at the price of decoding quantised weights
	cut      cut
	height   int // rows in a task of the running step
	blocks   int // of rows, over all the matrices
}

func (c *compiler) project(in device.Buffer, norm *device.Norm, projections []device.Projection, add bool) func() {
	p := &product{add: add}
	for _, projection := range projections {
		p.matrices = append(p.matrices, projection.Matrix)
		p.outs = append(p.outs, c.buffer(projection.Out, projection.Matrix.Rows))
	}
	return c.product(c.buffer(in, anyWidth), norm, p)
}

func (c *compiler) product(in *buffer, norm *device.Norm, p *product) func() {
	allRows := 0
	for _, m := range p.matrices {
		c.matrix(m, in.width, m.Rows, 1)
		allRows += m.Rows
	}
	if c.require(len(p.matrices) > 0, "it has no matrices"); c.err != nil {
		return nil
	}
	f, least := c.formsFor(p.matrices...), leastRows
	if !f.groups {
		least = 4 // Float kernels take rows in fours, and a router has few.
	}
	p.executor, p.cut = c.executor, c.cutOf(p.matrices[0], allRows, least)
	if p.exact && f.groups {
		f, p.cut.single = forms{floats: true}, min(p.cut.single, p.cut.many)
		for _, w := range c.workers {
			need(&c.arena, &w.decoded, p.cut.many*in.width)
		}
	}
	outliers := 0
	if norm != nil { // Other inputs have theirs in different columns for each token.
		outliers = c.outliersFor(p.matrices...)
	}
	stage, task := c.stage(in, norm, f, outliers), p.task
	return func() {
		stage()
		p.height, p.blocks = p.cut.height(p.rows), 0
		for _, m := range p.matrices {
			p.blocks += ceilDiv(m.Rows, p.height)
		}
		p.pool.run(p.blocks*ceilDiv(p.rows, blockTokens), task)
	}
}

func (p *product) task(w *worker, task int) {
	tokens, _ := tokenBlock(p.counting[:p.rows], task/p.blocks)
	index, row := 0, task%p.blocks*p.height
	for row >= p.matrices[index].Rows {
		row -= roundUp(p.matrices[index].Rows, p.height)
		index++
	}
	w.block = blockOf(p.matrices[index], 0, row, p.height)
	if p.exact && p.kernels.quantises(w.block.kind) {
		w.block.decodeInto(w.decoded)
	}
	p.multiplyInput(w, tokens, w.sums)
	for i, token := range tokens {
		dst, sums := p.outs[index].row(int(token))[row:], sumsOf(w.sums, i, w.block.rows)
		if p.add {
			p.kernels.addScaled(dst, sums, 1)
		} else {
			copy(dst, sums)
		}
	}
}
