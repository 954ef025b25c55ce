package tokenizer

import (
	"cmp"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// toNFC normalises a text. Package norm alone breaks a run of over 30 marks with a character of its own.
func toNFC(text string) string {
	normal := norm.NFC.String(text)
	if normal == text || strings.Count(normal, norm.GraphemeJoiner) == strings.Count(text, norm.GraphemeJoiner) || !utf8.ValidString(text) {
		return normal
	}
	return compose(decompose(text))
}

type combining struct {
	r     rune
	class uint8 // 0 for a character that starts a cluster
}

func decompose(text string) (all []combining) {
	for _, whole := range text {
		for _, r := range norm.NFD.String(string(whole)) {
			all = append(all, combining{r, norm.NFD.PropertiesString(string(r)).CCC()})
		}
	}
	for start, end := 0, 0; start < len(all); start = end + 1 {
		for end = start; end < len(all) && all[end].class != 0; {
			end++
		}
		slices.SortStableFunc(all[start:end], func(a, b combining) int { return cmp.Compare(a.class, b.class) })
	}
	return all
}

func compose(all []combining) string {
	var runes []rune
	starter, lastClass := -1, uint8(0)
	for _, c := range all {
		if starter >= 0 && (starter == len(runes)-1 || lastClass < c.class) {
			if pair := []rune(norm.NFC.String(string([]rune{runes[starter], c.r}))); len(pair) == 1 {
				runes[starter] = pair[0]
				continue
			}
		}
		if c.class == 0 {
			starter = len(runes)
		}
		runes, lastClass = append(runes, c.r), c.class
	}
	return string(runes)
}
