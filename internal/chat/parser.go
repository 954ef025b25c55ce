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
	verbatim   bool

	section   section
	afterTag  bool            // Nothing but line breaks has come since a tag.
	held      strings.Builder // White space, and perhaps the start of a tag, that is dropped if a tag comes next.
	mayBeBare bool            // All that has come is held, and may be the start of a call that has no tags.
	call      callReader      // nil outside tool calls.
	out       reply

	reasoningTokens int
}

// NewParser returns a parser for one reply to the prompt. It reads tool calls only if the request had tools.
func (p *Prompt) NewParser() *Parser {
	vocabulary := p.template.vocabulary
	parser := &Parser{vocabulary: vocabulary, decoder: vocabulary.NewDecoder(tokenizer.SkipControls), tools: p.tools}
	parser.section, parser.afterTag = p.start()
	parser.verbatim = p.Verbatim
	if len(p.tools) > 0 {
		parser.format = p.template.calls
		_, bare := parser.format.(llamaFormat)
		parser.mayBeBare = bare && p.continued == undecided
	}
	return parser
}

// start returns the section in which a reply begins, and whether that is just after a tag.
func (p *Prompt) start() (_ section, afterTag bool) {
	vocabulary := p.template.vocabulary
	if p.continued != undecided {
		return p.continued, false
	}
	if _, thinks := vocabulary.Added(thinkOpen); !thinks {
		return content, false
	}
	// The template may have opened the reasoning, or closed it. Only the prompt's last tag can say so.
	for _, id := range slices.Backward(p.IDs) {
		switch tagOf(vocabulary, id) {
		case thinkOpen:
			return reasoning, false
		case thinkClose:
			return content, true
		}
		if strings.TrimSpace(vocabulary.Text(id)) != "" {
			break
		}
	}
	return undecided, false
}

// tagOf returns the text of a control or user-defined token, and "" for any other.
func tagOf(vocabulary *tokenizer.Tokenizer, id int32) string {
	if vocabulary.Kind(id) == tokenizer.Normal {
		return ""
	}
	return vocabulary.Text(id)
}

// IsTag reports whether a token is one of those that mark reasoning and calls. Some vocabularies make them control tokens.
func (p *Parser) IsTag(id int32) bool {
	tag := tagOf(p.vocabulary, id)
	return tag == thinkOpen || tag == thinkClose || p.format != nil && slices.Contains(p.format.tags(), tag)
}

// Push takes the next token.
func (p *Parser) Push(id int32) Delta {
	wasReasoning := p.section == reasoning && p.call == nil
	if tag := tagOf(p.vocabulary, id); tag == "" {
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
		p.call = nil
	}
	p.out.delta.Content += p.held.String()
	p.held.Reset()
	return p.out.take()
}

// ReasoningTokens counts the tokens so far that were reasoning or its tags.
func (p *Parser) ReasoningTokens() int { return p.reasoningTokens }

// CutOff reports, after Close, whether a tool call was unfinished or malformed. Its arguments may then be incomplete.
func (p *Parser) CutOff() bool { return p.out.flawed }

// heed acts on a tag, and reports whether it means anything at this point.
func (p *Parser) heed(tag string) bool {
	if held := p.held.String(); p.call == nil && (tag == thinkOpen || tag == thinkClose) && strings.TrimSpace(held) != "" {
		p.mayBeBare = false
		p.release("")
	}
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
	if p.mayBeBare && p.section != reasoning {
		p.sniff(text)
		return
	}
	if p.afterTag && !p.verbatim {
		text = strings.TrimLeft(text, lineBreaks)
		p.afterTag = text == ""
	}
	if text != "" && strings.HasSuffix(p.held.String(), "<") {
		p.release("")
	}
	ready := text
	if _, angled := p.format.(dsmlFormat); angled { // Its opening tag starts with an ordinary character.
		ready = strings.TrimSuffix(text, "<")
	}
	switch {
	case p.section == reasoning:
		p.out.delta.Reasoning += text
		return
	case p.section == undecided && strings.TrimSpace(ready) == "":
		ready = ""
	case p.format != nil:
		ready = strings.TrimRight(ready, lineBreaks)
	}
	if ready != "" {
		p.release(ready)
	}
	p.held.WriteString(text[len(ready):])
}

// release writes what was held, and then more content.
func (p *Parser) release(text string) {
	p.section, p.afterTag = content, false
	p.out.delta.Content += p.held.String() + text
	p.held.Reset()
}

// sniff holds the start of the content until it is known whether that is a call without tags.
func (p *Parser) sniff(text string) {
	p.held.WriteString(text)
	start := p.held.String()
	isCall, known := startsBareCall(start, p.tools)
	if !known {
		return
	}
	p.held.Reset()
	if p.mayBeBare = false; isCall {
		p.call, p.section = p.format.newReader(p.tools, &p.out), content
	}
	p.text(start)
}
