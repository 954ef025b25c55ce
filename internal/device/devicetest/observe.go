package devicetest

import (
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/reference"
)

// An observation is one row of one operation: what went in, and what the back end made of it.
type observation struct {
	step     *step
	row      int
	position *position

	token     int32
	in        [][]float32
	selection []int32
	routing   reference.Routing
	output    device.Output

	got    [][]float32 // one for each output buffer, less the residual
	choice device.Choice
}

// An observer follows one traced step.
type observer struct {
	*Checker
	step  *step
	batch *device.Batch

	tokens    []int32        // of each row
	positions []*position    // of each row
	next, end int            // the operation to be visited, and the end of the stage
	left      reference.Rows // the states for the next step

	buffers    [][]float32
	selections [][]int32           // nil for a malformed one
	routings   []reference.Routing // empty for a malformed one
}

func (o *observer) visit(index int, taps device.Taps) error {
	if index != o.next || index >= o.end {
		return fmt.Errorf("operation %d was visited where %d of %d was due", index, o.next, o.end)
	}
	o.next++
	op := o.program.Ops[index]
	var kept []int // where KeepOutputs took each row from
	if is[*device.KeepOutputs](op) {
		kept = o.keepOutputs()
	}
	if len(o.positions) == 0 || is[*device.Sample](op) {
		return nil
	}
	if err := o.observe(index, kept, taps); err != nil {
		return fmt.Errorf("operation %d, %s: %w", index, describe(op), err)
	}
	return nil
}

func (o *observer) keepOutputs() []int {
	var kept []int
	var tokens []int32
	var positions []*position
	for _, output := range o.batch.Outputs {
		kept = append(kept, output.Token)
		tokens, positions = append(tokens, o.tokens[output.Token]), append(positions, o.positions[output.Token])
	}
	o.tokens, o.positions = tokens, positions
	return kept
}

func (o *observer) observe(index int, kept []int, taps device.Taps) error {
	op := o.program.Ops[index]
	ports := device.PortsOf(op)
	if add, ok := op.(*device.ProjectAdd); ok && add.Overwrite {
		ports.Out, ports.Added = ports.Added, nil
	}
	for _, buffer := range slices.Concat(ports.In, ports.Cached, ports.Added) {
		if o.buffers[buffer] == nil {
			return fmt.Errorf("it reads buffer %d, which the step has not written", buffer)
		}
	}
	if op, remembers := op.(*device.Remember); remembers { // It is judged through the Recall that follows.
		o.left = reference.Remember(op, slices.Collect(slices.Chunk(o.buffers[op.In], o.program.Widths[op.In])))
		return nil
	}
	if len(ports.Cached) > 0 {
		for row, position := range o.positions {
			position.cached[index] = o.copyRows(ports.Cached, row)
		}
	}
	var seen []*observation
	for _, row := range spreadOver(len(o.positions), o.coverage.Rows) {
		if source := row; !o.positions[row].excused {
			if kept != nil {
				source = kept[row]
			}
			seen = append(seen, &observation{
				step: o.step, row: row, position: o.positions[row], token: o.tokens[row],
				in: o.copyRows(ports.In, source), got: o.copyRows(ports.Added, row),
			})
		}
	}
	if err := o.tap(index, slices.Concat(ports.Out, ports.Added), taps); err != nil {
		return err
	}
	for _, one := range seen {
		if ports.Added == nil {
			one.got = o.copyRows(ports.Out, one.row)
		} else {
			for i, after := range o.row(ports.Added[0], one.row) {
				one.got[0][i] = after - one.got[0][i]
			}
		}
		if o.attachChoices(op, one) {
			o.ledgers[index].observations = append(o.ledgers[index].observations, one)
		}
	}
	return nil
}

// attachChoices adds the state, selection or routing that the operation made or used, and reports whether it is well formed.
func (o *observer) attachChoices(op device.Op, one *observation) bool {
	attention, _ := op.(*device.LatentAttention)
	switch {
	case is[*device.Recall](op):
		one.in = append(one.in, o.states[o.batch.States[one.row]])
	case is[*device.Select](op), attention != nil && attention.Sparse:
		one.selection = o.selections[one.row]
		return one.selection != nil
	case is[*device.Route](op), is[*device.Experts](op):
		one.routing = o.routings[one.row]
		return one.routing.Experts != nil
	}
	return true
}

// tap reads what the operation wrote, and makes the checks that every row gets.
func (o *observer) tap(index int, written []device.Buffer, taps device.Taps) error {
	for _, buffer := range written {
		values, width := taps.Values(buffer), o.program.Widths[buffer]
		if len(values) != len(o.positions)*width {
			return fmt.Errorf("buffer %d has %d values, want %d rows of %d", buffer, len(values), len(o.positions), width)
		}
		o.buffers[buffer] = values
		for row, position := range o.positions {
			if column := slices.IndexFunc(o.row(buffer, row), nonFinite); column >= 0 && !position.excused {
				o.fault(index, row, "column %d of buffer %d is %v", column, buffer, o.row(buffer, row)[column])
				break
			}
		}
	}
	switch op := o.program.Ops[index].(type) {
	case *device.Select:
		return o.tapSelection(index, op, taps)
	case *device.Route:
		return o.tapRouting(index, op, taps)
	}
	return nil
}

