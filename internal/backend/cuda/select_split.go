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

// mostPolledTokens is the same for their heads alone, which are a quarter of the bytes among 8 ranks.
const mostPolledTokens = 16

// A groupSelector has one stripe of a token's scores, and merges its best with the other ranks'. See kernels/proposals.cuh.
type groupSelector struct {
	collectives             *collective.Communicator
	degree, multiprocessors int
	// mostToAll is the most tokens whose proposals go to the whole group.
	mostToAll int
	proposing kernels.ProposingArgs
	merging   kernels.MergingArgs
	proposals collective.Exchange
	// heads has members if the current step polls for them.
	heads kernels.HeadMessages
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
	c.collectives.Reserve(collective.Proposals, s.proposalBytes(max(s.merged(tokens), min(tokens, mostPolledTokens))))
	c.collectives.Reserve(collective.PolledHeads, mostPolledTokens*(s.headBytes()+driver.SizeOf[uint32](1)))
	c.collectives.Reserve(collective.Cutoffs, cutoffBytes*kernels.CeilDiv(tokens, degree))
	return s
}

const cutoffBytes = 8

func (s *groupSelector) proposalBytes(tokens int) int {
	return driver.SizeOf[float32](tokens * (2*int(s.proposing.Proposals.Length) + kernels.ProposalTrailer))
}

// headEntries returns those of a polled head.
func (s *groupSelector) headEntries() int {
	return kernels.RoundUp(int(s.proposing.Proposals.Head), 2*kernels.HeadParts)
}

func (s *groupSelector) headBytes() int {
	return driver.SizeOf[float32](2*s.headEntries() + kernels.HeadParts)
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
	polls := st.rows <= mostPolledTokens && s.collectives.Polls(collective.Proposals, st.rows*s.headBytes()) && s.mergeBytes() <= kernels.SelectionBytes(kernels.MaxTopK)
	if polls {
		toAll, bytes = true, st.rows*s.headBytes()
	}
	if s.proposals, s.heads = s.collectives.Send(l, collective.Proposals, bytes, toAll), (kernels.HeadMessages{}); polls {
		s.heads = s.proposals.Polled(collective.PolledHeads)
		s.heads.Entries = int32(s.headEntries())
	}
	a.Outbox, a.Proposals.ToAll = s.proposals.Outbox, kernels.Flag(toAll)
	s.merging.Proposals = a.Proposals
}

func (s *groupSelector) take(l *launch.List, st *step, scoring *kernels.ScoringArgs) {
	a := &s.proposing
	a.Tokens, a.Scores, a.FirstToken, a.Stride = st.tokens, scoring.Scores, scoring.FirstToken, scoring.Stride
	if s.heads.Outbox.Members > 0 {
		const fewScores = 8192
		grid := launch.Grid{X: kernels.HeadParts * st.rows, Threads: 256, SharedBytes: s.headBytes() / kernels.HeadParts}
		if a.Stride > fewScores {
			grid.Threads = 512
		}
		launch.AddKernel(l, kernels.ProposeHeads, grid, &kernels.HeadProposingArgs{Proposing: *a, Heads: s.heads, Tokens: int32(st.rows)})
		return
	}
	grid := topKGrid(int(scoring.EndToken-a.FirstToken), int(a.Stride), int(a.TopK), s.multiprocessors)
	if st.rows <= everyRankMerges {
		grid.Y = s.degree
	}
	launch.AddKernel(l, kernels.ProposePositions, grid, a)
}

func (s *groupSelector) end(l *launch.List, st *step) {
	a, merged := &s.merging, s.merged(st.rows)
	a.Tokens, a.Winners.Tables, a.Count, a.Inbox, a.Outbox = st.tokens, st.tables, int32(st.rows), s.proposals.Receive(l, st.rows), kernels.Outbox{}
	grid := topKGrid(merged, s.degree*int(a.Proposals.Head), int(a.Winners.TopK), s.multiprocessors)
	if s.heads.Outbox.Members > 0 {
		grid.X, grid.SharedBytes, grid.Threads = 1+st.rows, s.mergeBytes(), min(grid.Threads, kernels.MergeHeadsThreads)
		launch.AddKernel(l, kernels.MergeHeads, grid, &kernels.HeadMergingArgs{Merging: *a, Proposing: s.proposing, Heads: s.heads})
		return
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
