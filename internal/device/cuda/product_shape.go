package cuda

// The shapes of the two product kernels, as kernels/thin.cuh and kernels/wide.cuh fix them.
const (
	thinRun           = 8 // tokens in a block
	thinMaxWorkers    = 20
	thinResidentWarps = 24      // on a multiprocessor, which its registers allow
	thinRingBytes     = 4 * 128 // of shared memory, for each worker and token

	wideRun         = 128
	wideWarps       = 16
	wideSharedBytes = 6 * wideRun * 128
)

// A thinJob is the work of one launch of the thin kernel.
type thinJob struct {
	tiles   int // of results, for one run of tokens
	runs    int
	streams int // matrices that each tile of results comes from
	// summed says that the streams are a token's experts, which a worker may take in turn.
	summed bool
}

// A thinShape says how blocks and their warps share a job.
type thinShape struct {
	split         int // parts of a tile's columns
	blockTiles    int
	jobs, workers int // in a block
}

// shapeThin cuts the columns into the parts that end soonest. A launch lasts as long as its longest part, times the
// number of turns that its blocks need on the GPU; a second turn for a few blocks is very dear.
func (p *product) shapeThin(job thinJob) (best thinShape) {
	if p.fixedSplit > 0 {
		return p.shapeWith(job, p.fixedSplit)
	}
	if shape, ok := p.shapeForFewBits(job); ok {
		return shape
	}
	chunks, least := p.mostChunks(), 0
	for split := 1; split <= max(min(chunks, p.mostWorkers()/job.streams), 1) || job.summed && split <= min(chunks, 2); split++ {
		shape := p.shapeWith(job, split)
		resident := thinResidentWarps / (shape.workers + 1) * p.backend.multiprocessors
		turns := ceilDiv(ceilDiv(job.tiles, shape.blockTiles)*job.runs, resident)
		// Starting and ending a part costs about as much as a chunk of the widest kind.
		perPart := ceilDiv(chunks, split)*int(p.args.segments[0].columns)/chunks + 256
		if cost := turns * ceilDiv(shape.jobs, shape.workers) * perPart; split == 1 || cost < least {
			best, least = shape, cost
		}
	}
	return best
}

// shapeForFewBits gives each multiprocessor one block of a gated product with uncut columns, if that is enough warps to keep
// it busy and leaves room for a block of the next product. Below 4 bits a weight instructions are the limit, so an even
// share for each multiprocessor counts for more than many loads in flight.
func (p *product) shapeForFewBits(job thinJob) (shape thinShape, ok bool) {
	const fewestWorkers, mostWorkers = 10, thinResidentWarps - 8 - 1
	first := &p.args.segments[0]
	bits := 8 * int(first.matrix.chunks*first.matrix.chunkBytes) / (tileRows * int(first.columns))
	tiles := ceilDiv(job.tiles, p.backend.multiprocessors)
	workers := tiles * job.streams
	return thinShape{split: 1, blockTiles: tiles, jobs: workers, workers: workers},
		bits < 4 && p.args.gated != 0 && job.runs == 1 && workers >= fewestWorkers && workers <= mostWorkers
}

func (p *product) shapeWith(job thinJob, split int) thinShape {
	shape := thinShape{split: split, blockTiles: 1, jobs: job.streams * split}
	perMultiprocessor := ceilDiv(job.tiles*job.runs, p.backend.multiprocessors)
	if job.summed {
		room := min(max(thinResidentWarps/perMultiprocessor-1, 3), p.mostWorkers())
		shape.workers = ceilDiv(shape.jobs, ceilDiv(shape.jobs, room))
		return shape
	}
	// Three blocks of 7 workers and a clerk fill a multiprocessor.
	shape.blockTiles = max(min(7/shape.jobs, perMultiprocessor), 1)
	shape.jobs *= shape.blockTiles
	shape.workers = shape.jobs
	return shape
}

// mostWorkers leaves room for the grids in the shared memory of a block of 8 tokens.
func (p *product) mostWorkers() int {
	return min(thinMaxWorkers, (maxSharedBytes-p.gridBytes)/(thinRun*(thinRingBytes+sizeOf[float32](tileRows))))
}

func (p *product) mostChunks() (chunks int) {
	for i := range p.segments() {
		chunks = max(chunks, int(p.args.segments[i].matrix.chunks))
	}
	return chunks
}

// fixSplit keeps for all steps the parts that suit a job of one token. The wide kernel pays for each part, so they are
// not too short, unless the matrix is too small to matter in a prompt.
func (p *product) fixSplit(job thinJob) {
	const shortestPart, fewTiles = 384, 32
	if p.fixedSplit = p.shapeThin(job).split; job.tiles > fewTiles {
		p.fixedSplit = min(p.fixedSplit, max(int(p.args.segments[0].columns)/shortestPart, 1))
	}
}

// wideRunFor returns the tokens that each block of the wide kernel should take, or 0 if the thin kernel is quicker.
// That unpacks every weight again for each 8 tokens, but spreads the work over the whole GPU. Wide blocks are more
// efficient the more tokens they take, but may then be too few.
func (p *product) wideRunFor(tokens int) (best int) {
	if tokens <= thinRun {
		return 0
	}
	// Cycles of one multiprocessor for each 64 columns: of a thin tile, of a wide block, and of each of its tokens.
	const thinTileCycles, wideBlockCycles, wideTokenCycles = 50, 900, 7
	job := p.plainJob(tokens)
	blocks, _ := p.blocks(wideWarps / job.streams)
	least := thinTileCycles * job.tiles * job.streams * job.runs / p.backend.multiprocessors
	for run := 32; run <= wideRun; run += 32 {
		turns := ceilDiv(blocks*p.heads*ceilDiv(tokens, run), p.backend.multiprocessors)
		if cycles := turns * (wideBlockCycles + wideTokenCycles*run); cycles < least {
			best, least = run, cycles
		}
	}
	return best
}
