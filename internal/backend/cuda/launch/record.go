// Package launch describes the work of a GPU as a list of records, and runs such a list directly or as a graph. Making
// and reading a list needs no GPU.
package launch

import (
	"slices"
	"unsafe"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
)

// A Kind says what a [Record] does, and what its arguments are.
type Kind uint8

const (
	Kernel      Kind = iota // with the kernel's struct
	Copy                    // with [CopyArgs]
	SetWord                 // with [WordArgs]
	Clear                   // with [ClearArgs]
	RecordEvent             // with the event, as the next two
	WaitEvent               // The stream waits.
	SyncEvent               // The host waits.
	// The rest are calls of a [Callee], with a struct of its own.
	Collective // queues a library's kernels on the stream
	HostCall   // works on the host, before any later record is queued; a graph cannot hold it
	HostJob    // gives another goroutine work that later kernels will ask for; a graph repeats it before each launch
)

// A Record is one launch, copy, event or call.
type Record struct {
	Kind Kind
	// Op is the index of the program's operation that it belongs to, or [NoOp].
	Op int
	// OnCopyStream puts it on the second stream, which only events order with the first.
	OnCopyStream bool

	Kernel kernels.ID
	Grid   Grid
	// NoPDL has a kernel start only once its predecessor has ended, as one that does not call pdl_wait must.
	NoPDL bool

	Callee Callee
	// Args are the bytes of a struct that holds no Go pointer, and whose padding is arbitrary. They last until the list is reset.
	Args []byte
}

// NoOp marks what belongs to a step as a whole.
const NoOp = -1

// A Grid is the shape of a kernel's launch.
type Grid struct {
	X, Y, Z     int // blocks; 0 counts as 1 for Y and Z
	Threads     int
	SharedBytes int
	// See [driver.LaunchOptions].
	AllShared, Clustered bool
}

// Blocks returns their number.
func (g Grid) Blocks() int { return g.X * max(g.Y, 1) * max(g.Z, 1) }

// RowGrid is the grid of the kernels that make whole rows.
func RowGrid(rows int, width int32) Grid {
	return Grid{X: rows, Y: kernels.CeilDiv(int(width), 1024), Threads: 256}
}

// A Callee runs the records that are not the driver's.
type Callee interface {
	Call(s *driver.Stream, r *Record)
	// Accesses is [Record.Accesses].
	Accesses(r *Record) []Access
}

// CopyArgs describe a [driver.Stream.Copy].
type CopyArgs struct {
	To, From driver.Address
	Bytes    int
}

// WordArgs describe a store.
type WordArgs struct {
	At    driver.Address
	Value uint32
}

// ClearArgs describe a [driver.Stream.Clear].
type ClearArgs struct {
	At    driver.Address
	Bytes int
}

// ArgsOf returns a record's arguments, which must be a T.
func ArgsOf[T any](r *Record) *T {
	return (*T)(unsafe.Pointer(&r.Args[:driver.SizeOf[T](1):len(r.Args)][0]))
}

// A List collects records. It keeps its memory when it is reset, so that lowering a step allocates nothing.
type List struct {
	Records []Record
	// Op is given to the records that are added.
	Op    int
	words []uint64 // the records' arguments, aligned
}

// Reset empties the list.
func (l *List) Reset() { l.Records, l.words, l.Op = l.Records[:0], l.words[:0], NoOp }

// Grow makes room for about so many more records.
func (l *List) Grow(records int) {
	l.Records, l.words = slices.Grow(l.Records, records), slices.Grow(l.words, driver.SizeOf[kernels.ProductArgs](records)/8)
}

// Add appends a record with its arguments. The pointer is valid until the next is added.
func Add[Args any](l *List, r Record, args Args) *Record {
	size, first := driver.SizeOf[Args](1), len(l.words)
	l.words = slices.Grow(l.words, (size+7)/8)[:first+(size+7)/8]
	room := unsafe.Pointer(&l.words[first])
	*(*Args)(room) = args
	r.Op, r.Args = l.Op, unsafe.Slice((*byte)(room), size)
	l.Records = append(l.Records, r)
	return &l.Records[len(l.Records)-1]
}

// AddKernel is [Add] for a launch.
func AddKernel[Args any](l *List, k kernels.Kernel[Args], g Grid, args *Args) *Record {
	return Add(l, Record{Kernel: kernels.ID(k), Grid: g}, *args)
}

// AddEvent is [Add] for the kinds that take an event.
func (l *List) AddEvent(kind Kind, event driver.Handle) *Record {
	return Add(l, Record{Kind: kind}, event)
}

// AddCopy is [Add] for a copy from pinned memory, which is not empty.
func (l *List) AddCopy(to driver.Address, pinned []byte) *Record {
	return Add(l, Record{Kind: Copy}, CopyArgs{to, driver.AddressOf(&pinned[0]), len(pinned)})
}
