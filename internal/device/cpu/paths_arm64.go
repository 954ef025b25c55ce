//go:build !noasm

package cpu

import (
	"runtime"

	"golang.org/x/sys/cpu"
)

func vectorPaths() []Path {
	if cpu.ARM64.HasASIMDDP || runtime.GOOS == "darwin" { // Every Apple processor that runs macOS has dot products.
		return []Path{NEON}
	}
	return nil
}

func kernelsFor(path Path) kernels {
	if path == NEON {
		return neon{}
	}
	return portable{}
}

// pause is one turn of a spinning wait.
func pause()
