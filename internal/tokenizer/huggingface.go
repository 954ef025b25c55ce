package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"
)

// tokenizerFile is tokenizer.json.
type tokenizerFile struct {
	AddedTokens []struct {
		ID                      int
		Content                 string
		Special, Lstrip, Rstrip bool
		SingleWord              bool `json:"single_word"`
	} `json:"added_tokens"`
	Normalizer    *stage
	PreTokenizer  *stage `json:"pre_tokenizer"`
	PostProcessor *stage `json:"post_processor"`
	Model         struct {
		Type         string
		Vocab        json.RawMessage // Its form depends on the type.
		Merges       json.RawMessage
		IgnoreMerges bool `json:"ignore_merges"`
		ByteFallback bool `json:"byte_fallback"`
		Dropout      float64
		Prefix       string `json:"continuing_subword_prefix"`
		Suffix       string `json:"end_of_word_suffix"`
	}
}

// stage is a normaliser, pre-tokenizer or post-processor, with the fields of all the types that are supported.
type stage struct {
	Type                                   string
	Normalizers, Pretokenizers, Processors []stage // Sequence

	Pattern  struct{ Regex string } // Split
	Behavior string
	Invert   bool

	AddPrefixSpace bool  `json:"add_prefix_space"` // ByteLevel
	UseRegex       *bool `json:"use_regex"`

	IndividualDigits bool `json:"individual_digits"` // Digits

	Single []struct{ SpecialToken *struct{ ID string } } // TemplateProcessing
}

// steps flattens sequences.
func (s *stage) steps() []*stage {
	if s == nil {
		return nil
	}
	if s.Type != "Sequence" {
		return []*stage{s}
	}
	var steps []*stage
	for _, list := range [][]stage{s.Normalizers, s.Pretokenizers, s.Processors} {
		for i := range list {
			steps = append(steps, list[i].steps()...)
		}
	}
	return steps
}

// String describes a pre-tokenizer with everything that changes its pieces.
func (s *stage) String() string {
	switch {
	case s.Type == "Split" && (s.Behavior != "Isolated" || s.Invert):
		return fmt.Sprintf("Split(%s, %s, invert %t)", s.Pattern.Regex, s.Behavior, s.Invert)
	case s.Type == "Split":
		return "Split(" + s.Pattern.Regex + ")"
	case s.Type == "ByteLevel" && s.AddPrefixSpace:
		return "ByteLevel(add_prefix_space)"
	case s.Type == "ByteLevel" && (s.UseRegex == nil || *s.UseRegex):
		return "ByteLevel(use_regex)"
	case s.Type == "Digits" && s.IndividualDigits:
		return "Digits(individual_digits)"
	}
	return s.Type
}

func fromFolder(files fs.FS) (*Tokenizer, error) {
	data, err := fs.ReadFile(files, "tokenizer.json")
	if err != nil {
		return nil, fmt.Errorf("%w: download tokenizer.json into the model's folder", err)
	}
	var file tokenizerFile
	if err := json.Unmarshal(data, &file); err != nil {
		return nil, fmt.Errorf("tokenizer.json is damaged, so download it again: %w", err)
	}
	t, err := file.build()
	if err != nil {
		return nil, fmt.Errorf("tokenizer.json: %w", err)
	}
	if err := t.readConfig(files); err != nil {
		return nil, fmt.Errorf("tokenizer_config.json: %w", err)
	}
	return t, nil
}

func (f *tokenizerFile) build() (*Tokenizer, error) {
	var v vocabulary
	var err error
	if v.rules, err = f.rules(); err != nil {
		return nil, err
	}
	if err := f.readTokens(&v); err != nil {
		return nil, err
	}
	if v.merges, err = readMerges(f.Model.Merges); err != nil {
		return nil, err
	}
	t, err := v.build()
	if err != nil {
		return nil, err
	}
	return t, f.readBOS(t)
}

