package engine

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// plan fills the batch, and the claims of its flight.
func (sc *scheduler) plan() {
	sc.share()
	b := &sc.batch
	b.Tokens, b.Sequences, b.Outputs = b.Tokens[:0], b.Sequences[:0], b.Outputs[:0]
	clear(sc.runs)
	sc.runs, sc.adjustments = sc.runs[:0], sc.adjustments[:0]
	// Preemption shortens the list from the back, so it never takes a sequence that is already in the batch.
	for i := 0; i < len(sc.running); i++ {
		s := sc.running[i]
		if s.grant == 0 {
			continue
		}
		if s.decoding() && !sc.cache.Grow(&s.table, s.scheduled+s.grant) {
			s.grant = 1 // nobody is preempted for a guess
		}
		for i < len(sc.running) && !sc.cache.Grow(&s.table, s.scheduled+s.grant) {
			sc.preempt()
		}
		if i < len(sc.running) {
			sc.appendRun(s)
		}
	}
}

// share divides a step's tokens. Every decoding sequence that can draw gets one, and more for its drafts. Half of the
// rest goes to the oldest prompt, so that it cannot starve, and the remainder to the shortest, so that a long prompt does
// not hold up short ones.
func (sc *scheduler) share() {
	budget := sc.config.Limits.Tokens
	spareOutputs := sc.config.Limits.Outputs - len(sc.running) // each sequence may always have one
	var oldest *sequence
	decoding, draftRoom := false, sc.draftRoom()
	for i, s := range sc.running {
		s.want, s.grant = 0, 0
		if s.decoding() {
			decoding = true
			if !s.needsLastToken() && s.ready() == s.known() {
				drafts := min(s.checkable(), draftRoom, spareOutputs)
				s.grant, draftRoom, spareOutputs = 1+drafts, draftRoom-drafts, spareOutputs-drafts
				budget -= s.grant
			}
			continue
		}
		sc.reuse(s)
		if follows(s, sc.running[:i]) {
			continue
		}
		s.want = max(s.ready()-s.scheduled, 0)
		if s.scheduled < s.toScore && s.scored < s.toScore {
			unscored := max(s.scored-s.scheduled, 0) // positions computed again after a preemption
			s.want = min(s.want, unscored+1+spareOutputs)
			spareOutputs -= max(s.want-unscored-1, 0)
		}
		if oldest == nil && s.want > 0 {
			oldest = s
		}
	}
	if decoding {
		budget = min(budget, sc.config.PrefillBesideDecode)
	}
	for s, offer := oldest, (budget+1)/2; s != nil && offer > 0; s, offer = shortestWanting(sc.running), budget {
		n := min(s.want, offer)
		s.want -= n
		s.grant += n
		budget -= n
	}
}

func shortestWanting(sequences []*sequence) (shortest *sequence) {
	for _, s := range sequences {
		if s.want > 0 && (shortest == nil || s.known()-s.scheduled < shortest.known()-shortest.scheduled) {
			shortest = s
		}
	}
	return shortest
}

// follows reports whether an older sequence is about to put the next page of s in the prefix cache. Requests that
// arrive together with one prompt then compute it once.
func follows(s *sequence, older []*sequence) bool {
	start, end := s.scheduled, s.scheduled+device.PageSize
	if start != s.table.Cached() || end > len(s.reusable()) {
		return false
	}
	for _, leader := range older {
		if leader.table.SamePrefix(&s.table) && end <= leader.ready() && slices.Equal(leader.tokens[start:end], s.tokens[start:end]) {
			return true
		}
	}
	return false
}

// appendRun adds the granted tokens of a sequence to the batch, with the outputs that they need.
func (sc *scheduler) appendRun(s *sequence) {
	b := &sc.batch
	start, end := s.scheduled, s.scheduled+s.grant
	offset := len(b.Tokens) - start // turns a position into an index in the batch
	drafts := 0
	if s.awaitsDraw() {
		b.Tokens = append(b.Tokens, device.Sampled(s.draw))
	} else {
		drafts = max(end-len(s.tokens), 0)
		b.Tokens = append(append(b.Tokens, s.tokens[start:end-drafts]...), s.drafts[:min(drafts, len(s.drafts))]...)
		if drafts > len(s.drafts) {
			b.Tokens = append(b.Tokens, device.Sampled(s.drafter))
		}
	}
	sc.runs = append(sc.runs, s)
	b.Sequences = append(b.Sequences, device.Sequence{Position: start, Count: s.grant, Pages: s.table.Pages()})
	if !s.started {
		s.started, s.cached = true, start
	}
	s.scheduled = end

	f := &sc.flights[sc.inFlight]
	f.decisive = f.decisive || drafts > 0
	ask := func(position int, purpose purpose, output device.Output) {
		output.Token = offset + position
		b.Outputs = append(b.Outputs, output)
		f.claims = append(f.claims, claim{
			sequence: s, epoch: s.epoch, position: position, purpose: purpose, ahead: position - (end - 1 - drafts), drafts: drafts,
		})
	}
	outputs := len(b.Outputs)
	for position := max(start, s.scored); position < min(end, s.toScore); position++ {
		ask(position, scoring, device.Output{Top: s.promptTop, Score: s.tokens[position+1], Scored: true})
	}
	switch {
	case end >= len(s.tokens):
		s.draw = len(b.Outputs)
		for ahead := range 1 + drafts {
			position, adjustments := end-1-drafts+ahead, s.adjuster.Adjustments()
			if used := len(sc.adjustments); ahead > 0 && s.adjuster.NeedsHistory() {
				sc.adjustments = s.adjuster.AppendAfter(sc.adjustments, s.drafts[:ahead])
				adjustments = sc.adjustments[used:]
			}
			ask(position, drawing, device.Output{Sampling: s.samplingAt(position), Adjustments: adjustments, Allowed: s.allowed(ahead), Top: s.top})
		}
	case len(b.Outputs) == outputs && end/device.PageSize > start/device.PageSize:
		ask(end-1, vouching, device.Output{})
	}
}
