package cuda

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/bytesize"
	"github.com/lucid/lucid/internal/program"
)

// A lowering adds the records of part of an operation to a step's list, and touches no GPU. In a replayable step they may
// depend only on its shape.
type lowering func(l *launch.List, st *step)

// A compiledOp is an operation of the program, ready to be lowered for any step.
type compiledOp struct {
	// early are lowered before the previous operation, and lowerings after it.
	early, lowerings []lowering
	// onOutputs says that it runs on the step's outputs, and not on all its tokens.
	onOutputs   bool
	savesHidden bool
	// holds and routers say how it leaves each buffer, for taps.
	holds   []forms
	routers map[program.Buffer]*router
}

// A compiler turns a program into an executor. Its errors go to the executor's stream.
type compiler struct {
	*executor
	program *program.Program
	ports   []program.Ports // by operation
	options backend.Options
	// residentShare is the part of each layer's experts that is on the GPU, if they are offloaded.
	residentShare float64
	// index and current are the operation being compiled.
	index   int
	current compiledOp

	// weights is one allocation of weightRoom for all matrices, of which weightBytes are placed so far.
	weights                 driver.Address
	weightRoom, weightBytes int
	placed                  map[packing.Placement]kernels.Matrix
	vectors                 map[*float32]driver.Address
	ropes                   map[*program.Rope]kernels.Rope
	routers                 map[program.Buffer]*router
	scratch                 map[any]any
	slicing                 slicing
}

// newCompiler returns one for the context's GPU, or with none for a dry run.
func newCompiler(b *Backend, context *driver.Context, prog *program.Program, options backend.Options) *compiler {
	s, prog := driver.NewStream(context), packing.Widen(prog)
	e := &executor{
		backend: b, stream: s, memory: &driver.Arena{Stream: s}, limits: options.Limits, vocabulary: prog.Vocabulary, trunk: prog.Trunk(),
		runner:  &launch.Runner{Modules: b.modules, Stream: s, PDL: b.modules.Capability >= 90},
		buffers: make([]*buffer, len(prog.Buffers)), selections: map[program.Buffer]*selection{}, graphs: map[shape]*graph{}, stripe: stripeOf(prog),
	}
	e.collectives = collective.New(e.runner, e.memory, prog.Rank, collective.Options{
		Ranks: prog.Ranks, Degree: e.stripe.Degree, OwnsCopyStream: options.Offload == nil,
		Path: b.path, Timeout: b.timeout, Log: b.log, Tamper: b.tamper, AlwaysFuse: b.alwaysFuse, NeverPoll: b.unfused,
	})
	c := &compiler{
		executor: e, program: prog, options: options, placed: map[packing.Placement]kernels.Matrix{}, vectors: map[*float32]driver.Address{},
		ropes: map[*program.Rope]kernels.Rope{}, routers: map[program.Buffer]*router{}, scratch: map[any]any{},
	}
	for _, op := range prog.Ops {
		c.ports = append(c.ports, op.Ports())
	}
	return c
}

// Compile implements [backend.Backend].
func (b *Backend) Compile(prog *program.Program, options backend.Options) (backend.Executor, error) {
	least, err := footprint(b, prog, options, 0)
	if err != nil {
		return nil, err
	}
	context := b.modules.Context
	defer context.Leave()
	if err := context.Enter(); err != nil {
		return nil, err
	}
	c := newCompiler(b, context, prog, options)
	if extra := c.program.MatrixBytes() - prog.MatrixBytes(); extra > 0 {
		b.log.Info("Q2_0 has no CUDA kernels, so its values are held as Q4_0", "extra", bytesize.Binary(extra))
	}
	free, total, err := context.Memory()
	c.stream.Check(err)
	if err := c.compile(least, max(min(free-headroom, int(cmp.Or(options.MemoryShare, 0.9)*float64(total))), 0)); err != nil {
		b.hung = true
		return nil, err
	}
	if c.stream.Err != nil {
		return nil, c.release()
	}
	return c.executor, nil
}

// compile takes at most room bytes of the GPU, with any ranks that share it. It returns only [collective.ErrHung].
func (c *compiler) compile(least Memory, room int) error {
	if group := c.options.Group; group != nil && group.Size() > 1 {
		c.collectives.Join(group)
	}
	room /= c.collectives.OnThisGPU()
	need, err := divide(c.backend, c.program, c.options, least, room)
	c.stream.Check(err)
	c.residentShare = need.ResidentShare
	pages := c.pagesIn(room-need.Weights-need.Scratch-slotsBytes(c.program, c.options), need.PageBytes)
	if pages <= 0 {
		c.stream.Check(fmt.Errorf("the weights take %s and the scratch %s, which leaves no cache in the %s that %s has to give: %s",
			bytesize.Binary(need.Weights), bytesize.Binary(need.Scratch), bytesize.Binary(room), c.backend.name, driver.MemoryCure))
	}
	c.weights, c.weightRoom = c.memory.Reserve(need.Weights), need.Weights
	c.compileOps()
	// The weights can take many minutes, so all that may fail on any rank comes first.
	if err := c.collectives.Connect(); err != nil {
		return err
	}
	c.allocateFlights()
	c.allocateCache(pages)
	c.stream.Sync()
	if c.collectives.Agree(); c.stream.Err == nil {
		c.loadWeights()
	}
	return nil
}

