package cuda

import "github.com/lucid/lucid/internal/device"

// maxExperts is MAX_EXPERTS in kernels/router.cuh.
const maxExperts = 512

const (
	// mostUngrouped is the most tokens whose experts are not worth grouping. It is twice that if an expert is no larger
	// than smallExpert, since reading the shared one again is then quicker than the launches that grouping takes.
	mostUngrouped, smallExpert = 2, 8 << 20
	// mostThinSlots is the mean number of slots for each expert up to which the thin kernel is the quicker.
	mostThinSlots = 16
)

// A router is a compiled [device.Route]. That operation launches only the product that gives the logits: the
// experts' kernels choose from them, which for few tokens spares a launch.
type router struct {
	args routerArgs
	*routingScratch
}

// routingScratch has an entry for each slot of each token: one for each routed expert, then one for the shared.
type routingScratch struct {
	experts, weights, order, groups address
}

func (c *compiler) route(op *device.Route) {
	experts := op.Router.Rows
	if experts > maxExperts || op.Used >= thinMaxWorkers {
		c.refuse("it chooses %d of %d experts, and the most is %d of %d", op.Used, experts, thinMaxWorkers-1, maxExperts)
	}
	logits := c.write(c.scratchBuffer("router", experts, 1), forms{values: true})
	c.multiply(c.input(c.buffer(op.In), op.Norm), term{matrix: op.Router, to: logits})

	bias := op.Bias
	if bias == nil {
		bias = make([]float32, experts)
	}
	type key struct{ experts, used int }
	c.current.router = &router{
		routerArgs{
			logits: logits.sink.values, bias: c.vector(bias), stride: logits.sink.stride, experts: int32(experts), used: int32(op.Used), held: int32(experts),
			softmax: flag(op.Gating == device.Softmax), normalise: flag(op.Normalise), scale: op.Scale,
		},
		shared(c, key{experts, op.Used}, func() *routingScratch {
			slots := c.scratchRows() * (op.Used + 1)
			return &routingScratch{
				experts: allocate[int32](c.memory, slots), weights: allocate[float32](c.memory, slots),
				order: allocate[int32](c.memory, slots), groups: allocate[group](c.memory, maxGroups(slots, experts, thinRun)),
			}
		}),
	}
	if op.Grouped() {
		c.excludeGroups(op, &c.current.router.args)
	}
}

// excludeGroups has the router read a bias for each token, which rules out the experts of its worse groups.
func (c *compiler) excludeGroups(op *device.Route, router *routerArgs) {
	const mostGroups = 32
	if err := op.CheckGroups(); err != nil {
		c.refuse("%v", err)
	} else if op.Groups > mostGroups {
		c.refuse("it has %d groups of experts, and the most is %d", op.Groups, mostGroups)
	}
	type key struct{ biasedExperts int }
	biases := *shared(c, key{op.Router.Rows}, func() *address { return new(allocate[float32](c.memory, c.scratchRows()*op.Router.Rows)) })
	k, args := &c.backend.kernels, &groupExclusionArgs{*router, biases, int32(op.Groups), int32(op.GroupsKept), int32(op.GroupBest)}
	router.bias, router.biasStride = biases, router.experts
	c.add(func(s *stream, st *step) { k.excludeGroups.launch(s, grid{x: st.rows, threads: 32}, args) })
}

// maxGroups bounds the number of groups of at most run slots, however the slots choose among the routed experts and
// the shared one.
func maxGroups(slots, experts, run int) int { return min(slots, (slots+(experts+1)*(run-1))/run) }

// choose writes each token's experts and weights to the scratch.
func (r *router) choose(s *stream, k *kernels, args *routingArgs, tokens, slots int) {
	*args = routingArgs{r.args, r.experts, r.weights, int32(tokens), int32(slots)}
	k.route.launch(s, grid{x: ceilDiv(tokens, 4), threads: 128}, args)
}

// A mixture is a compiled [device.Experts].
type mixture struct {
	router
	kernels   *kernels
	slots     int
	ungrouped int // tokens, at most
	// gated gives each slot's hidden row. From those, summed adds straight to the residual; down gives each slot's
	// result, for combine_experts to add.
	gated, summed, down *product

	routing     routingArgs
	grouping    groupingArgs
	combination combinationArgs
}

func (c *compiler) experts(op *device.Experts) {
	if c.current.router == nil {
		c.refuse("no router comes before it")
		return
	}
	if c.options.Offload != nil {
		c.offloadedExperts(op)
		return
	}
	m := c.newMixture(c.input(c.buffer(op.In), op.Norm), op.Routed, op.Shared, c.residual(op.Residual, op.Overwrite))
	m.hold(0, op.First, op.Routed.Gate.Stack)
	c.add(func(s *stream, st *step) { m.launch(s, st.rows) })
}

