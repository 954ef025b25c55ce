package engine

import (
	"time"

	"github.com/lucid/lucid/internal/device"
)

// A Request asks for one continuation of one prompt.
type Request struct {
	Prompt []int32
	// MaxTokens bounds the continuation, which also ends where the context does. Zero generates nothing, and is
	// of use with PromptLogprobs.
	MaxTokens int
	// StopTokens end the continuation. The one that does is reported like any other token.
	StopTokens []int32
	Sampling   Sampling
	// TopLogprobs is the number of alternatives reported with each generated token.
	TopLogprobs int
	// PromptLogprobs reports each prompt token after the first, with PromptTopLogprobs alternatives.
	PromptLogprobs    bool
	PromptTopLogprobs int
	// Constraint, unless nil, limits the tokens that can be drawn. It must be new, and belongs to the engine from then on.
	Constraint Constraint
}

// A Constraint says which tokens may continue one request. It runs on a goroutine of its own, so it may be slow. An
// error from it ends the request with a [ConstraintError].
type Constraint interface {
	// Mask fills all of a [device.Output.Allowed] for the next token, and allows at least one.
	Mask(allowed []uint32) error
	// Advance is told of each generated token but the last, and of drafts that its masks allow.
	Advance(token int32) error
	// Rewind takes back the last n tokens, which were drafts.
	Rewind(n int) error
}

// Sampling holds a request's resolved settings. The zero value is greedy, with no penalty.
type Sampling struct {
	Temperature float32
	TopK        int     // 0 keeps all
	TopP        float32 // 0 and 1 keep all
	MinP        float32
	// Seed fixes the draws: the one for each token follows from it and the token's position.
	Seed uint64
	// PresencePenalty and FrequencyPenalty count generated tokens. RepetitionPenalty counts the prompt's too; 0
	// and 1 turn it off.
	PresencePenalty, FrequencyPenalty, RepetitionPenalty float32
	LogitBias                                            map[int32]float32
}

// A Token is a generated or scored token.
type Token struct {
	device.Candidate
	Rank int // of a prompt token; 1 is the most likely
	Top  []device.Candidate
	At   time.Time // when its step ended, however late it is read
}

// Finish says why a continuation ended.
type Finish int

// The ways to end.
const (
	Running Finish = iota // it has not
	Stopped               // by a stop token
	Length                // by MaxTokens or the context
)

// An Update is what a request has produced since the last one.
type Update struct {
	// PromptTokens continue the scores of Prompt[1:], if PromptLogprobs is set. All come before any of Tokens.
	PromptTokens []Token
	Tokens       []Token
	// CachedTokens is the number of prompt tokens that came from the prefix cache.
	CachedTokens int
	Admitted     time.Time // when the request first left the queue
	Finish       Finish
}
