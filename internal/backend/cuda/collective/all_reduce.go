package collective

import (
	"fmt"
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// An AllReduce adds the ranks' parts, which are rows of bfloat16 padded with zeros.
type AllReduce struct {
	Part          driver.Address
	Stride, Width int // values
	To            kernels.Sink
}

// An algorithm is a way to do an all-reduce. In one shot each rank sends its whole part to all the others. Two shots are a
// reduce-scatter and an all-gather: one more wait, and a quarter of the bytes among 8 ranks.
type algorithm struct {
	Shots int
	By    transport
}

func (a algorithm) String() string { return fmt.Sprintf("%d-shot by %v", a.Shots, a.By) }

// oneShotRows is the most rows that a one-shot all-reduce takes.
const oneShotRows = 32

// loneChoices stand for a trial where a rank runs alone. Between PCIe and NVLink, one shot wins up to a few tokens of GLM-5.
func loneChoices() []Choice {
	return []Choice{{Bytes: 48 << 10, Best: algorithm{Shots: 1}}, {Best: algorithm{Shots: 2}}}
}

func (c *Communicator) choiceFor(bytes int) Choice {
	for _, choice := range c.choices {
		if bytes <= choice.Bytes {
			return choice
		}
	}
	return c.choices[len(c.choices)-1]
}

// forManyRows returns the quickest transport for two shots, in a step that may use copy engines.
func (c Choice) forManyRows() transport {
	if c.Best.Shots == 2 {
		return c.Best.By
	}
	return c.TwoShot
}

// bulkTransport returns the quicker transport for a rank that sends so many bytes in all.
func (c *Communicator) bulkTransport(bytes int) transport { return c.choiceFor(bytes).TwoShot }

func rowBytes(width int) int { return kernels.RoundUp(driver.SizeOf[uint16](width), pieceBytes) }

// sliceBytes returns the part of a row that each rank adds up in a two-shot all-reduce.
func (c *Communicator) sliceBytes(width int) int {
	return kernels.RoundUp(kernels.CeilDiv(rowBytes(width), c.ranks), pieceBytes)
}

// ReserveAllReduce makes room for all-reduces of up to so many rows.
func (c *Communicator) ReserveAllReduce(rows, width int) {
	c.widest, c.mostRows = max(c.widest, width), max(c.mostRows, rows)
	c.Reserve(polled, 2*kernels.PollingBlocks*kernels.CollectiveThreads*driver.SizeOf[uint16](4))
	c.Reserve(parts, max(rows*c.sliceBytes(width), min(rows, oneShotRows)*rowBytes(width)))
	c.Reserve(sums, rows*c.sliceBytes(width))
}

// LowerAllReduce adds the records of an all-reduce of so many rows.
func (c *Communicator) LowerAllReduce(l *launch.List, op *AllReduce, rows int) {
	choice := c.choiceFor(rows * rowBytes(op.Width))
	if !c.allows(choice.Best, rows, op.Width) {
		choice.Best = algorithm{2, choice.TwoShot}
	}
	c.allReduce(l, op, rows, choice.Best)
}

func (c *Communicator) allows(a algorithm, rows, width int) bool {
	switch {
	case a.By == byCopyEngines:
		return a.Shots == 2 && rows > FewRows
	case a.Shots == 1:
		return rows <= oneShotRows && (a.By == byNCCL || c.polls(a, rows, width))
	}
	return true
}

// polls says that an all-reduce is one kernel, which polls for the parts, and has no barrier.
func (c *Communicator) polls(a algorithm, rows, width int) bool {
	most := kernels.PollingBlocks
	if c.mostOnOneGPU > 1 {
		most = 64 / c.mostOnOneGPU // Ranks that share a GPU must leave each other room while they wait.
	}
	if a.Shots == 2 && c.group == nil && width%(4*kernels.CollectiveThreads) != 0 {
		return false // A lone rank's columns stand for the other ranks' parts, and its last block lacks some.
	}
	grid := launch.RowGrid(rows, int32(width))
	return a.By == byPeerMemory && rows <= FewRows && grid.X*grid.Y <= most && (a.Shots == 1 || kernels.CollectiveThreads%c.ranks == 0)
}

func (c *Communicator) allReduce(l *launch.List, op *AllReduce, rows int, a algorithm) {
	grid, stride, whole := launch.RowGrid(rows, int32(op.Width)), driver.SizeOf[uint16](op.Stride), rowBytes(op.Width)
	finish := kernels.SummingArgs{Sink: op.To, Width: int32(op.Width)}
	switch {
	case c.polls(a, rows, op.Width):
		args := kernels.PollingArgs{
			Sum:   kernels.PolledSum{State: c.watchdog.State, RowBlocks: int32(grid.Y)},
			Slots: c.window.Plus(c.offsets[polled]), SlotBytes: uint64(c.slotBytes[polled]), Watchdog: c.watchdog,
			Part: op.Part, Sink: op.To, Stride: int32(op.Stride), Width: int32(op.Width),
		}
		bytes := rows * whole
		if a.Shots == 2 {
			args.Sum.Slice, bytes = int32(kernels.CollectiveThreads/c.ranks), bytes/c.ranks
		}
		for range a.Shots {
			args.Sum.Outbox = c.send(l, polled, bytes, true, a.By).Outbox
		}
		launch.AddKernel(l, kernels.PollingAllReduce, grid, &args)
		return
	case a.Shots == 1:
		x := c.send(l, parts, rows*whole, true, a.By)
		x.broadcast(l, op.Part, stride, whole, rows)
		finish.Inbox, finish.Columns, finish.Parts = x.Receive(l, rows), int32(whole/2), int32(c.ranks)
	default:
		slice := c.sliceBytes(op.Width)
		before := len(l.Records)
		scatter := c.send(l, parts, rows*slice, false, a.By)
		if !c.scatterAsMade(l, before, op, kernels.Scatter{Outbox: scatter.Outbox, Rows: int32(rows), Columns: int32(slice / 2)}) {
			launch.AddKernel(l, kernels.ScatterColumns, launch.Grid{X: c.ranks, Y: blocksFor(rows * slice), Threads: kernels.CollectiveThreads}, &kernels.SendingArgs{
				Outbox: scatter.Outbox, Rows: op.Part, RowBytes: int32(stride), Count: int32(rows), Pieces: int32(slice / pieceBytes), Width: int32(whole / pieceBytes),
			})
		}
		inbox := scatter.Receive(l, rows)
		gather := c.send(l, sums, rows*slice, true, a.By)
		launch.AddKernel(l, kernels.ReduceSlice, launch.Grid{X: blocksFor(rows * slice), Threads: kernels.CollectiveThreads},
			&kernels.ReductionArgs{Parts: inbox, Sums: gather.Outbox, Count: int32(rows * slice / pieceBytes)})
		finish.Inbox, finish.Columns, finish.Parts = gather.Receive(l, rows), int32(slice/2), 1
	}
	launch.AddKernel(l, kernels.FinishAllReduce, grid, &finish)
}

// scatterAsMade has the kernel that makes the part scatter it, if that can, and if the list still has the length from before the exchange.
func (c *Communicator) scatterAsMade(l *launch.List, length int, op *AllReduce, scatter kernels.Scatter) bool {
	fused, sink := scatterOf(l, op)
	if fused == nil || len(l.Records) != length {
		return false
	}
	if *fused = scatter; !c.traced { // Only taps would read the part itself.
		sink.Staged = 0
	}
	return true
}

// scatterOf returns the scatter and the sink of the list's last kernel, if that makes the part and has one.
func scatterOf(l *launch.List, op *AllReduce) (*kernels.Scatter, *kernels.Sink) {
	for i, r := range slices.Backward(l.Records) {
		switch {
		case r.Kind != launch.Kernel:
		case r.Kernel == kernels.ID(kernels.Timestamp): // a sign of progress
			continue
		case r.Kernel == kernels.ID(kernels.CombineExperts):
			if args := launch.ArgsOf[kernels.CombinationArgs](&l.Records[i]); args.Sink.Sets(op.Part) {
				return &args.Scatter, &args.Sink
			}
		case kernels.IsGEMM(r.Kernel):
			if args := launch.ArgsOf[kernels.ProductArgs](&l.Records[i]); args.SegmentCount == 1 && args.Segments[0].Sink.Sets(op.Part) {
				return &args.Scatter, &args.Segments[0].Sink
			}
		}
		break
	}
	return nil, nil
}
