package chat

import (
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/jinja"
)

// Prompt is a rendered conversation.
type Prompt struct {
	Text string
	IDs  []int32 // Complete: add no BOS.
	// Verbatim keeps the line breaks that start the content, and allows none in a [Prompt.Grammar] but those of its
	// text. It is for a constraint of which they could be a part.
	Verbatim bool

	template    *Template
	tools       toolset
	definitions []json.RawMessage // of the tools
	// continued says that the prompt ends inside a message that the client began, and in which section of it.
	continued section
}

// Render makes the prompt for a conversation. Its error is a *RequestError.
func (t *Template) Render(request Request) (*Prompt, error) {
	if len(request.Tools) > 0 && t.toolsFault != nil {
		return nil, t.CheckTools()
	}
	if len(request.Tools) > 0 && t.forTools != nil {
		return t.forTools.Render(request)
	}
	continued, err := t.markEnd(&request)
	if err != nil {
		return nil, err
	}
	messages, err := t.messageValues(request.Messages)
	if err != nil {
		return nil, err
	}
	tools, toolValues, err := readTools(request.Tools)
	if err != nil {
		return nil, err
	}
	if t.listing != nil && len(tools) > 0 {
		if messages, err = t.withListing(request.Messages, messages, toolValues); err != nil {
			return nil, err
		}
	}
	variables := map[string]jinja.Value{
		"messages": jinja.NewList(messages...), "tools": toolValues, "add_generation_prompt": !request.NoGenerationPrompt,
	}
	if err := addOptions(variables, request); err != nil {
		return nil, err
	}
	text, err := t.run(variables)
	if fault, ok := errors.AsType[*jinja.Error](err); ok && fault.Raised {
		return nil, &RequestError{"messages", "the model's chat template refuses them: " + fault.Reason}
	}
	if err != nil {
		return nil, &RequestError{"messages", "the model's chat template fails on them at " + err.Error()}
	}
	if continued != undecided {
		if text, err = cutAtEnd(text); err != nil {
			return nil, err
		}
	}
	ids := t.vocabulary.EncodeQuoted(text.Text, text.Data)
	return &Prompt{Text: text.Text, IDs: ids, template: t, tools: tools, definitions: request.Tools, continued: continued}, nil
}

func addOptions(variables map[string]jinja.Value, request Request) error {
	for _, name := range slices.Sorted(maps.Keys(request.Kwargs)) {
		field := "chat_template_kwargs." + name
		if _, taken := variables[name]; taken {
			return &RequestError{field, "this variable is set from the rest of the request"}
		}
		value, err := jinja.FromJSON(string(request.Kwargs[name]))
		if err != nil {
			return &RequestError{field, "not JSON: " + err.Error()}
		}
		variables[name] = value
	}
	if request.Thinking != nil {
		setDefault(variables, "enable_thinking", *request.Thinking)
		setDefault(variables, "thinking", *request.Thinking) // DeepSeek's name
	}
	return nil
}

// run renders with the variables that transformers adds.
func (t *Template) run(variables map[string]jinja.Value) (jinja.String, error) {
	setDefault(variables, "documents", nil)
	if id, ok := t.vocabulary.BOS(); ok {
		setDefault(variables, "bos_token", jinja.Literal(t.vocabulary.Text(id)))
	}
	if id, ok := t.vocabulary.EOS(); ok {
		setDefault(variables, "eos_token", jinja.Literal(t.vocabulary.Text(id)))
	}
	return t.program.Render(variables, time.Now())
}

func setDefault(variables map[string]jinja.Value, name string, value jinja.Value) {
	if _, set := variables[name]; !set {
		variables[name] = value
	}
}
