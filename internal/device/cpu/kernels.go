package cpu

import (
	"math"
	"unsafe"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

const (
	// blockRows is the most rows that one call multiplies. A cache page's keys are such a block.
	blockRows = device.PageSize
	// tallRows is the most rows that one call multiplies by a single input.
	tallRows = 8 * blockRows
	// blockTokens is the most inputs that one call multiplies.
	blockTokens = 132
	// groupSize is the number of activations that share a scale.
	groupSize = 32
	// widest is the number of values that the widest kernel takes at once. Cached rows are padded to it.
	widest = 32
)

// kernels is the arithmetic of a path. No method lets a NaN vanish.
type kernels interface {
	// quantises says whether multiply reads groups, and not floats, for weights of this type.
	quantises(kind quant.Type) bool
	// quantise rounds src, which is whole groups, to 8 bits.
	quantise(dst []group, src []float32)
	// multiply sets sums[i][r] to the product of the block's row r and the input's row tokens[i]. It may leave
	// anything in the rest of sums[i]. For one token there may be [tallRows] rows: see [sumsOf].
	multiply(s *productScratch, b *block, in *activations, tokens []int32, sums []sumRow)

	// score sets scores[h][r] to the product of row h of queries and row r of keys: F16 rows of a multiple of [widest]
	// values, whose data goes on to the end of a full block. It may leave anything in the rest of scores[h].
	score(s *productScratch, keys *block, queries []float32, scores []sumRow)
	// soften takes one step of a running softmax for each head: scores become weights relative to the new peak.
	soften(scores []sumRow, heads []softmax)
	// mix sets row h of out, width values, to itself times heads[h].decay plus the sum over the rows r of values
	// (F16) of weights[h][r] times the row. width is a multiple of [widest].
	mix(out []float32, width int, weights []sumRow, heads []softmax, values *block)
	// addRectified adds the sum over h of weights[h] * relu(scores[h]) to total.
	addRectified(total *sumRow, scores []sumRow, weights []float32)

	// gate sets gates to silu(gates) * ups.
	gate(gates, ups []float32)
	sumSquares(x []float32) float32
	// weigh sets dst to x * factor * weights.
	weigh(dst, x, weights []float32, factor float32)
	// scale sets dst to x * factor.
	scale(dst, x []float32, factor float32)
	// addScaled adds x * factor to dst.
	addScaled(dst, x []float32, factor float32)
	// toHalves stores x as F16.
	toHalves(dst []byte, x []float32)
}

// A sumRow holds one input's products with the rows of a block.
type sumRow = [blockRows]float32

// sumsOf returns the first count sums of an input. Those of a tall block run on into the rows that follow.
func sumsOf(sums []sumRow, input, count int) []float32 {
	return unsafe.Slice(&sums[input : input+ceilDiv(count, blockRows)][0][0], count)
}

// A block is some rows of weights or of cached values.
type block struct {
	kind       quant.Type
	rows, cols int
	stride     int    // bytes from one row to the next
	data       []byte // from the first row on
	next       []byte // what will be read after this block, if it is not the rows that follow
}

// blockOf returns up to count rows of one matrix of a stack.
func blockOf(m *device.Matrix, index, row, count int) block {
	stride, stackStep := m.Steps()
	// A rank's cut ends with its last row, so the place after that, which is only prefetched, may lie past Data.
	start := min(index*stackStep+row*stride, len(m.Data))
	return block{kind: m.Type, rows: min(count, m.Rows-row), cols: m.Cols, stride: stride, data: m.Data[start:]}
}

// decodeInto turns the block into one of F32 that lies in room. Only little-endian paths need it.
func (b *block) decodeInto(room []float32) {
	values := room[:b.rows*b.cols]
	for row := range b.rows {
		quant.Decode(b.kind, values[row*b.cols:][:b.cols], b.data[row*b.stride:])
	}
	b.kind, b.stride, b.data = quant.F32, 4*b.cols, unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), 4*len(values))
}

// A group is 32 activations in 8 bits. The assembly knows its layout.
type group struct {
	values [groupSize]int8
	scale  float32 // NaN or infinite if any value was
	sum    float32 // scale times the sum of values, for weights that have a minimum
	// The integer instructions want unsigned weights. The assembly keeps here the sums that take their offset out
	// again: one for each half of the group, and one for the whole.
	_        [3]int32
	halfSums [2]float32 // like sum, for each half
}

// activations are the input rows of a product, in the forms that its matrices need.
type activations struct {
	cols   int
	floats []float32
	groups []group
}

func (a *activations) floatRow(row int) []float32 { return a.floats[row*a.cols:][:a.cols] }

func (a *activations) groupRow(row int) []group {
	count := a.cols / groupSize
	return a.groups[row*count:][:count]
}

// A softmax is the running state of one head. The assembly knows its layout.
type softmax struct {
	peak  float32 // the highest score so far
	total float32 // the sum of exp(score - peak)
	decay float32 // the factor by which the latest step shrank all earlier weights
}

// productScratch is one worker's room for [kernels.multiply].
type productScratch struct {
	tile   []float32 // unpacked weights: tileFloats values, aligned to a cache line
	padded []byte    // a copy of a block's last rows, where they do not fill a vector
	turned []byte    // [widest] cached rows, transposed
	inputs [blockTokens]*byte
}

// tileFloats is the size of a tile, which must stay in the first-level cache.
const tileFloats = 6<<10 + 512

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func roundUp(a, b int) int { return ceilDiv(a, b) * b }

func finite(x float32) bool { return math.Float32bits(x)<<1 < 0xff<<24 }
