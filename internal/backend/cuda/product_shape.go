package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
)

// gemvMaxWorkers is the most warps of a GEMV block, its epilogue warp aside.
const gemvMaxWorkers = 20

// longestGroupedPart is in columns. The number of groups is known only on the GPU, and with longer parts a last turn of few is slow.
const longestGroupedPart = 3072

// A gemvJob is the work of one launch of GEMV.
type gemvJob struct {
	tiles   int // of results, for one run of tokens
	runs    int
	tokens  int // the most in a run
	streams int // matrices that each tile of results comes from
	// summed says that the streams are a token's experts, which a worker may take in turn.
	summed bool
}

// A gemvShape says how blocks and their warps share a job.
type gemvShape struct {
	split         int // parts of a tile's columns
	blockTiles    int
	jobs, workers int // in a block
}

// shapeGEMV cuts the columns into the parts that end soonest. A launch lasts as long as its longest part, times the
// number of turns that its blocks need on the GPU; a second turn for a few blocks is very dear.
func (p *product) shapeGEMV(job gemvJob) (best gemvShape) {
	if p.fixedSplit > 0 {
		return p.shapeWith(job, p.fixedSplit)
	}
	if columns := int(p.args.Segments[0].Columns); p.args.Mode == kernels.ModeGrouped && columns > longestGroupedPart {
		return p.shapeWith(job, min(kernels.CeilDiv(columns, longestGroupedPart), p.mostWorkers()/job.streams))
	}
	if shape, ok := p.shapeForFewBits(job); ok {
		return shape
	}
	chunks, least, workers := p.mostChunks(), 0, p.mostWorkers()
	if p.args.Mode == kernels.ModeBySlot && !p.general && job.tiles*job.runs > p.backend.multiprocessors {
		workers = 8 // Two such blocks leave room for one of the router's.
	}
	for split := 1; split <= max(min(chunks, workers/job.streams), 1) || job.summed && split <= min(chunks, 2); split++ {
		shape := p.shapeWith(job, split)
		resident := p.residentBlocks(job, shape) * p.backend.multiprocessors
		turns := kernels.CeilDiv(kernels.CeilDiv(job.tiles, shape.blockTiles)*job.runs, resident)
		// Starting and ending a part costs about as much as a chunk of the widest kind.
		perPart := kernels.CeilDiv(chunks, split)*int(p.args.Segments[0].Columns)/chunks + 256
		if cost := turns * kernels.CeilDiv(shape.jobs, shape.workers) * perPart; split == 1 || cost < least {
			best, least = shape, cost
		}
	}
	return best
}

// shapeForFewBits gives each multiprocessor one block of a plain product, if that is enough warps to keep it busy and leaves room for a
// block of the next product. Below 5 bits a weight the general layout is bound by instructions, so an even share for each multiprocessor
// counts for more than many loads in flight. The types that multiply integers lose by cutting columns for it.
func (p *product) shapeForFewBits(job gemvJob) (shape gemvShape, ok bool) {
	const mostTokens, fewestWorkers, mostWorkers, fewestChunks = 2, 10, kernels.GEMVResidentWarps - 8 - 1, 8
	if p.args.Slots > 0 || job.tokens > mostTokens || p.heads > 1 || !p.general || !p.hasUnderBits(5) {
		return shape, false
	}
	shape.blockTiles = kernels.CeilDiv(job.tiles, p.backend.multiprocessors)
	shape.split = kernels.CeilDiv(fewestWorkers, shape.blockTiles*job.streams)
	shape.jobs = shape.blockTiles * job.streams * shape.split
	shape.workers = shape.jobs
	return shape, shape.workers <= mostWorkers && (shape.split == 1 || !p.hasUnderBits(3) && p.mostChunks() >= fewestChunks*shape.split)
}

func (p *product) hasUnderBits(bits int) bool {
	first := &p.args.Segments[0]
	return 8*first.Matrices[0].TileBytes() < bits*kernels.TileRows*int(first.Columns)
}

