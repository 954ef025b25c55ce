//go:build amd64 && !noasm

package cpu

import (
	"unsafe"

	"github.com/lucid/lucid/internal/quant"
)

// quantisedKernels multiply one quantised type. direct and unpack take as many rows as a vector has lanes, and a
// tile holds a panel of twice that.
type quantisedKernels struct {
	direct         []directKernel // for 1 token, 2 and so on
	unpack         func(tile *float32, rows *byte, stride, blocks int, spare *float32)
	tile           []tileKernel // for 1 token, 2 and so on
	tileGroupBytes int
}

type (
	directKernel func(sums *float32, rows *byte, stride, blocks int, inputs **byte, spare *float32, count, skip int, limit, jump uintptr)
	tileKernel   func(sums, tile *float32, groups int, inputs **byte, offset int, ahead uintptr, gap, step int)
	dotsKernel   func(sums *float32, rows *byte, stride, count, cols int, inputs **byte, ahead uintptr)
)

const (
	// spareFloats is the part of the tile's memory in which unpacking sets vectors aside.
	spareFloats = 64 * 16
	// streams is the number of parts, read side by side, in which the kernels prefetch quantised weights.
	streams = 2
	// lookAhead is how far in front of each lane the direct kernels prefetch.
	lookAhead = 512
	// windowBytes is the least distance at which prefetching hides the memory's delay.
	windowBytes = 4 << 10
	// sweepBytes is how much of a float matrix is kept in the cache while the tokens pass over it.
	sweepBytes = 32 << 10
)

// ahead returns the address to prefetch for a row, which may lie past the block's end. It is never read.
func (b *block) ahead(row int) uintptr {
	data := b.data
	if row >= b.rows && b.next != nil {
		data, row = b.next, row-b.rows
	}
	return uintptr(unsafe.Pointer(unsafe.SliceData(data))) + uintptr(row*b.stride)
}

// prefetchFor returns where the first stream starts, and the gap between streams, while the height rows from row on
// are multiplied. The rows of one window prefetch those of the next.
func (b *block) prefetchFor(row, height int) (ahead uintptr, gap int) {
	window := height
	for window < b.rows && window*b.stride < windowBytes {
		window *= 2
	}
	within := row & (window - 1)
	return b.ahead(row-within+window) + uintptr(within*b.stride/streams), window * b.stride / streams
}

// vectorOf returns lanes rows, copied first if the block ends before they do.
func (b *block) vectorOf(row, lanes int, s *productScratch) []byte {
	size := b.kind.RowBytes(b.cols)
	if row+lanes <= b.rows {
		return b.data[row*b.stride:][:(lanes-1)*b.stride+size]
	}
	padded, end := s.padded[:lanes*b.stride], (b.rows-1)*b.stride+size
	clear(padded[copy(padded, b.data[min(row*b.stride, end):end]):])
	return padded
}

func (v *vector) multiply(s *productScratch, b *block, in *activations, tokens []int32, sums []sumRow) {
	k := v.quantised[b.kind]
	if k == nil {
		v.multiplyFloats(v.dots[b.kind], s, b, in, tokens, sums[:len(tokens)])
		return
	}
	for i, token := range tokens {
		s.inputs[i] = bytesOf(span(in.groupRow(int(token)), b.cols/groupSize))
	}
	if len(tokens) <= len(k.direct) {
		v.multiplyDirect(k.direct[len(tokens)-1], s, b, sums[:len(tokens)])
	} else {
		v.multiplyTiles(k, s, b, sums[:len(tokens)])
	}
}

