package cuda

import (
	"bytes"
	"errors"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// ReadBack compares the weights in the GPU's memory with what loading them again gives: every norm and bias, and all of
// each matrix or its first, middle and last tile. It returns the first that differs, and stops early if goOn says so.
func (e *executor) ReadBack(full bool, goOn func(done, total int64) bool) (matrix *device.Matrix, vector []float32, err error) {
	if e.submitted != e.waited {
		return nil, nil, errors.New("weights cannot be read back while a step is in flight")
	}
	pieces := cutPieces(e.placements)
	if !full {
		pieces = samplePieces(e.placements)
	}
	defer e.backend.leave()
	if err := e.backend.enter(); err != nil {
		return nil, nil, err
	}
	c, largest := e.backend.newCopier(pieces), 0
	var done, total int64
	for _, p := range pieces {
		largest, total = max(largest, p.placedOffset(p.end)-p.placedOffset(p.first)), total+int64(p.bytes())
	}
	again, s := c.memory.reserve(largest), c.memory.stream
	for _, u := range e.uploads {
		if !slices.EqualFunc(u.values, read[uint32](s, u.at, len(u.values)), sameBits) && s.err == nil {
			return nil, u.values, c.memory.close()
		}
	}
	for _, p := range pieces {
		start, size := p.placedOffset(p.first), p.placedOffset(p.end)-p.placedOffset(p.first)
		c.copy(p, again.plus(-start))
		if !bytes.Equal(read[byte](s, again, size), read[byte](s, p.to.data.plus(start), size)) && s.err == nil {
			return p.from, nil, c.memory.close()
		}
		if done += int64(p.bytes()); s.err != nil || !goOn(done, total) {
			break
		}
	}
	return nil, nil, c.memory.close()
}

func sameBits(x float32, bits uint32) bool { return math.Float32bits(x) == bits }

// samplePieces returns one tile of each matrix before a second of any, in case there is no time for all.
func samplePieces(placements []placement) (pieces []piece) {
	for halves := range 3 {
		for i := range placements {
			p := &placements[i]
			tile := min(halves*p.tiles()/2, p.tiles()-1)
			pieces = append(pieces, piece{p, tile, tile + 1})
		}
	}
	return pieces
}
