package tokenizer

import (
	"fmt"

	"github.com/lucid/lucid/internal/checkpoint"
)

const (
	keyModel  = "tokenizer.ggml.model"
	keyPre    = "tokenizer.ggml.pre"
	keyTokens = "tokenizer.ggml.tokens"
	keyTypes  = "tokenizer.ggml.token_type"
	keyMerges = "tokenizer.ggml.merges"
)

func fromGGUF(model *checkpoint.Checkpoint) (*Tokenizer, error) {
	algorithm, err := model.String(keyModel)
	if err != nil {
		return nil, err
	}
	if algorithm != "gpt2" {
		return nil, fmt.Errorf(`%s is %q, which is not supported: only byte-level BPE ("gpt2") is`, keyModel, algorithm)
	}
	pre, err := model.String(keyPre)
	if err != nil {
		return nil, fmt.Errorf("%w: convert the model again, or name its pre-tokenizer with --override-kv %s=NAME", err, keyPre)
	}
	var v vocabulary
	if v.rules, v.addBOS, err = rulesNamed(pre); err != nil {
		return nil, err
	}
	if v.tokens, err = model.Strings(keyTokens); err != nil {
		return nil, err
	}
	if v.kinds, err = readKinds(model, len(v.tokens)); err != nil {
		return nil, err
	}
	if v.merges, err = model.Strings(keyMerges); err != nil {
		return nil, err
	}
	return v.build()
}

// rulesNamed gives what the tokenizer.json of a family says, of which GGUF keeps only a name.
func rulesNamed(pre string) (r rules, addBOS bool, err error) {
	switch pre {
	case "glm4", "chatglm-bpe":
		return rules{split: splitLlama3, ignoreMerges: true}, false, nil
	case "llama-bpe", "llama3", "llama-v3":
		return rules{split: splitLlama3, ignoreMerges: true}, true, nil
	case "qwen2", "deepseek-r1-qwen":
		return rules{split: splitQwen2, nfc: true}, false, nil
	case "gpt-2", "gpt2":
		return rules{split: splitGPT2}, false, nil
	case "smollm":
		return rules{split: splitSmolLM}, false, nil
	}
	return r, false, fmt.Errorf("the pre-tokenizer %q (%s) is not supported: glm4, llama-bpe, qwen2, gpt-2 and smollm are", pre, keyPre)
}

func readKinds(model *checkpoint.Checkpoint, tokens int) ([]Kind, error) {
	types, err := model.Ints(keyTypes)
	if err != nil {
		return nil, err
	}
	if len(types) != tokens {
		return nil, fmt.Errorf("%s has %d entries for %d tokens: convert the model again", keyTypes, len(types), tokens)
	}
	kinds := make([]Kind, tokens)
	for id, code := range types {
		switch code {
		case 1, 6: // Normal, byte.
			kinds[id] = Normal
		case 2, 3: // Unknown, control.
			kinds[id] = Control
		case 4:
			kinds[id] = UserDefined
		case 5:
			kinds[id] = Unused
		default:
			return nil, fmt.Errorf("%s gives token %d the unknown type %d: convert the model again", keyTypes, id, code)
		}
	}
	return kinds, nil
}
