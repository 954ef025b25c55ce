package checkpoint

import "fmt"

const keyTemperature = "general.sampling.temp"

var generationKeys = map[string]string{
	"temperature":        keyTemperature,
	"top_k":              "general.sampling.top_k",
	"top_p":              "general.sampling.top_p",
	"min_p":              "general.sampling.min_p",
	"repetition_penalty": "general.sampling.penalty_repeat",
	"bos_token_id":       "tokenizer.ggml.bos_token_id",
}

// storeGeneration stores the sampling defaults and the end tokens. As in transformers, they come from config.json only
// if there is no generation_config.json.
func (c *Checkpoint) storeGeneration(file, model config) error {
	if file.fields == nil {
		file = model
	}
	for field, key := range generationKeys {
		c.storeField(key, file, field)
	}
	// transformers is greedy without do_sample too. But GLM's files leave it out and mean to be sampled, as vLLM does.
	switch file.field("do_sample") {
	case nil, true:
	case false:
		c.store(keyTemperature, 0, FromConfig, file.name+": do_sample is false")
	default:
		return fmt.Errorf("%s: do_sample is neither true nor false; correct it or download the file again", file.path)
	}
	// Here transformers would have no end token, and write until its limit.
	if file.field(endTokensField) == nil {
		file = model
	}
	return c.storeStopTokens(file)
}

// endTokensField holds a number or a list.
const endTokensField = "eos_token_id"

func (c *Checkpoint) storeStopTokens(file config) error {
	value := file.field(endTokensField)
	items, isList := value.([]any)
	if !isList && value != nil {
		items = []any{value}
	}
	ids, ok := collect(len(items), func(i int) (int, bool) {
		id, ok := plainNumber(items[i]).(int)
		return id, ok
	})
	if !ok {
		return fmt.Errorf("%s: %s is neither a token id nor a list of them; correct it or download the file again", file.path, endTokensField)
	}
	if len(ids) > 0 {
		c.store("tokenizer.ggml.eos_token_id", ids[0], FromConfig, file.name+": "+endTokensField)
		c.store(KeyStopTokens, ids, FromConfig, file.name+": "+endTokensField)
	}
	return nil
}
