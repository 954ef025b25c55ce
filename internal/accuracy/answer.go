package accuracy

import (
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/pico"
)

// PicoAnswer is [PicoAnswers] for the one answer with the given name, for a back end whose steps are very slow.
func PicoAnswer(t *testing.T, backend device.Backend, name string) {
	answers := pico.Expected().Answers
	answer := answers[slices.IndexFunc(answers, func(a pico.Answer) bool { return a.Name == name })]
	m := load(t, open(t, pico.Dir()))
	r := newRunner(t, backend, m.Program, 1, m.Config.ContextLength)
	if ids := r.continuation(t, answer.PromptIDs, len(answer.OutputIDs)); !slices.Equal(ids, answer.OutputIDs) {
		t.Errorf("got %v, want %v, which is %q", ids, answer.OutputIDs, answer.Output)
	}
}
