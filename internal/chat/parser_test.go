package chat

import (
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/lucid/lucid/internal/pico"
	"github.com/lucid/lucid/internal/tokenizer"
)

func testTools() []json.RawMessage {
	return []json.RawMessage{
		[]byte(`{"type": "function", "function": {"name": "ping"}}`),
		[]byte(`{"type": "function", "function": {"name": "f", "parameters": {
			"$defs": {"Code": {"enum": ["1", "2"]}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]}},
			"properties": {
				"s": {"type": "string"}, "i": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"type": "object"},
				"maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "either": {"type": ["string", "number"]},
				"code": {"$ref": "#/$defs/Code"}, "loop": {"$ref": "#/$defs/Loop"}, "const": {"const": "3"}}}}}`),
	}
}

// result is a whole reply. Each call is its name and then its arguments.
type result struct {
	reasoning, content string
	calls              []string
	cutOff             bool
}

func parse(t *testing.T, prompt *Prompt, ids []int32) (r result) {
	t.Helper()
	var arguments []string
	add := func(delta Delta) {
		r.reasoning, r.content = r.reasoning+delta.Reasoning, r.content+delta.Content
		texts := []string{delta.Reasoning, delta.Content}
		for _, call := range delta.Calls {
			if call.Name != "" {
				r.calls, arguments = append(r.calls, call.Name), append(arguments, "")
			}
			if call.Index != len(r.calls)-1 {
				t.Fatalf("a part of call %d came after %d names", call.Index, len(r.calls))
			}
			r.calls[call.Index] += call.Arguments
			arguments[call.Index] += call.Arguments
			texts = append(texts, call.Name, call.Arguments)
		}
		if !utf8.ValidString(strings.Join(texts, " ")) {
			t.Fatalf("%+v is not UTF-8", delta)
		}
	}
	parser := prompt.NewParser()
	for _, id := range ids {
		add(parser.Push(id))
	}
	add(parser.Close())
	for _, object := range arguments {
		if !strings.HasPrefix(object, "{") || !json.Valid([]byte(object)) {
			t.Fatalf("%q gave the arguments %s", prompt.template.vocabulary.Decode(ids, tokenizer.KeepControls), object)
		}
	}
	r.cutOff = parser.CutOff()
	return r
}

// prompts returns a prompt with tools for each way in which GLM's templates end one.
func prompts(t *testing.T) (opened, closed, neither *Prompt) {
	template := ownTemplate(t, "{# <tool_call><arg_key></arg_key><arg_value></arg_value></tool_call> #}"+
		"<|assistant|><think>earlier</think><think><|user|>{{ messages[0].content }}<|assistant|>"+
		"{{ ['<think>\n', '<think></think>', ''][ending] }}")
	ending := func(index string) *Prompt {
		kwargs := map[string]json.RawMessage{"ending": []byte(index)}
		return render(t, template, Request{Messages: []Message{user("<think>")}, Tools: testTools(), Kwargs: kwargs})
	}
	return ending("0"), ending("1"), ending("2")
}

// respell gives the same tags and text in other tokens: each ordinary one may be cut into its bytes.
func respell(vocabulary *tokenizer.Tokenizer, ids []int32, cut func() bool) (spelt []int32) {
	for _, id := range ids {
		if vocabulary.Kind(id) != tokenizer.Normal || !cut() {
			spelt = append(spelt, id)
			continue
		}
		for i := range len(vocabulary.Text(id)) {
			spelt = append(spelt, vocabulary.EncodePlain(vocabulary.Text(id)[i:i+1])...)
		}
	}
	return spelt
}

func check(t *testing.T, prompt *Prompt, output string, want result) {
	t.Helper()
	vocabulary := prompt.template.vocabulary
	for _, bytes := range []bool{false, true} {
		ids := respell(vocabulary, vocabulary.Encode(output), func() bool { return bytes })
		if got := parse(t, prompt, ids); !reflect.DeepEqual(got, want) {
			t.Errorf("%q\n got %#v\nwant %#v", output, got, want)
		}
	}
}

func argument(key, value string) string {
	return "<arg_key>" + key + "</arg_key><arg_value>" + value + "</arg_value>"
}

func TestReasoningStartsWhereThePromptEnds(t *testing.T) {
	opened, closed, neither := prompts(t)
	check(t, opened, "hm</think>ok<|user|>", result{reasoning: "hm", content: "ok"})
	check(t, opened, "<think> hm\n</think>\n\n  ok\n", result{reasoning: " hm\n", content: "  ok\n"})
	check(t, opened, "unfinished \xf0\x9f", result{reasoning: "unfinished \ufffd"})
	check(t, closed, "\nwrite <think> and </think> 😀", result{content: "write <think> and </think> 😀"})
	check(t, closed, "</think>ok", result{content: "ok"})
	check(t, neither, "\n<think>hm</think>\nok", result{reasoning: "hm", content: "ok"})
	check(t, neither, " ok <think>", result{content: " ok <think>"})
	check(t, neither, " \n", result{content: " \n"})
}

