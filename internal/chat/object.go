package chat

import (
	"encoding/json"
	"strings"
)

// maxNesting keeps a call's arguments shallow enough to be sent back inside a request.
const maxNesting = 48

// An objectReader passes on a JSON object as the model writes it. It holds back whatever could not be closed if the
// text ended there (a key, half a number, half an escape), so that what it has passed on always becomes an object.
type objectReader struct {
	out     *reply
	state   objectState
	closers []byte // of the open objects and arrays
	held    []byte
	mark    int // where the key, scalar or escape that is being read starts in held
}

type objectState uint8

const (
	beforeObject objectState = iota
	beforeKey
	inKey
	beforeColon
	beforeValue
	inString
	inEscape
	inScalar
	afterValue
	objectEnded
	objectBroken // The model wrote something other than JSON.
	escapeBroken // It did so inside a string.
)

func isBlank(c byte) bool { return c == ' ' || c == '\n' || c == '\r' || c == '\t' }

func (o *objectReader) text(text string) {
	var ready []byte
	for i := 0; i < len(text) && o.state < objectEnded; i++ {
		if o.state == inScalar && (isBlank(text[i]) || strings.IndexByte(",]}", text[i]) >= 0) {
			if o.state = objectBroken; !json.Valid(o.held[o.mark:]) {
				break
			}
			ready, o.held, o.state = append(ready, o.held...), o.held[:0], afterValue
		}
		if o.take(text[i]) {
			ready, o.held = append(ready, o.held...), o.held[:0]
		}
	}
	o.out.arguments(string(ready))
}

// take adds a byte to what is held, and reports whether all that can now be passed on.
func (o *objectReader) take(c byte) bool {
	switch o.state {
	case inString, inEscape:
		return o.takeInString(c)
	case inKey:
		o.held = append(o.held, c)
		if c == '"' && json.Valid(o.held[o.mark:]) {
			o.state = beforeColon
		}
		return false
	case inScalar:
		o.held = append(o.held, c)
		return false
	case beforeObject:
		if isBlank(c) {
			return false
		}
	}
	o.mark, o.held = len(o.held), append(o.held, c)
	last := len(o.closers) - 1
	switch {
	case isBlank(c):
	case c == '{' && o.state == beforeObject, (c == '{' || c == '[') && o.state == beforeValue && last+1 < maxNesting:
		o.closers = append(o.closers, map[byte]byte{'{': '}', '[': ']'}[c])
		o.nextMember()
		return true
	case o.state == beforeObject:
		o.state = objectBroken
	case c == o.closers[last] && (o.state == afterValue || o.state == beforeKey || o.state == beforeValue && c == ']'):
		if o.state != afterValue {
			o.held = append(o.held[:0], c) // without any comma that came last
		}
		if o.closers, o.state = o.closers[:last], afterValue; last == 0 {
			o.state = objectEnded
		}
		return true
	case c == ',' && o.state == afterValue:
		o.nextMember()
	case c == '"' && o.state == beforeKey:
		o.state = inKey
	case c == ':' && o.state == beforeColon:
		o.state = beforeValue
	case c == '"' && o.state == beforeValue:
		o.state = inString
		return true
	case o.state == beforeValue && strings.IndexByte("-0123456789tfn", c) >= 0:
		o.state = inScalar
	default:
		o.state = objectBroken
	}
	return false
}

func (o *objectReader) nextMember() {
	if o.state = beforeValue; o.closers[len(o.closers)-1] == '}' {
		o.state = beforeKey
	}
}

func (o *objectReader) takeInString(c byte) bool {
	o.held = append(o.held, c)
	switch {
	case o.state == inEscape && o.held[1] == 'u' && len(o.held) < len(`\u0000`):
		return false
	case o.state == inEscape:
		if o.state = inString; !json.Valid([]byte(`"` + string(o.held) + `"`)) {
			o.state = escapeBroken
		}
		return o.state == inString
	case c == '\\':
		o.state = inEscape
		return false
	case c == '"':
		o.state = afterValue
	case c < ' ': // Models write line breaks as they are.
		o.held = append(o.held[:0], escapeJSON(string(c))...)
	}
	return true
}

// quoting reports whether a tag that comes now is part of a string.
func (o *objectReader) quoting() bool { return o.state == inString }

// end closes what is open, and reports whether the model had. Nothing at all is a call without arguments.
func (o *objectReader) end() (whole bool) {
	if o.state == objectEnded {
		return true
	}
	if len(o.closers) == 0 {
		o.out.arguments("{}")
		return o.state == beforeObject
	}
	if o.state == inString || o.state == inEscape || o.state == escapeBroken {
		o.out.arguments(`"`)
	}
	for i := range o.closers {
		o.out.arguments(string(o.closers[len(o.closers)-1-i]))
	}
	return false
}
