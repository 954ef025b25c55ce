package host

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// AvailableMemory returns the bytes that the process can still take, or [UnknownMemory].
func AvailableMemory() int64 { return linuxMemory(os.DirFS("/")) }

func physicalCores() int { return linuxCores(os.DirFS("/"), allowedProcessors()) }

func allowedProcessors() (processors []int) {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return nil
	}
	for id := 0; len(processors) < allowed.Count(); id++ {
		if allowed.IsSet(id) {
			processors = append(processors, id)
		}
	}
	return processors
}

// YieldCore lets the kernel run another thread that wants this core.
func YieldCore() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// Reserve returns zeroed memory outside Go's heap, which costs nothing until it is touched.
func Reserve(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err == nil {
		_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // Only advice: small pages work too.
	}
	return memory, err
}

// Release gives back what [Reserve] returned.
func Release(memory []byte) error { return unix.Munmap(memory) }

// Preload brings mapped data into memory in one sequential read. If that fails, it is read when first used.
func Preload(data []byte) {
	address, page := uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(os.Getpagesize())
	_, _, _ = unix.Syscall(unix.SYS_MADVISE, address-address%page, uintptr(len(data))+address%page, unix.MADV_POPULATE_READ)
}

// Populate has the system back memory from [Reserve] now, and changes no byte. It starts at a page's start.
func Populate(memory []byte) { _ = unix.Madvise(memory, unix.MADV_POPULATE_WRITE) } // Only advice: a touch does the same.
