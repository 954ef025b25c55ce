//go:build !noasm

package cpu

func (v *vector) path() Path {
	const avx2Lanes = 8
	if v.lanes == avx2Lanes {
		return AVX2
	}
	return AVX512
}
