package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// mostIdleItems bounds those that complete a pair: one at the end, and one wherever the segments' length changes.
func mostIdleItems(tokens int) int { return tokens/(fewSegments*kernels.PromptTileKeys) + 3 }

// addPairedItems has pairs of blocks take an [expandedRun], whose heads cannot be expanded with a decode step's bits. A pair reads each key
// once, which counts because the card is at its power limit. Both have the same tiles: the shorter one's further keys are all masked, which changes no bit.
func (p *attentionPlan) addPairedItems() {
	first := len(p.items)
	closePair := func() {
		if (len(p.items)-first)%2 != 0 {
			idle := p.items[len(p.items)-1]
			idle.FirstQuery = idle.Tokens * idle.Heads
			p.items = append(p.items, idle)
		}
	}
	for _, run := range slices.Backward(p.runs) {
		if !run.paired {
			continue
		}
		if len(p.items) > first && int(p.items[len(p.items)-1].SegmentKeys) != p.segmentKeys(run.keys) {
			closePair()
		}
		p.addItems(run, 0, run.keys, 0, 1)
	}
	closePair()
	for i := first; i < len(p.items); i += 2 {
		p.items[i+1].EndKey = p.items[i].EndKey
	}
	p.paired = len(p.items) - first
}

// lowerLatentPrompt adds the launches of kernels/attention_latent_prompt.cu.
func (p *attentionPlan) lowerLatentPrompt(l *launch.List, st *step, args kernels.AttentionArgs) {
	lower := func(kernel kernels.Kernel[kernels.AttentionArgs], items, members int) {
		clusters := p.multiprocessors / members
		for ; items > 0; items -= int(args.ItemCount) {
			args.ItemCount = int32(min(items, kernels.LatentPromptItems*members*clusters))
			launch.AddKernel(l, kernel, launch.Grid{
				X: members, Y: min(items/members, clusters), Threads: kernels.LatentPromptThreads, SharedBytes: kernels.LatentPromptSharedBytes, Clustered: members > 1,
			}, &args)
			args.Items = args.Items.Plus(driver.SizeOf[kernels.AttentionItem](int(args.ItemCount)))
		}
	}
	if lower(kernels.AttendLatentPrompt, len(p.items)-p.paired, 1); p.paired == 0 {
		return
	}
	keys := p.stripe.Count(st.expanded.keys)
	launch.AddKernel(l, kernels.ArrangeKeys, launch.Grid{X: kernels.CeilDiv(max(keys, 1), kernels.PromptTileKeys), Threads: 8 * kernels.PromptTileKeys}, &kernels.KeyArrangingArgs{
		Cache: args.Cache, Table: st.tables.Plus(driver.SizeOf[int32](st.expanded.table)), Stripe: args.Stripe, Tiles: p.tiles, Count: int32(keys), RowBytes: args.RowBytes,
	})
	args.Cache = p.tiles
	lower(kernels.AttendLatentInPairs, p.paired, 2)
}
