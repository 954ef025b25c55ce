//go:build !linux

package mapped

// Evict does nothing here: the system drops a mapped file's pages when it needs them.
func Evict([]byte) {}
