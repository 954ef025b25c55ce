package cuda

import (
	"cmp"
	"unsafe"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// maxGraphTokens bounds the decode steps that are kept as graphs. A larger step outlasts its launches anyway.
// Those that check drafts count as decode steps, up to maxGraphRun tokens for each sequence.
const maxGraphTokens, maxGraphRun = collective.FewRows, 9

// sharedFrom is the context from which a token and its drafts gain by reading their keys together.
const sharedFrom = 4096

// fewKeys are about four tiles for each multiprocessor, when two blocks read each. Sequences of up to shortKeys may have more in all,
// since their time is mostly that of starting and merging.
const fewKeys, shortKeys = 8192, 1024

// A shape is all that the launches of a replayable step depend on.
type shape struct {
	tokenCount, outputCount int
	// selects says that some token sees more positions than an indexer keeps.
	selects bool
	drafts  bool
	// sharesKeys says that attention is better cut as for a prompt.
	sharesKeys bool
	// pairs says that each sequence has an even number of tokens.
	pairs bool
	// manyKeys says that its tokens attend to more than fewKeys of a stripe in all, and that some sequence is not short.
	manyKeys bool
	// tooDeep says that ordered attention cannot take two passes.
	tooDeep bool
}

// A step is what lowering knows of the batch.
type step struct {
	shape
	// replayable says that the step is a decode step, whose launches may be kept as a graph.
	replayable bool
	// sliced says that it takes the ways of [slicing], and traced that taps read each operation's results.
	sliced, traced bool
	// profiled says that each operation is timed.
	profiled bool
	longest  int // positions in a sequence
	expanded expandedRun
	// rows and cache are those of the operation being lowered: its tokens, or its outputs once those are kept, and its state.
	rows  int
	cache driver.Address

	// Where the batch's description is on the GPU. In a replayable step these too depend only on the shape.
	tokens, hiddenRows, outputRows, outputs, tables, chunks driver.Address
	slots                                                   kernels.Slots
}

// A flight holds the pinned memory of a step from when it is submitted until it is waited for.
type flight struct {
	description []byte
	adjustments []kernels.Adjustment
	masks       []uint32
	answers     []kernels.Choice
	ended       driver.Handle // an event

	tops    []int // the alternatives that each output asked for
	choices []backend.Choice
	top     []backend.Candidate
}

func (c *compiler) allocateDescription() {
	limits := c.limits
	bytes := listBytes[kernels.Token](limits.Tokens) + listBytes[int32](limits.Tokens) +
		listBytes[int32](limits.Outputs) + listBytes[kernels.Output](limits.Outputs) +
		listBytes[kernels.Run](cap(c.slots.runs)) + listBytes[kernels.Chunk](cap(c.slots.chunks)) +
		listBytes[int32](limits.Sequences*program.PagesFor(limits.Context))
	for _, plan := range c.plans {
		bytes += listBytes[kernels.AttentionItem](cap(plan.items)) + listBytes[kernels.MergeItem](cap(plan.merges))
	}
	c.description, c.descriptionBytes = driver.Allocate[byte](c.memory, bytes), bytes
}

// allocateFlights takes the host's memory for steps.
func (c *compiler) allocateFlights() {
	// A list that needs more, for streamed experts or many copies, grows once.
	const prologueRecords, recordsForEachOp = 32, 3
	c.prologue.Grow(prologueRecords)
	c.body.Grow(recordsForEachOp * len(c.ops))
	limits, bytes := c.limits, c.descriptionBytes
	for i := range c.flights {
		f := &c.flights[i]
		f.description, f.answers = driver.AllocatePinned[byte](c.memory, bytes), driver.AllocatePinned[kernels.Choice](c.memory, limits.Outputs)
		f.adjustments, f.masks = driver.AllocatePinned[kernels.Adjustment](c.memory, 1<<16), driver.AllocatePinned[uint32](c.memory, limits.Outputs*kernels.CeilDiv(c.vocabulary, 32))
		f.tops, f.choices = make([]int, 0, limits.Outputs), make([]backend.Choice, 0, limits.Outputs)
		f.top = make([]backend.Candidate, limits.Outputs*backend.MaxTop)
		f.ended = c.stream.NewEvent()
	}
}

// A describer lays lists one after another in pinned memory, for one copy to the GPU.
type describer struct {
	memory []byte
	base   driver.Address
	used   int
}

func listBytes[T any](count int) int { return kernels.RoundUp(driver.SizeOf[T](count), 16) }

// nextList returns room for a list, and where it will be on the GPU.
func nextList[T any](d *describer, count int) ([]T, driver.Address) {
	room, at := d.memory[d.used:][:listBytes[T](count)], d.base.Plus(d.used)
	d.used += len(room)
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(room))), count), at
}

