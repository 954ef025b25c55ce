package openai

import (
	"cmp"

	"github.com/lucid/lucid/internal/chat"
	"github.com/lucid/lucid/internal/generate"
	"github.com/lucid/lucid/internal/server/dialect"
	"github.com/lucid/lucid/internal/server/wire"
)

// readConversation reads the fields that decide a chat's prompt, for chat and /tokenize alike.
func readConversation(body wire.Object, request *generate.Request) {
	conversation := dialect.NewConversation(body)
	request.Chat, request.AddBOS = conversation, body.Get("add_special_tokens").Bool(false)
	conversation.Continue = body.Get("continue_final_message").Bool(false)
	conversation.NoGenerationPrompt = !body.Get("add_generation_prompt").Bool(true)

	messages := body.Get("messages").Required()
	for item := range messages.Items() {
		dialect.AddMessage(conversation, messages, readMessage(item))
	}
	if len(conversation.Messages) == 0 {
		messages.Fail("must not be empty")
	}
	tools := body.Get("tools")
	for tool := range tools.Items() {
		function := readFunction(tool.Required().Object())
		function.Get("description").Is(wire.Text)
		function.Get("parameters").Is(wire.Mapping)
		dialect.AddTool(request, tools, tool.Raw(), function.Get("strict").Bool(false))
	}
	dialect.ToolChoice(body, request, func(choice wire.Object) string { return readFunction(choice).Get("name").Text() })

	dialect.Effort(body.Get("reasoning_effort"), conversation)
	dialect.Thinking(body.Get("thinking"), request)
	if budget := dialect.AtLeast(body.Get("thinking_token_budget"), -1); budget != nil && *budget >= 0 {
		request.ThinkingBudget = budget
	}
}

func readMessage(value wire.Value) chat.Message {
	fields := value.Required().Object()
	message := chat.Message{
		Role:       fields.Get("role").Required().Text(),
		Name:       fields.Get("name").Text(),
		Reasoning:  cmp.Or(fields.Get("reasoning_content").Text(), fields.Get("reasoning").Text()),
		ToolCallID: fields.Get("tool_call_id").Text(),
	}
	content := fields.Get("content")
	if message.Parts = dialect.Parts(content, dialect.TextPart); message.Role == chat.RoleUser {
		content.Required()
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
	dialect.Name(function.Get("name"))
	return function
}
