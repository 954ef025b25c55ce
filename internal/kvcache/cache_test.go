package kvcache

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
)

// text returns a page of tokens for each number. Pages differ only in their last token.
func text(pages ...int32) []int32 {
	tokens := make([]int32, len(pages)*device.PageSize)
	for i, last := range pages {
		tokens[(i+1)*device.PageSize-1] = last
	}
	return tokens
}

// remember computes a text and lets go of it.
func remember(t *testing.T, c *Cache, tokens []int32) {
	t.Helper()
	var table Table
	c.Reuse(&table, tokens)
	if !c.Grow(&table, len(tokens)) {
		t.Fatal("no room")
	}
	c.Commit(&table, tokens)
	c.Release(&table)
}

func wantReused(t *testing.T, c *Cache, tokens []int32, pages int) {
	t.Helper()
	var table Table
	c.Reuse(&table, tokens)
	if got := table.Cached() / device.PageSize; got != pages {
		t.Errorf("%d pages were reused, want %d", got, pages)
	}
	c.Release(&table)
}

func TestReuseIsExactWhenEveryHashCollides(t *testing.T) {
	c := newCache(8, 1)
	remember(t, c, text(1, 2, 3))
	remember(t, c, text(4, 5))
	wantReused(t, c, text(1, 2, 3, 4), 3)
	wantReused(t, c, text(1, 2, 3)[:3*device.PageSize-1], 2)
	wantReused(t, c, text(1, 5), 1) // the same tokens at the same position, after another prefix
	wantReused(t, c, text(2, 3), 0)
}

func TestEvictionTakesTheEndOfTheLeastRecentlyUsed(t *testing.T) {
	c := New(5)
	remember(t, c, text(1, 2))
	remember(t, c, text(3, 4))
	wantReused(t, c, text(1, 2), 2)
	remember(t, c, text(5, 6)) // one page is free, and one is evicted
	wantReused(t, c, text(1, 2), 2)
	wantReused(t, c, text(3, 4), 1)
}

func TestEqualPagesAreMerged(t *testing.T) {
	c, tokens := New(4), text(1, 2)
	var a, b Table
	if !c.Grow(&a, len(tokens)) || !c.Grow(&b, len(tokens)) || c.Grow(&b, len(tokens)+1) {
		t.Fatal("the cache does not hold exactly four pages")
	}
	c.Commit(&a, tokens)
	c.Commit(&b, tokens)
	if !slices.Equal(a.Pages(), b.Pages()) || !a.SamePrefix(&b) || c.Available() != 2 || c.Shared(tokens) != 2 {
		t.Errorf("pages %v and %v, with %d available", a.Pages(), b.Pages(), c.Available())
	}
}

// The model beside the cache is what each page was last written with: the whole text up to its end.
func TestRandomUse(t *testing.T) {
	for _, buckets := range []int{1, 16} {
		r, c := rand.New(rand.NewPCG(1, uint64(buckets))), newCache(12, buckets)
		written := make([][]int32, c.Size())
		tables, texts := make([]Table, 5), make([][]int32, 5)
		for range 20000 {
			i := r.IntN(len(tables))
			switch table := &tables[i]; {
			case texts[i] == nil:
				texts[i] = text(r.Int32N(2), r.Int32N(2), r.Int32N(2), r.Int32N(3))
				c.Reuse(table, texts[i])
			case r.IntN(4) == 0:
				c.Release(table)
				texts[i] = nil
			case r.IntN(2) == 0:
				c.Commit(table, texts[i][:len(table.Pages())*device.PageSize])
			default:
				if end := (len(table.Pages()) + 1) * device.PageSize; end <= len(texts[i]) && c.Grow(table, end) {
					written[table.Pages()[end/device.PageSize-1]] = texts[i][:end]
				}
			}

			held := map[int32]bool{}
			for i := range tables {
				for n, id := range tables[i].Pages() {
					held[id] = true
					if !slices.Equal(written[id], texts[i][:(n+1)*device.PageSize]) {
						t.Fatalf("page %d of table %d holds another text", n, i)
					}
				}
			}
			if c.Available()+len(held) != c.Size() {
				t.Fatalf("%d pages are held and %d available, of %d", len(held), c.Available(), c.Size())
			}
		}
	}
}
