package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/lucid/lucid/internal/pico"
)

// serveAsHub makes a folder the repository acme/model of a hub that refuses to send any file's weights.
func serveAsHub(t *testing.T, folder string) (cache string) {
	commit := strings.Repeat("1", 40)
	entries, err := os.ReadDir(folder)
	if err != nil {
		t.Fatal(err)
	}
	routes := http.NewServeMux()
	var listing []map[string]any
	for _, entry := range entries {
		data, err := os.ReadFile(filepath.Join(folder, entry.Name()))
		if err != nil {
			t.Fatal(err)
		}
		listing = append(listing, map[string]any{"type": "file", "path": entry.Name(), "size": len(data), "oid": fmt.Sprintf("%x", sha256.Sum256(data))})
		routes.HandleFunc("/acme/model/resolve/"+commit+"/"+entry.Name(), func(w http.ResponseWriter, r *http.Request) {
			var from, to int
			if _, err := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &from, &to); err != nil || to-from > 1<<18 {
				t.Errorf("%s was asked for with the range %q", entry.Name(), r.Header.Get("Range"))
			}
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
		})
	}
	for path, answer := range map[string]any{"revision/main": map[string]string{"sha": commit}, "tree/" + commit: listing} {
		routes.HandleFunc("/api/models/acme/model/"+path, func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(answer) })
	}
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	cache = t.TempDir()
	for variable, value := range map[string]string{"HF_ENDPOINT": server.URL, "HF_HUB_CACHE": cache, "HF_HOME": cache, "HF_TOKEN": "", "HF_HUB_OFFLINE": ""} {
		t.Setenv(variable, value)
	}
	return cache
}

// smallLlama writes a safetensors model of one layer, in a folder with a space in its name.
func smallLlama(t *testing.T) string {
	const width, rows, layer = 256, 512, "model.layers.0."
	shapes := map[string][]int{
		"model.embed_tokens": {rows, width}, "model.norm": {width}, layer + "input_layernorm": {width}, layer + "post_attention_layernorm": {width},
	}
	for _, name := range []string{"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"} {
		shapes[layer+name+"_proj"] = []int{width, width}
	}
	entries, size := map[string]any{}, 0
	for name, shape := range shapes {
		start := size
		size += 2 * shape[0] * map[int]int{1: 1, 2: width}[len(shape)]
		entries[name+".weight"] = map[string]any{"dtype": "BF16", "shape": shape, "data_offsets": []int{start, size}}
	}
	header, err := json.Marshal(entries)
	folder := filepath.Join(t.TempDir(), "a model")
	if err := errors.Join(err, os.CopyFS(folder, fstest.MapFS{
		"model.safetensors": {Data: slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, make([]byte, size))},
		"tokenizer.json": {Data: []byte(`{"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
			"model": {"type": "BPE", "merges": [], "vocab": {"a": 0, "z": 511}}}`)},
		"config.json": {Data: []byte(`{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 256, "intermediate_size": 256,
			"num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 512, "max_position_embeddings": 128, "tie_word_embeddings": true,
			"rms_norm_eps": 1e-5, "rope_theta": 10000}`)},
	})); err != nil {
		t.Fatal(err)
	}
	return folder
}

func TestRemoteModelsAreDescribedFromTheirHeaders(t *testing.T) {
	for _, folder := range []string{pico.Dir(), smallLlama(t)} {
		cache := serveAsHub(t, folder)
		describe := func(model string) (inspection, planReport) {
			found := parse[inspection](t, succeed(t, "inspect", "--json", model).stdout)
			// The default tier follows the free memory, which changes between two plans.
			plan := parse[planReport](t, succeed(t, "plan", "--json", "--gpus", "1x8GiB", "--cache-ram", "1GiB", model).stdout)
			found.Name, plan.Model = "", ""
			for i := range found.Files {
				found.Files[i].Path = filepath.Base(found.Files[i].Path)
			}
			for i := range found.Tensors {
				found.Tensors[i].File = filepath.Base(found.Tensors[i].File)
			}
			return found, plan
		}
		want, wantPlan := describe(folder)
		if got, plan := describe("acme/model"); !reflect.DeepEqual(got, want) || !reflect.DeepEqual(plan, wantPlan) {
			t.Errorf("%s from the hub is\n%+v\n%+v\nand from disk\n%+v\n%+v", folder, got, plan, want, wantPlan)
		}
		if left, err := os.ReadDir(cache); err != nil || len(left) > 0 {
			t.Errorf("the cache has %v (%v)", left, err)
		}
	}
}

func TestOnlyPullMovesAModelToAnotherCommit(t *testing.T) {
	cache := serveAsHub(t, pico.Dir())
	folder, older := filepath.Join(cache, "models--acme--model"), strings.Repeat("2", 40)
	// The older commit has the hub's own files, so that there is nothing to download.
	files := fstest.MapFS{"refs/main": {Data: []byte(older)}}
	parts, _ := filepath.Glob(filepath.Join(pico.Dir(), "*.gguf"))
	for _, part := range parts {
		data, _ := os.ReadFile(part)
		files[fmt.Sprintf("blobs/%x", sha256.Sum256(data))] = &fstest.MapFile{Data: data}
		files["snapshots/"+older+"/"+filepath.Base(part)] = &fstest.MapFile{Data: data}
	}
	if err := os.CopyFS(folder, files); err != nil {
		t.Fatal(err)
	}
	run := []string{"run", "acme/model", "--device", "cpu", "-p", "a", "--max-tokens", "1"}
	wantAll(t, succeed(t, run...).stderr, older)
	newer := strings.TrimSpace(succeed(t, "pull", "acme/model").stdout)
	wantAll(t, newer, strings.Repeat("1", 40))
	wantAll(t, succeed(t, run...).stderr, strings.Repeat("1", 40))
	wantAll(t, succeed(t, append(run, "--revision", older)...).stderr, older)
}
