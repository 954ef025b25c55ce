package host

import (
	"unsafe"

	"golang.org/x/sys/windows"
)

func kernel32(name string) *windows.LazyProc {
	return windows.NewLazySystemDLL("kernel32.dll").NewProc(name)
}

// AvailableMemory returns the bytes that the process can still take, or [UnknownMemory].
func AvailableMemory() int64 {
	var status struct { // MEMORYSTATUSEX
		length, load         uint32
		total, available     uint64
		commitLimit, commits uint64
		_                    [3]uint64
	}
	status.length = uint32(unsafe.Sizeof(status))
	if ok, _, _ := kernel32("GlobalMemoryStatusEx").Call(uintptr(unsafe.Pointer(&status))); ok == 0 {
		return UnknownMemory
	}
	return int64(min(status.available, status.commits))
}

func physicalCores() int {
	const relationProcessorCore = 0
	var entries [1024]struct { // SYSTEM_LOGICAL_PROCESSOR_INFORMATION
		mask     uintptr
		relation uint32
		_        [2]uint64
	}
	size := uint32(unsafe.Sizeof(entries))
	if ok, _, _ := kernel32("GetLogicalProcessorInformation").Call(uintptr(unsafe.Pointer(&entries)), uintptr(unsafe.Pointer(&size))); ok == 0 {
		return 0
	}
	cores := 0
	for _, entry := range entries[:uintptr(size)/unsafe.Sizeof(entries[0])] {
		if entry.relation == relationProcessorCore {
			cores++
		}
	}
	return cores
}

// YieldCore does nothing on this system.
func YieldCore() {}

// Reserve returns zeroed memory, which [Release] gives back.
func Reserve(size int) ([]byte, error) {
	address, err := windows.VirtualAlloc(0, uintptr(size), windows.MEM_RESERVE|windows.MEM_COMMIT, windows.PAGE_READWRITE)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), size), nil
}

// Release gives back what [Reserve] returned.
func Release(memory []byte) error {
	return windows.VirtualFree(uintptr(unsafe.Pointer(&memory[0])), 0, windows.MEM_RELEASE)
}

// Preload does nothing on this system: mapped data is read when first used.
func Preload([]byte) {}

// Populate does nothing here.
func Populate([]byte) {}
