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

// everyRankMergesHeads is the same for their heads alone, which are a quarter of the bytes among 8 ranks.
const everyRankMergesHeads = 16

// mostPolledTokens is the largest step that sends only heads.
const mostPolledTokens = 32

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
	const unit = 2 * kernels.HeadParts
	return min(kernels.RoundUp(int(s.proposing.Proposals.Head), unit), kernels.MergedEntries/s.degree/unit*unit)
}

func (s *groupSelector) headBytes() int {
	return driver.SizeOf[float32](2*s.headEntries() + kernels.HeadTrailer)
}

// polls says that a step sends only heads.
func (s *groupSelector) polls(tokens int) bool {
	return tokens <= mostPolledTokens && (tokens <= everyRankMergesHeads || s.proposing.Stripe.RatioLog2 == 0) && 2*s.proposing.TopK <= kernels.MergedEntries &&
		s.collectives.Polls(collective.Proposals, s.headsToEach(tokens)*s.headBytes())
}

// headsToEach returns the most heads of a step that go to another rank.
func (s *groupSelector) headsToEach(tokens int) int {
	if tokens <= everyRankMergesHeads {
		return tokens
	}
	return kernels.CeilDiv(tokens, s.degree)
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
	polls := s.polls(st.rows)
	if polls {
		toAll, bytes = true, s.headsToEach(st.rows)*s.headBytes()
	}
	if s.proposals, s.heads = s.collectives.Send(l, collective.Proposals, bytes, toAll), (kernels.HeadMessages{}); polls {
		s.heads = s.proposals.Polled(collective.PolledHeads)
		s.heads.Entries, s.heads.Cutoffs = int32(s.headEntries()), kernels.Flag(st.rows > everyRankMergesHeads)
		s.heads.InTurn = s.heads.Cutoffs * kernels.Flag(s.merging.LoneShare == 0)
	}
	a.Outbox, a.Proposals.ToAll = s.proposals.Outbox, kernels.Flag(toAll)
	s.merging.Proposals = a.Proposals
}

func (s *groupSelector) take(l *launch.List, st *step, scoring *kernels.ScoringArgs) {
	a := &s.proposing
	a.Tokens, a.Scores, a.FirstToken, a.Stride = st.tokens, scoring.Scores, scoring.FirstToken, scoring.Stride
	if s.heads.Outbox.Members > 0 {
		listed := s.headEntries()/kernels.HeadParts + kernels.HeldOfAPart
		grid := launch.Grid{X: kernels.HeadParts * st.rows, Threads: kernels.HeadThreads, SharedBytes: driver.SizeOf[uint32](2 * listed)}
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
	if s.heads.Outbox.Members > 0 {
		if s.heads.Cutoffs != 0 {
			s.collectives.Send(l, collective.Cutoffs, cutoffBytes*s.headsToEach(st.rows), true) // for the count of traffic; they go to the heads' mailbox
		}
		grid := launch.Grid{X: 1 + st.rows, Threads: kernels.HeadThreads, SharedBytes: driver.SizeOf[float32](2 * kernels.MergedEntries)}
		launch.AddKernel(l, kernels.MergeHeads, grid, &kernels.HeadMergingArgs{Merging: *a, Proposing: s.proposing, Heads: s.heads})
		return
	}
	grid := topKGrid(merged, s.degree*int(a.Proposals.Head), int(a.Winners.TopK), s.multiprocessors)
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
