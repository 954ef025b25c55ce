package kvcache

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// A Table is the pages of one sequence: first those in the prefix cache, then its own. The zero value is empty.
type Table struct {
	pages   []int32
	indexed int    // leading pages that are in the index
	prefix  prefix // what those hold
}

// NewTable returns an empty table that can grow to the given number of positions without allocating.
func NewTable(positions int) Table {
	return Table{pages: make([]int32, 0, device.PagesFor(positions))}
}

// Pages returns the page table of a [device.Sequence]. It is valid until the table next changes.
func (t *Table) Pages() []int32 { return t.pages }

// Cached returns the number of leading positions that are in the prefix cache.
func (t *Table) Cached() int { return t.indexed * device.PageSize }

// SamePrefix reports whether the cached positions of both tables are the same pages.
func (t *Table) SamePrefix(other *Table) bool { return t.prefix == other.prefix }

// keyAt returns the key of the page that starts tokens and follows parent.
func keyAt(parent prefix, tokens []int32) key {
	return key{parent: parent, tokens: [device.PageSize]int32(tokens)}
}

// Shared returns the number of leading pages of tokens that other tables hold. Reusing those costs no available page.
func (c *Cache) Shared(tokens []int32) int {
	shared := 0
	for parent := prefix(0); len(tokens) >= device.PageSize; tokens = tokens[device.PageSize:] {
		k := keyAt(parent, tokens)
		id := c.find(&k)
		if id == none || c.pages[id].holders == 0 {
			break
		}
		parent = c.pages[id].prefix
		shared++
	}
	return shared
}

// Reuse extends a table that has no pages of its own with the cached pages that continue it. tokens start at position 0.
func (c *Cache) Reuse(t *Table, tokens []int32) {
	for len(t.pages) == t.indexed && t.Cached()+device.PageSize <= len(tokens) {
		k := keyAt(t.prefix, tokens[t.Cached():])
		id := c.find(&k)
		if id == none {
			return
		}
		c.hold(id)
		t.pages = append(t.pages, id)
		t.indexed++
		t.prefix = c.pages[id].prefix
	}
}

// Grow gives a table pages for the given number of positions. If too few are available it changes nothing and returns
// false.
func (c *Cache) Grow(t *Table, positions int) bool {
	missing := device.PagesFor(positions) - len(t.pages)
	if missing > c.Available() {
		return false
	}
	for range missing {
		t.pages = append(t.pages, c.take())
	}
	return true
}

// Commit offers the table's full pages for reuse. tokens start at position 0, and the device has computed all of them.
// Where the cache already has a page with the same contents, the table takes that one and frees its own.
func (c *Cache) Commit(t *Table, tokens []int32) {
	for ; t.Cached()+device.PageSize <= len(tokens); t.indexed++ {
		k := keyAt(t.prefix, tokens[t.Cached():])
		id := c.find(&k)
		if id == none {
			id = t.pages[t.indexed]
			c.index(id, &k)
		} else {
			c.hold(id)
			c.drop(t.pages[t.indexed])
			t.pages[t.indexed] = id
		}
		t.prefix = c.pages[id].prefix
	}
}

// Release empties a table. Its last pages become idle first, so that a prefix is evicted from its end.
func (c *Cache) Release(t *Table) {
	for _, id := range slices.Backward(t.pages) {
		c.drop(id)
	}
	*t = Table{pages: t.pages[:0]}
}
