package doctor

import (
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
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
	parts  map[int][]float32 // by rank, where the result is a sum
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
	watched func(op int) bool
	records []record
	// sound is the number of leading operations whose inputs were always finite and well formed.
	sound     int
	nonFinite bool // which the last of them put an end to
	peaks     map[int]peak

	step       *step
	rows       []int // in the buffers, of the tokens that are judged
	height     int   // of the buffers
	buffers    map[device.Buffer][]float32
	selections [][]int32
	routings   []reference.Routing
}

func newObserver(program *device.Program, watched func(op int) bool) *observer {
	return &observer{
		program: program, watched: watched, records: make([]record, len(program.Ops)), sound: len(program.Ops), peaks: map[int]peak{},
	}
}

// trace runs one step.
func (o *observer) trace(executor device.Executor, s *step) error {
	o.step, o.rows, o.height, o.buffers = s, nil, len(s.spots), map[device.Buffer][]float32{}
	for _, output := range s.batch.Outputs {
		o.rows = append(o.rows, output.Token)
	}
	choices, err := executor.Trace(&s.batch, o.visit)
	if err != nil {
		return err
	}
	if len(choices) != len(o.rows) {
		return fmt.Errorf("there are %d choices for %d outputs", len(choices), len(o.rows))
	}
	if last := len(o.records) - 1; last < o.sound {
		rows := o.records[last].rows
		for i, one := range rows[len(rows)-len(choices):] {
			one.choice = choices[i]
			one.choice.Top = slices.Clone(choices[i].Top)
		}
	}
	return nil
}

func (o *observer) visit(index int, taps device.Taps) error {
	if index >= o.sound {
		return nil
	}
	op := o.program.Ops[index]
	ports, watched := device.PortsOf(op), o.watched(index)
	var seen []*observation
	if watched {
		seen = o.inputs(index, ports)
	}
	_, embeds := op.(*device.Embed)
	_, keeps := op.(*device.KeepOutputs)
	if keeps {
		o.height = len(o.rows)
		for i := range o.rows {
			o.rows[i] = i
		}
	}
	// Any layer may need the residual stream and the latest selection.
	if selector, selects := op.(*device.Select); selects {
		o.tapSelection(index, selector.TopK, taps)
	}
	if watched || embeds || keeps || ports.Added != nil {
		o.tapValues(index, slices.Concat(ports.Out, ports.Added), taps)
	}
	if router, routes := op.(*device.Route); routes && watched {
		o.tapRouting(index, router, taps)
	}
	if o.records[index].malformed != "" {
		return nil
	}
	for i, one := range seen {
		o.results(op, ports, one, o.rows[i])
	}
	o.records[index].rows = append(o.records[index].rows, seen...)
	return nil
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
	for i, output := range o.step.batch.Outputs {
		seen = append(seen, &observation{
			step: o.step, spot: o.step.spots[output.Token], token: o.step.batch.Tokens[output.Token], output: output,
			in: o.copyRows(ports.In, o.rows[i]), got: o.copyRows(ports.Added, o.rows[i]),
		})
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
