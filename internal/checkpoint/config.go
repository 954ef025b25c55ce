package checkpoint

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A config is one of the JSON files that describe a Hugging Face model.
type config struct {
	name, path string
	fields     map[string]any
}

// readConfig returns an empty config if there is no such file.
func (c *Checkpoint) readConfig(dir folder, name string) (config, error) {
	const maxBytes = 4 << 20
	parsed := config{name: name, path: dir.path(name)}
	if !dir.has(name) {
		return parsed, nil
	}
	data, err := c.load(dir, name)
	if err != nil {
		return parsed, err
	}
	if len(data) > maxBytes {
		return parsed, fmt.Errorf("%s: at %d bytes it is too large to be a configuration; download it again", parsed.path, len(data))
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&parsed.fields); err != nil {
		return parsed, fmt.Errorf("%s: it is not a JSON object (%w); correct it or download it again", parsed.path, err)
	}
	return parsed, nil
}

// field returns a field, such as "rope_parameters.rope_theta", or nil if it is absent or null.
// A number is an int if it is written as one, and otherwise a float64.
func (f config) field(path string) any {
	var value any = f.fields
	for name := range strings.SplitSeq(path, ".") {
		object, _ := value.(map[string]any)
		value = object[name]
	}
	return plainNumber(value)
}

func plainNumber(value any) any {
	if number, ok := value.(json.Number); ok {
		if whole, err := number.Int64(); err == nil {
			return int(whole)
		}
		if fraction, err := number.Float64(); err == nil {
			return fraction
		}
	}
	return value
}

// loadConfigs turns config.json and generation_config.json into settings. tied is tie_word_embeddings.
func (c *Checkpoint) loadConfigs(dir folder) (tied bool, err error) {
	model, err := c.readConfig(dir, configName)
	if err != nil {
		return false, err
	}
	if err := refuseUnimplemented(model); err != nil {
		return false, err
	}
	generation, err := c.readConfig(dir, generationConfigName)
	if err != nil {
		return false, err
	}
	if err := c.storeLlama(model); err != nil {
		return false, err
	}
	for _, file := range []config{model, generation} { // The later wins.
		for field, key := range generationKeys {
			c.storeField(key, file, field)
		}
	}
	return model.field("tie_word_embeddings") == true, c.storeStopTokens(generation, model)
}

var generationKeys = map[string]string{
	"temperature":        "general.sampling.temp",
	"top_k":              "general.sampling.top_k",
	"top_p":              "general.sampling.top_p",
	"min_p":              "general.sampling.min_p",
	"repetition_penalty": "general.sampling.penalty_repeat",
	"bos_token_id":       "tokenizer.ggml.bos_token_id",
}

func (c *Checkpoint) store(key string, value any, origin Origin, detail string) {
	c.stored[key] = stored{decode: func() any { return value }, origin: origin, detail: detail}
}

// storeField stores the first of the fields that the file has, if any.
func (c *Checkpoint) storeField(key string, file config, fields ...string) {
	for _, field := range fields {
		if value := file.field(field); value != nil {
			c.store(key, value, FromConfig, file.name+": "+field)
			return
		}
	}
}

