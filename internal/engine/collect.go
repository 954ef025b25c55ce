package engine

import (
	"fmt"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/device"
)

// A claim says whose an output is, and what it is for.
type claim struct {
	sequence *sequence
	epoch    int
	position int // of the token that the logits follow
	purpose  purpose
}

type purpose int

const (
	drawing purpose = iota // the next token
	scoring                // the next prompt token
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
	if err := sc.config.Verify(); err != nil {
		return err
	}
	sc.collected = time.Now()
	claims := sc.flights[0]
	if len(choices) != len(claims) {
		return fmt.Errorf("a step with %d outputs returned %d choices", len(claims), len(choices))
	}
	// Failures come first, so that no page of a failing request enters the cache in the step that shows it.
	for i, c := range claims {
		if s := c.sequence; c.epoch == s.epoch && choices[i].NonFinite {
			sc.suspect(s, c.position)
		}
	}
	for i, c := range claims {
		if c.epoch == c.sequence.epoch {
			sc.record(c, &choices[i])
		}
	}
	for _, c := range claims {
		if c.purpose != vouching {
			c.sequence.stream.wake()
		}
	}
	sc.running = slices.DeleteFunc(sc.running, func(s *sequence) bool { return s.ended || s.fault != nil })

	clear(claims)
	copy(sc.flights[:], sc.flights[1:])
	sc.flights[len(sc.flights)-1] = claims[:0]
	sc.inFlight--
	return nil
}

func (sc *scheduler) record(c claim, choice *device.Choice) {
	s := c.sequence
	if c.purpose == drawing && s.guide != nil && s.guide.busy {
		s.redraw() // its mask was a guess, and the true one is late
		return
	}
	sc.cache.Commit(&s.table, s.tokens[:c.position+1])
	s.sound = c.position + 1
	finish := Running
	if c.position+1 == s.end {
		finish = Length
	}
	switch c.purpose {
	case drawing:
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
	case vouching:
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
