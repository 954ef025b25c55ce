package cuda

import "github.com/lucid/lucid/internal/device"

// rowGrid is the grid of the kernels that make whole rows.
func rowGrid(rows int, width int32) grid {
	return grid{x: rows, y: ceilDiv(int(width), 1024), threads: 256}
}

func (c *compiler) embed(op *device.Embed) {
	k := &c.backend.kernels
	args := &embeddingArgs{
		sampled: c.sampled, table: c.place(op.Table, true, !isCommon(op.Table.Type)).data, sink: c.output(op.Out).sink,
		kind: int32(op.Table.Type), rowBytes: int32(op.Table.RowBytes()), width: int32(op.Table.Cols),
		first: int32(op.First), count: int32(op.Table.Rows),
	}
	if c.current.onOutputs {
		c.refuse("it comes after the outputs are kept")
	}
	c.add(func(s *stream, st *step) {
		args.tokens = st.tokens
		k.embed.launch(s, rowGrid(st.rows, args.width), args)
	})
}

// copyRows copies a buffer's values, or its staged form if it has never held any. With outputsOnly it copies the
// rows of the step's outputs.
func (c *compiler) copyRows(from *buffer, to destination, outputsOnly bool) {
	k := &c.backend.kernels
	args := &rowCopyArgs{values: from.values, staged: from.staged, sink: to.sink, stride: int32(from.stride), width: int32(from.width)}
	c.add(func(s *stream, st *step) {
		if outputsOnly {
			args.rows = st.outputRows
		}
		k.copyRows.launch(s, rowGrid(st.rows, args.width), args)
	})
}
