package modeltest

import (
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/verify/conformance"
)

// limits are the most error that a model may have in each implementation.
type limits struct{ reference, cpu, cuda, cudaFP8 float64 }

// The two rows that are no model: the NMSE of the worst operation.
const trueSizeRow, publishedShapesRow = "operations at true size", "operations at published shapes"

// limitTable bounds the mean absolute difference in log-probability from transformers. Each limit is up to about 1.5 times the most
// that was measured, over every kernel path and number of ranks. The tests log both: grep for "measured=".
func limitTable() map[string]limits {
	return map[string]limits{ // reference, cpu, cuda, cudaFP8
		"short":                {1e-5, 0.10, 0.045, 0.093},
		"long":                 {1e-4, 0.07, 0.04, 0.072},
		"long, top 32":         {4e-4, 0.125, 0.083, 0.125},
		"long, top 32, shared": {1e-4, 0.40, 0.26, 0.32},
		"deepseek2.gguf":       {1e-5, 0.09, 0.047, 0},
		"llama.gguf":           {1e-5, 0.07, 0.038, 0},
		"llama":                {1e-5, 0.0015, 0.028, 0},
		"SmolLM2":              {2e-5, 0.001, 0.10, 0}, // CUDA's is not yet measured

		// The reference is held to these models' logits instead.
		"glm-5.2":             {0, 0.0015, 0.027, 0},
		"glm-5.3-flash":       {0, 0.0005, 0.035, 0},
		"glm-5.3-flash-fp8":   {0, 0.0024, 0.085, 0},
		"glm-5.3-flash-nvfp4": {0, 0.016, 0.064, 0},
		"glm-5-fp8":           {0, 0.001, 0.036, 0},
		"glm-5-nvfp4":         {0, 0.03, 0.081, 0},
		"glm-4.7-flash":       {0, 0.0016, 0.035, 0},
		"glm4moe":             {0, 0.0008, 0.018, 0},
		"deepseek-v2-lite":    {0, 0.001, 0.023, 0},
		"deepseek-v2":         {0, 0.0015, 0.027, 0},
		"deepseek-v3":         {0, 0.0027, 0.056, 0},
		"deepseek-v3.2":       {0, 0.0012, 0.046, 0},
		"kimi-k2":             {0, 0.0012, 0.051, 0},
		"qwen2":               {0, 0.0015, 0.021, 0},
		"qwen3":               {0, 0.0009, 0.018, 0},
		"qwen3moe":            {0, 0.001, 0.092, 0},
		"qwen3.5":             {0, 0.00016, 0.022, 0},
		"qwen3.5-moe":         {0, 0.0015, 0.043, 0},
		"qwen3.5-fp8":         {0, 0.00015, 0.037, 0},
		"qwen3.5-nvfp4":       {0, 0.056, 0.035, 0},
		"llama3":              {0, 0.002, 0.03, 0},

		trueSizeRow:        {0, 2e-4, 5e-5, 0},
		publishedShapesRow: {0, 2.2e-4, 5e-4, 0}, // CUDA's is measured for only the two smallest: 3.3e-5
	}
}

// splitLimitTable replaces a row's limit on CUDA ranks that split the cache, and is set in the same way. They round each
// stripe's result, which in these models tips a near-tie between experts or positions, and so moves one token of 79 by up to
// 1.9. [TinyOperations] holds their arithmetic to the usual limits.
func splitLimitTable() map[string]float64 {
	return map[string]float64{"glm-5.2": 0.05, "glm-4.7-flash": 0.044, "deepseek-v2": 0.067, "deepseek-v3": 0.092}
}

// Unquantised marks a CPU back end that multiplies by float32 activations, where others round them to 8 bits.
func Unquantised(device backend.Backend) backend.Backend { return unquantised{device} }

type unquantised struct{ backend.Backend }

// unquantisedLimit is all that such a back end is allowed, whatever the model's types: its error is the 16-bit cache's.
const unquantisedLimit = 0.0027

// on returns the limit for a back end, with the options that [With] gives it.
func (l limits) on(device backend.Backend) float64 {
	if _, is := device.(unquantised); is {
		return min(l.cpu, unquantisedLimit)
	}
	switch options := optionsOf(device); {
	case device.Traits().Kind == backend.CPU:
		return l.cpu
	case options.FP8Cache:
		return l.cudaFP8
	case options.Offload != nil:
		return max(l.cpu, l.cuda)
	}
	return l.cuda
}

// within logs a figure, and fails the test if it is past its limit.
func within(t *testing.T, row string, measured, limit float64) {
	t.Helper()
	if conformance.LogFigure(t, "["+row+"]", measured, limit); !(measured <= limit) {
		t.Errorf("%s: the error is %.3g, and limitTable allows %.3g", row, measured, limit)
	}
}
