package cuda

import (
	"math/bits"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

const (
	// mostUngrouped is the most tokens whose experts are not worth grouping. It is twice that if an expert is no larger
	// than smallExpert, since reading the shared one again is then quicker than the launches that grouping takes. That does not
	// hold if its last product has only one chunk, whose workers would end as soon as they start.
	mostUngrouped, smallExpert = 2, 8 << 20
	// mostLogitsOfOneBlock is the most from which group_slots routes sooner than a launch of its own would.
	mostLogitsOfOneBlock = 4096
	// mostGEMVSlots is the mean number of slots for each expert up to which GEMV is the quicker.
	mostGEMVSlots = 16
)

// A moe is a mixture of experts: a compiled [program.Experts].
type moe struct {
	router
	slots     int
	ungrouped int  // tokens, at most
	small     bool // a routed expert is no larger than smallExpert
	// gated gives each slot's hidden row. From those, summed adds straight to the residual; down gives each slot's
	// result, for combine_experts to add.
	gated, summed, down *product

	combination kernels.CombinationArgs
}

func (c *compiler) experts(op *program.Experts) {
	if c.options.Offload != nil {
		c.offloadedExperts(op)
		return
	}
	m := c.newMoE(c.routerOf(op), c.input(c.buffer(op.In), op.Norm), op.Routed, op.Shared, c.residual(op.Residual, op.Overwrite))
	m.hold(0, op.First, op.Routed.Gate.Stack)
	whole, chainer := c.newMixture(m), &c.chainer
	var chained [mostChainedTokens + 1]bool
	if c.stream.Err == nil {
		chained = chainer.offer(m)
	}
	awaitsChain := func(st *step) bool { return chainer.links(st.tokenCount) && chained[st.rows] }
	m.parted.precede(c, op, m, &whole, func(st *step) bool { return !awaitsChain(st) && whole.takes(st.rows) })
	c.add(func(l *launch.List, st *step) {
		switch {
		case awaitsChain(st), m.parted.takes(st) && !st.traced: // The taps overwrite the choice.
		case whole.takes(st.rows):
			whole.lowerRouting(l, m)
		default:
			m.lowerGrouping(l, st.rows)
		}
	})
	c.awaitSlices()
	c.add(func(l *launch.List, st *step) {
		switch {
		case awaitsChain(st):
			m.lowerByToken(l, st.rows)
		case whole.takes(st.rows):
			whole.lower(l)
		default:
			m.lowerProducts(l, st.rows)
		}
	})
}

func (c *compiler) newMoE(r *router, in kernels.Source, routed program.GatedMLP, shared *program.GatedMLP, residual destination) *moe {
	m := &moe{router: *r, slots: int(r.args.Used)}
	m.ungrouped, m.small = mostUngrouped, (routed.Gate.Bytes()+routed.Up.Bytes()+routed.Down.Bytes())/max(routed.Gate.Stack, 1) <= smallExpert
	if m.small && routed.Down.Cols > partUnit {
		m.ungrouped *= 2
	}
	mlps, width := []*program.GatedMLP{&routed}, routed.Gate.Rows
	if shared != nil {
		mlps, width, m.slots = append(mlps, shared), max(width, shared.Gate.Rows), m.slots+1
	}
	in.Slots = int32(m.slots)
	hidden := c.write(c.scratchBuffer("hidden", width, m.slots), forms{staged: true})
	results := c.write(c.scratchBuffer("results", routed.Down.Rows, m.slots), forms{staged: true})

	var gated, summed, down []term
	for _, mlp := range mlps {
		gated = append(gated, term{mlp.Gate, mlp.Up, mlp.Clamp, hidden})
		summed = append(summed, term{matrix: mlp.Down, to: residual})
		down = append(down, term{matrix: mlp.Down, to: results})
	}
	m.gated = c.newProduct(in, gated...)
	m.summed = c.newProduct(c.input(hidden.buffer, nil), summed...)
	m.down = c.newProduct(c.input(hidden.buffer, nil), down...)
	for _, p := range []*product{m.gated, m.summed, m.down} {
		p.args.Slots = int32(m.slots)
	}
	m.gated.args.Experts, m.gated.args.Weights, m.summed.args.Experts, m.summed.args.Weights = m.experts, m.weights, m.experts, m.weights
	if c.options.Deterministic && c.stream.Err == nil {
		m.gated.fixSplit(m.gatedJob(1))
		m.summed.fixedSplit, m.down.fixedSplit = 1, 1
	}
	m.combination = kernels.CombinationArgs{
		Results: results.sink.Staged, Experts: m.experts, Weights: m.weights, Sink: residual.sink,
		Stride: results.sink.Stride, Width: int32(results.buffer.width), Slots: int32(m.slots),
	}
	return m
}

// hold says which experts the stacks hold: count of them from first on, in the order of places if that is set.
func (m *moe) hold(places driver.Address, first, count int) {
	m.args.Places, m.args.First, m.args.Held = places, int32(first), int32(count)
	m.gated.args.Router, m.summed.args.Router, m.down.args.Router = m.args, m.args, m.args
}

// routed returns the gate, up and down stacks of the routed experts.
func (m *moe) routed() [3]*kernels.Matrix {
	return [3]*kernels.Matrix{&m.gated.args.Segments[0].Matrices[0], &m.gated.args.Segments[0].Matrices[1], &m.down.args.Segments[0].Matrices[0]}
}

func (m *moe) lower(l *launch.List, tokens int) {
	m.lowerGrouping(l, tokens)
	m.lowerProducts(l, tokens)
}

// lowerGrouping groups the slots by expert, if there are enough.
func (m *moe) lowerGrouping(l *launch.List, tokens int) {
	if tokens <= m.ungrouped {
		return
	}
	run, groups := m.groupsFor(tokens)
	grouping := kernels.GroupingArgs{
		Routing: m.routing(tokens, m.slots), Order: m.order, Groups: m.groups, GatedTiles: m.gatedTiles,
		Slots: int32(tokens * m.slots), Run: int32(run), MaxGroups: int32(groups),
	}
	grid := launch.Grid{X: 1, Threads: 1024}
	if tokens > grid.Threads/32 || tokens*int(m.args.Experts) > mostLogitsOfOneBlock {
		m.choose(l, tokens, m.slots)
		grouping.Routing.Tokens, grid.X = 0, 1<<min(bits.Len(uint(tokens*m.slots/(2*grid.Threads))), 4)
	}
	launch.AddKernel(l, kernels.GroupSlots, grid, &grouping)
}

// groupsFor returns the most slots in a group, and the most groups.
func (m *moe) groupsFor(tokens int) (run, groups int) {
	run = kernels.GEMMTokens
	if tokens*m.slots <= mostGEMVSlots*int(m.args.Experts) {
		run = kernels.GEMVTokens
	} else if thin := m.down.thinTokens(); thin > kernels.GEMVTokens {
		run = thin
	}
	return run, maxGroups(tokens*m.slots, int(m.args.Held), run)
}

// lowerProducts follows lowerGrouping.
func (m *moe) lowerProducts(l *launch.List, tokens int) {
	if tokens <= m.ungrouped {
		m.lowerByToken(l, tokens)
	} else {
		m.lowerByExpert(l, tokens)
	}
}

func (m *moe) gatedJob(tokens int) gemvJob {
	_, tiles := m.gated.blocks(1)
	return gemvJob{tiles: tiles, runs: tokens * m.slots, tokens: 1, streams: 2}
}

func (m *moe) summedJob(tokens int) gemvJob {
	_, tiles := m.summed.blocks(1)
	return gemvJob{tiles: tiles, runs: tokens, tokens: 1, streams: m.slots, summed: true}
}

// lowerByToken takes two launches, but reads an expert again for each token that chose it.
func (m *moe) lowerByToken(l *launch.List, tokens int) {
	m.gated.args.Mode, m.gated.args.Groups, m.gated.args.Order, m.gated.args.GatedTiles = kernels.ModeBySlot, 0, 0, 0
	m.summed.args.Mode, m.summed.args.Segments[0].Matrices = kernels.ModeSummed, m.down.args.Segments[0].Matrices
	m.gated.lowerGEMVJob(l, m.gatedJob(tokens), tokens*m.slots)
	m.summed.lowerGEMVJob(l, m.summedJob(tokens), tokens)
}

// lowerGEMVJob adds a product of experts, with the given number of blocks for each run of tiles.
func (p *product) lowerGEMVJob(l *launch.List, job gemvJob, runs int) {
	shape := p.shapeGEMV(job)
	_, most := p.layBlocks(shape.blockTiles)
	p.lowerGEMV(l, launch.Grid{X: most, Y: runs}, job, shape)
}

func (m *moe) lowerByExpert(l *launch.List, tokens int) {
	run, groups := m.groupsFor(tokens)
	thin := m.down.thinTokens() >= run
	for _, p := range [...]*product{m.gated, m.down} {
		p.args.Mode, p.args.Groups, p.args.Order = kernels.ModeGrouped, m.groups, m.order
		if p.args.GatedTiles = 0; thin {
			p.args.GatedTiles = m.gatedTiles
		}
		switch runs := min(groups, int(m.args.Held)+1); {
		case p == m.down && thin:
			_, most := p.layThinBlocks(runs, run)
			p.lowerThin(l, launch.Grid{X: most, Y: groups}, run)
		case run == kernels.GEMVTokens:
			_, tiles := p.blocks(1)
			p.lowerGEMVJob(l, gemvJob{tiles: tiles, runs: runs, tokens: min(tokens, kernels.GEMVTokens), streams: p.streams()}, groups)
		default:
			_, most := p.layBlocks(kernels.GEMMWarps / p.streams())
			p.lowerGEMM(l, launch.Grid{X: most, Y: groups}, run)
		}
	}
	launch.AddKernel(l, kernels.CombineExperts, launch.Grid{X: kernels.CeilDiv(int(m.combination.Width), 1024), Y: tokens, Threads: 256}, &m.combination)
}
