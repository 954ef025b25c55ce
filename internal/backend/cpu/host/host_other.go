//go:build !linux && !darwin && !windows

package host

// AvailableMemory returns the bytes that the process can still take, or [UnknownMemory].
func AvailableMemory() int64 { return UnknownMemory }

func physicalCores() int { return 0 }

// YieldCore does nothing on this system.
func YieldCore() {}

// Reserve returns zeroed memory, which [Release] gives back.
func Reserve(size int) ([]byte, error) { return make([]byte, size), nil }

// Release gives back what [Reserve] returned.
func Release([]byte) error { return nil }

// Preload does nothing on this system: mapped data is read when first used.
func Preload([]byte) {}

// Populate does nothing here.
func Populate([]byte) {}
