package engine

import (
	"fmt"
	"math"

	"github.com/lucid/lucid/internal/device"
)

// validate refuses whatever the executor would, since a step that fails takes every request with it.
func (r *Request) validate(context, vocabulary int) error {
	if len(r.Prompt) == 0 {
		return &InvalidError{"prompt", "it is empty, and the model needs at least one token to continue"}
	}
	if len(r.Prompt) > context || len(r.Prompt) == context && r.MaxTokens > 0 {
		return &PromptTooLongError{Prompt: len(r.Prompt), Context: context}
	}
	outside := func(field string, id int32) error {
		if id < 0 || int(id) >= vocabulary {
			return &InvalidError{field, fmt.Sprintf("token %d is outside the vocabulary, whose ids are 0 to %d", id, vocabulary-1)}
		}
		return nil
	}
	for _, id := range r.Prompt {
		if err := outside("prompt", id); err != nil {
			return err
		}
	}
	for id, bias := range r.Sampling.LogitBias {
		if err := outside("logit_bias", id); err != nil {
			return err
		}
		if err := checkRange("logit_bias", float64(bias), -largest, largest); err != nil {
			return err
		}
	}
	mostTop := float64(min(device.MaxTop, vocabulary))
	s := &r.Sampling
	for _, field := range []struct {
		name             string
		value, low, high float64
	}{
		{"max_tokens", float64(r.MaxTokens), 0, math.MaxInt64},
		{"top_logprobs", float64(r.TopLogprobs), 0, mostTop},
		{"prompt_logprobs", float64(r.PromptTopLogprobs), 0, mostTop},
		{"temperature", float64(s.Temperature), 0, largest},
		{"top_k", float64(s.TopK), 0, math.MaxInt64},
		{"top_p", float64(s.TopP), 0, 1},
		{"min_p", float64(s.MinP), 0, 1},
		{"presence_penalty", float64(s.PresencePenalty), -largest, largest},
		{"frequency_penalty", float64(s.FrequencyPenalty), -largest, largest},
		{"repetition_penalty", float64(s.RepetitionPenalty), 0, largest},
	} {
		if err := checkRange(field.name, field.value, field.low, field.high); err != nil {
			return err
		}
	}
	if s.RepetitionPenalty != 0 {
		return checkRange("repetition_penalty", float64(s.RepetitionPenalty), 1.0/largest, largest)
	}
	return nil
}

// largest bounds the settings that have no natural limit, so that adjusted logits stay finite.
const largest = 1e9

func checkRange(field string, value, low, high float64) error {
	if value >= low && value <= high { // false for NaN
		return nil
	}
	if high == math.MaxInt64 {
		return &InvalidError{field, fmt.Sprintf("%.7g must be at least %g", value, low)}
	}
	return &InvalidError{field, fmt.Sprintf("%.7g must be between %g and %g", value, low, high)}
}
