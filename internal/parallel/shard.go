// Package parallel runs one model on several devices, by tensor parallelism.
//
// [Shard] cuts a model's program into one for each rank, whose matrices are views of the whole ones. [NewBackend]
// joins the ranks' back ends into one, which callers cannot tell from a single device.
package parallel

import (
	"fmt"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// MaxRanks is the most ranks that a model can be cut for.
const MaxRanks = 256

// A Share is one rank's part of a program.
type Share struct {
	Rank    int
	Program *device.Program
	// Origins holds, for each of Program's operations, the index of the whole program's operation that it comes from.
	Origins []int

	// places says where the rank keeps what the whole program's operations write. A missing one is not its business.
	places map[value]place
}

// A place is a buffer of a rank's that holds some columns of a buffer of the whole program.
type place struct {
	buffer  device.Buffer
	columns Span
}

// Shard returns the program of one rank.
//
// Attention is cut by head, an MLP by its inner width, and the embedding and the logits by vocabulary. Experts are cut
// by width if every rank then gets as many blocks, and are otherwise dealt out whole. All else is replicated. No cut
// falls inside a block, so a rank may have no share of an operation: it then leaves the operation out.
func Shard(program *device.Program, rank, ranks int) (*device.Program, error) {
	if ranks == 1 && rank == 0 {
		return program, nil
	}
	share, err := NewShare(program, rank, ranks)
	if err != nil {
		return nil, err
	}
	return share.Program, nil
}

// NewShare is [Shard] for a caller that must relate the rank's operations to the whole program's.
func NewShare(program *device.Program, rank, ranks int) (*Share, error) {
	if ranks < 1 || ranks > MaxRanks {
		return nil, fmt.Errorf("a model can be cut for 1 to %d ranks, not %d", MaxRanks, ranks)
	}
	if rank < 0 || rank >= ranks {
		return nil, fmt.Errorf("there is no rank %d: the %d ranks are numbered from 0", rank, ranks)
	}
	c := &cutter{
		Share: &Share{Rank: rank, Program: &device.Program{Vocabulary: program.Vocabulary}, places: map[value]place{}},
		whole: program, ranks: ranks, flow: newFlow(program), cuts: map[value]Span{}, buffers: map[bufferKey]device.Buffer{},
		tables: map[*device.Matrix]*device.Matrix{},
	}
	if ranks > 1 {
		c.dealHeads()
	}
	for index, op := range program.Ops {
		c.index = index
		own := clone(op)
		if own == nil {
			return nil, fmt.Errorf("operation %d is a %T, which cannot be cut for ranks", index, op)
		}
		if ranks == 1 {
			c.add(own)
		} else {
			c.cut(own)
		}
	}
	return c.Share, nil
}

// A cutter builds a [Share]. Its methods change copies of the whole program's operations.
type cutter struct {
	*Share
	whole *device.Program
	ranks int
	flow  *flow
	// cuts holds this rank's columns of the values that are cut by head.
	cuts    map[value]Span
	buffers map[bufferKey]device.Buffer
	// tables holds this rank's tokens of the embedding and of the head, which a draft stage uses again.
	tables map[*device.Matrix]*device.Matrix
	index  int // of the operation being cut
}

// A bufferKey names a rank's buffer. Layers whose cuts differ need different widths for one of the whole program's.
type bufferKey struct {
	whole device.Buffer
	width int
	part  bool // it holds the rank's part of a sum or a gather that ends in whole
}

// dealHeads decides the cuts around each attention, which must be known when its projections are reached. An
// attention that does not stand between projections of its own is replicated.
func (c *cutter) dealHeads() {
	cutInput := func(op int, buffer device.Buffer, columns Span) { c.cuts[c.flow.source[value{op, buffer}]] = columns }
	for i, op := range c.whole.Ops {
		switch op := op.(type) {
		case *device.LatentAttention:
			if output := c.flow.outputMatrix(value{i, op.Out}); output != nil && c.flow.projectedFor(i, op.Query) {
				heads := deal(op.KeyUp.Stack, headUnit(output, op.ValueUp.Rows), c.Rank, c.ranks)
				cutInput(i, op.Query, heads.times(c.whole.Widths[op.Query]/op.KeyUp.Stack))
				c.cuts[value{i, op.Out}] = heads.times(op.ValueUp.Rows)
			}
		case *device.GroupedAttention:
			if output := c.flow.outputMatrix(value{i, op.Out}); output != nil && c.flow.projectedFor(i, op.Query, op.Key, op.Value) {
				heads, keys := dealGroups(op.Heads, op.KVHeads, headUnit(output, op.Dim), c.Rank, c.ranks)
				if heads.Len() == 0 {
					keys = Span{}
				}
				cutInput(i, op.Query, heads.times(op.Dim))
				cutInput(i, op.Key, keys.times(op.Dim))
				cutInput(i, op.Value, keys.times(op.Dim))
				c.cuts[value{i, op.Out}] = heads.times(op.Dim)
			}
		}
	}
}

func (c *cutter) cut(op device.Op) {
	switch op := op.(type) {
	case *device.Embed:
		c.embed(op)
	case *device.Project:
		c.project(op)
	case *device.LatentAttention:
		if out, isCut := c.cuts[value{c.index, op.Out}]; isCut {
			if out.Len() == 0 {
				return
			}
			heads := Span{out.Start / op.ValueUp.Rows, out.End / op.ValueUp.Rows}
			op.KeyUp, op.ValueUp = cutStack(op.KeyUp, heads), cutStack(op.ValueUp, heads)
		}
		c.add(op)
	case *device.GroupedAttention:
		if out, isCut := c.cuts[value{c.index, op.Out}]; isCut {
			if out.Len() == 0 {
				return
			}
			keys, _ := c.inputCut(op.Key)
			op.Heads, op.KVHeads = out.Len()/op.Dim, keys.Len()/op.Dim
			op.QueryBias, op.KeyBias, op.ValueBias = cutBias(op.QueryBias, out), cutBias(op.KeyBias, keys), cutBias(op.ValueBias, keys)
		}
		c.add(op)
	case *device.ProjectAdd:
		columns, isCut := c.inputCut(op.In)
		if !isCut {
			c.add(op)
			return
		}
		c.summed(op, &op.Residual, &op.Overwrite, columns, func() { op.Matrix = cutCols(op.Matrix, columns) })
	case *device.FeedForward:
		inner := deal(op.MLP.Down.Cols, columnUnit(op.MLP.Down), c.Rank, c.ranks)
		c.summed(op, &op.Residual, &op.Overwrite, inner, func() { op.MLP = cutWidth(op.MLP, inner) })
	case *device.Route:
		// With more ranks than experts, some may have none to route to.
		if c.index+1 < len(c.whole.Ops) {
			if experts, ok := c.whole.Ops[c.index+1].(*device.Experts); ok && !cutsEvenly(experts.Routed, c.ranks) && c.Rank >= op.Router.Rows {
				return
			}
		}
		c.add(op)
	case *device.Experts:
		c.experts(op)
	default:
		c.add(op)
	}
}

// tokens returns a rank's part of a vocabulary of at least as many tokens as there are ranks.
func (c *cutter) tokens(vocabulary, rank int) Span {
	if vocabulary < grain*c.ranks {
		return deal(vocabulary, 1, rank, c.ranks)
	}
	return deal(vocabulary, grain, rank, c.ranks)
}

func (c *cutter) table(whole *device.Matrix) *device.Matrix {
	if c.tables[whole] == nil {
		c.tables[whole] = cutRows(whole, c.tokens(whole.Rows, c.Rank))
	}
	return c.tables[whole]
}

func (c *cutter) embed(op *device.Embed) {
	tokens, overwrite := c.tokens(op.Table.Rows, c.Rank), true
	c.summed(op, &op.Out, &overwrite, tokens, func() { op.Table, op.First = c.table(op.Table), op.First+tokens.Start })
}

func (c *cutter) project(op *device.Project) {
	if len(op.Projections) == 1 && c.isLogits(op.Projections[0]) {
		c.logits(op)
		return
	}
	var own []device.Projection
	for _, projection := range op.Projections {
		if rows, isCut := c.cuts[value{c.index, projection.Out}]; isCut {
			if rows.Len() == 0 {
				continue
			}
			projection.Matrix = cutRows(projection.Matrix, rows)
		}
		own = append(own, projection)
	}
	if op.Projections = own; len(own) > 0 {
		c.add(op)
	}
}

func (c *cutter) isLogits(projection device.Projection) bool {
	return projection.Matrix.Rows >= c.ranks && slices.ContainsFunc(c.flow.readers[value{c.index, projection.Out}], func(reader int) bool {
		_, samples := c.whole.Ops[reader].(*device.Sample)
		return samples
	})
}

func (c *cutter) logits(op *device.Project) {
	head := &op.Projections[0]
	gather := &device.Gather{Site: after(op, "gather"), Rank: c.Rank, Widths: make([]int, c.ranks)}
	for rank := range gather.Widths {
		gather.Widths[rank] = c.tokens(head.Matrix.Rows, rank).Len()
	}
	gather.In = c.buffer(bufferKey{head.Out, gather.Widths[c.Rank], true})
	head.Matrix = c.table(head.Matrix)
	gather.Out = c.bind(head.Out, Span{0, c.whole.Widths[head.Out]})
	c.add(op)
	head.Out = gather.In
	c.append(gather)
}

// cutsEvenly reports whether every rank can have as many whole blocks of each expert's width.
func cutsEvenly(experts device.GatedMLP, ranks int) bool {
	return experts.Down.Cols%(columnUnit(experts.Down)*ranks) == 0
}

func (c *cutter) experts(op *device.Experts) {
	own, holders := Span{0, op.Routed.Down.Stack}, c.ranks
	byWidth := cutsEvenly(op.Routed, c.ranks)
	if !byWidth {
		own, holders = deal(own.End, 1, c.Rank, c.ranks), min(own.End, c.ranks)
	}
	c.summed(op, &op.Residual, &op.Overwrite, own, func() {
		if byWidth {
			op.Routed = cutWidth(op.Routed, deal(op.Routed.Down.Cols, columnUnit(op.Routed.Down), c.Rank, c.ranks))
		} else {
			op.Routed, op.First = cutExperts(op.Routed, own), op.First+own.Start
		}
		if shared := op.Shared; shared != nil {
			op.Shared = nil
			if inner := deal(shared.Down.Cols, columnUnit(shared.Down), c.Rank, holders); inner.Len() > 0 {
				part := cutWidth(*shared, inner)
				op.Shared = &part
			}
		}
	})
}

// summed adds an operation that narrow cuts down to this rank's share, and the sum of all ranks' results. result and
// overwrite point to the operation's fields.
func (c *cutter) summed(op device.Op, result *device.Buffer, overwrite *bool, share Span, narrow func()) {
	width := c.whole.Widths[*result]
	sum := &device.Sum{
		Site: after(op, "sum"), Residual: c.bind(*result, Span{0, width}), Part: c.buffer(bufferKey{*result, width, true}),
		Idle: share.Len() == 0, Overwrite: *overwrite,
	}
	if !sum.Idle {
		narrow()
		c.add(op)
		*result, *overwrite = sum.Part, true
	}
	c.append(sum)
}

// after names the collective that follows an operation.
func after(op device.Op, collective string) device.Site {
	site := op.Where()
	site.Name += "_" + collective
	return site
}

// inputCut returns this rank's columns of a buffer that the operation reads, and whether it is cut at all.
func (c *cutter) inputCut(buffer device.Buffer) (Span, bool) {
	source, found := c.flow.source[value{c.index, buffer}]
	columns, isCut := c.cuts[source]
	return columns, found && isCut
}

// add turns an operation's buffers into the rank's, and appends it.
func (c *cutter) add(op device.Op) {
	reads, sets := ports(op)
	for i, field := range slices.Concat(reads, sets) {
		columns, isCut := c.cuts[value{c.index, *field}]
		if i < len(reads) {
			columns, isCut = c.inputCut(*field)
		}
		if !isCut {
			columns = Span{0, c.whole.Widths[*field]}
		}
		*field = c.bind(*field, columns)
	}
	c.append(op)
}

func (c *cutter) append(op device.Op) {
	c.Program.Add(op)
	c.Origins = append(c.Origins, c.index)
}

// bind returns the rank's buffer for some columns of one of the whole program's, and notes it for traces.
func (c *cutter) bind(whole device.Buffer, columns Span) device.Buffer {
	own := c.buffer(bufferKey{whole, columns.Len(), false})
	c.places[value{c.index, whole}] = place{own, columns}
	return own
}

func (c *cutter) buffer(key bufferKey) device.Buffer {
	if _, made := c.buffers[key]; !made {
		c.buffers[key] = c.Program.NewBuffer(key.width)
	}
	return c.buffers[key]
}

// clone returns a copy of an operation that may be changed, or nil for a kind that a whole program does not have.
func clone(op device.Op) device.Op {
	switch op := op.(type) {
	case *device.Embed:
		return copyOf(op)
	case *device.Project:
		own := copyOf(op)
		own.Projections = slices.Clone(op.Projections)
		return own
	case *device.ProjectAdd:
		return copyOf(op)
	case *device.Select:
		return copyOf(op)
	case *device.LatentAttention:
		return copyOf(op)
	case *device.GroupedAttention:
		return copyOf(op)
	case *device.FeedForward:
		return copyOf(op)
	case *device.Route:
		return copyOf(op)
	case *device.Experts:
		return copyOf(op)
	case *device.KeepOutputs:
		return copyOf(op)
	case *device.Remember:
		return copyOf(op)
	case *device.Recall:
		return copyOf(op)
	case *device.Sample:
		return copyOf(op)
	}
	return nil
}

func copyOf[T any](original *T) *T {
	duplicate := *original
	return &duplicate
}
