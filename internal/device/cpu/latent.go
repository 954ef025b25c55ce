package cpu

import "github.com/lucid/lucid/internal/device"

// A latentAttention is always in the absorbed form, in which every head reads the same cached row.
type latentAttention struct {
	*attention
	op                   *device.LatentAttention
	in, kv, out          *buffer
	rope                 *ropeTable
	nope, latent, turned int
	keyForms, valueForms forms
	keyCut, valueCut     cut
	pieces               int // tasks for each head
}

func (c *compiler) latentAttention(op *device.LatentAttention) func() {
	heads := op.KeyUp.Stack
	l := &latentAttention{op: op, nope: op.KeyUp.Cols, latent: op.KeyUp.Rows, turned: 2 * len(op.Rope.Frequencies)}
	c.matrix(op.KeyUp, l.nope, l.latent, heads)
	c.matrix(op.ValueUp, l.latent, op.ValueUp.Rows, heads)
	c.norm(op.LatentNorm, l.latent)
	c.require(!op.Sparse || c.selects, "it is sparse, but no Select comes before it")
	l.in, l.kv = c.buffer(op.Query, heads*(l.nope+l.turned)), c.buffer(op.KV, l.latent+l.turned)
	l.out = c.buffer(op.Out, heads*op.ValueUp.Rows)
	if c.err != nil {
		return nil
	}
	l.rope, l.keyForms, l.valueForms = c.rope(op.Rope, l.turned), c.formsFor(op.KeyUp), c.formsFor(op.ValueUp)
	shelves := []shelf{c.addShelf(l.kv.width)}
	l.attention = c.newAttention(shelves, shelves, heads, l.latent, op.Sparse)
	c.needRow(l.kv.width)
	for _, w := range c.workers {
		c.needActivations(&w.input, l.keyForms, min(c.maxRows, blockTokens)*l.nope)
		c.needActivations(&w.input, l.valueForms, min(c.maxRows, blockTokens)*l.latent)
	}
	l.keyCut, l.valueCut = c.cutOf(op.KeyUp, heads*l.latent), c.cutOf(op.ValueUp, heads*op.ValueUp.Rows)
	l.keyCut.many, l.valueCut.many = blockRows, blockRows
	l.pieces = min(ceilDiv(4*len(c.workers), heads), 4)

	remember, ask, answer := c.overRows(l.remember), l.ask, l.answer
	chunk := func() {
		l.pool.run(heads*l.pieces, ask)
		l.run()
		l.pool.run(heads*l.pieces, answer)
	}
	return func() {
		remember()
		l.chunks(chunk)
	}
}

func (l *latentAttention) remember(w *worker, row int) {
	kv, cached := l.kv.row(row), w.row[:l.kv.width]
	l.normalise(cached, kv[:l.latent], l.op.LatentNorm.Weight, l.op.LatentNorm.Epsilon)
	copy(cached[l.latent:], kv[l.latent:])
	l.rope.rotate(cached[l.latent:], row)
	l.write(l.keys[0], &l.tokens[row], cached)
}

// piece returns the head of a task, and its share of that head's rows.
func (l *latentAttention) piece(task, rows int) (head, from, to int) {
	size := roundUp(ceilDiv(rows, l.pieces), blockRows)
	from = task % l.pieces * size
	return task / l.pieces, from, min(from+size, rows)
}

// ask takes a head's queries into the latent space.
func (l *latentAttention) ask(w *worker, task int) {
	head, from, to := l.piece(task, l.latent)
	w.input.cols = l.nope
	for token := range l.count {
		q := l.in.row(l.first + token)[head*(l.nope+l.turned):]
		l.store(&w.input, l.keyForms, token, 0, q[:l.nope])
		if from == 0 {
			rest := l.query(token, head)[l.latent:l.keys[0].width]
			l.kernels.scale(rest, q[l.nope:][:l.turned], l.op.Scale)
			l.rope.rotate(rest, l.first+token)
			clear(rest[l.turned:])
		}
	}
	for row, height := from, l.keyCut.height(l.count); row < to; row += height {
		w.block = blockOf(l.op.KeyUp, head, row, min(height, to-row))
		l.kernels.multiply(&w.product, &w.block, &w.input, l.counting[:l.count], w.sums)
		for token := range l.count {
			l.kernels.scale(l.query(token, head)[row:], sumsOf(w.sums, token, w.block.rows), l.op.Scale)
		}
	}
}

// answer takes a head's results out of the latent space.
func (l *latentAttention) answer(w *worker, task int) {
	width := l.op.ValueUp.Rows
	head, from, to := l.piece(task, width)
	w.input.cols = l.latent
	for token := range l.count {
		l.store(&w.input, l.valueForms, token, 0, l.query(token, head)[:l.latent])
	}
	for row, height := from, l.valueCut.height(l.count); row < to; row += height {
		w.block = blockOf(l.op.ValueUp, head, row, min(height, to-row))
		l.kernels.multiply(&w.product, &w.block, &w.input, l.counting[:l.count], w.sums)
		for token := range l.count {
			copy(l.out.row(l.first + token)[head*width+row:], sumsOf(w.sums, token, w.block.rows))
		}
	}
}
