package chat

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/grammar"
)

// Rules limit what a reply may be after its reasoning.
type Rules struct {
	// Text, if set, is what the content must match, unless the reply calls tools instead.
	Text *grammar.Expr
	// MustCall leaves only calls, whose arguments match their schemas. OnlyTool, if set, names their tool.
	MustCall bool
	OnlyTool string
	OneCall  bool
	// Strict lists, by their places in the request, the tools whose arguments must match their schemas in any case.
	Strict []int
}

// A tokenFunc matches the token whose text is a tag.
type tokenFunc func(tag string) *grammar.Expr

// lineGap matches the line breaks that formats put around their tags, and that the parser drops.
func lineGap() *grammar.Expr { return grammar.Repeat(grammar.Literal("\n"), 0, 2) }

func callsInARow(call *grammar.Expr, most int) *grammar.Expr {
	if most != grammar.Unbounded {
		most--
	}
	return grammar.Seq(call, grammar.Repeat(grammar.Seq(lineGap(), call), 0, most))
}

// ids returns the tokens of those tags that the vocabulary has.
func (t *Template) ids(tags ...string) []int32 {
	var ids []int32
	for _, tag := range tags {
		if id, ok := t.vocabulary.Added(tag); ok {
			ids = append(ids, id)
		}
	}
	return ids
}

func (t *Template) token(tag string) *grammar.Expr { return grammar.Token(t.ids(tag)[0]) }

// CallTokens returns the tokens that the model writes only in tool calls.
func (t *Template) CallTokens() []int32 {
	if t.calls == nil {
		return nil
	}
	return t.ids(t.calls.tags()...)
}

// ReasoningEnd returns the token that ends the reply's reasoning, or false if the reply can have none.
func (p *Prompt) ReasoningEnd() (int32, bool) {
	id, ok := p.template.vocabulary.Added(thinkClose)
	section, _ := p.start()
	return id, ok && section != content
}

// Grammar returns the replies to the prompt that keep to the rules. Reasoning is free, and the rules start at the token
// that ends it. The error is a *RequestError.
func (p *Prompt) Grammar(rules Rules) (*grammar.Expr, error) {
	t := p.template
	answer, err := p.answerGrammar(rules)
	if err != nil {
		return nil, err
	}
	gap := lineGap()
	if p.Verbatim {
		gap = grammar.Seq()
	}
	section, afterTag := p.start()
	if _, thinks := p.ReasoningEnd(); !thinks {
		if afterTag {
			answer = grammar.Seq(gap, answer)
		}
		return answer, nil
	}
	// A call within the reasoning would escape the rules.
	thought := grammar.Anything(append(t.ids(thinkClose), t.CallTokens()...)...)
	reasoned := grammar.Seq(thought, t.token(thinkClose), gap, answer)
	if section == reasoning {
		return reasoned, nil
	}
	return grammar.Alt(grammar.Seq(lineGap(), t.token(thinkOpen), reasoned), answer), nil
}

func (p *Prompt) answerGrammar(rules Rules) (*grammar.Expr, error) {
	t := p.template
	if rules.Text != nil && p.continued == content {
		return nil, &RequestError{"messages", "a message that is continued cannot be held to a format; leave out one or the other"}
	}
	switch {
	case len(p.tools) == 0 && rules.MustCall:
		return nil, &RequestError{"tool_choice", "asks for a call, but there are no tools"}
	case len(p.tools) == 0 && rules.Text != nil:
		return rules.Text, nil
	case len(p.tools) == 0 || rules.Text == nil && !rules.MustCall && len(rules.Strict) == 0:
		return grammar.Anything(t.ids(thinkOpen, thinkClose)...), nil
	}
	calls, err := p.callsGrammar(rules)
	switch {
	case err != nil || rules.MustCall:
		return calls, err
	case rules.Text != nil:
		return grammar.Alt(rules.Text, calls), nil
	}
	prose := grammar.Anything(append(t.ids(thinkOpen, thinkClose), t.CallTokens()...)...)
	if _, bare := t.calls.(llamaFormat); bare { // Prose that started like JSON could turn out to be a call.
		start, err := grammar.Regex(`\s*[^\s{]`)
		return grammar.Alt(grammar.Seq(start, prose), calls), err
	}
	return grammar.Seq(prose, grammar.Optional(calls)), nil
}

// maxBuilding bounds the work on all a request's tools together. Package grammar bounds that on each.
const maxBuilding = 3 * time.Second

func (p *Prompt) callsGrammar(rules Rules) (*grammar.Expr, error) {
	t, started := p.template, time.Now()
	var options []*grammar.Expr
	for i, definition := range p.definitions {
		var tool struct {
			Function struct {
				Name       string
				Parameters *json.RawMessage
			}
		}
		_ = json.Unmarshal(definition, &tool) // Render has checked it.
		name, parameters := tool.Function.Name, json.RawMessage(`{}`)
		if rules.OnlyTool != "" && name != rules.OnlyTool {
			continue
		}
		if rules.MustCall || slices.Contains(rules.Strict, i) {
			parameters = *cmp.Or(tool.Function.Parameters, new(json.RawMessage(`{"properties": {}}`)))
		}
		schema, err := grammar.ParseSchema(parameters)
		var call *grammar.Expr
		if err == nil {
			call, err = t.calls.callGrammar(t.token, name, schema)
		}
		if err != nil {
			return nil, &RequestError{fmt.Sprintf("tools[%d].function.parameters", i), fmt.Sprintf("in the tool %.80q, %v", name, err)}
		}
		if options = append(options, call); time.Since(started) > maxBuilding {
			return nil, &RequestError{"tools", grammar.ErrTooComplex.Error()}
		}
	}
	if len(options) == 0 {
		return nil, &RequestError{"tool_choice", fmt.Sprintf("there is no tool named %.80q", rules.OnlyTool)}
	}
	most := grammar.Unbounded
	if rules.OneCall || rules.OnlyTool != "" {
		most = 1
	}
	return t.calls.blockGrammar(t.token, grammar.Alt(options...), most), nil
}
