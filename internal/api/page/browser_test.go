package page_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	// patience bounds every wait, and is generous for the sake of a busy machine.
	patience = 3 * time.Minute
	// quota is the bytes that a browser lets a site store.
	quota = 4 << 20
	blank = "about:blank"
)

type object = map[string]any

// A driver works one kind of headless browser. The few calls that the tests make do not repay the build time of a
// library for each whole protocol.
type driver interface {
	newTab() (id string)
	activate(tab string)
	navigate(tab, site string)
	reload(tab string)
	evaluate(tab, script string) (value string, exception []byte)
	resize(tab string, width, height int)
	press(tab, key string, shift bool)
	click(tab string, x, y float64, times int)
	screenshot(tab string) []byte
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, met func() bool) {
	t.Helper()
	for deadline, pause := time.Now().Add(patience), 20*time.Millisecond; !met(); pause = min(2*pause, 250*time.Millisecond) {
		if time.Sleep(pause); time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func findBrowser(t *testing.T, variable, name string) *exec.Cmd {
	program, err := exec.LookPath(cmp.Or(os.Getenv(variable), name))
	if err != nil {
		t.Skipf("there is no %s on PATH, and %s names none", name, variable)
	}
	return exec.Command(program)
}

// launch starts a browser, which quit asks to end when the test does.
func launch(t *testing.T, process *exec.Cmd, quit func()) {
	check(t, process.Start())
	t.Cleanup(func() {
		quit()
		defer time.AfterFunc(patience, func() { _ = process.Process.Kill() }).Stop()
		_ = process.Wait()
	})
}

// A connection carries either protocol, since both number their commands and send events in between.
type connection struct {
	t       *testing.T // the test that is running
	send    func([]byte) error
	receive func() ([]byte, error)
	event   func(*message)
	calls   int

	// complaints are the errors that pages have logged, and requests the addresses that they have fetched.
	complaints, requests []string
	prompts              int // the questions that pages have asked, which all get a yes
}

type message struct {
	ID                         int
	Method, SessionID, Message string
	Params, Result, Error      json.RawMessage
}

// post sends a command, and returns its id.
func (c *connection) post(session, method string, params object) int {
	c.calls++
	command := object{"id": c.calls, "method": method, "params": params}
	if session != "" {
		command["sessionId"] = session
	}
	text, err := json.Marshal(command)
	check(c.t, err)
	check(c.t, c.send(text))
	return c.calls
}

func (c *connection) next() *message {
	text, err := c.receive()
	check(c.t, err)
	var m message
	if check(c.t, json.Unmarshal(text, &m)); m.Method != "" {
		c.event(&m)
	}
	return &m
}

// call sends a command, and decodes its result unless that is nil.
func (c *connection) call(session, method string, params object, result any) {
	c.t.Helper()
	id, reply := c.post(session, method, params), c.next()
	for reply.ID != id {
		reply = c.next()
	}
	if reply.Error != nil {
		c.t.Fatalf("%s: %s %s", method, reply.Error, reply.Message)
	}
	if result != nil {
		check(c.t, json.Unmarshal(reply.Result, result))
	}
}

// A browser serves all the tests in turn, with the same tabs.
type browser struct {
	driver
	*connection
	owner     *testing.T
	downloads string
	tabs      []string
	used      int // tabs, by the test that is running
	sites     []string
	// polled are the statistics of earlier tests' servers. A request for them can be reported after its tab has been left.
	polled []string
}

// run fails a test whose pages had a script fail, or fetched from outside its sites.
func (b *browser) run(name string, test func(*testing.T, *browser)) {
	b.owner.Run(name, func(t *testing.T) {
		for _, site := range b.sites {
			b.polled = append(b.polled, site+"/page/stats")
		}
		b.t, b.used, b.sites, b.complaints, b.requests, b.prompts = t, 0, nil, nil, nil, 0
		defer func() {
			for _, id := range b.tabs[:b.used] {
				b.navigate(id, blank)
			}
		}()
		test(t, b)
		for _, address := range b.requests {
			within := func(site string) bool { return strings.HasPrefix(strings.TrimPrefix(address, "blob:"), site+"/") }
			if !slices.ContainsFunc(b.sites, within) && !slices.Contains(b.polled, address) && !strings.HasPrefix(address, "data:font/") { // that font is in Firefox's own controls
				t.Error("it fetched " + address)
			}
		}
		for _, complaint := range b.complaints {
			t.Error(complaint)
		}
	})
}

// excuse drops the complaints that a test has provoked.
func (b *browser) excuse(words string) {
	b.complaints = slices.DeleteFunc(b.complaints, func(complaint string) bool { return strings.Contains(complaint, words) })
}

func (b *browser) host(handler http.Handler) string { return b.adopt(httptest.NewServer(handler)) }

// adopt keeps a site's port until the browser ends, so that no later test finds this one's storage.
func (b *browser) adopt(site *httptest.Server) string {
	b.owner.Cleanup(site.Close)
	b.sites = append(b.sites, site.URL)
	return site.URL
}

// A tab shows one page.
type tab struct {
	t       *testing.T
	browser *browser
	id      string
}

func (b *browser) open(site string) *tab {
	if b.used == len(b.tabs) {
		b.tabs = append(b.tabs, b.newTab())
	}
	p := &tab{t: b.t, browser: b, id: b.tabs[b.used]}
	b.used++
	b.activate(p.id)
	p.resize(1280, 640)
	b.navigate(p.id, site)
	p.await(`location.protocol === "http:" && document.readyState === "complete"`)
	return p
}

func (p *tab) resize(width, height int) { p.browser.resize(p.id, width, height) }

func (p *tab) reload() { p.browser.reload(p.id) }

// eval returns the value of an expression as text. In it $ and $$ find elements, and seen gives their visible text.
func (p *tab) eval(expression string) string {
	p.t.Helper()
	const helpers = `const $ = (s) => document.querySelector(s), $$ = (s) => [...document.querySelectorAll(s)],
		seen = (s) => $$(s).filter((e) => e.checkVisibility()).map((e) => e.innerText.trim()).join("|");`
	value, exception := p.browser.evaluate(p.id, fmt.Sprintf("(async () => { %s return String(await (%s)); })()", helpers, expression))
	if exception != nil {
		p.t.Fatalf("%.300s: %s", expression, exception)
	}
	return value
}

func (p *tab) want(expression, want string) {
	p.t.Helper()
	if got := p.eval(expression); got != want {
		p.t.Errorf("%s\n got %q\nwant %q", expression, got, want)
	}
}

func (p *tab) await(condition string) {
	p.t.Helper()
	met := false
	defer func() {
		if !met {
			p.t.Logf("the page says:\n%s\n%s", p.eval("document.body.innerText"), p.browser.complaints)
		}
	}()
	eventually(p.t, condition, func() bool { return p.eval(condition) == "true" })
	met = true
}

// write types over the selection of the field that has the focus.
func (p *tab) write(text string) {
	p.t.Helper()
	p.want(fmt.Sprintf(`document.execCommand("insertText", false, %s)`, quote(text)), "true")
}

func quote(text string) []byte {
	quoted, _ := json.Marshal(text)
	return quoted
}

func (p *tab) press(keys ...string) {
	for _, key := range keys {
		bare, shifted := strings.CutPrefix(key, "Shift+")
		p.browser.press(p.id, bare, shifted)
	}
}

func (p *tab) click(selector string) {
	p.t.Helper()
	p.clickTimes(selector, 1)
}

// clickTimes presses the mouse in the middle of an element, so it has no effect on one that is hidden or covered.
func (p *tab) clickTimes(selector string, times int) {
	p.t.Helper()
	var box struct{ X, Y, Width, Height float64 }
	// The page may scroll in its next frame.
	const find = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve))).then(() => JSON.stringify($(%q).getBoundingClientRect()))"
	check(p.t, json.Unmarshal([]byte(p.eval(fmt.Sprintf(find, selector))), &box))
	p.browser.click(p.id, box.X+box.Width/2, box.Y+box.Height/2, times)
}

// download clicks on an element, and returns the file that the browser saves.
func (p *tab) download(selector, pattern string) (text []byte) {
	p.t.Helper()
	p.click(selector)
	eventually(p.t, pattern, func() bool {
		if names, _ := filepath.Glob(filepath.Join(p.browser.downloads, pattern)); len(names) > 0 {
			text, _ = os.ReadFile(names[0])
		}
		return len(text) > 0 // Firefox holds the name with an empty file
	})
	return text
}

// photograph saves a picture in the folder that LUCID_TEST_SCREENSHOTS names, if it is set.
func (p *tab) photograph(name string) {
	folder := os.Getenv("LUCID_TEST_SCREENSHOTS")
	if folder == "" {
		return
	}
	time.Sleep(300 * time.Millisecond) // for transitions
	check(p.t, os.WriteFile(filepath.Join(folder, filepath.Base(p.browser.owner.Name())+"-"+name+".png"), p.browser.screenshot(p.id), 0o600))
}
