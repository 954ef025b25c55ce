package cuda

import (
	"cmp"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

// A term is one matrix of a product, and where its results go. With up set, it is the gate of a gated product.
type term struct {
	matrix, up *device.Matrix
	to         destination
}

// A product is one launch of a product kernel, to be shaped for each step.
type product struct {
	backend *Backend
	args    productArgs
	// heads is the number of matrices in the stack of a plain product, each with its own part of the rows.
	heads int
	// besides, if set, has the latent cache's rows written too.
	besides *latentRowsArgs
	// fixedSplit, unless 0, is the number of parts that the columns are summed in, whatever the step and the kernel.
	fixedSplit int
	// general says that the matrices are in the general layout. Their grids take gridBytes of a block's shared memory.
	general   bool
	gridBytes int
}

func (c *compiler) newProduct(in source, terms ...term) *product {
	var kinds []quant.Type
	for _, t := range terms {
		kinds = append(kinds, t.matrix.Type, cmp.Or(t.up, t.matrix).Type)
	}
	p := &product{backend: c.backend, heads: 1, gridBytes: blockGridBytes(kinds)}
	if p.general = !allCommon(kinds); p.general && c.stream.live() {
		c.stream.check(c.backend.loadGeneralKernels())
	}
	p.args.in, p.args.segmentCount, p.args.gated = in, int32(len(terms)), flag(terms[0].up != nil)
	p.args.repeatable = flag(c.options.Deterministic)
	for i, t := range terms {
		p.args.segments[i] = segment{matrix: c.place(t.matrix, false, p.general), sink: t.to.sink, columns: int32(t.matrix.Cols)}
		if t.up != nil {
			p.args.segments[i].up = c.place(t.up, false, p.general)
		}
	}
	return p
}

// plainProduct makes the product of an input with one matrix for each term, or with one for each head.
func (c *compiler) plainProduct(in source, terms ...term) *product {
	p := c.newProduct(in, terms...)
	p.heads = terms[0].matrix.Stack
	if c.options.Deterministic && c.stream.err == nil {
		p.fixSplit(p.plainJob(1))
	}
	return p
}

// multiply adds a plain product to the current operation.
func (c *compiler) multiply(in source, terms ...term) {
	p := c.plainProduct(in, terms...)
	c.add(func(s *stream, st *step) { p.launch(s, st.rows) })
}

// newHeadProduct makes the product of each head's part of a row with that head's matrix.
func (c *compiler) newHeadProduct(in source, inStep int, m *device.Matrix, to destination, outStep int) *product {
	in.headStep, to.sink.headStep = int32(inStep), int32(outStep)
	return c.plainProduct(in, term{matrix: m, to: to})
}

func (c *compiler) project(op *device.Project) {
	in := c.input(c.buffer(op.In), op.Norm)
	for projections := range slices.Chunk(op.Projections, maxSegments) {
		var terms []term
		for _, p := range projections {
			terms = append(terms, term{matrix: p.Matrix, to: c.output(p.Out)})
		}
		c.multiply(in, terms...)
	}
}

func (c *compiler) feedForward(op *device.FeedForward) {
	hidden := c.scratchBuffer("hidden", op.MLP.Gate.Rows, 1)
	c.multiply(c.input(c.buffer(op.In), op.Norm), term{op.MLP.Gate, op.MLP.Up, c.write(hidden, forms{staged: true})})
	c.multiply(c.input(hidden, nil), term{matrix: op.MLP.Down, to: c.residual(op.Residual, op.Overwrite)})
}

func (p *product) segments() []segment { return p.args.segments[:p.args.segmentCount] }

// streams returns the number of matrices that one tile of results comes from.
func (p *product) streams() int { return 1 + int(p.args.gated) }

// blocks returns how many blocks of the given size cover all segments, and the most that one of them needs.
func (p *product) blocks(blockTiles int) (all, most int) {
	for i := range p.segments() {
		n := ceilDiv(p.args.segments[i].matrix.tiles(), blockTiles)
		all, most = all+n, max(most, n)
	}
	return all, most
}

// layBlocks gives each block the number of tiles, and returns what blocks does.
func (p *product) layBlocks(blockTiles int) (all, most int) {
	p.args.blockTiles = int32(blockTiles)
	for i := range p.segments() {
		s := &p.args.segments[i]
		s.firstBlock, all = int32(all), all+ceilDiv(s.matrix.tiles(), blockTiles)
	}
	return p.blocks(blockTiles)
}

func (p *product) plainJob(tokens int) thinJob {
	tiles, _ := p.blocks(1)
	return thinJob{tiles: tiles * p.heads, runs: ceilDiv(tokens, thinRun), streams: p.streams()}
}

// launch runs a plain product.
func (p *product) launch(s *stream, tokens int) {
	p.args.mode, p.args.tokens = modePlain, int32(tokens)
	if run := p.wideRunFor(tokens); run > 0 {
		if p.besides != nil {
			p.backend.kernels.cacheLatent.launch(s, grid{x: tokens, threads: 256}, p.besides)
		}
		all, _ := p.layBlocks(wideWarps / p.streams())
		p.launchWide(s, grid{x: ceilDiv(tokens, run), y: all, z: p.heads}, run)
		return
	}
	job := p.plainJob(tokens)
	shape := p.shapeThin(job)
	all, _ := p.layBlocks(shape.blockTiles)
	g := grid{x: job.runs, y: all, z: p.heads}
	if p.besides != nil {
		p.args.latent, g.z = *p.besides, g.z+1
	}
	p.launchThin(s, g, shape, min(tokens, thinRun))
}

// launchThin launches blocks that each take up to capacity tokens.
func (p *product) launchThin(s *stream, g grid, shape thinShape, capacity int) {
	p.args.split, p.args.capacity = int32(shape.split), int32(capacity)
	g.threads, g.sharedBytes = 32*(shape.workers+1), capacity*sizeOf[float32](shape.jobs*tileRows)
	if p.general {
		// Its workers have the room of 8 tokens, however few there are.
		g.sharedBytes += shape.workers*thinRun*thinRingBytes + p.gridBytes
		p.backend.kernels.thinGeneralProduct.launch(s, g, &p.args)
	} else {
		g.sharedBytes += shape.workers * capacity * thinRingBytes
		p.backend.kernels.thinProduct.launch(s, g, &p.args)
	}
}

func (p *product) launchWide(s *stream, g grid, capacity int) {
	p.args.split, p.args.capacity = int32(max(p.fixedSplit, 1)), int32(capacity)
	g.threads, g.sharedBytes = 32*wideWarps, wideSharedBytes
	k := &p.backend.kernels.wideProduct
	if p.fixedSplit > 1 {
		k, g.sharedBytes = &p.backend.kernels.wideSplitProduct, g.sharedBytes+p.backend.stashBytes
	}
	if p.general {
		k = &p.backend.kernels.wideGeneralProduct
	}
	k.launch(s, g, &p.args)
}
