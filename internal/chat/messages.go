package chat

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/jinja"
)

// messageValues checks the messages and puts them in the form that transformers gives a template.
func (t *Template) messageValues(messages []Message) ([]jinja.Value, error) {
	if len(messages) == 0 {
		return nil, &RequestError{"messages", "there must be at least one"}
	}
	if sections, ok := t.calls.(sectionFormat); ok && sections.numbered {
		messages = numberCalls(messages)
	}
	values := make([]jinja.Value, len(messages))
	for to, from := range inCallOrder(messages) {
		value, fault := t.messageValue(&messages[from])
		if fault != nil {
			return nil, &RequestError{fmt.Sprintf("messages[%d].%s", from, fault.Field), fault.Reason}
		}
		values[to] = value
	}
	return values, nil
}

// inCallOrder returns the indices of the messages, with the results after each assistant's turn in the order of its
// calls. GLM's prompt has no ids, so order is all that tells the model which result answers which call.
func inCallOrder(messages []Message) []int {
	order := make([]int, len(messages))
	for i := range order {
		order[i] = i
	}
	for i := range messages {
		calls := messages[i].ToolCalls
		if len(calls) < 2 {
			continue
		}
		end := i + 1
		for end < len(messages) && messages[end].Role == RoleTool && messages[end].ToolCalls == nil {
			end++
		}
		place := make(map[string]int, len(calls))
		for at, call := range calls {
			place[call.ID] = at
		}
		results := order[i+1 : end]
		unmatched := func(result int) bool { _, ok := place[messages[result].ToolCallID]; return !ok }
		if len(place) < len(calls) || slices.ContainsFunc(results, unmatched) {
			continue // The ids tell nothing, so the client's order stands.
		}
		slices.SortStableFunc(results, func(a, b int) int {
			return cmp.Compare(place[messages[a].ToolCallID], place[messages[b].ToolCallID])
		})
	}
	return order
}

func (t *Template) messageValue(message *Message) (*jinja.Dict, *RequestError) {
	role := message.Role
	switch role {
	case RoleDeveloper:
		role = RoleSystem
	case RoleSystem, RoleUser, RoleAssistant, RoleTool:
	default: // A template would drop the message without a word.
		return nil, &RequestError{"role", fmt.Sprintf("must be system, developer, user, assistant or tool, not %q", role)}
	}
	content, reasoning := t.texts(message)
	value := &jinja.Dict{}
	value.Set("role", jinja.Literal(role)) // Templates build control tokens from it.
	value.Set("content", jinja.Data(content))
	setUnlessEmpty(value, "name", message.Name)
	setUnlessEmpty(value, "reasoning_content", reasoning)
	setUnlessEmpty(value, "tool_call_id", message.ToolCallID)
	if len(message.ToolCalls) == 0 {
		return value, nil
	}
	if role != RoleAssistant {
		return nil, &RequestError{"tool_calls", "only an assistant's message can have them"}
	}
	calls := make([]jinja.Value, len(message.ToolCalls))
	for i, call := range message.ToolCalls {
		var fault *RequestError
		if calls[i], fault = callValue(call); fault != nil {
			return nil, &RequestError{fmt.Sprintf("tool_calls[%d].function.%s", i, fault.Field), fault.Reason}
		}
	}
	value.Set("tool_calls", jinja.NewList(calls...))
	return value, nil
}

// texts returns a message's content and reasoning, each in one piece.
func (t *Template) texts(message *Message) (content, reasoning string) {
	content, reasoning = message.Content, message.Reasoning
	if len(message.Parts) > 0 {
		content = strings.Join(message.Parts, t.partSeparator)
	}
	if len(message.Thoughts) > 0 {
		reasoning = strings.Join(message.Thoughts, "")
	}
	return content, reasoning
}

func callValue(call ToolCall) (*jinja.Dict, *RequestError) {
	if call.Name == "" {
		return nil, &RequestError{"name", "must not be empty"}
	}
	arguments, err := jinja.FromJSON(cmp.Or(strings.TrimSpace(call.Arguments), "{}"))
	if err != nil {
		return nil, &RequestError{"arguments", "must be a JSON object: " + err.Error()}
	}
	if _, ok := arguments.(*jinja.Dict); !ok {
		return nil, &RequestError{"arguments", "must be a JSON object"}
	}
	function := &jinja.Dict{}
	function.Set("name", jinja.Data(call.Name))
	function.Set("arguments", arguments)
	value := &jinja.Dict{}
	setUnlessEmpty(value, "id", call.ID)
	value.Set("type", jinja.Literal("function"))
	value.Set("function", function)
	return value, nil
}

func setUnlessEmpty(dict *jinja.Dict, key, text string) {
	if text != "" {
		dict.Set(key, jinja.Data(text))
	}
}
