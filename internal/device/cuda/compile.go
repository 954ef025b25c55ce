package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"math"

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
	// index and current are the operation being compiled.
	index   int
	current compiledOp

	placed     map[placement]packedMatrix
	placements []placement
	vectors    map[*float32]address
	ropes      map[*device.Rope]ropeArgs
	scratch    map[any]any
	caches     []cacheLayer
}

// A cacheLayer is one operation's part of the cache. It gets its memory last, when it is known how much is left.
type cacheLayer struct {
	rowBytes int
	users    []*address
}

// Compile implements [device.Backend].
func (b *Backend) Compile(program *device.Program, options device.Options) (device.Executor, error) {
	defer b.leave()
	if err := b.enter(); err != nil {
		return nil, err
	}
	s := newStream(b.driver, b.overlaps())
	e := &executor{
		backend: b, stream: s, memory: &arena{stream: s}, limits: options.Limits, vocabulary: program.Vocabulary,
		buffers: make([]*buffer, len(program.Widths)), graphs: map[shape]handle{},
	}
	c := &compiler{
		executor: e, program: program, options: options, placed: map[placement]packedMatrix{}, vectors: map[*float32]address{},
		ropes: map[*device.Rope]ropeArgs{}, scratch: map[any]any{},
	}
	if c.compile(); s.err != nil {
		return nil, e.release()
	}
	return e, nil
}

func (c *compiler) compile() {
	share := cmp.Or(c.options.MemoryShare, 0.9)
	if need, have := weightBytes(c.program), c.memory.available(share); need > have {
		c.stream.check(fmt.Errorf("the weights take %s, and %s has %s to give: %s", gibibytes(need), c.backend.name, gibibytes(have), memoryCure))
	}
	c.sampled = allocate[int32](c.memory, c.limits.Outputs)
	for c.index = 0; c.index < len(c.program.Ops) && c.stream.err == nil; c.index++ {
		c.current.tasks = nil
		c.compileOp(c.program.Ops[c.index])
		c.current.holds = make([]forms, len(c.buffers))
		for i, b := range c.buffers {
			if b != nil {
				c.current.holds[i] = b.holds
			}
		}
		c.ops = append(c.ops, c.current)
	}
	c.allocateSteps()
	c.allocateCache(share)
	if c.stream.sync(); c.stream.err == nil {
		c.stream.check(c.backend.copyWeights(c.placements, c.options.Progress))
	}
}

func (c *compiler) compileOp(op device.Op) {
	switch op := op.(type) {
	case *device.Embed:
		c.embed(op)
	case *device.Project:
		c.project(op)
	case *device.ProjectAdd:
		c.multiply(c.input(c.buffer(op.In), nil), term{matrix: op.Matrix, to: c.residual(op.Residual)})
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
	case *device.Sample:
		c.sample(op)
	default:
		c.refuse("it has no kernels for %T", op)
	}
}

// weightBytes returns the size of a program's matrices as stored, which is a little less than they take.
func weightBytes(program *device.Program) (total int) {
	seen := map[*device.Matrix]bool{}
	for _, op := range program.Ops {
		for _, m := range device.Matrices(op) {
			if !seen[m] {
				seen[m], total = true, total+len(m.Data)
			}
		}
	}
	return total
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
	return shared(c, key{purpose, width, slots}, func() *buffer { return newBuffer(width, slots*c.maxRows()) })
}

func (c *compiler) vector(values []float32) address {
	if _, ok := c.vectors[&values[0]]; !ok {
		c.vectors[&values[0]] = upload(c.memory, values)
	}
	return c.vectors[&values[0]]
}

func (c *compiler) rope(rope *device.Rope) ropeArgs {
	if _, ok := c.ropes[rope]; !ok {
		turns := make([]float64, len(rope.Frequencies))
		for i, frequency := range rope.Frequencies {
			turns[i] = frequency / (2 * math.Pi)
		}
		c.ropes[rope] = ropeArgs{upload(c.memory, turns), int32(len(turns)), flag(rope.HalfSplit)}
	}
	return c.ropes[rope]
}

// cache asks for a row of the cache for each position. Its address is later stored through each of the users.
func (c *compiler) cache(rowBytes int, users ...*address) {
	c.caches = append(c.caches, cacheLayer{rowBytes, users})
}

func (c *compiler) allocateCache(share float64) {
	pageBytes := 0
	for _, layer := range c.caches {
		pageBytes += device.PageSize * layer.rowBytes
	}
	// Kernels number the cache's rows in 32 bits.
	c.pages = min(cmp.Or(c.options.MaxPages, c.limits.Sequences*device.PagesFor(c.limits.Context)), math.MaxInt32/device.PageSize)
	if pageBytes == 0 {
		return
	}
	if c.pages = min(c.pages, c.memory.available(share)/pageBytes); c.pages == 0 {
		c.stream.check(errors.New("the weights leave no room on the GPU for the cache: " + memoryCure))
	}
	at := c.memory.reserve(c.pages * pageBytes)
	for _, layer := range c.caches {
		for _, user := range layer.users {
			*user = at
		}
		at = at.plus(c.pages * device.PageSize * layer.rowBytes)
	}
}
