//go:build !linux

package mapped

// NewEvicter returns a function that does nothing here: the system drops a mapped file's pages when it needs them.
func NewEvicter() func(data []byte) { return func([]byte) {} }
