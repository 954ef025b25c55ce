package chat

import (
	"strings"

	"github.com/lucid/lucid/internal/tokenizer"
)

// GLM 4.5 to 5.x write a call as
//
//	<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>
//
// where each tag is a token, and a value is bare text for a string and JSON otherwise. 4.5 and 4.6 put a line break
// after the name and after each element.
const (
	glmCallOpen   = "<tool_call>"
	glmCallClose  = "</tool_call>"
	glmKeyOpen    = "<arg_key>"
	glmKeyClose   = "</arg_key>"
	glmValueOpen  = "<arg_value>"
	glmValueClose = "</arg_value>"
)

type glmFormat struct{}

func recogniseGLM(source string, vocabulary *tokenizer.Tokenizer) callFormat {
	for _, tag := range []string{glmCallOpen, glmCallClose, glmKeyOpen, glmKeyClose, glmValueOpen, glmValueClose} {
		if _, ok := vocabulary.Added(tag); !ok || !strings.Contains(source, tag) {
			return nil
		}
	}
	return glmFormat{}
}

func (glmFormat) opens(tag string) bool { return tag == glmCallOpen }

func (glmFormat) newReader(tools toolset, out *reply) callReader {
	return &glmReader{tools: tools, out: out}
}

type glmState uint8

const (
	glmInName glmState = iota
	glmInKey
	glmInValue
	// glmAfterValue follows </arg_value>. The value has ended if the next key or the call's end comes next. If
	// anything else does, the tag was part of the value: a file being written may well hold it.
	glmAfterValue
	glmNameless // A call without a name can be neither made nor sent back, so it is passed over.
)

type glmReader struct {
	tools toolset
	out   *reply
	state glmState

	name, key string
	types     jsonTypes       // Of the value being read. If it can only be a string it is streamed.
	buffer    strings.Builder // The name, key or unstreamed value so far.
	closing   strings.Builder // </arg_value> and the white space after it.
	arguments int
}

func (g *glmReader) text(text string) {
	switch {
	case g.state == glmAfterValue && strings.TrimSpace(text) == "":
		g.closing.WriteString(text)
	case g.state == glmAfterValue:
		g.resumeValue()
		g.text(text)
	case g.state == glmInValue && g.types == typeString:
		g.out.arguments(escapeJSON(text))
	default:
		g.buffer.WriteString(text)
	}
}

func (g *glmReader) resumeValue() {
	g.state = glmInValue
	g.text(g.closing.String())
	g.closing.Reset()
}

func (g *glmReader) tag(tag string) (heeded, finished bool) {
	switch {
	case tag == glmValueClose && (g.state == glmInValue || g.state == glmAfterValue):
		g.resumeValue()
		g.state = glmAfterValue
		g.closing.WriteString(tag)
	case g.state == glmInValue:
		return false, false
	case tag == glmKeyOpen:
		if g.endElement(); g.state != glmNameless {
			g.state = glmInKey
		}
	case tag == glmCallClose:
		g.endElement()
		g.endCall()
		return true, true
	case g.state == glmAfterValue:
		return false, false
	case tag == glmValueOpen && g.state == glmInKey:
		g.beginValue()
	}
	return true, false // </arg_key> says nothing, and no tag belongs in a name or key.
}

func (g *glmReader) takeBuffer() string {
	text := g.buffer.String()
	g.buffer.Reset()
	return text
}

// endElement writes out the name or value that has just ended. A key without a value is dropped.
func (g *glmReader) endElement() {
	text := g.takeBuffer()
	g.closing.Reset()
	switch {
	case g.state == glmInName:
		if g.name = strings.TrimSpace(text); g.name == "" {
			g.state = glmNameless
			return
		}
		g.out.beginCall(g.name)
		g.out.arguments("{")
	case g.state != glmInValue && g.state != glmAfterValue:
	case g.types == typeString:
		g.out.arguments(`"`)
	default:
		g.writeKey()
		g.out.arguments(typedJSON(text, g.types))
	}
}

func (g *glmReader) beginValue() {
	g.state, g.key = glmInValue, strings.TrimSpace(g.takeBuffer())
	if g.types = g.tools.argumentTypes(g.name, g.key); g.types == typeString {
		g.writeKey()
		g.out.arguments(`"`)
	}
}

func (g *glmReader) writeKey() {
	if g.arguments++; g.arguments > 1 {
		g.out.arguments(", ")
	}
	g.out.arguments(`"` + escapeJSON(g.key) + `": `)
}

func (g *glmReader) endCall() {
	if g.name != "" {
		g.out.arguments("}")
	}
}

// cut keeps what was streamed and what was finished. Half a name or half a number would pass for another.
func (g *glmReader) cut() {
	if g.state == glmAfterValue || g.state == glmInValue && g.types == typeString {
		g.endElement()
	}
	g.endCall()
}
