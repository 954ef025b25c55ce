package collective

import (
	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// A transport is a means of reaching the other ranks.
type transport int

const (
	// byPeerMemory has kernels store straight into the receivers' mailboxes. For the others they write to staging memory.
	byPeerMemory transport = iota
	byCopyEngines
	byNCCL
)

func (t transport) String() string { return [...]string{"peer memory", "copy engines", "NCCL"}[t] }

// FewRows is the most rows of a step that is bound by latency. Up to it, the kernel that reads messages waits for them
// itself, and no copy engine is used, so the step can be a graph of kernels.
const FewRows = 128

// pieceBytes is the unit in which kernels send rows.
const pieceBytes = 16

// lowered is what is known of the exchanges of the step that is being lowered.
type lowered struct {
	traced  bool
	traffic backend.Traffic
	// lastBox is the latest exchange's, and lastOfAll that of the latest among all ranks.
	lastBox, lastOfAll Mailbox
	lastBarrier        int
}

// NextStep returns a word that must be stored before the next step's first barrier, and where. With one rank there is none.
func (c *Communicator) NextStep() (at driver.Address, step uint32) {
	if c.ranks <= 1 {
		return 0, 0
	}
	c.step++
	return c.watchdog.State, c.step
}

// BeginBody precedes the lowering of a step's operations.
func (c *Communicator) BeginBody(traced bool) { c.lowered = lowered{traced: traced} }

// Traffic returns what has been lowered since [Communicator.BeginBody].
func (c *Communicator) Traffic() backend.Traffic { return c.traffic }

// An Exchange is one message from each member to each.
type Exchange struct {
	// Outbox is for the kernels that write the messages.
	Outbox kernels.Outbox

	c     *Communicator
	box   Mailbox
	by    transport
	bytes int
	// from and step place the messages that a transport has yet to carry.
	from driver.Address
	step int
	// posted says that they are on their way already, since before the barrier after postedAt.
	posted   bool
	postedAt int
	beside   bool // on the second stream
}

// Send starts an exchange of messages of so many bytes. same says that all members get the same one. Where it can, the
// kernel that makes them stores them at the receivers, so they travel while it works.
func (c *Communicator) Send(l *launch.List, box Mailbox, bytes int, same bool) Exchange {
	_, members := c.membersOf(box)
	return c.send(l, box, bytes, same, c.bulkTransport(members*bytes))
}

func (c *Communicator) send(l *launch.List, box Mailbox, bytes int, same bool, by transport) Exchange {
	// Nothing has shown yet that a mailbox's last messages were read. The polled one has two halves instead.
	if (box == c.lastBox || box == c.lastOfAll) && by != byNCCL && box != polled {
		c.wait(l, c.barrier(box))
	}
	if c.lastBox = box; box < Proposals {
		c.lastOfAll = box
	}
	_, members := c.membersOf(box)
	x := Exchange{Outbox: c.outbox(box), c: c, box: box, by: by, bytes: bytes, from: c.staging}
	if !same {
		x.step = c.slotBytes[box]
	}
	for member := 0; member < members && by != byPeerMemory; member++ {
		x.Outbox.To[member] = x.from.Plus(member * x.step)
	}
	c.traffic.Exchanges, c.traffic.Bytes = c.traffic.Exchanges+1, c.traffic.Bytes+int64((members-1)*bytes)
	return x
}

// outbox returns this rank's slots at a mailbox's members.
func (c *Communicator) outbox(box Mailbox) kernels.Outbox {
	first, members := c.membersOf(box)
	outbox := kernels.Outbox{Members: int32(members), Own: int32(c.rank - first)}
	for member := range members {
		outbox.To[member] = c.slotAt(box, first+member)
	}
	return outbox
}

// Polled returns a mailbox for polled messages, which take the place of the exchange's own. They need [Communicator.Polls].
func (x *Exchange) Polled(box Mailbox) kernels.HeadMessages {
	return kernels.HeadMessages{Outbox: x.c.outbox(box), Slots: x.c.window.Plus(x.c.offsets[box]), SlotBytes: int32(x.c.slotBytes[box])}
}

// Post sends every member some rows, whose size is a multiple of 16. Other work and other exchanges of the same group may
// come before [Exchange.Receive], and must leave the rows alone. Many rows travel meanwhile by a copy engine.
func (c *Communicator) Post(l *launch.List, box Mailbox, from driver.Address, rowBytes, rows int) Exchange {
	if rows > FewRows && c.hasCopyStream() {
		return c.postByCopyEngine(l, box, from, rows*rowBytes)
	}
	x := c.Send(l, box, rows*rowBytes, true)
	x.broadcast(l, from, rowBytes, rowBytes, rows)
	x.post(l)
	return x
}

func (c *Communicator) hasCopyStream() bool { return c.copyEngines && c.copies != nil }

func (c *Communicator) postByCopyEngine(l *launch.List, box Mailbox, from driver.Address, bytes int) Exchange {
	x := c.send(l, box, bytes, true, byCopyEngines)
	x.from, x.beside = from, true
	l.AddEvent(launch.RecordEvent, c.written)
	first := len(l.Records)
	l.AddEvent(launch.WaitEvent, c.written)
	x.post(l)
	l.AddEvent(launch.RecordEvent, c.copied)
	for i := first; i < len(l.Records); i++ {
		l.Records[i].OnCopyStream = true
	}
	return x
}

// post sets the messages on their way.
func (x *Exchange) post(l *launch.List) {
	x.carry(l)
	x.posted, x.postedAt = true, x.c.lastBarrier
}

// Polls says that a decode step's messages of so many bytes can go to a polled mailbox. See kernels/peers.cuh.
func (c *Communicator) Polls(box Mailbox, bytes int) bool {
	_, members := c.membersOf(box)
	return c.bulkTransport(members*bytes) == byPeerMemory && c.kernelsWait() && !c.options.NeverPoll
}

// kernelsWait says that a kernel of many blocks may wait for other ranks, which it would starve if they shared its GPU.
func (c *Communicator) kernelsWait() bool { return c.mostOnOneGPU <= 1 || c.options.AlwaysFuse }

func (x *Exchange) broadcast(l *launch.List, from driver.Address, stride, bytes, rows int) {
	pieces := int32(bytes / pieceBytes)
	launch.AddKernel(l, kernels.BroadcastRows, launch.Grid{X: blocksFor(rows * bytes), Threads: kernels.CollectiveThreads},
		&kernels.SendingArgs{Outbox: x.Outbox, Rows: from, RowBytes: int32(stride), Count: int32(rows), Pieces: pieces, Width: pieces})
}

func blocksFor(bytes int) int { return kernels.CeilDiv(bytes, pieceBytes*kernels.CollectiveThreads) }

// carry moves the messages that kernels have not stored at the receivers.
func (x *Exchange) carry(l *launch.List) {
	c := x.c
	first, members := c.membersOf(x.box)
	switch x.by {
	case byNCCL:
		launch.Add(l, launch.Record{Kind: launch.Collective, Callee: c.nccl}, ncclArgs{
			from: x.from, to: c.window.Plus(c.offsets[x.box]), fromStep: x.step, toStep: c.slotBytes[x.box], bytes: x.bytes, first: first, members: members,
		})
	case byCopyEngines:
		var local kernels.Outbox    // The driver copies within a GPU by a kernel, which would wait for a whole multiprocessor.
		for turn := range members { // Each link has one sender at a time.
			member := (c.rank - first + 1 + turn) % members
			switch to, own := c.slotAt(x.box, first+member), first+member == c.rank; {
			case own && x.box == postedSlices: // A rank has its own slice.
			case x.beside && (own || c.group == nil):
				local.To[local.Members], local.Members = to, local.Members+1
			default:
				launch.Add(l, launch.Record{Kind: launch.Copy}, launch.CopyArgs{To: to, From: x.from.Plus(member * x.step), Bytes: x.bytes})
			}
		}
		if pieces := int32(x.bytes / pieceBytes); local.Members > 0 {
			launch.AddKernel(l, kernels.BroadcastBeside, launch.Grid{X: kernels.CeilDiv(int(pieces), kernels.BesideThreads*kernels.BesidePieces), Threads: kernels.BesideThreads},
				&kernels.SendingArgs{Outbox: local, Rows: x.from, Count: 1, Pieces: pieces, Width: pieces}).NoPDL = true
		}
	}
}

// Receive follows the kernels that write the messages, and returns the inbox for the next kernel, which works on so many rows.
// With no rows there is no such kernel.
func (x *Exchange) Receive(l *launch.List, rows int) kernels.Inbox {
	c := x.c
	inbox := kernels.Inbox{Slots: c.window.Plus(c.offsets[x.box]), SlotBytes: uint64(c.slotBytes[x.box])}
	if !x.posted {
		x.carry(l)
	} else if x.beside {
		l.AddEvent(launch.WaitEvent, c.copied)
	}
	switch {
	case x.by == byNCCL:
	case x.box == PolledResults:
		inbox.Barrier = kernels.Barrier{Watchdog: c.watchdog, FirstRank: int32(c.rank) - x.Outbox.Own}
	case x.by == byPeerMemory && x.posted && c.lastBarrier > x.postedAt: // They came with another exchange.
		c.traffic.Exchanges--
	case rows > 0 && rows*max(c.mostOnOneGPU-1, 1) <= FewRows && c.kernelsWait(): // Ranks that share a GPU must leave the last one a multiprocessor.
		inbox.Barrier = c.barrier(x.box)
	default:
		c.wait(l, c.barrier(x.box))
	}
	return inbox
}

// groupBarriers bounds a group's barriers between two of all ranks. The latter are numbered in multiples of it, so that
// ranks agree on them where groups have different numbers of their own.
const groupBarriers = 1 << 10

// barrier returns the step's next, among the members of a mailbox.
func (c *Communicator) barrier(box Mailbox) kernels.Barrier {
	if c.lastBarrier++; box < Proposals {
		c.lastBarrier = kernels.RoundUp(c.lastBarrier, groupBarriers)
	}
	first, members := c.membersOf(box)
	b := kernels.Barrier{
		Flags: c.window.Plus(driver.SizeOf[uint64](first)), Watchdog: c.watchdog, FirstRank: int32(first), Members: int32(members), Index: int32(c.lastBarrier),
	}
	for member := range members {
		sender := c.rank
		if c.group == nil {
			sender = first + member
		}
		b.Signals[member] = c.windows[first+member].Plus(driver.SizeOf[uint64](sender))
	}
	return b
}

func (c *Communicator) wait(l *launch.List, barrier kernels.Barrier) {
	launch.AddKernel(l, kernels.WaitForRanks, launch.Grid{X: 1, Threads: 32}, &kernels.WaitArgs{Barrier: barrier})
}
