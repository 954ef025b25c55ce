package accuracy

import (
	"testing"

	"github.com/lucid/lucid/internal/reference"
)

func TestReferenceOnTinyModels(t *testing.T) {
	for _, trial := range tinyTrials(t) {
		t.Run(trial.name, trial.runReference)
	}
}

func TestReferenceOnPico(t *testing.T) {
	short, long := picoTrials(t)
	t.Run(short.name, short.runReference)
	for _, trial := range long {
		t.Run(trial.name, func(t *testing.T) {
			skipIfShort(t)
			trial.runReference(t)
		})
	}
}

func TestReferenceOnSmolLM2(t *testing.T) { smolLM2Trial(t).runReference(t) }

func (r trial) runReference(t *testing.T) {
	c := open(t, r.path, r.overrides...)
	logprobs := make([][]float64, len(r.texts))
	for i, text := range r.texts {
		logits, err := reference.Forward(c, text.IDs[:len(text.IDs)-1])
		must(t, err)
		for p, row := range logits {
			logprobs[i] = append(logprobs[i], reference.Logprob(row, text.IDs[p+1]))
		}
	}
	must(t, c.CheckOverrides())
	r.check(t, logprobs, r.referenceLimit)
}
