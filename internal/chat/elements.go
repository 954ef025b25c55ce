package chat

import (
	"fmt"
	"strings"

	"github.com/lucid/lucid/internal/grammar"
)

// tagMark stands for a format's one token in the text that an elementReader searches. UTF-8 never holds this byte, so
// a model that spells the token out is not heeded.
const tagMark = "\xff"

// markup is a way to write calls as elements in the manner of XML, mostly in ordinary text.
type markup struct {
	tag string // the token for which tagMark stands
	// call and argument are followed by a name, attributes if any, and ">".
	call, callEnd, argument, argumentEnd string
	// ownLines says that a line break stands on each side of a value, and is no part of it.
	ownLines bool
}

// DeepSeek V3.2 writes the following, where only ｜DSML｜ is a token. A value with string="false" is JSON.
//
//	<｜DSML｜function_calls>
//	<｜DSML｜invoke name="NAME">
//	<｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
//	</｜DSML｜invoke>
//	</｜DSML｜function_calls>
type dsmlFormat struct{}

const dsml = "｜DSML｜"

func recogniseDSML(s signs) callFormat {
	if !s.tokens(dsml) || !s.texts("function_calls>") {
		return nil
	}
	return dsmlFormat{}
}

func (dsmlFormat) tags() []string { return []string{dsml} }

func (dsmlFormat) opens(tag string) bool { return tag == dsml }

func (dsmlFormat) newReader(tools toolset, out *reply) callReader {
	return &elementReader{tools: tools, out: out, pending: "<" + tagMark, markup: markup{
		tag:  dsml,
		call: "<" + tagMark + `invoke name="`, callEnd: "</" + tagMark + "invoke>",
		argument: "<" + tagMark + `parameter name="`, argumentEnd: "</" + tagMark + "parameter>",
	}}
}

func dsmlElement(token tokenFunc, name string, attributes, inside *grammar.Expr) *grammar.Expr {
	return grammar.Seq(grammar.Literal("<"), token(dsml), grammar.Literal(name), attributes, grammar.Literal(">"), inside,
		grammar.Literal("</"), token(dsml), grammar.Literal(name+">"))
}

func (dsmlFormat) callGrammar(token tokenFunc, name string, schema *grammar.Schema) (*grammar.Expr, error) {
	arguments, err := schema.Arguments(grammar.ArgumentFormat{Argument: func(key, value *grammar.Expr, raw bool) *grammar.Expr {
		attributes := grammar.Seq(grammar.Literal(` name="`), key, grammar.Literal(fmt.Sprintf(`" string="%t"`, raw)))
		return grammar.Seq(dsmlElement(token, "parameter", attributes, value), grammar.Literal("\n"))
	}})
	return dsmlElement(token, "invoke", grammar.Literal(` name="`+name+`"`), grammar.Seq(lineGap(), arguments)), err
}

func (dsmlFormat) blockGrammar(token tokenFunc, call *grammar.Expr, most int) *grammar.Expr {
	return dsmlElement(token, "function_calls", grammar.Seq(), grammar.Seq(lineGap(), callsInARow(call, most), lineGap()))
}

// Qwen3-Coder and Qwen3.5 write the following, where only the outer tags are tokens. The schema gives a value's type.
//
//	<tool_call>
//	<function=NAME>
//	<parameter=KEY>
//	VALUE
//	</parameter>
//	</function>
//	</tool_call>
type coderFormat struct{}

func recogniseCoder(s signs) callFormat {
	if !s.tokens(callOpen, callClose) || !s.texts("<function=", "<parameter=") {
		return nil
	}
	return coderFormat{}
}

func (coderFormat) tags() []string { return []string{callOpen, callClose} }

func (coderFormat) opens(tag string) bool { return tag == callOpen }

func (coderFormat) newReader(tools toolset, out *reply) callReader {
	return &elementReader{tools: tools, out: out, markup: markup{
		tag: callClose, call: "<function=", callEnd: "</function>", argument: "<parameter=", argumentEnd: "</parameter>", ownLines: true,
	}}
}

func (coderFormat) callGrammar(token tokenFunc, name string, schema *grammar.Schema) (*grammar.Expr, error) {
	arguments, err := schema.Arguments(grammar.ArgumentFormat{
		Without: []string{"</parameter>"},
		Argument: func(key, value *grammar.Expr, _ bool) *grammar.Expr {
			return grammar.Seq(grammar.Literal("<parameter="), key, grammar.Literal(">\n"), value, grammar.Literal("\n</parameter>\n"))
		},
	})
	return grammar.Seq(token(callOpen), grammar.Literal("\n<function="+name+">\n"), arguments,
		grammar.Literal("</function>\n"), token(callClose)), err
}

