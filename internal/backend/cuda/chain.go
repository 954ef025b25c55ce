package cuda

import (
	"cmp"
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// A chain is a launch that is being put together.
type chain struct {
	args                         kernels.ChainArgs
	records, stages, sharedBytes int
	blocks                       int
	early                        earlyStart
	widths                       [kernels.ChainStages]int // of each stage's results
	mailWords                    int
	// ordered says that its products are deterministic, and so must sum in the order of kernels/gemv.cu.
	ordered bool
	// branched says that the last record has several segments, of which the next reads one.
	branched bool
	// unsettled is an input that such a record has read, and that later stages therefore must not write.
	unsettled driver.Address
}

func (ch *chain) isBatch() bool { return ch.args.Tokens > 1 }

// chainLimits are what the shapes of the two kernels' stages differ in.
type chainLimits struct {
	blockTiles, routerParts int32
	jobBytes                int // Larger jobs would leave too few in flight, and a batch's ring is smaller.
}

func (ch *chain) limits() chainLimits {
	if ch.isBatch() {
		return chainLimits{blockTiles: kernels.BatchChainBlockTiles, routerParts: 4, jobBytes: 11 << 10}
	}
	return chainLimits{blockTiles: kernels.ChainBlockTiles, routerParts: 2, jobBytes: 16 << 10}
}

// replaced returns the launches that the chain saves. A batch's experts would otherwise be grouped and combined by two more.
func (ch *chain) replaced() int {
	if ch.isBatch() && ch.args.Router.Used > 0 {
		return ch.records + 2
	}
	return ch.records
}

// lower adds the launch. kernels/chain_loader.cuh says what bounds the bytes in flight, and these were the quickest on an H100.
func (ch *chain) lower(l *launch.List) *launch.Record {
	a, kernel, grid := &ch.args, kernels.GEMVChain, launch.Grid{X: ch.blocks, Threads: kernels.ChainThreads, SharedBytes: ch.sharedBytes}
	switch a.FlightBytes, a.RoutedFlightBytes = 40<<10, 40<<10; {
	case ch.isBatch():
		a.FlightBytes, a.RoutedFlightBytes = 64<<10, 64<<10
		kernel, grid.Threads = kernels.GEMVChainBatch, max(grid.Threads, 32*(kernels.FirstFinisher+kernels.CeilDiv(int(a.Tokens), 2)))
		if ch.ordered {
			kernel = kernels.GEMVChainBatchOrdered
		}
	case slices.ContainsFunc(a.Stages[:], func(s kernels.ChainStage) bool { return s.Integers != 0 }):
		a.RoutedFlightBytes = 56 << 10
	}
	return launch.AddKernel(l, kernel, grid, a)
}

// has says that the chain is for so many tokens, which its first record decides.
func (ch *chain) has(tokens int) bool {
	ch.args.Tokens = cmp.Or(ch.args.Tokens, int32(tokens))
	return int(ch.args.Tokens) == tokens
}

// add appends the first of some records. If it returns false the chain is spoilt.
func (ch *chain) add(next []launch.Record) bool {
	if polling := argsAt(next, 0, kernels.PollingAllReduce); polling != nil {
		return ch.has(next[0].Grid.X) && ch.addSum(polling)
	}
	p := cmp.Or(argsAt(next, 0, kernels.GEMV), argsAt(next, 0, kernels.GEMVNarrow))
	if p == nil || p.FirstExtra != 0 {
		return false
	}
	ch.records, ch.ordered = ch.records+1, p.Deterministic != 0
	if p.Mode == kernels.ModePlain && ch.has(int(p.Tokens)) {
		if gated := argsAt(next, 1, kernels.GEMV); gated != nil && gated.Mode == kernels.ModeBySlot && gated.Router.Logits == p.Segments[0].Sink.Values {
			return ch.addRouter(p, &gated.Router)
		}
		return ch.addPlain(p, next)
	}
	summed := argsAt(next, 1, kernels.GEMV)
	ch.records++
	return p.Mode == kernels.ModeBySlot && ch.has(next[0].Grid.Y/int(p.Slots)) && summed != nil && ch.addExperts(p, summed)
}

func (ch *chain) addPlain(p *kernels.ProductArgs, next []launch.Record) bool {
	heads := max(next[0].Grid.Z, 1)
	var stages [kernels.MaxSegments]kernels.ChainStage
	for i, s := range p.Segments[:p.SegmentCount] {
		stages[i] = productStage(p, &s, kernels.StageByHead)
		if !ch.connect(&stages[i]) || ch.stages > 0 && (stages[i].Polled == 0 || heads > 1) {
			return false
		}
	}
	rest, at := stages[:p.SegmentCount], placement{most: ch.leftByAttention(next), first: ch.branched}
	// In a batch, the segment that the next product reads goes first and has all the blocks. The others run while its results travel.
	if reader := argsAt(next, 1, kernels.GEMV); ch.isBatch() && len(rest) > 1 && reader != nil && reader.FirstExtra == 0 && reader.In.Staged == rest[0].Sink.Staged {
		if !ch.addProducts(p, rest[:1], heads, placement{most: ch.blocks, first: true}) {
			return false
		}
		rest, at.first = rest[1:], false
	}
	if !ch.addProducts(p, rest, heads, at) {
		return false
	}
	if ch.branched = p.SegmentCount > 1; ch.branched && stages[0].Polled == 0 {
		ch.unsettled = p.In.Staged
	}
	return true
}

// addSum has the last product send its results to the ranks.
func (ch *chain) addSum(polling *kernels.PollingArgs) bool {
	a, warps := &ch.args, kernels.CeilDiv(int(polling.Width), 4*32)
	blocks, fits := warps, warps <= ch.blocks
	if ch.isBatch() {
		blocks, fits = ch.blocks, warps*int(a.Tokens) <= ch.blocks*kernels.ChainWorkers
	}
	common := *polling // A chain's sums differ only in what they read and write.
	common.Part, common.Sink = 0, kernels.Sink{}
	if ch.stages == 0 || ch.branched || a.SumCount == kernels.ChainSums || a.SumCount > 0 && common != a.Polling || !fits {
		return false
	}
	maker := &a.Stages[ch.stages-1]
	if maker.Kind >= kernels.StageRouting || !maker.Sink.Sets(polling.Part) || maker.Mail.Old != 0 || ch.widths[ch.stages-1] != int(polling.Width) {
		return false
	}
	maker.Sum, maker.Sink = a.SumCount, kernels.Sink{HeadStep: maker.Sink.HeadStep}
	a.Polling, a.SumCount, ch.records = common, a.SumCount+1, ch.records+1
	return ch.addStage(&kernels.ChainStage{Kind: kernels.StageRanksSum, Sink: polling.Sink, Sum: maker.Sum}, 0, blocks, 0, int(polling.Width))
}

func (ch *chain) addStage(stage *kernels.ChainStage, firstBlock, blocks, jobs, width int) bool {
	a, n := &ch.args, ch.stages
	if n == kernels.ChainStages || ch.unsettled != 0 && stage.Sink.Staged == ch.unsettled {
		return false
	}
	for i := range n {
		if !ch.takeOver(stage, &a.Stages[i], width, ch.widths[i]) {
			return false
		}
	}
	if ch.isBatch() && jobs > 0 {
		stage.StagedBlocks = ch.stagedBlocks(stage, int32(firstBlock), int32(firstBlock+blocks))
	}
	stage.Mail.Width = cmp.Or(stage.Mail.Width, int32(width))
	a.Stages[n], a.FirstBlocks[n], a.EndBlocks[n], a.Jobs[n], ch.widths[n] = *stage, int32(firstBlock), int32(firstBlock+blocks), int32(jobs), width
	ch.stages, ch.branched = n+1, false
	return true
}

// stagedBlocks returns the blocks in which the last product of any of a stage's has left the same input in shared memory.
func (ch *chain) stagedBlocks(stage *kernels.ChainStage, first, end int32) (blocks [2]int32) {
	a := &ch.args
	for i := ch.stages - 1; i >= 0; i-- {
		switch last := &a.Stages[i]; {
		case a.Jobs[i] == 0:
		case last.In.Staged != stage.In.Staged || last.Columns != stage.Columns || last.In.HeadStep != 0:
			return blocks
		case a.FirstBlocks[i] < end && first < a.EndBlocks[i]:
			return [2]int32{a.FirstBlocks[i], a.EndBlocks[i]}
		}
	}
	return blocks
}
