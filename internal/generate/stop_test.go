package generate

import (
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"
)

// firstStop is the stopper's definition, on a whole text.
func firstStop(text string, stops []string, include bool) (kept, found string) {
	for end := 1; end <= len(text); end++ {
		for _, stop := range stops {
			if strings.HasSuffix(text[:end], stop) && len(stop) > len(found) {
				found = stop
			}
		}
		if found != "" && include {
			return text[:end], found
		} else if found != "" {
			return text[:end-len(found)], found
		}
	}
	return text, ""
}

func TestStopperDoesNotDependOnCuts(t *testing.T) {
	letters := rapid.SampledFrom([]rune("abéè"))
	rapid.Check(t, func(t *rapid.T) {
		stops := rapid.SliceOfN(rapid.StringOfN(letters, 1, 5, -1), 0, 3).Draw(t, "stops")
		pieces := rapid.SliceOf(rapid.StringOfN(letters, 0, 4, -1)).Draw(t, "pieces")
		include := rapid.Bool().Draw(t, "include")

		s := newStopper(compileStops(stops), include)
		var got, found string
		for i := 0; i < len(pieces) && found == ""; i++ {
			var sent string
			if sent, found = s.add(pieces[i]); !utf8.ValidString(sent) {
				t.Fatalf("sent %q", sent)
			}
			got += sent
			needed := s.held == ""
			for _, stop := range stops {
				needed = needed || strings.HasPrefix(stop, s.held)
			}
			if !needed {
				t.Fatalf("%q is held back, and starts no stop string", s.held)
			}
		}
		got += s.flush()
		if want, wantFound := firstStop(strings.Join(pieces, ""), stops, include); got != want || found != wantFound {
			t.Fatalf("got %q ended by %q, want %q ended by %q", got, found, want, wantFound)
		}
	})
}
