package anthropic

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/chat"
	"github.com/lucid/lucid/internal/generate"
	"github.com/lucid/lucid/internal/server/dialect"
	"github.com/lucid/lucid/internal/server/wire"
)

// A reader turns a request's blocks into messages.
type reader struct {
	request  generate.Request
	messages wire.Value
	found    map[string]bool // the deferred tools that a search has turned up
}

// readPrompt reads the fields that /v1/messages and its count of tokens share.
func readPrompt(body wire.Object) generate.Request {
	body.Get("model").Is(wire.Text)
	r := reader{
		request:  generate.Request{Chat: dialect.NewConversation(body)},
		messages: body.Get("messages").Required(),
		found:    map[string]bool{},
	}
	conversation := r.request.Chat
	r.readSystem(body.Get("system"))
	before := len(conversation.Messages)
	for item := range r.messages.Items() {
		r.readMessage(item.Required().Object())
	}
	if len(conversation.Messages) == before {
		r.messages.Fail("must not be empty")
	} else {
		last := conversation.Messages[len(conversation.Messages)-1]
		conversation.Continue = last.Role == chat.RoleAssistant && last.ToolCalls == nil
	}
	r.readTools(body.Get("tools"))
	r.readToolChoice(body.Get("tool_choice"))

	output := body.Get("output_config").Object()
	r.request.Format = cmp.Or(dialect.Format(output.Get("format"), ""), dialect.Format(body.Get("output_format"), ""))
	conversation.Thinking = new(false) // this dialect's clients expect no thinking block unless they ask
	dialect.Effort(output.Get("effort"), conversation)
	dialect.Thinking(body.Get("thinking"), &r.request)
	r.readEdits(body.Get("context_management"))
	for range body.Get("mcp_servers").Items() {
		body.Get("mcp_servers").Refuse("calling MCP servers", "let the client call them")
	}
	return r.request
}

func (r *reader) add(message chat.Message) { dialect.AddMessage(r.request.Chat, r.messages, message) }

func (r *reader) readSystem(field wire.Value) {
	// Claude Code starts with a line for Anthropic's accounts. It varies, and would spoil the prefix cache.
	parts := slices.DeleteFunc(dialect.Parts(field, dialect.TextPart), func(part string) bool {
		return part == "" || strings.HasPrefix(part, "x-anthropic-billing-header:") && !strings.Contains(strings.TrimSpace(part), "\n")
	})
	if len(parts) > 0 {
		r.add(chat.Message{Role: chat.RoleSystem, Parts: parts})
	}
}

func (r *reader) readMessage(fields wire.Object) {
	content := fields.Get("content").Required()
	switch role := fields.Get("role").Required(); role.Text() {
	case chat.RoleUser:
		r.readUser(content)
	case chat.RoleAssistant:
		r.readAssistant(content)
	case chat.RoleSystem:
		r.readSystem(content)
	default:
		role.Fail("must be user, assistant or system, not %.40q", role.Text())
	}
}

// readUser makes a message of each result, and then one of the text, since results must follow their calls directly.
func (r *reader) readUser(content wire.Value) {
	if content.Kind() != wire.List {
		r.add(chat.Message{Role: chat.RoleUser, Parts: dialect.Parts(content, nil)})
		return
	}
	var parts []string
	results := 0
	for item := range content.Items() {
		fields := item.Required().Object()
		if fields.Get("type").Text() != "tool_result" {
			parts = append(parts, r.readText(item))
			continue
		}
		result := chat.Message{
			Role:       chat.RoleTool,
			ToolCallID: dialect.Name(fields.Get("tool_use_id")),
			Parts:      dialect.Parts(fields.Get("content"), r.readText),
		}
		if fields.Get("is_error").Bool(false) && strings.Join(result.Parts, "") == "" {
			result.Parts = []string{"Error"} // templates have no other way to say so
		}
		r.add(result)
		results++
	}
	if len(parts) > 0 || results == 0 {
		r.add(chat.Message{Role: chat.RoleUser, Parts: parts})
	}
}

