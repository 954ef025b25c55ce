package modeltest

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// SplitCache returns ranks that split the cache of everything they compile so many ways, or as nearly as the model allows.
func SplitCache(ranks backend.Backend, degree int) backend.Backend { return splitting{ranks, degree} }

type splitting struct {
	backend.Backend
	degree int
}

func (s splitting) Compile(prog *program.Program, options backend.Options) (backend.Executor, error) {
	return s.Backend.Compile(prog.WithCacheDegree(prog.LargestCacheDegree(s.Traits().Ranks, s.degree)), options)
}

// scoreLevels is the number of tokens of [levelProgram].
const scoreLevels = 64

// levelProgram selects by scores that depend only on a position's token, and rise with its id by more than any rounding.
func levelProgram(topK, ratio int) (*program.Program, *program.Select) {
	const dim, heads = 128, 2
	p := &program.Program{Vocabulary: scoreLevels}
	embed := func(width int, value func(level, i int) float64) program.Buffer {
		table, out := &program.Matrix{Name: "levels", Type: quant.F32, Cols: width, Rows: scoreLevels, Stack: 1}, p.NewBuffer(width)
		for i := range scoreLevels * width {
			table.Data = binary.LittleEndian.AppendUint32(table.Data, math.Float32bits(float32(value(i/width, i%width))))
		}
		p.Add(&program.Embed{Table: table, Out: out})
		return out
	}
	along, across := func(i int) float64 { return float64(1 - i%2*2) }, func(i int) float64 { return float64(1 - i/2%2*2) }
	op := &program.Select{
		Query:       embed(heads*dim, func(_, i int) float64 { return along(i) }),
		HeadWeights: embed(heads, func(_, _ int) float64 { return 1 }),
		Key: embed(dim, func(level, i int) float64 {
			cosine := float64(level+1) / scoreLevels
			return cosine*along(i) + math.Sqrt(1-cosine*cosine)*across(i)
		}),
		KeyNorm: &program.LayerNorm{Weight: slices.Repeat([]float32{1}, dim), Bias: make([]float32, dim), Epsilon: 1e-6},
		Rope:    &program.Rope{Frequencies: make([]float64, 32)}, Heads: heads, Dim: dim, TopK: topK,
		Ratio: ratio, Out: p.NewBlockSelection(topK, ratio),
	}
	p.Add(op)
	return p, op
}

// ExactSelection plants scores, and checks the selection position by position at the end of a text of the given length:
// where one stripe of a cache split so many ways holds nearly all the winners, where all tie, and at random.
func ExactSelection(t *testing.T, device backend.Backend, degree, topK, length int) {
	ExactBlockSelection(t, device, degree, topK, 1, length)
}

// ExactBlockSelection is [ExactSelection] for blocks of ratio positions, each of which scores as its last token does.
func ExactBlockSelection(t *testing.T, device backend.Backend, degree, topK, ratio, length int) {
	random, favoured := rand.New(rand.NewPCG(1, 2)), program.Stripe{Index: min(degree, program.PageSize/ratio) - 1, Degree: degree, Ratio: ratio}
	for name, level := range map[string]func(position int) int32{
		"one stripe wins": func(position int) int32 {
			if favoured.Has(position/ratio) || position%997 == 0 {
				return scoreLevels/2 + random.Int32N(scoreLevels/2)
			}
			return random.Int32N(scoreLevels / 2)
		},
		"all tie":   func(int) int32 { return 7 },
		"rising":    func(position int) int32 { return int32(position * scoreLevels / length) },
		"at random": func(int) int32 { return random.Int32N(scoreLevels) },
	} {
		random = rand.New(rand.NewPCG(1, 2))
		text := make([]int32, length)
		for position := range text {
			text[position] = level(position)
		}
		t.Run(fmt.Sprint(name, " top ", topK, " of ", length), func(t *testing.T) { checkLevels(t, device, topK, ratio, text) })
	}
}

func checkLevels(t *testing.T, device backend.Backend, topK, ratio int, text []int32) {
	const mostTokens = 512
	prog, op := levelProgram(topK, ratio)
	executor, err := device.Compile(prog, backend.Options{Limits: backend.Limits{Tokens: mostTokens, Sequences: 1, Outputs: 1, Context: len(text)}})
	if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if err := executor.Close(); err != nil {
			t.Error(err)
		}
	}()
	sequence := backend.Sequence{Pages: make([]int32, program.PagesFor(len(text)))}
	for i := range sequence.Pages {
		sequence.Pages[i] = int32(len(sequence.Pages) - 1 - i)
	}
	ranked, keyed := make([]int32, len(text)/ratio), func(block int32) int32 { return (block+1)*int32(ratio) - 1 }
	for position := range ranked {
		ranked[position] = int32(position)
	}
	slices.SortStableFunc(ranked, func(a, b int32) int { return cmp.Compare(text[keyed(b)], text[keyed(a)]) })
	check := func(index int, taps backend.Taps) error {
		if prog.Ops[index] != op {
			return nil
		}
		for token, got := range taps.Selection(op.Out) {
			last := int32(sequence.Position + token)
			want := slices.DeleteFunc(slices.Clone(ranked), func(block int32) bool { return keyed(block) > last })
			if want = slices.Sorted(slices.Values(want[:min(topK, len(want))])); !slices.Equal(got, want) {
				return fmt.Errorf("in a step of %d tokens, position %d selects %d positions that are not the best %d", sequence.Count, last, len(got), len(want))
			}
		}
		return nil
	}
	checked := []int{67, 19, 9, 2, 1}
	for sequence.Position < len(text) {
		visit := func(int, backend.Taps) error { return nil }
		if sequence.Count = min(mostTokens, len(text)-sequence.Position-98); sequence.Count <= 0 {
			sequence.Count, checked, visit = checked[0], checked[1:], check
		}
		batch := &backend.Batch{Tokens: text[sequence.Position:][:sequence.Count], Sequences: []backend.Sequence{sequence}}
		if _, err := executor.Trace(batch, visit); err != nil {
			t.Fatalf("a step of %d tokens: %v", sequence.Count, err)
		}
		sequence.Position += sequence.Count
	}
}
