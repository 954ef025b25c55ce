package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"time"
	"unsafe"
)

// connectRanks tries each way of reaching the other ranks on a test pattern, and takes the quickest that passes, for
// small and for large exchanges. All ranks come to the same decisions, since each is made on what they have shared.
func (c *compiler) connectRanks() {
	t, s := &c.team, c.stream
	if t.group == nil {
		return
	}
	trial := c.newTrial()
	if s.check(agree(t.group, s.err)); s.err != nil {
		return
	}
	var ways []way
	peersErr := errors.New("the ranks are in several processes")
	if t.inThisProcess() == len(t.members) {
		if peersErr = c.connectPeers(trial); peersErr == nil {
			ways = append(ways, byPeerMemory)
		}
	}
	ncclErr := errors.New("NCCL needs a GPU for each rank")
	if t.mostOnOneGPU == 1 && s.err == nil {
		if ncclErr = c.connectNCCL(trial); ncclErr == nil {
			ways = append(ways, byNCCL)
		} else if len(ways) > 0 {
			c.warn("NCCL is not used, which may slow long prompts", ncclErr)
		}
	}
	if len(ways) == 0 {
		s.check(fmt.Errorf("the GPUs cannot reach each other. Through memory: %w. Through NCCL: %w", peersErr, ncclErr))
	}
	if s.err != nil {
		return
	}
	small, large := trial.quickest(ways, 1), trial.quickest(ways, trial.rows)
	if t.small, t.large = small.By, large.By; t.group.Rank() == 0 && s.err == nil {
		c.backend.log.Info("the GPUs sum their parts", "one_token_by", small.By, "takes", small.Each, "many_by", large.By)
	}
}

func (c *compiler) warn(message string, reason error) {
	if c.team.group.Rank() == 0 {
		c.backend.log.Warn(message, "reason", reason)
	}
}

// connectPeers gives each rank an inbox in its GPU's memory or, if the GPUs cannot write to each other, in the host's.
func (c *compiler) connectPeers(trial *trial) error {
	t, s := &c.team, c.stream
	var refusal error
	for rank, m := range t.members {
		if m.Context != c.backend.context {
			if err := s.driver.enablePeer.call(m.Context, 0); err != nil && !hasCode(err, codePeerEnabledAlready) {
				refusal = fmt.Errorf("it may not write to rank %d: %w", rank, err)
			}
		}
	}
	err := agree(t.group, refusal)
	if err == nil {
		if err = c.tryInbox(trial, allocate[byte](c.memory, inboxBytes), c.backend.tamper); err == nil {
			return nil
		}
	}
	c.warn("direct copies between the GPUs fail, so sums go through host memory, which is slower; check the IOMMU and PCIe ACS settings", err)
	inbox := allocatePinned[byte](c.memory, inboxBytes)
	clear(inbox)
	return c.tryInbox(trial, addressOf(unsafe.SliceData(inbox)), nil)
}

func (c *compiler) tryInbox(trial *trial, inbox address, tamper func(*exchangeArgs)) error {
	t, s := &c.team, c.stream
	missing := allocatePinned[int32](c.memory, 1)
	clear(missing)
	t.peers.ledger, t.peers.missing = allocate[byte](c.memory, ledgerBytes), addressOf(unsafe.SliceData(missing))
	t.peers.rank, t.peers.ranks = int32(t.group.Rank()), int32(len(t.members))
	s.sync()
	if s.check(agree(t.group, s.err)); s.err != nil {
		return s.err
	}
	inboxes, err := share(t.group, inbox)
	if s.check(err); err != nil {
		return err
	}
	if copy(t.peers.inboxes[:], inboxes); tamper != nil {
		tamper(&t.peers)
	}
	// A part that never comes shows in the pattern, and must not fail the stream.
	t.peers.patience = c.backend.patience / 4
	err = trial.check(byPeerMemory)
	if t.peers.patience = c.backend.patience; err == nil {
		t.missing = &missing[0]
	}
	return err
}

