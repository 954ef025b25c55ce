package pico

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"fmt"
)

//go:embed expected.json
var expectedJSON []byte

// Expectations are what transformers computes in float32 from the model's dequantised weights.
type Expectations struct {
	Scores  []Score  `json:"scores"`
	Answers []Answer `json:"answers"`
}

// A Score holds the log-probabilities of a text that the model never saw.
type Score struct {
	Name      string    `json:"name"`
	Overrides Overrides `json:"overrides"`
	IDs       []int32   `json:"ids"`
	// Logprobs[i] is the log-probability of IDs[i+1].
	Logprobs []float64 `json:"logprobs"`
	// MTPMeanLogprob is the MTP layer's mean log-probability for IDs[2:]. Only the short cases have it.
	MTPMeanLogprob float64 `json:"mtp_mean_logprob"`
}

// Overrides are the settings that a [Score] changes. A zero field leaves the file's value.
type Overrides struct {
	IndexTopK    int      `json:"index_topk"`    // glm-dsa.attention.indexer.top_k
	IndexerTypes []string `json:"indexer_types"` // glm-dsa.attention.indexer.types: "full" or "shared" for each layer
}

// An Answer is a greedy output, which ends with the stop token where one came.
type Answer struct {
	Name string `json:"name"`
	// Messages and Tools are JSON arrays, left unparsed because the order of their keys shows in the prompt.
	// Messages is nil for a plain completion, and Tools is nil where there are none.
	Messages       json.RawMessage `json:"messages"`
	Tools          json.RawMessage `json:"tools"`
	EnableThinking bool            `json:"enable_thinking"`

	Prompt    string  `json:"prompt"`
	PromptIDs []int32 `json:"prompt_ids"`
	Output    string  `json:"output"`
	OutputIDs []int32 `json:"output_ids"`
	// Margin is the least by which a chosen token's logit leads the next best.
	Margin float64 `json:"margin"`
}

// Expected returns a fresh copy of the expected outputs.
func Expected() *Expectations {
	decoder := json.NewDecoder(bytes.NewReader(expectedJSON))
	decoder.DisallowUnknownFields()
	expected := new(Expectations)
	if err := decoder.Decode(expected); err != nil {
		panic(fmt.Errorf("pico: expected.json: %w", err))
	}
	for i := range expected.Answers {
		if answer := &expected.Answers[i]; string(answer.Tools) == "null" {
			answer.Tools = nil
		}
	}
	return expected
}

// Score returns the score case with the given name, and panics if there is none.
func (e *Expectations) Score(name string) Score {
	for _, score := range e.Scores {
		if score.Name == name {
			return score
		}
	}
	panic(fmt.Errorf("pico: no score case is named %q", name))
}

// Answer returns the answer with the given name, and panics if there is none.
func (e *Expectations) Answer(name string) Answer {
	for _, answer := range e.Answers {
		if answer.Name == name {
			return answer
		}
	}
	panic(fmt.Errorf("pico: no answer is named %q", name))
}
