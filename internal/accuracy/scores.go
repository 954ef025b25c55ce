package accuracy

import (
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/pico"
)

// Tiny checks log-probabilities against transformers on small random models: a few with quantised weights in each way
// of running, and every architecture in every form briefly. It is quick even on portable code.
func Tiny(t *testing.T, backend device.Backend) {
	for _, trial := range tinyTrials(t) {
		t.Run(trial.name, func(t *testing.T) { trial.run(t, backend) })
	}
	architectures(t, backend)
}

// SmolLM2 checks log-probabilities against transformers on a published llama model. It needs LUCID_TEST_DOWNLOADS=1.
func SmolLM2(t *testing.T, backend device.Backend) { smolLM2Trial(t).run(t, backend) }

// PicoScores checks pico-glm5's log-probabilities against transformers, and that the long cases fail when attention
// ignores the indexer. -short leaves out the long cases.
func PicoScores(t *testing.T, backend device.Backend) {
	short, long := picoTrials(t)
	t.Run(short.name, func(t *testing.T) { short.run(t, backend) })
	for _, trial := range long {
		t.Run(trial.name, func(t *testing.T) {
			skipIfShort(t)
			trial.run(t, backend)
		})
	}
	t.Run("dense attention fails", func(t *testing.T) {
		skipIfShort(t)
		program := load(t, open(t, pico.Dir())).Program
		setSparse(program, false)
		// The long cases have one text, and differ only in the indexer's settings.
		logprobs := newRunner(t, backend, program, 1, long[0].context()).score(t, long[0].texts, chunk)
		for _, trial := range long {
			difference := trial.difference(logprobs)
			t.Logf("%s: mean absolute difference %.4f, limit %g", trial.name, difference, trial.backendLimit)
			if difference <= trial.backendLimit {
				t.Errorf("%s passes with dense attention, so it says nothing of the indexer", trial.name)
			}
		}
	})
}

// PicoScoresBriefly is [PicoScores] for a back end whose steps are slow. Each case is scored once: a long one as a
// prompt and then, for its last tokens, one at a time.
func PicoScoresBriefly(t *testing.T, backend device.Backend) {
	const decoded = 32
	short, long := picoTrials(t)
	t.Run(short.name, func(t *testing.T) {
		r := newRunner(t, backend, load(t, open(t, short.path)).Program, len(short.texts), short.context())
		short.check(t, r.scoreTogether(t, short.texts, 2), short.backendLimit)
	})
	for _, trial := range long {
		t.Run(trial.name, func(t *testing.T) {
			skipIfShort(t)
			r := newRunner(t, backend, load(t, open(t, trial.path, trial.overrides...)).Program, 1, trial.context())
			prompt := trial.texts[0].IDs[:trial.context()-decoded]
			logprobs := slices.Concat(r.score(t, []text{{IDs: prompt}}, chunk)[0], r.scoreFrom(t, trial.texts, len(prompt)-1, 1)[0])
			trial.check(t, [][]float64{logprobs}, trial.backendLimit)
		})
	}
}

// PicoAnswers checks that pico-glm5's greedy answers are exactly those of transformers.
func PicoAnswers(t *testing.T, backend device.Backend) {
	checkAnswers(t, backend, pico.Expected().Answers)
}

// PicoAnswer is [PicoAnswers] for the one answer with the given name, for a back end whose steps are very slow.
func PicoAnswer(t *testing.T, backend device.Backend, name string) {
	answers := pico.Expected().Answers
	index := slices.IndexFunc(answers, func(a pico.Answer) bool { return a.Name == name })
	checkAnswers(t, backend, answers[index:index+1])
}

func checkAnswers(t *testing.T, backend device.Backend, answers []pico.Answer) {
	m := load(t, open(t, pico.Dir()))
	r := newRunner(t, backend, m.Program, 1, m.Config.ContextLength)
	right := 0
	for _, answer := range answers {
		if ids := r.continuation(t, answer.PromptIDs, len(answer.OutputIDs)); slices.Equal(ids, answer.OutputIDs) {
			right++
		} else {
			t.Errorf("%s: got %v, want %v, which is %q", answer.Name, ids, answer.OutputIDs, answer.Output)
		}
	}
	t.Logf("%d of %d answers are exact", right, len(answers))
}

// run scores the texts in each of the ways for which a back end may have different kernels.
func (r trial) run(t *testing.T, backend device.Backend) {
	runner := newRunner(t, backend, load(t, open(t, r.path, r.overrides...)).Program, len(r.texts), r.context())
	t.Run("prompt", func(t *testing.T) { r.check(t, runner.score(t, r.texts, chunk), r.backendLimit) })
	// The next ways would find the right rows in the cache even if they wrote none, so the pages change places.
	runner.reversePages()
	t.Run("token by token", func(t *testing.T) { r.check(t, runner.score(t, r.texts, 1), r.backendLimit) })
	if len(r.texts) > 1 {
		runner.reversePages()
		t.Run("side by side", func(t *testing.T) { r.check(t, runner.scoreTogether(t, r.texts, 1), r.backendLimit) })
	}
}

func (r trial) context() (longest int) {
	for _, text := range r.texts {
		longest = max(longest, len(text.IDs))
	}
	return longest
}
