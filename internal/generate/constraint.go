package generate

import (
	"cmp"
	"errors"

	"github.com/lucid/lucid/internal/chat"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/grammar"
)

// forbidden is the bias of a token that must never be drawn. It is finite, as back ends require.
const forbidden = -1e9

// A constraint limits the tokens of each of a request's choices. The zero value limits nothing.
type constraint struct {
	grammar *grammar.Grammar
	field   string // the one to blame
	// budget, if set, is the number of tokens after which reasoningEnd is forced.
	budget       *int
	reasoningEnd int32
}

// constrain compiles what a request asks of its output. The prompt is nil for raw prompts.
func (g *Generator) constrain(request *Request, prompt *chat.Prompt) (constraint, error) {
	var c constraint
	rules := chat.Rules{MustCall: request.MustCall, OnlyTool: request.OnlyTool, OneCall: request.ToolUse == OneCall}
	if request.ToolUse != NoCalls {
		rules.Strict = request.StrictTools
	}
	if budget := request.ThinkingBudget; prompt != nil && budget != nil && *budget < min(g.context, *cmp.Or(request.MaxTokens, &g.context)) {
		if id, thinks := prompt.ReasoningEnd(); thinks {
			c.budget, c.reasoningEnd, c.field = budget, id, "thinking"
		}
	}
	if rules.MustCall || len(rules.Strict) > 0 {
		c.field = "tools"
	}
	var err error
	if request.Format != nil {
		if rules.Text, err = request.Format.expression(); err != nil {
			return c, invalid(request.Format.Field, "%v", err)
		}
		if !rules.MustCall {
			c.field = request.Format.Field
		}
	}
	if c.field == "" {
		return c, nil
	}
	if request.IgnoreEOS && c.field != "thinking" {
		return c, invalid("ignore_eos", "cannot go with a format or forced calls, after which only an end token may come")
	}
	whole := rules.Text
	if prompt != nil {
		prompt.Verbatim = request.Format != nil && request.Format.Schema == nil
		if whole, err = prompt.Grammar(rules); err != nil {
			return c, err
		}
	}
	// In a choice between text and calls, a format that nothing matches would go unnoticed.
	if rules.Text != nil && prompt != nil && len(request.Chat.Tools) > 0 {
		if _, err := grammar.Compile(g.maskable(), rules.Text); err != nil {
			return c, invalid(request.Format.Field, "%v", err)
		}
	}
	if c.grammar, err = grammar.Compile(g.maskable(), whole); err != nil {
		return c, invalid(c.field, "%v", err)
	}
	return c, nil
}

func (f *Format) expression() (*grammar.Expr, error) {
	switch {
	case f.Regex != nil:
		return grammar.Regex(*f.Regex)
	case f.Schema == nil:
		return grammar.Choices(f.Choices...), nil
	}
	schema, err := grammar.ParseSchema(f.Schema)
	if err != nil {
		return nil, err
	}
	return schema.JSON()
}

// start returns the engine's constraint for one choice, or nil.
func (c *constraint) start() engine.Constraint {
	if c.grammar == nil {
		return nil
	}
	matcher := c.grammar.NewMatcher()
	if c.budget != nil {
		matcher.Force(c.reasoningEnd, *c.budget)
	}
	return matcher
}

// blame gives the client the fault for a constraint that proved too complex only as it ran.
func (c *constraint) blame(err error) error {
	if errors.Is(err, grammar.ErrTooComplex) {
		return invalid(c.field, "%v", grammar.ErrTooComplex)
	}
	return err
}
