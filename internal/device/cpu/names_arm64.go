//go:build !noasm

package cpu

func (neon) path() Path { return NEON }
