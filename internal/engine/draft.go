package engine

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// Speculation: a sequence's run holds its newest token and drafts of those to come, with a draw after each. A draw's
// noise depends only on the request's seed and the position, so the draws up to the first that differs from its draft
// are exactly those that single steps would have made. The other positions are simply computed again.
//
// With an MTP block every trunk step is followed at once by its echo: a draft step over the same positions, whose
// tokens are those that come next. That leaves no row of the block's cache unwritten, whether or not drafts are
// wanted. If they are, the echo makes a first draft after every draw, since it is queued before anyone knows which is
// the last to stand. Each further draft takes a step of its own.

// draftState is a sequence's part in speculation.
type draftState struct {
	lookup *lookup // nil unless drafts come from the sequence's own text
	odds   odds

	reach  int     // the most drafts that could be had for the next run
	depth  int     // those that are wanted
	asked  int     // those that have been, or are being, made
	drafts []int32 // those that have come back
	// drafter is the output, in the latest draft step, that makes the last one asked for.
	drafter int
	chance  float64 // that all of depth are right
}

// forgetDrafts drops the drafts of a run that has ended, or that will not take place.
func (s *sequence) forgetDrafts() { s.asked, s.drafts = 0, s.drafts[:0] }

// awaitsDraft reports whether a step in flight is making one of the sequence's drafts.
func (s *sequence) awaitsDraft() bool { return s.asked > len(s.drafts) }

// checkable returns the number of drafts that the sequence's next run could hold.
func (s *sequence) checkable() int {
	if s.awaitsDraw() {
		return 0
	}
	n := min(s.asked, s.end-s.scheduled-1)
	if s.guide != nil {
		n = min(n, len(s.guide.ahead))
	}
	return n
}

// draftRoom returns the drafts that a step can hold. They leave half of its spare tokens to prompts.
func (sc *scheduler) draftRoom() int {
	limits := &sc.config.Limits
	return min((limits.Tokens-len(sc.running))/2, limits.Outputs-len(sc.running))
}

// draftsComeFirst reports whether the next trunk step cannot be planned until another step has been collected.
func (sc *scheduler) draftsComeFirst() bool {
	for i := range sc.inFlight {
		f := &sc.flights[i]
		if f.decisive {
			return true
		}
		if !f.draft || len(f.claims) == 0 {
			continue
		}
		// Only the latest step's drafts can stay on the device, and only if no mask or penalty depends on them.
		if i < sc.inFlight-1 || slices.ContainsFunc(f.claims, func(c claim) bool {
			return c.sequence.guide != nil || c.sequence.adjuster.NeedsHistory()
		}) {
			return true
		}
	}
	return false
}

// echo follows the trunk step that was just submitted with its draft step.
func (sc *scheduler) echo() error {
	trunk := &sc.flights[sc.inFlight-1]
	sc.drawers = sc.drawers[:0]
	for _, c := range trunk.claims {
		if s := c.sequence; c.purpose == drawing && c.ahead == 0 {
			s.reach = s.end - c.position - 2
			sc.drawers = append(sc.drawers, s)
		}
	}
	trunk.decisive = sc.policy.choose(sc.drawers, sc.draftRoom()) || trunk.decisive

	b := sc.beginDraftStep()
	b.Sequences = append(b.Sequences, sc.batch.Sequences...)
	for i, s := range sc.runs {
		run, draw := &b.Sequences[i], s.draw
		for position := run.Position; position < run.Position+run.Count; position++ {
			b.States = append(b.States, int32(len(b.Tokens)))
			if position+1 < len(s.tokens) {
				b.Tokens = append(b.Tokens, s.tokens[position+1])
				continue
			}
			b.Tokens = append(b.Tokens, device.Sampled(draw))
			draw++
			// Those that want no draft have outputs too, since a step that is all outputs is quicker to launch.
			if trunk.decisive {
				sc.askDraft(s, position, 0)
			}
		}
	}
	return sc.submit(b)
}

func (sc *scheduler) beginDraftStep() *device.Batch {
	b := &sc.draftBatch
	b.Tokens, b.Sequences, b.Outputs, b.States = b.Tokens[:0], b.Sequences[:0], b.Outputs[:0], b.States[:0]
	return b
}

