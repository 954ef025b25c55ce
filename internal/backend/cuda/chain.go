package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// usualFewestChained is the number of launches that a chain must replace to repay its start.
const usualFewestChained = 3

// A chainer replaces runs of a lone token's products, and the sums between them, by launches of kernels/gemv_chain.cu.
type chainer struct {
	backend *Backend
	// These are the most of a launch. No blocks mean that there are no chains.
	blocks, sharedBytes int
	// mail has two halves. A chain uses one, and clears the other for the next.
	mail    driver.Address
	claimed bool
	// made holds the launches' arguments.
	made launch.List
}

// newChainer gives chains to one model on a GPU at a time. Two launches that each had some of the multiprocessors would wait for ever,
// even if one of them were cooperative.
func (c *compiler) newChainer() chainer {
	b := c.backend
	ch := chainer{backend: b, mail: c.memory.Reserve(2 * kernels.ChainMailBytes), sharedBytes: b.modules.SharedBytes(kernels.ID(kernels.GEMVChain))}
	if c.options.Deterministic {
		ch.sharedBytes -= 29 << 10 // for a block of merge_attention_in_order, beside which a chain starts
	}
	sharing, context := c.collectives.OnThisGPU(), c.stream.Context
	ch.claimed = sharing == 1 && context != nil && context.Claim()
	if ch.claimed || sharing == 1 && context == nil || b.alwaysFuse {
		ch.blocks = b.multiprocessors / sharing
	} else if sharing == 1 {
		b.log.Info("a lone stream decodes more slowly, since another model or MPS shares this GPU")
	}
	return ch
}

func (c *chainer) release() {
	if c.claimed {
		c.backend.modules.Context.Unclaim()
		c.claimed = false
	}
}

// lowerStep clears the mail of a step's first chain.
func (c *chainer) lowerStep(l *launch.List) {
	if c.blocks > 0 {
		launch.Add(l, launch.Record{Kind: launch.Clear}, launch.ClearArgs{At: c.mail, Bytes: kernels.ChainMailBytes})
	}
}

// link returns a step's records with their chains. With byOp each operation has a launch of its own, which gives the same bits.
func (c *chainer) link(records []launch.Record, byOp bool) []launch.Record {
	c.made.Reset()
	kept := records[:0]
	for i := 0; i < len(records); {
		early := c.besideAttention(kept, records[i].Op)
		whole := c.longest(records[i:], len(records)-i, early)
		if whole.records < cmp.Or(c.backend.fewestChained, usualFewestChained) {
			kept, i = append(kept, records[i]), i+1
			continue
		}
		for end := i + whole.records; i < end; {
			n := 1
			for i+n < end && (!byOp || records[i+n].Op == records[i].Op) {
				n++
			}
			part, r := whole, records[i]
			if n < whole.records {
				part = c.longest(records[i:], n, early)
			}
			if part.records > 0 {
				if !byOp {
					part.follow(kept, r.Op)
				}
				c.made.Op = r.Op
				r = *launch.AddKernel(&c.made, kernels.GEMVChain, launch.Grid{X: c.blocks, Threads: kernels.ChainThreads, SharedBytes: part.sharedBytes}, &part.args)
			}
			kept, i, early.records = append(kept, r), i+max(part.records, 1), early.records-max(part.records, 1)
		}
	}
	// A chain's neighbours can share its multiprocessors only if they divide the memory alike, and so must theirs.
	for i := range kept {
		kept[i].Grid.AllShared = len(c.made.Records) > 0 && c.backend.driverCUDA >= driver.AllSharedSince
	}
	return kept
}

func (c *chainer) half(chain int) driver.Address {
	return c.mail.Plus(chain % 2 * kernels.ChainMailBytes)
}