func (c *compiler) connectNCCL(trial *trial) error {
	t := &c.team
	library, err := loadNCCL()
	if err := agree(t.group, err); err != nil {
		return err
	}
	t.nccl = library
	if err = agree(t.group, library.connect(t.group)); err == nil {
		// NCCL connects the ranks in its first calls, which can take longer than a step may.
		t.peers.patience = 6 * c.backend.patience
		err = trial.check(byNCCL)
		t.peers.patience = c.backend.patience
	}
	if err != nil {
		t.nccl = nil
		return errors.Join(err, library.close())
	}
	return nil
}

// A trial is a gather and a sum of a test pattern.
type trial struct {
	*compiler
	rows, width  int
	gather, sum  *exchange
	side, summed *buffer
}

// pattern is a whole number that differs by rank and by place, and is small enough to be summed exactly.
func pattern(rank, index int) float32 { return float32(1 + (index*31+rank*7919)%65521) }

func (c *compiler) newTrial() *trial {
	const rows = 128 // enough to show bandwidth
	ranks := len(c.team.members)
	t := &trial{compiler: c, rows: rows, width: max(c.team.widest, 1024)}
	filled := func(width int) destination { return c.write(newBuffer(width, rows), forms{values: true}) }
	part, side, summed := filled(t.width).buffer, filled(ranks*t.width), filled(t.width)
	values := make([]float32, rows*part.stride)
	for i := range values {
		values[i] = pattern(c.team.group.Rank(), i/part.stride*t.width+i%part.stride)
	}
	copyIn(c.stream, part.values, values)

	landing := allocate[float32](c.memory, ranks*len(values))
	t.sum = &exchange{part: part.values, landing: landing, args: exchangeArgs{sink: summed.sink, stride: int32(part.stride), width: int32(t.width)}}
	t.gather, t.side, t.summed = new(*t.sum), side.buffer, summed.buffer
	t.gather.args.sink, t.gather.args.gather = side.sink, 1
	for rank := range ranks + 1 {
		t.gather.starts[rank] = int32(rank * t.width)
	}
	c.stream.sync()
	return t
}

// check returns, on every rank, the first fault that any rank finds.
func (t *trial) check(by way) error {
	s, ranks := t.stream, len(t.team.members)
	for _, x := range []*exchange{t.gather, t.sum} {
		s.clear(x.args.sink.values, sizeOf[float32](t.rows*int(x.args.sink.stride)))
		t.team.launch(s, &t.backend.kernels, x, by, t.rows)
	}
	if t.team.sync(s); s.err != nil {
		return agree(t.team.group, s.err)
	}
	side, summed := t.side.readBack(s, t.side.holds, t.rows), t.summed.readBack(s, t.summed.holds, t.rows)
	var fault error
	for i := 0; i < len(summed) && fault == nil; i++ {
		var want float32
		for rank := range ranks {
			if want += pattern(rank, i); side[(i/t.width*ranks+rank)*t.width+i%t.width] != pattern(rank, i) {
				fault = cmp.Or(fault, fmt.Errorf("the test pattern from rank %d came wrong through %v", rank, by))
			}
		}
		if summed[i] != want {
			fault = cmp.Or(fault, fmt.Errorf("the sum of the test pattern came wrong through %v", by))
		}
	}
	return agree(t.team.group, cmp.Or(s.err, fault))
}

// A timing is how long a sum takes by some way.
type timing struct {
	By   way
	Each time.Duration
}

// quickest times sums of the given number of rows. Rank 0's clock decides.
func (t *trial) quickest(ways []way, rows int) (best timing) {
	const repeats = 20
	for _, by := range ways {
		graph := t.stream.capture(func() {
			for range repeats {
				t.team.launch(t.stream, &t.backend.kernels, t.sum, by, rows)
			}
		})
		t.team.meet(t.stream)
		var start time.Time
		for range 2 { // The first run brings the ranks into step.
			start = time.Now()
			t.stream.replay(graph)
			t.team.sync(t.stream)
		}
		if each := time.Since(start) / repeats; best.By == alone || each < best.Each {
			best = timing{by, each}
		}
		t.stream.check(t.stream.driver.destroyInstantiatedGraph.call(graph))
	}
	choices, err := share(t.team.group, best)
	if t.stream.check(err); err != nil {
		return timing{}
	}
	return choices[0]
}
