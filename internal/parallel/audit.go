package parallel

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/device"
)

// Describe says in a few words what a rank's program holds, going by the first operation of each kind.
func Describe(program *device.Program) string {
	var heads, experts, width, tokens string
	for _, op := range slices.Backward(program.Ops) {
		switch op := op.(type) {
		case *device.Embed:
			tokens = fmt.Sprint(op.Table.Rows, " of the vocabulary")
		case *device.LatentAttention:
			heads = fmt.Sprint(op.KeyUp.Stack, " heads")
		case *device.GroupedAttention:
			heads = fmt.Sprintf("%d heads on %d key heads", op.Heads, op.KVHeads)
		case *device.FeedForward:
			width = fmt.Sprint("MLP ", op.MLP.Down.Cols, " wide")
		case *device.Experts:
			experts = fmt.Sprintf("%d experts %d wide", op.Routed.Down.Stack, op.Routed.Down.Cols)
		}
	}
	return strings.Join(slices.DeleteFunc([]string{heads, experts, width, tokens}, func(s string) bool { return s == "" }), ", ")
}

// Columns returns the rank's columns of a buffer that one of the whole program's operations uses. It is empty if the
// rank has no share of that.
func (s *Share) Columns(op int, buffer device.Buffer) Span {
	return s.places[value{op, buffer}].columns
}

// A PlacementError says that the ranks' parts of a tensor are not the file's.
type PlacementError struct {
	Op      int // of the whole program
	Tensor  string
	Rank    *int // nil if no one rank is to blame
	problem string
}

func (e *PlacementError) Error() string { return e.problem }

// CheckShares compares the ranks' weights with the whole program's. Each tensor must be replicated, or else the ranks'
// parts, laid end to end in rank order, must be the tensor: so a rank that has another's slice is found, although its
// shape is right. It compares a few rows of each part, which reads nothing where they are the same memory.
// Its error is a [*PlacementError].
func CheckShares(program *device.Program, shares []*Share) error {
	parts := map[tensorUse][]rankPart{}
	for _, share := range shares {
		for i, op := range share.Program.Ops {
			wholes := share.wholeMatrices(program, share.Origins[i])
			for j, m := range device.Matrices(op) {
				use := tensorUse{share.Origins[i], wholes[j]}
				parts[use] = append(parts[use], rankPart{m, share.Rank})
			}
		}
	}
	for i, op := range program.Ops {
		for _, whole := range device.Matrices(op) {
			if rank, problem := checkParts(whole, parts[tensorUse{i, whole}], feedsKeys(program, i, whole)); problem != "" {
				return &PlacementError{i, whole.Name, rank, problem}
			}
		}
	}
	return nil
}

// wholeMatrices returns an operation's matrices, less those of projections that the rank leaves out.
func (s *Share) wholeMatrices(program *device.Program, index int) (matrices []*device.Matrix) {
	project, ok := program.Ops[index].(*device.Project)
	if !ok {
		return device.Matrices(program.Ops[index])
	}
	for _, projection := range project.Projections {
		if s.Columns(index, projection.Out).Len() > 0 {
			matrices = append(matrices, projection.Matrix)
		}
	}
	return matrices
}

type tensorUse struct {
	op     int
	matrix *device.Matrix
}

type rankPart struct {
	*device.Matrix
	rank int
}

// feedsKeys reports whether a matrix makes the keys or the values of grouped attention, which neighbouring ranks may share.
func feedsKeys(program *device.Program, index int, m *device.Matrix) bool {
	project, ok := program.Ops[index].(*device.Project)
	if !ok || index+1 == len(program.Ops) {
		return false
	}
	attention, ok := program.Ops[index+1].(*device.GroupedAttention)
	return ok && slices.ContainsFunc(project.Projections, func(p device.Projection) bool {
		return p.Matrix == m && (p.Out == attention.Key || p.Out == attention.Value)
	})
}

// A corner is a place in a stack of matrices.
type corner struct{ stack, row, col int }

func checkParts(whole *device.Matrix, parts []rankPart, mayRepeat bool) (culprit *int, problem string) {
	var next, last corner
	covered, holder := 0, 0
	for _, part := range parts {
		switch {
		case part.Bytes() == whole.Bytes() && liesAt(part.Matrix, whole, corner{}):
			covered = whole.Bytes()
		case liesAt(part.Matrix, whole, next):
			last, holder, covered = next, part.rank, covered+part.Bytes()
			next = corner{next.stack + part.Stack%whole.Stack, next.row + part.Rows%whole.Rows, next.col + part.Cols%whole.Cols}
		case !liesAt(part.Matrix, whole, last):
			return &part.rank, fmt.Sprintf("rank %d has the wrong bytes of %s: they are not the file's from matrix %d, row %d, column %d on",
				part.rank, whole.Name, next.stack, next.row, next.col)
		case !mayRepeat:
			return &part.rank, fmt.Sprintf("rank %d has the wrong bytes of %s: ranks %d and %d have the same slice", part.rank, whole.Name, holder, part.rank)
		}
	}
	if covered != whole.Bytes() {
		return nil, fmt.Sprintf("the ranks together have %d of the %d bytes of %s", covered, whole.Bytes(), whole.Name)
	}
	return nil, ""
}

// liesAt compares the first and last rows of a part's first and last matrices with the whole's at a place.
func liesAt(part, whole *device.Matrix, at corner) bool {
	if part.Type != whole.Type || at.stack+part.Stack > whole.Stack || at.row+part.Rows > whole.Rows || at.col+part.Cols > whole.Cols {
		return false
	}
	for _, index := range []int{0, part.Stack - 1} {
		for _, row := range []int{0, part.Rows - 1} {
			if !bytes.HasPrefix(whole.Row(at.stack+index, at.row+row)[whole.Type.RowBytes(at.col):], part.Row(index, row)) {
				return false
			}
		}
	}
	return true
}