// longest returns the next chain, of up to so many of the first records.
func (c *chainer) longest(records []launch.Record, most int, early earlyStart) chain {
	ch := chain{blocks: c.blocks, early: early, mailWords: mailLineWords}
	ch.args.Mail, ch.args.SpentMail = c.half(len(c.made.Records)), c.half(len(c.made.Records)+1)
	ch.args.FirstFlightBytes = kernels.ChainFlightBytes
	for ch.records < most && c.blocks > 0 {
		longer := ch
		if !longer.add(records[ch.records:]) || !longer.fit(c.sharedBytes) {
			break
		}
		ch = longer
	}
	return ch
}

// A chain is a launch that is being put together.
type chain struct {
	args                         kernels.ChainArgs
	records, stages, sharedBytes int
	blocks                       int
	early                        earlyStart
	widths                       [kernels.ChainStages]int // of each stage's results
	mailWords                    int
	// branched says that the last record has several segments, of which the next reads one.
	branched bool
	// unsettled is an input that such a record has read, and that later stages therefore must not write.
	unsettled driver.Address
}

// add appends the first of some records. If it returns false the chain is spoilt.
func (ch *chain) add(next []launch.Record) bool {
	if polling := argsAt(next, 0, kernels.PollingAllReduce); polling != nil {
		return next[0].Grid.X == 1 && ch.addSum(polling)
	}
	p := cmp.Or(argsAt(next, 0, kernels.GEMV), argsAt(next, 0, kernels.GEMVNarrow))
	if p == nil || p.FirstExtra != 0 {
		return false
	}
	ch.records++
	if p.Mode == kernels.ModePlain && p.Tokens == 1 {
		if gated := argsAt(next, 1, kernels.GEMV); gated != nil && gated.Mode == kernels.ModeBySlot && gated.Router.Logits == p.Segments[0].Sink.Values {
			return ch.addRouter(p, &gated.Router)
		}
		return ch.addPlain(p, max(next[0].Grid.Z, 1))
	}
	summed := argsAt(next, 1, kernels.GEMV)
	ch.records++
	return p.Mode == kernels.ModeBySlot && next[0].Grid.Y == int(p.Slots) && summed != nil && ch.addExperts(p, summed)
}

func (ch *chain) addPlain(p *kernels.ProductArgs, heads int) bool {
	var stages [kernels.MaxSegments]kernels.ChainStage
	for i, s := range p.Segments[:p.SegmentCount] {
		stages[i] = productStage(p, &s, kernels.StageByHead)
		if !ch.connect(&stages[i]) || ch.stages > 0 && (stages[i].Polled == 0 || heads > 1) {
			return false
		}
	}
	if !ch.addProducts(p, stages[:p.SegmentCount], heads) {
		return false
	}
	if ch.branched = p.SegmentCount > 1; ch.branched && stages[0].Polled == 0 {
		ch.unsettled = p.In.Staged
	}
	return true
}

// addRouter cuts the columns over blocks, since a router has few tiles.
func (ch *chain) addRouter(p *kernels.ProductArgs, router *kernels.Router) bool {
	const usualParts = 2
	stage := [1]kernels.ChainStage{productStage(p, &p.Segments[0], kernels.StageByPart)}
	s, parts := &stage[0], int32(usualParts)
	if p.Deterministic != 0 {
		parts = p.Split
	}
	for p.Deterministic == 0 && s.CopyChunks%parts != 0 {
		parts--
	}
	if p.SegmentCount > 1 || ch.args.Router.Used > 0 || s.CopyChunks%parts != 0 || !ch.connect(s) || ch.stages > 0 && s.Polled == 0 {
		return false
	}
	routing := kernels.ChainStage{Kind: kernels.StageRouting, Sink: s.Sink, Split: parts, Polled: 1}
	if s.Polled != 0 {
		routing.In.Staged = s.In.Staged
	}
	routing.Mail.Values, routing.Mail.Scale = ch.reserveMail(driver.SizeOf[float32](int(parts*router.Experts))), ch.reserveMail(driver.SizeOf[float32](4))
	s.Mail, s.Sink = routing.Mail, kernels.Sink{HeadStep: router.Experts}
	s.CopyChunks, s.Columns, s.In.HeadStep = s.CopyChunks/parts, s.Columns/parts, s.Columns/parts
	ch.args.Router = *router
	return ch.addProducts(p, stage[:], int(parts)) && ch.addRouting(&routing)
}

