package chat

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/lucid/lucid/internal/jinja"
)

// deepSeekListing tells DeepSeek V3.1 of its tools. That model's template lists none, and leaves it to the system
// message.
const deepSeekListing = `## Tools
You can call these tools:
{% for tool in tools %}

### {{ tool.function.name }}
Description: {{ tool.function.description }}

Parameters: {{ (tool.function.parameters or {}) | tojson }}
{% endfor %}

Write calls exactly like this, with a tool's name and a JSON object that fits its parameters. Several calls follow each other with nothing between.
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>name<｜tool▁sep｜>arguments<｜tool▁call▁end｜><｜tool▁calls▁end｜>`

// listsTools reports whether the template shows the model its tools.
func (t *Template) listsTools() bool {
	const name = "probed_tool"
	prompt, err := t.Render(Request{
		Messages: []Message{{Role: RoleUser, Content: "Hi"}},
		Tools:    []json.RawMessage{[]byte(`{"type": "function", "function": {"name": "` + name + `", "description": "", "parameters": {}}}`)},
	})
	return err != nil || strings.Contains(prompt.Text, name)
}

// withListing adds a system message that lists the tools, after those that start the conversation.
func (t *Template) withListing(messages []Message, values []jinja.Value, tools jinja.Value) ([]jinja.Value, error) {
	text, err := t.listing.Render(map[string]jinja.Value{"tools": tools}, time.Now())
	if err != nil {
		return nil, &RequestError{"tools", fmt.Sprintf("they cannot be listed: %v", err)}
	}
	message := &jinja.Dict{}
	message.Set("role", jinja.Literal(RoleSystem))
	message.Set("content", text)
	at := slices.IndexFunc(messages, func(m Message) bool { return m.Role != RoleSystem && m.Role != RoleDeveloper })
	return slices.Insert(values, max(at, 0), jinja.Value(message)), nil
}
