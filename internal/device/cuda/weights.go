package cuda

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/mapped"
)

// tileRows is the number of rows that a warp multiplies. kernels/formats/format.cuh describes the layout.
const tileRows = 16

func (m *packedMatrix) tiles() int     { return ceilDiv(int(m.rows), tileRows) }
func (m *packedMatrix) tileBytes() int { return int(m.chunks) * int(m.chunkBytes) }

// size returns the bytes of one matrix of the stack.
func (m *packedMatrix) size() int { return m.tiles() * m.tileBytes() }

// A placement is a matrix that has its place on the GPU, and is still to be copied there.
type placement struct {
	from *device.Matrix
	to   packedMatrix
	// asStored keeps the file's layout, as embedding tables do.
	asStored bool
}

// packedAs describes a matrix in the common or the general layout, but for its address.
func packedAs(m *device.Matrix, general bool) packedMatrix {
	columns, bytes := chunkOf(m.Type, general)
	return packedMatrix{
		kind: int32(m.Type) + generalKind*flag(general), rows: int32(m.Rows),
		chunks: int32(ceilDiv(m.Cols, columns)), chunkBytes: int32(bytes),
	}
}

// place gives a matrix its memory, once however many operations use it, as stored or packed in one of the two layouts.
func (c *compiler) place(m *device.Matrix, asStored, general bool) packedMatrix {
	if err := m.Type.Check(); err != nil {
		c.refuse("%s has the type %s", m.Name, m.Type)
		return packedMatrix{}
	}
	placed := packedAs(m, general)
	key := placement{m, placed, asStored}
	if placed, ok := c.placed[key]; ok {
		return placed
	}
	size := m.Stack * placed.size()
	if asStored {
		size = m.Bytes()
	}
	placed.data, c.weightBytes = c.weights.plus(c.weightBytes), c.weightBytes+roundUp(size, 256)
	c.placed[key] = placed
	c.placements = append(c.placements, placement{m, placed, asStored})
	return placed
}

// A piece is a run of a placement's tiles, counted through the whole stack.
type piece struct {
	*placement
	first, end int
}

// offset returns where a tile starts among the matrix's rows, laid end to end.
func (p *placement) offset(tile int) int {
	return (tile/p.to.tiles()*p.from.Rows + tile%p.to.tiles()*tileRows) * p.from.RowBytes()
}

// placedOffset returns where a tile starts in the matrix's memory on the GPU.
func (p *placement) placedOffset(tile int) int {
	if p.asStored {
		return p.offset(tile)
	}
	return tile * p.to.tileBytes()
}

func (p *placement) tiles() int { return p.from.Stack * p.to.tiles() }

func (p piece) bytes() int { return p.offset(p.end) - p.offset(p.first) }

const usualPieceBytes = 8 << 20

func cutPieces(placements []placement) (pieces []piece) {
	for i := range placements {
		p := &placements[i]
		for first, step := 0, max(usualPieceBytes/(tileRows*p.from.RowBytes()), 1); first < p.tiles(); first += step {
			pieces = append(pieces, piece{p, first, min(first+step, p.tiles())})
		}
	}
	return pieces
}

// copyWeights moves the weights to the GPU. One thread cannot read a mapping as fast as the bus takes it, so
// several each copy pieces to a pinned buffer of their own and have the GPU rearrange them.
func (b *Backend) copyWeights(placements []placement, copiers int, progress func(done, total int64)) error {
	pieces := cutPieces(placements)
	var done, total int64
	for _, p := range pieces {
		total += int64(p.bytes())
	}

	var lock sync.Mutex
	var failure error
	left := pieces
	// next reports a copier's last piece, and hands it another.
	next := func(copied int, err error) (p piece, ok bool) {
		lock.Lock()
		defer lock.Unlock()
		if done += int64(copied); progress != nil && copied > 0 {
			progress(done, total)
		}
		if failure = cmp.Or(failure, err); failure != nil || len(left) == 0 {
			return piece{}, false
		}
		p, left = left[0], left[1:]
		return p, true
	}
	var copying sync.WaitGroup
	for range min(copiers, ceilDiv(int(total), 8*usualPieceBytes)) {
		copying.Go(func() {
			defer b.leave()
			entered := b.enter()
			c := b.newCopier(pieces)
			for p, ok := next(0, cmp.Or(entered, c.memory.stream.err)); ok; p, ok = next(p.bytes(), c.memory.stream.err) {
				c.copy(p, p.to.data)
			}
			if err := c.memory.close(); err != nil {
				next(0, err)
			}
		})
	}
	copying.Wait()
	return failure
}

// A copier takes pieces to the GPU one at a time, on a stream of its own.
type copier struct {
	kernels *kernels
	memory  arena
	pinned  []byte
	landing address
	packing packingArgs
}

// newCopier returns a copier with room for any of the pieces.
func (b *Backend) newCopier(pieces []piece) *copier {
	largest := 0
	for _, p := range pieces {
		largest = max(largest, p.bytes())
	}
	c := &copier{kernels: &b.kernels, memory: arena{stream: newStream(b.driver, false)}}
	c.pinned, c.landing = allocatePinned[byte](&c.memory, largest), c.memory.reserve(largest)
	return c
}

// copy puts a piece in its place in a matrix that starts at the given address, and waits until it is there.
func (c *copier) copy(p piece, matrix address) {
	s, data := c.memory.stream, c.pinned[:p.bytes()]
	s.check(readMapped(data, p.from, p.offset(p.first)/p.from.RowBytes()))
	if p.asStored {
		copyIn(s, matrix.plus(p.offset(p.first)), data)
	} else {
		copyIn(s, c.landing, data)
		packed := p.to
		packed.data = matrix
		c.kernels.pack(s, &c.packing, p.from, packed, c.landing, p.first, p.end-p.first)
	}
	s.sync()
}

// pack queues the rearranging of some tiles of a stack, whose rows lie end to end at source. args is its scratch.
func (k *kernels) pack(s *stream, args *packingArgs, from *device.Matrix, to packedMatrix, source address, firstTile, tiles int) {
	*args = packingArgs{to, source, int32(firstTile), int32(from.RowBytes()), int32(from.Cols)}
	k.packMatrix.launch(s, grid{x: tiles, y: ceilDiv(int(to.chunks), 4), threads: 128}, args)
}

// readMapped is [device.Matrix.ReadRows] for a file that may be cold, or may have shrunk under its mapping.
func readMapped(to []byte, m *device.Matrix, first int) error {
	// Each turn asks for the rows of one matrix of the stack.
	for row, end := first, first+len(to)/m.RowBytes(); row < end && m.Source == nil; {
		rows := min(m.Rows-row%m.Rows, end-row)
		mapped.Prefetch(m.Cut(device.Extent{Stack: row / m.Rows, Rows: row % m.Rows}, device.Extent{Stack: 1, Rows: rows, Cols: m.Cols}).Data)
		row += rows
	}
	if err := mapped.Catch(func() { m.ReadRows(to, first) }); err != nil {
		return fmt.Errorf("reading %s: %w", m.Name, err)
	}
	return nil
}
