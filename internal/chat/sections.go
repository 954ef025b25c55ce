package chat

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/grammar"
)

// A sectionFormat puts a reply's calls in one section, each as a name and a JSON object. Every tag is a token:
//
//	SECTION CALL name SEPARATOR {...} /CALL CALL ... /CALL /SECTION
type sectionFormat struct {
	section, call, separator, callEnd, sectionEnd string
	// numbered says that a name is written as functions.NAME:N, where N counts the conversation's calls.
	numbered bool
}

// recogniseDeepSeek knows V3.1. R1 and V3 have the same tags around a block of Markdown, which is not supported.
func recogniseDeepSeek(s signs) callFormat {
	f := sectionFormat{
		section: "<｜tool▁calls▁begin｜>", call: "<｜tool▁call▁begin｜>", separator: "<｜tool▁sep｜>",
		callEnd: "<｜tool▁call▁end｜>", sectionEnd: "<｜tool▁calls▁end｜>",
	}
	if !s.tokens(f.tags()...) || s.texts("```json") {
		return nil
	}
	return f
}

func recogniseKimi(s signs) callFormat {
	f := sectionFormat{
		section: "<|tool_calls_section_begin|>", call: "<|tool_call_begin|>", separator: "<|tool_call_argument_begin|>",
		callEnd: "<|tool_call_end|>", sectionEnd: "<|tool_calls_section_end|>", numbered: true,
	}
	if !s.tokens(f.tags()...) {
		return nil
	}
	return f
}

func (f sectionFormat) tags() []string {
	return []string{f.section, f.call, f.separator, f.callEnd, f.sectionEnd}
}

func (f sectionFormat) opens(tag string) bool { return tag == f.section || tag == f.call }

func (f sectionFormat) newReader(_ toolset, out *reply) callReader {
	return &sectionReader{format: f, out: out}
}

func (f sectionFormat) callGrammar(token tokenFunc, name string, schema *grammar.Schema) (*grammar.Expr, error) {
	arguments, err := schema.Object()
	label := grammar.Literal(name)
	if f.numbered {
		digit := grammar.Choices(strings.Split("0123456789", "")...)
		label = grammar.Seq(grammar.Literal("functions."+name+":"), grammar.Repeat(digit, 1, 6))
	}
	return grammar.Seq(token(f.call), label, token(f.separator), arguments, token(f.callEnd)), err
}

func (f sectionFormat) blockGrammar(token tokenFunc, call *grammar.Expr, most int) *grammar.Expr {
	return grammar.Seq(token(f.section), grammar.Repeat(call, 1, most), token(f.sectionEnd))
}

// numberCalls gives calls and results the ids that Kimi writes. Its template shows the model whatever id it is given,
// in place of the tool's name, and the model would copy a foreign one.
func numberCalls(messages []Message) []Message {
	messages = slices.Clone(messages)
	renamed, count := map[string][]string{}, 0
	for i := range messages {
		message := &messages[i]
		if waiting := renamed[message.ToolCallID]; message.Role == RoleTool && len(waiting) > 0 {
			renamed[message.ToolCallID], message.ToolCallID = waiting[1:], waiting[0]
		}
		if message.ToolCalls = slices.Clone(message.ToolCalls); len(message.ToolCalls) > 0 {
			renamed = map[string][]string{}
		}
		for j := range message.ToolCalls {
			call := &message.ToolCalls[j]
			id := fmt.Sprintf("functions.%s:%d", call.Name, count)
			renamed[call.ID], call.ID = append(renamed[call.ID], id), id
			count++
		}
	}
	return messages
}

var numberedName = regexp.MustCompile(`^(?s)(?:functions\.)?(.*?)(?::\d+)?$`)

type sectionReader struct {
	format    sectionFormat
	out       *reply
	name      strings.Builder
	arguments *objectReader // nil until a call's name has ended
}

func (r *sectionReader) text(text string) {
	if r.arguments != nil {
		r.arguments.text(text)
	} else {
		r.name.WriteString(text)
	}
}

func (r *sectionReader) tag(tag string) (heeded, finished bool) {
	switch {
	case r.arguments != nil && r.arguments.quoting():
		return false, false
	case tag == r.format.separator && r.arguments == nil:
		r.beginCall()
	case tag == r.format.callEnd && r.arguments == nil:
		r.beginCall()
		r.endCall()
	case tag == r.format.call || tag == r.format.callEnd || tag == r.format.sectionEnd:
		r.endCall()
	}
	return true, tag == r.format.sectionEnd
}

func (r *sectionReader) beginCall() {
	name := strings.TrimSpace(r.name.String())
	if r.format.numbered {
		name = numberedName.FindStringSubmatch(name)[1]
	}
	if name == "" { // Such a call can be neither made nor sent back, so it is passed over.
		r.arguments = &objectReader{out: &reply{}}
		return
	}
	r.out.beginCall(name)
	r.arguments = &objectReader{out: r.out}
}

func (r *sectionReader) endCall() {
	if r.arguments != nil && !r.arguments.end() {
		r.out.flawed = true
	}
	r.arguments = nil
	r.name.Reset()
}

func (r *sectionReader) cut() {
	r.out.flawed = r.out.flawed || r.arguments != nil || strings.TrimSpace(r.name.String()) != ""
	r.endCall()
}
