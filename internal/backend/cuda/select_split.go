package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// everyRankMerges is the most tokens for which a rank sends its proposals to the whole group. For more, the extra bytes
// would cost more than the exchange of cutoffs that they save.
const everyRankMerges = 4

// A groupSelector has one stripe of a token's scores, and merges its best with the other ranks'. See kernels/select_split.cu.
type groupSelector struct {
	collectives             *collective.Communicator
	degree, multiprocessors int
	// mostToAll is the most tokens whose proposals go to the whole group.
	mostToAll int
	proposing kernels.ProposingArgs
	merging   kernels.MergingArgs
	proposals collective.Exchange
}

func (c *compiler) newGroupSelector(out *selection) *groupSelector {
	tokens, degree, stripe := c.limits.Tokens, c.stripe.Degree, stripeArgs(c.stripe.Of(out.Ratio))
	length := kernels.RoundUp(min(out.Width, program.Stripe{Degree: degree}.Of(out.Ratio).Count(max(out.Candidates(c.limits.Context), 1))), 4) // No stripe is longer than the first.
	if degree*length >= 1<<20 {
		c.refuse("%d ranks cannot merge %d positions each", degree, length)
	}
	if out.Counts == 0 {
		out.Counts = driver.Allocate[int32](c.memory, tokens)
	}
	type key struct{ proposalLength int }
	proposals := *shared(c, key{length}, func() *kernels.Proposals {
		return &kernels.Proposals{Own: driver.Allocate[float32](c.memory, tokens*(2*length+kernels.ProposalTrailer)), Length: int32(length)}
	})
	proposals.Head = int32(min(kernels.RoundUp(kernels.CeilDiv(2*out.Width, degree), 4), length)) // twice an even share
	s := &groupSelector{
		collectives: c.collectives, degree: degree, multiprocessors: c.backend.multiprocessors, mostToAll: everyRankMerges,
		proposing: kernels.ProposingArgs{Stripe: stripe, Proposals: proposals, TopK: int32(out.Width)},
		merging:   kernels.MergingArgs{Stripe: stripe, Proposals: proposals, Winners: out.Winners},
	}
	if out.Ratio > 1 {
		s.mostToAll = tokens
	}
	if c.options.Group == nil {
		s.merging.LoneShare = int32(min(kernels.CeilDiv(out.Width, degree), length))
	}
	c.collectives.Reserve(collective.Proposals, s.proposalBytes(max(s.merged(tokens), everyRankMerges)))
	c.collectives.Reserve(collective.PolledHeads, everyRankMerges*s.headBytes())
	c.collectives.Reserve(collective.Cutoffs, cutoffBytes*kernels.CeilDiv(tokens, degree))
	return s
}

const cutoffBytes = 8

func (s *groupSelector) proposalBytes(tokens int) int {
	return driver.SizeOf[float32](tokens * (2*int(s.proposing.Proposals.Length) + kernels.ProposalTrailer))
}

func (s *groupSelector) headBytes() int {
	return driver.SizeOf[float32](2*int(s.proposing.Proposals.Head) + kernels.ProposalTrailer)
}

// mergeBytes returns the shared memory of a merge that polls.
func (s *groupSelector) mergeBytes() int {
	return kernels.RoundUp(kernels.SelectionBytes(int(s.proposing.TopK)), 16) + s.degree*s.headBytes()
}

// merged returns the most tokens of a step that one rank merges.
func (s *groupSelector) merged(tokens int) int {
	if tokens <= s.mostToAll {
		return tokens
	}
	return kernels.CeilDiv(tokens, s.degree)
}

func (s *groupSelector) begin(l *launch.List, st *step) {
	a, toAll, bytes := &s.proposing, st.rows <= s.mostToAll, s.proposalBytes(s.merged(st.rows))
	polls := st.rows <= everyRankMerges && s.collectives.Polls(collective.Proposals, bytes) && s.mergeBytes() <= kernels.SelectionBytes(kernels.MaxTopK)
	s.proposals = s.collectives.Send(l, collective.Proposals, bytes, toAll)
	a.Outbox, a.Heads, s.merging.Heads, s.merging.HeadSlotBytes = s.proposals.Outbox, kernels.Outbox{}, 0, 0
	if polls {
		var slotBytes int
		a.Heads, s.merging.Heads, slotBytes = s.proposals.Ahead(collective.PolledHeads, st.rows*s.headBytes())
		s.merging.HeadSlotBytes = int32(slotBytes)
	}
	a.Proposals.ToAll, a.Proposals.Polled = kernels.Flag(toAll), kernels.Flag(polls)
	s.merging.Proposals = a.Proposals
}

func (s *groupSelector) take(l *launch.List, st *step, scoring *kernels.ScoringArgs) {
	a := &s.proposing
	a.Tokens, a.Scores, a.FirstToken, a.Stride = st.tokens, scoring.Scores, scoring.FirstToken, scoring.Stride
	grid := topKGrid(int(scoring.EndToken-a.FirstToken), int(a.Stride), int(a.TopK), s.multiprocessors)
	if st.rows <= everyRankMerges {
		grid.Y, grid.Z = s.degree, 1+int(a.Proposals.Polled)
		grid.SharedBytes = max(grid.SharedBytes, s.headBytes()) // A polled head is listed there.
	}
	launch.AddKernel(l, kernels.ProposePositions, grid, a)
}

func (s *groupSelector) end(l *launch.List, st *step) {
	a, merged := &s.merging, s.merged(st.rows)
	a.Tokens, a.Winners.Tables, a.Count, a.Inbox, a.Outbox = st.tokens, st.tables, int32(st.rows), s.proposals.Receive(l, st.rows), kernels.Outbox{}
	grid := topKGrid(merged, s.degree*int(a.Proposals.Head), int(a.Winners.TopK), s.multiprocessors)
	if a.Proposals.Polled != 0 {
		grid.Z, grid.SharedBytes = 2, s.mergeBytes()
	}
	if st.rows <= s.mostToAll {
		launch.AddKernel(l, kernels.MergeProposals, grid, a)
		return
	}
	cutoffs := s.collectives.Send(l, collective.Cutoffs, cutoffBytes*merged, true)
	a.Outbox = cutoffs.Outbox
	launch.AddKernel(l, kernels.MergeProposals, grid, a)
	a.Inbox, a.Outbox = cutoffs.Receive(l, st.rows), kernels.Outbox{}
	launch.AddKernel(l, kernels.KeepWinners, launch.Grid{X: st.rows, Threads: 256}, a)
}
