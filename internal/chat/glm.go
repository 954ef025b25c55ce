package chat

import (
	"strings"

	"github.com/lucid/lucid/internal/grammar"
)

// GLM 4.5 to 5.x write a call as
//
//	<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>
//
// where each tag is a token, and a value is bare text for a string and JSON otherwise. 4.5 and 4.6 put a line break
// after the name and after each element.
const (
	glmKeyOpen    = "<arg_key>"
	glmKeyClose   = "</arg_key>"
	glmValueOpen  = "<arg_value>"
	glmValueClose = "</arg_value>"
)

type glmFormat struct{}

func recogniseGLM(s signs) callFormat {
	if !s.tokens(glmFormat{}.tags()...) {
		return nil
	}
	return glmFormat{}
}

func (glmFormat) tags() []string {
	return []string{callOpen, callClose, glmKeyOpen, glmKeyClose, glmValueOpen, glmValueClose}
}

func (glmFormat) opens(tag string) bool { return tag == callOpen }

func (glmFormat) newReader(tools toolset, out *reply) callReader {
	return &glmReader{tools: tools, out: out}
}

func (glmFormat) callGrammar(token tokenFunc, name string, schema *grammar.Schema) (*grammar.Expr, error) {
	gap := grammar.Optional(grammar.Literal("\n"))
	arguments, err := schema.Arguments(grammar.ArgumentFormat{Argument: func(key, value *grammar.Expr, _ bool) *grammar.Expr {
		return grammar.Seq(token(glmKeyOpen), key, token(glmKeyClose), gap, token(glmValueOpen), value, token(glmValueClose), gap)
	}})
	return grammar.Seq(token(callOpen), grammar.Literal(name), gap, arguments, token(callClose)), err
}

func (glmFormat) blockGrammar(_ tokenFunc, call *grammar.Expr, most int) *grammar.Expr {
	return callsInARow(call, most)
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

	name      string
	buffer    strings.Builder // The name or key so far.
	closing   strings.Builder // </arg_value> and the white space after it.
	arguments argumentWriter
}

func (g *glmReader) text(text string) {
	switch {
	case g.state == glmAfterValue && strings.TrimSpace(text) == "":
		g.closing.WriteString(text)
	case g.state == glmAfterValue:
		g.resumeValue()
		g.text(text)
	case g.state == glmInValue:
		g.arguments.add(text)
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
	case tag == callClose:
		g.endElement()
		g.endCall()
		return true, true
	case g.state == glmAfterValue:
		return false, false
	case tag == glmValueOpen && g.state == glmInKey:
		key := strings.TrimSpace(g.takeBuffer())
		g.arguments.begin(key, g.tools.argumentTypes(g.name, key))
		g.state = glmInValue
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
	switch g.state {
	case glmInName:
		if g.name = strings.TrimSpace(text); g.name == "" {
			g.state = glmNameless
		} else {
			g.arguments = beginArguments(g.out, g.name)
		}
	case glmAfterValue:
		g.arguments.end()
	}
}

func (g *glmReader) endCall() {
	if g.name != "" {
		g.arguments.close()
	}
}

// cut keeps what was streamed and what was finished. Half a name would pass for another.
func (g *glmReader) cut() {
	if g.state == glmAfterValue {
		g.endElement()
	}
	g.endCall()
	g.out.flawed = true
}
