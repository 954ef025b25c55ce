package parallel

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// ports returns the fields of an operation that name the buffers it reads and those it sets. A residual is read.
func ports(op device.Op) (reads, sets []*device.Buffer) {
	f := device.PortFieldsOf(op)
	return slices.Concat(f.In, f.Cached, f.Added), f.Out
}

// A value is what one operation puts in one buffer.
type value struct {
	op     int
	buffer device.Buffer
}

// A flow says where a program's values come from and go to.
type flow struct {
	ops     []device.Op
	source  map[value]value // for a buffer that an operation reads, the value in it
	readers map[value][]int
}

func newFlow(program *device.Program) *flow {
	f := &flow{ops: program.Ops, source: map[value]value{}, readers: map[value][]int{}}
	latest := map[device.Buffer]value{}
	for i, op := range program.Ops {
		reads, sets := ports(op)
		for _, buffer := range reads {
			if v, ok := latest[*buffer]; ok {
				f.source[value{i, *buffer}], f.readers[v] = v, append(f.readers[v], i)
			}
		}
		for _, buffer := range sets {
			latest[*buffer] = value{i, *buffer}
		}
	}
	return f
}

// projectedFor reports whether each of the buffers is made by a projection for this operation alone.
func (f *flow) projectedFor(op int, buffers ...device.Buffer) bool {
	return !slices.ContainsFunc(buffers, func(buffer device.Buffer) bool {
		v, found := f.source[value{op, buffer}]
		_, projected := f.ops[v.op].(*device.Project)
		return !found || !projected || len(f.readers[v]) != 1
	})
}

// outputMatrix returns the matrix of the [device.ProjectAdd] that alone reads an attention's result, or nil.
func (f *flow) outputMatrix(result value) *device.Matrix {
	if readers := f.readers[result]; len(readers) == 1 {
		if add, ok := f.ops[readers[0]].(*device.ProjectAdd); ok && add.In == result.buffer {
			return add.Matrix
		}
	}
	return nil
}
