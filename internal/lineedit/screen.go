package lineedit

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/mattn/go-runewidth"
)

const prompt, indent = "> ", "  "

// A screen shows a message. It breaks the rows itself, and leaves the last column empty, since terminals differ in how
// they wrap. A write that fails has nobody to be reported to.
type screen struct {
	out   io.Writer
	width func() int
	rows  []string // as drawn
	row   int      // the cursor's
}

// begin asks the terminal to mark what is pasted.
func (s *screen) begin() {
	s.rows, s.row = nil, 0
	fmt.Fprint(s.out, "\x1b[?2004h")
}

func (s *screen) end(text []rune) {
	s.draw(text, len(text))
	fmt.Fprint(s.out, "\r\n\x1b[?2004l")
}

func (s *screen) clear() {
	s.rows, s.row = nil, 0
	fmt.Fprint(s.out, "\x1b[H\x1b[2J")
}

// draw writes the rows again from the first that has changed, so that typing works below a paste taller than the terminal.
func (s *screen) draw(text []rune, cursor int) {
	rows, row, column := layOut(text, cursor, cmp.Or(s.width(), 80)-1)
	same := 0
	for same < min(len(rows), len(s.rows))-1 && rows[same] == s.rows[same] {
		same++
	}
	fmt.Fprint(s.out, move(same-s.row, 0), "\x1b[J", strings.Join(rows[same:], "\r\n"), move(row-(len(rows)-1), column))
	s.rows, s.row = rows, row
}

// layOut breaks a text into rows, and finds the cursor among them.
func layOut(text []rune, cursor, width int) (rows []string, row, column int) {
	line, used := prompt, len(prompt)
	for i, r := range text {
		shown := string(r)
		switch r {
		case '\t':
			shown = indent
		case '\n':
			shown = ""
		}
		columns := runewidth.StringWidth(shown)
		if used+columns > width {
			rows, line, used = append(rows, line), indent, len(indent)
		}
		if i == cursor {
			row, column = len(rows), used
		}
		if line, used = line+shown, used+columns; r == '\n' {
			rows, line, used = append(rows, line), indent, len(indent)
		}
	}
	if cursor == len(text) {
		row, column = len(rows), used
	}
	return append(rows, line), row, column
}

// move takes the cursor down so many rows, or up, and to a column.
func move(down, column int) string {
	vertical := ""
	if down < 0 {
		vertical = fmt.Sprintf("\x1b[%dA", -down)
	} else if down > 0 {
		vertical = fmt.Sprintf("\x1b[%dB", down)
	}
	return fmt.Sprintf("%s\x1b[%dG", vertical, column+1)
}
