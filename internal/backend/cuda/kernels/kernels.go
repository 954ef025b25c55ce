// Package kernels holds the CUDA C++ kernels, the PTX compiled from them, and the Go generated from their declarations.
// The driver compiles the PTX for the GPU at hand, and caches it.
package kernels

import (
	"reflect"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/program"
)

//go:generate go run ./generate

// A Kernel is the [ID] of one that takes an Args.
type Kernel[Args any] ID

// An ID numbers the kernels, from 0 up to [Count].
type ID int

type entry struct {
	name, module string
	args         reflect.Type
}

// String returns the kernel's name in the CUDA source.
func (id ID) String() string { return table[id].name }

// Args returns the type of the kernel's argument. Each pointer in it has the tag access, which is "read" or "write".
func (id ID) Args() reflect.Type { return table[id].args }

// IsGEMM reports whether a kernel is one of those that run gemm.cuh. They take [ProductArgs].
func IsGEMM(id ID) bool {
	return id == ID(GEMM) || id == ID(GEMMLoaded) || id == ID(GEMMSplitK) || id == ID(GEMMGeneral)
}

// These do not compile unless the kernels agree with the back ends' contract.
var (
	_ [PageSize]struct{}   = [program.PageSize]struct{}{}
	_ [StatePanel]struct{} = [program.StatePanel]struct{}{}
	_ [MaxTop]struct{}     = [backend.MaxTop]struct{}{}
)

// Flag returns a kernel's form of a bool.
func Flag(set bool) int32 {
	if set {
		return 1
	}
	return 0
}

// CeilDiv returns the number of units that cover n.
func CeilDiv(n, unit int) int { return (n + unit - 1) / unit }

// RoundUp returns the least multiple of unit from n on.
func RoundUp(n, unit int) int { return CeilDiv(n, unit) * unit }

// Stride returns the length of a row of activations with its padding of zeros. Products read whole chunks, even from a
// head's offset.
func Stride(width int) int { return RoundUp(width, 256) + 128 }

// MaxTopK is the most positions that an indexer can keep.
const MaxTopK = 16384

// SelectionBytes returns the dynamic shared memory of the kernels that find the best of some scores.
func SelectionBytes(topK int) int { return 4 * (topK + MostCompared) }

// Sets reports whether the sink overwrites these staged rows.
func (s Sink) Sets(staged driver.Address) bool { return s.Staged == staged && s.Add == 0 }

// From returns the sink of the rows from one on.
func (s Sink) From(row int) Sink {
	s.Values, s.Staged, s.Squares = after[float32](s.Values, row, s.Stride), after[uint16](s.Staged, row, s.Stride), after[float32](s.Squares, row, s.Parts)
	return s
}

// From returns the source of the rows from one on.
func (s Source) From(row int) Source {
	s.Staged, s.Squares = after[uint16](s.Staged, row, s.Stride), after[float32](s.Squares, row, s.Parts)
	return s
}

// after keeps a null pointer null.
func after[T any](first driver.Address, rows int, stride int32) driver.Address {
	if first == 0 {
		return 0
	}
	return first.Plus(driver.SizeOf[T](rows * int(stride)))
}

// Tiles returns the number of tiles in one matrix of the stack.
func (m *Matrix) Tiles() int { return CeilDiv(int(m.Rows), TileRows) }

// HasFloats reports whether the weights of a matrix in the common layout are bfloat16.
func (m *Matrix) HasFloats() bool {
	return int(m.ChunkBytes) == driver.SizeOf[uint16](TileRows*SliceColumns)
}

// TileBytes returns the size of a tile.
func (m *Matrix) TileBytes() int { return int(m.Chunks) * int(m.ChunkBytes) }

// Size returns the bytes of one matrix of the stack.
func (m *Matrix) Size() int { return m.Tiles() * m.TileBytes() }
