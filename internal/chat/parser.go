package chat

import (
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/tokenizer"
)

// Delta is what a token adds to a reply, in the order of its fields. All its text is valid UTF-8.
type Delta struct {
	Reasoning string
	Content   string
	Calls     []CallDelta
}

// CallDelta is a part of a tool call. The caller gives each call its id.
type CallDelta struct {
	Index     int    // Counts the reply's calls from 0.
	Name      string // Set in a call's first part only.
	Arguments string // A call's parts always join to a JSON object, even if it is cut off.
}

const (
	thinkOpen  = "<think>"
	thinkClose = "</think>"
	lineBreaks = "\r\n"
)

// section is the part of a reply that text belongs to, outside tool calls.
type section uint8

const (
	undecided section = iota // Only white space has come, and the model may yet open its reasoning.
	reasoning
	content
)

// Parser sorts generated tokens into reasoning, content and tool calls. Control tokens, stop tokens too, give no text.
//
// Reasoning is passed on byte for byte, so that a client which sends it back gets the same tokens. Content loses only
// the line breaks that stand next to a tag, which are the format's and not the answer's.
type Parser struct {
	vocabulary *tokenizer.Tokenizer
	decoder    *tokenizer.Decoder
	format     callFormat // nil if the request had no tools.
	tools      toolset

	section  section
	afterTag bool            // Nothing but line breaks has come since a tag.
	held     strings.Builder // White space that is dropped if a tag comes next.
	call     callReader      // nil outside tool calls.
	out      reply

	reasoningTokens int
	cutOff          bool
}

// NewParser returns a parser for one reply to the prompt. It reads tool calls only if the request had tools.
func (p *Prompt) NewParser() *Parser {
	vocabulary := p.template.vocabulary
	parser := &Parser{vocabulary: vocabulary, decoder: vocabulary.NewDecoder(tokenizer.SkipControls), tools: p.tools}
	if len(p.tools) > 0 {
		parser.format = p.template.calls
	}
	if _, thinks := vocabulary.Added(thinkOpen); !thinks {
		parser.section = content
	}
	if p.continued != undecided {
		parser.section = p.continued
		return parser
	}
	// The template may have opened the reasoning, or closed it. Only the prompt's last tag can say so.
	for _, id := range slices.Backward(p.IDs) {
		tag := parser.tag(id)
		if tag == thinkOpen {
			parser.section = reasoning
		}
		if tag == thinkClose {
			parser.section, parser.afterTag = content, true
		}
		if strings.TrimSpace(vocabulary.Text(id)) != "" {
			break
		}
	}
	return parser
}

// tag returns the text of a control or user-defined token, and "" for any other.
func (p *Parser) tag(id int32) string {
	if p.vocabulary.Kind(id) == tokenizer.Normal {
		return ""
	}
	return p.vocabulary.Text(id)
}

// Push takes the next token.
func (p *Parser) Push(id int32) Delta {
	wasReasoning := p.section == reasoning && p.call == nil
	if tag := p.tag(id); tag == "" {
		p.text(p.decoder.Push(id))
	} else {
		p.text(p.decoder.Flush())
		if !p.heed(tag) {
			p.text(p.decoder.Push(id))
		}
	}
	if p.call == nil && (wasReasoning || p.section == reasoning) {
		p.reasoningTokens++
	}
	return p.out.take()
}

// Close ends the reply and returns what was held back.
func (p *Parser) Close() Delta {
	p.text(p.decoder.Flush())
	if p.call != nil {
		p.call.cut()
		p.call, p.cutOff = nil, true
	}
	p.out.delta.Content += p.held.String()
	p.held.Reset()
	return p.out.take()
}

// ReasoningTokens counts the tokens so far that were reasoning or its tags.
func (p *Parser) ReasoningTokens() int { return p.reasoningTokens }

// CutOff reports, after Close, whether the reply ended inside a tool call, whose arguments may then be incomplete.
func (p *Parser) CutOff() bool { return p.cutOff }

// heed acts on a tag, and reports whether it means anything at this point.
func (p *Parser) heed(tag string) bool {
	switch {
	case p.call != nil:
		heeded, finished := p.call.tag(tag)
		if finished {
			p.call = nil
		}
		return heeded
	case p.format != nil && p.format.opens(tag):
		// A call may come before </think>. What follows it is then still reasoning.
		if p.call = p.format.newReader(p.tools, &p.out); p.section == undecided {
			p.section = content
		}
		p.afterTag = true
	case tag == thinkOpen && p.section != content:
		p.section, p.afterTag = reasoning, false
	case tag == thinkClose && (p.section != content || p.afterTag):
		p.section, p.afterTag = content, true
	default:
		return false
	}
	p.held.Reset()
	return true
}

func (p *Parser) text(text string) {
	if p.call != nil {
		p.call.text(text)
		return
	}
	if p.afterTag {
		text = strings.TrimLeft(text, lineBreaks)
		p.afterTag = text == ""
	}
	ready := text
	switch {
	case p.section == reasoning:
		p.out.delta.Reasoning += text
		return
	case p.section == undecided && strings.TrimSpace(text) == "":
		ready = ""
	case p.format != nil:
		ready = strings.TrimRight(text, lineBreaks)
	}
	if ready != "" {
		p.section = content
		p.out.delta.Content += p.held.String() + ready
		p.held.Reset()
	}
	p.held.WriteString(text[len(ready):])
}
