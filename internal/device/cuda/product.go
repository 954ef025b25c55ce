package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// The shapes of the two product kernels, as kernels/thin.cu and kernels/wide.cu fix them.
const (
	thinRun        = 8 // tokens in a block
	thinMaxWorkers = 23
	thinRingBytes  = 4 * 128 // for each worker and token

	wideRun         = 128
	wideWarps       = 16
	wideSharedBytes = 5 * wideRun * 128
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
	in      origin
	to      []destination // by segment
	// heads is the number of matrices in the stack of a plain product, each with its own part of the rows.
	heads int
	// besides, if set, makes a thin launch write the latent cache's rows too.
	besides *latentRowsArgs

	targetWarps, blockWarps, thinLimit int
}

func (c *compiler) newProduct(in origin, terms ...term) *product {
	p := &product{backend: c.backend, in: in, heads: 1}
	p.targetWarps, p.blockWarps, p.thinLimit = tune("WARPS", 18), tune("BLOCK", 7), tune("THIN", 100)
	p.args.segmentCount, p.args.gated, p.args.prefetch = int32(len(terms)), flag(terms[0].up != nil), int32(tune("PREFETCH", 8192))
	for i, t := range terms {
		p.args.segments[i] = segment{matrix: c.place(t.matrix, false), columns: int32(t.matrix.Cols)}
		if t.up != nil {
			p.args.segments[i].up = c.place(t.up, false)
		}
		p.to = append(p.to, t.to)
	}
	return p
}

// multiply adds a plain product to the current operation.
func (c *compiler) multiply(in origin, terms ...term) {
	p := c.newProduct(in, terms...)
	c.add(func(s *stream, st *step) { p.launch(s, st.rows) })
}

// newHeadProduct makes the product of each head's part of a row with that head's matrix.
func (c *compiler) newHeadProduct(in origin, inStep int, m *device.Matrix, to destination, outStep int) *product {
	in.source.headStep, to.sink.headStep = int32(inStep), int32(outStep)
	p := c.newProduct(in, term{matrix: m, to: to})
	p.heads = m.Stack
	return p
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
	c.multiply(c.input(hidden, nil), term{matrix: op.MLP.Down, to: c.residual(op.Residual)})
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

// isThin says whether the thin kernel is the quicker for a plain product. The thin kernel unpacks every weight again
// for each 8 tokens, but spreads that over the whole GPU; a wide block is efficient, but may be one of few.
func (p *product) isThin(tokens int) bool {
	// Cycles of one multiprocessor for each 64 columns: of a thin tile, and of a wide block with few tokens.
	const thinTileCycles, wideBlockCycles = 35, 900
	tiles, _ := p.blocks(1)
	wideBlocks, _ := p.blocks(wideWarps / p.streams())
	thin := thinTileCycles * tiles * p.streams() * p.heads * ceilDiv(tokens, thinRun) / p.backend.multiprocessors
	wide := wideBlockCycles * ceilDiv(wideBlocks*p.heads*ceilDiv(tokens, wideRun), p.backend.multiprocessors)
	return tokens <= thinRun || thin*100 <= wide*p.thinLimit
}

// launch runs a plain product.
func (p *product) launch(s *stream, tokens int) {
	p.args.mode, p.args.tokens = modePlain, int32(tokens)
	if !p.isThin(tokens) {
		p.args.blockTiles = int32(wideWarps / p.streams())
		all, _ := p.blocks(int(p.args.blockTiles))
		if p.besides != nil {
			p.backend.kernels.cacheLatent.launch(s, grid{x: tokens, threads: 256}, p.besides)
		}
		p.launchWide(s, grid{x: ceilDiv(tokens, wideRun), y: all, z: p.heads})
		return
	}
	tiles, _ := p.blocks(1)
	workers := p.shapeThin(tiles*p.heads, ceilDiv(tokens, thinRun), p.streams())
	all, _ := p.blocks(int(p.args.blockTiles))
	g := grid{x: ceilDiv(tokens, thinRun), y: all, z: p.heads}
	if p.besides != nil {
		p.args.latent, g.z = *p.besides, g.z+1
	}
	p.launchThin(s, g, workers, min(tokens, thinRun))
}

// shapeThin cuts the columns of each tile over enough warps to fill the GPU once, and returns the workers in a
// block. tiles counts those of results for one run of tokens, and each comes from the given number of streams.
func (p *product) shapeThin(tiles, runs, streams int) (workers int) {
	chunks := 0
	for _, s := range p.segments() {
		chunks = max(chunks, int(s.matrix.chunks))
	}
	split := max(min(p.targetWarps*p.backend.multiprocessors/(tiles*runs*streams), chunks, thinMaxWorkers/streams), 1)
	split = ceilDiv(chunks, ceilDiv(chunks, split)) // the fewest warps that end as soon
	blockTiles := max(min(p.blockWarps/(split*streams), tiles*runs/p.backend.multiprocessors), 1)
	if p.args.mode == modeSummed {
		blockTiles = 1
	}
	p.args.split, p.args.blockTiles = int32(split), int32(blockTiles)
	return blockTiles * streams * split
}

func (p *product) launchThin(s *stream, g grid, workers, capacity int) {
	p.bind(1)
	p.args.capacity = int32(capacity)
	g.threads, g.sharedBytes = 32*(workers+1), workers*capacity*thinRingBytes
	p.backend.kernels.thinProduct.launch(s, g, &p.args)
}

func (p *product) launchWide(s *stream, g grid) {
	p.bind(int(p.args.blockTiles))
	g.threads, g.sharedBytes = 32*wideWarps, wideSharedBytes
	p.backend.kernels.wideProduct.launch(s, g, &p.args)
}

// bind completes the arguments for a kernel that sums the squares of every partTiles tiles.
func (p *product) bind(partTiles int) {
	p.args.in = p.in.current()
	first := 0
	for i := range p.segments() {
		s := &p.args.segments[i]
		s.firstBlock, s.sink = int32(first), p.to[i].withParts(ceilDiv(s.matrix.tiles(), partTiles))
		first += ceilDiv(s.matrix.tiles(), int(p.args.blockTiles))
	}
}
