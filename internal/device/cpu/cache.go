package cpu

import (
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

// The cache holds F16 rows. All that belongs to a page is contiguous, so only pages in use cost memory.
type cache struct {
	pages, pageBytes int
	data             []byte
}

// A shelf is one kind of row at the same place in every page: a layer's latent rows, or one head's keys.
type shelf struct {
	offset int
	width  int // values in a row, padded with zeros to a multiple of widest
}

func (s shelf) rowBytes() int { return 2 * s.width }

// addShelf makes room in every page for rows of the given width.
func (c *compiler) addShelf(width int) shelf {
	c.require(!c.kept, "it needs every token, but only the outputs are kept")
	s := shelf{offset: c.cache.pageBytes, width: roundUp(width, widest)}
	c.cache.pageBytes += device.PageSize * s.rowBytes()
	for _, w := range c.workers {
		need(&c.arena, &w.product.turned, widest*s.rowBytes())
	}
	return s
}

// from returns a shelf's rows from one of a token's positions to the end of that page.
func (c *cache) from(s shelf, t *token, position int) []byte {
	page := c.data[int(t.pages[position/device.PageSize])*c.pageBytes+s.offset:]
	return page[position%device.PageSize*s.rowBytes() : device.PageSize*s.rowBytes()]
}

// write caches a token's own row. The padding is never written, and so stays zero.
func (e *executor) write(s shelf, t *token, values []float32) {
	e.kernels.toHalves(e.cache.from(s, t, t.position), values)
}

// cachedBlock describes count rows of a shelf.
func cachedBlock(s shelf, data []byte, count int) block {
	return block{kind: quant.F16, rows: count, cols: s.width, stride: s.rowBytes(), data: data}
}