// compileOps takes all the GPU's memory but that of the weights and the cache.
func (c *compiler) compileOps() {
	c.sampled = driver.Allocate[int32](c.memory, c.limits.Outputs)
	c.chainer = c.newChainer()
	c.fuser.multiprocessors = c.backend.multiprocessors
	c.layOutSlots()
	c.sizeDraftBuffers()
	c.sizeGatheredBuffers()
	for c.index = 0; c.index < len(c.program.Ops) && c.stream.Err == nil; c.index++ {
		c.current = compiledOp{onOutputs: c.current.onOutputs && c.index != c.trunk}
		op := c.program.Ops[c.index]
		if c.current.onOutputs && len(op.State()) > 0 {
			c.refuse("it comes after the outputs are kept")
		}
		if slices.ContainsFunc(op.State(), func(s program.State) bool { return !s.InSlot() && s.Stripe.Of(1) != c.stripe }) {
			c.refuse("its cache is not split as the other operations' are")
		}
		c.compileOp(op)
		c.awaitSlices()
		c.current.holds, c.current.routers = make([]forms, len(c.buffers)), maps.Clone(c.routers)
		for i, b := range c.buffers {
			if b != nil {
				c.current.holds[i] = b.holds
			}
		}
		c.ops = append(c.ops, c.current)
	}
	c.allocateDescription()
	c.agreeOnSlices()
	c.collectives.Allocate()
	c.cache.layout = c.program.PageLayout(rowFormat(c.options.FP8Cache))
	if c.layOutCopies(); c.offload != nil && c.stream.Err == nil {
		c.offload.ReserveStreaming()
	}
}

// sizeDraftBuffers gives a row for each token to the buffers that the draft stage needs so, since the trunk may use
// them first for its outputs alone.
func (c *compiler) sizeDraftBuffers() {
	stage := c.program.Stage(true)
	for _, port := range slices.Concat(c.ports[stage.First:stage.Keep]...) {
		if port.Kind == program.Activations {
			c.buffer(*port.Buffer)
		}
	}
}

func (c *compiler) compileOp(op program.Op) {
	switch op := op.(type) {
	case *program.Embed:
		c.embed(op)
	case *program.Project:
		c.project(op)
	case *program.ProjectAdd:
		c.multiply(c.input(c.buffer(op.In), nil), term{matrix: op.Matrix, to: c.residual(op.Residual, op.Overwrite)})
	case *program.Select:
		c.selectPositions(op)
	case *program.LatentAttention:
		c.latentAttention(op)
	case *program.GroupedAttention:
		c.groupedAttention(op)
	case *program.DeltaRule:
		c.deltaRule(op)
	case *program.PoolBlock:
		c.poolBlock(op)
	case *program.SpreadStreams:
		c.spreadStreams(op)
	case *program.ReadStreams:
		c.readStreams(op)
	case *program.WriteStreams:
		c.writeStreams(op)
	case *program.FeedForward:
		c.feedForward(op)
	case *program.Route:
		c.route(op)
	case *program.Experts:
		c.experts(op)
	case *program.KeepOutputs:
		from := c.buffer(op.In)
		c.current.onOutputs = true
		c.copyRows(from, c.output(op.Out), true)
	case *program.Sum:
		c.allReduce(op)
	case *program.Gather:
		c.allGather(op)
	case *program.SaveHidden:
		c.saveHidden(op)
	case *program.LoadHidden:
		c.loadHidden(op)
	case *program.Sample:
		c.sample(op)
	default:
		c.refuse("it has no kernels for %T", op)
	}
}

// refuse stops the compilation at something that the kernels cannot do.
func (c *compiler) refuse(format string, args ...any) {
	site := c.program.Ops[c.index].Where()
	c.stream.Check(fmt.Errorf("the CUDA back end cannot run %s in layer %d, as %s: use --device cpu", site.Name, site.Layer, fmt.Sprintf(format, args...)))
}

func (c *compiler) add(lower lowering) { c.current.lowerings = append(c.current.lowerings, lower) }

// addUnless leaves what compile adds out of some steps.
func (c *compiler) addUnless(leftOut func(st *step) bool, compile func()) {
	first := len(c.current.lowerings)
	compile()
	for i, lower := range c.current.lowerings[first:] {
		c.current.lowerings[first+i] = func(l *launch.List, st *step) {
			if !leftOut(st) {
				lower(l, st)
			}
		}
	}
}

// startEarly has what the current operation has added so far run before the previous one, if that only selects positions.
func (c *compiler) startEarly() {
	if outputs := c.ports[max(c.index-1, 0)].With(program.Outputs); len(outputs) == 1 && outputs[0].Kind == program.Selection {
		c.current.early, c.current.lowerings = c.current.lowerings, nil
	}
}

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

func (c *compiler) buffer(b program.Buffer) *buffer {
	if c.buffers[b] == nil {
		c.buffers[b] = newBuffer(c.program.Width(b), c.maxRows())
	}
	return c.buffers[b]
}

// values returns where a buffer's float32 rows are, and their stride.
func (c *compiler) values(b program.Buffer) (driver.Address, int32) {
	return c.buffer(b).values, int32(c.buffer(b).stride)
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
