package cpu

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

func nodes() []Node { return linuxNodes(os.DirFS("/"), allowedProcessors()) }

func confineThread(processors []int) {
	var set unix.CPUSet
	for _, id := range processors {
		set.Set(id)
	}
	_ = unix.SchedSetaffinity(0, &set) // These were allowed a moment ago. If that has changed, only speed suffers.
}

// bindMemory makes the pages of memory come from one node. To find them there the system drops cached files, whereas
// it would otherwise turn to another node.
func bindMemory(memory []byte, node int) error {
	const bind, wordBits = 2, int(8 * unsafe.Sizeof(uint(0))) // MPOL_BIND
	mask := make([]uint, node/wordBits+1)
	mask[node/wordBits] = 1 << (node % wordBits)
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)), bind,
		uintptr(unsafe.Pointer(&mask[0])), uintptr(wordBits*len(mask)+1), 0)
	if errno != 0 {
		return os.NewSyscallError("mbind", errno)
	}
	return nil
}

// newForgetter returns a function that takes data out of the process's resident memory, if it is mapped from a file.
func newForgetter() func(data []byte) {
	// A fault maps the pages around it too, up to those of a whole table.
	const around = 2 << 20
	files := linuxFileMappings(os.DirFS("/"))
	return func(data []byte) {
		start := uintptr(unsafe.Pointer(unsafe.SliceData(data)))
		for _, file := range files {
			if start >= file[0] && start < file[1] {
				from, to := max(file[0], start&^(around-1)), min(file[1], (start+uintptr(len(data))+around-1)&^(around-1))
				_, _, _ = unix.Syscall(unix.SYS_MADVISE, from, to-from, unix.MADV_DONTNEED) // Only advice.
			}
		}
	}
}
