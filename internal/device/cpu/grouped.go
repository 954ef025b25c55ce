package cpu

import "github.com/lucid/lucid/internal/device"

func (c *compiler) groupedAttention(op *device.GroupedAttention) func() {
	c.require(min(op.Heads, op.KVHeads, op.Dim) > 0 && op.Heads%op.KVHeads == 0,
		"%d heads of %d values cannot share %d key heads", op.Heads, op.Dim, op.KVHeads)
	query, out := c.buffer(op.Query, op.Heads*op.Dim), c.buffer(op.Out, op.Heads*op.Dim)
	key, value := c.buffer(op.Key, op.KVHeads*op.Dim), c.buffer(op.Value, op.KVHeads*op.Dim)
	rope := c.rope(op.Rope, op.Dim)
	c.norm(op.QueryNorm, op.Dim)
	c.norm(op.KeyNorm, op.Dim)
	c.bias(op.QueryBias, query.width)
	c.bias(op.KeyBias, key.width)
	c.bias(op.ValueBias, value.width)
	if c.err != nil {
		return nil
	}
	var keys, values []shelf
	for range op.KVHeads {
		keys, values = append(keys, c.addShelf(op.Dim)), append(values, c.addShelf(op.Dim))
	}
	c.needRow(op.Dim)
	a := c.newAttention(keys, values, op.Heads, op.Dim, false)

	// take sets dst to one head of a row.
	take := func(dst, row, bias []float32, norm *device.Norm, head int) []float32 {
		dst = dst[:op.Dim]
		if copy(dst, row[head*op.Dim:]); bias != nil {
			a.kernels.addScaled(dst, bias[head*op.Dim:][:op.Dim], 1)
		}
		if norm != nil {
			a.normalise(dst, dst, norm.Weight, norm.Epsilon)
		}
		return dst
	}
	remember := a.overRows(func(w *worker, row int) {
		for head := range op.KVHeads {
			rotated := take(w.row, key.row(row), op.KeyBias, op.KeyNorm, head)
			rope.rotate(rotated, row)
			a.write(keys[head], &a.tokens[row], rotated)
			a.write(values[head], &a.tokens[row], take(w.row, value.row(row), op.ValueBias, nil, head))
		}
	})
	ask := func(w *worker, token int) {
		for head := range op.Heads {
			q := a.query(token, head)[:keys[0].width]
			a.kernels.scale(q, take(w.row, query.row(a.first+token), op.QueryBias, op.QueryNorm, head), op.Scale)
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

func (c *compiler) bias(bias []float32, width int) {
	c.require(bias == nil || len(bias) == width, "a bias has %d values for %d", len(bias), width)
}
