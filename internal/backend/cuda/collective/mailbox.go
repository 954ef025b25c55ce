package collective

import (
	"sync/atomic"
	"unsafe"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
)

// A Mailbox receives one kind of message, in a slot for each sender. Every rank has the same mailboxes in one allocation,
// its window, into which other ranks' kernels store.
//
// A sender needs no leave to overwrite its last message: it has since waited for another message, which the receiver sent
// only once it had read that one.
type Mailbox int

// The mailboxes from Proposals on join only the group that splits a cache.
// They come last in the window, since their sizes differ between groups.
const (
	flags Mailbox = iota
	polled
	parts
	sums
	gathered
	postedSlices
	Proposals
	PolledHeads
	Cutoffs
	Queries
	Results
	PolledResults
	mailboxes
)

// Reserve makes room in a mailbox for messages of so many bytes.
func (c *Communicator) Reserve(box Mailbox, bytes int) {
	c.slotBytes[box] = max(c.slotBytes[box], kernels.RoundUp(bytes, 128))
}

// membersOf returns the consecutive ranks that use a mailbox together with this one.
func (c *Communicator) membersOf(box Mailbox) (first, count int) {
	if box >= Proposals {
		return c.rank - c.rank%c.degree, c.degree
	}
	return 0, c.ranks
}

// Allocate follows the last reservation. Until [Communicator.Connect] has found other ranks, this one's messages come back
// as theirs.
func (c *Communicator) Allocate() {
	if c.ranks == 1 {
		return
	}
	c.Reserve(flags, driver.SizeOf[uint64](1))
	c.reserveTrial()
	largest := 0
	for box := range mailboxes {
		_, members := c.membersOf(box)
		c.offsets[box], c.windowBytes, largest = c.windowBytes, c.windowBytes+members*c.slotBytes[box], max(largest, members*c.slotBytes[box])
	}
	c.staging = c.memory.Reserve(largest)
	if (c.degree > 1 || c.slotBytes[postedSlices] > 0) && c.options.OwnsCopyStream {
		c.outgoing = c.memory.Reserve(max(c.slotBytes[postedSlices], 1))
		c.copies, c.written, c.copied = driver.NewStream(c.stream.Context), c.stream.NewEvent(), c.stream.NewEvent()
		c.runner.CopyStream = c.copies
		c.stream.Check(c.copies.Err)
	}
	c.onGPU = driver.Allocate[byte](c.memory, c.windowBytes)
	c.window, c.watchdog.State = c.onGPU, driver.Allocate[kernels.PeerState](c.memory, 1)
	for rank := range c.ranks {
		c.windows[rank] = c.window
	}
	if missing, beat := driver.AllocatePinned[int32](c.memory, 1), driver.AllocatePinned[atomic.Uint64](c.memory, 1); beat != nil {
		missing[0], c.missing, c.heartbeat.word = 0, &missing[0], &beat[0]
		c.watchdog.Missing = driver.AddressOf(c.missing)
	}
}

// useWindow has all ranks start afresh with a path's windows, which hold zeros.
func (c *Communicator) useWindow(path Path) {
	s := c.stream
	s.Sync()
	if c.Agree(); s.Err != nil { // No rank writes any more.
		return
	}
	if path == Host {
		c.window = driver.AddressOf(unsafe.SliceData(c.inHost))
		clear(c.inHost)
	} else {
		c.window = c.onGPU
		s.Clear(c.onGPU, c.windowBytes)
	}
	*c.missing = 0
	s.Clear(c.watchdog.State, driver.SizeOf[kernels.PeerState](1))
	s.Sync()
	windows, err := share(c.group, c.window)
	if copy(c.windows[:], windows); path == Direct && c.options.Tamper != nil {
		c.options.Tamper(c.windows[:])
	}
	s.Check(err)
	c.Agree()
}

// slotAt returns where this rank's message to another goes.
func (c *Communicator) slotAt(box Mailbox, rank int) driver.Address {
	first, _ := c.membersOf(box)
	sender := c.rank - first
	if c.group == nil {
		sender = rank - first
	}
	return c.windows[rank].Plus(c.offsets[box] + sender*c.slotBytes[box])
}