func (f *tokenizerFile) rules() (rules, error) {
	r := rules{ignoreMerges: f.Model.IgnoreMerges}
	switch m := &f.Model; {
	case m.Type != "BPE" && (m.Type != "" || m.Merges == nil): // Early files give no type.
		return r, fmt.Errorf("the model %q is not supported: only byte-level BPE is", m.Type)
	case m.ByteFallback:
		return r, errors.New("BPE with byte_fallback, as in SentencePiece, is not supported: only byte-level BPE is")
	case m.Dropout != 0 || m.Prefix != "" || m.Suffix != "":
		return r, errors.New("BPE with dropout, continuing_subword_prefix or end_of_word_suffix is not supported")
	}
	for _, step := range f.Normalizer.steps() {
		if r.nfc = step.Type == "NFC"; !r.nfc {
			return r, fmt.Errorf("the normaliser %q is not supported: only NFC is", step.Type)
		}
	}
	switch steps := fmt.Sprint(f.PreTokenizer.steps()); steps {
	case "[Split(" + llama3Pattern + ") ByteLevel]":
		r.split = splitLlama3
	case "[Split(" + qwen2Pattern + ") ByteLevel]":
		r.split = splitQwen2
	case "[ByteLevel(use_regex)]":
		r.split = splitGPT2
	case "[Digits(individual_digits) ByteLevel(use_regex)]":
		r.split = splitSmolLM
	default:
		return r, fmt.Errorf("the pre-tokenizer %s is not supported: those of GLM, Llama 3, Qwen 2, GPT-2 and SmolLM are", steps)
	}
	return r, nil
}

// maxTokens is far above any real vocabulary, and keeps a damaged id from taking all memory.
const maxTokens = 1 << 22

func (f *tokenizerFile) readTokens(v *vocabulary) error {
	var ids map[string]int
	if err := json.Unmarshal(f.Model.Vocab, &ids); err != nil {
		return fmt.Errorf("model.vocab: %w", err)
	}
	put := func(id int, token string, kind Kind) error {
		if id < 0 || id >= maxTokens {
			return fmt.Errorf("the token %q has the impossible id %d", token, id)
		}
		if missing := id + 1 - len(v.tokens); missing > 0 {
			v.tokens, v.kinds = append(v.tokens, make([]string, missing)...), append(v.kinds, make([]Kind, missing)...)
		}
		v.tokens[id], v.kinds[id] = token, kind
		return nil
	}
	for token, id := range ids {
		if err := put(id, token, Normal); err != nil {
			return err
		}
	}
	for _, token := range f.AddedTokens {
		if token.Lstrip || token.Rstrip || token.SingleWord {
			return fmt.Errorf("the added token %q has lstrip, rstrip or single_word, which are not supported", token.Content)
		}
		kind := UserDefined
		if token.Special {
			kind = Control
		}
		if err := put(token.ID, token.Content, kind); err != nil {
			return err
		}
	}
	return nil
}

// readMerges reads either form: "left right", or in newer files ["left", "right"].
func readMerges(data json.RawMessage) ([]string, error) {
	var merges []string
	if !strings.HasPrefix(strings.TrimSpace(string(data[min(1, len(data)):])), "[") {
		if err := json.Unmarshal(data, &merges); err != nil {
			return nil, fmt.Errorf("model.merges: %w", err)
		}
		return merges, nil
	}
	var pairs [][2]string
	if err := json.Unmarshal(data, &pairs); err != nil {
		return nil, fmt.Errorf("model.merges: %w", err)
	}
	for _, pair := range pairs {
		merges = append(merges, pair[0]+" "+pair[1])
	}
	return merges, nil
}

// readBOS finds the token that the post-processor puts before a text.
func (f *tokenizerFile) readBOS(t *Tokenizer) error {
	for _, step := range f.PostProcessor.steps() {
		if step.Type != "ByteLevel" && step.Type != "TemplateProcessing" {
			return fmt.Errorf("the post-processor %q is not supported", step.Type)
		}
		for i, part := range step.Single {
			if part.SpecialToken == nil {
				continue
			}
			id, ok := t.Added(part.SpecialToken.ID)
			if !ok || i > 0 {
				return fmt.Errorf("the post-processor adds %q, but only one token before the text is supported", part.SpecialToken.ID)
			}
			t.bos, t.addBOS = id, true
		}
	}
	return nil
}

// readConfig takes the names of BOS and EOS from tokenizer_config.json, if there is one.
func (t *Tokenizer) readConfig(files fs.FS) error {
	data, err := fs.ReadFile(files, "tokenizer_config.json")
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	var config struct {
		BOS tokenName `json:"bos_token"`
		EOS tokenName `json:"eos_token"`
	}
	if err := json.Unmarshal(data, &config); err != nil {
		return err
	}
	if id, ok := t.Added(config.BOS.Content); ok && t.bos == none {
		t.bos = id
	}
	if id, ok := t.Added(config.EOS.Content); ok {
		t.eos = id
	}
	return nil
}

// tokenName is a token's text, written bare or in an object.
type tokenName struct{ Content string }

func (n *tokenName) UnmarshalJSON(data []byte) error {
	if data[0] == '{' {
		return json.Unmarshal(data, (*struct{ Content string })(n))
	}
	return json.Unmarshal(data, &n.Content)
}
