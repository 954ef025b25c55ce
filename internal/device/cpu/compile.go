package cpu

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

// A compiler turns operations into steps, checks their shapes, and adds up the memory that they need.
type compiler struct {
	*executor
	arena    arena
	maxRows  int // of the operation being compiled
	kept     bool
	route    *device.Route
	selects  bool
	matrices []*device.Matrix
	seen     map[*device.Matrix]bool
	err      error // the first fault found
}

func (b *Backend) compile(program *device.Program, options device.Options, available int64) (_ *executor, err error) {
	if err := checkOptions(&options); err != nil {
		return nil, err
	}
	assembled := new(assembled)
	defer func() {
		if err != nil {
			err = errors.Join(err, assembled.release())
		}
	}()
	if program, err = assembled.replace(program, b, available, options.Progress); err != nil {
		return nil, err
	}
	e := &executor{kernels: kernelsFor(b.path), group: options.Group, limits: options.Limits, vocabulary: program.Vocabulary, buffers: make([]buffer, len(program.Widths))}
	e.trunk, e.assembled = program.Trunk(), assembled
	for i, width := range program.Widths {
		e.buffers[i].width = width
	}
	for range b.threads {
		e.workers = append(e.workers, new(worker))
	}
	c := &compiler{executor: e, arena: arena{index: map[any]int{}}, maxRows: options.Tokens, seen: map[*device.Matrix]bool{}}
	c.prepare()
	for i, op := range program.Ops {
		if i == e.trunk {
			c.kept, c.route, c.selects, c.maxRows = false, nil, false, options.Tokens
		}
		e.steps = append(e.steps, c.operation(op))
		if c.err != nil {
			return nil, fmt.Errorf("operation %d (%s, layer %d): %w", i, op.Where().Name, op.Where().Layer, c.err)
		}
	}
	if b.node != nil {
		options.Progress = nil // The copying has told of it.
	}
	if err := c.place(options, available, b.log); err != nil {
		return nil, err
	}
	e.pool, e.batches, e.results = newPool(e.workers, b.node), make(chan *device.Batch), make(chan error)
	go func() {
		b.node.enter()
		e.lead()
	}()
	return e, nil
}

func checkOptions(options *device.Options) error {
	if min(options.Tokens, options.Sequences, options.Outputs, options.Context) < 1 || options.MaxPages < 0 {
		return fmt.Errorf("the limits %+v must all be positive, and the cap of %d pages not negative", options.Limits, options.MaxPages)
	}
	if options.MemoryShare == 0 {
		options.MemoryShare = 0.9
	}
	if !(options.MemoryShare > 0 && options.MemoryShare <= 1) {
		return fmt.Errorf("the memory share is %v, and must be above 0 and at most 1", options.MemoryShare)
	}
	return nil
}

// prepare makes what every program needs.
func (c *compiler) prepare() {
	c.tokens = make([]token, c.limits.Tokens)
	c.sampled = make([]int32, 0, c.limits.Outputs)
	c.counting = make([]int32, max(c.limits.Tokens, blockTokens))
	for i := range c.counting {
		c.counting[i] = int32(i)
	}
	for _, w := range c.workers {
		need(&c.arena, &w.product.tile, tileFloats)
		need(&c.arena, &w.sums, blockTokens)
		need(&c.arena, &w.ups, blockTokens)
	}
}

func (c *compiler) operation(op device.Op) func() {
	switch op := op.(type) {
	case *device.Embed:
		return c.embed(op)
	case *device.Project:
		return c.project(op.In, op.Norm, op.Projections, false)
	case *device.ProjectAdd:
		return c.project(op.In, nil, []device.Projection{{Matrix: op.Matrix, Out: op.Residual}}, !op.Overwrite)
	case *device.Select:
		return c.selectPositions(op)
	case *device.LatentAttention:
		return c.latentAttention(op)
	case *device.GroupedAttention:
		return c.groupedAttention(op)
	case *device.FeedForward:
		return c.feedForward(op.In, op.Norm, op.Residual, &feedForward{shared: &op.MLP, overwrite: op.Overwrite})
	case *device.Route:
		return c.chooseExperts(op)
	case *device.Experts:
		return c.feedForward(op.In, op.Norm, op.Residual, &feedForward{routed: &op.Routed, shared: op.Shared, first: op.First, overwrite: op.Overwrite})
	case *device.Sum:
		return c.sum(op)
	case *device.Gather:
		return c.gather(op)
	case *device.KeepOutputs:
		return c.keepOutputs(op)
	case *device.Remember:
		return c.remember(op)
	case *device.Recall:
		return c.recall(op)
	case *device.Sample:
		return c.sample(op)
	}
	c.require(false, "this back end has no %T", op)
	return nil
}

// require records a fault unless ok. Kernels check no bounds, so every shape is checked here.
func (c *compiler) require(ok bool, format string, args ...any) {
	if !ok && c.err == nil {
		c.err = fmt.Errorf(format, args...)
	}
}

// anyWidth is for a buffer whose own width sets the operation's.
const anyWidth = -1

