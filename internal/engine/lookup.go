package engine

import "math/bits"

const (
	// shortestMatch is the number of tokens that must have occurred before for what followed them to be a draft.
	shortestMatch = 3
	// longestMatch is the length from which all matches are as good, and lookupTries bounds the places compared.
	longestMatch, lookupTries = 32, 8
)

// A lookup finds earlier occurrences of a text's ending, in constant time for each token. Quoting, and editing code,
// repeat long stretches of the prompt.
type lookup struct {
	// Places are chained by the hash of the shortestMatch tokens before them, latest first. 0 ends a chain.
	latest, earlier []int32

	from, length int // the place that follows the best match, and the match's length
	seen         int // the text's length at that time
}

// newLookup indexes a prompt, and takes memory for as many tokens as its slice has room for.
func newLookup(tokens []int32) *lookup {
	l := &lookup{latest: make([]int32, 1<<min(bits.Len(uint(cap(tokens))), 16)), earlier: make([]int32, shortestMatch, shortestMatch+cap(tokens))}
	l.index(tokens)
	return l
}

func (l *lookup) chain(tokens []int32) *int32 {
	var hash uint64
	for _, id := range tokens[len(tokens)-shortestMatch:] {
		hash = (hash + uint64(id)) * 0x9e3779b97f4a7c15
	}
	return &l.latest[hash>>40&uint64(len(l.latest)-1)]
}

// index adds the places whose tokens have come since the last call.
func (l *lookup) index(tokens []int32) {
	for place := len(l.earlier); place < len(tokens); place++ {
		head := l.chain(tokens[:place])
		l.earlier, *head = append(l.earlier, *head), int32(place)
	}
}

// match finds the longest earlier occurrence of the text's ending, and reports whether it is long enough.
func (l *lookup) match(tokens []int32) bool {
	if len(tokens) <= shortestMatch {
		return false
	}
	l.index(tokens)
	try := func(place int) {
		n := 0
		for n < min(place, longestMatch) && tokens[place-1-n] == tokens[len(tokens)-1-n] {
			n++
		}
		if n > l.length {
			l.from, l.length = place, n
		}
	}
	// A stretch that is being copied comes first, however common its words are.
	copying := l.from + len(tokens) - l.seen
	if l.length, l.seen = 0, len(tokens); copying < len(tokens) {
		try(copying)
	}
	for place, tries := *l.chain(tokens), 0; place != 0 && tries < lookupTries; place, tries = l.earlier[place], tries+1 {
		try(int(place))
	}
	if l.length == 0 {
		l.from = len(tokens)
	}
	return l.length >= shortestMatch
}

// follow appends the n tokens that follow the match. Past the text's end it repeats itself, as the text just has.
func (l *lookup) follow(drafts, tokens []int32, n int) []int32 {
	for i := range n {
		drafts = append(drafts, tokens[l.from+i%(len(tokens)-l.from)])
	}
	return drafts
}