func addList[T any](d *describer, values []T) driver.Address {
	list, at := nextList[T](d, len(values))
	copy(list, values)
	return at
}

// describe fills in e.step, and returns the batch's description for the GPU.
func (e *executor) describe(batch *backend.Batch, f *flight) []byte {
	count, pages, keys := len(batch.Tokens), 0, 0
	st := &e.step
	*st = step{shape: shape{tokenCount: count, outputCount: len(batch.Outputs), drafts: batch.Drafts(), pairs: !e.backend.unfused}}
	st.replayable = count <= maxGraphRun*len(batch.Sequences) && count <= maxGraphTokens &&
		(st.outputCount == count || st.drafts && st.outputCount == 0)
	for _, sequence := range batch.Sequences {
		st.longest = max(st.longest, sequence.Position+sequence.Count)
		st.pairs = st.pairs && sequence.Count%2 == 0
		pages += program.PagesFor(sequence.Position + sequence.Count)
		keys += sequence.Count * min(sequence.Position+sequence.Count, cmp.Or(e.denseUpTo, e.limits.Context))
	}
	stripes := max(e.stripe.Degree, 1)
	st.manyKeys = keys > fewKeys*stripes && st.longest > shortKeys*stripes
	for _, plan := range e.plans {
		st.tooDeep = st.tooDeep || plan.isTooDeep(st.longest)
	}
	st.sliced = e.slicesRows && e.collectives.Slices(count) && !e.backend.unfused
	if e.expands && !st.replayable {
		st.expanded = e.backend.findExpandedRun(batch)
	}
	st.selects = e.denseUpTo > 0 && st.longest > e.denseUpTo
	st.sharesKeys = count > len(batch.Sequences) && (!st.replayable || !st.selects && st.longest >= sharedFrom)

	d := describer{memory: f.description, base: e.description}
	var (
		tokens     []kernels.Token
		outputRows []int32
		outputs    []kernels.Output
		tables     []int32
	)
	tokens, st.tokens = nextList[kernels.Token](&d, count)
	st.hiddenRows = addList(&d, batch.Hidden)
	outputRows, st.outputRows = nextList[int32](&d, st.outputCount)
	outputs, st.outputs = nextList[kernels.Output](&d, st.outputCount)
	for _, plan := range e.plans {
		plan.update(batch, st)
		plan.itemsAt, plan.mergesAt = addList(&d, plan.items), addList(&d, plan.merges)
	}
	e.slots.plan(batch, st.replayable)
	st.slots = kernels.Slots{Runs: addList(&d, e.slots.runs), Data: e.slots.data, Size: uint64(e.slots.layout.Bytes / 4)}
	st.chunks = addList(&d, e.slots.chunks)
	tables, st.tables = nextList[int32](&d, pages) // last, as only its length varies within a shape

	token, table, pageRows := 0, 0, int32(e.stripe.Rows())
	for _, sequence := range batch.Sequences {
		end := sequence.Position + sequence.Count
		for position := sequence.Position; position < end; position, token = position+1, token+1 {
			row := int32(-1)
			if e.stripe.Has(position) {
				row = sequence.Pages[position/program.PageSize]*pageRows + int32(e.stripe.Count(position%program.PageSize))
			}
			tokens[token] = kernels.Token{ID: batch.Tokens[token], Position: int32(position), Table: int32(table), Row: row}
		}
		table += copy(tables[table:], sequence.Pages[:program.PagesFor(end)])
	}
	for i := range batch.Outputs {
		outputRows[i] = int32(batch.Outputs[i].Token)
	}
	if e.samples {
		e.describeOutputs(f, batch.Outputs, outputs)
	}
	return f.description[:d.used]
}