// buffer checks a buffer's width, and gives it room for the operation's rows.
func (c *compiler) buffer(id device.Buffer, width int) *buffer {
	if id < 0 || int(id) >= len(c.buffers) || c.buffers[id].width < 1 {
		c.require(false, "buffer %d is empty or not among the program's %d", id, len(c.buffers))
		return &buffer{width: 1}
	}
	b := &c.buffers[id]
	c.require(width == anyWidth || b.width == width, "buffer %d is %d wide, and must be %d", id, b.width, width)
	need(&c.arena, &b.values, c.maxRows*b.width)
	return b
}

// matrix checks a matrix against its data and the shape that the operation needs.
func (c *compiler) matrix(m *device.Matrix, cols, rows, stack int) {
	if !slices.Contains(quant.Supported(), m.Type) {
		c.require(false, "%s has the type %v, and this back end runs %v", m.Name, m.Type, quant.Supported())
		return
	}
	values, _ := m.Type.Block()
	c.require(m.Cols == cols && m.Rows == rows && m.Stack == stack && min(cols, rows, stack) > 0,
		"%s is %d x %d x %d, and must be %d x %d x %d and not empty", m.Name, m.Cols, m.Rows, m.Stack, cols, rows, stack)
	c.require(m.Cols%values == 0, "%s has rows of %d values, which is not whole %v blocks of %d", m.Name, m.Cols, m.Type, values)
	if c.err != nil {
		return
	}
	rowStep, stackStep := m.Steps()
	size := (rows-1)*rowStep + m.RowBytes() // of one matrix of the stack
	c.require(rowStep >= m.RowBytes() && stackStep >= size, "%s has steps of %d and %d bytes, so its rows overlap", m.Name, rowStep, stackStep)
	size += (stack - 1) * stackStep
	c.require(len(m.Data) == size || len(m.Data) > size && size > m.Bytes(), "%s has %d bytes, and its shape needs %d", m.Name, len(m.Data), size)
	if c.kernels.quantises(m.Type) && rows%widest != 0 {
		for _, w := range c.workers {
			need(&c.arena, &w.product.padded, widest*rowStep)
		}
	}
	if !c.seen[m] {
		c.seen[m] = true
		c.matrices = append(c.matrices, m)
	}
}

func (c *compiler) norm(n *device.Norm, width int) {
	if n != nil {
		c.require(len(n.Weight) == width, "a norm has %d weights for %d values", len(n.Weight), width)
	}
}

// place sizes the cache, takes the memory and loads the weights.
func (c *compiler) place(options device.Options, available int64, log *slog.Logger) error {
	var weights int64
	for _, m := range c.matrices {
		weights += int64(m.Bytes())
	}
	scratch := c.arena.size()
	wanted := options.MaxPages
	if wanted == 0 {
		wanted = options.Sequences * device.PagesFor(options.Context)
	}
	room := int64(float64(min(available, 1<<60))*options.MemoryShare) - int64(scratch)
	c.cache.pages = cachePages(wanted, int64(c.cache.pageBytes), room, weights)
	if c.cache.pages == 0 {
		return fmt.Errorf("a step needs %d MiB and a cache page %d KiB, but only %.2g of the %d MiB available may be used: "+
			"free some memory, or allow a larger share of it or fewer tokens in a step",
			scratch>>20, c.cache.pageBytes>>10, options.MemoryShare, available>>20)
	}
	memory, err := reserve(scratch + c.cache.pages*c.cache.pageBytes)
	if err != nil {
		return errors.Join(fmt.Errorf("cannot reserve %d MiB for scratch and the cache: shorten the context or run fewer sequences",
			(scratch+c.cache.pages*c.cache.pageBytes)>>20), err)
	}
	c.memory, c.cache.data = memory, memory[scratch:]
	c.arena.bind(memory)

	if weights > room {
		log.Warn("the weights do not fit in memory, so they are read from their files as they are needed, which is far slower",
			"weights", fmt.Sprintf("%.2fGB", float64(weights)/1e9), "room", fmt.Sprintf("%.2fGB", float64(room)/1e9))
	}
	var done int64
	for _, m := range c.matrices {
		if weights <= room { // Otherwise the last would push out the first.
			preloadMatrix(m)
		}
		done += int64(m.Bytes())
		if options.Progress != nil {
			options.Progress(done, weights)
		}
	}
	return nil
}

// preloadMatrix leaves out what lies between the matrices of a stack, which is other ranks'.
func preloadMatrix(m *device.Matrix) {
	rowStep, stackStep := m.Steps()
	if stackStep == m.Rows*rowStep {
		preload(m.Data)
		return
	}
	for index := range m.Stack {
		preload(m.Data[index*stackStep:][:(m.Rows-1)*rowStep+m.RowBytes()])
	}
}

// cachePages shares room between the weights and the cache. Weights are read again from their file when they are
// pushed out, so the cache may take an eighth of the room even if they do not fit.
func cachePages(wanted int, pageBytes, room, weights int64) int {
	switch {
	case room < pageBytes:
		return 0
	case pageBytes == 0:
		return wanted
	}
	return int(min(int64(wanted), max(room-weights, room/8, pageBytes)/pageBytes))
}
