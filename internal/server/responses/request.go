package responses

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/lucid/lucid/internal/chat"
	"github.com/lucid/lucid/internal/generate"
	"github.com/lucid/lucid/internal/server/dialect"
	"github.com/lucid/lucid/internal/server/wire"
)

// A tool is what a call's item needs to know beyond the name that the model used.
type tool struct {
	namespace, name string
	// custom tools take free text. To the model they are functions with one string argument.
	custom bool
}

// customArguments are the arguments of a custom tool's function.
type customArguments struct {
	Input string `json:"input"`
}

const customSchema = `{"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}`

// A reader turns a request's items into messages.
type reader struct {
	request generate.Request
	input   wire.Value
	tools   map[string]tool // by qualified name
	leftOut bool            // the request offered a search of the web
}

func read(body wire.Object) *reader {
	refuseUnsupported(body)
	body.Get("model").Is(wire.Text)
	r := &reader{input: body.Get("input").Required(), tools: map[string]tool{}, request: generate.Request{
		Chat:      dialect.NewConversation(body),
		Sampling:  dialect.Sampling(body),
		Stop:      dialect.Stop(body.Get("stop")),
		MaxTokens: dialect.AtLeast(body.Get("max_output_tokens"), 1),
		Format:    dialect.Format(body.Get("text").Object().Get("format"), ""),
	}}
	if instructions := body.Get("instructions").Text(); instructions != "" {
		r.addSystem([]string{instructions})
	}
	r.readInput()
	r.readTools(body.Get("tools"), "")
	dialect.ToolChoice(body, &r.request, func(choice wire.Object) string {
		if kind := choice.Get("type").Required(); kind.Text() != "function" && kind.Text() != "custom" {
			kind.Refuse(fmt.Sprintf("a choice of type %.40q", kind.Text()), "name one function, or send fewer tools")
		}
		return qualified(choice.Get("namespace").Text(), dialect.Name(choice.Get("name")))
	})
	dialect.Effort(body.Get("reasoning").Object().Get("effort"), r.request.Chat)
	dialect.Thinking(body.Get("thinking"), &r.request)
	return r
}

func (r *reader) add(message chat.Message) { dialect.AddMessage(r.request.Chat, r.input, message) }

// addSystem joins the instructions at the start, of which Codex sends several, since many templates take only one.
func (r *reader) addSystem(parts []string) {
	if messages := r.request.Chat.Messages; len(messages) == 1 && messages[0].Role == chat.RoleSystem {
		messages[0].Parts = append(append(messages[0].Parts, "\n\n"), parts...)
	} else {
		r.add(chat.Message{Role: chat.RoleSystem, Parts: parts})
	}
}

// turn returns the assistant's turn that is being read. Its reasoning, text and calls come as items of their own.
func (r *reader) turn() *chat.Message {
	if messages := r.request.Chat.Messages; len(messages) == 0 || messages[len(messages)-1].Role != chat.RoleAssistant {
		r.add(chat.Message{Role: chat.RoleAssistant})
	}
	return &r.request.Chat.Messages[len(r.request.Chat.Messages)-1]
}

func (r *reader) readInput() {
	if r.input.Kind() == wire.Text {
		r.add(chat.Message{Role: chat.RoleUser, Content: r.input.Text()})
		return
	}
	for item := range r.input.Items() {
		r.readItem(item.Required().Object())
	}
	if len(r.request.Chat.Messages) == 0 {
		r.input.Fail("must not be empty")
	}
}

func (r *reader) readItem(item wire.Object) {
	r.request.Chat.Continue = false
	switch kind := item.Get("type"); kind.Text() {
	case "", "message":
		r.readMessage(item)
	case "reasoning":
		turn := r.turn()
		turn.Thoughts = append(turn.Thoughts,
			cmp.Or(joinTexts(item.Get("content")), dialect.Unpack(item.Get("encrypted_content").Text()), joinTexts(item.Get("summary"))))
	case "function_call":
		field := item.Get("arguments")
		arguments := cmp.Or(strings.TrimSpace(field.Text()), "{}")
		if arguments[0] != '{' || !json.Valid([]byte(arguments)) {
			field.Fail("must hold a JSON object")
		}
		r.addCall(item, arguments)
	case "custom_tool_call":
		r.addCall(item, string(dialect.JSON(customArguments{item.Get("input").Text()})))
	case "function_call_output", "custom_tool_call_output":
		r.add(chat.Message{
			Role:       chat.RoleTool,
			ToolCallID: dialect.Name(item.Get("call_id")),
			Parts:      dialect.Parts(item.Get("output").Required(), dialect.TextPart),
		})
	case "item_reference":
		kind.Refuse("stored state", "send the item itself; most clients do so when store is false")
	default:
		kind.Refuse(fmt.Sprintf("an item of type %.40q", kind.Text()), "")
	}
}

func (r *reader) readMessage(item wire.Object) {
	role := item.Get("role").Required()
	parts := dialect.Parts(item.Get("content").Required(), dialect.TextPart)
	switch role.Text() {
	case chat.RoleSystem, chat.RoleDeveloper:
		r.addSystem(parts)
	case chat.RoleUser:
		r.add(chat.Message{Role: chat.RoleUser, Parts: parts})
	case chat.RoleAssistant:
		turn, status := r.turn(), item.Get("status").Text()
		turn.Parts = append(turn.Parts, parts...)
		r.request.Chat.Continue = turn.ToolCalls == nil && (status == incomplete || status == inProgress)
	default:
		role.Fail("must be system, developer, user or assistant, not %.40q", role.Text())
	}
}

func (r *reader) addCall(item wire.Object, arguments string) {
	turn := r.turn()
	turn.ToolCalls = append(turn.ToolCalls, chat.ToolCall{
		ID:        dialect.Name(item.Get("call_id")),
		Name:      qualified(item.Get("namespace").Text(), dialect.Name(item.Get("name"))),
		Arguments: arguments,
	})
}

func joinTexts(field wire.Value) string {
	return strings.Join(dialect.Parts(field, func(part wire.Value) string { return part.Object().Get("text").Text() }), "")
}

func (r *reader) readTools(field wire.Value, namespace string) {
	for item := range field.Items() {
		fields := item.Required().Object()
		switch kind := fields.Get("type").Required().Text(); {
		case kind == "function" || kind == "custom":
			r.readTool(field, fields, tool{namespace, dialect.Name(fields.Get("name")), kind == "custom"})
		case kind == "namespace" && namespace == "":
			r.readTools(fields.Get("tools").Required(), dialect.Name(fields.Get("name")))
		case strings.HasPrefix(kind, "web_search"):
			r.leftOut = true // Codex offers it unasked, and a model is free not to use it
		default:
			fields.Get("type").Refuse(fmt.Sprintf("a tool of type %.40q", kind), "give a function, which the client runs")
		}
	}
}

func (r *reader) readTool(list wire.Value, fields wire.Object, t tool) {
	name, description, schema := qualified(t.namespace, t.name), fields.Get("description").Text(), dialect.Schema(fields.Get("parameters"))
	if t.custom {
		schema = json.RawMessage(customSchema)
		if grammar := fields.Get("format").Object().Get("definition").Text(); grammar != "" {
			description += "\n\nThe input must follow this grammar:\n" + grammar
		}
	}
	r.tools[name] = t
	dialect.AddTool(&r.request, list, dialect.Function(name, description, schema), fields.Get("strict").Bool(false))
}
