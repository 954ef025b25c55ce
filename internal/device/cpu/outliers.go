package cpu

import (
	"math"

	"github.com/lucid/lucid/internal/device"
)

// A trained model's residual stream has a few channels that are far larger than the rest. Each would coarsen the
// rounding of its whole group, and together they cause about half of all the harm that 8 bits do. So they are taken out
// before rounding, and multiplied as floats by their columns of the weights. Tokens mostly have them in the same
// channels, so a prompt reads each column once for many.

const (
	// outlierRatio is how many times its row's root mean square a value must be. Normal noise does not get there.
	outlierRatio = 6
	// maxOutliers is the most that are taken from a row.
	maxOutliers = 2
	// blocksPerOutlier bounds their cost to one token, since reading a column costs as much as multiplying its block.
	blocksPerOutlier = 16
	// largestBlock is the most values in a block of weights.
	largestBlock = 256
)

// outliers are what was taken from one row, in the order of the columns.
type outliers struct {
	count  int32
	cols   [maxOutliers]int32
	values [maxOutliers]float32
}

// outliersFor returns how many may be taken from the input of some matrices.
func (c *compiler) outliersFor(matrices ...*device.Matrix) int {
	most := maxOutliers
	for _, m := range matrices {
		if values, _ := m.Type.Block(); c.kernels.quantises(m.Type) {
			most = min(most, m.Cols/values/blocksPerOutlier)
		}
	}
	return most
}

// take moves the largest outliers out of groups, which hold row, and rounds what is left of their groups again.
func (o *outliers) take(k kernels, groups []group, row []float32, most int, rest *[groupSize]float32) {
	if o.count = 0; most == 0 {
		return
	}
	least := outlierRatio * float32(math.Sqrt(float64(k.sumSquares(row))/float64(len(row)))) / 127
	for int(o.count) < most {
		widest, scale := -1, least
		for i := range groups {
			if groups[i].scale > scale { // Never, in a row that is not finite.
				widest, scale = i, groups[i].scale
			}
		}
		if widest < 0 {
			return
		}
		copy(rest[:], row[widest*groupSize:])
		for _, col := range o.cols[:o.count] {
			if int(col)/groupSize == widest {
				rest[col%groupSize] = 0
			}
		}
		peak := 0
		for i, x := range rest {
			if max(x, -x) > max(rest[peak], -rest[peak]) {
				peak = i
			}
		}
		o.insert(int32(widest*groupSize+peak), rest[peak])
		rest[peak] = 0
		k.quantise(groups[widest:][:1], rest[:])
	}
}

func (o *outliers) insert(col int32, value float32) {
	at := o.count
	for ; at > 0 && o.cols[at-1] > col; at-- {
		o.cols[at], o.values[at] = o.cols[at-1], o.values[at-1]
	}
	o.cols[at], o.values[at] = col, value
	o.count++
}

// outlierScratch is one worker's room for taking outliers out and putting them back.
type outlierScratch struct {
	group  [groupSize]float32
	groups [largestBlock / groupSize]group
	unit   activations // one block wide, and zero but for a single 1
	block  block
	column [tallRows / blockRows]sumRow
	done   [blockTokens]int32 // how many of each token's outliers have been added
}

// multiplyInput is [kernels.multiply] for the worker's block and the executor's input, with its outliers.
func (e *executor) multiplyInput(w *worker, tokens []int32, sums []sumRow) {
	e.kernels.multiply(&w.product, &w.block, &e.input, tokens, sums)
	if !e.kernels.quantises(w.block.kind) {
		return
	}
	done := w.outliers.done[:len(tokens)]
	clear(done)
	var column []float32
	for col, next := int32(-1), int32(0); next != math.MaxInt32; col = next {
		if next = math.MaxInt32; col >= 0 {
			column = e.column(w, int(col))
		}
		for i, token := range tokens {
			o := &e.outliers[token]
			if done[i] < o.count && o.cols[done[i]] == col {
				e.kernels.addScaled(sumsOf(sums, i, len(column)), column, o.values[done[i]])
				done[i]++
			}
			if done[i] < o.count {
				next = min(next, o.cols[done[i]])
			}
		}
	}
}

// column returns a column of the worker's block. It is the product with a single 1, so no type needs code for it.
func (e *executor) column(w *worker, col int) []float32 {
	s := &w.outliers
	values, bytes := w.block.kind.Block()
	s.block, s.unit = w.block, activations{cols: values, groups: s.groups[:values/groupSize]}
	s.block.cols, s.block.data = values, w.block.data[col/values*bytes:]
	clear(s.unit.groups)
	clear(s.group[:])
	s.group[col%groupSize] = 1
	e.kernels.quantise(s.unit.groups[col%values/groupSize:][:1], s.group[:])
	e.kernels.multiply(&w.product, &s.block, &s.unit, e.counting[:1], s.column[:])
	return sumsOf(s.column[:], 0, s.block.rows)
}
