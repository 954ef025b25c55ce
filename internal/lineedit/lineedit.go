// Package lineedit reads messages from a terminal in raw mode, with editing and history.
//
// The editor of golang.org/x/term gives every character one column, and so garbles Chinese and emoji.
package lineedit

import (
	"bufio"
	"io"
	"slices"
	"strings"
	"unicode"
)

// An Editor keeps the history of one terminal.
type Editor struct {
	keys    *bufio.Reader
	screen  screen
	history []string

	text    []rune
	cursor  int
	drafts  []string // the history as edited for this message, and last the new text
	current int      // in drafts
	pasting bool
	last    string // the previous key
}

// New returns an editor. width gives the terminal's columns, or 0 if they are not known.
func New(keys io.Reader, out io.Writer, width func() int) *Editor {
	return &Editor{keys: bufio.NewReader(keys), screen: screen{out: out, width: width}}
}

// The keys that are not plain characters.
const (
	pasteStart, pasteEnd = "\x1b[200~", "\x1b[201~"
	interrupt, endOfFile = "\x03", "\x04"
)

// Read returns the next message. Pasted lines make one. On an empty line Ctrl-C and Ctrl-D give [io.EOF].
func (e *Editor) Read() (string, error) {
	e.drafts, e.current = append(slices.Clone(e.history), ""), len(e.history)
	e.replace("")
	e.screen.begin()
	defer func() { e.screen.end(e.text) }()
	for {
		if e.keys.Buffered() == 0 && !e.pasting {
			e.screen.draw(e.text, e.cursor)
		}
		key, err := e.readKey()
		if err != nil {
			return "", err
		}
		before := e.last
		switch e.last = key; {
		case key == pasteStart, key == pasteEnd:
			e.pasting = key == pasteStart
		case key == "\n" && before == "\r":
		case e.pasting:
			e.insert(strings.ReplaceAll(key, "\r", "\n"))
		case key == "\r", key == "\n":
			message := string(e.text)
			if strings.TrimSpace(message) != "" {
				e.history = slices.Compact(append(e.history, message))
			}
			return message, nil
		case len(e.text) == 0 && (key == interrupt || key == endOfFile):
			return "", io.EOF
		default:
			e.edit(key)
		}
	}
}

// readKey returns a character, or a whole escape sequence.
func (e *Editor) readKey() (string, error) {
	for key := ""; ; {
		r, _, err := e.keys.ReadRune()
		if err != nil {
			return "", err
		}
		if r == '\x1b' || r < ' ' && key != "\x1b" { // which ends any unfinished sequence
			key = ""
		}
		key += string(r)
		parameter := strings.HasPrefix(key, "\x1b[") && r < '@'
		switch {
		case key == "\x1b", key == "\x1b[", key == "\x1bO", parameter:
		case key == "\x1b"+interrupt: // Escape was pressed alone.
			return interrupt, nil
		default:
			return key, nil
		}
	}
}

// edit follows readline's keys.
func (e *Editor) edit(key string) {
	switch key {
	case "\x1b[D", "\x1bOD", "\x02":
		e.cursor = e.step(-1)
	case "\x1b[C", "\x1bOC", "\x06":
		e.cursor = e.step(1)
	case "\x1b[1;5D", "\x1b[1;3D", "\x1bb":
		e.cursor = e.word(-1)
	case "\x1b[1;5C", "\x1b[1;3C", "\x1bf":
		e.cursor = e.word(1)
	case "\x1b[H", "\x1bOH", "\x1b[1~", "\x01":
		e.cursor = 0
	case "\x1b[F", "\x1bOF", "\x1b[4~", "\x05":
		e.cursor = len(e.text)
	case "\x1b[A", "\x1bOA", "\x10":
		e.recall(-1)
	case "\x1b[B", "\x1bOB", "\x0e":
		e.recall(1)
	case "\x7f", "\b":
		e.deleteTo(e.step(-1))
	case "\x1b[3~", endOfFile:
		e.deleteTo(e.step(1))
	case "\x17", "\x1b\x7f":
		e.deleteTo(e.word(-1))
	case "\x15":
		e.deleteTo(0)
	case "\x0b":
		e.deleteTo(len(e.text))
	case interrupt:
		e.replace("")
	case "\x1b\r":
		e.insert("\n")
	case "\x0c":
		e.screen.clear()
	default:
		e.insert(key)
	}
}

// insert ignores other control characters, and escape sequences.
func (e *Editor) insert(key string) {
	if r := []rune(key)[0]; !unicode.IsControl(r) || r == '\n' || r == '\t' {
		e.text = slices.Insert(e.text, e.cursor, r)
		e.cursor++
	}
}

func (e *Editor) deleteTo(place int) {
	from, to := min(place, e.cursor), max(place, e.cursor)
	e.text, e.cursor = slices.Delete(e.text, from, to), from
}

func (e *Editor) replace(text string) {
	e.text = []rune(text)
	e.cursor = len(e.text)
}

func (e *Editor) recall(direction int) {
	if next := e.current + direction; next >= 0 && next < len(e.drafts) {
		e.drafts[e.current], e.current = string(e.text), next
		e.replace(e.drafts[next])
	}
}

// step returns the place one character from the cursor. Accents stay with their letter.
func (e *Editor) step(direction int) int {
	place := min(max(e.cursor+direction, 0), len(e.text))
	for place > 0 && place < len(e.text) && unicode.IsMark(e.text[place]) {
		place += direction
	}
	return place
}

// word returns the far end of the next word from the cursor.
func (e *Editor) word(direction int) int {
	place := e.cursor
	for _, space := range []bool{true, false} {
		for i := place + min(direction, 0); i >= 0 && i < len(e.text) && unicode.IsSpace(e.text[i]) == space; i += direction {
			place += direction
		}
	}
	return place
}
