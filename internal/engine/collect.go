package engine

import (
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/device"
)

// A flight is a step that has been submitted, and not yet collected.
type flight struct {
	claims []claim // one for each output
	draft  bool    // it runs the draft stage
	// decisive says that drafts are checked by it or follow from it, so no later step of the trunk can be planned yet.
	decisive bool
}

// A claim says whose an output is, and what it is for.
type claim struct {
	sequence *sequence
	epoch    int
	position int // of the token that the logits follow
	purpose  purpose
	// Of a draw or a draft: the drafts that come before it, and those that its run checks.
	ahead, drafts int
}

type purpose int

const (
	drawing  purpose = iota // the next token
	scoring                 // the next prompt token
	drafting                // a guess at a token to come
	// vouching only shows that the logits are finite. A page enters the prefix cache once later logits have been, so a
	// chunk that fills a page asks for some, and a prompt that is cancelled or preempted keeps its progress.
	vouching
)

// collect waits for the oldest step in flight and hands out its results.
func (sc *scheduler) collect() error {
	choices, err := sc.executor.Wait()
	if err != nil {
		return err
	}
	f := sc.flights[0]
	if len(choices) != len(f.claims) {
		return fmt.Errorf("a step with %d outputs returned %d choices", len(f.claims), len(choices))
	}
	if f.draft {
		takeDrafts(f.claims, choices)
	} else if err := sc.handOut(f.claims, choices); err != nil {
		return err
	}

	clear(f.claims)
	copy(sc.flights[:], sc.flights[1:])
	sc.flights[len(sc.flights)-1] = flight{claims: f.claims[:0]}
	sc.inFlight--
	switch {
	case f.draft || sc.config.Drafts == 0:
	case !sc.mtp:
		sc.lookUp()
	case f.decisive:
		return sc.draftOn()
	}
	return nil
}

// handOut gives the results of a trunk step to their requests.
func (sc *scheduler) handOut(claims []claim, choices []device.Choice) error {
	if err := sc.config.Verify(); err != nil {
		return err
	}
	sc.collected = time.Now()
	sc.trunks--
	// Failures come first, so that no page of a failing request enters the cache in the step that shows it. In a run with
	// drafts, any of them may be the cause, so the fault counts only when it recurs in a run without.
	for i, c := range claims {
		if s := c.sequence; c.epoch == s.epoch && choices[i].NonFinite && c.drafts == 0 {
			sc.suspect(s, c.position)
		}
	}
	for i := range claims {
		if c := &claims[i]; c.stands() && !choices[i].NonFinite {
			sc.record(c, &choices[i])
		}
	}
	sc.drawers = sc.drawers[:0]
	for _, c := range claims {
		s := c.sequence
		if c.purpose != vouching {
			s.stream.wake()
		}
		if c.purpose != drawing || c.ahead > 0 || c.epoch != s.epoch {
			continue
		}
		if s.forgetDrafts(); c.drafts > 0 {
			s.scheduled = len(s.tokens) - 1
		}
		if s.lookup != nil && len(s.tokens) > c.position+1 && sc.match(s) {
			sc.drawers = append(sc.drawers, s)
		}
	}
	sc.running = slices.DeleteFunc(sc.running, func(s *sequence) bool { return s.ended || s.fault != nil })
	return nil
}

// stands reports whether an output is still wanted, and follows only tokens that were drawn.
func (c *claim) stands() bool {
	s := c.sequence
	return c.epoch == s.epoch && (c.ahead <= 0 || c.position == len(s.tokens)-1 && s.tokens[c.position] == s.drafts[c.ahead-1])
}

func (sc *scheduler) record(c *claim, choice *device.Choice) {
	s := c.sequence
	if c.purpose == drawing && c.ahead == 0 && s.guide != nil && s.guide.busy {
		s.redraw() // its mask was a guess, and the true one is late
		return
	}
	sc.cache.Commit(&s.table, s.tokens[:c.position+1])
	s.sound = c.position + 1
	defer sc.contain(s)
	finish := Running
	if c.position+1 == s.end {
		finish = Length
	}
	switch c.purpose {
	case drawing:
		sc.judge(c, choice.ID)
		s.tokens = append(s.tokens, choice.ID)
		s.adjuster.Add(choice.ID)
		if slices.Contains(s.stopTokens, choice.ID) {
			finish = Stopped
		}
		sc.countPrompt(s)
		sc.stats.GeneratedTokens++
		sc.report(s, &s.stream.generated, Token{Candidate: choice.Candidate, Top: choice.Top}, finish)
		if s.guide != nil && finish == Running {
			s.guide.advance(choice.ID)
		}
	case scoring:
		s.scored++
		if finish != Running {
			sc.countPrompt(s)
		}
		candidate := device.Candidate{ID: s.tokens[s.scored], Logprob: choice.Score}
		sc.report(s, &s.stream.prompt, Token{Candidate: candidate, Rank: int(choice.Rank), Top: choice.Top}, finish)
	case vouching, drafting:
	}
}

func (sc *scheduler) countPrompt(s *sequence) {
	if !s.counted {
		s.counted = true
		sc.stats.PromptTokens += int64(s.prompt)
		sc.stats.CachedTokens += int64(s.cached)
	}
}

// report adds a token to one of the stream's buffers, if one is given, and ends the sequence if it has finished.
func (sc *scheduler) report(s *sequence, buffer *tokenBuffer, token Token, finish Finish) {
	token.At = sc.collected
	s.stream.put(buffer, token, s.cached, finish)
	if finish != Running {
		sc.retire(s)
		sc.stats.Finished++
	}
}

// fail ends one request with an error. The caller takes the sequence off its list.
func (sc *scheduler) fail(s *sequence, err error) {
	sc.retire(s)
	s.stream.fail(err)
	sc.stats.Failed++
}

// contain is deferred around work on one sequence's own state, so that a panic there fails only its request. The caller
// takes the sequence off its list.
func (sc *scheduler) contain(s *sequence) {
	if cause := recover(); cause != nil && s.ended {
		panic(cause) // it came from giving the pages back, so the cache cannot be trusted
	} else if cause != nil {
		sc.fail(s, &PanicError{Cause: cause, Stack: debug.Stack()})
	}
}