func (c *Checkpoint) storeLlama(model config) error {
	c.storeField("general.architecture", model, "model_type")
	sizes := map[string]int{}
	for _, required := range [][2]string{
		{"num_hidden_layers", "block_count"}, {"hidden_size", "embedding_length"}, {"intermediate_size", "feed_forward_length"},
		{"num_attention_heads", "attention.head_count"}, {"vocab_size", "vocab_size"},
	} {
		field, key := required[0], required[1]
		if sizes[field], _ = model.field(field).(int); sizes[field] < 1 {
			return fmt.Errorf("%s: %s is missing or not a positive whole number; correct it or download the file again", model.path, field)
		}
		c.storeField("llama."+key, model, field)
	}
	optional := func(key string, fallback any, fields ...string) {
		c.store("llama."+key, fallback, FromDefault, fmt.Sprintf("%s has no %s, and this is transformers' default", model.name, fields[len(fields)-1]))
		c.storeField("llama."+key, model, fields...)
	}
	optional("context_length", 2048, "max_position_embeddings")
	optional("attention.head_count_kv", sizes["num_attention_heads"], "num_key_value_heads")
	optional("attention.layer_norm_rms_epsilon", 1e-6, "rms_norm_eps")
	optional("rope.freq_base", 1e4, "rope_scaling.rope_theta", "rope_parameters.rope_theta", "rope_theta")
	for _, key := range []string{"attention.key_length", "attention.value_length", "rope.dimension_count"} {
		c.store("llama."+key, sizes["hidden_size"]/sizes["num_attention_heads"], Derived, model.name+": hidden_size / num_attention_heads")
		c.storeField("llama."+key, model, "head_dim")
	}
	return nil
}

// storeStopTokens gathers eos_token_id, a number or a list, from each file.
func (c *Checkpoint) storeStopTokens(files ...config) error {
	const field = "eos_token_id"
	var ids []int
	var sources []string
	for _, file := range files {
		value := file.field(field)
		items, isList := value.([]any)
		if !isList && value != nil {
			items = []any{value}
		}
		for _, item := range items {
			id, ok := plainNumber(item).(int)
			if !ok {
				return fmt.Errorf("%s: %s is neither a token id nor a list of them; correct it or download the file again", file.path, field)
			}
			if !slices.Contains(ids, id) {
				ids, sources = append(ids, id), append(sources, file.name)
			}
		}
	}
	if len(ids) > 0 {
		c.store("tokenizer.ggml.eos_token_id", ids[0], FromConfig, sources[0]+": "+field)
		c.store(KeyStopTokens, ids, FromConfig, strings.Join(slices.Compact(sources), " and ")+": "+field)
	}
	return nil
}

// refuseUnimplemented names the first field that asks for other maths than plain Llama's.
func refuseUnimplemented(model config) error {
	refuse := func(field, cure string) error {
		value, err := json.Marshal(model.field(field))
		if err != nil {
			return err
		}
		return fmt.Errorf("%s: %s is %.120s, which is not supported; %s", model.path, field, value, cure)
	}
	if model.field("model_type") != "llama" {
		return refuse("model_type", `safetensors can be read only for "llama", so use a GGUF of the model`)
	}
	if model.field("quantization_config") != nil {
		return refuse("quantization_config", "use the model in BF16, F16 or F32, or a GGUF of it")
	}
	// Each field may be absent, or have one of these values. In a list, every item must.
	neutral := map[string][]any{
		"architectures":                 {"LlamaForCausalLM", "LLaMAForCausalLM"},
		"auto_map.AutoModelForCausalLM": {}, // The model brings code of its own.
		"hidden_act":                    {"silu", "swish"},
		"attention_bias":                {false},
		"mlp_bias":                      {false},
		"layer_types":                   {"full_attention"},
		"is_causal":                     {true},
		"rope_interleaved":              {false},
		"partial_rotary_factor":         {1, 1.0},
	}
	if model.field("use_sliding_window") != false {
		neutral["sliding_window"] = nil
	}
	for _, object := range []string{"rope_scaling.", "rope_parameters."} {
		neutral[object+"rope_type"], neutral[object+"type"] = []any{"default"}, []any{"default"}
		neutral[object+"factor"], neutral[object+"partial_rotary_factor"] = []any{1, 1.0}, []any{1, 1.0}
	}
	// Backwards, so that a kind of RoPE scaling is named before its factor.
	for _, field := range slices.Backward(slices.Sorted(maps.Keys(neutral))) {
		items, isList := model.field(field).([]any)
		if !isList {
			items = []any{model.field(field)}
		}
		for _, item := range items {
			if item != nil && !slices.Contains(neutral[field], item) {
				return refuse(field, "running without it would give wrong answers, so use another model")
			}
		}
	}
	return nil
}
