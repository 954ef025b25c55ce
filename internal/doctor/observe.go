package doctor

import (
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
	"github.com/lucid/lucid/internal/reference"
)

// An observation is one row of one operation: what went in, and what the back end made of it.
type observation struct {
	step *step
	spot
	token     int32
	in        [][]float32
	selection []int32
	routing   reference.Routing
	output    device.Output

	got    [][]float32 // for each result; of a residual, what was added to it
	grain  []float32   // the residual afterwards, whose rounding is part of got
	choice device.Choice
	parts  [][]float32 // by rank, where the result is a sum; nil for a rank that has none
}

// floats returns the observation's rows, for the shelf.
func (o *observation) floats() []*[]float32 {
	return append(pointersTo(o.in, o.got, o.parts), &o.grain)
}

func pointersTo(lists ...[][]float32) (rows []*[]float32) {
	for _, list := range lists {
		for i := range list {
			rows = append(rows, &list[i])
		}
	}
	return rows
}

// A record is all that was seen of one operation.
type record struct {
	rows   []*observation
	cached map[spot][][]float32
	// malformed says why the results cannot even be compared, in which step, and on which rank if that is known.
	malformed string
	step      *step
	rank      *int
}

// A peak is the largest value of the residual stream in one layer.
type peak struct {
	Layer, Channel int
	Value          float64
}

// An observer traces steps, and keeps a few rows of each operation.
type observer struct {
	program *device.Program
	meant   *device.Program // the reference's twin of it
	watched func(op int) bool
	records []record
	shelf   *shelf
	// sound is the number of leading operations whose inputs were always finite and well formed.
	sound     int
	nonFinite bool // which the last of them put an end to
	peaks     map[int]peak

	step       *step
	running    int   // the operation that is visited next
	rows       []int // in the buffers, of the tokens that are judged
	height     int   // of the buffers
	buffers    map[device.Buffer][]float32
	selections [][]int32
	routings   []reference.Routing
	// states is what the latest Remember should have stored, and recalled what it was when this step began.
	states, recalled func(index int32) []float32
}

func newObserver(program, meant *device.Program, watched func(op int) bool, shelf *shelf) *observer {
	return &observer{
		program: program, meant: meant, watched: watched, shelf: shelf,
		records: make([]record, len(program.Ops)), sound: len(program.Ops), peaks: map[int]peak{},
	}
}

// trace runs one step.
func (o *observer) trace(executor device.Executor, s *step) error {
	o.step, o.rows, o.height, o.buffers, o.recalled = s, nil, len(s.spots), map[device.Buffer][]float32{}, o.states
	for _, output := range s.batch.Outputs {
		o.rows = append(o.rows, output.Token)
	}
	sampler := o.program.Trunk() - 1
	if o.running = 0; s.batch.Drafts() {
		o.running, sampler = sampler+1, len(o.records)-1
	}
	r := &o.records[sampler]
	earlier := len(r.rows)
	choices, err := o.guardedTrace(executor)
	o.running = min(o.running, sampler)
	if err == nil && len(choices) != len(o.rows) {
		err = fmt.Errorf("there are %d choices for %d outputs", len(choices), len(o.rows))
	}
	if err != nil {
		r.rows = r.rows[:earlier] // the others have no choice
		return err
	}
	for i, one := range r.rows[earlier:] {
		one.choice = choices[i]
		one.choice.Top = slices.Clone(choices[i].Top)
	}
	return nil
}

// guardedTrace turns a kernel's panic into an error. That of a file which was cut short is the caller's to explain.
func (o *observer) guardedTrace(executor device.Executor) (choices []device.Choice, err error) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			panic(cause)
		default:
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	return executor.Trace(&o.step.batch, o.visit)
}

// portsOf counts a residual that is overwritten among the results.
func portsOf(op device.Op) device.Ports {
	ports := device.PortsOf(op)
	if add, ok := op.(*device.ProjectAdd); ok && add.Overwrite {
		ports.Out, ports.Added = ports.Added, nil
	}
	return ports
}

func (o *observer) visit(index int, taps device.Taps) error {
	if o.running = index + 1; index >= o.sound {
		return nil
	}
	op, r := o.program.Ops[index], &o.records[index]
	ports, watched := portsOf(op), o.watched(index)
	var seen []*observation
	if watched {
		seen = o.inputs(index, ports)
	}
	// Any layer may need the residual stream, the latest selection and the states.
	needed := watched || ports.Added != nil || o.step.batch.Drafts()
	switch op := op.(type) {
	case *device.Embed:
		needed = true
	case *device.KeepOutputs:
		needed, o.height = true, len(o.rows)
		for i := range o.rows {
			o.rows[i] = i
		}
	case *device.Select:
		o.tapSelection(index, op.TopK, taps)
	case *device.Route:
		if watched {
			o.tapRouting(index, op, taps)
		}
	case *device.Remember:
		o.remember(index, o.buffers[op.In], o.program.Widths[op.In])
	}
	if needed {
		o.tapValues(index, slices.Concat(ports.Out, ports.Added), taps)
	}
	if ranks, ok := taps.(parallel.RankTaps); ok && watched && r.malformed == "" {
		o.tapRanks(index, ports, ranks, seen)
	}
	if r.malformed != "" || !watched {
		return nil
	}
	var floats []*[]float32
	for i, one := range seen {
		o.results(op, ports, one, o.rows[i])
		floats = append(floats, one.floats()...)
	}
	for _, at := range o.step.spots {
		floats = append(floats, pointersTo(r.cached[at])...)
	}
	r.rows = append(r.rows, seen...)
	o.shelf.put(index, floats)
	return nil
}

