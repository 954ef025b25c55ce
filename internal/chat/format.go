package chat

import (
	"encoding/json"
	"strings"

	"github.com/lucid/lucid/internal/tokenizer"
)

// formats lists a function for each family, which returns its format if a template and vocabulary use it, or nil.
func formats() []func(source string, vocabulary *tokenizer.Tokenizer) callFormat {
	return []func(string, *tokenizer.Tokenizer) callFormat{recogniseGLM}
}

// callFormat is a family's way of writing tool calls.
type callFormat interface {
	// opens reports whether a tag starts a call, or a block of calls.
	opens(tag string) bool
	// newReader returns the reader of what follows that tag.
	newReader(tools toolset, out *reply) callReader
}

// callReader reads what follows an opening tag. What it writes must not depend on where the text was cut.
type callReader interface {
	// text takes ordinary text, in whole characters.
	text(text string)
	// tag takes a control or user-defined token. If it is not heeded, any visible text of it comes next.
	tag(tag string) (heeded, finished bool)
	// cut says that the reply has ended early. Arguments that were begun must be closed as a JSON object.
	cut()
}

// reply gathers the next Delta.
type reply struct {
	delta Delta
	calls int
}

func (r *reply) take() Delta {
	delta := r.delta
	r.delta = Delta{}
	return delta
}

func (r *reply) beginCall(name string) {
	r.delta.Calls = append(r.delta.Calls, CallDelta{Index: r.calls, Name: name})
	r.calls++
}

// arguments adds JSON text to the latest call.
func (r *reply) arguments(text string) {
	switch last := len(r.delta.Calls) - 1; {
	case text == "":
	case last < 0:
		r.delta.Calls = []CallDelta{{Index: r.calls - 1, Arguments: text}}
	default:
		r.delta.Calls[last].Arguments += text
	}
}

// escapeJSON returns text as it stands between the quotes of a JSON string.
func escapeJSON(text string) string {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(text) // A string always encodes.
	return out.String()[1 : out.Len()-len("\"\n")]
}

// typedJSON returns the JSON for an argument whose format writes strings bare and all else as JSON, so that 7 may be a
// number or a string. It is a string unless it is JSON of another type that the schema allows. A value that fits no
// allowed type is passed on as it reads, for the tool to refuse.
func typedJSON(raw string, allowed jsonTypes) string {
	text := strings.Trim(raw, " \t\r\n")
	if allowed != 0 && allowed&typeString == 0 {
		switch text { // Models sometimes lapse into Python.
		case "True", "False":
			return strings.ToLower(text)
		case "None":
			return "null"
		}
	}
	var value any
	if json.Unmarshal([]byte(text), &value) == nil && typeOf(value) != typeString {
		if allowed&typeString == 0 || allowed&typeOf(value) != 0 && text == raw {
			return text
		}
	}
	return `"` + escapeJSON(raw) + `"`
}