func (o *observer) tapSelection(index int, op *device.Select, taps device.Taps) error {
	o.selections = taps.Selection()
	if len(o.selections) != len(o.positions) {
		return fmt.Errorf("there are %d selections for %d tokens", len(o.selections), len(o.positions))
	}
	for row, selection := range o.selections {
		position := o.positions[row]
		if problem := malformedSelection(selection, position, op.TopK); problem != "" {
			o.fault(index, row, "%s", problem)
			o.selections[row] = nil
		}
	}
	return nil
}

func malformedSelection(selection []int32, at *position, topK int) string {
	// Even a NaN must not lead attention outside its sequence.
	if i := slices.IndexFunc(selection, func(s int32) bool { return s < 0 || int(s) > at.index }); i >= 0 {
		return fmt.Sprintf("entry %d of the selection is position %d, which is out of range", i, selection[i])
	}
	if at.excused {
		return ""
	}
	if want := min(topK, at.index+1); len(selection) != want {
		return fmt.Sprintf("%d positions are selected, want %d", len(selection), want)
	}
	for i := 1; i < len(selection); i++ {
		if selection[i] <= selection[i-1] {
			return fmt.Sprintf("the selection does not ascend: entry %d is %d after %d", i, selection[i], selection[i-1])
		}
	}
	return ""
}

func (o *observer) tapRouting(index int, op *device.Route, taps device.Taps) error {
	experts, weights := taps.Routing()
	if want := len(o.positions) * op.Used; len(experts) != want || len(weights) != want {
		return fmt.Errorf("there are %d experts and %d weights, want %d rows of %d", len(experts), len(weights), len(o.positions), op.Used)
	}
	o.routings = make([]reference.Routing, len(o.positions))
	for row, position := range o.positions {
		routing := reference.Routing{Experts: experts[row*op.Used:][:op.Used], Weights: weights[row*op.Used:][:op.Used]}
		sorted := slices.Compact(slices.Sorted(slices.Values(routing.Experts)))
		switch {
		case sorted[0] < 0 || int(sorted[len(sorted)-1]) >= op.Router.Rows:
			o.fault(index, row, "experts %v are out of range", routing.Experts)
		case position.excused:
		case len(sorted) < op.Used:
			o.fault(index, row, "experts %v repeat", routing.Experts)
		case slices.ContainsFunc(routing.Weights, nonFinite):
			o.fault(index, row, "the weights are %v", routing.Weights)
		default:
			o.routings[row] = routing
		}
	}
	return nil
}

// finish checks that the step was whole, and observes its choices.
func (o *observer) finish(choices []device.Choice) error {
	last := o.end - 1
	o.states = o.left
	if o.next <= last && len(o.positions) > 0 {
		return fmt.Errorf("only %d of %d operations were visited", o.next, last+1)
	}
	op, samples := o.program.Ops[last].(*device.Sample)
	want := 0
	if samples {
		want = len(o.batch.Outputs)
	}
	if len(choices) != want {
		return fmt.Errorf("there are %d choices, want %d", len(choices), want)
	}
	for row, choice := range choices {
		if choice.ID < 0 || int(choice.ID) >= o.program.Vocabulary {
			return fmt.Errorf("choice %d is token %d, which is outside the vocabulary", row, choice.ID)
		}
		if o.positions[row].doomed && !choice.NonFinite {
			o.fault(last, row, "a NaN in the sequence's embeddings was lost on its way to the choice")
		}
	}
	for _, row := range spreadOver(len(choices), o.coverage.Rows) {
		output := o.batch.Outputs[row]
		output.Adjustments, output.Allowed = slices.Clone(output.Adjustments), slices.Clone(output.Allowed)
		o.ledgers[last].observations = append(o.ledgers[last].observations, &observation{
			step: o.step, row: row, position: o.positions[row], output: output, choice: choices[row],
			in: o.copyRows([]device.Buffer{op.Logits}, row),
		})
	}
	return nil
}

func (o *observer) fault(index, row int, format string, arguments ...any) {
	o.ledgers[index].fail(&observation{step: o.step, row: row, position: o.positions[row]}, format, arguments...)
}

func (o *observer) row(buffer device.Buffer, row int) []float32 {
	width := o.program.Widths[buffer]
	return o.buffers[buffer][row*width:][:width]
}

// copyRows copies one row of each buffer, so that the rows not kept can be freed.
func (o *observer) copyRows(buffers []device.Buffer, row int) [][]float32 {
	rows := make([][]float32, len(buffers))
	for i, buffer := range buffers {
		rows[i] = slices.Clone(o.row(buffer, row))
	}
	return rows
}

func nonFinite(x float32) bool { return math.Float32bits(x)&0x7f800000 == 0x7f800000 }
