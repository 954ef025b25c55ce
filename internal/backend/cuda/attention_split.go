package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// memberHeads returns the heads that each rank has room for: its own or, with a split cache, the most of any in its group.
func memberHeads(own int, split *program.SplitAttention) int {
	if split == nil {
		return own
	}
	return slices.Max(split.Heads)
}

// These are the columns of a block of merge_stripes, and of one that polls, which leaves registers for a chain beside it.
const stripeMergeColumns, polledMergeColumns = 1024, 512

// A groupAttention is the exchanges around attention over a split cache. See [program.SplitAttention].
type groupAttention struct {
	collectives      *collective.Communicator
	merge            kernels.StripeMergeArgs
	queries, results collective.Exchange
}

// newGroupAttention adds the sending of query, which travels while the indexer runs. This rank's results will be merged into
// out, which is nil if it has no heads.
func (c *compiler) newGroupAttention(split *program.SplitAttention, valueSize int, query, out *buffer) *groupAttention {
	heads := memberHeads(0, split)
	means := kernels.RoundUp(driver.SizeOf[bf16](heads*valueSize), 32)
	g := &groupAttention{collectives: c.collectives, merge: kernels.StripeMergeArgs{
		Layout: kernels.PartialLayout{
			MemberHeads: int32(heads), ValueSize: int32(valueSize), ExponentsAt: int32(means),
			TokenBytes: int32(kernels.RoundUp(means+driver.SizeOf[float32](heads), 128)),
		},
		Heads: int32(split.Heads[split.Index]), Degree: int32(split.Degree),
	}}
	if !split.Idle() {
		denominators := c.write(c.buffer(split.Denominators), forms{values: true}).sink
		g.merge.Out, g.merge.OutStride, g.merge.Denominators, g.merge.DenominatorStride = out.staged, int32(out.stride), denominators.Values, denominators.Stride
	}
	c.collectives.Reserve(collective.Queries, driver.SizeOf[bf16](c.limits.Tokens*query.stride))
	c.collectives.Reserve(collective.Results, c.limits.Tokens*int(g.merge.Layout.TokenBytes))
	c.collectives.Reserve(collective.PolledResults, min(c.limits.Tokens, maxGraphTokens)*int(g.merge.Layout.TokenBytes))
	c.add(func(l *launch.List, st *step) {
		g.queries = g.collectives.Post(l, collective.Queries, query.staged, driver.SizeOf[bf16](query.stride), st.rows)
	})
	return g
}

// lowerQueries waits for the group's queries, and points attention to them and to its results' ranks.
func (g *groupAttention) lowerQueries(l *launch.List, st *step, args *kernels.AttentionArgs) {
	args.Queries = g.queries.Receive(l, st.rows)
	box, bytes := collective.Results, st.rows*int(g.merge.Layout.TokenBytes)
	if st.replayable && polledMergeColumns%g.merge.Layout.ValueSize == 0 && g.collectives.Polls(box, bytes) {
		box = collective.PolledResults
	}
	g.results, g.merge.Layout.Polled = g.collectives.Send(l, box, bytes, false), kernels.Flag(box == collective.PolledResults)
	args.Partials = kernels.PartialOutbox{Outbox: g.results.Outbox, Layout: g.merge.Layout}
}

func (g *groupAttention) lowerMerge(l *launch.List, st *step) {
	kernel, heads, columns := kernels.MergeStripes, g.merge.Heads, stripeMergeColumns
	if g.merge.Layout.Polled != 0 {
		kernel, heads, columns = kernels.MergePolledStripes, g.merge.Layout.MemberHeads, polledMergeColumns
	}
	if heads == 0 {
		g.results.Receive(l, 0)
		return
	}
	g.merge.Inbox = g.results.Receive(l, st.rows)
	launch.AddKernel(l, kernel, launch.Grid{X: st.rows, Y: kernels.CeilDiv(int(heads*g.merge.Layout.ValueSize), columns), Threads: columns / 4}, &g.merge)
}