func TestSpeltOutTagsAreText(t *testing.T) {
	opened, _, _ := prompts(t)
	const text = "they wrote </think> and <tool_call>ping</tool_call>"
	if got := parse(t, opened, opened.template.vocabulary.EncodePlain(text)); !reflect.DeepEqual(got, result{reasoning: text}) {
		t.Errorf("got %#v", got)
	}
}

func TestReasoningTokensAreCounted(t *testing.T) {
	_, _, neither := prompts(t)
	parser := neither.NewParser()
	for _, id := range neither.template.vocabulary.Encode("<think>12</think>345<tool_call>ping</tool_call>") {
		parser.Push(id)
	}
	if got := parser.ReasoningTokens(); got != 4 {
		t.Errorf("got %d, want 4", got)
	}
}

func TestGLMCalls(t *testing.T) {
	opened, closed, neither := prompts(t)
	const ping = "<tool_call>ping</tool_call>"
	check(t, closed, ping+"<|observation|>", result{calls: []string{"ping{}"}})
	check(t, closed, "One.\n"+ping+"\n"+ping+"\nTwo.", result{content: "One.Two.", calls: []string{"ping{}", "ping{}"}})
	check(t, opened, "hm"+ping+" more</think>ok", result{reasoning: "hm more", content: "ok", calls: []string{"ping{}"}})
	check(t, neither, "\n<think>hm</think>\n<tool_call>f\n<arg_key>i</arg_key>\n<arg_value>7</arg_value>\n"+
		"<arg_key>s</arg_key>\n<arg_value>a</arg_value>\n</tool_call>\n<tool_call>ping\n</tool_call>",
		result{reasoning: "hm", calls: []string{`f{"i": 7, "s": "a"}`, "ping{}"}})
	check(t, closed, "<tool_call>"+argument("s", "a")+"</tool_call>"+ping, result{calls: []string{"ping{}"}})
	check(t, closed, "<tool_call>f<arg_key>s</arg_key></tool_call>", result{calls: []string{"f{}"}})

	withoutTools := render(t, picoTemplate(t), Request{Messages: []Message{user("hi")}, Thinking: new(false)})
	check(t, withoutTools, ping, result{content: ping})
}

func TestTheSchemaDecidesAnArgumentsType(t *testing.T) {
	_, closed, _ := prompts(t)
	for _, test := range [][3]string{
		{"s", "7_000", `"7_000"`}, {"s", "007", `"007"`}, {"s", "true", `"true"`}, {"s", "7", `"7"`}, {"s", "", `""`},
		{"s", "  two\n", `"  two\n"`}, {"s", `"q" \ é😀`, `"\"q\" \\ é😀"`}, {"s", `{"a": 1}`, `"{\"a\": 1}"`},
		{"s", "<think></tool_call><arg_key>", `"<think></tool_call><arg_key>"`},
		{"s", "a</arg_value> b</arg_value>\n", `"a</arg_value> b</arg_value>\n"`},
		{"i", "7", `7`}, {"i", " 12345678901234567890123\n", `12345678901234567890123`}, {"i", "seven", `"seven"`},
		{"b", "true", `true`}, {"b", "False", `false`}, {"o", `{"z": [1.0], "a": "é"}`, `{"z": [1.0], "a": "é"}`},
		{"maybe", "null", `null`}, {"maybe", "7", `"7"`}, {"maybe", "None", `"None"`},
		{"either", "7.5", `7.5`}, {"either", "007", `"007"`}, {"either", " 7", `" 7"`},
		{"code", "1", `"1"`}, {"loop", "2", `"2"`}, {"const", "3", `"3"`},
		{"unknown", "[1]", `[1]`}, {"unknown", "Oslo", `"Oslo"`}, {"unknown", `"q"`, `"\"q\""`},
	} {
		want := result{calls: []string{`f{"` + test[0] + `": ` + test[2] + `}`}}
		check(t, closed, "<tool_call>f"+argument(test[0], test[1])+"</tool_call>", want)
	}
}

func TestStringArgumentsStream(t *testing.T) {
	_, closed, _ := prompts(t)
	parser, got := closed.NewParser(), ""
	for _, id := range closed.template.vocabulary.Encode("<tool_call>f<arg_key>s</arg_key><arg_value>so far") {
		for _, call := range parser.Push(id).Calls {
			got += call.Name + call.Arguments
		}
	}
	if got != `f{"s": "so far` {
		t.Errorf("got %s", got)
	}
}

