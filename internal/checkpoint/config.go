package checkpoint

import (
	"bytes"
	"encoding/json"
	"fmt"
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
	decoder := json.NewDecoder(bytes.NewReader(withoutBOM(data)))
	decoder.UseNumber()
	if err := decoder.Decode(&parsed.fields); err != nil {
		return parsed, fmt.Errorf("%s: it is not a JSON object (%w); correct it or download it again", parsed.path, err)
	}
	return parsed, nil
}

// withoutBOM drops the mark that some Windows editors put at the start of a text file.
func withoutBOM(data []byte) []byte { return bytes.TrimPrefix(data, []byte("\ufeff")) }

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

// loadConfigs turns config.json and generation_config.json into settings, but for those that the tensors decide.
func (c *Checkpoint) loadConfigs(dir folder) (*translation, error) {
	model, err := c.readConfig(dir, configName)
	if err != nil {
		return nil, err
	}
	settings := translate(c, model)
	if settings.err != nil {
		return nil, settings.err
	}
	generation, err := c.readConfig(dir, generationConfigName)
	if err != nil {
		return nil, err
	}
	for _, file := range []config{model, generation} { // The later wins.
		for field, key := range generationKeys {
			c.storeField(key, file, field)
		}
	}
	return settings, c.storeStopTokens(generation, model)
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

// storeField stores a field, if the file has it.
func (c *Checkpoint) storeField(key string, file config, field string) bool {
	value := file.field(field)
	if value != nil {
		c.store(key, value, FromConfig, file.name+": "+field)
	}
	return value != nil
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