func (p *product) shapeWith(job gemvJob, split int) gemvShape {
	shape := gemvShape{split: split, blockTiles: 1, jobs: job.streams * split}
	perMultiprocessor := kernels.CeilDiv(job.tiles*job.runs, p.backend.multiprocessors)
	if job.summed {
		room := min(max(kernels.GEMVResidentWarps/perMultiprocessor-1, 3), p.mostWorkers())
		shape.workers = kernels.CeilDiv(shape.jobs, kernels.CeilDiv(shape.jobs, room))
		return shape
	}
	// A multiprocessor should hold two blocks, so that one works while the other starts or ends. Grouped experts in the common layout
	// gain from three, and so do a token's in the general one.
	streams, workers := shape.jobs, kernels.GEMVResidentWarps/2
	if p.general && p.args.Mode == kernels.ModeBySlot || !p.general && p.args.Mode == kernels.ModeGrouped {
		workers = kernels.GEMVResidentWarps/3 - 1
	}
	for shape.blockTiles = max(min(workers/streams, perMultiprocessor), 1); ; shape.blockTiles-- {
		shape.jobs, shape.workers = streams*shape.blockTiles, streams*shape.blockTiles
		if shape.blockTiles == 1 || p.residentBlocks(job, shape) >= 2 && !p.isUneven(job, shape.blockTiles) {
			return shape
		}
	}
}

// isUneven says that blocks of so many tiles would give a multiprocessor more than its share of a batch's short launch.
func (p *product) isUneven(job gemvJob, blockTiles int) bool {
	const fewestTokens, mostTiles = 5, 3
	tiles, multiprocessors := job.tiles*job.runs, p.backend.multiprocessors
	share := kernels.CeilDiv(tiles, multiprocessors)
	return p.args.Mode == kernels.ModePlain && job.tokens >= fewestTokens && share <= mostTiles && blockTiles*kernels.CeilDiv(kernels.CeilDiv(tiles, blockTiles), multiprocessors) > share
}

// gemvSharedBytes returns a block's dynamic shared memory.
func (p *product) gemvSharedBytes(job gemvJob, shape gemvShape) int {
	sums := driver.SizeOf[float32](job.tokens * shape.jobs * kernels.TileRows)
	if p.general {
		return sums + shape.workers*kernels.GEMVGeneralRoom + p.gridBytes
	}
	return sums + shape.workers*job.tokens*kernels.GEMVRingBytes
}

// residentBlocks returns how many blocks a multiprocessor's registers and shared memory allow.
func (p *product) residentBlocks(job gemvJob, shape gemvShape) int {
	const staticBytes = 1536
	bytes := p.gemvSharedBytes(job, shape) + staticBytes + kernels.ReservedSharedBytes
	return min(kernels.GEMVResidentWarps/(shape.workers+1), p.backend.modules.Carveout(kernels.ID(kernels.GEMV))/bytes)
}

// chunksAhead returns how far ahead a worker fetches to L2 as it goes. Grouped experts fill the memory's bandwidth anyway, and lose by it.
func (p *product) chunksAhead() int32 {
	switch {
	case p.args.Mode == kernels.ModePlain && !p.general:
		return 1
	case p.args.Mode == kernels.ModePlain || p.args.Mode == kernels.ModeBySlot:
		return 2
	}
	return 0
}

// prefetchedChunks returns how many chunks a segment's workers fetch to L2 as they start. Waiting for memory is the whole time of a
// matrix of few tiles. Larger ones lose by asking for all at once, which delays the chunks that are needed first.
func (p *product) prefetchedChunks(job gemvJob, segment int) int32 {
	const fewTiles, fewOfASegment, most, ofSummedExperts = 32, 8, 32, 8
	switch narrow := p.args.Mode == kernels.ModePlain && p.heads == 1 && p.args.Segments[segment].Matrices[0].Tiles() <= fewOfASegment; {
	case job.tiles*job.runs <= fewTiles || narrow:
		return most
	case job.summed:
		return ofSummedExperts
	}
	return max(p.chunksAhead()-1, 0)
}

