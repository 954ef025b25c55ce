package cpu

import "github.com/lucid/lucid/internal/device"

func (c *compiler) groupedAttention(op *device.GroupedAttention) func() {
	c.require(min(op.Heads, op.KVHeads, op.Dim) > 0 && op.Heads%op.KVHeads == 0,
		"%d heads of %d values cannot share %d key heads", op.Heads, op.Dim, op.KVHeads)
	query, out := c.buffer(op.Query, op.Heads*op.Dim), c.buffer(op.Out, op.Heads*op.Dim)
	key, value := c.buffer(op.Key, op.KVHeads*op.Dim), c.buffer(op.Value, op.KVHeads*op.Dim)
	rope := c.rope(op.Rope, op.Dim)
	if c.err != nil {
		return nil
	}
	var keys, values []shelf
	for range op.KVHeads {
		keys, values = append(keys, c.addShelf(op.Dim)), append(values, c.addShelf(op.Dim))
	}
	c.needRow(op.Dim)
	a := c.newAttention(keys, values, op.Heads, op.Dim, false)

	remember := a.overRows(func(w *worker, row int) {
		for head := range op.KVHeads {
			rotated := w.row[:op.Dim]
			copy(rotated, key.row(row)[head*op.Dim:])
			rope.rotate(rotated, row)
			a.write(keys[head], &a.tokens[row], rotated)
			a.write(values[head], &a.tokens[row], value.row(row)[head*op.Dim:][:op.Dim])
		}
	})
	ask := func(_ *worker, token int) {
		for head := range op.Heads {
			q := a.query(token, head)[:keys[0].width]
			a.kernels.scale(q, query.row(a.first + token)[head*op.Dim:][:op.Dim], op.Scale)
			rope.rotate(q, a.first+token)
			clear(q[op.Dim:])
		}
	}
	answer := func(_ *worker, token int) {
		for head := range op.Heads {
			copy(out.row(a.first + token)[head*op.Dim:], a.query(token, head)[:op.Dim])
		}
	}
	chunk := func() {
		a.pool.run(a.count, ask)
		a.run()
		a.pool.run(a.count, answer)
	}
	return func() {
		remember()
		a.chunks(chunk)
	}
}
