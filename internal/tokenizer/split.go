package tokenizer

import (
	"unicode"
	"unicode/utf8"
)

// rules is what differs between families of byte-level BPE.
type rules struct {
	split        splitter
	nfc          bool // Text is first normalised to NFC.
	ignoreMerges bool // A piece that is in the vocabulary is one token, whether or not merging reaches it.
}

// A splitter returns the length of the first piece of a text that is not empty. Each does by hand what a regular
// expression does in Hugging Face's tokenizers: Go's regexp has no look-ahead, and backtracking is not linear.
type splitter func(text string) int

const (
	llama3Pattern = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	qwen2Pattern  = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
)

// splitLlama3 matches llama3Pattern, which GLM uses too.
func splitLlama3(text string) int { return splitWords(text, 3) }

// splitQwen2 matches qwen2Pattern.
func splitQwen2(text string) int { return splitWords(text, 1) }

func splitWords(text string, maxDigits int) int {
	if length := contraction(text, true); length > 0 {
		return length
	}
	first, size := classAt(text, 0)
	switch first {
	case letter:
		return skip(text, size, letter)
	case number:
		end := size
		for range maxDigits - 1 {
			if next, size := classAt(text, end); next == number {
				end += size
			}
		}
		return end
	}
	second, _ := classAt(text, size)
	if second == letter && !isLineBreak(text[0]) {
		return skip(text, size, letter)
	}
	if first == symbol || text[0] == ' ' && second == symbol {
		end := skip(text, size, symbol)
		for end < len(text) && isLineBreak(text[end]) {
			end++
		}
		return end
	}
	end := skip(text, size, space)
	for last := end; last > 0; last-- {
		if isLineBreak(text[last-1]) {
			return last
		}
	}
	return leaveLastSpace(text, end)
}

// splitGPT2 matches 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
func splitGPT2(text string) int {
	if length := contraction(text, false); length > 0 {
		return length
	}
	first, size := classAt(text, 0)
	if first != space {
		return skip(text, size, first)
	}
	if second, _ := classAt(text, size); text[0] == ' ' && second != space && second != endOfText {
		return skip(text, size, second)
	}
	return leaveLastSpace(text, skip(text, size, space))
}

// splitSmolLM makes each digit a piece, and splits the text between digits as GPT-2 does.
func splitSmolLM(text string) int {
	first, size := classAt(text, 0)
	switch first {
	case number:
		return size
	case space:
		end := skip(text, size, space)
		if next, _ := classAt(text, end); next == number {
			return end
		}
	}
	return splitGPT2(text)
}

// leaveLastSpace matches \s+(?!\S)|\s+ on white space that runs to end: its last character goes with the next word.
func leaveLastSpace(text string, end int) int {
	if _, size := utf8.DecodeLastRuneInString(text[:end]); end < len(text) && size < end {
		return end - size
	}
	return end
}

// contraction returns the length of the English ending, such as 'll, that text starts with, or 0.
func contraction(text string, anyCase bool) int {
	if text[0] != '\'' {
		return 0
	}
	first, size := utf8.DecodeRuneInString(text[1:])
	second, _ := utf8.DecodeRuneInString(text[1+size:])
	if anyCase {
		if first == 'ſ' { // The long s folds to s.
			return 1 + size
		}
		first, second = first|0x20, second|0x20
	}
	switch {
	case first == 's', first == 't', first == 'm', first == 'd':
		return 2
	case first == 'r' && second == 'e', first == 'v' && second == 'e', first == 'l' && second == 'l':
		return 3
	}
	return 0
}

type class uint8

const (
	endOfText class = iota
	letter          // \p{L}
	number          // \p{N}
	space           // \s
	symbol          // Anything else, bytes that are not UTF-8 included.
)

// classAt returns the class and size of the character at an offset.
func classAt(text string, at int) (class, int) {
	if at >= len(text) {
		return endOfText, 0
	}
	switch c := text[at]; {
	case 'a' <= c|0x20 && c|0x20 <= 'z':
		return letter, 1
	case c == ' ', '\t' <= c && c <= '\r':
		return space, 1
	case '0' <= c && c <= '9':
		return number, 1
	case c < utf8.RuneSelf:
		return symbol, 1
	}
	switch r, size := utf8.DecodeRuneInString(text[at:]); {
	case unicode.IsLetter(r):
		return letter, size
	case unicode.IsNumber(r):
		return number, size
	case unicode.IsSpace(r):
		return space, size
	default:
		return symbol, size
	}
}

// skip returns the end of the run of a class that starts at an offset.
func skip(text string, at int, run class) int {
	for {
		next, size := classAt(text, at)
		if next != run {
			return at
		}
		at += size
	}
}

func isLineBreak(c byte) bool { return c == '\r' || c == '\n' }
