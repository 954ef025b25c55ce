package cuda

import (
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// A buffer holds rows of activations in up to two forms: float32 values, and the bfloat16 that products read,
// called staged. kernels/activations.cuh says how staging absorbs RMS norms. A form gets memory when first needed.
type buffer struct {
	width, stride, rows int
	values, staged      address
	squares             address
	// holds says which forms are current, at the point of the program that is being compiled.
	holds forms
}

// forms is a set of a buffer's forms.
type forms struct {
	values, staged bool
	norm           *device.Norm // of the staged form
}

func newBuffer(width, rows int) *buffer {
	return &buffer{width: width, rows: rows, stride: strideFor(width)}
}

// strideFor pads rows with zeros, since products read whole chunks, even from a head's offset.
func strideFor(width int) int { return roundUp(width, 256) + 128 }

// squareParts returns the number of partial sums of squares in a row.
func (b *buffer) squareParts() int { return roundUp(ceilDiv(b.width, tileRows), 16) }

// An access is what an operation does with a buffer.
type access struct {
	buffer device.Buffer
	reads  forms
	writes bool
}

// accesses lists what an operation reads, and then what it writes.
func accesses(op device.Op) []access {
	values := func(b device.Buffer) access { return access{buffer: b, reads: forms{values: true}} }
	staged := func(b device.Buffer, norm *device.Norm) access {
		return access{buffer: b, reads: forms{staged: true, norm: norm}}
	}
	written := func(b device.Buffer) access { return access{buffer: b, writes: true} }
	// result is what an operation does with the buffer that it adds to or overwrites, after reading in.
	result := func(in access, b device.Buffer, overwrite bool) []access {
		if overwrite {
			return []access{in, written(b)}
		}
		return []access{in, values(b), written(b)}
	}
	switch op := op.(type) {
	case *device.Sum:
		return result(values(op.Part), op.Residual, op.Overwrite)
	case *device.Gather:
		return []access{values(op.In), written(op.Out)}
	case *device.Embed:
		return []access{written(op.Out)}
	case *device.Project:
		all := []access{staged(op.In, op.Norm)}
		for _, p := range op.Projections {
			all = append(all, written(p.Out))
		}
		return all
	case *device.ProjectAdd:
		return result(staged(op.In, nil), op.Residual, op.Overwrite)
	case *device.Select:
		return []access{values(op.Query), values(op.Key), values(op.Weights)}
	case *device.LatentAttention:
		return []access{staged(op.Query, nil), values(op.KV), written(op.Out)}
	case *device.GroupedAttention:
		return []access{values(op.Query), values(op.Key), values(op.Value), written(op.Out)}
	case *device.FeedForward:
		return result(staged(op.In, op.Norm), op.Residual, op.Overwrite)
	case *device.Route:
		return []access{staged(op.In, op.Norm)}
	case *device.Experts:
		return result(staged(op.In, op.Norm), op.Residual, op.Overwrite)
	case *device.KeepOutputs:
		return []access{values(op.In), written(op.Out)}
	case *device.Remember:
		return []access{values(op.In)}
	case *device.Recall:
		return []access{values(op.Embedding), written(op.Out)}
	case *device.Sample:
		return []access{values(op.Logits)}
	}
	return nil
}

// wanted returns the forms in which the operations after the current one will read a buffer. A buffer is staged
// for its first product. Values are left out only if the staged form is the same numbers and serves every reader.
func (c *compiler) wanted(b device.Buffer) (want forms) {
	for _, op := range c.program.Ops[c.index+1:] {
		all := accesses(op)
		for _, a := range all {
			if a.buffer != b {
				continue
			}
			if a.reads.staged && !want.staged {
				want.staged, want.norm = true, a.reads.norm
			}
			want.values = want.values || a.reads.values || a.reads.norm != nil
		}
		if slices.Contains(all, access{buffer: b, writes: true}) {
			break
		}
	}
	want.values = want.values || !want.staged
	return want
}

// A destination is a buffer as one kernel writes it.
type destination struct {
	buffer *buffer
	sink   sink
}

// output prepares a buffer of the program to be overwritten by the current operation.
func (c *compiler) output(b device.Buffer) destination { return c.write(c.buffer(b), c.wanted(b)) }

// residual prepares a buffer of the program to be added to by the current operation, or overwritten.
func (c *compiler) residual(b device.Buffer, overwrite bool) destination {
	if overwrite {
		return c.output(b)
	}
	want := c.wanted(b)
	want.values = true
	d := c.write(c.buffer(b), want)
	d.sink.add = 1
	return d
}

func (c *compiler) write(b *buffer, want forms) destination {
	provide := func(at *address, bytes int) address {
		if *at == 0 {
			*at = allocate[byte](c.memory, bytes)
		}
		return *at
	}
	to := sink{stride: int32(b.stride)}
	if want.values {
		to.values = provide(&b.values, sizeOf[float32](b.rows*b.stride))
	}
	if want.staged {
		to.staged = provide(&b.staged, sizeOf[bf16](b.rows*b.stride))
	}
	if want.norm != nil {
		to.norm = c.vector(want.norm.Weight)
		to.squares, to.parts = provide(&b.squares, sizeOf[float32](b.rows*b.squareParts())), int32(b.squareParts())
	}
	b.holds = want
	return destination{b, to}
}

// input returns a buffer's staged form, and first stages it again if it was staged for another norm.
func (c *compiler) input(b *buffer, norm *device.Norm) source {
	if !b.holds.staged || b.holds.norm != norm {
		c.copyRows(b, c.write(b, forms{staged: true, norm: norm}), false)
		b.holds.values = true
	}
	from := source{staged: b.staged, stride: int32(b.stride), slots: 1}
	if norm != nil {
		from.squares, from.parts, from.epsilon, from.inverseWidth = b.squares, int32(b.squareParts()), norm.Epsilon, 1/float32(b.width)
	}
	return from
}

// readBack copies the first rows of a buffer to the host.
func (b *buffer) readBack(s *stream, holds forms, rows int) []float32 {
	result := make([]float32, 0, rows*b.width)
	if holds.values {
		for row := range slices.Chunk(read[float32](s, b.values, rows*b.stride), b.stride) {
			result = append(result, row[:b.width]...)
		}
		return result
	}
	for row := range slices.Chunk(read[bf16](s, b.staged, rows*b.stride), b.stride) {
		for _, bits := range row[:b.width] {
			result = append(result, math.Float32frombits(uint32(bits)<<16))
		}
	}
	return result
}