// remember stands in for a tap, which states lack: a fault in storing them shows where they are recalled.
func (o *observer) remember(index int, in []float32, width int) {
	op, _ := o.meant.Ops[index].(*device.Remember)
	o.states = func(state int32) []float32 {
		return reference.Remember(op, reference.Rows{in[int(state)*width:][:width]})[0]
	}
}

// inputs starts an observation for each judged row, and keeps what the operation caches of every row.
func (o *observer) inputs(index int, ports device.Ports) (seen []*observation) {
	r := &o.records[index]
	if ports.Cached != nil {
		if r.cached == nil {
			r.cached = map[spot][][]float32{}
		}
		for row, at := range o.step.spots {
			r.cached[at] = o.copyRows(ports.Cached, row)
		}
	}
	_, recalls := o.program.Ops[index].(*device.Recall)
	for i, output := range o.step.batch.Outputs {
		one := &observation{
			step: o.step, spot: o.step.spots[output.Token], token: o.step.batch.Tokens[output.Token], output: output,
			in: o.copyRows(ports.In, o.rows[i]), got: o.copyRows(ports.Added, o.rows[i]),
		}
		if recalls {
			one.in = append(one.in, o.recalled(o.step.batch.States[output.Token]))
		}
		seen = append(seen, one)
	}
	return seen
}

func (o *observer) results(op device.Op, ports device.Ports, one *observation, row int) {
	if ports.Added == nil {
		one.got = o.copyRows(ports.Out, row)
	} else {
		one.grain = o.copyRows(ports.Added, row)[0]
		for i, after := range one.grain {
			one.got[0][i] = after - one.got[0][i]
		}
	}
	switch op := op.(type) {
	case *device.Select:
		one.selection = slices.Clone(o.selections[row])
	case *device.LatentAttention:
		if op.Sparse {
			one.selection = slices.Clone(o.selections[row])
		}
	case *device.Route, *device.Experts:
		one.routing = o.routings[row]
	}
}

// reject ends the observations at an operation whose results later ones cannot be judged by.
func (o *observer) reject(index int, rank *int, format string, args ...any) {
	if r := &o.records[index]; r.malformed == "" && index < o.sound {
		r.malformed, r.step, r.rank = fmt.Sprintf(format, args...), o.step, rank
		o.sound, o.nonFinite = index+1, false
	}
}

func (o *observer) tapValues(index int, buffers []device.Buffer, taps device.Taps) {
	op := o.program.Ops[index]
	for _, buffer := range buffers {
		values, width := taps.Values(buffer), o.program.Widths[buffer]
		if len(values) != o.height*width {
			o.reject(index, nil, "a result has %d values, and should have %d rows of %d", len(values), o.height, width)
			return
		}
		o.buffers[buffer] = values
		if slices.ContainsFunc(values, nonFinite) {
			o.sound, o.nonFinite = index+1, true
		} else if device.PortsOf(op).Added != nil {
			layer := op.Where().Layer
			top := o.peaks[layer]
			for i, x := range values {
				if size := math.Abs(float64(x)); size > top.Value {
					top = peak{layer, i % width, size}
				}
			}
			o.peaks[layer] = top
		}
	}
}

func (o *observer) tapSelection(index, topK int, taps device.Taps) {
	if o.selections = taps.Selection(); len(o.selections) != o.height {
		o.reject(index, nil, "there are %d selections for %d tokens", len(o.selections), o.height)
		return
	}
	for row, selection := range o.selections {
		position := o.step.spots[row].position
		if want := min(topK, position+1); len(selection) != want || !distinctBelow(selection, position+1) {
			o.reject(index, nil, "the selection at position %d is not %d different positions up to its own", position, want)
		}
	}
}

func (o *observer) tapRouting(index int, op *device.Route, taps device.Taps) {
	experts, weights := taps.Routing()
	if want := o.height * op.Used; len(experts) != want || len(weights) != want {
		o.reject(index, nil, "there are %d experts and %d weights, and should be %d of each", len(experts), len(weights), want)
		return
	}
	if slices.ContainsFunc(weights, nonFinite) {
		o.sound, o.nonFinite = index+1, true
	}
	o.routings = make([]reference.Routing, o.height)
	for row := range o.routings {
		o.routings[row] = reference.Routing{Experts: experts[row*op.Used:][:op.Used], Weights: weights[row*op.Used:][:op.Used]}
		if !distinctBelow(o.routings[row].Experts, op.Router.Rows) {
			o.reject(index, nil, "%v are not %d different experts of the %d", o.routings[row].Experts, op.Used, op.Router.Rows)
		}
	}
}

func distinctBelow(list []int32, end int) bool {
	sorted := slices.Compact(slices.Sorted(slices.Values(list)))
	return len(sorted) == len(list) && sorted[0] >= 0 && int(sorted[len(sorted)-1]) < end
}

// copyRows copies one row of each buffer, so that the rows not kept can be freed.
func (o *observer) copyRows(buffers []device.Buffer, row int) [][]float32 {
	rows := make([][]float32, len(buffers))
	for i, buffer := range buffers {
		width := o.program.Widths[buffer]
		rows[i] = slices.Clone(o.buffers[buffer][row*width:][:width])
	}
	return rows
}

func nonFinite(x float32) bool { return reference.NonFinite(x) }
