package checkpoint_test

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/hub"
	"github.com/lucid/lucid/internal/quant"
)

// transformers wrote this sharded model, through tools/goldens/formats.py.
const (
	llama       = "testdata/llama"
	secondShard = "model-00002-of-00002.safetensors"
	index       = "model.safetensors.index.json"
)

func TestTensorsHaveGGUFNamesAndOrder(t *testing.T) {
	var want map[string]struct {
		Shape  []int
		SHA256 string
	}
	check(json.Unmarshal(must(os.ReadFile(llama+".json")), &want))
	for _, name := range []string{"", secondShard, index, "config.json"} {
		c := open(t, filepath.Join(llama, name))
		equal(t, []any{c.Name, c.Format, c.HalfSplitRope, len(c.Parts)}, []any{"llama", "safetensors", true, 2})
		must(fs.Stat(c.Files, "config.json"))
		for name, entry := range want {
			tensor := must(c.Take(name, entry.Shape...))
			if tensor.Type != quant.BF16 || fmt.Sprintf("%x", sha256.Sum256(tensor.Data)) != entry.SHA256 {
				t.Errorf("%s has other data", name)
			}
		}
		check(c.CheckTensors())
	}
	wantError(t, errorOf(open(t, llama).Take("blk.0.attn_q.weight", 8, 8)), ".safetensors", "model.layers.0.self_attn.q_proj.weight", "[8 24]")
}

// origins reads numeric settings, and returns each as "value, origin, detail".
func origins(c *checkpoint.Checkpoint, want map[string]string) map[string]string {
	for key := range want {
		if _, err := c.Float(key); err != nil {
			must(c.Ints(key))
		}
	}
	got := map[string]string{}
	for _, s := range c.Settings() {
		got[s.Key] = fmt.Sprintf("%s, %s, %s", s.Text(), s.Origin, s.Detail)
	}
	return got
}

func TestConfigBecomesGGUFSettings(t *testing.T) {
	want := map[string]string{
		"llama.block_count":                      "2, config, config.json: num_hidden_layers",
		"llama.context_length":                   "96, config, config.json: max_position_embeddings",
		"llama.embedding_length":                 "8, config, config.json: hidden_size",
		"llama.feed_forward_length":              "12, config, config.json: intermediate_size",
		"llama.vocab_size":                       "20, config, config.json: vocab_size",
		"llama.attention.head_count":             "4, config, config.json: num_attention_heads",
		"llama.attention.head_count_kv":          "1, config, config.json: num_key_value_heads",
		"llama.attention.key_length":             "6, config, config.json: head_dim",
		"llama.attention.value_length":           "6, config, config.json: head_dim",
		"llama.rope.dimension_count":             "6, config, config.json: head_dim",
		"llama.attention.layer_norm_rms_epsilon": "1e-05, config, config.json: rms_norm_eps",
		"llama.rope.freq_base":                   "50000, config, config.json: rope_parameters.rope_theta",
		"general.sampling.temp":                  "0.6, config, generation_config.json: temperature",
		"general.sampling.top_p":                 "0.9, config, generation_config.json: top_p",
		"general.sampling.top_k":                 "7, config, generation_config.json: top_k",
		"tokenizer.ggml.bos_token_id":            "1, config, generation_config.json: bos_token_id",
		"tokenizer.ggml.eos_token_id":            "5, config, generation_config.json: eos_token_id",
		checkpoint.KeyStopTokens:                 "[5,3,2], config, generation_config.json and config.json: eos_token_id",
	}
	c := open(t, llama)
	equal(t, origins(c, want), want)
	equal(t, must(c.String("general.architecture")), "llama")
}

// editedLlama copies the model, and sets the given fields of its config.json.
func editedLlama(t *testing.T, fields string) string {
	dir := t.TempDir()
	check(os.CopyFS(dir, os.DirFS(llama)))
	var config map[string]any
	check(json.Unmarshal(must(os.ReadFile(llama+"/config.json")), &config))
	check(json.Unmarshal([]byte("{"+fields+"}"), &config))
	write(filepath.Join(dir, "config.json"), string(must(json.Marshal(config))))
	return dir
}

func TestAnOlderConfigGetsTransformersDefaults(t *testing.T) {
	dir := editedLlama(t, `"head_dim":null, "num_key_value_heads":null, "rope_parameters":null, "rope_scaling":null, "rope_theta":100000,
		"sliding_window":4096, "use_sliding_window":false`)
	check(os.Remove(filepath.Join(dir, "generation_config.json")))
	want := map[string]string{
		"llama.attention.head_count_kv": "4, default, config.json has no num_key_value_heads, and this is transformers' default",
		"llama.attention.key_length":    "2, derived, config.json: hidden_size / num_attention_heads",
		"llama.rope.freq_base":          "100000, config, config.json: rope_theta",
		checkpoint.KeyStopTokens:        "[2], config, config.json: eos_token_id",
	}
	equal(t, origins(open(t, dir), want), want)
}

