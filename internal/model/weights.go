package model

import (
	"fmt"

	"github.com/lucid/lucid/internal/device"
)

// outside is the layer of the tensors and operations that belong to none.
const outside = -1

func tensorName(layer int, name string) string {
	if layer == outside {
		return name
	}
	return fmt.Sprintf("blk.%d.%s", layer, name)
}

func (b *builder) hasTensor(layer int, name string) bool {
	return b.checkpoint.HasTensor(tensorName(layer, name))
}

func (b *builder) anyLayerHas(name string) bool { return b.anyLayerBelow(b.Config.Layers, name) }

func (b *builder) anyLayerBelow(end int, name string) bool {
	for layer := range end {
		if b.hasTensor(layer, name) {
			return true
		}
	}
	return false
}

func (b *builder) matrix(layer int, name string, cols, rows int) *device.Matrix {
	return b.stack(layer, name, cols, rows, 1)
}

// stack takes one matrix for each expert or head.
func (b *builder) stack(layer int, name string, cols, rows, count int) *device.Matrix {
	shape := []int{cols, rows}
	if count > 1 {
		shape = append(shape, count)
	}
	tensor, err := b.checkpoint.Take(tensorName(layer, name), shape...)
	if b.fail(err) {
		return &device.Matrix{}
	}
	return &device.Matrix{Name: tensor.Name, Type: tensor.Type, Cols: cols, Rows: rows, Stack: count, Data: tensor.Data}
}

// projection takes the matrix that leads from one buffer to another.
func (b *builder) projection(layer int, name string, in, out device.Buffer) device.Projection {
	return device.Projection{Matrix: b.matrix(layer, name, b.Program.Widths[in], b.Program.Widths[out]), Out: out}
}

func (b *builder) vector(layer int, name string, length int) []float32 {
	tensor, err := b.checkpoint.Take(tensorName(layer, name), length)
	if b.fail(err) {
		return nil
	}
	return tensor.Floats()
}

// norm takes an RMS norm. All have the file's epsilon: transformers alone gives the two inside latent attention
// one of their own.
func (b *builder) norm(layer int, name string, width int) *device.Norm {
	return &device.Norm{Weight: b.vector(layer, name, width), Epsilon: b.epsilon}
}
