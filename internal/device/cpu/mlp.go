package cpu

import (
	"cmp"
	"sort"

	"github.com/lucid/lucid/internal/device"
)

// A visit is a block of tokens that go through one expert, or through a plain MLP.
type visit struct {
	mlp     *device.GatedMLP
	index   int       // in the stack
	tokens  []int32   // at most blockTokens
	weights []float32 // nil for all 1
	forms   forms
	hidden  activations // a row for each token
	end     int         // the number of gating tasks up to and including this visit's
}

// A feedForward runs routed experts, an MLP that every token visits, or both. The first job makes the hidden rows.
// In the second each task owns some columns of the residual and adds the visits to them in the experts' order, so
// no sum is shared between threads.
type feedForward struct {
	*executor
	routed, shared           *device.GatedMLP
	routedForms, sharedForms forms
	residual                 *buffer
	gateCut, downCut         cut
	downHeight               int // in the running step
	first                    int // the expert that routed starts with
	overwrite                bool
}

func (c *compiler) feedForward(id device.Buffer, norm *device.Norm, residual device.Buffer, f *feedForward) func() {
	in, r, routed, shared := c.buffer(id, anyWidth), &c.routing, f.routed, f.shared
	f.executor, f.residual = c.executor, c.buffer(residual, anyWidth)
	var first []*device.Matrix
	var both forms
	hidden, visits, gateRows := 0, 0, 0
	add := func(mlp *device.GatedMLP, stack, used int) forms {
		width, own := mlp.Gate.Rows, c.formsFor(mlp.Down)
		c.matrix(mlp.Gate, in.width, width, stack)
		c.matrix(mlp.Up, in.width, width, stack)
		c.matrix(mlp.Down, width, f.residual.width, stack)
		first = append(first, mlp.Gate, mlp.Up)
		both = forms{both.floats || own.floats, both.groups || own.groups}
		hidden += c.maxRows * used * roundUp(width, groupSize)
		gateRows += used * width
		visits += stack + c.maxRows*used/blockTokens
		return own
	}
	if routed != nil {
		if c.require(c.route != nil, "no Route comes before it"); c.err != nil {
			return nil
		}
		count := c.route.Router.Rows
		c.require(f.first >= 0 && f.first+routed.Gate.Stack <= count, "it has %d experts from %d on, and the router %d", routed.Gate.Stack, f.first, count)
		f.routedForms = add(routed, routed.Gate.Stack, c.route.Used)
		need(&c.arena, &r.starts, routed.Gate.Stack+2)
		need(&c.arena, &r.slotTokens, c.maxRows*c.route.Used)
		need(&c.arena, &r.slotWeights, c.maxRows*c.route.Used)
	}
	if shared != nil {
		f.sharedForms = add(shared, 1, 1)
	}
	if c.err != nil {
		return nil
	}
	f.gateCut, f.downCut = c.cutOf(first[0], gateRows, groupSize), c.cutOf(cmp.Or(routed, shared).Down, f.residual.width, leastRows)
	f.gateCut.many = blockRows
	c.needActivations(&c.hidden, both, hidden)
	if cap(r.visits) < visits {
		r.visits = make([]visit, 0, visits)
	}
	outliers := 0
	if routed == nil { // An expert has too few tokens to share the cost of its columns.
		outliers = c.outliersFor(first...)
	}
	stage, gate, down := c.stage(in, norm, c.formsFor(first...), outliers), f.gate, f.down
	return func() {
		stage()
		f.pool.run(f.plan(), gate)
		f.pool.run(ceilDiv(f.residual.width, f.downHeight), down)
	}
}