func TestCallsThatAreCutOff(t *testing.T) {
	_, closed, _ := prompts(t)
	for output, want := range map[string][]string{
		"pi":                                nil,
		"f<arg_key>s":                       {"f{}"},
		"f<arg_key>s</arg_key><arg_value>a": {`f{"s": "a"}`},
		"f" + argument("s", "a") + "<arg_key>i</arg_key><arg_value>1": {`f{"s": "a"}`},
		"f" + argument("i", "12") + "<|observation|>":                 {`f{"i": 12}`},
	} {
		check(t, closed, "<tool_call>"+output, result{calls: want, cutOff: true})
	}
}

func TestPicoRepliesAreParsed(t *testing.T) {
	template := picoTemplate(t)
	for name, want := range map[string]result{
		"unicode":          {content: "café 😀 你好 мир"},
		"add result":       {reasoning: "The tool has answered.", content: "The sum is 42."},
		"add call":         {reasoning: "I will call add.", calls: []string{`add{"a": 17, "b": 25}`}},
		"read_file call":   {reasoning: "I will call read_file.", calls: []string{`read_file{"path": "2048"}`}},
		"set_tags call":    {reasoning: "I will call set_tags.", calls: []string{`set_tags{"tags": ["sea", "ship"], "public": true}`}},
		"get_weather call": {reasoning: "I will call get_weather.", calls: []string{`get_weather{"city": "Paris"}`, `get_weather{"city": "Tokyo"}`}},
	} {
		answer := pico.Expected().Answer(name)
		if got := parse(t, render(t, template, requestOf(t, answer)), answer.OutputIDs); !reflect.DeepEqual(got, want) {
			t.Errorf("%s\n got %#v\nwant %#v", name, got, want)
		}
	}
}

// Whatever the model writes, and wherever it stops, the result does not depend on how the text was cut into tokens,
// and its calls can be sent back.
func TestAnyCutGivesTheSameResult(t *testing.T) {
	opened, closed, neither := prompts(t)
	template, random := picoTemplate(t), rand.New(rand.NewPCG(1, 2))
	fragments := []string{
		"<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>",
		"<tool_call>f", "<tool_call>f<arg_key>s</arg_key><arg_value>", "<arg_key>i</arg_key><arg_value>", argument("maybe", "null"),
		"<|user|>", "\n", ".\n", " ", " the", "7", `"`, `\`, "😀", "\xf0\x9f", "\u2003",
	}
	for range 600 {
		var output string
		for range 12 {
			output += fragments[random.IntN(len(fragments))]
		}
		prompt, ids := []*Prompt{opened, closed, neither}[random.IntN(3)], template.vocabulary.Encode(output)
		for end := range len(ids) + 1 {
			want := parse(t, prompt, ids[:end])
			other := respell(template.vocabulary, ids[:end], func() bool { return random.IntN(4) > 0 })
			if got := parse(t, prompt, other); !reflect.DeepEqual(got, want) {
				t.Fatalf("%q to token %d\ngave %#v\n and %#v", output, end, want, got)
			}
			for _, call := range want.calls {
				name, arguments, _ := strings.Cut(call, "{")
				if _, fault := callValue(ToolCall{Name: name, Arguments: "{" + arguments}); fault != nil {
					t.Fatalf("%q to token %d gave %s: %v", output, end, call, fault)
				}
			}
		}
	}
}

// What the template writes for a reply, the parser reads back, so the next turn's prompt extends this one's tokens.
func TestRepliesSurviveTheRoundTrip(t *testing.T) {
	template, random := picoTemplate(t), rand.New(rand.NewPCG(3, 4))
	fragments := []string{" ", "\n", "7", "null", `"`, `\n`, "é", "😀", "</arg_value>", "<arg_key>", "</tool_call>", "</think>"}
	for range 200 {
		var text string
		for range random.IntN(6) {
			text += fragments[random.IntN(len(fragments))]
		}
		arguments := `{"s": "` + escapeJSON(text) + `", "o": {"k": "` + escapeJSON(text) + `"}, "i": 3}`
		want := result{reasoning: "a" + text + "b", content: "c" + text + "d", calls: []string{"f" + arguments}}
		request := Request{Messages: []Message{user("hi")}, Tools: testTools()}
		prompt := render(t, template, request)
		request.NoGenerationPrompt = true
		request.Messages = append(request.Messages, Message{
			Role: RoleAssistant, Reasoning: want.reasoning, Content: want.content, ToolCalls: []ToolCall{{Name: "f", Arguments: arguments}},
		})
		whole := render(t, template, request).IDs
		if got := parse(t, prompt, whole[len(prompt.IDs):]); !slices.Equal(whole[:len(prompt.IDs)], prompt.IDs) || !reflect.DeepEqual(got, want) {
			t.Fatalf("\n got %#v\nwant %#v", got, want)
		}
	}
}
