package cuda

import (
	"cmp"
	"fmt"
	"math"
	"runtime"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// A task launches kernels for a step. What it launches may depend only on the step's shape, unless it is not
// replayable.
type task func(s *stream, st *step)

// A compiledOp is an operation of the program, ready to launch.
type compiledOp struct {
	tasks []task
	// onOutputs says that it runs on the step's outputs, and not on all its tokens.
	onOutputs bool
	remembers bool
	// holds says in which forms it leaves each buffer, for taps.
	holds []forms
	// router and selector are the latest before or at this operation.
	router   *router
	selector *selector
}

// A compiler turns a program into an executor. Its errors go to the executor's stream.
type compiler struct {
	*executor
	program *device.Program
	options device.Options
	// residentShare is the part of each layer's experts that is on the GPU, if they are offloaded.
	residentShare float64
	// index and current are the operation being compiled.
	index   int
	current compiledOp

	// weights is one allocation for all matrices, of which weightBytes are placed so far.
	weights      address
	weightBytes  int
	visitorBytes int // the largest batch of visiting experts, as stored
	placed       map[placement]packedMatrix
	vectors      map[*float32]address
	ropes        map[*device.Rope]ropeArgs
	scratch      map[any]any
	caches       []cacheLayer
}

// A cacheLayer is one operation's part of the cache. It gets its memory last, when it is known how much is left.
type cacheLayer struct {
	rowBytes int
	users    []*address
}

func newCompiler(b *Backend, s *stream, program *device.Program, options device.Options) *compiler {
	e := &executor{
		backend: b, stream: s, memory: &arena{stream: s}, limits: options.Limits, vocabulary: program.Vocabulary,
		buffers: make([]*buffer, len(program.Widths)), graphs: map[shape]*graph{}, trunk: program.Trunk(),
	}
	return &compiler{
		executor: e, program: program, options: options, placed: map[placement]packedMatrix{}, vectors: map[*float32]address{},
		ropes: map[*device.Rope]ropeArgs{}, scratch: map[any]any{},
	}
}

// Compile implements [device.Backend].
func (b *Backend) Compile(program *device.Program, options device.Options) (device.Executor, error) {
	need, err := footprint(b, program, options, 0)
	if err != nil {
		return nil, err
	}
	defer b.leave()
	if err := b.enter(); err != nil {
		return nil, err
	}
	c := newCompiler(b, newStream(b.driver, b.overlaps()), program, options)
	if c.compile(need); c.stream.err != nil {
		return nil, c.release()
	}
	return c.executor, nil
}

func (c *compiler) compile(need Memory) {
	room := c.memory.usable(cmp.Or(c.options.MemoryShare, 0.9))
	c.meetRanks()
	room /= c.team.onThisGPU()
	need, err := divide(c.backend, c.program, c.options, need, room)
	c.stream.check(err)
	c.residentShare = need.ResidentShare
	c.pages = c.pagesIn(room-need.Weights-need.Scratch, need.PageBytes)
	if c.pages <= 0 {
		c.stream.check(fmt.Errorf("the weights take %s and the scratch %s, which leaves no cache in the %s that %s has to give: %s",
			gibibytes(need.Weights), gibibytes(need.Scratch), gibibytes(room), c.backend.name, memoryCure))
	}
	c.weights = c.memory.reserve(need.Weights)
	c.compileOps()
	c.allocateCache()
	if c.stream.sync(); c.stream.err == nil {
		c.stream.check(c.loadWeights(need))
	}
	c.connectRanks()
}

func (c *compiler) loadWeights(need Memory) error {
	progress := c.options.Progress
	if c.offload != nil {
		inRAM, report := int64(need.InRAM), progress
		if report == nil {
			report = func(_, _ int64) {}
		}
		total := inRAM
		for _, p := range c.placements {
			total += int64(p.from.Bytes())
		}
		if err := c.startHost(func(done int64) { report(done, total) }); err != nil {
			return err
		}
		c.startFerry(c.visitorBytes)
		progress = func(done, _ int64) { report(inRAM+done, total) }
	}
	const mostCopiers = 12 // More do not fill the bus any better.
	copiers := min(ceilDiv(runtime.GOMAXPROCS(0), c.team.inThisProcess()), mostCopiers)
	return c.backend.copyWeights(c.placements, max(copiers, 2), progress)
}

func (c *compiler) compileOps() {
	c.sampled = allocate[int32](c.memory, c.limits.Outputs)
	c.sizeDraftBuffers()
	for _, op := range c.program.Ops {
		// NCCL needs every rank's part of a gather to have the same stride.
		if gather, ok := op.(*device.Gather); ok {
			c.buffers[gather.In] = newBuffer(c.program.Widths[gather.In], min(c.limits.Outputs, c.limits.Tokens))
			c.buffers[gather.In].stride = strideFor(slices.Max(gather.Widths))
		}
	}
	for c.index = 0; c.index < len(c.program.Ops) && c.stream.err == nil; c.index++ {
		if c.current.tasks, c.current.remembers = nil, false; c.index == c.trunk {
			c.current = compiledOp{}
		}
		c.compileOp(c.program.Ops[c.index])
		c.current.holds = make([]forms, len(c.buffers))
		for i, b := range c.buffers {
			if b != nil {
				c.current.holds[i] = b.holds
			}
		}
		c.ops = append(c.ops, c.current)
	}
	if c.allocateSteps(); c.offload != nil && c.stream.err == nil {
		c.visitorBytes = c.placeVisitors()
	}
}

func (c *compiler) compileOp(op device.Op) {
	switch op := op.(type) {
	case *device.Embed:
		c.embed(op)
	case *device.Project:
		c.project(op)
	case *device.ProjectAdd:
		c.multiply(c.input(c.buffer(op.In), nil), term{matrix: op.Matrix, to: c.residual(op.Residual, op.Overwrite)})
	case *device.Select:
		c.selectPositions(op)
	case *device.LatentAttention:
		c.latentAttention(op)
	case *device.GroupedAttention:
		c.groupedAttention(op)
	case *device.FeedForward:
		c.feedForward(op)
	case *device.Route:
		c.route(op)
	case *device.Experts:
		c.experts(op)
	case *device.KeepOutputs:
		from := c.buffer(op.In)
		c.current.onOutputs = true
		c.copyRows(from, c.output(op.Out), true)
	case *device.Sum:
		c.sum(op)
	case *device.Gather:
		c.gather(op)
	case *device.Remember:
		c.remember(op)
	case *device.Recall:
		c.recall(op)
	case *device.Sample:
		c.sample(op)
	default:
		c.refuse("it has no kernels for %T", op)
	}
}

// refuse stops the compilation at something that the kernels cannot do.
func (c *compiler) refuse(format string, args ...any) {
	site := c.program.Ops[c.index].Where()
	c.stream.check(fmt.Errorf("the CUDA back end cannot run %s in layer %d, as %s: use --device cpu", site.Name, site.Layer, fmt.Sprintf(format, args...)))
}

func (c *compiler) add(t task) { c.current.tasks = append(c.current.tasks, t) }

// maxRows returns the most rows that the current operation can be given.
func (c *compiler) maxRows() int {
	if c.current.onOutputs {
		return min(c.limits.Outputs, c.limits.Tokens)
	}
	return c.limits.Tokens
}

// scratchRows is maxRows for memory that later operations share. A draft stage starts again with all the tokens.
func (c *compiler) scratchRows() int {
	if c.index < c.trunk && c.trunk < len(c.program.Ops) {
		return c.limits.Tokens
	}
	return c.maxRows()
}

func (c *compiler) buffer(b device.Buffer) *buffer {
	if c.buffers[b] == nil {
		c.buffers[b] = newBuffer(c.program.Widths[b], c.maxRows())
	}
	return c.buffers[b]
}

// shared returns the one T that all operations with an equal key use in turn.
func shared[T any](c *compiler, key any, create func() *T) *T {
	if _, ok := c.scratch[key]; !ok {
		c.scratch[key] = create()
	}
	return c.scratch[key].(*T)
}

// scratchBuffer returns a buffer that is private to an operation while it runs, with slots rows for each token.
func (c *compiler) scratchBuffer(purpose string, width, slots int) *buffer {
	type key struct {
		purpose      string
		width, slots int
	}
	return shared(c, key{purpose, width, slots}, func() *buffer { return newBuffer(width, slots*c.scratchRows()) })
}

// An uploaded vector is a norm's weights or a bias, and its copy on the GPU.
type uploaded struct {
	values []float32
	at     address
}

func (c *compiler) vector(values []float32) address {
	if _, ok := c.vectors[&values[0]]; !ok {
		c.vectors[&values[0]] = upload(c.memory, values)
		c.uploads = append(c.uploads, uploaded{values, c.vectors[&values[0]]})
	}
	return c.vectors[&values[0]]
}

func (c *compiler) rope(rope *device.Rope) ropeArgs {
	if _, ok := c.ropes[rope]; !ok {
		turns := make([]float64, len(rope.Frequencies))
		for i, frequency := range rope.Frequencies {
			turns[i] = frequency / (2 * math.Pi)
		}
		c.ropes[rope] = ropeArgs{upload(c.memory, turns), int32(len(turns)), flag(rope.HalfSplit), float32(rope.Gain())}
	}
	return c.ropes[rope]
}

// cache asks for a row of the cache for each position. Its address is later stored through each of the users.
func (c *compiler) cache(rowBytes int, users ...*address) {
	c.caches = append(c.caches, cacheLayer{rowBytes, users})
}

func (c *compiler) pageBytes() (bytes int) {
	for _, layer := range c.caches {
		bytes += device.PageSize * layer.rowBytes
	}
	return bytes
}

// pagesIn returns the size of the cache, given the room for it.
func (c *compiler) pagesIn(room, pageBytes int) int {
	wanted := cmp.Or(c.options.MaxPages, c.limits.Sequences*device.PagesFor(c.limits.Context))
	// Kernels number the cache's rows in 32 bits.
	return min(wanted, room/max(pageBytes, 1), math.MaxInt32/device.PageSize)
}

func (c *compiler) allocateCache() {
	at := c.memory.reserve(c.pages * c.pageBytes())
	for _, layer := range c.caches {
		for _, user := range layer.users {
			*user = at
		}
		at = at.plus(c.pages * device.PageSize * layer.rowBytes)
	}
}
