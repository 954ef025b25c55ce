package backend

import (
	"errors"
	"fmt"

	"github.com/lucid/lucid/internal/program"
)

// A Batch is the work of one step: a flat list of tokens, cut into runs that each continue one sequence.
type Batch struct {
	// Tokens holds vocabulary ids, or [Sampled] for a token that the previous step is still choosing.
	Tokens []int32
	// Sequences cut Tokens into consecutive runs, in order.
	Sequences []Sequence
	// Outputs name the tokens whose logits are wanted, in ascending order. There may be none.
	Outputs []Output
	// Hidden, unless empty, makes this a step of the draft stage, and names a saved hidden row for each token: see
	// [program.LoadHidden].
	Hidden []int32
	// Copies act in order, after all earlier steps and before this one's operations. A batch may have copies and no
	// tokens. It then has no choices, and leaves the previous step's tokens and hidden rows for the next.
	Copies []Copy
}

// Sampled stands in [Batch.Tokens] for the token chosen by the given output of the latest step that had outputs.
// It lets a step be queued before its predecessor has ended.
func Sampled(output int) int32 { return ^int32(output) }

// A Sequence is a run of tokens at consecutive positions. Every earlier position was written by an earlier step.
type Sequence struct {
	Position int     // of the run's first token
	Count    int     // tokens in the run; at least 1
	Pages    []int32 // the page table: position p is row p%PageSize of page Pages[p/PageSize]

	// Slot and Settled matter only if the program has slots. No two sequences of a batch have the same slot, and a run at
	// position 0 starts from zeros, whatever its slot holds.
	Slot int32
	// Settled is the position before which the sequence will never be rolled back. It never falls, and is at most the run's end
	// and at least that less [Limits.Rollback]. The slot's next run may start anywhere from Settled to the end, or at 0. The
	// draft stage ignores Settled: it has only rings, and the same limit on going back.
	Settled int
	// Restart clears the slot, and lets a run of the trunk start anywhere. Recurrent layers then see nothing before it, so it is
	// only for benchmarks and checks that fake a long context.
	Restart bool
	// AsLong asks for the kernels that a back end keeps for long prompts, so that a check can reach them with few tokens.
	AsLong bool
}

// MaxTop is the most alternatives that an output can ask for.
const MaxTop = 20

// An Output asks for one token to be chosen from the logits that follow a token of the batch.
type Output struct {
	Token    int // index in [Batch.Tokens]
	Sampling Sampling
	// Adjustments change logits before sampling. Each id appears at most once.
	Adjustments []Adjustment
	// Allowed, unless nil, has a bit for each token: bit id%32 of word id/32. After the adjustments, a token whose
	// bit is clear cannot be drawn. At least one bit is set.
	Allowed []uint32
	// Top is the number of most likely tokens to report, at most [MaxTop].
	Top int
	// Score is a token whose log-probability and rank are reported, if Scored is set.
	Score  int32
	Scored bool
}

// Sampling says how a token is drawn. The zero value is greedy, with ties going to the lower id.
//
// With z the adjusted logits over Temperature, the filters apply in this order: MinP drops tokens less likely than
// that share of the best; TopK keeps the k best; TopP keeps the fewest best tokens that hold that share of what is
// left. A filter keeps all tokens that tie with the last one it keeps. The survivor with the largest
// z + [Gumbel](Seed, id) is chosen, which is an exact draw and does not depend on the order of any sum.
type Sampling struct {
	Temperature float32 // 0 is greedy; otherwise at least [MinTemperature]
	TopK        int32   // 0 keeps all
	TopP        float32 // 0 and 1 keep all
	MinP        float32
	Seed        uint64 // of this one draw
}

// MinTemperature is the lowest temperature that is sampled. Callers treat lower ones as greedy.
const MinTemperature = 1e-5

// An Adjustment turns the logit x of one token into x/Repetition + Bias if x is positive, else x*Repetition + Bias.
type Adjustment struct {
	ID         int32
	Repetition float32 // 1 changes nothing
	Bias       float32
}

// A Candidate is a token with the model's own log-probability for it, before adjustments, temperature and filters.
type Candidate struct {
	ID      int32
	Logprob float32
}

// A Choice answers an [Output].
type Choice struct {
	Candidate             // the token drawn
	Top       []Candidate // best first, ties by the lower id
	Score     float32     // the log-probability of [Output.Score]
	Rank      int32       // of [Output.Score]: 1 plus the number of more likely tokens
	// NonFinite says that the logits held a NaN or an infinity. ID is then 0, and the other fields mean nothing.
	NonFinite bool
}

