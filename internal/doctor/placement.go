package doctor

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
)

// A box is a rank's part of a tensor: where it starts and how far it goes in matrices, rows and bytes of a row.
type box struct{ start, size [3]int }

func (b box) volume() int { return b.size[0] * b.size[1] * b.size[2] }

func (b box) overlaps(other box) bool {
	for axis := range b.start {
		if b.start[axis] >= other.start[axis]+other.size[axis] || other.start[axis] >= b.start[axis]+b.size[axis] {
			return false
		}
	}
	return true
}

// locate finds a slice in the mapped tensor that it should be a view of. It reads no weights.
func locate(slice, whole *device.Matrix) (b box, ok bool) {
	offset := int(reflect.ValueOf(slice.Data).Pointer() - reflect.ValueOf(whole.Data).Pointer())
	row, stack := whole.Steps()
	ownRow, ownStack := slice.Steps()
	b = box{[3]int{offset / stack, offset % stack / row, offset % row}, [3]int{slice.Stack, slice.Rows, slice.RowBytes()}}
	_, block := whole.Type.Block()
	return b, offset >= 0 && slice.Type == whole.Type && offset%block == 0 &&
		(slice.Rows == 1 || ownRow == row) && (slice.Stack == 1 || ownStack == stack) &&
		b.start[0]+slice.Stack <= whole.Stack && b.start[1]+slice.Rows <= whole.Rows && b.start[2]+b.size[2] <= row
}

// checkPlacement checks that what the ranks were given of each tensor is the file's own bytes, and makes up the whole.
// It goes by addresses in the reference's tensors, where [parallel.CheckShares] samples the program's own.
// Weights cannot be read back from a GPU: what it made of those bytes shows in the results of each operation.
func checkPlacement(shares []*parallel.Share, meant *device.Program) Check {
	const name = "engine.placement"
	if len(shares) < 2 {
		return outcome(name, Pass, "one device was given the file's own bytes; its copy is judged by each operation's results")
	}
	slicesSeen := 0
	for index, op := range meant.Ops {
		for _, whole := range device.Matrices(op) {
			count, rank, problem := checkCut(shares, index, whole)
			if slicesSeen += count; problem != "" {
				place := placeOf(op)
				place.Tensor, place.Rank = whole.Name, rank
				return failure(name, Engine, place, cureEngine, "%s", problem)
			}
		}
	}
	return outcome(name, Pass, "the %d slices given to %d ranks are the file's own bytes, with no gap or overlap; "+
		"the devices' copies are judged by each operation's results", slicesSeen, len(shares))
}

// checkCut checks the slices of one tensor of one operation. Ranks may hold the same slice, if no other is lost by it.
func checkCut(shares []*parallel.Share, index int, whole *device.Matrix) (count int, culprit *int, problem string) {
	var boxes []box
	var holders []int
	volume, twins := 0, ""
	for _, share := range shares {
		for _, slice := range device.Matrices(ownOp(share, index)) {
			if slice.Name != whole.Name {
				continue
			}
			count++
			b, ok := locate(slice, whole)
			if !ok {
				return count, &share.Rank, "the rank's slice is not a part of the file's tensor"
			}
			switch i := slices.IndexFunc(boxes, b.overlaps); {
			case i < 0:
				boxes, holders, volume = append(boxes, b), append(holders, share.Rank), volume+b.volume()
			case boxes[i] != b:
				return count, &share.Rank, fmt.Sprintf("the slices of ranks %d and %d overlap", holders[i], share.Rank)
			case culprit == nil:
				culprit, twins = &share.Rank, fmt.Sprintf("ranks %d and %d have the same slice, and ", holders[i], share.Rank)
			}
		}
	}
	if volume != whole.Bytes() {
		return count, culprit, fmt.Sprintf("%sno rank has %d of the tensor's %d bytes", twins, whole.Bytes()-volume, whole.Bytes())
	}
	return count, nil, ""
}

// ownOp returns a rank's part of one of the whole program's operations, or nil if it has none.
func ownOp(share *parallel.Share, index int) device.Op {
	i, found := slices.BinarySearch(share.Origins, index)
	if !found {
		return nil
	}
	if _, idle := share.Program.Ops[i].(*device.Sum); idle {
		return nil
	}
	return share.Program.Ops[i]
}
