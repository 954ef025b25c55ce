package lineedit

import (
	"errors"
	"io"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
)

const left, right, up, down, home, backspace = "\x1b[D", "\x1b[C", "\x1b[A", "\x1b[B", "\x1b[H", "\x7f"

func TestKeys(t *testing.T) {
	for keys, want := range map[string][]string{
		"ab" + left + "x" + right + right + "y\r":                   {"axby"},
		"é日本" + backspace + "\r":                                    {"é日"},
		"ae\u0301b" + left + backspace + "\r":                       {"ab"},
		"ab" + home + backspace + "\x1b[3~\x04c\r":                  {"c"},
		"one two  \x17three\x1bb\x1bb\x1bf!\r":                      {"one! three"},
		"abcd" + left + "\x0b" + left + "\x15\r":                    {"c"},
		"wrong" + left + "\x03café\r\x03more\r":                     {"café"},
		"wrong\x1b\x03ok\r\x04more\r":                               {"ok"},
		"a\r\nb\n\r":                                                {"a", "b", ""},
		"a\rb\rb\r\r" + up + up + up + "!\r":                        {"a", "b", "b", "", "a!"},
		"a\rnew" + up + "x" + down + down + "\r" + up + up + "\r":   {"a", "new", "a"},
		pasteStart + "a\r\n\tb\x03\x1b[31m\r" + pasteEnd + "c\r":    {"a\n\tb\nc"},
		"a\x1b\rb\x1b[24~\x1bOP\x00\r" + up + backspace + "c\r\x04": {"a\nb", "a\nc"},
	} {
		editor := New(strings.NewReader(keys), io.Discard, func() int { return 0 })
		var got []string
		message, err := editor.Read()
		for ; err == nil; message, err = editor.Read() {
			got = append(got, message)
		}
		if !slices.Equal(got, want) || !errors.Is(err, io.EOF) {
			t.Errorf("%q gave %q and %v, want %q", keys, got, err, want)
		}
	}
}

// A terminal understands what a screen writes. Its only wide character is 日, and it fails on any wrap.
type terminal struct {
	t           *testing.T
	cells       [200][columns]rune
	row, column int
}

const columns = 9

func (m *terminal) Write(p []byte) (int, error) {
	for _, part := range regexp.MustCompile(`(?s)\x1b\[\??(\d*)([A-Za-z])|.`).FindAllStringSubmatch(string(p), -1) {
		count, _ := strconv.Atoi(part[1])
		switch r := []rune(part[0])[0]; {
		case part[2] == "A":
			m.row -= count
		case part[2] == "B":
			m.row += count
		case part[2] == "G":
			m.column = count - 1
		case part[2] == "J":
			clear(m.cells[m.row][m.column:])
			clear(m.cells[m.row+1:])
		case part[2] != "":
		case r == '\r':
			m.column = 0
		case r == '\n':
			m.row++
		default:
			m.cells[m.row][m.column] = r
			if m.column++; r == '日' {
				m.column++
			}
			if m.column >= columns {
				m.t.Fatal("a row reached the last column")
			}
		}
	}
	return len(p), nil
}

// shown returns the characters before the cursor and those from it on, without the prompt and the indents.
func (m *terminal) shown() (before, after string) {
	for row := range m.cells {
		for column, r := range m.cells[row] {
			switch {
			case r == 0 || column < len(prompt):
			case row < m.row || row == m.row && column < m.column:
				before += string(r)
			default:
				after += string(r)
			}
		}
	}
	return before, after
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestTheScreenShowsTheTextAndTheCursor(t *testing.T) {
	keys := []string{"a", "b", "日", "日", "é", " ", "c", "日", "\x1b\r", left, left, right, backspace, "\x1b[3~", "\x17", home, "\x05"}
	for seed := range uint64(20) {
		random, screen, pressed := rand.New(rand.NewPCG(seed, 0)), &terminal{t: t}, 0
		var editor *Editor
		editor = New(readerFunc(func(p []byte) (int, error) {
			flat := func(text []rune) string { return strings.ReplaceAll(string(text), "\n", "") }
			if before, after := screen.shown(); before != flat(editor.text[:editor.cursor]) || after != flat(editor.text[editor.cursor:]) {
				t.Fatalf("seed %d: the screen has %q and %q, for %q at %d", seed, before, after, string(editor.text), editor.cursor)
			}
			if pressed++; pressed > 100 {
				return 0, iotest.ErrTimeout
			}
			return copy(p, keys[random.IntN(len(keys))]), nil
		}), screen, func() int { return columns })
		if _, err := editor.Read(); !errors.Is(err, iotest.ErrTimeout) {
			t.Fatal(err)
		}
	}
}