func TestOtherMathsIsRefusedByName(t *testing.T) {
	for fields, want := range map[string]string{
		`"model_type":"qwen3"`:                               `model_type is "qwen3"`,
		`"architectures":["LlamaForSequenceClassification"]`: "LlamaForSequenceClassification",
		`"auto_map":{"AutoModelForCausalLM":"own.Model"}`:    "own.Model",
		`"rope_scaling":{"rope_type":"llama3","factor":8}`:   `rope_scaling.rope_type is "llama3"`,
		`"rope_scaling":{"type":"linear","factor":2}`:        `rope_scaling.type is "linear"`,
		`"rope_parameters":{"rope_type":"yarn"}`:             `rope_parameters.rope_type is "yarn"`,
		`"partial_rotary_factor":0.5`:                        "partial_rotary_factor is 0.5",
		`"rope_interleaved":true`:                            "rope_interleaved is true",
		`"attention_bias":true`:                              "attention_bias is true",
		`"mlp_bias":{}`:                                      "mlp_bias is {}",
		`"sliding_window":4096`:                              "sliding_window is 4096",
		`"layer_types":["full_attention","sliding"]`:         "layer_types",
		`"hidden_act":"gelu"`:                                `hidden_act is "gelu"`,
		`"quantization_config":{"quant_method":"awq"}`:       "awq",
		`"num_attention_heads":0`:                            "num_attention_heads is missing or not a positive",
		`"hidden_size":"8"`:                                  "hidden_size is missing or not a positive",
		`"eos_token_id":["end"]`:                             "eos_token_id is neither",
	} {
		refused(t, editedLlama(t, fields), "config.json", want)
	}
}

func TestABadFolderIsNamedWithItsCure(t *testing.T) {
	shard := string(must(os.ReadFile(filepath.Join(llama, secondShard))))
	const absent = "(absent)"
	for _, test := range []struct{ file, content, want string }{
		{secondShard, absent, "missing 1 of the model's 2 parts"},
		{secondShard, shard[:len(shard)-100], fmt.Sprintf("expected %d bytes but found %d", len(shard), len(shard)-100)},
		{secondShard, lfsPointer, "LFS pointer"},
		{secondShard, strings.Replace(shard, `"BF16"`, `"I16" `, 1), "dtype I16"},
		{secondShard, strings.Replace(shard, "model.norm", "model.nor_", 1), `lacks tensor "model.norm.weight"`},
		{index, absent, "finish the download"},
		{"config.json", absent, "is missing"},
		{"config.json", "<html>", "web page"},
		{"generation_config.json", `{"temperature":`, "not a JSON object"},
	} {
		dir := editedLlama(t, "")
		if write(filepath.Join(dir, test.file), test.content); test.content == absent {
			check(os.Remove(filepath.Join(dir, test.file)))
		}
		refused(t, dir, test.file, test.want)
	}
}

// withTensors gives the model one file of weights, with one number under each name.
func withTensors(dir string, names ...string) string {
	header := map[string]any{}
	for i, name := range names {
		header[name] = map[string]any{"dtype": "F32", "shape": []int{1}, "data_offsets": []int{4 * i, 4*i + 4}}
	}
	text := must(json.Marshal(header))
	write(filepath.Join(dir, "model.safetensors"), string(binary.LittleEndian.AppendUint64(nil, uint64(len(text))))+string(text)+
		string(make([]byte, 4*len(names))))
	return dir
}

func TestTiedEmbeddingsLeaveNoHead(t *testing.T) {
	for _, saved := range []string{"model.embed_tokens.weight", "lm_head.weight"} {
		c := open(t, withTensors(editedLlama(t, `"tie_word_embeddings":true`), saved))
		equal(t, []bool{c.HasTensor("token_embd.weight"), c.HasTensor("output.weight")}, []bool{true, false})
	}
	refused(t, withTensors(editedLlama(t, ""), "model.embed_tokens.weight"), "tie_word_embeddings", "lm_head.weight")
}

func TestForeignTensorsStayUnaccounted(t *testing.T) {
	c := open(t, withTensors(editedLlama(t, ""), "lm_head.weight", "model.layers.0.self_attn.rotary_emb.inv_freq",
		"model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.q_norm.weight"))
	must(c.Take("output.weight", 1))
	wantError(t, c.CheckTensors(), "tensor blk.0.attn_q.bias (model.layers.0.self_attn.q_proj.bias), model.layers.0.self_attn.q_norm.weight, and")
}

func TestHuggingFaceCacheOpensThroughItsLinks(t *testing.T) {
	repository := filepath.Join(t.TempDir(), "models--owner--Tiny-Llama")
	snapshot := filepath.Join(repository, "snapshots", "12fd25f")
	check(os.MkdirAll(snapshot, 0o700))
	check(os.Mkdir(filepath.Join(repository, "blobs"), 0o700))
	for i, entry := range must(os.ReadDir(llama)) {
		blob := filepath.Join("blobs", fmt.Sprint(i))
		write(filepath.Join(repository, blob), string(must(os.ReadFile(filepath.Join(llama, entry.Name())))))
		symlink(t, filepath.Join("..", "..", blob), filepath.Join(snapshot, entry.Name()))
	}
	for _, path := range []string{snapshot, filepath.Join(snapshot, secondShard)} {
		c := open(t, path)
		equal(t, []any{c.Name, len(c.Tensors())}, []any{"Tiny-Llama", 21})
	}
}

func TestSmolLM2Opens(t *testing.T) {
	if os.Getenv("LUCID_TEST_DOWNLOADS") != "1" {
		t.Skip("it downloads 270 MB; set LUCID_TEST_DOWNLOADS=1")
	}
	c := open(t, must(hub.Resolve(t.Context(), "HuggingFaceTB/SmolLM2-135M-Instruct", hub.Options{})))
	equal(t, []any{c.Name, len(c.Tensors()), c.HasTensor("output.weight")}, []any{"SmolLM2-135M-Instruct", 2 + 30*9, false})
	equal(t, []any{must(c.Float("llama.rope.freq_base")), must(c.Ints(checkpoint.KeyStopTokens))}, []any{1e5, []int{2}})
	must(c.Take("blk.29.attn_k.weight", 576, 3*64))
}
