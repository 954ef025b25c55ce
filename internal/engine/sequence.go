package engine

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/kvcache"
	"github.com/lucid/lucid/internal/sample"
)

// headroom is the number of generated tokens for which Submit takes memory. Past it the loop doubles its slices.
const headroom = 4096

// A sequence is a request as the scheduler sees it.
type sequence struct {
	stream     *Stream
	sampling   device.Sampling // with the request's seed
	adjuster   *sample.Adjuster
	guide      *guide // nil without a constraint
	stopTokens []int32
	top        int
	promptTop  int

	tokens  []int32 // the prompt, then the generated tokens that have come back
	prompt  int     // its length
	end     int     // positions to compute at most; the last token is never fed back
	toScore int     // positions whose logits score a prompt token
	scored  int     // those that have been reported
	cached  int     // prompt positions that no step had to compute
	started bool    // a step has computed some of it
	counted bool    // its prompt is in the statistics
	ended   bool

	table     kvcache.Table
	scheduled int             // positions that are cached, or in a step already submitted
	sound     int             // positions that have led to finite logits
	fault     *NonFiniteError // set once it is a suspect
	// epoch tells the results of steps planned before a preemption or the end from those that are still wanted.
	epoch int
	draw  int // the output, in the latest step that had one, that draws its next token

	draftState
	want, grant int // tokens in the step being planned
}

func newSequence(stream *Stream, r *Request, config *Config) *sequence {
	maxTokens := min(r.MaxTokens, config.Limits.Context-len(r.Prompt))
	room := min(maxTokens, headroom)
	s := &sequence{
		stream: stream,
		adjuster: sample.NewAdjuster(sample.Penalties{
			Presence:   r.Sampling.PresencePenalty,
			Frequency:  r.Sampling.FrequencyPenalty,
			Repetition: r.Sampling.RepetitionPenalty,
			Bias:       r.Sampling.LogitBias,
		}, r.Prompt, room),
		stopTokens: slices.Clone(r.StopTokens),
		top:        r.TopLogprobs,
		promptTop:  r.PromptTopLogprobs,
		tokens:     append(make([]int32, 0, len(r.Prompt)+room), r.Prompt...),
		prompt:     len(r.Prompt),
		end:        len(r.Prompt) + maxTokens - 1,
		table:      kvcache.NewTable(len(r.Prompt) + maxTokens),
	}
	if config.Drafts != 0 {
		s.drafts = make([]int32, 0, MaxDrafts)
		if !config.hasMTP() && maxTokens > 2 {
			s.lookup = newLookup(s.tokens)
		}
	}
	if r.PromptLogprobs {
		s.toScore = s.prompt - 1
	} else if maxTokens == 0 {
		s.end = 0
	}
	if r.Sampling.Temperature >= device.MinTemperature {
		s.sampling = device.Sampling{
			Temperature: r.Sampling.Temperature,
			TopK:        int32(min(r.Sampling.TopK, config.Vocabulary)),
			TopP:        r.Sampling.TopP,
			MinP:        r.Sampling.MinP,
			Seed:        r.Sampling.Seed,
		}
	}
	return s
}

// disown makes the sequence's outputs in the steps in flight count for nothing.
func (s *sequence) disown() {
	s.epoch++
	s.forgetDrafts()
}

// known returns the number of positions to compute whose tokens the host has.
func (s *sequence) known() int { return min(len(s.tokens), s.end) }

// ready is known, less the position whose draw still has no mask.
func (s *sequence) ready() int {
	if s.guide != nil && s.guide.busy {
		return min(len(s.tokens)-1, s.end)
	}
	return s.known()
}

// needsLastToken reports whether the next draw cannot be set up until the step in flight has ended.
func (s *sequence) needsLastToken() bool {
	return s.awaitsDraw() && (s.adjuster.NeedsHistory() || s.guide != nil && !s.guide.predictable())
}

// allowed returns the mask of the draw that follows so many drafts, or nil.
func (s *sequence) allowed(drafts int) []uint32 {
	switch {
	case s.guide == nil:
		return nil
	case drafts > 0:
		return s.guide.ahead[drafts-1]
	}
	return s.guide.mask
}

// awaitsDraw reports whether the next position's token is being drawn by the step in flight.
func (s *sequence) awaitsDraw() bool { return s.scheduled == len(s.tokens) && s.scheduled < s.end }

// decoding reports whether the next position holds the newest generated token.
func (s *sequence) decoding() bool {
	return s.scheduled >= s.prompt && s.scheduled >= len(s.tokens)-1 && s.scheduled < s.end
}

// reusable returns the tokens whose positions may come from the prefix cache: those before the first whose logits
// are wanted.
func (s *sequence) reusable() []int32 {
	if s.scored < s.toScore {
		return s.tokens[:s.scored]
	}
	return s.tokens[:len(s.tokens)-1]
}

// samplingAt returns the settings of the draw that follows a position. Its seed depends on nothing but the request's
// seed and the position, so batching and preemption change no token. Both pass through SplitMix64's mixer, since
// draws whose seeds differ by a small multiple of its increment would share their noise.
func (s *sequence) samplingAt(position int) device.Sampling {
	mix := func(x uint64) uint64 {
		x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
		x = (x ^ x>>27) * 0x94d049bb133111eb
		return x ^ x>>31
	}
	sampling := s.sampling
	if sampling.Temperature != 0 {
		sampling.Seed = mix(mix(sampling.Seed) + uint64(position+1)*0x9e3779b97f4a7c15)
	}
	return sampling
}
