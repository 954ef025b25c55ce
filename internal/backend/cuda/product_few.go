package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

const (
	// partialBytes is the scratch for the parts of kernels/gemm_few.cu. More would not stay in L2.
	partialBytes = 32 << 20
	// mostFewTokens is the most for which the count of cycles below has been measured.
	mostFewTokens = 8 * kernels.FewTokens
	// partUnit is the widest chunk, in columns.
	partUnit = 256
)

// reservePartials lets a plain product use gemm_few, if that suits it.
func (c *compiler) reservePartials(p *product) {
	if !p.general && p.heads == 1 && c.maxRows() > kernels.GEMVTokens {
		p.partials = *shared(c, "partial products", func() *driver.Address { return new(c.memory.Reserve(partialBytes)) })
	}
}

// layFewRows lays the matrices' rows end to end, and returns their number.
func (p *product) layFewRows() (rows int) {
	for i := range p.segments() {
		p.args.FirstBlocks[i] = int32(rows / kernels.FewRows)
		rows += p.streams() * kernels.RoundUp(int(p.args.Segments[i].Matrices[0].Rows), kernels.FewRows)
	}
	return rows
}

// fewPartFor returns the columns of a part of gemm_few, and its time in the unit of [product.gemmRunFor]. They are 0 if it cannot run.
func (p *product) fewPartFor(tokens int) (best, least int) {
	if p.partials == 0 || tokens <= kernels.GEMVTokens || tokens > mostFewTokens {
		return 0, 0
	}
	// Cycles: of the second launch, of each part in it, of staging a unit, and of a warp's start on a tile. A slice takes sliceCycles
	// of a multiprocessor, but no warp is quicker than warpCycles for a unit.
	const launchCycles, partCycles, stageCycles, tileCycles, sliceCycles, warpCycles = 4000, 150, 400, 1200, 45, 2000
	rows, columns, runs := p.layFewRows(), int(p.args.Segments[0].Columns), kernels.CeilDiv(tokens, kernels.FewTokens)
	if p.suitsWhole(tokens) {
		return columns, 0
	}
	fewest, most := 1, kernels.MaxSharedBytes/fewSharedBytes(partUnit)
	if p.fixedSplit > 0 {
		fewest = kernels.CeilDiv(p.runs(), p.fixedSplit)
		if most = fewest; !p.cutsAtRuns(p.fixedSplit) || fewSharedBytes(most*partUnit) > p.backend.modules.SharedBytes(kernels.ID(kernels.GEMMFew)) {
			return 0, 0
		}
	}
	for units := fewest; units <= most; units++ {
		parts := cmp.Or(p.fixedSplit, kernels.CeilDiv(columns, units*partUnit))
		if driver.SizeOf[float32](parts*tokens*rows) > partialBytes || parts*runs > p.backend.multiprocessors {
			continue
		}
		tiles := 4 * kernels.CeilDiv(rows/kernels.FewRows, p.backend.multiprocessors/(parts*runs))
		cycles := max(tiles*units*4*sliceCycles, kernels.CeilDiv(tiles, kernels.FewResidentWarps)*(tileCycles+units*warpCycles))
		if cycles += launchCycles + parts*partCycles + units*stageCycles; best == 0 || cycles < least {
			best, least = units*partUnit, cycles
		}
	}
	return best, least / kernels.CeilDiv(columns, kernels.SliceColumns)
}

// suitsWhole says that gemm_few can write the results of a large product itself, as it can a batch's logits if a block holds all their columns.
func (p *product) suitsWhole(tokens int) bool {
	s := &p.args.Segments[0]
	return tokens <= kernels.FewTokens && p.fixedSplit <= 1 && p.args.SegmentCount == 1 && p.args.Gated == 0 && s.Sink.Staged == 0 && s.Sink.Squares == 0 && s.Sink.Add == 0 &&
		s.Matrices[0].Rows%kernels.FewRows == 0 && s.Matrices[0].Tiles() >= kernels.FewResidentWarps*p.backend.multiprocessors &&
		fewSharedBytes(int(s.Columns)) <= p.backend.modules.SharedBytes(kernels.ID(kernels.GEMMFew))
}

func fewSharedBytes(columns int) int {
	return driver.SizeOf[bf16](kernels.FewTokens * kernels.RoundUp(columns, partUnit))
}

