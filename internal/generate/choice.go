package generate

import (
	"slices"
	"time"

	"github.com/lucid/lucid/internal/chat"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/tokenizer"
)

// A choice turns one continuation's tokens into events. It takes them one at a time, so the result does not depend
// on how many arrive together.
type choice struct {
	index     int
	request   *Request
	tokenizer *tokenizer.Tokenizer
	prompt    []int32
	source    *engine.Stream

	parser  *chat.Parser       // for a conversation
	decoder *tokenizer.Decoder // for a raw prompt
	stopper stopper

	scores    []Token // of the prompt, until the first event
	earlier   []Event // split from the event that is being made
	announced bool    // the first event has gone
	called    bool
	cached    int
	generated int
	reasoned  int
	finish    Finish

	// If the choice is observed: the tokens reported, and the times of the first and the last.
	timed       int
	first, last time.Time
}

func newChoice(vocabulary *tokenizer.Tokenizer, request *Request, index int, prompt prepared, stops []stopPattern) *choice {
	c := &choice{
		index:     index,
		request:   request,
		tokenizer: vocabulary,
		prompt:    prompt.ids,
		stopper:   newStopper(stops, request.IncludeStop),
	}
	if prompt.chat != nil {
		c.parser = prompt.chat.NewParser()
	} else {
		c.decoder = vocabulary.NewDecoder(tokenizer.Controls(request.KeepControls))
	}
	if request.PromptLogprobs != nil {
		c.scores = []Token{c.token(&engine.Token{Candidate: device.Candidate{ID: prompt.ids[0]}})}
	}
	return c
}

// advance appends the events of an update: as a rule one, and none while the prompt is still being scored.
func (c *choice) advance(events []Event, update *engine.Update) []Event {
	c.cached = update.CachedTokens
	for i := range update.PromptTokens {
		c.scores = append(c.scores, c.token(&update.PromptTokens[i]))
	}
	if len(update.Tokens) == 0 && update.Finish == engine.Running {
		return events
	}
	event := Event{Choice: c.index, First: !c.announced, PromptTokens: c.scores, Tokens: make([]Token, 0, len(update.Tokens))}
	c.announced, c.scores = true, nil

	for i := 0; i < len(update.Tokens) && event.Finish == Running; i++ {
		id := update.Tokens[i].ID
		event.Tokens = append(event.Tokens, c.token(&update.Tokens[i]))
		c.generated++
		isStop := update.Finish == engine.Stopped && i == len(update.Tokens)-1
		if !isStop || c.request.IncludeStop {
			c.read(&event, id)
		}
	}
	if event.Finish == Running && update.Finish != engine.Running {
		c.conclude(&event, update)
	}
	c.finish = event.Finish
	events, c.earlier = append(append(events, c.earlier...), event), nil
	return events
}

// read adds a token's text to an event.
func (c *choice) read(event *Event, id int32) {
	if c.parser == nil {
		c.emit(event, chat.Delta{Content: c.decoder.Push(id)})
		return
	}
	ids := []int32{id}
	if text := c.tokenizer.Text(id); c.request.KeepControls && c.tokenizer.Kind(id) == tokenizer.Control && !c.parser.IsTag(id) {
		ids = c.tokenizer.EncodePlain(text) // the parser drops control tokens, and passes on their spelling
	}
	before := c.parser.ReasoningTokens()
	for i := 0; i < len(ids) && event.Finish == Running; i++ {
		c.emit(event, c.parser.Push(ids[i]))
	}
	if c.parser.ReasoningTokens() > before {
		c.reasoned++
	}
}

// emit adds a delta to an event, and ends the choice at a stop string or at a call that is not wanted.
func (c *choice) emit(event *Event, delta chat.Delta) {
	text, found := c.stopper.add(delta.Content)
	c.write(event, delta.Reasoning, text)
	if found != "" {
		event.Ending = Ending{Finish: c.stopped(), StopString: found}
		return
	}
	for _, call := range delta.Calls {
		c.write(event, "", c.stopper.flush())
		if call.Index > 0 && c.request.ToolUse == OneCall {
			event.Finish = ToolCalls
			return
		}
		c.called = true
		if last := len(event.Calls) - 1; last >= 0 && event.Calls[last].Index == call.Index {
			event.Calls[last].Arguments += call.Arguments
		} else {
			event.Calls = append(event.Calls, call)
		}
	}
}

// write adds reasoning and text to an event, or starts another if they would seem to come before its calls.
func (c *choice) write(event *Event, reasoning, text string) {
	if len(event.Calls) > 0 && (reasoning != "" || text != "") {
		c.earlier, *event = append(c.earlier, *event), Event{Choice: c.index}
	}
	event.Reasoning += reasoning
	event.Text += text
}

// conclude ends a choice that the engine has ended, and releases all that was held back.
func (c *choice) conclude(event *Event, update *engine.Update) {
	if c.parser == nil {
		c.emit(event, chat.Delta{Content: c.decoder.Flush()})
	} else {
		c.emit(event, c.parser.Close())
	}
	if event.Finish != Running {
		return
	}
	c.write(event, "", c.stopper.flush())
	if update.Finish == engine.Length {
		event.Finish = Length
		return
	}
	event.Finish = c.stopped()
	if c.parser != nil && c.parser.CutOff() {
		event.Finish = Stop // a client should not run a call that the model abandoned
	}
	if id := update.Tokens[len(update.Tokens)-1].ID; slices.Contains(c.request.StopTokens, id) {
		event.StopToken = &id
	}
}

func (c *choice) stopped() Finish {
	if c.called {
		return ToolCalls
	}
	return Stop
}

func (c *choice) token(source *engine.Token) Token {
	token := Token{
		Candidate: c.candidate(source.Candidate),
		Control:   c.tokenizer.Kind(source.ID) == tokenizer.Control,
		Rank:      source.Rank,
		Top:       make([]Candidate, len(source.Top)),
	}
	for i, alternative := range source.Top {
		token.Top[i] = c.candidate(alternative)
	}
	return token
}

func (c *choice) candidate(source device.Candidate) Candidate {
	return Candidate{ID: source.ID, Bytes: c.tokenizer.Text(source.ID), Logprob: source.Logprob}
}
