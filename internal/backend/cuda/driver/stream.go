package driver

import (
	"unsafe"

	"github.com/ebitengine/purego"
)

// launchConfig mirrors CUlaunchConfig.
type launchConfig struct {
	grid, block    [3]uint32
	sharedBytes    uint32
	stream         Handle
	attributes     *launchAttribute
	attributeCount uint32
}

// launchAttribute mirrors CUlaunchAttribute.
type launchAttribute struct {
	id    uint64
	value [8]uint64
}

// A Stream runs copies and kernels in order. It keeps its first error and queues no work after it, so that a run of
// calls needs one check at its end.
type Stream struct {
	Context *Context
	Handle  Handle
	Err     error

	api    *api
	events []Handle
	// What Launch passes to the driver lives here, so that it allocates nothing.
	config     launchConfig
	attributes [3]launchAttribute
	arguments  [1]unsafe.Pointer
}

// NewStream makes a stream. With no context it is a dry run: it does nothing, and its [Arena] only counts.
func NewStream(c *Context) *Stream {
	const nonBlocking = 1
	s := &Stream{Context: c}
	if c != nil {
		s.api = c.api
		s.Err = s.api.createStream.call(uintptr(unsafe.Pointer(&s.Handle)), nonBlocking)
	}
	return s
}

// Check keeps an error, if it is the first.
func (s *Stream) Check(err error) {
	if s.Err == nil {
		s.Err = err
	}
}

// Live says that the stream has a GPU, and no error.
func (s *Stream) Live() bool { return s.Err == nil && s.Handle != 0 }

// NewEvent makes an event that lasts until the stream is closed.
func (s *Stream) NewEvent() (event Handle) {
	const noTiming = 2
	if s.Live() {
		if s.Err = s.api.createEvent.call(uintptr(unsafe.Pointer(&event)), noTiming); s.Err == nil {
			s.events = append(s.events, event)
		}
	}
	return event
}

// RecordEvent has the event happen after all that is queued.
func (s *Stream) RecordEvent(event Handle) { s.Check(s.api.recordEvent.call(event, s.Handle)) }

// WaitEvent holds back what is queued from now on, until the event's latest recording has happened.
func (s *Stream) WaitEvent(event Handle) { s.Check(s.api.waitForEvent.call(s.Handle, event, 0)) }

// SyncEvent has the host wait for an event.
func (s *Stream) SyncEvent(event Handle) { s.Check(s.api.syncEvent.call(event)) }

// Reached says whether an event has happened. It is called in a tight loop, so "not yet" makes no error.
func (s *Stream) Reached(event Handle) bool {
	result, _, _ := purego.SyscallN(s.api.queryEvent.entry, event)
	if uint32(result) != 0 && uint32(result) != codeNotReady {
		s.Check(s.api.queryEvent.call(event))
	}
	return uint32(result) == 0
}

// LaunchOptions say when and where a kernel's blocks start.
type LaunchOptions struct {
	// PDL makes it a programmatic dependent launch: the kernel starts early, and waits for its inputs itself.
	PDL bool
	// AllShared replaces the kernel's preferred carveout by the largest.
	AllShared bool
	// Clustered makes the blocks along x a cluster, which needs compute capability 9.0.
	Clustered bool
}

// AllSharedSince is the first [Device.DriverCUDA] that takes that option.
const AllSharedSince = 12050

// Launch queues a kernel of one argument, which the driver copies at once.
func (s *Stream) Launch(function Handle, blocks [3]uint32, threads, sharedBytes int, argument []byte, options LaunchOptions) {
	const clusterDimension, programmaticSerialization, preferredCarveout = 4, 6, 14
	if !s.Live() {
		return
	}
	s.config = launchConfig{grid: blocks, block: [3]uint32{uint32(threads), 1, 1}, sharedBytes: uint32(sharedBytes), stream: s.Handle}
	attributes := s.attributes[:0]
	if options.PDL {
		attributes = append(attributes, launchAttribute{id: programmaticSerialization, value: [8]uint64{1}})
	}
	if options.AllShared {
		attributes = append(attributes, launchAttribute{id: preferredCarveout, value: [8]uint64{100}})
	}
	if options.Clustered {
		attributes = append(attributes, launchAttribute{id: clusterDimension, value: [8]uint64{uint64(blocks[0]) | 1<<32, 1}})
	}
	s.config.attributes, s.config.attributeCount = &s.attributes[0], uint32(len(attributes))
	s.arguments[0] = unsafe.Pointer(&argument[0])
	s.Err = s.api.launch.call(uintptr(unsafe.Pointer(&s.config)), function, uintptr(unsafe.Pointer(&s.arguments)), 0)
}

