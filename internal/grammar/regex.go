package grammar

import (
	"errors"
	"fmt"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"
)

// maxPattern bounds a regular expression's bytes. Parsing one can take thousands of times its size.
const maxPattern = 8 << 10

// Regex matches the texts that a regular expression, in the syntax of package regexp, matches from start to end.
func Regex(pattern string) (*Expr, error) {
	b := allowance
	a, err := parseRegex(&b, pattern, true)
	if err != nil {
		return nil, fmt.Errorf("the regular expression cannot be enforced: %w", err)
	}
	e := newSpeller(false).spellWithin(&b, a, 0, Unbounded)
	return e, b.err()
}

// parseRegex returns the texts that a pattern matches as a whole, or else anywhere.
func parseRegex(b *budget, pattern string, whole bool) (*automaton, error) {
	if len(pattern) > maxPattern {
		return nil, fmt.Errorf("it has %d bytes, and the most is %d", len(pattern), maxPattern)
	}
	if !b.spend(parsingCost(pattern)) {
		return nil, ErrTooComplex
	}
	tree, err := syntax.Parse(withGoEscapes(pattern), syntax.Perl)
	if err != nil {
		return nil, fmt.Errorf("%w; use RE2's syntax, which has no look-around, back-references or repeat counts above 1000", err)
	}
	if a := countedClass(tree, whole); a != nil {
		return a, nil
	}
	if !b.spend(8 * expandedSize(tree)) {
		return nil, ErrTooComplex
	}
	if !whole {
		anything := &syntax.Regexp{Op: syntax.OpStar, Sub: []*syntax.Regexp{{Op: syntax.OpAnyChar}}}
		tree = &syntax.Regexp{Op: syntax.OpConcat, Sub: []*syntax.Regexp{anything, tree, anything}}
	}
	program, err := syntax.Compile(tree.Simplify())
	if err != nil {
		return nil, err
	}
	for _, in := range program.Inst {
		if in.Op == syntax.InstEmptyWidth && syntax.EmptyOp(in.Arg)&^(syntax.EmptyBeginText|syntax.EmptyEndText) != 0 {
			return nil, errors.New(`it has \b, \B or an anchor under (?m); spell out the characters on either side`)
		}
	}
	a := fromProgram(b, program)
	return a, b.err()
}

// parsingCost allows for Unicode classes, and for ranges that ignore case, which the parser folds a character at a time.
func parsingCost(pattern string) int {
	cost := len(pattern) + 3000*strings.Count(strings.ToLower(pattern), `\p`)
	for _, group := range strings.Split(pattern, "(?")[1:] {
		if strings.HasPrefix(strings.TrimLeft(group, "msU"), "i") {
			return cost + 30_000*strings.Count(pattern, "-")
		}
	}
	return cost
}

// countedClass returns the automaton of a pattern such as ^[a-z]{1,64}$, or nil for any other. It has one state and a
// limit on its length, so its masks repeat.
func countedClass(tree *syntax.Regexp, whole bool) *automaton {
	if parts := tree.Sub; tree.Op == syntax.OpConcat && len(parts) == 3 && parts[0].Op == syntax.OpBeginText && parts[2].Op == syntax.OpEndText {
		tree, whole = parts[1], true
	}
	if !whole || tree.Op != syntax.OpRepeat || tree.Max < 0 || tree.Sub[0].Op != syntax.OpCharClass {
		return nil
	}
	a := anyText()
	a.labels[0], a.length = runesOf(&syntax.Inst{Rune: tree.Sub[0].Rune}), span{tree.Min, tree.Max}
	return a
}

// withGoEscapes rewrites \uXXXX, which JSON Schema's patterns have and Go's lack.
func withGoEscapes(pattern string) string {
	var out strings.Builder
	for i := 0; i < len(pattern); i++ {
		switch rest := pattern[i:]; {
		case len(rest) >= 6 && rest[:2] == `\u` && strings.Trim(rest[2:6], "0123456789abcdefABCDEF") == "":
			out.WriteString(`\x{` + rest[2:6] + `}`)
			i += 5
		case len(rest) >= 2 && rest[0] == '\\':
			out.WriteString(rest[:2])
			i++
		default:
			out.WriteByte(rest[0])
		}
	}
	return out.String()
}

// expandedSize estimates a pattern's size once its repeats are written out.
func expandedSize(tree *syntax.Regexp) int {
	size := 1 + len(tree.Rune)/8
	if tree.Op == syntax.OpLiteral {
		size = len(tree.Rune)
	}
	for _, sub := range tree.Sub {
		size += expandedSize(sub)
	}
	if tree.Op == syntax.OpRepeat {
		size *= max(tree.Min, tree.Max, 1)
	}
	return size
}

// fromProgram removes the instructions that read nothing.
func fromProgram(b *budget, program *syntax.Prog) *automaton {
	type place struct {
		pc           uint32
		start, ended bool // nothing has been read; $ has been passed
	}
	return explore(b, place{pc: uint32(program.Start), start: true}, func(from place, add func(runeSet, place)) (final bool) {
		seen := map[place]bool{}
		for stack := []place{from}; len(stack) > 0 && b.spend(2); {
			p := stack[len(stack)-1]
			if stack = stack[:len(stack)-1]; seen[p] {
				continue
			}
			seen[p] = true
			in := &program.Inst[p.pc]
			p.pc = in.Out
			switch in.Op {
			case syntax.InstAlt, syntax.InstAltMatch:
				stack = append(stack, p, place{in.Arg, p.start, p.ended})
			case syntax.InstCapture, syntax.InstNop:
				stack = append(stack, p)
			case syntax.InstEmptyWidth:
				p.ended = p.ended || syntax.EmptyOp(in.Arg)&syntax.EmptyEndText != 0
				if p.start || syntax.EmptyOp(in.Arg)&syntax.EmptyBeginText == 0 {
					stack = append(stack, p)
				}
			case syntax.InstMatch:
				final = true
			case syntax.InstRune, syntax.InstRune1, syntax.InstRuneAny, syntax.InstRuneAnyNotNL:
				if !p.ended {
					add(runesOf(in), place{pc: in.Out})
				}
			case syntax.InstFail:
			}
		}
		return final
	})
}

func runesOf(in *syntax.Inst) runeSet {
	var set runeSet
	if len(in.Rune) == 1 {
		first := in.Rune[0]
		set = runeSet{{first, first}}
		for r := unicode.SimpleFold(first); r != first && syntax.Flags(in.Arg)&syntax.FoldCase != 0; r = unicode.SimpleFold(r) {
			set = append(set, runeRange{r, r})
		}
		slices.SortFunc(set, func(a, b runeRange) int { return int(a.low - b.low) })
	}
	for i := 0; i+1 < len(in.Rune); i += 2 {
		set = append(set, runeRange{in.Rune[i], in.Rune[i+1]})
	}
	return set.intersect(allRunes())
}
