package cuda

import (
	"cmp"
	"math"
	"math/bits"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// A cache is the paged KV cache. Each operation's pages lie together, as its kernels index them by row.
type cache struct {
	layout program.PageLayout
	pools  backend.Pools
	data   driver.Address
}

// paddedHead returns the columns that a head of grouped-query attention takes.
func paddedHead(width int) int { return max(1<<bits.Len(uint(width-1)), 64) }

// rowFormat is the one statement of what the kernels cache for a position. They interleave an operation's keys and values,
// within the two regions.
func rowFormat(fp8 bool) program.RowFormat {
	return func(s program.State) int {
		switch {
		case s.Content == program.Latents && fp8:
			return kernels.FP8RowBytes
		case s.Content == program.Keys || s.Content == program.Values:
			return driver.SizeOf[bf16](paddedHead(s.Width))
		}
		return program.HalfRows(s)
	}
}

// pagesIn returns the size of the cache, given the room for it.
func (c *compiler) pagesIn(room, pageBytes int) int {
	wanted := cmp.Or(c.options.MaxPages, c.limits.Sequences*program.PagesFor(c.limits.Context))
	// Kernels number the cache's rows in 32 bits.
	return min(wanted, room/max(pageBytes, 1), math.MaxInt32/program.PageSize)
}

func (c *compiler) allocateCache(pages int) {
	if c.stream.Err != nil {
		return
	}
	pools := backend.Pools{
		Pages: pages, HostPages: c.options.HostPages, PageBytes: c.cache.layout.Bytes,
		Slots: c.options.SlotsFor(c.program), HostSlots: c.options.HostSlots, SlotBytes: c.slots.layout.Bytes,
	}
	c.cache.pools, c.cache.data = pools, c.memory.Reserve(pages*pools.PageBytes)
	c.slots.table, c.slots.data = backend.NewSlotTable(c.limits, pools), c.memory.Reserve(pools.Slots*pools.SlotBytes)
	c.prepareCopies()
}

// of returns where an operation's first page is, or 0 if it has no state.
func (c *cache) of(op int) driver.Address {
	if regions := c.layout.Regions[op]; len(regions) > 0 {
		return c.data.Plus(c.pools.Pages * regions[0].Offset)
	}
	return 0
}
