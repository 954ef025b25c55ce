package cuda

import (
	"unsafe"

	"github.com/lucid/lucid/internal/device"
)

// maxGraphTokens bounds the decode steps that are kept as graphs. A larger step outlasts its launches anyway.
// Those that check drafts count as decode steps, up to maxGraphRun tokens for each sequence.
const maxGraphTokens, maxGraphRun = 128, 9

// sharedFrom is the context from which a token and its drafts gain by reading their keys together.
const sharedFrom = 4096

// A shape is all that the launches of a replayable step depend on.
type shape struct {
	tokenCount, outputCount int
	// selects says that some token sees more positions than an indexer keeps.
	selects bool
	drafts  bool
	// sharesKeys says that attention is better cut as for a prompt.
	sharesKeys bool
}

// A step is what tasks know of the batch that they launch.
type step struct {
	shape
	// replayable says that the step is a decode step, whose launches may be kept as a graph.
	replayable bool
	longest    int // positions in a sequence
	// rows is the number of tokens, or of outputs once those are kept.
	rows int

	// Where the batch's description is on the GPU. In a replayable step these too depend only on the shape.
	tokens, states, outputRows, outputs, tables address
}

// A flight holds the pinned memory of a step from when it is submitted until it is waited for.
type flight struct {
	description []byte
	adjustments []device.Adjustment
	masks       []uint32
	answers     []choiceInfo
	ended       handle // an event

	tops    []int // the alternatives that each output asked for
	choices []device.Choice
	top     []device.Candidate
}

func (c *compiler) allocateSteps() {
	limits := c.limits
	bytes := listBytes[tokenInfo](limits.Tokens) + listBytes[int32](limits.Tokens) +
		listBytes[int32](limits.Outputs) + listBytes[outputInfo](limits.Outputs) +
		listBytes[int32](limits.Sequences*device.PagesFor(limits.Context))
	for _, plan := range c.plans {
		bytes += listBytes[attentionItem](cap(plan.items)) + listBytes[mergeItem](cap(plan.merges))
	}
	c.description = allocate[byte](c.memory, bytes)
	for i := range c.flights {
		f := &c.flights[i]
		f.description, f.answers = allocatePinned[byte](c.memory, bytes), allocatePinned[choiceInfo](c.memory, limits.Outputs)
		f.adjustments, f.masks = allocatePinned[device.Adjustment](c.memory, 1<<16), allocatePinned[uint32](c.memory, limits.Outputs*ceilDiv(c.vocabulary, 32))
		f.tops, f.choices = make([]int, 0, limits.Outputs), make([]device.Choice, 0, limits.Outputs)
		f.top = make([]device.Candidate, limits.Outputs*device.MaxTop)
		f.ended = c.stream.newEvent()
	}
}

// A describer lays lists one after another in pinned memory, for one copy to the GPU.
type describer struct {
	memory []byte
	base   address
	used   int
}

func listBytes[T any](count int) int { return roundUp(sizeOf[T](count), 16) }

// nextList returns room for a list, and where it will be on the GPU.
func nextList[T any](d *describer, count int) ([]T, address) {
	room, at := d.memory[d.used:][:listBytes[T](count)], d.base.plus(d.used)
	d.used += len(room)
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(room))), count), at
}

func addList[T any](d *describer, values []T) address {
	list, at := nextList[T](d, len(values))
	copy(list, values)
	return at
}

// describe fills in e.step, and queues the copy of the batch's description to the GPU.
func (e *executor) describe(batch *device.Batch, f *flight) {
	count, pages := len(batch.Tokens), 0
	st := &e.step
	*st = step{shape: shape{tokenCount: count, outputCount: len(batch.Outputs), drafts: batch.Drafts()}}
	st.replayable = count <= maxGraphRun*len(batch.Sequences) && count <= maxGraphTokens &&
		(st.outputCount == count || st.drafts && st.outputCount == 0)
	for _, sequence := range batch.Sequences {
		st.longest = max(st.longest, sequence.Position+sequence.Count)
		pages += device.PagesFor(sequence.Position + sequence.Count)
	}
	st.selects = e.smallestTopK > 0 && st.longest > e.smallestTopK
	st.sharesKeys = count > len(batch.Sequences) && (!st.replayable || !st.selects && st.longest >= sharedFrom)

	d := describer{memory: f.description, base: e.description}
	var (
		tokens     []tokenInfo
		outputRows []int32
		outputs    []outputInfo
		tables     []int32
	)
	tokens, st.tokens = nextList[tokenInfo](&d, count)
	st.states = addList(&d, batch.States)
	outputRows, st.outputRows = nextList[int32](&d, st.outputCount)
	outputs, st.outputs = nextList[outputInfo](&d, st.outputCount)
	for _, plan := range e.plans {
		plan.update(batch, st.replayable, st.sharesKeys)
		plan.itemsAt, plan.mergesAt = addList(&d, plan.items), addList(&d, plan.merges)
	}
	tables, st.tables = nextList[int32](&d, pages) // last, as only its length varies within a shape

	token, table := 0, 0
	for _, sequence := range batch.Sequences {
		end := sequence.Position + sequence.Count
		for position := sequence.Position; position < end; position, token = position+1, token+1 {
			row := sequence.Pages[position/device.PageSize]*device.PageSize + int32(position%device.PageSize)
			tokens[token] = tokenInfo{batch.Tokens[token], int32(position), int32(table), row}
		}
		table += copy(tables[table:], sequence.Pages[:device.PagesFor(end)])
	}
	for i := range batch.Outputs {
		outputRows[i] = int32(batch.Outputs[i].Token)
	}
	if e.samples {
		e.describeOutputs(f, batch.Outputs, outputs)
	}
	copyIn(e.stream, e.description, f.description[:d.used])
}
