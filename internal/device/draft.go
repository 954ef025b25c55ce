package device

import "fmt"

// Remember makes Norm(In) the executor's states, one for each current row, in place of the earlier ones. They last
// until the end of the next step, and carry the trunk's hidden rows to the draft stage.
type Remember struct {
	Site
	In   Buffer
	Norm *Norm
}

// Recall sets Out to EmbeddingNorm(Embedding) followed by StateNorm of the state that [Batch.States] names for the token.
type Recall struct {
	Site
	Embedding                Buffer
	EmbeddingNorm, StateNorm *Norm
	Out                      Buffer // twice as wide
}

// Drafts reports whether the batch runs the draft stage.
func (b *Batch) Drafts() bool { return len(b.States) > 0 }

// CheckStates reports why the batch cannot run on an executor that holds this many states.
func (b *Batch) CheckStates(held int) error {
	if b.Drafts() && len(b.States) != len(b.Tokens) {
		return fmt.Errorf("a draft step of %d tokens names %d states", len(b.Tokens), len(b.States))
	}
	for _, state := range b.States {
		if state < 0 || int(state) >= held {
			return fmt.Errorf("state %d is not among the %d that the last step left", state, held)
		}
	}
	return nil
}