func (c *compiler) newMixture(in source, routed device.GatedMLP, shared *device.GatedMLP, residual destination) *mixture {
	m := &mixture{router: *c.current.router, kernels: &c.backend.kernels, slots: int(c.current.router.args.used)}
	m.ungrouped = mostUngrouped
	if (routed.Gate.Bytes()+routed.Up.Bytes()+routed.Down.Bytes())/max(routed.Gate.Stack, 1) <= smallExpert {
		m.ungrouped *= 2
	}
	mlps, width := []*device.GatedMLP{&routed}, routed.Gate.Rows
	if shared != nil {
		mlps, width, m.slots = append(mlps, shared), max(width, shared.Gate.Rows), m.slots+1
	}
	in.slots = int32(m.slots)
	hidden := c.write(c.scratchBuffer("hidden", width, m.slots), forms{staged: true})
	results := c.write(c.scratchBuffer("results", routed.Down.Rows, m.slots), forms{staged: true})

	var gated, summed, down []term
	for _, mlp := range mlps {
		gated = append(gated, term{mlp.Gate, mlp.Up, hidden})
		summed = append(summed, term{matrix: mlp.Down, to: residual})
		down = append(down, term{matrix: mlp.Down, to: results})
	}
	m.gated = c.newProduct(in, gated...)
	m.summed = c.newProduct(c.input(hidden.buffer, nil), summed...)
	m.down = c.newProduct(c.input(hidden.buffer, nil), down...)
	for _, p := range []*product{m.gated, m.summed, m.down} {
		p.args.groups, p.args.order, p.args.slots = m.groups, m.order, int32(m.slots)
	}
	if c.options.Deterministic && c.stream.err == nil {
		m.gated.fixSplit(m.gatedJob(1))
		m.summed.fixSplit(m.summedJob(1))
		m.down.fixedSplit = m.summed.fixedSplit
	}
	m.combination = combinationArgs{
		results: results.sink.staged, experts: m.experts, weights: m.weights, sink: residual.sink,
		stride: results.sink.stride, width: int32(results.buffer.width), slots: int32(m.slots),
	}
	return m
}

// hold says which experts the stacks hold: count of them from first on, in the order of places if that is set.
func (m *mixture) hold(places address, first, count int) {
	m.args.places, m.args.first, m.args.held = places, int32(first), int32(count)
	m.gated.args.router, m.summed.args.router, m.down.args.router = m.args, m.args, m.args
}

// routed returns the gate, up and down stacks of the routed experts.
func (m *mixture) routed() [3]*packedMatrix {
	return [3]*packedMatrix{&m.gated.args.segments[0].matrix, &m.gated.args.segments[0].up, &m.down.args.segments[0].matrix}
}

func (m *mixture) launch(s *stream, tokens int) {
	if tokens <= m.ungrouped {
		m.launchByToken(s, tokens)
	} else {
		m.launchByExpert(s, tokens)
	}
}

func (m *mixture) gatedJob(tokens int) thinJob {
	_, tiles := m.gated.blocks(1)
	return thinJob{tiles: tiles, runs: tokens * m.slots, streams: 2}
}

func (m *mixture) summedJob(tokens int) thinJob {
	_, tiles := m.summed.blocks(1)
	return thinJob{tiles: tiles, runs: tokens, streams: m.slots, summed: true}
}

// launchByToken takes two launches, but reads an expert again for each token that chose it.
func (m *mixture) launchByToken(s *stream, tokens int) {
	m.gated.args.mode, m.summed.args.mode = modeBySlot, modeSummed
	m.gated.launchThinJob(s, m.gatedJob(tokens), tokens*m.slots, 1)
	m.summed.launchThinJob(s, m.summedJob(tokens), tokens, 1)
}

// launchThinJob launches a product of experts, with the given number of blocks for each run of tiles.
func (p *product) launchThinJob(s *stream, job thinJob, runs, capacity int) {
	shape := p.shapeThin(job)
	_, most := p.layBlocks(shape.blockTiles)
	p.launchThin(s, grid{x: most, y: runs}, shape, capacity)
}

// launchByExpert groups the slots by expert first.
func (m *mixture) launchByExpert(s *stream, tokens int) {
	slots, run := tokens*m.slots, wideRun
	if slots <= mostThinSlots*int(m.args.experts) {
		run = thinRun
	}
	groups := maxGroups(slots, int(m.args.held), run)
	m.choose(s, m.kernels, &m.routing, tokens, m.slots)
	m.grouping = groupingArgs{m.experts, m.order, m.groups, int32(slots), int32(run), int32(groups)}
	m.kernels.groupSlots.launch(s, grid{x: 1, threads: 1024}, &m.grouping)

	for _, p := range [...]*product{m.gated, m.down} {
		p.args.mode = modeGrouped
		if run == thinRun {
			_, tiles := p.blocks(1)
			p.launchThinJob(s, thinJob{tiles: tiles, runs: min(groups, int(m.args.held)+1), streams: p.streams()}, groups, min(tokens, thinRun))
		} else {
			_, most := p.layBlocks(wideWarps / p.streams())
			p.launchWide(s, grid{x: most, y: groups}, run)
		}
	}
	m.kernels.combineExperts.launch(s, rowGrid(tokens, m.combination.width), &m.combination)
}