// readText reads a block that the model can be shown as text.
func (r *reader) readText(value wire.Value) string {
	fields := value.Required().Object()
	switch fields.Get("type").Text() {
	case "tool_reference":
		name := dialect.Name(fields.Get("tool_name"))
		r.found[name] = true
		return "The tool " + name + " is now available.\n"
	case "document":
		if source := fields.Get("source").Required().Object(); source.Get("type").Text() == "text" {
			return source.Get("data").Required().Text()
		}
	}
	return dialect.TextPart(value)
}

func (r *reader) readAssistant(content wire.Value) {
	// In this dialect turns of one role in a row are one turn.
	messages := r.request.Chat.Messages
	if len(messages) == 0 || messages[len(messages)-1].Role != chat.RoleAssistant {
		r.add(chat.Message{Role: chat.RoleAssistant})
	}
	turn := &r.request.Chat.Messages[len(r.request.Chat.Messages)-1]
	if content.Kind() != wire.List {
		turn.Parts = append(turn.Parts, dialect.Parts(content, nil)...)
		return
	}
	for item := range content.Items() {
		switch fields := item.Required().Object(); fields.Get("type").Text() {
		case "thinking":
			turn.Thoughts = append(turn.Thoughts, cmp.Or(fields.Get("thinking").Text(), dialect.Unpack(fields.Get("signature").Text())))
		case "redacted_thinking": // only the server that made it can read it
		case "tool_use":
			turn.ToolCalls = append(turn.ToolCalls, chat.ToolCall{
				ID:        dialect.Name(fields.Get("id")),
				Name:      dialect.Name(fields.Get("name")),
				Arguments: string(dialect.Schema(fields.Get("input"))),
			})
		default:
			turn.Parts = append(turn.Parts, dialect.TextPart(item))
		}
	}
}

func (r *reader) readTools(field wire.Value) {
	for item := range field.Items() {
		tool := item.Required().Object()
		if kind := tool.Get("type"); kind.Present() && kind.Text() != "custom" {
			kind.Refuse(fmt.Sprintf("the built-in tool %.40q", kind.Text()), "give a tool with an input_schema, which the client runs")
		}
		name := dialect.Name(tool.Get("name"))
		definition := dialect.Function(name, tool.Get("description").Text(), dialect.Schema(tool.Get("input_schema")))
		if !tool.Get("defer_loading").Bool(false) || r.found[name] {
			dialect.AddTool(&r.request, field, definition, tool.Get("strict").Bool(false))
		}
	}
}

func (r *reader) readToolChoice(field wire.Value) {
	if !field.Present() {
		return
	}
	choice := field.Object()
	if choice.Get("disable_parallel_tool_use").Bool(false) {
		r.request.ToolUse = generate.OneCall
	}
	switch kind := choice.Get("type").Required(); kind.Text() {
	case "auto":
	case "any":
		r.request.MustCall = true
	case "tool":
		r.request.MustCall, r.request.OnlyTool = true, dialect.Name(choice.Get("name"))
	case "none":
		r.request.ToolUse = generate.NoCalls
	default:
		kind.Fail(`must be "auto", "any", "tool" or "none"`)
	}
}

// readEdits heeds the one edit of the context that templates can make: to keep the thinking of earlier turns, or not.
func (r *reader) readEdits(field wire.Value) {
	for item := range field.Object().Get("edits").Items() {
		edit := item.Required().Object()
		if kind := edit.Get("type").Required(); !strings.HasPrefix(kind.Text(), "clear_thinking") {
			kind.Refuse("editing the conversation on the server", "let the client shorten it")
		}
		if keep := edit.Get("keep"); keep.Kind() == wire.Text && keep.Text() == "all" ||
			keep.Kind() == wire.Mapping && keep.Object().Get("type").Text() == "all" {
			dialect.SetVariable(r.request.Chat, "clear_thinking", json.RawMessage("false"))
		}
	}
}
