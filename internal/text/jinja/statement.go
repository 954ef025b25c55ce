package jinja

import (
	"slices"
	"strings"
)

// statement is compiled template text and tags.
type statement func(*renderer) flow

// flow is how a statement ended.
type flow uint8

const (
	flowOn flow = iota
	flowBreak
	flowContinue
)

// statements parses up to a tag with one of the names, which it returns, or with no names to the end of the template.
func (p *parser) statements(until ...string) (statement, string) {
	defer p.nest()()
	opened := p.line
	var all []statement
	block := func(r *renderer) flow {
		r.enter()
		result := flowOn
		for i := 0; i < len(all) && result == flowOn; i++ {
			result = all[i](r)
		}
		r.leave()
		return result
	}
	for {
		switch t := p.next(); t.kind {
		case tokenText:
			all = append(all, func(r *renderer) flow { r.line = t.line; r.out.literal(t.text); return flowOn })
		case tokenOutput:
			all = append(all, output(p.tuple(p.expression)))
			p.closeTag()
		case tokenStatement:
			name := p.name()
			if slices.Contains(until, name) {
				return block, name
			}
			tag := p.tag(name, t.line)
			all = append(all, func(r *renderer) flow { r.line = t.line; return tag(r) })
			p.closeTag()
		default:
			if len(until) > 0 {
				failAt(opened, "the block that starts here has no %s", until[len(until)-1])
			}
			return block, ""
		}
	}
}

// body parses the end of a tag and then the statements that it encloses.
func (p *parser) body(until ...string) (statement, string) {
	p.accept(":")
	p.closeTag()
	return p.statements(until...)
}

// closedBody is body for statements whose output is captured, which break and continue cannot leave.
func (p *parser) closedBody(until string) statement {
	inLoop := p.inLoop
	p.inLoop = false
	body, _ := p.body(until)
	p.inLoop = inLoop
	return body
}

func output(value expression) statement {
	return func(r *renderer) flow {
		r.out.add(r.str(value(r)))
		return flowOn
	}
}

func scoped(body statement) statement {
	return func(r *renderer) flow { return r.within(&scope{parent: r.scope}, body) }
}

func (p *parser) tag(name string, line int) statement {
	switch name {
	case "if":
		return p.ifTag()
	case "for":
		return p.forTag()
	case "set":
		return p.setTag()
	case "macro":
		return p.macroTag()
	case "filter":
		return output(p.capturedBlock(p.filters(p.filter()), "endfilter"))
	case "generation": // transformers marks the assistant's text with it, for training.
		return scoped(p.closedBody("endgeneration"))
	case "break", "continue":
		if !p.inLoop {
			failAt(line, "%s outside a loop", name)
		}
		if name == "break" {
			return func(*renderer) flow { return flowBreak }
		}
		return func(*renderer) flow { return flowContinue }
	}
	if strings.HasPrefix(name, "end") || name == "else" || name == "elif" {
		failAt(line, "unexpected %s", name)
	}
	failAt(line, "the tag %q is not supported", name)
	return nil
}

func (p *parser) ifTag() statement {
	var conditions []expression
	var branches []statement
	end := "elif"
	for end == "elif" {
		var branch statement
		conditions = append(conditions, p.tuple(p.or))
		branch, end = p.body("elif", "else", "endif")
		branches = append(branches, branch)
	}
	if end == "else" {
		branch, _ := p.body("endif")
		conditions, branches = append(conditions, constant(true)), append(branches, branch)
	}
	return func(r *renderer) flow {
		for i, condition := range conditions {
			if truth(condition(r)) {
				return branches[i](r)
			}
		}
		return flowOn
	}
}

func (p *parser) setTag() statement {
	target := p.target()
	var value expression
	if p.accept("=") {
		value = p.tuple(p.expression)
	} else {
		value = p.capturedBlock(p.filters(), "endset")
	}
	return func(r *renderer) flow {
		target(r, r.scope, value(r))
		return flowOn
	}
}

// capturedBlock parses a body whose value is its output, filtered.
func (p *parser) capturedBlock(filter suffix, until string) expression {
	body := scoped(p.closedBody(until))
	return func(r *renderer) Value {
		line := r.line
		text := r.capture(body)
		r.line = line
		return filter(r, text)
	}
}

// target assigns a value to a name, to a namespace's field, or to several of them by unpacking.
type target func(r *renderer, s *scope, value Value)

func (p *parser) target() target {
	defer p.nest()()
	line := p.line
	targets := []target{p.singleTarget()}
	if !p.peekIs(",") {
		return targets[0]
	}
	for p.accept(",") && !p.peekIs(")") {
		targets = append(targets, p.singleTarget())
	}
	return func(r *renderer, s *scope, value Value) {
		r.line = line
		items := r.iterate(value)
		if len(items) != len(targets) {
			r.fail("cannot unpack %d values into %d names", len(items), len(targets))
		}
		for i, target := range targets {
			target(r, s, items[i])
		}
	}
}

func (p *parser) singleTarget() target {
	if p.accept("(") {
		inner := p.target()
		p.expect(")")
		return inner
	}
	name := p.name()
	if !p.accept(".") {
		return func(_ *renderer, s *scope, value Value) { s.set(name, value) }
	}
	var field Value = Literal(p.name())
	return func(r *renderer, _ *scope, value Value) {
		found, _ := r.lookUp(name)
		space, ok := found.(*namespace)
		if !ok {
			r.fail("cannot set a field of %s, which is not a namespace", name)
		}
		space.fields.set(field, value)
	}
}

func (p *parser) macroTag() statement {
	name := p.name()
	var names []string
	var defaults []expression
	p.expect("(")
	p.commaList(")", func() {
		names = append(names, p.name())
		fallback := constant(undefined{names[len(names)-1]})
		if p.accept("=") {
			fallback = p.expression()
		}
		defaults = append(defaults, fallback)
	})
	body := p.closedBody("endmacro")
	return func(r *renderer) flow {
		home := r.scope
		home.set(name, function(func(r *renderer, args arguments) Value {
			values, line, caller := args.match(r, names), r.line, r.scope
			r.scope = &scope{parent: home}
			for i, value := range values {
				if is[absent](value) {
					value = defaults[i](r)
				}
				r.scope.set(names[i], value)
			}
			text := r.capture(body)
			r.line, r.scope = line, caller
			return text
		}))
		return flowOn
	}
}
