package wire

import (
	"bytes"
	"encoding/json"
	"iter"
)

// The functions here find the parts of a JSON text without copying it, so a body costs little more than its own
// size however many values it holds.

// depth returns how deeply arrays and objects nest in data, which need not be valid JSON.
func depth(data []byte) int {
	level, deepest := 0, 0
	for i := 0; i < len(data); i++ {
		switch data[i] {
		case '"':
			i = closingQuote(data, i)
		case '[', '{':
			level++
			deepest = max(deepest, level)
		case ']', '}':
			level--
		}
	}
	return deepest
}

// closingQuote returns where the string that opens at start ends, or len(data) if it does not.
func closingQuote(data []byte, start int) int {
	for i := start + 1; i < len(data); i++ {
		switch data[i] {
		case '\\':
			i++
		case '"':
			return i
		}
	}
	return len(data)
}

// parts yields the elements of a valid array, or the keys and values of a valid object in turn.
func parts(data []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		inside := data[1 : len(data)-1]
		level, start := 0, 0
		for i := 0; i < len(inside); i++ {
			switch inside[i] {
			case '"':
				i = closingQuote(inside, i)
			case '[', '{':
				level++
			case ']', '}':
				level--
			case ',', ':':
				if level > 0 {
					continue
				}
				if !yield(bytes.TrimSpace(inside[start:i])) {
					return
				}
				start = i + 1
			}
		}
		if last := bytes.TrimSpace(inside[start:]); len(last) > 0 {
			yield(last)
		}
	}
}

// unquote decodes a valid JSON string.
func unquote(quoted []byte) string {
	if bytes.IndexByte(quoted, '\\') < 0 {
		return string(quoted[1 : len(quoted)-1])
	}
	var text string
	_ = json.Unmarshal(quoted, &text) // Parse has checked it
	return text
}
