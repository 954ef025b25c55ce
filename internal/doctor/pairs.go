package doctor

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/model"
)

const (
	// pairTokens is the number of positions at which two ways of running a text are compared.
	pairTokens = 16
	// exactLimit is the most that a log-probability may differ by where the bits should be the same.
	exactLimit = 1e-3
	// roundedLimit is for the median difference elsewhere. Single ones are large where rounding flips a choice of expert.
	roundedLimit = 0.5
)

// A scorer runs texts through an executor, and returns for each token but the last the choice that follows it, with
// the next token's score.
type scorer struct {
	executor device.Executor
	limits   device.Limits
}

// A way says how a scorer cuts a text into steps.
type way struct {
	from  int // the first token to be scored; earlier ones are prefilled
	chunk int // tokens in a step from there on; 0 for as many as fit
	// prefill is the most tokens in a step before that; 0 for as many as fit.
	prefill int
	draw    bool // sample at a high temperature, with a seed for each position
	trace   bool // use Trace, which on a GPU replays no graph
	// crowd is the number of other sequences in those steps.
	crowd int
	// shift moves the text to other pages, so that it cannot live on what an earlier way cached.
	shift int
}

func (s scorer) room() int { return min(s.limits.Context, s.executor.Pages()*device.PageSize) }

func (s scorer) score(text []int32, w way) ([]device.Choice, error) {
	own := device.PagesFor(len(text) - 1)
	page := func(i int) int32 { return int32((i + w.shift) % s.executor.Pages()) }
	var pages []int32
	for i := range own {
		pages = append(pages, page(i))
	}
	var all []device.Choice
	for position := 0; position < len(text)-1; {
		var batch device.Batch
		count, scored := min(w.from-position, cmp.Or(w.prefill, s.limits.Tokens)), position >= w.from
		if scored {
			if count = min(len(text)-1-position, s.limits.Outputs); w.chunk > 0 {
				count = min(count, w.chunk)
			}
			for other := range w.crowd {
				batch.Tokens = append(batch.Tokens, text[(position+other*7)%len(text)])
				batch.Sequences = append(batch.Sequences, device.Sequence{Position: position - w.from, Count: 1, Pages: []int32{page(own + other)}})
				batch.Outputs = append(batch.Outputs, device.Output{Token: other})
			}
			for i := range count {
				output := device.Output{Token: w.crowd + i, Scored: true, Score: text[position+i+1]}
				if w.draw {
					output.Sampling = device.Sampling{Temperature: 2, TopP: 0.95, Seed: uint64(position + i)}
				}
				batch.Outputs = append(batch.Outputs, output)
			}
		}
		batch.Tokens = append(batch.Tokens, text[position:position+count]...)
		batch.Sequences = append(batch.Sequences, device.Sequence{Position: position, Count: count, Pages: pages})
		choices, err := s.step(&batch, w.trace)
		if err != nil {
			return nil, err
		}
		if position += count; scored {
			all = append(all, choices[w.crowd:]...)
		}
	}
	return all, nil
}

func (s scorer) step(batch *device.Batch, trace bool) ([]device.Choice, error) {
	if trace {
		return s.executor.Trace(batch, func(int, device.Taps) error { return nil })
	}
	if err := s.executor.Submit(batch); err != nil {
		return nil, err
	}
	return s.executor.Wait()
}

// scoresOf returns the log-probabilities of the scored tokens, with NaN where the logits were not finite.
func scoresOf(choices []device.Choice) []float64 {
	scores := make([]float64, len(choices))
	for i, choice := range choices {
		if scores[i] = float64(choice.Score); choice.NonFinite {
			scores[i] = math.NaN()
		}
	}
	return scores
}

// agree judges the log-probabilities that two ways gave the same tokens.
func agree(name, ways string, a, b []float64, exact bool, slack float64) Check {
	differences := make([]float64, len(a))
	for i := range a {
		if differences[i] = math.Abs(a[i] - b[i]); math.IsNaN(differences[i]) {
			return failure(name, Engine, Place{}, cureEngine, "%s: one of them gives logits that are not finite", ways)
		}
	}
	slices.Sort(differences)
	median, most := differences[len(a)/2], differences[len(a)-1]
	check := outcome(name, Pass, "%s: log-probabilities differ by %.2g in the median and %.2g at most", ways, median, most)
	if exact && most > exactLimit || median > roundedLimit*slack {
		return failure(name, Engine, Place{}, cureEngine, "%s", check.Detail)
	}
	return check
}

// A side is one way's results for a text, and the steps that gave them.
type side struct {
	choices []device.Choice
	tape    tape
}

func (e *exam) runSide(text []int32, w way) (side, error) {
	taping := &recorder{Executor: e.Executor}
	choices, err := scorer{taping, e.Config.Limits}.score(text, w)
	return side{choices, taping.tape}, err
}

