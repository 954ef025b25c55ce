package openai

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/lucid/lucid/internal/chat"
	"github.com/lucid/lucid/internal/generate"
	"github.com/lucid/lucid/internal/server/wire"
)

// The limits of a conversation, far above what fits in a context.
const (
	maxMessages = 1 << 16
	maxTools    = 1 << 12
)

// readConversation reads the fields that decide a chat's prompt, for chat and /tokenize alike.
func readConversation(body wire.Object, request *generate.Request) {
	conversation := &chat.Request{
		Kwargs:             map[string]json.RawMessage{},
		NoGenerationPrompt: !body.Get("add_generation_prompt").Bool(true),
	}
	messages := body.Get("messages").Required()
	for item := range messages.Items() {
		if conversation.Messages = append(conversation.Messages, readMessage(item)); len(conversation.Messages) > maxMessages {
			messages.Fail("has more than the limit of %d messages", maxMessages)
		}
	}
	if len(conversation.Messages) == 0 {
		messages.Fail("must not be empty")
	}
	conversation.Tools = readTools(body.Get("tools"))
	readThinking(body, conversation)
	for name, value := range body.Get("chat_template_kwargs").Fields() {
		if value.Present() {
			conversation.Kwargs[name] = value.Raw()
		}
	}
	request.Chat = conversation
	request.ToolUse = readToolUse(body)
	request.AddBOS = body.Get("add_special_tokens").Bool(false)
}

func readMessage(value wire.Value) chat.Message {
	fields := value.Required().Object()
	message := chat.Message{
		Role:       fields.Get("role").Required().Text(),
		Name:       fields.Get("name").Text(),
		Reasoning:  cmp.Or(fields.Get("reasoning_content").Text(), fields.Get("reasoning").Text()),
		ToolCallID: fields.Get("tool_call_id").Text(),
	}
	switch content := fields.Get("content"); content.Kind() {
	case wire.Absent:
		if message.Role == chat.RoleUser {
			content.Required()
		}
	case wire.Text:
		message.Content = content.Text()
	case wire.List:
		for part := range content.Items() {
			message.Parts = append(message.Parts, readPart(part))
		}
	default:
		content.Fail("must be a string or an array of parts, not %s", content.Kind())
	}
	for call := range fields.Get("tool_calls").Items() {
		message.ToolCalls = append(message.ToolCalls, readToolCall(call))
	}
	if call := fields.Get("function_call"); call.Present() {
		call.Refuse("the old form of tool calls", "use tool_calls")
	}
	if audio := fields.Get("audio"); audio.Present() {
		audio.Refuse("content other than text", "")
	}
	return message
}

func readPart(value wire.Value) string {
	if value.Kind() == wire.Text {
		return value.Text()
	}
	part := value.Required().Object()
	switch kind := part.Get("type").Required().Text(); kind {
	case "text", "input_text", "output_text":
		return part.Get("text").Required().Text()
	case "refusal":
		return part.Get("refusal").Required().Text()
	default:
		part.Get("type").Refuse(fmt.Sprintf("content of type %.40q", kind), "the model reads only text")
		return ""
	}
}

func readToolCall(value wire.Value) chat.ToolCall {
	fields := value.Required().Object()
	function := readFunction(fields)
	call := chat.ToolCall{ID: fields.Get("id").Text(), Name: function.Get("name").Text()}
	if arguments := function.Get("arguments"); arguments.Kind() == wire.Mapping {
		call.Arguments = string(arguments.Raw())
	} else {
		call.Arguments = arguments.Text()
	}
	return call
}

// readFunction checks the wrapping that a tool and a call share, and returns the function inside.
func readFunction(fields wire.Object) wire.Object {
	if kind := fields.Get("type"); kind.Present() && kind.Text() != "function" {
		kind.Refuse(`a type other than "function"`, "")
	}
	function := fields.Get("function").Required().Object()
	if name := function.Get("name"); name.Required().Text() == "" {
		name.Fail("must not be empty")
	}
	return function
}

func readTools(field wire.Value) []json.RawMessage {
	var tools []json.RawMessage
	for tool := range field.Items() {
		function := readFunction(tool.Required().Object())
		function.Get("description").Is(wire.Text)
		function.Get("parameters").Is(wire.Mapping)
		if strict := function.Get("strict"); strict.Bool(false) {
			strict.Refuse("forcing arguments to match the schema", "send strict as false, and check the arguments")
		}
		if tools = append(tools, tool.Raw()); len(tools) > maxTools {
			field.Fail("has more than the limit of %d tools", maxTools)
		}
	}
	return tools
}

func readToolUse(body wire.Object) generate.ToolUse {
	use := generate.AnyCalls
	if !body.Get("parallel_tool_calls").Bool(true) {
		use = generate.OneCall
	}
	choice := body.Get("tool_choice")
	switch {
	case !choice.Present():
	case choice.Kind() == wire.Mapping || choice.Text() == "required":
		choice.Refuse("forcing a tool call", `use "auto" or "none"`)
	case choice.Text() == "none":
		use = generate.NoCalls
	case choice.Text() != "auto":
		choice.Fail(`must be "auto" or "none"`)
	}
	return use
}

// readThinking reads OpenAI's switch for reasoning, and then GLM's and Anthropic's, which beats it.
func readThinking(body wire.Object, conversation *chat.Request) {
	if effort := body.Get("reasoning_effort"); effort.Present() {
		switch effort.Text() {
		case "none":
			conversation.Thinking = new(false)
		case "minimal", "low", "medium", "high", "xhigh", "max":
		default:
			effort.Fail("must be none, minimal, low, medium, high, xhigh or max")
		}
		conversation.Kwargs["reasoning_effort"] = effort.Raw()
	}
	if !body.Get("thinking").Present() {
		return
	}
	thinking := body.Get("thinking").Object()
	switch kind := thinking.Get("type").Required(); kind.Text() {
	case "enabled", "adaptive":
		conversation.Thinking = new(true)
	case "disabled":
		conversation.Thinking = new(false)
	default:
		kind.Fail(`must be "enabled" or "disabled"`)
	}
	if budget := thinking.Get("budget_tokens"); budget.Present() {
		budget.Refuse("a thinking budget", "")
	}
	if drop := thinking.Get("clear_thinking"); drop.Is(wire.Boolean) {
		conversation.Kwargs["clear_thinking"] = drop.Raw()
	}
}
