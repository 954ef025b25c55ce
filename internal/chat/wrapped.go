package chat

import (
	"cmp"
	"encoding/json"
	"regexp"
	"strings"

	"github.com/lucid/lucid/internal/grammar"
)

// Qwen 2.5 and 3 write a call as one JSON object between two tokens, as Hermes does:
//
//	<tool_call>
//	{"name": "NAME", "arguments": {...}}
//	</tool_call>
type hermesFormat struct{}

func recogniseHermes(s signs) callFormat {
	if !s.tokens(callOpen, callClose) || !s.texts(`"arguments"`) && !s.texts(`\"arguments\"`) {
		return nil
	}
	return hermesFormat{}
}

func (hermesFormat) tags() []string { return []string{callOpen, callClose} }

func (hermesFormat) opens(tag string) bool { return tag == callOpen }

func (hermesFormat) newReader(_ toolset, out *reply) callReader {
	return &wrappedReader{out: out, closer: callClose}
}

func (hermesFormat) callGrammar(token tokenFunc, name string, schema *grammar.Schema) (*grammar.Expr, error) {
	call, err := wrappedGrammar(name, "arguments", schema)
	return grammar.Seq(token(callOpen), lineGap(), call, lineGap(), token(callClose)), err
}

func (hermesFormat) blockGrammar(_ tokenFunc, call *grammar.Expr, most int) *grammar.Expr {
	return callsInARow(call, most)
}

// Llama 3 has no tags. Its one call is the whole reply, perhaps after <|python_tag|>:
//
//	{"name": "NAME", "parameters": {...}}
type llamaFormat struct{}

func recogniseLlama(s signs) callFormat {
	if !s.tokens("<|start_header_id|>") || !s.texts(`{"name": "`, `"parameters": `) {
		return nil
	}
	return llamaFormat{}
}

func (llamaFormat) tags() []string { return nil }

func (llamaFormat) opens(string) bool { return false }

func (llamaFormat) newReader(_ toolset, out *reply) callReader { return &wrappedReader{out: out} }

func (llamaFormat) callGrammar(_ tokenFunc, name string, schema *grammar.Schema) (*grammar.Expr, error) {
	return wrappedGrammar(name, "parameters", schema)
}

func (llamaFormat) blockGrammar(_ tokenFunc, call *grammar.Expr, _ int) *grammar.Expr { return call }

// startsBareCall says whether the start of a reply is a call of one of the tools, and whether that is known yet.
func startsBareCall(text string, tools toolset) (is, known bool) {
	squeeze := strings.NewReplacer(" ", "", "\n", "", "\r", "", "\t", "").Replace
	start, known := squeeze(text[:min(len(text), maxHead)]), true
	for name := range tools {
		for _, kind := range []string{"", `"type":"function",`} {
			for _, key := range []string{"parameters", "arguments"} {
				head := squeeze(`{` + kind + `"name":"` + escapeJSON(name) + `","` + key + `":{`)
				if strings.HasPrefix(start, head) {
					return true, true
				}
				known = known && !strings.HasPrefix(head, start)
			}
		}
	}
	return false, known || len(text) >= maxHead
}

func wrappedGrammar(name, key string, schema *grammar.Schema) (*grammar.Expr, error) {
	arguments, err := schema.Object()
	return grammar.Seq(grammar.Literal(`{"name": "`+escapeJSON(name)+`", "`+key+`": `), arguments, grammar.Literal("}")), err
}

// maxHead bounds the search for what comes before a call's arguments.
const maxHead = 1024

var wrappedHead = regexp.MustCompile(
	`^\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)+")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{`)

// A wrappedReader reads an object that holds a name and arguments. The arguments stream if the name comes first.
type wrappedReader struct {
	out       *reply
	closer    string // the tag that ends the call, or "" if the reply's end does
	buffer    strings.Builder
	arguments *objectReader // nil until the name is known
}

func (r *wrappedReader) text(text string) {
	if r.arguments != nil {
		r.arguments.text(text)
		return
	}
	r.buffer.WriteString(text)
	all := r.buffer.String()
	var name string
	if head := wrappedHead.FindStringSubmatch(all[:min(len(all), maxHead)]); head != nil && json.Unmarshal([]byte(head[1]), &name) == nil {
		r.begin(name, all[len(head[0])-1:])
	}
}

func (r *wrappedReader) begin(name, arguments string) {
	r.out.beginCall(name)
	r.arguments = &objectReader{out: r.out}
	r.arguments.text(arguments)
}

func (r *wrappedReader) tag(tag string) (heeded, finished bool) {
	if tag != r.closer || r.arguments != nil && r.arguments.quoting() {
		return false, false
	}
	var call struct {
		Name                  string
		Arguments, Parameters json.RawMessage
	}
	if r.arguments == nil && json.Unmarshal([]byte(r.buffer.String()), &call) == nil && call.Name != "" {
		arguments := cmp.Or(string(call.Arguments), string(call.Parameters))
		if arguments == "null" {
			arguments = ""
		}
		_ = json.Unmarshal([]byte(arguments), &arguments) // Some models write the object inside a string.
		r.begin(call.Name, arguments)
	}
	r.end()
	return true, true
}

func (r *wrappedReader) end() {
	if r.arguments == nil || !r.arguments.end() {
		r.out.flawed = true
	}
}

func (r *wrappedReader) cut() {
	r.end()
	r.out.flawed = r.out.flawed || r.closer != ""
}
