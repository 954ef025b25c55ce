package chat

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/grammar"
	"github.com/lucid/lucid/internal/tokenizer"
)

// The tags around a call in GLM's format and in Qwen's two.
const (
	callOpen  = "<tool_call>"
	callClose = "</tool_call>"
)

// signs are what a family's format is recognised by.
type signs struct {
	source     string
	vocabulary *tokenizer.Tokenizer
}

// texts reports whether the template holds them all.
func (s signs) texts(texts ...string) bool {
	return !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(s.source, text) })
}

// tokens reports whether the template holds them all, and each is a token that does not end a reply.
func (s signs) tokens(tags ...string) bool {
	return s.texts(tags...) && !slices.ContainsFunc(tags, func(tag string) bool {
		id, ok := s.vocabulary.Added(tag)
		return !ok || slices.Contains(s.vocabulary.StopTokens(), id)
	})
}

// recognise returns the format that a template and vocabulary use, or nil.
func recognise(s signs) callFormat {
	for _, family := range []func(signs) callFormat{
		recogniseGLM, recogniseDSML, recogniseDeepSeek, recogniseKimi, recogniseCoder, recogniseHermes, recogniseLlama,
	} {
		if format := family(s); format != nil {
			return format
		}
	}
	return nil
}

// callFormat is a family's way of writing tool calls.
type callFormat interface {
	// tags returns the tokens that the model writes only in calls.
	tags() []string
	// opens reports whether a tag starts a call, or a block of calls.
	opens(tag string) bool
	// newReader returns the reader of what follows that tag.
	newReader(tools toolset, out *reply) callReader
	// callGrammar matches one call of a tool, whose arguments satisfy a schema.
	callGrammar(token tokenFunc, name string, schema *grammar.Schema) (*grammar.Expr, error)
	// blockGrammar matches from one to most calls, with whatever the format puts around them.
	blockGrammar(token tokenFunc, call *grammar.Expr, most int) *grammar.Expr
}

// callReader reads what follows an opening tag. What it writes must not depend on where the text was cut.
type callReader interface {
	// text takes ordinary text, in whole characters.
	text(text string)
	// tag takes a control or user-defined token. If it is not heeded, any visible text of it comes next.
	tag(tag string) (heeded, finished bool)
	// cut says that the reply has ended. Arguments that were begun must be closed as a JSON object.
	cut()
}

// reply gathers the next Delta.
type reply struct {
	delta Delta
	calls int
	// flawed says that a call was left unfinished or was malformed, so that a client should not run it.
	flawed bool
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
