package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// The sizes that kernels/exchange.cu fixes.
const (
	maxRanks       = 16
	exchangeBlocks = 32
	inboxBytes     = 2*exchangeBlocks*maxRanks*4*4096 + exchangeBlocks*128
	ledgerBytes    = 4 * (exchangeBlocks + 1)
)

// An exchange is a compiled [device.Sum] or [device.Gather].
type exchange struct {
	args exchangeArgs
	// part is this rank's; zeros, if the rank is idle. landing is where NCCL puts its result.
	part, landing address
	// starts holds each rank's first column in a gather's result, and then its end.
	starts [maxRanks + 1]int32
}

func (c *compiler) sum(op *device.Sum) {
	part := c.buffers[op.Part]
	if op.Idle {
		part = c.write(c.scratchBuffer("zeros", c.program.Widths[op.Residual], 1), forms{values: true}).buffer
	}
	c.addExchange(c.newExchange(part, part.width, c.residual(op.Residual, op.Overwrite).sink, false))
}

func (c *compiler) gather(op *device.Gather) {
	to := c.output(op.Out).sink
	if !c.current.onOutputs || to.staged != 0 || len(op.Widths) > maxRanks {
		c.refuse("only logits can be gathered, from at most %d ranks", maxRanks)
		return
	}
	x := c.newExchange(c.buffer(op.In), slices.Max(op.Widths), to, true)
	for rank, width := range op.Widths {
		x.starts[rank+1] = x.starts[rank] + int32(width)
	}
	x.args.rank = int32(op.Rank)
	c.addExchange(x)
}

func (c *compiler) newExchange(part *buffer, width int, to sink, gather bool) *exchange {
	x := &exchange{part: part.values, args: exchangeArgs{sink: to, gather: flag(gather), stride: int32(part.stride), width: int32(width)}}
	// NCCL's sums have no fixed order, so deterministic ones gather the parts and add them here.
	parts := 1
	if gather || c.options.Deterministic {
		parts = c.ranks()
	}
	type key struct{ landingValues int }
	count := parts * c.maxRows() * part.stride
	x.landing = *shared(c, key{count}, func() *address { return new(allocate[float32](c.memory, count)) })
	return x
}

// ranks returns how many ranks the program was cut for, which the gather of its logits tells.
func (c *compiler) ranks() int {
	for _, op := range slices.Backward(c.program.Ops) {
		if gather, ok := op.(*device.Gather); ok {
			return len(gather.Widths)
		}
	}
	if c.options.Group != nil {
		return c.options.Group.Size()
	}
	return 1
}

func (c *compiler) addExchange(x *exchange) {
	t, k := &c.team, &c.backend.kernels
	t.widest = max(t.widest, int(x.args.width)*int(1-x.args.gather))
	c.add(func(s *stream, st *step) { t.launch(s, k, x, t.wayFor(st.rows*int(x.args.width)), st.rows) })
}

// A way is a means of reaching the other ranks.
type way int

const (
	alone way = iota
	byPeerMemory
	byNCCL
)

func (w way) String() string { return [...]string{"none", "peer memory", "NCCL"}[w] }

func (t *team) launch(s *stream, k *kernels, x *exchange, by way, rows int) {
	args := &x.args
	args.rows, args.part, args.starts = int32(rows), x.part, x.starts
	g, count := rowGrid(rows, args.width), rows*int(args.stride)
	switch {
	case by == byPeerMemory:
		args.inboxes, args.ledger, args.missing, args.patience = t.peers.inboxes, t.peers.ledger, t.peers.missing, t.peers.patience
		args.rank, args.ranks = t.peers.rank, t.peers.ranks
		// Ranks that share a GPU must leave each other room while they wait.
		k.exchangeParts.launch(s, grid{x: min(g.x*g.y, exchangeBlocks, 64/t.mostOnOneGPU), threads: g.threads}, args)
		return
	case by == alone:
		args.ranks, args.starts[0], args.starts[1] = 1, x.starts[args.rank], x.starts[args.rank+1]
	case args.gather == 1 || t.ordered:
		t.nccl.gather(s, x.part, x.landing, count)
		args.part, args.ranks = x.landing, int32(len(t.members))
	default:
		t.nccl.sum(s, x.part, x.landing, count)
		args.part, args.ranks = x.landing, 1
	}
	k.joinParts.launch(s, g, args)
}
