//go:build !(amd64 || arm64) || noasm

package cpu

func vectorPaths() []Path { return nil }

func kernelsFor(Path) kernels { return portable{} }

// pause is one turn of a spinning wait.
func pause() {}
