package cuda

import (
	"fmt"
	"unsafe"

	"github.com/ebitengine/purego"
)

// A grid is the shape of a launch.
type grid struct {
	x, y, z     int // blocks; 0 counts as 1 for y and z
	threads     int
	sharedBytes int
}

// launchConfig mirrors CUlaunchConfig.
type launchConfig struct {
	grid, block    [3]uint32
	sharedBytes    uint32
	stream         handle
	attributes     *launchAttribute
	attributeCount uint32
}

// launchAttribute mirrors CUlaunchAttribute.
type launchAttribute struct {
	id    uint64
	value [8]uint64
}

// A stream runs copies and kernels in order. It keeps its first error and does nothing after it, so that a run of
// calls needs one check at its end.
type stream struct {
	driver *driver
	handle handle
	err    error
	// imagined makes a stream with no driver, which lets a compiler count memory without a GPU.
	imagined bool
	// afterLaunch, if set, is told the name of each kernel launched.
	afterLaunch func(kernel string)

	// What launch passes to the driver lives here, so that it allocates nothing.
	config    launchConfig
	overlap   launchAttribute
	arguments [1]unsafe.Pointer
}

// newStream makes a stream. With overlap, its kernels start early and wait for their inputs themselves.
func newStream(d *driver, overlap bool) *stream {
	const nonBlocking, programmaticSerialization = 1, 6
	s := &stream{driver: d, overlap: launchAttribute{id: programmaticSerialization, value: [8]uint64{1}}}
	s.check(d.createStream.call(uintptr(unsafe.Pointer(&s.handle)), nonBlocking))
	s.config.stream = s.handle
	if overlap {
		s.config.attributes, s.config.attributeCount = &s.overlap, 1
	}
	return s
}

func (s *stream) check(err error) {
	if s.err == nil {
		s.err = err
	}
}

func (s *stream) live() bool { return s.err == nil && !s.imagined }

func (s *stream) newEvent() (event handle) {
	const noTiming = 2
	if s.live() {
		s.err = s.driver.createEvent.call(uintptr(unsafe.Pointer(&event)), noTiming)
	}
	return event
}

func (s *stream) record(event handle) { s.check(s.driver.recordEvent.call(event, s.handle)) }

// waitFor holds back what is queued from now on, until the event's latest recording has happened.
func (s *stream) waitFor(event handle) { s.check(s.driver.waitForEvent.call(s.handle, event, 0)) }

// reached says whether an event has happened. It is called in a tight loop, so "not yet" makes no error.
func (s *stream) reached(event handle) bool {
	result, _, _ := purego.SyscallN(s.driver.queryEvent.entry, event)
	if uint32(result) != 0 && uint32(result) != codeNotReady {
		s.check(s.driver.queryEvent.call(event))
	}
	return uint32(result) == 0
}

// launch queues the kernel. The driver copies the arguments before it returns.
func (k *kernel[Args]) launch(s *stream, g grid, args *Args) {
	s.launch(&k.loadedKernel, g, unsafe.Pointer(args))
}

func (s *stream) launch(k *loadedKernel, g grid, args unsafe.Pointer) {
	if s.err != nil {
		return
	}
	s.config.grid = [3]uint32{uint32(g.x), uint32(max(g.y, 1)), uint32(max(g.z, 1))}
	s.config.block = [3]uint32{uint32(g.threads), 1, 1}
	s.config.sharedBytes = uint32(g.sharedBytes)
	s.arguments[0] = args
	if err := s.driver.launch.call(uintptr(unsafe.Pointer(&s.config)), k.function, uintptr(unsafe.Pointer(&s.arguments)), 0); err != nil {
		s.err = fmt.Errorf("launching %s on %+v: %w", k.name, g, err)
	} else if s.afterLaunch != nil {
		s.afterLaunch(k.name)
	}
}

func (s *stream) clear(at address, bytes int) {
	if s.live() {
		s.err = s.driver.clear.call(uintptr(at), 0, uintptr(bytes), s.handle)
	}
}

func (s *stream) setWord(at address, value uint32) {
	if s.live() {
		s.err = s.driver.setWords.call(uintptr(at), uintptr(value), 1, s.handle)
	}
}

// copyIn queues a copy to the GPU. Pinned memory must stay as it is until the copy has run; other memory is read
// before the call returns.
func copyIn[T any](s *stream, to address, from []T) {
	if s.live() && len(from) > 0 {
		s.err = s.driver.copyIn.call(uintptr(to), uintptr(unsafe.Pointer(&from[0])), uintptr(sizeOf[T](len(from))), s.handle)
	}
}

// read returns values from the GPU, once all that was queued has run.
func read[T any](s *stream, from address, count int) []T {
	values := make([]T, count)
	if s.err == nil && count > 0 {
		s.err = s.driver.copyOut.call(uintptr(unsafe.Pointer(&values[0])), uintptr(from), uintptr(sizeOf[T](count)), s.handle)
	}
	s.sync()
	return values
}

func (s *stream) sync() { s.check(s.driver.syncStream.call(s.handle)) }

// capture turns what queue launches into a graph, and runs none of it.
func (s *stream) capture(queue func()) (instantiated handle) {
	const threadLocal = 1
	if s.check(s.driver.beginCapture.call(s.handle, threadLocal)); s.err != nil {
		return 0
	}
	queue()
	var graph handle
	s.check(s.driver.endCapture.call(s.handle, uintptr(unsafe.Pointer(&graph))))
	if s.err == nil {
		s.err = s.driver.instantiateGraph.call(uintptr(unsafe.Pointer(&instantiated)), graph, 0)
	}
	if s.err == nil { // Otherwise the first launch would take memory.
		s.err = s.driver.uploadGraph.call(instantiated, s.handle)
	}
	if graph != 0 {
		s.check(s.driver.destroyGraph.call(graph))
	}
	return instantiated
}

func (s *stream) replay(graph handle) {
	if s.err == nil {
		s.err = s.driver.launchGraph.call(graph, s.handle)
	}
}

// close waits for what was queued, and returns the stream's error.
func (s *stream) close() error {
	if s.handle != 0 {
		s.sync()
		s.check(s.driver.destroyStream.call(s.handle))
		s.handle = 0
	}
	return s.err
}

func sizeOf[T any](count int) int {
	var value T
	return count * int(unsafe.Sizeof(value))
}

func ceilDiv(n, unit int) int { return (n + unit - 1) / unit }
func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }
