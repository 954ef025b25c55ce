package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// An earlyStart gives a chain's first records to its first blocks. Those start while attention has the other multiprocessors, and have
// their weights when it ends.
type earlyStart struct{ records, blocks int }

// unhurriedFlightBytes is for a chain that starts during a selection. It has time, and more would delay the attention.
const unhurriedFlightBytes = 40 << 10

// lastAttention returns the index of an operation's attention among its records so far, or -1.
func lastAttention(records []launch.Record, op int) int {
	for i := len(records) - 1; i >= 0 && records[i].Op == op; i-- {
		if argsAt(records, i, kernels.AttendLatentDecode) != nil {
			return i
		}
	}
	return -1
}

// besideAttention returns the start of a chain that follows the records. The merges may crowd out some blocks too.
func (c *chainer) besideAttention(records []launch.Record, op int) earlyStart {
	if i := lastAttention(records, op); i >= 0 && 2*records[i].Grid.X <= c.blocks {
		return earlyStart{records: 2, blocks: min(c.blocks-records[i].Grid.X, c.blocks*5/8)}
	}
	return earlyStart{}
}

// follow has the records before the chain mail it their results, and let it start as soon as there is room.
func (ch *chain) follow(records []launch.Record, op int) {
	last, first := max(len(records)-1, 0), lastAttention(records, op)
	if merge := argsAt(records, last, kernels.MergePolledStripes); merge != nil && ch.pollFor(&merge.Out, merge.Heads, merge.Layout.ValueSize) {
		merge.Mailed = 1
	}
	if first < 0 {
		return
	}
	attention := argsAt(records, first, kernels.AttendLatentDecode)
	if merge := argsAt(records, last, kernels.MergeAttentionFew); merge != nil && merge.Polled != 0 && ch.pollFor(&merge.Out, merge.Heads, merge.ValueSize) {
		merge.Mailed, attention.Out = 1, merge.Out
	}
	if attention.Selection != 0 {
		ch.args.FirstFlightBytes = unhurriedFlightBytes
	}
	// A chain since the last merges holds back the next ones as attention would.
	for i := range slices.Backward(records[:first]) {
		if argsAt(records, i, kernels.GEMVChain) != nil {
			attention.HoldsNext = 0
		} else if argsAt(records, i, kernels.MergeAttentionFew) != nil || argsAt(records, i, kernels.MergePolledStripes) != nil {
			return
		}
	}
}

// pollFor moves some heads' results to the mail, if they are the first stage's input and all that it reads.
func (ch *chain) pollFor(out *driver.Address, heads, columns int32) bool {
	first, bytes := &ch.args.Stages[0], driver.SizeOf[bf16](int(heads*columns))
	if first.In.Staged != *out || first.Columns != columns || first.Sink.Add != 0 || first.Sum >= 0 || bytes > ch.spareMailBytes() {
		return false
	}
	*out = ch.mailAt(ch.reserveMail(bytes))
	first.In.Staged, first.Polled = *out, 1
	return true
}