// addRouting gives the stage to every block, since each chooses the experts for itself.
func (ch *chain) addRouting(stage *kernels.ChainStage) bool {
	return ch.addStage(stage, 0, ch.blocks, 0, 0)
}

// addExperts puts the shared expert before the routing, beside the router.
func (ch *chain) addExperts(gated, summed *kernels.ProductArgs) bool {
	router := &gated.Router
	if router.Held < router.Experts || router.Places != 0 {
		return false
	}
	routing := kernels.ChainStage{Kind: kernels.StageRouting}
	if ch.stages == 0 {
		ch.args.Router = *router
	} else if ch.stages--; ch.args.Stages[ch.stages].Kind == kernels.StageRouting {
		routing = ch.args.Stages[ch.stages]
	} else {
		return false
	}
	last := [1]kernels.ChainStage{productStage(summed, &summed.Segments[0], kernels.StageAllSlots)}
	down, width := &last[0], summed.Segments[0].Columns
	down.Streams, down.Columns, down.Polled = gated.Slots, router.Used*width, 1
	if summed.SegmentCount > 1 {
		down.Matrices[1], down.Columns = summed.Segments[1].Matrices[0], down.Columns+summed.Segments[1].Columns
	}
	hidden := ch.reserveMail(driver.SizeOf[bf16](int(down.Columns)))
	down.In.Staged = ch.mailAt(hidden)
	for i := int(gated.SegmentCount) - 1; i >= 0; i-- {
		stage, copies := [1]kernels.ChainStage{productStage(gated, &gated.Segments[i], kernels.StageByExpert)}, int(router.Used)
		s := &stage[0]
		if s.Sink, s.Mail.Staged = (kernels.Sink{HeadStep: width}), hidden; i > 0 {
			s.Kind, s.Mail.Staged, copies = kernels.StageByHead, hidden+router.Used*width/2, 1
		} else if !ch.addRouting(&routing) {
			return false
		}
		if !hasWholeChunks(&summed.Segments[i]) || !ch.connect(s) || !ch.addProducts(gated, stage[:], copies) {
			return false
		}
	}
	return ch.addProducts(summed, last[:], 1)
}

// addSum has the last product send its results to the ranks.
func (ch *chain) addSum(polling *kernels.PollingArgs) bool {
	a, warps := &ch.args, kernels.CeilDiv(int(polling.Width), 4*32)
	common := *polling // A chain's sums differ only in what they read and write.
	common.Part, common.Sink = 0, kernels.Sink{}
	if ch.stages == 0 || ch.branched || a.SumCount == kernels.ChainSums || a.SumCount > 0 && common != a.Polling || warps > ch.blocks {
		return false
	}
	maker := &a.Stages[ch.stages-1]
	if maker.Kind >= kernels.StageRouting || !maker.Sink.Sets(polling.Part) || maker.Mail.Old != 0 || ch.widths[ch.stages-1] != int(polling.Width) {
		return false
	}
	maker.Sum, maker.Sink = a.SumCount, kernels.Sink{HeadStep: maker.Sink.HeadStep}
	a.Polling, a.SumCount, ch.records = common, a.SumCount+1, ch.records+1
	return ch.addStage(&kernels.ChainStage{Kind: kernels.StageRanksSum, Sink: polling.Sink, Sum: maker.Sum}, 0, warps, 0, int(polling.Width))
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
	a.Stages[n], a.FirstBlocks[n], a.EndBlocks[n], a.Jobs[n], ch.widths[n] = *stage, int32(firstBlock), int32(firstBlock+blocks), int32(jobs), width
	ch.stages, ch.branched = n+1, false
	return true
}
