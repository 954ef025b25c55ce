package cpu

import (
	"bytes"
	"time"

	"github.com/lucid/lucid/internal/mapped"
)

// Bandwidth returns the GB/s at which the executor's threads read memory when they do nothing else.
func (e *executor) Bandwidth() (float64, error) {
	const piece, pieces, repeats = 1 << 20, 512, 3 // more than the caches of most processors
	if e.memory == nil {
		return 0, errClosed
	}
	region, err := mapped.Anonymous(piece * pieces)
	if err != nil {
		return 0, err
	}
	// Until a page is written, the system shows the same zeros for all of them.
	e.pool.run(pieces, func(_ *worker, task int) { clear(region.Data[task*piece:][:piece]) })
	var best float64
	for range repeats {
		start := time.Now()
		e.pool.run(pieces, func(_ *worker, task int) { _ = bytes.IndexByte(region.Data[task*piece:][:piece], 1) })
		best = max(best, piece*pieces/float64(time.Since(start).Nanoseconds()))
	}
	return best, region.Close()
}
