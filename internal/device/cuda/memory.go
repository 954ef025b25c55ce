package cuda

import (
	"cmp"
	"fmt"
	"unsafe"
)

// An arena owns allocations on the GPU and in pinned host memory, and frees them together. Its errors go to its
// stream.
type arena struct {
	stream *stream
	device []address
	host   []unsafe.Pointer
	// taken is the number of bytes allocated on the GPU.
	taken int
}

// reserve allocates memory that holds arbitrary bits.
func (a *arena) reserve(bytes int) (at address) {
	if !a.stream.live() {
		a.taken += bytes
		return address(a.taken) // Only whether it is zero matters.
	}
	err := a.stream.driver.allocate.call(uintptr(unsafe.Pointer(&at)), uintptr(max(bytes, 1)))
	if hasCode(err, codeOutOfMemory) {
		err = fmt.Errorf("the GPU ran out of memory after %s: %s", gibibytes(a.taken), memoryCure)
	}
	if a.stream.check(err); err == nil {
		a.device, a.taken = append(a.device, at), a.taken+bytes
	}
	return at
}

const memoryCure = "use more GPUs with --tp, stop other programs that use this one, raise --gpu-memory-utilization, choose a smaller quantisation, or use --device cpu"

func gibibytes(bytes int) string { return fmt.Sprintf("%.1f GiB", float64(bytes)/(1<<30)) }

// allocate returns room for count values, all zero.
func allocate[T any](a *arena, count int) address {
	at := a.reserve(sizeOf[T](count))
	a.stream.clear(at, sizeOf[T](count))
	return at
}

// upload copies values to the GPU, followed by zeros up to a length that kernels can read four at a time.
func upload[T any](a *arena, values []T) address {
	at := allocate[T](a, roundUp(len(values), 4))
	copyIn(a.stream, at, values)
	return at
}

// allocatePinned returns host memory that the GPU can read and write directly, at the same address.
func allocatePinned[T any](a *arena, count int) []T {
	var memory unsafe.Pointer
	if a.stream.live() {
		a.stream.err = a.stream.driver.allocateHost.call(uintptr(unsafe.Pointer(&memory)), uintptr(max(sizeOf[T](count), 1)))
	}
	if !a.stream.live() {
		return nil
	}
	a.host = append(a.host, memory)
	return unsafe.Slice((*T)(memory), count)
}

func addressOf[T any](pinned *T) address { return address(uintptr(unsafe.Pointer(pinned))) }

// headroom is left free on the GPU, since the driver takes more for graphs and kernels' stacks as it goes.
const headroom = 512 << 20

// usable returns how much an executor that starts now may take, within a share of the GPU's memory.
func (a *arena) usable(share float64) int {
	var free, total uintptr
	a.stream.check(a.stream.driver.memoryInfo.call(uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total))))
	return max(min(int(free)-headroom, int(share*float64(total))), 0)
}

// close closes the stream, and then frees everything.
func (a *arena) close() error {
	err := a.stream.close()
	var freeing error
	for _, at := range a.device {
		freeing = cmp.Or(freeing, a.stream.driver.free.call(uintptr(at)))
	}
	for _, memory := range a.host {
		freeing = cmp.Or(freeing, a.stream.driver.freeHost.call(uintptr(memory)))
	}
	a.device, a.host = nil, nil
	return cmp.Or(err, freeing)
}