// checkPairs runs one text in ways that must agree. These steps are submitted as in service, so they find what a
// trace cannot: faults of graphs, of the scheduler and of the prefix cache.
func (e *exam) checkPairs() {
	s := e.scorer()
	from := min(device.PageSize, s.room()-pairTokens-1)
	if from < 1 {
		e.add(outcome("pairs", Skip, "the context is too short"))
		return
	}
	text, shift := e.proseOf(from+pairTokens+1), 0
	run := func(name string, text []int32, w way) side {
		if e.failed() {
			return side{}
		}
		shift++
		w.from, w.shift = len(text)-pairTokens-1, shift
		result, err := e.runSide(text, w)
		if err != nil {
			e.add(failure(name, Engine, Place{}, cureEngine, "a step failed: %v", err))
		}
		return result
	}
	pair := func(name, ways string, a side, text []int32, w way) side {
		b := run(name, text, w)
		if !e.failed() {
			check := agree(name, ways, scoresOf(a.choices), scoresOf(b.choices), e.exact(), 1)
			// Rounding may change a draw, but not most of them.
			if other := otherDraws(a.choices, b.choices); check.Status == Pass && w.draw && w.trace && other > len(a.choices)/2 {
				check = failure(name, Engine, Place{Operation: "sample"}, cureEngine,
					"%s: the same seeds draw other tokens at %d of %d positions", ways, other, len(a.choices))
			}
			e.add(e.locate(check, b.tape, a.tape))
		}
		return b
	}
	prefill := run("pairs.repeat", text, way{})
	decode := pair("pairs.decode", "prefill and decode", prefill, text, way{chunk: 1, draw: true})
	const few = 3
	crowd := min(s.limits.Sequences-1, s.executor.Pages()-device.PagesFor(len(text)))
	if crowd > 0 {
		pair("pairs.batch", "alone and batched", decode, text, way{chunk: 1, crowd: min(few, crowd)})
	}
	if crowd > few && e.affords(4*pairTokens*crowd) { // whose tokens cost more than a prompt's
		pair("pairs.full_batch", fmt.Sprintf("alone and among %d others", crowd), decode, text, way{chunk: 1, crowd: crowd})
	}
	pair("pairs.graph", "submitted (on a GPU, as a graph) and traced", decode, text, way{chunk: 1, draw: true, trace: true})
	// A back end may have kernels for long steps alone, which a CPU has no time to run at their longest.
	// Experts in RAM go through the GPU only in a step with several tokens for each.
	const longestOnCPU, longestOffloaded = 3 * device.PageSize, 5 * device.PageSize
	step := min(s.limits.Tokens, s.room()-pairTokens-1)
	if e.Offloaded {
		step = min(step, longestOffloaded)
	} else if !e.onGPU() {
		step = min(step, longestOnCPU)
	}
	if !e.affords(2*step) && !e.failed() {
		e.add(outcome("pairs.long_step", Skip, "a text of %d tokens would take too long", step))
	} else if step > device.PageSize {
		long := e.proseOf(step + pairTokens + 1)
		pair("pairs.long_step", fmt.Sprintf("a prefill of %d tokens in one step and in steps of %d", step, device.PageSize),
			run("pairs.long_step", long, way{}), long, way{prefill: device.PageSize})
	}
	if topK := topKOf(e.Model); topK > 0 && !e.failed() {
		if length := topK + device.PageSize; length <= s.room() && e.affords(2*length) {
			long := e.proseOf(length)
			pair("pairs.selection", "prefill and decode past top-k", run("pairs.selection", long, way{}), long, way{chunk: 1})
		} else {
			e.add(outcome("pairs.selection", Skip, "a text of %d tokens does not fit in the context or would take too long", length))
		}
	}
	if !e.failed() {
		e.add(e.checkPrefixCache(text, prefill))
	}
}

func otherDraws(a, b []device.Choice) (count int) {
	for i := range a {
		if a[i].ID != b[i].ID {
			count++
		}
	}
	return count
}

func topKOf(m *model.Model) int {
	for _, op := range m.Program.Ops {
		if op, ok := op.(*device.Select); ok {
			return op.TopK
		}
	}
	return 0
}

// checkRepeat runs the same steps twice. No back end has a race or a float atomic, so a difference is the hardware's.
func (e *exam) checkRepeat() Check {
	const name = "hardware.repeat"
	if e.moving() {
		return outcome(name, Skip, "experts move between the GPU and the CPU, which round differently; --deterministic holds them still")
	}
	s := e.scorer()
	text := e.proseOf(min(2*pairTokens, s.room()))
	var runs [2][]device.Choice
	for i := range runs {
		var err error
		if runs[i], err = s.score(text, way{from: len(text) / 2, chunk: pairTokens / 2}); err != nil {
			e.broken = fmt.Errorf("a step failed: %w", err)
			return failure(name, Engine, Place{}, cureEngine, "%v", e.broken)
		}
	}
	for i, a := range runs[0] {
		if b := runs[1][i]; a.NonFinite != b.NonFinite || !a.NonFinite && a.Score != b.Score {
			return failure(name, Hardware, Place{Kernel: e.Backend.Name()}, "test the memory, undo any overclocking, and try another device",
				"the same steps, run twice, gave a token the log-probabilities %v and %v", a.Score, b.Score)
		}
	}
	return outcome(name, Pass, "the same steps, run twice, give the same bits")
}
