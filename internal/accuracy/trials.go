package accuracy

import (
	"embed"
	"encoding/json"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/hub"
	"github.com/lucid/lucid/internal/pico"
)

// testdata is embedded because the suites run from other packages' folders. architectures.py, tiny_models.py and
// smollm2.py in tools/goldens write it.
//
//go:embed testdata
var testdata embed.FS

// The limits on pico-glm5's short texts, which serve for the other models too.
const referenceLimit, backendLimit = 0.001, 0.10

// A trial is a model with texts whose log-probabilities transformers has computed.
type trial struct {
	name      string
	path      string
	overrides []string
	texts     []text
	// The most that the mean absolute difference over all the texts may be.
	referenceLimit, backendLimit float64
}

type text struct {
	Name     string    `json:"name"`
	IDs      []int32   `json:"ids"`
	Logprobs []float64 `json:"logprobs"` // of IDs[1:]
}

// difference returns the mean absolute difference from the expected log-probabilities.
func (r trial) difference(logprobs [][]float64) float64 {
	sum, count := 0.0, 0
	for i, text := range r.texts {
		for j, want := range text.Logprobs {
			sum += math.Abs(logprobs[i][j] - want)
			count++
		}
	}
	return sum / float64(count)
}

func (r trial) check(t *testing.T, logprobs [][]float64, limit float64) {
	t.Helper()
	difference := r.difference(logprobs)
	t.Logf("mean absolute difference in log-probability %.6f, limit %g", difference, limit)
	if !(difference <= limit) {
		t.Error("the log-probabilities are too far from those of transformers")
	}
}

func open(t *testing.T, path string, overrides ...string) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(path)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	must(t, c.Override(overrides...))
	return c
}

// picoTrials returns the short texts as one trial, and a trial for each setting under which the long text is scored.
func picoTrials(t *testing.T) (short trial, long []trial) {
	limits := map[string][2]float64{
		"long":                 {0.001, 0.11},
		"long, top 32":         {0.005, 0.16},
		"long, top 32, shared": {0.02, 0.45},
	}
	short = trial{name: "short", path: pico.Dir(), referenceLimit: referenceLimit, backendLimit: backendLimit}
	for _, score := range pico.Expected().Scores {
		scored := text{score.Name, score.IDs, score.Logprobs}
		if strings.HasPrefix(score.Name, "short") {
			short.texts = append(short.texts, scored)
			continue
		}
		limit, ok := limits[score.Name]
		if !ok {
			t.Fatalf("the score case %q has no limits", score.Name)
		}
		long = append(long, trial{score.Name, pico.Dir(), picoOverrides(score.Overrides), []text{scored}, limit[0], limit[1]})
	}
	return short, long
}

func picoOverrides(given pico.Overrides) (overrides []string) {
	if given.IndexTopK != 0 {
		overrides = append(overrides, fmt.Sprint("glm-dsa.attention.indexer.top_k=", given.IndexTopK))
	}
	if given.IndexerTypes != nil {
		var full []string
		for _, kind := range given.IndexerTypes {
			full = append(full, strconv.FormatBool(kind == "full"))
		}
		overrides = append(overrides, "glm-dsa.attention.indexer.types="+strings.Join(full, ","))
	}
	return overrides
}

// tinyTrials returns a trial for each tiny model, whose file or folder has the name of its text.
func tinyTrials(t *testing.T) (trials []trial) {
	files, err := fs.Sub(testdata, "testdata")
	must(t, err)
	folder := t.TempDir()
	must(t, os.CopyFS(folder, files))
	for _, scored := range readTexts(t, "tiny.json") {
		trials = append(trials, trial{scored.Name, filepath.Join(folder, scored.Name), nil, []text{scored}, referenceLimit, backendLimit})
	}
	return trials
}

func smolLM2Trial(t *testing.T) trial {
	const name = "HuggingFaceTB/SmolLM2-135M-Instruct"
	if os.Getenv("LUCID_TEST_DOWNLOADS") != "1" {
		t.Skipf("set LUCID_TEST_DOWNLOADS=1 to download %s (270 MB)", name)
	}
	path, err := hub.Resolve(t.Context(), name, hub.Options{})
	must(t, err)
	return trial{name, path, nil, readTexts(t, "smollm2.json"), referenceLimit, backendLimit}
}

func readTexts(t *testing.T, name string) (texts []text) {
	data, err := testdata.ReadFile("testdata/" + name)
	must(t, err)
	must(t, json.Unmarshal(data, &texts))
	return texts
}
