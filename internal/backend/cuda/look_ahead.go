package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// lookAhead has so many blocks bring up to so many bytes to L2 while they wait, at a rate in bytes a nanosecond. See kernels/look_ahead.cuh.
func lookAhead(blocks, bytes, rate int) kernels.LookAhead {
	return kernels.LookAhead{Pieces: int32(bytes / kernels.LookAheadBytes), Interval: int32(blocks * kernels.LookAheadBytes / rate)}
}

// nextSelect returns the index of the operation whose keys the current one, an attention, should bring to L2 while it waits for its
// selection, or -1.
func (c *compiler) nextSelect() int {
	if _, waits := c.program.Ops[max(c.index-1, 0)].(*program.Select); !waits {
		return -1
	}
	for i := c.index; i < c.trunk; i++ {
		if op, ok := c.program.Ops[i].(*program.Select); ok && op.Ratio <= 1 {
			return i
		}
	}
	return -1
}

// lookAheadToKeys returns what attention does of that. Few tokens load all their keys before the scoring's own wait.
func (b *Backend) lookAheadToKeys(st *step, cache driver.Address, stripe kernels.Stripe) kernels.KeysLookAhead {
	const fewestTokens, bytes, rate = 5, 16 << 20, 1700
	if !st.selects || st.rows < fewestTokens {
		return kernels.KeysLookAhead{}
	}
	return kernels.KeysLookAhead{Pace: lookAhead(b.multiprocessors, bytes, rate), Cache: cache, Tokens: st.tokens, Tables: st.tables, Stripe: stripe, Count: int32(st.rows)}
}

// A weightRange is some bytes of the matrices' memory.
type weightRange struct {
	first driver.Address
	bytes int
}

// laterWeights returns the start of what the operations after the current one will place.
func (c *compiler) laterWeights() weightRange {
	const ofAnAttention = 24 << 20 // up to its queries, in a rank of GLM-5
	return weightRange{c.weights.Plus(c.weightBytes), min(c.weightRoom-c.weightBytes, ofAnAttention)}
}

// lookAheadToRanges spreads up to so many bytes over two ranges of one size.
func lookAheadToRanges(blocks, bytes int, first, second driver.Address, each int) kernels.WeightsLookAhead {
	const rate, leastStep = 3800, 3
	pairs := min(bytes/2, each/leastStep) / kernels.LookAheadBytes
	if pairs <= 0 {
		return kernels.WeightsLookAhead{}
	}
	return kernels.WeightsLookAhead{
		Pace: lookAhead(blocks, 2*pairs*kernels.LookAheadBytes, rate), Firsts: [2]driver.Address{first, second}, Step: int32(each / kernels.LookAheadBytes / pairs),
	}
}

// lookAhead has a mixture start on the gates and ups of all its experts if the tokens will probably choose half of them or more, and otherwise
// on the next layer. Once the routing is known, each block asks for about a dozen pieces of the chosen ones.
func (x *mixture) lookAhead() {
	const bytes, chosenPieces = 16 << 20, 12
	a, m, half := &x.args, &x.args.Kinds[0], x.later.bytes/2
	gateBytes := int(m.GateTiles * a.Runs * m.GateRunBytes)
	if 10*int(a.Tokens)*x.used >= 7*int(a.SharedExpert) {
		a.Likely = lookAheadToRanges(x.blocks, bytes, m.Gate, m.Up, x.held*gateBytes)
	} else {
		a.Likely = lookAheadToRanges(x.blocks, bytes, x.later.first, x.later.first.Plus(half), half)
	}
	a.ChosenTurns = a.Tokens*a.Slots/chosenPieces | 1
	a.ChosenStep = int32(gateBytes / kernels.CeilDiv(x.blocks, int(a.ChosenTurns)) / kernels.LookAheadBytes * kernels.LookAheadBytes)
}
