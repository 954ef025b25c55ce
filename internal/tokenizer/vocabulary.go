package tokenizer

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// vocabulary is a tokenizer as files store it. Normal tokens and merges are spelt with a printable character for each
// byte, as GPT-2's are, and added tokens are plain text.
type vocabulary struct {
	tokens []string
	kinds  []Kind
	merges []string // "left right", by rank.
	rules  rules
	addBOS bool
}

func (v *vocabulary) build() (*Tokenizer, error) {
	t := &Tokenizer{
		texts: make([]string, len(v.tokens)), kinds: v.kinds, normal: make(map[string]int32, len(v.tokens)),
		merges: newMergeTable(len(v.merges)), rules: v.rules, bos: none, eos: none, addBOS: v.addBOS,
	}
	var all strings.Builder // One allocation holds many tokens.
	var raw []byte
	for i, token := range v.tokens {
		switch {
		case token == "":
			t.kinds[i] = Unused
		case t.kinds[i] == Normal:
			var spelt bool
			if raw, spelt = unspell(raw[:0], token); !spelt {
				t.texts[i] = token // No text can give this token, but a model might.
				continue
			}
			all.Write(raw)
			t.texts[i] = all.String()[all.Len()-len(raw):]
			t.normal[t.texts[i]] = int32(i)
		case t.kinds[i] != Unused:
			t.texts[i] = strings.Clone(token)
			t.added.insert(token, int32(i))
		}
	}
	if len(t.normal) == 0 {
		return nil, errors.New("the vocabulary has no ordinary tokens: convert the model again")
	}
	for b := range t.merges.bytes {
		t.merges.bytes[b] = t.find([]byte{byte(b)})
	}
	for rank, merge := range v.merges {
		left, right, _ := strings.Cut(merge, " ")
		raw, _ = unspell(raw[:0], left)
		cut := len(raw)
		raw, _ = unspell(raw, right)
		if !t.addMerge(raw, cut) {
			return nil, fmt.Errorf("merge %d, %q, is not of two tokens that make a third: convert the model again", rank, merge)
		}
	}
	return t, nil
}

func (t *Tokenizer) find(raw []byte) int32 {
	if id, ok := t.normal[string(raw)]; ok {
		return id
	}
	return none
}

// addMerge adds the merge of raw[:cut] with raw[cut:], and reports whether the vocabulary has all three.
func (t *Tokenizer) addMerge(raw []byte, cut int) bool {
	parts := [3][]byte{raw[:cut], raw[cut:], raw}
	var ids [3]int32
	for i, part := range parts {
		if ids[i] = t.find(part); ids[i] == none {
			// A word that was later made an added token keeps its merges, but merging must never give one.
			_, added := t.Added(string(part))
			return added
		}
	}
	t.merges.add(ids[0], ids[1], ids[2])
	return true
}

// unspell appends the bytes that a token stands for. A printable byte of Latin-1 is spelt as itself, and the others
// as the characters from U+0100, in order.
func unspell(raw []byte, token string) (_ []byte, spelt bool) {
	spelt = true
	for _, c := range token {
		switch {
		case '!' <= c && c <= '~', 0xA1 <= c && c <= 0xFF && c != 0xAD:
			raw = append(raw, byte(c))
		case 0x100 <= c && c <= 0x120:
			raw = append(raw, byte(c-0x100))
		case 0x121 <= c && c <= 0x142:
			raw = append(raw, byte(c-0x121+0x7F))
		case c == 0x143:
			raw = append(raw, 0xAD)
		default:
			raw, spelt = utf8.AppendRune(raw, c), false
		}
	}
	return raw, spelt
}
