package reference

import (
	"slices"

	"github.com/lucid/lucid/internal/program"
)

type loadHidden struct{ *program.LoadHidden }

func (loadHidden) Traits() Traits                 { return Traits{LoadsHidden: true} }
func (loadHidden) Slice([]program.Row) program.Op { return nil }

func (op loadHidden) Compute(in *Inputs) []Result {
	out := normalised(op.EmbeddingNorm, in.read(0))
	for t, token := range in.Tokens {
		out[t] = slices.Concat(out[t], normalised(op.StateNorm, Rows{token.Hidden})[0])[op.Columns.Start:op.Columns.End]
	}
	return []Result{{Rows: narrow(out)}}
}
