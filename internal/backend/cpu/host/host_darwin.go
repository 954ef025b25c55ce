package host

import "golang.org/x/sys/unix"

// AvailableMemory is an estimate: macOS compresses and swaps to make room, and has no plain figure for what is free.
func AvailableMemory() int64 {
	total, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return UnknownMemory
	}
	return int64(total) / 4 * 3
}

// physicalCores leaves out efficiency cores, whose tasks the others would wait for.
func physicalCores() int {
	for _, name := range []string{"hw.perflevel0.physicalcpu", "hw.physicalcpu"} {
		if cores, err := unix.SysctlUint32(name); err == nil {
			return int(cores)
		}
	}
	return 0
}

// YieldCore does nothing on this system.
func YieldCore() {}

// Reserve returns zeroed memory, which [Release] gives back.
func Reserve(size int) ([]byte, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
}

// Release gives back what [Reserve] returned.
func Release(memory []byte) error { return unix.Munmap(memory) }

// Preload does nothing on this system: mapped data is read when first used.
func Preload([]byte) {}

// Populate does nothing here.
func Populate([]byte) {}