// mostWorkers leaves room for the grids in the shared memory of a block of 8 tokens.
func (p *product) mostWorkers() int {
	return min(gemvMaxWorkers, (kernels.MaxSharedBytes-p.gridBytes)/(kernels.GEMVTokens*(kernels.GEMVRingBytes+driver.SizeOf[float32](kernels.TileRows))))
}

func (p *product) mostChunks() (chunks int) {
	for i := range p.segments() {
		chunks = max(chunks, int(p.args.Segments[i].Matrices[0].Chunks))
	}
	return chunks
}

// fixSplit keeps for all steps the parts that suit a job of one token. A prompt pays for each part, so they are neither too short
// nor too many. It pays most in the products of experts and of heads.
func (p *product) fixSplit(job gemvJob) {
	const mostParts, fewTiles, mostOfFewTiles, shortRow = 10, 32, 8, 2048
	shortestPart, columns := 256, int(p.args.Segments[0].Columns)
	switch {
	case p.args.Slots > 0:
		shortestPart = 1024
	case p.heads > 1:
		shortestPart = 384
	}
	most := mostOfFewTiles
	switch blocks, _ := p.blocks(kernels.GEMMWarps); {
	case job.tiles > fewTiles:
		most = min(max(columns/shortestPart, 1), mostParts)
	case p.args.Slots == 0: // In a prompt each part has blocks of its own, which should all run at once.
		most = max(most/blocks, 1)
	case columns <= shortRow: // A token loses little on such small experts.
		most = 1
	}
	if p.fixedSplit = min(p.shapeGEMV(job).split, most); p.args.Slots == 0 && p.takesBatches() { // A prompt's time is then all unpacking.
		p.fixedSplit = min(kernels.BatchWarps/2/p.streams(), most, p.mostChunks())
	}
	if fewer := p.fixedSplit - 1; fewer > 0 && !p.general && !p.cutsAtRuns(p.fixedSplit) && p.cutsAtRuns(fewer) {
		p.fixedSplit = fewer
	}
}

// cutsAtRuns says that so many parts of every matrix are whole runs of partUnit, as a batch's quickest kernels need. GEMV cuts between chunks.
func (p *product) cutsAtRuns(split int) bool {
	runs := p.runs()
	for i := range p.segments() {
		s := &p.args.Segments[i]
		if s.Columns%partUnit != 0 || runs%split != 0 && max(s.Matrices[0].Chunks, s.Matrices[1].Chunks) != int32(runs) {
			return false
		}
	}
	return true
}

// gemmRunFor returns the tokens that each block of GEMM should take, or 0 if GEMV is quicker, and the cycles that
// each 64 columns then take.
// GEMV unpacks every weight again for each 8 tokens, but spreads the work over the whole GPU. GEMM blocks are more
// efficient the more tokens they take, but may then be too few.
func (p *product) gemmRunFor(tokens int) (best, least int) {
	const gemvTileCycles = 50 // of one multiprocessor, for each 64 columns
	job := p.plainJob(tokens)
	blocks, _ := p.blocks(kernels.GEMMWarps / job.streams)
	least = gemvTileCycles * job.tiles * job.streams * job.runs / p.backend.multiprocessors
	for run := 32; run <= kernels.GEMMTokens && tokens > kernels.GEMVTokens; run += 32 {
		turns := kernels.CeilDiv(blocks*p.heads*kernels.CeilDiv(tokens, run), p.backend.multiprocessors)
		if cycles := turns * gemmCycles(run); cycles < least {
			best, least = run, cycles
		}
	}
	return best, least
}

// gemmCycles returns what a block of GEMM takes for each 64 columns.
func gemmCycles(tokens int) int { return 900 + 7*tokens }
