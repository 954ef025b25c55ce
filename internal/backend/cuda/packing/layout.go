// Package packing lays weight matrices out as the kernels read them, and loads them.
//
// Matrices lie in one of two layouts. The common one holds only the types of most files, and its kernels are always
// loaded. The general one holds every type. A product with any rare type has all its matrices in that layout, and
// its kernels, which take the driver longer to compile, are loaded only then. ../kernels/formats describes both.
package packing

import (
	"cmp"
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// Describe returns a matrix as packed in the common or the general layout, but for its address.
func Describe(m *program.Matrix, general bool) kernels.Matrix {
	columns, bytes := chunkOf(m.Type)
	return kernels.Matrix{
		Type: int32(m.Type) + kernels.GeneralLayout*kernels.Flag(general), Rows: int32(m.Rows),
		Chunks: int32(kernels.CeilDiv(m.Cols, columns)), ChunkBytes: int32(bytes),
	}
}

// TypeOf returns a matrix's, whichever its layout.
func TypeOf(m *kernels.Matrix) quant.Type { return quant.Type(m.Type % kernels.GeneralLayout) }

// TakesIntegers says that a lone token multiplies a type as integers, unless the product is deterministic.
func TakesIntegers(kind quant.Type) bool {
	return slices.Contains([]quant.Type{quant.IQ1_S, quant.IQ1_M, quant.IQ2_XXS, quant.IQ2_XS, quant.IQ2_S, quant.TQ1_0}, kind)
}

// ChunkColumns returns those of a matrix's chunk, in the common layout.
func ChunkColumns(m *kernels.Matrix) int {
	columns, _ := chunkOf(quant.Type(m.Type))
	return columns
}

// IsCommon says whether the common layout holds a type.
func IsCommon(kind quant.Type) bool {
	return slices.Contains([]quant.Type{quant.F32, quant.F16, quant.BF16, quant.Q8_0, quant.Q4_K, quant.Q5_K, quant.Q6_K}, kind)
}

// AllCommon is [IsCommon] for several.
func AllCommon(kinds []quant.Type) bool {
	return !slices.ContainsFunc(kinds, func(kind quant.Type) bool { return !IsCommon(kind) })
}

// chunkOf returns the columns and the bytes of a chunk of a supported type.
func chunkOf(kind quant.Type) (columns, bytes int) {
	values, _ := kind.Block()
	if columns = max(values, 128); values == 1 {
		columns, kind = 64, quant.BF16
	}
	return columns, kernels.TileRows * kind.RowBytes(columns)
}

// gridBytes returns the shared memory that a type's grid takes, at a word for each entry.
func gridBytes(kind quant.Type) int {
	switch kind {
	case quant.IQ3_XXS, quant.IQ3_S:
		return len(kind.Grid())
	case quant.IQ1_S, quant.IQ1_M, quant.IQ2_XXS, quant.IQ2_XS, quant.IQ2_S:
		return len(kind.Grid()) / 2
	}
	return 0
}

// BlockGridBytes returns the most shared memory that the grids of one block take. It reads two matrices at most.
func BlockGridBytes(kinds []quant.Type) (bytes int) {
	kinds = slices.Clone(kinds)
	slices.SortFunc(kinds, func(a, b quant.Type) int {
		return cmp.Or(gridBytes(b)-gridBytes(a), cmp.Compare(a.Grid(), b.Grid()))
	})
	kinds = slices.CompactFunc(kinds, func(a, b quant.Type) bool { return a.Grid() == b.Grid() })
	for _, kind := range kinds[:min(len(kinds), 2)] {
		bytes += gridBytes(kind)
	}
	return bytes
}

// BatchGridBytes returns the room for any one of some types' grids in kernels/gemv_batch_general.cu, which widens those of IQ2.
func BatchGridBytes(kinds []quant.Type) (bytes int) {
	for _, kind := range kinds {
		if bytes = max(bytes, gridBytes(kind)); kind == quant.IQ2_XXS || kind == quant.IQ2_XS || kind == quant.IQ2_S {
			return kernels.WideGridBytes
		}
	}
	return bytes
}
