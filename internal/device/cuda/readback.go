package cuda

import (
	"bytes"
	"errors"

	"github.com/lucid/lucid/internal/device"
)

// ReadBack compares the weights in the GPU's memory with what loading them again gives: all of them, or each matrix's
// first, middle and last tile. It returns the first matrix that differs, or nil.
func (e *executor) ReadBack(full bool) (differing *device.Matrix, err error) {
	if e.submitted != e.waited {
		return nil, errors.New("weights cannot be read back while a step is in flight")
	}
	pieces := cutPieces(e.placements)
	if !full {
		pieces = nil
		for i := range e.placements {
			p := &e.placements[i]
			for _, tile := range []int{0, p.tiles() / 2, p.tiles() - 1} {
				pieces = append(pieces, piece{p, tile, tile + 1})
			}
		}
	}
	defer e.backend.leave()
	if err := e.backend.enter(); err != nil {
		return nil, err
	}
	c, largest := e.backend.newCopier(pieces), 0
	for _, p := range pieces {
		largest = max(largest, p.placedOffset(p.end)-p.placedOffset(p.first))
	}
	again, s := c.memory.reserve(largest), c.memory.stream
	for i := 0; i < len(pieces) && differing == nil && s.err == nil; i++ {
		p := pieces[i]
		start, size := p.placedOffset(p.first), p.placedOffset(p.end)-p.placedOffset(p.first)
		c.copy(p, again.plus(-start))
		if !bytes.Equal(read[byte](s, again, size), read[byte](s, p.to.data.plus(start), size)) && s.err == nil {
			differing = p.from
		}
	}
	return differing, c.memory.close()
}