// Check reports why an executor with these limits, pools and vocabulary cannot run the batch. Back ends call it
// first, since a kernel given a bad index would harm other sequences. sampled is the latest count of outputs above 0.
func (b *Batch) Check(limits Limits, pools Pools, vocabulary, sampled int) error {
	switch {
	case len(b.Tokens) == 0 && len(b.Copies) == 0:
		return errors.New("the batch has no tokens")
	case len(b.Tokens) > limits.Tokens || len(b.Sequences) > limits.Sequences || len(b.Outputs) > limits.Outputs:
		return fmt.Errorf("a batch of %d tokens, %d sequences and %d outputs is past the limits of %d, %d and %d",
			len(b.Tokens), len(b.Sequences), len(b.Outputs), limits.Tokens, limits.Sequences, limits.Outputs)
	}
	for i, c := range b.Copies {
		if err := c.check(pools); err != nil {
			return fmt.Errorf("copy %d: %w", i, err)
		}
	}
	for _, id := range b.Tokens {
		if int(id) >= vocabulary || int(^id) >= sampled {
			return fmt.Errorf("token %d is neither among the %d of the vocabulary nor an output of the previous step", id, vocabulary)
		}
	}
	tokens := 0
	for i := range b.Sequences {
		if err := b.Sequences[i].check(limits.Context, pools.Pages); err != nil {
			return fmt.Errorf("sequence %d: %w", i, err)
		}
		tokens += b.Sequences[i].Count
	}
	if tokens != len(b.Tokens) {
		return fmt.Errorf("the sequences cover %d tokens, but the batch has %d", tokens, len(b.Tokens))
	}
	previous := -1
	for i := range b.Outputs {
		output := &b.Outputs[i]
		if output.Token <= previous || output.Token >= tokens {
			return fmt.Errorf("output %d names token %d, which is out of order or outside the batch", i, output.Token)
		}
		if err := output.check(vocabulary); err != nil {
			return fmt.Errorf("output %d: %w", i, err)
		}
		previous = output.Token
	}
	return nil
}

func (s *Sequence) check(context, pages int) error {
	end := s.Position + s.Count
	if s.Position < 0 || s.Count < 1 || end > context {
		return fmt.Errorf("positions %d to %d are outside the context of %d", s.Position, end-1, context)
	}
	if len(s.Pages) < program.PagesFor(end) {
		return fmt.Errorf("%d positions need %d pages, but the table has %d", end, program.PagesFor(end), len(s.Pages))
	}
	for _, page := range s.Pages[:program.PagesFor(end)] {
		if page < 0 || int(page) >= pages {
			return fmt.Errorf("page %d is outside the cache of %d pages", page, pages)
		}
	}
	return nil
}

func (o *Output) check(vocabulary int) error {
	if o.Top < 0 || o.Top > min(MaxTop, vocabulary) {
		return fmt.Errorf("%d alternatives are asked for, and the most is %d", o.Top, min(MaxTop, vocabulary))
	}
	if o.Scored && (o.Score < 0 || int(o.Score) >= vocabulary) {
		return fmt.Errorf("the scored token %d is outside the vocabulary of %d", o.Score, vocabulary)
	}
	if len(o.Adjustments) > vocabulary {
		return fmt.Errorf("%d adjustments are more than the vocabulary's %d tokens", len(o.Adjustments), vocabulary)
	}
	if o.Allowed != nil && len(o.Allowed) != (vocabulary+31)/32 {
		return fmt.Errorf("a mask of %d words does not fit the vocabulary of %d", len(o.Allowed), vocabulary)
	}
	for _, adjustment := range o.Adjustments {
		if adjustment.ID < 0 || int(adjustment.ID) >= vocabulary {
			return fmt.Errorf("the adjusted token %d is outside the vocabulary of %d", adjustment.ID, vocabulary)
		}
	}
	return nil
}

// Drafts reports whether the batch runs the draft stage.
func (b *Batch) Drafts() bool { return len(b.Hidden) > 0 }

// CheckHidden reports why the batch cannot run on an executor that holds this many hidden rows.
func (b *Batch) CheckHidden(held int) error {
	if b.Drafts() && len(b.Hidden) != len(b.Tokens) {
		return fmt.Errorf("a draft step of %d tokens names %d hidden rows", len(b.Tokens), len(b.Hidden))
	}
	for _, row := range b.Hidden {
		if row < 0 || int(row) >= held {
			return fmt.Errorf("hidden row %d is not among the %d that the last step saved", row, held)
		}
	}
	return nil
}
