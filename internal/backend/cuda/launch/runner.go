package launch

import (
	"fmt"
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
)

// A Runner queues records on a GPU. Its errors go to Stream.
type Runner struct {
	Modules            *kernels.Modules
	Stream, CopyStream *driver.Stream
	// PDL lets a kernel start before its predecessor has ended (programmatic dependent launch).
	PDL bool
}

// NewRunner returns a runner with one new stream, and the arena of that stream.
func NewRunner(modules *kernels.Modules) (*Runner, *driver.Arena) {
	s := driver.NewStream(modules.Context)
	return &Runner{Modules: modules, Stream: s}, &driver.Arena{Stream: s}
}

// Run queues the records in order.
func (r *Runner) Run(records []Record) {
	for i := 0; i < len(records) && r.Stream.Live(); i++ {
		r.run(&records[i])
	}
}

func (r *Runner) run(record *Record) {
	s := r.Stream
	if record.OnCopyStream {
		s = r.CopyStream
	}
	switch record.Kind {
	case Kernel:
		g := record.Grid
		blocks := [3]uint32{uint32(g.X), uint32(max(g.Y, 1)), uint32(max(g.Z, 1))}
		options := driver.LaunchOptions{PDL: r.PDL && !record.NoPDL, AllShared: g.AllShared, Clustered: g.Clustered}
		if s.Launch(r.Modules.Function(record.Kernel), blocks, g.Threads, g.SharedBytes, record.Args, options); s.Err != nil {
			s.Err = fmt.Errorf("launching %v on %+v: %w", record.Kernel, g, s.Err)
		}
	case Copy:
		args := ArgsOf[CopyArgs](record)
		s.Copy(args.To, args.From, args.Bytes)
	case SetWord:
		args := ArgsOf[WordArgs](record)
		s.SetWord(args.At, args.Value)
	case Clear:
		args := ArgsOf[ClearArgs](record)
		s.Clear(args.At, args.Bytes)
	case RecordEvent:
		s.RecordEvent(*ArgsOf[driver.Handle](record))
	case WaitEvent:
		s.WaitEvent(*ArgsOf[driver.Handle](record))
	case SyncEvent:
		s.SyncEvent(*ArgsOf[driver.Handle](record))
	case Collective, HostCall, HostJob:
		record.Callee.Call(s, record)
	}
	r.Stream.Check(s.Err)
}

// A Graph is a list of records that the driver launches as one.
type Graph struct {
	handle driver.Handle
	jobs   []Record
}

// Capturable says whether records can be a graph.
func Capturable(records []Record) bool {
	return !slices.ContainsFunc(records, func(r Record) bool { return r.OnCopyStream || r.Kind == SyncEvent || r.Kind == HostCall })
}

// Capture makes a graph of records that are [Capturable], and runs none of them.
func (r *Runner) Capture(records []Record) *Graph {
	g := &Graph{}
	g.handle = r.Stream.Capture(func() {
		for i, record := range records {
			if record.Kind == HostJob {
				record.Args = slices.Clone(record.Args)
				g.jobs = append(g.jobs, record)
			} else {
				r.Run(records[i : i+1])
			}
		}
	})
	return g
}

// Replay queues a graph.
func (r *Runner) Replay(g *Graph) {
	r.Run(g.jobs)
	r.Stream.LaunchGraph(g.handle)
}

// Destroy frees a graph, which may still be running.
func (r *Runner) Destroy(g *Graph) { r.Stream.DestroyGraph(g.handle) }
