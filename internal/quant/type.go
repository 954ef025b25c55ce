// Package quant describes ggml's block types and holds the scalar decoder of each one that lucid runs.
package quant

// Type is a tensor's storage format. Its value is ggml's id, as GGUF files store it.
type Type uint32

// The types that lucid runs. The names are ggml's.
const (
	F32  Type = 0
	F16  Type = 1
	Q8_0 Type = 8
	Q4_K Type = 12
	Q5_K Type = 13
	Q6_K Type = 14
	BF16 Type = 30
)
