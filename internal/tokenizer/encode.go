package tokenizer

import (
	"strings"
	"unicode"
)

// Span is the bytes of a text from Start up to End.
type Span = struct{ Start, End int }

// Encode returns the tokens of text, in which the text of a control or user-defined token means that token.
// It adds no BOS: see WithBOS.
func (t *Tokenizer) Encode(text string) []int32 { return t.EncodeQuoted(text, nil) }

// EncodePlain is Encode for text that must stay text: it gives no control or user-defined token.
func (t *Tokenizer) EncodePlain(text string) []int32 {
	return t.EncodeQuoted(text, []Span{{0, len(text)}})
}

// EncodeQuoted is Encode for text of which some spans, in order and apart, must stay text: no control or user-defined
// token takes a byte from them. Their edges cut nothing, so text that quotes no such token is encoded as by Encode.
//
// Some vocabularies add runs of white space as tokens. Those carry no structure and are recognised everywhere.
func (t *Tokenizer) EncodeQuoted(text string, quoted []Span) []int32 {
	e := encoder{Tokenizer: t, ids: make([]int32, 0, len(text)/3+8), seen: map[string]Span{}}
	done := 0
	for at := 0; at < len(text); at++ {
		if !t.added.starts[text[at]] {
			continue
		}
		id, length := t.added.longest(text[at:])
		if id == none {
			continue
		}
		for len(quoted) > 0 && quoted[0].End <= max(at, quoted[0].Start) {
			quoted = quoted[1:]
		}
		if len(quoted) > 0 && quoted[0].Start < at+length && strings.TrimSpace(t.texts[id]) != "" {
			continue
		}
		before, strip := text[done:at], t.added.strips[id]
		if strip.left {
			before = strings.TrimRightFunc(before, unicode.IsSpace)
		}
		e.ordinary(before)
		e.ids = append(e.ids, id)
		if done = at + length; strip.right {
			done = skip(text, done, space)
		}
		at = done - 1
	}
	e.ordinary(text[done:])
	return e.ids
}

// encoder is the state of one call, so that calls share nothing.
type encoder struct {
	*Tokenizer
	ids    []int32
	seen   map[string]Span // Where in ids a piece was merged before: texts repeat their words.
	merger merger
}

// maxSeen keeps encoder.seen within the processor's cache.
const maxSeen = 1 << 15

// ordinary encodes text that holds no added token.
func (e *encoder) ordinary(text string) {
	if text == "" {
		return
	}
	if e.rules.nfc {
		text = toNFC(text)
	}
	if e.rules.sentencePiece {
		text = strings.ReplaceAll(text, spaceSign, " ")
	}
	if rule := e.rules.prefix; rule == prefixEach || text[0] != ' ' && (rule == prefixEachUnspaced || rule == prefixFirstUnspaced && len(e.ids) == 0) {
		text = " " + text
	}
	e.split(text, e.rules.split)
}

func (e *encoder) split(text string, stages []splitter) {
	if len(stages) == 0 || len(text) == 1 {
		e.piece(text)
		return
	}
	for text != "" {
		length := stages[0](text)
		e.split(text[:length], stages[1:])
		text = text[length:]
	}
}

func (e *encoder) piece(piece string) {
	if len(piece) == 1 && e.bytes[piece[0]] != none {
		e.ids = append(e.ids, e.bytes[piece[0]])
		return
	}
	if e.rules.ignoreMerges {
		if id, ok := e.normal[piece]; ok {
			e.ids = append(e.ids, id)
			return
		}
	}
	if before, ok := e.seen[piece]; ok {
		e.ids = append(e.ids, e.ids[before.Start:before.End]...)
		return
	}
	start := len(e.ids)
	e.ids = e.merger.appendTokens(e.ids, e.Tokenizer, piece)
	if len(e.seen) < maxSeen {
		e.seen[piece] = Span{start, len(e.ids)}
	}
}
