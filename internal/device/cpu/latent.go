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
	l.keyCut, l.valueCut = c.cutOf(op.KeyUp, heads*l.latent, leastRows), c.cutOf(op.ValueUp, heads*op.ValueUp.Rows, leastRows)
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

// A piece is some rows of one head's matrix, for some tokens of the chunk.
type piece struct {
	head, from, to int
	tokens         []int32
}

// piece cuts a head's work by tokens if they are many, since each task rounds its tokens' inputs, and else by rows.
func (l *latentAttention) piece(task, rows int) piece {
	const manyTokens = 24 // in a piece: enough to repay unpacking the weights
	p, part := piece{head: task / l.pieces, to: rows, tokens: l.counting[:l.count]}, task%l.pieces
	if l.count >= manyTokens*l.pieces {
		p.tokens = p.tokens[l.count*part/l.pieces : l.count*(part+1)/l.pieces]
		return p
	}
	size := roundUp(ceilDiv(rows, l.pieces), blockRows)
	p.from, p.to = part*size, min((part+1)*size, rows)
	return p
}

// ask takes a head's queries into the latent space.
func (l *latentAttention) ask(w *worker, task int) {
	p := l.piece(task, l.latent)
	w.input.cols = l.nope
	for _, token := range p.tokens {
		row := l.first + int(token)
		q := l.in.row(row)[p.head*(l.nope+l.turned):]
		l.store(&w.input, l.keyForms, int(token), 0, q[:l.nope])
		if p.from == 0 {
			rest := l.query(int(token), p.head)[l.latent:l.keys[0].width]
			l.kernels.scale(rest, q[l.nope:][:l.turned], l.op.Scale)
			l.rope.rotate(rest, row)
			clear(rest[l.turned:])
		}
	}
	for row, height := p.from, l.keyCut.height(l.count); row < p.to; row += height {
		w.block = blockOf(l.op.KeyUp, p.head, row, min(height, p.to-row))
		l.kernels.multiply(&w.product, &w.block, &w.input, p.tokens, w.sums)
		for i, token := range p.tokens {
			l.kernels.scale(l.query(int(token), p.head)[row:], sumsOf(w.sums, i, w.block.rows), l.op.Scale)
		}
	}
}

// answer takes a head's results out of the latent space.
func (l *latentAttention) answer(w *worker, task int) {
	width := l.op.ValueUp.Rows
	p := l.piece(task, width)
	w.input.cols = l.latent
	for _, token := range p.tokens {
		l.store(&w.input, l.valueForms, int(token), 0, l.query(int(token), p.head)[:l.latent])
	}
	for row, height := p.from, l.valueCut.height(l.count); row < p.to; row += height {
		w.block = blockOf(l.op.ValueUp, p.head, row, min(height, p.to-row))
		l.kernels.multiply(&w.product, &w.block, &w.input, p.tokens, w.sums)
		for i, token := range p.tokens {
			copy(l.out.row(l.first + int(token))[p.head*width+row:], sumsOf(w.sums, i, w.block.rows))
		}
	}
}