func (coderFormat) blockGrammar(_ tokenFunc, call *grammar.Expr, most int) *grammar.Expr {
	return callsInARow(call, most)
}

type elementState uint8

const (
	betweenElements elementState = iota
	inCallHead
	inArgumentHead
	atValue
	inValue
)

// An elementReader reads markup. DSML's block ends the reply, so that reader takes all that is left of it.
type elementReader struct {
	markup
	tools   toolset
	out     *reply
	state   elementState
	pending string // text that is not yet understood

	name      string // of the call that is open
	arguments argumentWriter
}

func (r *elementReader) text(text string) {
	for r.pending += text; r.step(); {
	}
}

func (r *elementReader) tag(tag string) (heeded, finished bool) {
	if tag != r.markup.tag {
		return false, false
	}
	if r.text(tagMark); tag == callClose && r.state < atValue {
		r.endCall()
		r.out.flawed = r.out.flawed || r.state != betweenElements
		return true, true
	}
	return true, false
}

// step understands the start of the pending text, and reports whether there may be more to understand.
func (r *elementReader) step() bool {
	switch r.state {
	case betweenElements:
		return r.findElement()
	case inCallHead, inArgumentHead:
		head, rest, found := strings.Cut(r.pending, ">")
		if found {
			r.pending = rest
			r.readHead(r.spell(head))
		}
		return found
	case atValue:
		if r.pending == "" {
			return false
		}
		if r.state = inValue; r.ownLines {
			r.pending = strings.TrimPrefix(r.pending, "\n")
		}
		return true
	default:
		return r.readValue()
	}
}

func (r *elementReader) spell(text string) string {
	return strings.ReplaceAll(text, tagMark, r.markup.tag)
}

func (r *elementReader) findElement() bool {
	for ; r.pending != ""; r.pending = r.pending[1:] {
		switch marker, known := starts(r.pending, r.call, r.argument, r.callEnd); {
		case !known:
			return false
		case marker == r.argument:
			r.pending, r.state = r.pending[len(marker):], inArgumentHead
			return true
		case marker != "":
			if r.endCall(); marker == r.call {
				r.state = inCallHead
			}
			r.pending = r.pending[len(marker):]
			return true
		}
	}
	return false
}

// starts returns the marker that a text starts with, or "", and whether more text could not change that.
func starts(text string, markers ...string) (marker string, known bool) {
	known = true
	for _, marker := range markers {
		if strings.HasPrefix(text, marker) {
			return marker, true
		}
		known = known && !strings.HasPrefix(marker, text)
	}
	return "", known
}

func (r *elementReader) readHead(head string) {
	name, attributes, _ := strings.Cut(head, `"`)
	name = strings.TrimSpace(name)
	switch {
	case r.state == inCallHead:
		if r.name, r.state = name, betweenElements; name != "" {
			r.arguments = beginArguments(r.out, name)
		}
	case r.name == "":
		r.state = betweenElements
	default:
		types := r.tools.argumentTypes(r.name, name)
		// The model's word on a type counts where the schema leaves the choice open.
		if strings.Contains(attributes, `"true"`) && (types == 0 || types&typeString != 0) {
			types = typeString
		} else if strings.Contains(attributes, `"false"`) && types != typeString {
			types &^= typeString
		}
		r.arguments.begin(name, types)
		r.state = atValue
	}
}

// readValue passes on a value up to where it may end. The closing tag ends it only if another element comes next: a
// file that is being written may well hold that tag.
func (r *elementReader) readValue() bool {
	closers := []string{r.argumentEnd}
	if r.ownLines {
		closers = append(closers, "\n"+r.argumentEnd)
	}
	at, next := 0, ""
	for ; at < len(r.pending); at++ {
		closer, known := starts(r.pending[at:], closers...)
		if closer != "" {
			rest := strings.TrimLeft(r.pending[at+len(closer):], " \t\r\n")
			var marker string
			if marker, known = starts(rest, r.argument, r.callEnd, tagMark); marker != "" {
				next = rest
			}
		}
		if !known || next != "" {
			break
		}
	}
	r.arguments.add(r.spell(r.pending[:at]))
	if r.pending = r.pending[at:]; next == "" {
		return false
	}
	r.arguments.end()
	r.pending, r.state = next, betweenElements
	return true
}

func (r *elementReader) endCall() {
	if r.name != "" {
		r.arguments.close()
	}
	r.name = ""
}

func (r *elementReader) cut() {
	r.out.flawed = r.out.flawed || r.name != "" || r.state != betweenElements || r.markup.tag == callClose
	r.endCall()
}
