// Package quant describes ggml's block types and holds the scalar decoder of each one that lucid runs.
package quant

import (
	"fmt"
	"slices"
	"strings"
)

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

// Supported returns the types that lucid runs, which are those that [Decode] accepts.
func Supported() []Type { return []Type{F32, F16, BF16, Q8_0, Q4_K, Q5_K, Q6_K} }

// Block returns the number of values in a block and its size in bytes, for any of ggml's current types.
// Both are 0 for an id that is retired, private to a fork or unknown.
func (t Type) Block() (values, bytes int) {
	if int64(t) >= int64(len(layouts)) {
		return 0, 0
	}
	return layouts[t].values, layouts[t].bytes
}

// RowBytes returns the size of cols values, which must be whole blocks. It is 0 where [Type.Block] is.
func (t Type) RowBytes(cols int) int {
	values, bytes := t.Block()
	if values == 0 {
		return 0
	}
	return cols / values * bytes
}

// String returns ggml's name for the type, or its number if it has none.
func (t Type) String() string {
	if int64(t) < int64(len(layouts)) && layouts[t].name != "" {
		return layouts[t].name
	}
	if name, ok := forkNames[t]; ok {
		return name
	}
	return fmt.Sprintf("type %d", uint32(t))
}

// Check returns nil if lucid runs the type, and otherwise an error that says why not and what to do.
func (t Type) Check() error {
	if slices.Contains(Supported(), t) {
		return nil
	}
	problem := fmt.Sprintf("%s is unknown, so the file is damaged or newer than this lucid", t)
	switch values, _ := t.Block(); {
	case values > 0:
		problem = fmt.Sprintf("type %s is not supported", t)
	case forkNames[t] != "":
		problem = fmt.Sprintf("type %s (id %d) is private to ik_llama.cpp", t, uint32(t))
	case int64(t) < int64(len(layouts)) && layouts[t].name != "":
		problem = fmt.Sprintf("type %s (id %d) was retired from ggml", t, uint32(t))
	}
	var names []string
	for _, supported := range Supported() {
		names = append(names, supported.String())
	}
	return fmt.Errorf("%s; use a quantisation that holds only %s, such as Q4_K_M, Q6_K or Q8_0", problem, strings.Join(names, ", "))
}
