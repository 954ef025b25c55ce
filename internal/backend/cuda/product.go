package cuda

import (
	"cmp"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// A term is one matrix of a product, and where its results go. With up set, it is the gate of a gated product.
type term struct {
	matrix, up *program.Matrix
	clamp      float32 // as in [program.GatedMLP]
	to         destination
}

// A product is one launch of GEMV or GEMM, to be shaped for each step.
type product struct {
	backend *Backend
	args    kernels.ProductArgs
	// heads is the number of matrices in the stack of a plain product, each with its own part of the rows.
	heads int
	// latentRows, if set, has the latent cache's rows written too.
	latentRows *kernels.LatentRowsArgs
	// fixedSplit, unless 0, is the number of parts that the columns are summed in, whatever the step and the kernel.
	fixedSplit int
	// general says that the matrices are in the general layout. Their grids take gridBytes of a block's shared memory.
	general   bool
	gridBytes int
	// partials, unless 0, is the scratch of gemm_few.
	partials driver.Address
}

func (c *compiler) newProduct(in kernels.Source, terms ...term) *product {
	var kinds []quant.Type
	for _, t := range terms {
		kinds = append(kinds, t.matrix.Type, cmp.Or(t.up, t.matrix).Type)
	}
	p := &product{backend: c.backend, heads: 1, gridBytes: packing.BlockGridBytes(kinds)}
	p.args.GridBytes = int32(packing.BatchGridBytes(kinds))
	if p.general = !packing.AllCommon(kinds); p.general && c.stream.Live() {
		c.stream.Check(c.backend.modules.LoadGeneral())
	}
	p.args.In, p.args.SegmentCount, p.args.Gated = in, int32(len(terms)), kernels.Flag(terms[0].up != nil)
	p.args.Deterministic = kernels.Flag(c.options.Deterministic)
	for i, t := range terms {
		p.args.Segments[i] = kernels.Segment{Matrices: [2]kernels.Matrix{c.place(t.matrix, false, p.general)}, Sink: t.to.sink, Columns: int32(t.matrix.Cols)}
		p.args.Segments[i].Clamp = cmp.Or(t.clamp, float32(math.Inf(1)))
		if t.up != nil {
			p.args.Segments[i].Matrices[1] = c.place(t.up, false, p.general)
		}
	}
	return p
}

// plainProduct makes the product of an input with one matrix for each term, or with one for each head.
func (c *compiler) plainProduct(in kernels.Source, terms ...term) *product {
	p := c.newProduct(in, terms...)
	p.heads = terms[0].matrix.Stack
	if c.options.Deterministic && c.stream.Err == nil {
		p.fixSplit(p.plainJob(1))
	}
	return p
}

// multiply adds a plain product to the current operation.
func (c *compiler) multiply(in kernels.Source, terms ...term) {
	p := c.plainProduct(in, terms...)
	c.reservePartials(p)
	c.add(func(l *launch.List, st *step) { p.lower(l, st.rows) })
}

// newHeadProduct makes the product of each head's part of a row with that head's matrix.
func (c *compiler) newHeadProduct(in kernels.Source, inStep int, m *program.Matrix, to destination, outStep int) *product {
	in.HeadStep, to.sink.HeadStep = int32(inStep), int32(outStep)
	return c.plainProduct(in, term{matrix: m, to: to})
}

func (c *compiler) project(op *program.Project) {
	in := c.input(c.buffer(op.In), op.Norm)
	for projections := range slices.Chunk(op.Projections, kernels.MaxSegments) {
		var (
			terms   []term
			outputs []program.Buffer
		)
		for _, p := range projections {
			terms, outputs = append(terms, term{matrix: p.Matrix, to: c.output(p.Out)}), append(outputs, p.Out)
		}
		c.multiplyReplicated(in, terms, outputs)
	}
}

func (c *compiler) feedForward(op *program.FeedForward) {
	hidden := c.scratchBuffer("hidden", op.MLP.Gate.Rows, 1)
	c.multiply(c.input(c.buffer(op.In), op.Norm), term{op.MLP.Gate, op.MLP.Up, op.MLP.Clamp, c.write(hidden, forms{staged: true})})
	c.multiply(c.input(hidden, nil), term{matrix: op.MLP.Down, to: c.residual(op.Residual, op.Overwrite)})
}

func (p *product) segments() []kernels.Segment { return p.args.Segments[:p.args.SegmentCount] }

// streams returns the number of matrices that one tile of results comes from.
func (p *product) streams() int { return 1 + int(p.args.Gated) }

// blocks returns how many blocks of the given size cover all segments, and the most that one of them needs.
func (p *product) blocks(blockTiles int) (all, most int) {
	for i := range p.segments() {
		n := kernels.CeilDiv(p.args.Segments[i].Matrices[0].Tiles(), blockTiles)
		all, most = all+n, max(most, n)
	}
	return all, most
}

// layBlocks gives each block the number of tiles, and returns what blocks does.
func (p *product) layBlocks(blockTiles int) (all, most int) {
	p.args.BlockTiles = int32(blockTiles)
	for i := range p.segments() {
		p.args.FirstBlocks[i], all = int32(all), all+kernels.CeilDiv(p.args.Segments[i].Matrices[0].Tiles(), blockTiles)
	}
	return p.blocks(blockTiles)
}

func (p *product) plainJob(tokens int) gemvJob {
	tiles, _ := p.blocks(1)
	return gemvJob{tiles: tiles * p.heads, runs: kernels.CeilDiv(tokens, kernels.GEMVTokens), tokens: min(tokens, kernels.GEMVTokens), streams: p.streams()}
}

// lowerRows is lower for the rows from first on.
func (p *product) lowerRows(l *launch.List, first, count int) {
	own := *p
	own.args.In = p.args.In.From(first)
	for i := range own.segments() {
		own.args.Segments[i].Sink = p.args.Segments[i].Sink.From(first)
	}
	own.lower(l, count)
}

// lower adds the launches of a plain product.
func (p *product) lower(l *launch.List, tokens int) {
	p.args.Mode, p.args.Tokens, p.args.Latent, p.args.FirstExtra = kernels.ModePlain, int32(tokens), kernels.LatentRowsArgs{}, 0
	if tokens == 1 && p.isNarrow() {
		p.lowerNarrow(l)
		return
	}
	if tiles := p.heldTilesFor(tokens); tiles > 0 {
		p.lowerHeld(l, tokens, tiles)
		return
	}
	if shape, ok := p.clusterShapeFor(tokens); ok {
		p.lowerCluster(l, tokens, shape)
		return
	}
	if p.suitsBatch(tokens) {
		p.lowerBatch(l, tokens)
		return
	}
	run, cycles := p.gemmRunFor(tokens)
	if run == 0 && p.hasManySmallJobs(tokens) && p.thinTokens() >= kernels.FewTokens {
		run = kernels.FewTokens
	}
	fewColumns, fewCycles := p.fewPartFor(tokens)
	if columns, loaded := p.loadedPartFor(tokens); columns > 0 && loaded < cycles && (fewColumns == 0 || loaded < fewCycles) {
		p.lowerLoadedParts(l, tokens, columns)
		return
	}
	if fewColumns > 0 && fewCycles < cycles {
		p.lowerFew(l, tokens, fewColumns)
		return
	}
	thin := p.thinTokens()
	switch {
	case run == 0:
		job := p.plainJob(tokens)
		shape := p.shapeGEMV(job)
		all, _ := p.layBlocks(shape.blockTiles)
		p.lowerGEMV(l, launch.Grid{X: job.runs, Y: all, Z: p.heads}, job, shape)
	case thin > kernels.GEMVTokens:
		run = min(run, thin)
		all, _ := p.layThinBlocks(kernels.CeilDiv(tokens, run)*p.heads, run)
		p.lowerThin(l, launch.Grid{X: kernels.CeilDiv(tokens, run), Y: all, Z: p.heads}, run)
	default:
		all, _ := p.layBlocks(kernels.GEMMWarps / p.streams())
		p.lowerGEMM(l, launch.Grid{X: kernels.CeilDiv(tokens, run), Y: all, Z: p.heads}, run)
	}
	if p.latentRows != nil {
		lowerLatentRows(l, p.latentRows, tokens)
	}
}

func (p *product) lowerGEMV(l *launch.List, g launch.Grid, job gemvJob, shape gemvShape) {
	p.args.Split, p.args.Capacity = int32(shape.split), int32(job.tokens)
	g.Threads, g.SharedBytes = 32*(shape.workers+1), p.gemvSharedBytes(job, shape)
	if job.summed && p.fixedSplit > 0 && g.X*g.Y <= p.backend.multiprocessors {
		g.SharedBytes = max(g.SharedBytes, p.backend.modules.SpreadingBytes(kernels.ID(kernels.GEMV)))
	}
	p.args.Ahead, p.args.LaterJobs = p.chunksAhead(), kernels.Flag(shape.jobs > shape.workers)
	for i := range p.segments() {
		p.args.Segments[i].Prefetched = p.prefetchedChunks(job, i)
	}
	k := kernels.GEMV
	if p.general {
		k = kernels.GEMVGeneral
	}
	launch.AddKernel(l, k, g, &p.args)
}

func (p *product) lowerGEMM(l *launch.List, g launch.Grid, capacity int) {
	p.args.Split, p.args.Capacity = int32(max(p.fixedSplit, 1)), int32(capacity)
	g.Threads, g.SharedBytes = 32*kernels.GEMMWarps, kernels.GEMMSharedBytes
	k := kernels.GEMM
	if p.fixedSplit <= 1 && !p.general && p.backend.modules.Hopper() {
		k, g.Threads, g.SharedBytes = kernels.GEMMLoaded, kernels.LoadedThreads, g.SharedBytes+kernels.GEMMWarps*kernels.LoadedRingBytes
	} else if p.fixedSplit > 1 {
		k, g.SharedBytes = kernels.GEMMSplitK, g.SharedBytes+p.backend.modules.SpillBytes
	}
	if p.general {
		k = kernels.GEMMGeneral
	}
	launch.AddKernel(l, k, g, &p.args)
}
