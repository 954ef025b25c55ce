// Package kvcache keeps the account of the paged cache: who holds each page, and which prefixes can be reused. The
// pages' contents live on the device, and this package knows only their numbers.
//
// A page is free, held by one or more tables, or idle: held by none, but still findable by its tokens. Only full pages
// are shared, and a full page is never written again. Idle pages are evicted least recently used first.
package kvcache

import (
	"hash/maphash"
	"math/bits"

	"github.com/lucid/lucid/internal/device"
)

const none = -1

// A prefix names one exact run of tokens from position 0. Names are never used twice, so a page whose predecessor has
// been evicted can never be found behind another. The empty run is 0.
type prefix uint64

// A key says what a full page holds. Look-ups compare whole keys, so a collision of hashes costs only time.
type key struct {
	parent prefix
	tokens [device.PageSize]int32
}

type page struct {
	holders int32
	// prefix is the run that ends with this page, or 0 if the page is not in the index.
	prefix       prefix
	key          key
	nextInBucket int32
	older, newer int32 // among the idle pages
}

// A Cache shares out a fixed number of pages. It allocates nothing after [New], and is not safe for concurrent use.
type Cache struct {
	pages []page
	free  []int32

	oldest, newest int32 // the ends of the list of idle pages
	idle           int

	buckets    []int32 // a power of two of them
	seed       maphash.Seed
	lastPrefix prefix
}

// New returns a cache whose pages, numbered from 0, are all free.
func New(pages int) *Cache { return newCache(pages, 1<<bits.Len(uint(pages))) }

func newCache(pages, buckets int) *Cache {
	c := &Cache{
		pages: make([]page, pages), free: make([]int32, pages), oldest: none, newest: none,
		buckets: make([]int32, buckets), seed: maphash.MakeSeed(),
	}
	for i := range c.free {
		c.free[i] = int32(pages - 1 - i)
	}
	for i := range c.buckets {
		c.buckets[i] = none
	}
	return c
}

// Size returns the number of pages.
func (c *Cache) Size() int { return len(c.pages) }

// Available returns the number of pages that no table holds: the free and the idle.
func (c *Cache) Available() int { return len(c.free) + c.idle }

// Idle returns the number of pages that are kept only for their prefixes.
func (c *Cache) Idle() int { return c.idle }

// take returns a page to write, evicting one only if none is free. One must be available.
func (c *Cache) take() int32 {
	if len(c.free) == 0 {
		id := c.oldest
		c.hold(id)
		c.unindex(id)
		return id
	}
	id := c.free[len(c.free)-1]
	c.free = c.free[:len(c.free)-1]
	c.pages[id].holders = 1
	return id
}

// hold adds a holder to a page that is in the index.
func (c *Cache) hold(id int32) {
	p := &c.pages[id]
	if p.holders++; p.holders > 1 {
		return
	}
	c.idle--
	if p.older == none {
		c.oldest = p.newer
	} else {
		c.pages[p.older].newer = p.newer
	}
	if p.newer == none {
		c.newest = p.older
	} else {
		c.pages[p.newer].older = p.older
	}
}

// drop takes a holder from a page.
func (c *Cache) drop(id int32) {
	p := &c.pages[id]
	if p.holders--; p.holders > 0 {
		return
	}
	if p.prefix == 0 {
		c.free = append(c.free, id)
		return
	}
	c.idle++
	p.older, p.newer = c.newest, none
	if c.newest == none {
		c.oldest = id
	} else {
		c.pages[c.newest].newer = id
	}
	c.newest = id
}

func (c *Cache) bucket(k *key) *int32 {
	return &c.buckets[maphash.Comparable(c.seed, *k)&uint64(len(c.buckets)-1)]
}

func (c *Cache) find(k *key) int32 {
	id := *c.bucket(k)
	for id != none && c.pages[id].key != *k {
		id = c.pages[id].nextInBucket
	}
	return id
}

func (c *Cache) index(id int32, k *key) {
	c.lastPrefix++
	p, head := &c.pages[id], c.bucket(k)
	p.prefix, p.key, p.nextInBucket = c.lastPrefix, *k, *head
	*head = id
}

func (c *Cache) unindex(id int32) {
	p := &c.pages[id]
	link := c.bucket(&p.key)
	for *link != id {
		link = &c.pages[*link].nextInBucket
	}
	*link, p.prefix = p.nextInBucket, 0
}
