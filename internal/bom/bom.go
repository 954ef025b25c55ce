// Package bom removes the byte order mark that some editors put first in a UTF-8 file.
package bom

// Mark is the byte order mark.
const Mark = "\ufeff"

// Trim returns text without its mark, if it has one.
func Trim[T string | []byte](text T) T {
	if len(text) >= len(Mark) && string(text[:len(Mark)]) == Mark {
		return text[len(Mark):]
	}
	return text
}