// askDraft gives the draft step's last token an output. It is drawn with the noise of the draw that will check it, so
// the two agree about as often as their distributions allow.
func (sc *scheduler) askDraft(s *sequence, position, ahead int) {
	b, f := &sc.draftBatch, &sc.flights[sc.inFlight]
	b.Outputs = append(b.Outputs, device.Output{Token: len(b.Tokens) - 1, Sampling: s.samplingAt(position + 1), Adjustments: s.adjuster.Adjustments()})
	f.claims = append(f.claims, claim{sequence: s, epoch: s.epoch, position: position, purpose: drafting, ahead: ahead})
}

// continues reports whether a draft step's output follows the tokens that its sequence now has.
func (c *claim) continues() bool {
	s := c.sequence
	return c.epoch == s.epoch && c.position+2 == len(s.tokens)+c.ahead
}

// draftOn makes the drafts that follow the echo's. The echo is the one step in flight.
func (sc *scheduler) draftOn() error {
	sc.drawers = sc.drawers[:0]
	for i, c := range sc.flights[0].claims {
		if s := c.sequence; c.continues() && s.depth > 0 {
			s.asked, s.drafter = 1, i
			sc.drawers = append(sc.drawers, s)
		}
	}
	for ahead := 1; ; ahead++ {
		if sc.inFlight == device.MaxInFlight {
			if err := sc.collect(); err != nil {
				return err
			}
		}
		b := sc.beginDraftStep()
		for _, s := range sc.drawers {
			position := len(s.tokens) - 2 + ahead
			if s.asked < ahead || s.depth <= ahead || position+2 >= s.end || !sc.cache.Grow(&s.table, position+1) {
				continue
			}
			b.Tokens, b.States = append(b.Tokens, device.Sampled(s.drafter)), append(b.States, int32(s.drafter))
			b.Sequences = append(b.Sequences, device.Sequence{Position: position, Count: 1, Pages: s.table.Pages()})
			s.asked, s.drafter = ahead+1, len(b.Outputs)
			sc.askDraft(s, position, ahead)
		}
		if len(b.Tokens) == 0 {
			return nil
		}
		if err := sc.submit(b); err != nil {
			return err
		}
	}
}

// takeDrafts keeps the results of a draft step. Logits that were not finite give token 0, which is merely a poor draft.
func takeDrafts(claims []claim, choices []device.Choice) {
	for i, c := range claims {
		if s := c.sequence; c.continues() && c.ahead == len(s.drafts) && s.awaitsDraft() {
			s.drafts = append(s.drafts, choices[i].ID)
		}
	}
}

// match looks for drafts in a sequence's own text, and reports whether it is still running.
func (sc *scheduler) match(s *sequence) bool {
	defer sc.contain(s)
	if s.reach = 0; s.lookup.match(s.tokens) {
		s.reach = s.end - len(s.tokens)
	}
	return true
}

// lookUp takes drafts from the matches of the sequences that have just drawn.
func (sc *scheduler) lookUp() {
	switch {
	case !sc.policy.choose(sc.drawers, sc.draftRoom()):
	case sc.inFlight > 0: // Their next draws are under way. Looking again after those is worth a pause.
		sc.flights[sc.inFlight-1].decisive = true
	default:
		for _, s := range sc.drawers {
			s.drafts, s.asked = s.lookup.follow(s.drafts[:0], s.tokens, s.depth), s.depth
		}
	}
}

// judge learns from a token that a run has drawn whether its draft of that position, if it had one, was right.
func (sc *scheduler) judge(c *claim, id int32) {
	s := c.sequence
	if c.ahead == 0 && c.drafts > 0 {
		sc.stats.DraftRuns++
		sc.stats.DraftedTokens += int64(c.drafts)
	}
	if c.ahead >= len(s.drafts) {
		return
	}
	right := s.drafts[c.ahead] == id
	s.odds.learn(s.draftKind(c.ahead), right)
	if right && c.ahead < c.drafts {
		sc.stats.AcceptedTokens++
	}
}