// loadedPartFor is [product.fewPartFor] for gemm_loaded, which takes the parts as heads.
func (p *product) loadedPartFor(tokens int) (columns, cycles int) {
	const fewestTokens, launchCycles, partCycles = 2 * kernels.FewTokens, 12000, 150
	if p.partials == 0 || tokens <= fewestTokens || p.args.Gated != 0 || !p.backend.modules.Hopper() {
		return 0, 0
	}
	blocks, _ := p.blocks(kernels.GEMMWarps)
	all, run := int(p.args.Segments[0].Columns), min(tokens, kernels.GEMMTokens)
	blocks *= kernels.CeilDiv(tokens, run)
	room := partialBytes / driver.SizeOf[float32](tokens*p.layFewRows())
	parts := cmp.Or(p.fixedSplit, min(p.backend.multiprocessors/blocks, room))
	if parts < 2 || parts > room || p.fixedSplit > 0 && all%(parts*partUnit) != 0 {
		return 0, 0
	}
	columns = kernels.RoundUp(kernels.CeilDiv(all, parts), partUnit)
	cycles = kernels.CeilDiv(parts*blocks, p.backend.multiprocessors)*columns/kernels.SliceColumns*gemmCycles(run) + launchCycles + kernels.CeilDiv(all, columns)*partCycles
	return columns, cycles / kernels.CeilDiv(all, kernels.SliceColumns)
}

// inParts returns the arguments of the product in parts of so many columns.
func (p *product) inParts(partColumns int) kernels.PartialProductArgs {
	rows := p.layFewRows()
	p.args.Split = int32(cmp.Or(p.fixedSplit, kernels.CeilDiv(int(p.args.Segments[0].Columns), partColumns)))
	return kernels.PartialProductArgs{Product: p.args, Partials: p.partials, Rows: int32(rows), Stride: int32(rows), PartColumns: int32(partColumns)}
}

func (p *product) lowerFew(l *launch.List, tokens, partColumns int) {
	args, runs := p.inParts(partColumns), kernels.CeilDiv(tokens, kernels.FewTokens)
	parts, quads := int(p.args.Split), int(args.Rows)/kernels.FewRows
	blocks := min(p.backend.multiprocessors/(parts*runs), quads)
	tiles := 4 * kernels.CeilDiv(quads, blocks)
	warps := kernels.RoundUp(kernels.CeilDiv(tiles, kernels.CeilDiv(tiles, kernels.FewResidentWarps)), 4)
	if sink := &p.args.Segments[0].Sink; p.suitsWhole(tokens) {
		args.Partials, args.Stride, args.Finishes = sink.Values, sink.Stride, 1
	}
	launch.AddKernel(l, kernels.GEMMFew, launch.Grid{X: blocks, Y: parts, Z: runs, Threads: 32 * warps, SharedBytes: fewSharedBytes(partColumns)}, &args)
	if args.Finishes == 0 {
		p.addParts(l, &args)
	}
}

func (p *product) lowerLoadedParts(l *launch.List, tokens, partColumns int) {
	args, run := p.inParts(partColumns), min(tokens, kernels.GEMMTokens)
	parts := *p
	parts.fixedSplit = 0
	parts.args.PartColumns, parts.args.In.HeadStep, parts.args.In.Squares = args.PartColumns, args.PartColumns, 0
	for i := range parts.segments() {
		first := p.partials.Plus(driver.SizeOf[float32](int(p.args.FirstBlocks[i]) * kernels.FewRows))
		parts.args.Segments[i].Sink = kernels.Sink{Values: first, Stride: args.Rows, HeadStep: int32(tokens) * args.Rows}
	}
	all, _ := parts.layBlocks(kernels.GEMMWarps)
	parts.lowerGEMM(l, launch.Grid{X: kernels.CeilDiv(tokens, run), Y: all, Z: int(p.args.Split)}, run)
	p.addParts(l, &args)
}

func (p *product) addParts(l *launch.List, args *kernels.PartialProductArgs) {
	_, most := p.blocks(512 / kernels.TileRows)
	launch.AddKernel(l, kernels.AddPartialProducts, launch.Grid{X: int(p.args.Tokens), Y: most, Z: len(p.segments()), Threads: 128}, args)
}
