package cuda

import "github.com/lucid/lucid/internal/device"

// rowGrid is the grid of the kernels that make whole rows. Each block along y is one part of a row.
func rowGrid(rows int, to *destination) grid {
	return grid{x: rows, y: ceilDiv(to.buffer.width, 1024), threads: 256}
}

func (c *compiler) embed(op *device.Embed) {
	k, to := &c.backend.kernels, c.output(op.Out)
	args := &embeddingArgs{
		sampled: c.sampled, table: c.place(op.Table, true).data,
		kind: int32(op.Table.Type), rowBytes: int32(op.Table.RowBytes()), width: int32(op.Table.Cols),
	}
	if c.current.onOutputs {
		c.refuse("it comes after the outputs are kept")
	}
	c.add(func(s *stream, st *step) {
		g := rowGrid(st.rows, &to)
		args.tokens, args.sink = st.tokens, to.withParts(g.y)
		k.embed.launch(s, g, args)
	})
}

// copyRows copies a buffer's values, or its staged form if it has never held any. With outputsOnly it copies the
// rows of the step's outputs.
func (c *compiler) copyRows(from *buffer, to destination, outputsOnly bool) {
	k := &c.backend.kernels
	args := &rowCopyArgs{values: from.values, staged: from.staged, stride: int32(from.stride), width: int32(from.width)}
	c.add(func(s *stream, st *step) {
		g := rowGrid(st.rows, &to)
		if args.sink = to.withParts(g.y); outputsOnly {
			args.rows = st.outputRows
		}
		k.copyRows.launch(s, g, args)
	})
}
