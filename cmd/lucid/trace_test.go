package main

import (
	"path/filepath"
	"testing"
)

func TestTraceOfIDsNeedsNoTokenizer(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.safetensors")
	succeed(t, "trace", "../../internal/accuracy/testdata/llama", "--device", "cpu", "-t", "1", "--ids", "1,17,40,5,90,33", "-o", path)
	succeed(t, "compare", path, "../../internal/trace/testdata/version1.safetensors")
}
