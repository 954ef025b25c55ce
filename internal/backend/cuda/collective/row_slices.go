package collective

import (
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// Slices says that a step has rows enough for each rank to work on a slice of them.
func (c *Communicator) Slices(rows int) bool { return rows > FewRows && rows >= c.ranks*c.ranks }

func (c *Communicator) sliceRows(rows int) int { return kernels.CeilDiv(rows, c.ranks) }

// OwnSlice returns this rank's rows, of which there are some wherever [Communicator.Slices] holds.
func (c *Communicator) OwnSlice(rows int) (first, count int) {
	first = c.rank * c.sliceRows(rows)
	return first, min(c.sliceRows(rows), rows-first)
}

// A RowGather gives every rank the other ranks' slices of some arrays. With no arrays it does nothing.
type RowGather struct {
	// Posted says that it travels beside other work, from [Communicator.LowerRowGather] to [Communicator.AwaitRowGather].
	Posted bool
	// Sum is the number of the all-reduce that it follows.
	Sum int

	args     kernels.RowSlicesArgs
	arrays   int
	exchange Exchange
}

// Add adds an array, unless that is at 0. Its rows are stride bytes apart, and padded to a multiple of 16.
func (g *RowGather) Add(rows driver.Address, stride, bytes int) {
	if rows != 0 {
		array := kernels.RowArray{From: rows, RowBytes: int32(stride), Pieces: int32(kernels.CeilDiv(bytes, pieceBytes))}
		g.args.Arrays[g.arrays], g.arrays, g.args.Pieces = array, g.arrays+1, g.args.Pieces+array.Pieces
	}
}

// Empty says that it has no arrays.
func (g *RowGather) Empty() bool { return g.arrays == 0 }

func (g *RowGather) mailbox() Mailbox {
	if g.Posted {
		return postedSlices
	}
	return sums
}

func (c *Communicator) messageBytes(g *RowGather, rows int) int {
	return c.sliceRows(rows) * int(g.args.Pieces) * pieceBytes
}

// Layout returns all that ranks' gathers must have in common.
func Layout(gathers []*RowGather) (sizes []int32) {
	for _, g := range gathers {
		sizes = append(sizes, int32(g.Sum), kernels.Flag(g.Posted), int32(g.arrays))
		for _, array := range g.args.Arrays[:g.arrays] {
			sizes = append(sizes, array.Pieces)
		}
	}
	return sizes
}

// ReserveSlices makes room for a step's gathers and reduce-scatters, of up to so many rows. It reports whether all ranks have the same.
func (c *Communicator) ReserveSlices(gathers []*RowGather, rows int) bool {
	if c.group != nil {
		sizes := Layout(gathers)
		all, err := share(c.group, sizes)
		if c.stream.Check(err); err != nil || slices.ContainsFunc(all, func(theirs []int32) bool { return !slices.Equal(theirs, sizes) }) {
			return false
		}
	}
	for _, g := range gathers {
		c.Reserve(parts, c.sliceRows(rows)*rowBytes(c.widest))
		c.Reserve(g.mailbox(), c.messageBytes(g, rows))
	}
	return len(gathers) > 0
}

// slicesLaunch returns the arguments for a step's rows, and a grid for some of them.
func (c *Communicator) slicesLaunch(g *RowGather, rows, moved int) (kernels.RowSlicesArgs, launch.Grid) {
	args := g.args
	args.Rows, args.SliceRows, args.Rank = int32(rows), int32(c.sliceRows(rows)), int32(c.rank)
	return args, launch.Grid{X: kernels.CeilDiv(moved, kernels.CollectiveThreads/32), Threads: kernels.CollectiveThreads}
}

func (c *Communicator) broadcastSlice(l *launch.List, g *RowGather, to kernels.Outbox, rows int) {
	args, grid := c.slicesLaunch(g, rows, c.sliceRows(rows))
	args.Outbox, grid.Y = to, int(to.Members)
	launch.AddKernel(l, kernels.BroadcastSlice, grid, &args)
}

// LowerReduceScatter adds the records that finish an all-reduce for this rank's slice alone. Its sums do not travel, so they are
// rounded only if they must have the all-reduce's bits.
func (c *Communicator) LowerReduceScatter(l *launch.List, op *AllReduce, rows int, sameBits bool) {
	whole := rowBytes(op.Width)
	by, fused := c.choiceFor(rows*whole).forManyRows(), len(l.Records)
	scatter := c.send(l, parts, c.sliceRows(rows)*whole, false, by)
	if !c.scatterAsMade(l, fused, op, kernels.Scatter{Outbox: scatter.Outbox, Rows: int32(c.sliceRows(rows)), Columns: int32(whole / 2)}) {
		var g RowGather
		g.Add(op.Part, driver.SizeOf[uint16](op.Stride), whole)
		args, grid := c.slicesLaunch(&g, rows, rows)
		args.Outbox = scatter.Outbox
		launch.AddKernel(l, kernels.ScatterRows, grid, &args)
	}
	first, count := c.OwnSlice(rows)
	launch.AddKernel(l, kernels.FinishAllReduce, launch.RowGrid(count, int32(op.Width)), &kernels.SummingArgs{
		Inbox: scatter.Receive(l, rows), Sink: op.To.From(first), Width: int32(op.Width), Columns: int32(whole / 2), Parts: int32(c.ranks),
		Unrounded: kernels.Flag(!sameBits),
	})
}

// LowerRowGather adds a gather, or the start of a posted one. Only one is posted at a time.
func (c *Communicator) LowerRowGather(l *launch.List, g *RowGather, rows int) {
	if g.Empty() {
		return
	}
	bytes := c.messageBytes(g, rows)
	if g.Posted && c.hasCopyStream() {
		c.broadcastSlice(l, g, kernels.Outbox{To: [kernels.MaxRanks]driver.Address{c.outgoing}, Members: 1}, rows)
		g.exchange = c.postByCopyEngine(l, g.mailbox(), c.outgoing, bytes)
		return
	}
	g.exchange = c.send(l, g.mailbox(), bytes, true, c.choiceFor(c.ranks*bytes).forManyRows())
	c.broadcastSlice(l, g, g.exchange.Outbox, rows)
	if g.exchange.post(l); !g.Posted {
		c.AwaitRowGather(l, g, rows)
	}
}

// AwaitRowGather adds the end of a posted gather.
func (c *Communicator) AwaitRowGather(l *launch.List, g *RowGather, rows int) {
	if g.Empty() {
		return
	}
	args, grid := c.slicesLaunch(g, rows, rows)
	if args.Inbox = g.exchange.Receive(l, rows); c.group == nil {
		args.LoneRotation = 5
	}
	for i := range g.arrays {
		args.Arrays[i].To = args.Arrays[i].From
	}
	launch.AddKernel(l, kernels.ReceiveSlices, grid, &args)
}
