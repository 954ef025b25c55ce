package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// offer says for each size of a batch whether a chain will take some experts, if they are lowered by token. Steps of those sizes then have chains.
func (c *chainer) offer(m *moe) (chained [mostChainedTokens + 1]bool) {
	var l launch.List
	// It gains only if it can take the router too, which neither a gate on the shared expert nor groups of experts allow.
	gains := m.small && m.args.SharedLogits == 0 && m.args.BiasStride == 0
	for tokens := 2; tokens <= c.mostTokens && gains; tokens++ {
		l.Reset()
		m.lowerByToken(&l, tokens)
		chained[tokens] = c.longest(l.Records, len(l.Records), earlyStart{}, tokens).records == len(l.Records)
		c.batches[tokens] = c.batches[tokens] || chained[tokens]
	}
	return chained
}

// addRouter cuts the columns over blocks, since a router has few tiles.
func (ch *chain) addRouter(p *kernels.ProductArgs, router *kernels.Router) bool {
	stage := [1]kernels.ChainStage{productStage(p, &p.Segments[0], kernels.StageByPart)}
	s, parts := &stage[0], ch.limits().routerParts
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
	return ch.addProducts(p, stage[:], int(parts), placement{most: ch.blocks, first: ch.isBatch()}) && ch.addRouting(&routing)
}

// addRouting gives the stage to every block, since each must know the experts.
func (ch *chain) addRouting(stage *kernels.ChainStage) bool {
	if ch.isBatch() && stage.Mail.Routing == 0 {
		stage.Mail.Routing = ch.reserveMail(driver.SizeOf[uint32](4 * 32))
	}
	return int(ch.args.Tokens) <= ch.blocks && ch.addStage(stage, 0, ch.blocks, 0, 0)
}

// addExperts puts the shared expert before the routing, beside the router. In a batch it takes the last blocks, which have the fewest rounds
// of routed experts.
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
	down.In.Staged, down.In.HeadStep = ch.mailAt(hidden), width
	for i := int(gated.SegmentCount) - 1; i >= 0; i-- {
		stage, copies := [1]kernels.ChainStage{productStage(gated, &gated.Segments[i], kernels.StageByExpert)}, int(router.Used)
		s := &stage[0]
		if s.Sink, s.Mail.Staged, s.Mail.Width = (kernels.Sink{HeadStep: width}), hidden, down.Columns; i > 0 {
			s.Kind, s.Mail.Staged, copies = kernels.StageByHead, hidden+router.Used*width/2, 1
		} else if !ch.addRouting(&routing) {
			return false
		}
		if !hasWholeChunks(&summed.Segments[i]) || !ch.connect(s) {
			return false
		}
		if ch.isBatch() && i == 0 {
			return ch.addGroups(s, int(gated.Split*gated.Deterministic)) && ch.addSummedGroups(down)
		}
		if !ch.addProducts(gated, stage[:], copies, placement{most: ch.blocks, first: i > 0 && !ch.isBatch()}) {
			return false
		}
	}
	return ch.addProducts(summed, last[:], 1, placement{most: ch.blocks})
}

// addGroups adds a batch's routed experts. A block takes them in rounds, each with about a job for every worker.
func (ch *chain) addGroups(s *kernels.ChainStage, fixedSplit int) bool {
	tiles, groups := s.Matrices[0].Tiles(), int(ch.args.Tokens*ch.args.Router.Used)
	bytes := s.Matrices[0].TileBytes() + s.Matrices[1].TileBytes()
	s.BlockTiles = int32(min(max(kernels.ChainWorkers*ch.limits().jobBytes/bytes, 1), kernels.BatchChainBlockTiles, tiles))
	s.CopyBlocks = int32(kernels.CeilDiv(tiles, int(s.BlockTiles)))
	jobs := ch.splitStage(s, fixedSplit) * kernels.CeilDiv(groups*int(s.CopyBlocks), ch.blocks)
	return groups <= kernels.ChainRoutedSlots && jobs > 0 && s.Columns > 0 && ch.addStage(s, 0, ch.blocks, jobs, 0)
}

// addSummedGroups adds a batch's last product of experts. A job has all its block's tiles, so only a lone one's columns can be cut.
func (ch *chain) addSummedGroups(s *kernels.ChainStage) bool {
	tiles, used := s.Matrices[0].Tiles(), ch.args.Router.Used
	s.BlockTiles, s.Split = int32(kernels.CeilDiv(tiles, ch.blocks)), 1
	s.CopyBlocks = int32(kernels.CeilDiv(tiles, int(s.BlockTiles)))
	if ch.ordered && s.Streams > kernels.ChainWorkers { // Each slot's sums take the place of a worker's.
		return false
	}
	if s.Streams += (ch.args.Tokens - 1) * used; s.BlockTiles == 1 && !ch.ordered {
		s.Split = min(int32(kernels.CeilDiv(jobBytes(s, 1), ch.limits().jobBytes)), s.Matrices[0].Chunks, s.Matrices[1].Chunks)
	}
	return s.BlockTiles <= kernels.BatchChainBlockTiles && ch.addStage(s, ch.blocks-int(s.CopyBlocks), int(s.CopyBlocks), int(s.Streams*s.Split), int(s.Matrices[0].Rows))
}