// multiplyDirect gives each lane a run of consecutive rows. Memory delivers several long streams much faster than it
// does one, or many short ones.
func (v *vector) multiplyDirect(direct directKernel, s *productScratch, b *block, sums []sumRow) {
	values, bytes := b.kind.Block()
	blocks, whole, mixed := b.cols/values, v.whole(b.rows), s.tile[spareFloats:]
	sort := func(first, run int) {
		for token := range sums {
			own, from, step := sumsOf(sums, token, first+run*v.lanes)[first:], mixed[token*v.lanes:], len(sums)*v.lanes
			for lane := range v.lanes {
				for i := range run {
					own[lane*run+i] = from[i*step+lane]
				}
			}
		}
	}
	if run := whole / v.lanes; run > 0 {
		limit := b.ahead(0) + uintptr(run*b.stride)
		jump := b.ahead(whole) - limit
		if blocks == 1 && b.stride > lookAhead { // This is a column of blocks, so what lies just ahead is never read.
			limit, jump = 0, uintptr(2*b.stride-lookAhead)
		}
		direct(span(mixed, whole*len(sums)), span(b.data, (whole-1)*b.stride+blocks*bytes), run*b.stride, blocks, &s.inputs[0], &s.tile[0],
			run, b.stride-blocks*bytes, limit, jump)
		sort(0, run)
	}
	if whole < b.rows {
		direct(&mixed[0], &b.vectorOf(whole, v.lanes, s)[0], b.stride, blocks, &s.inputs[0], &s.tile[0], 1, 0, 0, 0)
		sort(whole, 1)
	}
}

// multiplyTiles prefetches later panels while it multiplies this one, a share in each call of a kernel, so that
// the memory is busy all the time even when the tokens are few.
func (v *vector) multiplyTiles(k *quantisedKernels, s *productScratch, b *block, sums []sumRow) {
	clear(sums)
	values, bytes := b.kind.Block()
	spare, tile, panel := &s.tile[0], s.tile[spareFloats:], 2*v.lanes
	blockGroups, allBlocks := values/groupSize, b.cols/values
	tileBlocks := share(allBlocks, 4*len(tile)/k.tileGroupBytes/blockGroups)
	calls := ceilDiv(len(sums), len(k.tile))
	step := ceilDiv(panel*bytes, streams*blockGroups*calls)
	for row := 0; row < b.rows; row += panel {
		ahead, gap := b.prefetchFor(row, panel)
		for first := 0; first < allBlocks; first += tileBlocks {
			blocks := min(tileBlocks, allBlocks-first)
			for half := range 2 {
				k.unpack(&tile[half*v.lanes], &b.vectorOf(row+half*v.lanes, v.lanes, s)[first*bytes], b.stride, blocks, spare)
			}
			groups, offset := blocks*blockGroups, first*blockGroups*int(unsafe.Sizeof(group{}))
			for i := 0; i < len(sums); {
				n := len(k.tile)
				if left := len(sums) - i; left < 2*n {
					n = share(left, n)
				}
				k.tile[n-1](&sums[i][row], &tile[0], groups, &s.inputs[i], offset, ahead, gap, step)
				i, ahead = i+n, ahead+uintptr(groups*step)
			}
		}
	}
}

func (v *vector) multiplyFloats(dots []dotsKernel, s *productScratch, b *block, in *activations, tokens []int32, sums []sumRow) {
	cols := v.whole(b.cols)
	if cols == 0 || dots == nil {
		portable{}.multiply(s, b, in, tokens, sums)
		return
	}
	for i, token := range tokens {
		s.inputs[i] = bytesOf(span(in.floatRow(int(token)), b.cols))
	}
	sweep := func(row, count, stride int, ahead uintptr) {
		rows := span(b.data[row*b.stride:], (count-1)*stride+b.kind.RowBytes(cols))
		for i := 0; i < len(tokens); {
			n := share(len(tokens)-i, len(dots))
			dots[n-1](&sumsOf(sums, i, row+count)[row], rows, stride, count, cols, &s.inputs[i], ahead)
			i += n
		}
	}
	// The kernels take rows in fours. The last four may overlap those before, and a block of fewer repeats each row.
	fours, height := b.rows&^3, min(roundUp(ceilDiv(sweepBytes, b.stride), 4), blockRows)
	for row := 0; row < fours; row += height {
		count := min(height, fours-row)
		sweep(row, count, b.stride, b.ahead(row+count))
	}
	switch {
	case fours == 0:
		for row := range b.rows {
			sweep(row, 4, 0, b.ahead(row))
		}
	case fours < b.rows:
		sweep(b.rows-4, 4, b.stride, b.ahead(b.rows))
	}
	if cols == b.cols {
		return
	}
	weights := s.tile[:b.cols-cols]
	for row := range b.rows {
		quant.Decode(b.kind, weights, b.data[row*b.stride+b.kind.RowBytes(cols):])
		for i, token := range tokens {
			sumsOf(sums, i, b.rows)[row] += dot(weights, in.floatRow(int(token))[cols:])
		}
	}
}