// plan lists the visits, and returns the number of gating tasks.
func (f *feedForward) plan() (tasks int) {
	r, free, lone := &f.routing, f.hidden, 0
	r.visits, f.downHeight = r.visits[:0], f.downCut.many
	add := func(mlp *device.GatedMLP, index int, in forms, tokens []int32, weights []float32) {
		for i := range ceilDiv(len(tokens), blockTokens) {
			block, first := tokenBlock(tokens, i)
			tasks += ceilDiv(mlp.Gate.Rows, f.gateCut.height(len(block)))
			if len(block) == 1 {
				lone++
			}
			free.cols = mlp.Gate.Rows
			v := visit{mlp: mlp, index: index, tokens: block, forms: in, hidden: free, end: tasks}
			if weights != nil {
				v.weights = weights[first:]
			}
			r.visits = append(r.visits, v)
			if in.floats {
				free.floats = free.floats[len(block)*free.cols:]
			} else {
				free.groups = free.groups[len(block)*free.cols/groupSize:]
			}
		}
	}
	if f.routed != nil {
		r.sortByExpert(f.rows, f.first, f.routed.Gate.Stack)
		for expert := range f.routed.Gate.Stack {
			from, to := r.starts[expert], r.starts[expert+1]
			add(f.routed, expert, f.routedForms, r.slotTokens[from:to], r.slotWeights[from:to])
		}
	}
	if f.shared != nil {
		add(f.shared, 0, f.sharedForms, f.counting[:f.rows], nil)
	}
	switch {
	case lone == len(r.visits):
		f.downHeight = f.downCut.single
	case 2*lone > len(r.visits): // In a small batch most experts have one token. The others need whole panels.
		f.downHeight = roundUp(f.downCut.single, widest)
	}
	return tasks
}

// gate makes one block of columns of one visit's hidden rows.
func (f *feedForward) gate(w *worker, task int) {
	visits := f.routing.visits
	v := &visits[sort.Search(len(visits), func(i int) bool { return task < visits[i].end })]
	height := f.gateCut.height(len(v.tokens))
	row := roundUp(v.mlp.Gate.Rows, height) - (v.end-task)*height
	gate, up := blockOf(v.mlp.Gate, v.index, row, height), blockOf(v.mlp.Up, v.index, row, height)
	gate.next, up.next = up.data, blockOf(v.mlp.Gate, v.index, row+gate.rows, 0).data
	w.block = gate
	f.multiplyInput(w, v.tokens, w.sums)
	w.block = up
	f.multiplyInput(w, v.tokens, w.ups)
	for i := range v.tokens {
		values := sumsOf(w.sums, i, gate.rows)
		f.kernels.gate(values, sumsOf(w.ups, i, gate.rows))
		f.store(&v.hidden, v.forms, i, row, values)
	}
}

// down adds every visit's output to one block of the residual's columns.
func (f *feedForward) down(w *worker, task int) {
	visits, first := f.routing.visits, task*f.downHeight
	end := min(first+f.downHeight, f.residual.width)
	if f.overwrite {
		for token := range f.rows {
			clear(f.residual.row(token)[first:end])
		}
	}
	for i := range visits {
		v, next := &visits[i], blockOf(visits[0].mlp.Down, visits[0].index, end, 0).data
		if i+1 < len(visits) {
			next = blockOf(visits[i+1].mlp.Down, visits[i+1].index, first, 0).data
		}
		height := blockRows
		if len(v.tokens) == 1 {
			height = tallRows
		}
		for row := first; row < end; row += height {
			if w.block = blockOf(v.mlp.Down, v.index, row, min(height, end-row)); row+height >= end {
				w.block.next = next
			}
			f.addBlock(w, v, row)
		}
	}
}

// addBlock adds a visit's products with the worker's block to the residual, from the column row on.
func (f *feedForward) addBlock(w *worker, v *visit, row int) {
	f.kernels.multiply(&w.product, &w.block, &v.hidden, f.counting[:len(v.tokens)], w.sums)
	for i, token := range v.tokens {
		weight := float32(1)
		if v.weights != nil {
			weight = v.weights[i]
		}
		f.kernels.addScaled(f.residual.row(int(token))[row:], sumsOf(w.sums, i, w.block.rows), weight)
	}
}
