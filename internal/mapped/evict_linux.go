package mapped

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Evict asks the system to drop part of a mapped file from memory, as it has been copied. It is a hint, and changes no
// byte of any memory.
func Evict(data []byte) {
	if first := int(-uintptr(unsafe.Pointer(unsafe.SliceData(data))) % uintptr(os.Getpagesize())); first < len(data) {
		_ = unix.Madvise(data[first:], unix.MADV_PAGEOUT)
	}
}
