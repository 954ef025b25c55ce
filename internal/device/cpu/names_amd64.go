//go:build !noasm

package cpu

import "github.com/lucid/lucid/internal/quant"

func (v *vector) path() Path {
	const avx2Lanes = 8
	if v.lanes == avx2Lanes {
		return AVX2
	}
	return AVX512
}

func (v *vector) directTokens(kind quant.Type) int { return len(v.quantised[kind].direct) }
