package cuda

import (
	"cmp"
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// An earlyStart gives a chain's first records to its first blocks. Those start while attention has the other multiprocessors, and have
// their weights when it ends.
type earlyStart struct{ records, blocks int }

func decodeAttentionAt(records []launch.Record, index int) *kernels.AttentionArgs {
	return cmp.Or(argsAt(records, index, kernels.AttendLatentDecode), argsAt(records, index, kernels.AttendLatentCluster))
}

// lastLaunch returns the index of an operation's latest launch of one of some kernels, among its records so far, or -1.
func lastLaunch(records []launch.Record, op int, ids ...kernels.ID) int {
	for i := len(records) - 1; i >= 0 && records[i].Op == op; i-- {
		if records[i].Kind == launch.Kernel && slices.Contains(ids, records[i].Kernel) {
			return i
		}
	}
	return -1
}

func lastAttention(records []launch.Record, op int) int {
	return lastLaunch(records, op, kernels.ID(kernels.AttendLatentDecode), kernels.ID(kernels.AttendLatentCluster))
}

// besideAttention returns the start of a chain that follows the records. The merges may crowd out some blocks too.
func (c *chainer) besideAttention(records []launch.Record, op int) earlyStart {
	if i := lastAttention(records, op); i >= 0 && 4*records[i].Grid.Blocks() <= 3*c.blocks {
		return earlyStart{records: 2, blocks: min(c.blocks-records[i].Grid.Blocks(), c.blocks*5/8)}
	}
	// The grids of two passes are mostly padding.
	if lastLaunch(records, op, kernels.ID(kernels.SumValues)) >= 0 {
		return earlyStart{records: 2, blocks: c.blocks * 5 / 8}
	}
	return earlyStart{}
}

// leftByAttention returns the blocks that a product may take, given the records from it on. If a token's attention is next but for the
// absorption, that should find its multiprocessors free.
func (ch *chain) leftByAttention(next []launch.Record) int {
	if attention := argsAt(next, 2, kernels.AttendLatentDecode); attention != nil && !ch.isBatch() && 2*next[2].Grid.X <= ch.blocks {
		return ch.blocks - next[2].Grid.X
	}
	return ch.blocks
}

// follow has the records before the chain mail it their results, and let it start as soon as there is room.
func (ch *chain) follow(records []launch.Record, op int) {
	last, first := max(len(records)-1, 0), lastAttention(records, op)
	if merge := argsAt(records, last, kernels.MergePolledStripes); merge != nil && ch.pollFor(&merge.Out, &merge.OutStride, merge.Heads, merge.Layout.ValueSize) {
		merge.Mailed = 1
	}
	merge, ordered := argsAt(records, last, kernels.MergeAttentionInOrder), cmp.Or(argsAt(records, max(last-1, 0), kernels.SumValues), argsAt(records, max(last-1, 0), kernels.AttendSegmentInCluster))
	if merge != nil && ordered != nil && ch.pollFor(&merge.Out, &merge.OutStride, merge.Heads, merge.ValueSize) {
		ordered.Out, ordered.OutStride = merge.Out, merge.OutStride
	}
	if first < 0 {
		return
	}
	attention := decodeAttentionAt(records, first)
	if merge := argsAt(records, last, kernels.MergeAttentionFew); merge != nil && merge.Polled != 0 && ch.pollFor(&merge.Out, &merge.OutStride, merge.Heads, merge.ValueSize) {
		merge.Mailed, attention.Out, attention.OutStride = 1, merge.Out, merge.OutStride
	}
	// A chain since the last merges holds back the next ones as attention would.
	for i := range slices.Backward(records[:first]) {
		if chainAt(records, i) != nil {
			attention.HoldsNext = 0
		} else if argsAt(records, i, kernels.MergeAttentionFew) != nil || argsAt(records, i, kernels.MergePolledStripes) != nil {
			return
		}
	}
}

// pollFor moves some heads' results to the mail, if they are the first stage's input and all that it reads.
func (ch *chain) pollFor(out *driver.Address, stride *int32, heads, columns int32) bool {
	first, bytes := &ch.args.Stages[0], driver.SizeOf[bf16](int(heads*columns))
	if first.In.Staged != *out || first.Columns != columns || first.Sink.Add != 0 || first.Sum >= 0 || int(ch.args.Tokens)*bytes > ch.spareMailBytes() {
		return false
	}
	*out, *stride = ch.mailAt(ch.reserveMail(bytes)), heads*columns
	first.In.Staged, first.In.Stride, first.Polled = *out, *stride, 1
	return true
}
