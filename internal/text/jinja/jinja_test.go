package jinja

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"
)

// goldens is what jinja2 makes of testdata/templates.txt, from tools/goldens/templates.py.
type goldens struct {
	Now       time.Time
	Variables map[string]json.RawMessage
	Outputs   map[string]*string // nil where it raises.
	sources   map[string]string
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readGoldens(t testing.TB) goldens {
	g := goldens{sources: map[string]string{}}
	data, err := os.ReadFile("testdata/goldens.json")
	must(t, err)
	must(t, json.Unmarshal(data, &g))
	data, err = os.ReadFile("testdata/templates.txt")
	must(t, err)
	var name string
	for line := range strings.Lines(strings.ReplaceAll(string(data), "\r\n", "\n")) {
		if title, ok := strings.CutPrefix(line, "=== "); ok {
			name = strings.TrimSpace(title)
		} else {
			g.sources[name] += line
		}
	}
	if len(g.sources) != len(g.Outputs) {
		t.Fatal("the goldens are out of date: run tools/goldens/templates.py")
	}
	return g
}

func (g goldens) render(t *testing.T, source string) (String, error) {
	template, err := Parse(source)
	if err != nil {
		return String{}, err
	}
	return template.Render(t.Context(), g.variables(t), g.Now)
}

func (g goldens) variables(t *testing.T) map[string]Value {
	variables := map[string]Value{}
	for name, text := range g.Variables {
		value, err := FromJSON(string(text))
		must(t, err)
		variables[name] = value
	}
	return variables
}

func TestEqualsJinja2(t *testing.T) {
	if path := os.Getenv("LUCID_TEST_RENDERINGS"); path != "" {
		checkPublishers(t, path)
	}
	g := readGoldens(t)
	for name, want := range g.Outputs {
		for _, lineEnd := range []string{"\n", "\r\n"} {
			switch got, err := g.render(t, strings.ReplaceAll(g.sources[name], "\n", lineEnd)); {
			case want == nil && err == nil:
				t.Errorf("%s: got %q, want an error", name, got.Text)
			case want != nil && (err != nil || got.Text != *want):
				t.Errorf("%s: %v\n got %q\nwant %q", name, err, got.Text, *want)
			}
		}
	}
}

// checkPublishers compares with a file from tools/goldens/renderings.py. Where jinja2 fails, so may lucid, or else it goes on
// with what it adds to the sandbox.
func checkPublishers(t *testing.T, path string) {
	var file struct {
		Sources map[string]string
		Sets    []goldens
	}
	data, err := os.ReadFile(path)
	must(t, err)
	must(t, json.Unmarshal(data, &file))
	for name, source := range file.Sources {
		t.Run(name, func(t *testing.T) {
			equal, extended := 0, strings.Contains(source, ".append(") || strings.Contains(source, ".pop(") || strings.Contains(source, "from_json")
			for i, g := range file.Sets {
				switch got, err := g.render(t, source); {
				case g.Outputs[name] == nil && err == nil && !extended:
					t.Fatalf("conversation %d: got %q, want an error", i, got.Text)
				case g.Outputs[name] == nil:
				case err != nil || got.Text != *g.Outputs[name]:
					t.Fatalf("conversation %d: %v\n got %q\nwant %q", i, err, got.Text, *g.Outputs[name])
				default:
					equal++
				}
			}
			t.Logf("%d of %d conversations render, and are equal", equal, len(file.Sets))
		})
	}
}

func TestAdditionsToTheSandbox(t *testing.T) {
	got, err := readGoldens(t).render(t, `{% set l = [1] %}{% set _ = l.append(2) %}{% set _ = l.append(3) %}`+
		`{{ l.pop(0) }} {{ l.pop() }} {{ l }} {{ '{"b": 1, "a": [null]}' | from_json }}`)
	if want := "1 3 [2] {'b': 1, 'a': [None]}"; err != nil || got.Text != want {
		t.Errorf("got %q, %v; want %q", got.Text, err, want)
	}
}

func TestErrorsGiveTheLineAndTheCause(t *testing.T) {
	g := readGoldens(t)
	for source, want := range map[string]string{
		"{% include 'x' %}":                                      `the tag "include" is not supported`,
		"{% call f() %}{% endcall %}":                            `the tag "call" is not supported`,
		"{% for x in [] recursive %}{% endfor %}":                "recursive loops are not supported",
		"{{ 1 | wordwrap }}":                                     `the filter "wordwrap" is not supported`,
		"{% filter wordwrap %}\n\n{{ 1 }}{% endfilter %}":        `the filter "wordwrap" is not supported`,
		"{% set x | wordwrap %}{% endset %}":                     `the filter "wordwrap" is not supported`,
		"{% set n.x %}\n\n{{ 1 }}{% endset %}":                   "is not a namespace",
		"{% for a, b in [[1, 2], [3]] %}\n\n{{ a }}{% endfor %}": "cannot unpack 1 values",
		"{{ 1 is escaped }}":                                     `the test "escaped" is not supported`,
		"{{ 'a'.zfill(3) }}":                                     "str.zfill is not supported",
		"{{ '%5s' % 1 }}":                                        "is not supported",
		"{{ '{:>4}'.format(1) }}":                                "is not supported",
		"{{ range(*[1]) }}":                                      "are not supported",
		"{{ [1] | select }}":                                     "printing a generator is not supported",
		"{{ 2 ** 64 }}":                                          "are not supported",
		"{{ strftime_now('%Q') }}":                               "%Q is not supported",
		"{{ missing.x }}":                                        "'missing' is undefined",
		"{{ 'a }}\n\n":                                           "the string is never closed",
		"{% if n %}\n\n":                                         "has no endif",
		"{{ n n }}":                                              "expected the end of the tag",
		"{{ raise_exception('Roles must alternate') }}":          "Roles must alternate",
	} {
		_, err := g.render(t, "a\n{# b\n#}{{ 'c\n' -}}\n"+source)
		fault, ok := errors.AsType[*Error](err)
		if !ok || fault.Line != 5 || !strings.Contains(fault.Reason, want) || fault.Raised != strings.Contains(source, "raise") {
			t.Errorf("%s gave %v, want line 5 and %q", source, err, want)
		}
	}
}

func TestRunawayTemplatesAreStopped(t *testing.T) {
	const forever = "{% set ns = namespace(s='ab', l=[1]) %}{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"
	sources := []string{
		"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
		"{% macro f(i) %}{{ f(i - 1) ~ f(i - 1) if i }}{% endmacro %}{{ f(99) }}",
		"{{ 'a' * 999999999999 }}",
		"{{ [1] * 999999999999 }}",
		"{% set l = [] %}{{ l.append(l) }}{{ l }}",
		"{% set l = [] %}{{ l.append(l) }}{{ l == l }}",
		"{{ 1" + strings.Repeat(" + 1", 9999) + " }}",
	}
	for _, body := range []string{
		"", "text", "{% set ns.s = ns.s ~ ns.s %}", "{% set ns.l = ns.l + ns.l %}",
		"{% set ns.l = [ns.l, ns.l] %}{{ ns.l | tojson if j == 99 }}",
	} {
		sources = append(sources, strings.Replace(forever, "BODY", body, 1))
	}
	for _, source := range sources {
		template, err := Parse(source)
		must(t, err)
		template.budget /= 100 // The same ends, sooner.
		if _, err = template.Render(t.Context(), nil, time.Time{}); err == nil || !strings.Contains(err.Error(), "stopped") {
			t.Errorf("%.150s gave %v", source, err)
		}
	}
	for _, opening := range []string{"(", "[", "not ", "-", "f(", "1 is eq ["} {
		if _, err := Parse("{{ " + strings.Repeat(opening, 9999) + strings.Repeat(")", 9999) + " }}"); err == nil ||
			!strings.Contains(err.Error(), "too deeply") {
			t.Errorf("%q repeated gave %v", opening, err)
		}
	}
}

func TestDataIsFollowedThroughTheTemplate(t *testing.T) {
	g := goldens{Variables: map[string]json.RawMessage{"s": []byte(`" a,b "`), "d": []byte(`{"k": ["v", 1]}`)}}
	for source, want := range map[string]string{
		"<{{ s }}{{ s }}>":                                  "<« a,b  a,b »>",
		"{{ ('<' + s ~ '>')[:3] }}":                         "<« a»",
		"{{ (' <' ~ s.strip() ~ '> ') | trim }}":            "<«a,b»>",
		"{{ ('<' ~ s ~ '>').split(',') | join('|') }}":      "<« a»|«b »>",
		"{{ s | replace(',', '<>') }}":                      "« a»<>«b »",
		"{{ ('<' ~ s)[::-1] }}":                             "« b,a »<",
		"{{ s | upper }}{{ 'x' | upper }}":                  "« A,B »X",
		"{{ '<%s>' % s }}{{ '<{}>'.format(s) }}":            "<« a,b »><« a,b »>",
		"{{ d | tojson }}{{ {'t': 1} | tojson }}":           `{«"k"»: [«"v"», 1]}{"t": 1}`,
		"{{ d }}{% for k in d %}{{ k }}{% endfor %}":        "{«'k'»: [«'v'», 1]}«k»",
		"{% macro f() %}<{{ s }}>{% endmacro %}{{ f() }}":   "<« a,b »>",
		"{% set x %}<\n{{ s }}{% endset %}{{ x | indent }}": "<\n    « a,b »",
	} {
		text, err := g.render(t, source)
		must(t, err)
		got, done := "", 0
		for _, span := range text.Data {
			got, done = got+text.Text[done:span.Start]+"«"+text.Text[span.Start:span.End]+"»", span.End
		}
		if got += text.Text[done:]; got != want {
			t.Errorf("%s gave %q, want %q", source, got, want)
		}
	}
}

func TestDamagedTemplatesNeverPanic(t *testing.T) {
	g := readGoldens(t)
	for _, source := range g.sources {
		random := rand.New(rand.NewPCG(1, uint64(len(source))))
		for range 60 {
			at, from := random.IntN(len(source)), random.IntN(len(source))
			damaged := source[:at] + source[from:min(len(source), from+random.IntN(6))] + source[min(len(source), at+random.IntN(6)):]
			for _, text := range []string{damaged, source[:at]} {
				if _, err := g.render(t, text); err != nil && !strings.HasPrefix(err.Error(), "line ") {
					t.Fatalf("%q gave %v", text, err)
				}
			}
		}
	}
}

func TestRenderingStopsWithItsContext(t *testing.T) {
	template, err := Parse("{% for i in range(100000) %}{{ i }}{% endfor %}")
	must(t, err)
	gone, leave := context.WithCancel(t.Context())
	leave()
	if _, err := template.Render(gone, nil, time.Time{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

// A loop that ends early costs only the turns that it takes. Charged in full, these would be 30 times the budget.
func TestALongRangeThatIsLeftEarlyIsCheap(t *testing.T) {
	template, err := Parse("{% for i in range(50000) %}{% for j in range(i, 50000) %}{{ j if j > 49997 }}{% break %}{% endfor %}{% endfor %}")
	if err != nil {
		t.Fatal(err)
	}
	if text, err := template.Render(t.Context(), nil, time.Time{}); err != nil || text.Text != "4999849999" {
		t.Errorf("got %q, %v", text.Text, err)
	}
}