// Clear queues the zeroing of memory.
func (s *Stream) Clear(at Address, bytes int) {
	if s.Live() {
		s.Err = s.api.clear.call(uintptr(at), 0, uintptr(bytes), s.Handle)
	}
}

// SetWord queues a store.
func (s *Stream) SetWord(at Address, value uint32) {
	if s.Live() {
		s.Err = s.api.setWords.call(uintptr(at), uintptr(value), 1, s.Handle)
	}
}

// Copy queues a copy between any memory that kernels could reach: the GPU's, a peer's, or the host's that is pinned.
func (s *Stream) Copy(to, from Address, bytes int) {
	if s.Live() {
		s.Err = s.api.copyAny.call(uintptr(to), uintptr(from), uintptr(bytes), s.Handle)
	}
}

// CopyIn queues a copy to the GPU. Memory that is not pinned is read before the call returns.
func CopyIn[T any](s *Stream, to Address, from []T) {
	if s.Live() && len(from) > 0 {
		s.Err = s.api.copyIn.call(uintptr(to), uintptr(unsafe.Pointer(&from[0])), uintptr(SizeOf[T](len(from))), s.Handle)
	}
}

// Read returns values from the GPU, once all that was queued has run.
func Read[T any](s *Stream, from Address, count int) []T {
	values := make([]T, count)
	if s.Live() && count > 0 {
		s.Err = s.api.copyOut.call(uintptr(unsafe.Pointer(&values[0])), uintptr(from), uintptr(SizeOf[T](count)), s.Handle)
	}
	s.Sync()
	return values
}

// Sync waits for all that is queued.
func (s *Stream) Sync() {
	if s.Handle != 0 {
		s.Check(s.api.syncStream.call(s.Handle))
	}
}

// Capture turns what queue launches into a graph, and runs none of it.
func (s *Stream) Capture(queue func()) (instantiated Handle) {
	const threadLocal = 1
	if s.Live() {
		s.Err = s.api.beginCapture.call(s.Handle, threadLocal)
	}
	if !s.Live() {
		return 0
	}
	queue()
	var graph Handle
	s.Check(s.api.endCapture.call(s.Handle, uintptr(unsafe.Pointer(&graph))))
	if s.Err == nil {
		s.Err = s.api.instantiateGraph.call(uintptr(unsafe.Pointer(&instantiated)), graph, 0)
	}
	if s.Err == nil { // Otherwise the first launch would take memory.
		s.Err = s.api.uploadGraph.call(instantiated, s.Handle)
	}
	if graph != 0 {
		s.Check(s.api.destroyGraph.call(graph))
	}
	return instantiated
}

// LaunchGraph queues what [Stream.Capture] returned.
func (s *Stream) LaunchGraph(graph Handle) {
	if s.Live() {
		s.Err = s.api.launchGraph.call(graph, s.Handle)
	}
}

// DestroyGraph frees a graph, once it has ended if it is running.
func (s *Stream) DestroyGraph(graph Handle) {
	if graph != 0 {
		s.Check(s.api.destroyInstantiatedGraph.call(graph))
	}
}

// Close waits for what was queued, and returns the stream's error.
func (s *Stream) Close() error {
	if s.Handle != 0 {
		s.Sync()
		for _, event := range s.events {
			s.Check(s.api.destroyEvent.call(event))
		}
		s.Check(s.api.destroyStream.call(s.Handle))
		s.Handle = 0
	}
	return s.Err
}
