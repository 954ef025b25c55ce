package modeltest

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/backend"
)

// A Fixture is one form of a tiny random model, with a tokenizer and a chat template. The forms of a model have the
// same weights. tools/goldens/architectures.py makes them.
type Fixture struct {
	Name string // such as "qwen3/model.gguf" or "qwen3/safetensors"
	Path string

	text
	every  int       // the last of each run of this many positions has its logits here
	logits []float32 // as transformers computes them
}

// Fixtures unpacks the named models, or all of them, and returns each of their forms.
func Fixtures(t *testing.T, models ...string) (fixtures []Fixture) {
	t.Helper()
	const folder = "testdata/architectures"
	if models == nil {
		entries, err := testdata.ReadDir(folder)
		must(t, err)
		for _, entry := range entries {
			models = append(models, strings.TrimSuffix(entry.Name(), ".zip"))
		}
	}
	for _, model := range models {
		data, err := testdata.ReadFile(path.Join(folder, model+".zip"))
		must(t, err)
		archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
		must(t, err)
		fixtures = append(fixtures, unpack(t, model, archive)...)
	}
	return fixtures
}

func unpack(t *testing.T, model string, archive fs.FS) (forms []Fixture) {
	var expected struct {
		text
		Every int `json:"every"`
	}
	data, err := fs.ReadFile(archive, "expected.json")
	must(t, err)
	must(t, json.Unmarshal(data, &expected))
	data, err = fs.ReadFile(archive, "logits.f32")
	must(t, err)
	logits := make([]float32, len(data)/4)
	_, err = binary.Decode(data, binary.LittleEndian, logits)
	must(t, err)

	folder := filepath.Join(t.TempDir(), "a path with spaces")
	must(t, os.CopyFS(folder, archive))
	entries, err := os.ReadDir(folder)
	must(t, err)
	for _, entry := range entries {
		if name := entry.Name(); entry.IsDir() || path.Ext(name) == ".gguf" && !strings.HasPrefix(name, "mtp-") {
			forms = append(forms, Fixture{model + "/" + name, filepath.Join(folder, name), expected.text, expected.Every, logits})
		}
	}
	return forms
}

func (f Fixture) golden() golden {
	return golden{f.Name, path.Dir(f.Name), f.Path, nil, []text{f.text}}
}

// architectures scores each fixture's text as a prompt, and its last tokens one at a time.
func architectures(t *testing.T, device backend.Backend) {
	const decoded = 6
	const medianFactor, mostMedian = 2, 0.1 // The median of so few varies more than the mean of all.
	for _, fixture := range Fixtures(t) {
		t.Run(fixture.Name, func(t *testing.T) {
			golden := fixture.golden()
			r := newRunner(t, device, load(t, open(t, golden.path)).Program, 1, golden.context())
			prompt := fixture.IDs[:len(fixture.IDs)-decoded]
			first, last := r.score(t, []text{{IDs: prompt}}, chunk)[0], r.scoreFrom(t, golden.texts, len(prompt)-1, 1)[0]
			limit := golden.limits().on(device)
			if _, split := device.(splitting); split && device.Traits().Kind != backend.CPU {
				limit = max(limit, splitLimitTable()[golden.row])
			}
			golden.check(t, [][]float64{slices.Concat(first, last)}, limit)
			// So few would hardly move that mean, and one near-tie between experts would decide their own.
			for i, want := range fixture.Logprobs[len(first):] {
				last[i] = math.Abs(last[i] - want)
			}
			slices.Sort(last)
			within(t, golden.row+", decoded", last[decoded/2], min(medianFactor*limit, mostMedian))
		})
	}
}
