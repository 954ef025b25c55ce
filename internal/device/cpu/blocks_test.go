package cpu

import (
	"fmt"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/quant"
)

// A tall block's rows are dealt to the lanes in runs, and a rank's cut leaves gaps between them.
func TestTallBlocksGiveTheSumsOfTheirParts(t *testing.T) {
	onEveryPath(t, func(t *testing.T, path Path) {
		const cols = 512
		k := kernelsFor(path)
		in := exactInput(k, cols, randomFloats(2*cols, 1, 2))
		for _, kind := range quant.Supported() {
			for _, size := range [][2]int{{65, cols}, {211, 2 * cols}, {tallRows, cols}} {
				tall := randomBlock(kind, size[0], size[1])
				tall.cols = cols
				sums := randomRows(tallRows/blockRows, 1, 0)
				k.multiply(scratchFor(tall), tall, in, []int32{1}, sums)
				for row := 0; row < tall.rows; row += blockRows {
					part := *tall
					part.rows, part.data = min(blockRows, tall.rows-row), tall.data[row*tall.stride:]
					want := products(k, &part, in, upTo(2))[1]
					requireClose(t, fmt.Sprintf("%v, %v from row %d", kind, size, row), sumsOf(sums, 0, tall.rows)[row:], want[:part.rows], 0, 0)
				}
			}
		}
	})
}

func TestScoresMatchPortableAndIgnoreTheOtherHeads(t *testing.T) {
	onVectorKernels(t, func(t *testing.T, k kernels) {
		const mostHeads = 25
		for _, size := range [][2]int{{1, widest}, {17, 576}, {33, 3 * widest}, {blockRows, 128}} {
			keys, queries := randomBlock(quant.F16, blockRows, size[1]), randomFloats(mostHeads*size[1], 1, 3)
			keys.rows = size[0]
			copy(keys.data[keys.rows*keys.stride:], slices.Repeat([]byte{0xff}, len(keys.data))) // NaNs of an earlier sequence
			scratch := scratchFor(keys)
			scratch.turned = make([]byte, widest*keys.stride)
			scores := func(k kernels, heads int) []sumRow {
				all := randomRows(heads, 1, 0)
				k.score(scratch, keys, queries, all)
				return all
			}
			want, all := scores(portable{}, mostHeads), scores(k, mostHeads)
			for heads := 1; heads <= 13; heads++ {
				for h, got := range scores(k, heads) {
					what := fmt.Sprintf("%v, head %d of %d", size, h, heads)
					requireClose(t, what, got[:], want[h][:keys.rows], 1e-5, 1)
					requireClose(t, what+" against more heads", got[:], all[h][:keys.rows], 0, 0)
				}
			}
		}
	})
}
