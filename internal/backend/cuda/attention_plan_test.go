package cuda

import (
	"cmp"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// Every head of every token must meet each of its keys once, and its partial results must be its own.
func TestAttentionPlanCoversEachKeyOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const context = 202752
		groups, ordered := rapid.IntRange(1, 3).Draw(t, "groups"), rapid.Bool().Draw(t, "ordered")
		layout := headLayout{
			groups: groups, heads: groups * rapid.SampledFrom([]int{1, 3, 20, 64, 96}).Draw(t, "heads"), valueSize: 512,
			topK: rapid.SampledFrom([]int{0, 8, 2048}).Draw(t, "topK"), latent: groups == 1 && rapid.Bool().Draw(t, "latent"),
		}
		layout.precedesChain = rapid.Bool().Draw(t, "precedes a chain")
		layout.promptQueries = rapid.SampledFrom([]int{0, 64, 128}).Draw(t, "prompt queries")
		degree := rapid.SampledFrom([]int{1, 3, 8}).Draw(t, "degree")
		layout.stripe = program.Stripe{Index: rapid.IntRange(0, degree-1).Draw(t, "stripe"), Degree: degree}
		var batch backend.Batch
		var keys []int32 // that each token may see
		longest := rapid.SampledFrom([]int{1, 40}).Draw(t, "longest")
		deepest := rapid.SampledFrom([]int{300, 5000, fewKeys, mostTwoPassKeys, context - 40}).Draw(t, "deepest")
		for range rapid.IntRange(1, 12).Draw(t, "sequences") {
			s := backend.Sequence{Count: rapid.IntRange(1, longest).Draw(t, "count"), Position: rapid.IntRange(0, deepest).Draw(t, "position")}
			batch.Sequences = append(batch.Sequences, s)
			for position := s.Position; position < s.Position+s.Count; position++ {
				if keys = append(keys, int32(layout.stripe.Count(position+1))); position >= cmp.Or(layout.topK, context) {
					keys[len(keys)-1] = int32(layout.selectedKeys())
				}
			}
		}
		batch.Tokens = make([]int32, len(keys))
		p := newAttentionPlan(layout, rapid.IntRange(1, 150).Draw(t, "multiprocessors"), backend.Limits{Tokens: len(keys), Context: context}, ordered)
		room := cap(p.items)
		st := &step{shape: shape{sharesKeys: longest > 1, manyKeys: rapid.Bool().Draw(t, "manyKeys")}, replayable: longest == 1}
		for _, s := range batch.Sequences {
			st.tooDeep = st.tooDeep || p.isTooDeep(s.Position+s.Count)
		}
		if first := batch.Sequences[0]; !st.replayable && rapid.Bool().Draw(t, "has a long run") {
			st.expanded = expandedRun{count: first.Count, keys: first.Position + first.Count}
		}
		p.update(&batch, st)
		if len(p.items) > room {
			t.Fatalf("%d items are more than the %d that there is room for", len(p.items), room)
		}

		merges, end, parts := map[int32]kernels.MergeItem{}, int32(0), p.maxParts
		if longest == 1 && p.decodes() {
			parts = p.maxPolledParts
		}
		for _, merge := range slices.DeleteFunc(p.merges, func(m kernels.MergeItem) bool { return m.Parts == 0 }) {
			if merges[merge.Token] = merge; merge.Part < end || int(merge.Part+merge.Parts) > parts {
				t.Fatalf("%+v overlaps the parts up to %d, or passes the %d that there is room for", merge, end, parts)
			}
			end = merge.Part + merge.Parts
		}
		for pair := range slices.Chunk(p.items[len(p.items)-p.paired:], 2) {
			if len(pair) < 2 || pair[0].FirstKey != pair[1].FirstKey || pair[0].EndKey != pair[1].EndKey || pair[0].SegmentKeys != pair[1].SegmentKeys {
				t.Fatalf("%+v are no pair with the same tiles", pair)
			}
		}
		counted := layout.topK > 0 && degree > 1 // The GPU finds the keys' number.
		type progress struct{ key, part int32 }
		reached := make([]progress, len(keys)*layout.heads)
		for _, item := range p.items {
			for i := item.FirstQuery; i < min(item.FirstQuery+int32(p.blockQueries), item.Tokens*item.Heads); i++ {
				token := item.Token + i/item.Heads
				at := &reached[int(token)*layout.heads+int(item.Head+i%item.Heads)]
				if item.FirstKey != at.key || item.Parts > 1 && item.Part+i/item.Heads*item.Parts != merges[token].Part+at.part {
					t.Fatalf("%+v does not continue token %d from %+v", item, token, *at)
				}
				if length := int(item.SegmentKeys); length != p.segmentKeys(int(keys[token])) || ordered && int(item.FirstKey)%length != 0 {
					t.Fatalf("%+v does not keep to the segments of token %d, which has %d keys", item, token, keys[token])
				} else if ordered && kernels.CeilDiv(int(item.EndKey), length) > p.mostSegments(st.tooDeep) {
					t.Fatalf("%+v has too many segments", item)
				} else if tiles := kernels.CeilDiv(int(item.EndKey-item.FirstKey), kernels.TileKeys); p.kernel == twoPasses && !counted && (tiles > p.segmentTiles() || len(p.items) > p.twoPassItems()) {
					t.Fatalf("the weights of %+v, among %d items, have no room", item, len(p.items))
				}
				at.key, at.part = item.EndKey, at.part+1
				if p.decodes() && at.part < item.Parts { // It takes every item.Parts-th tile.
					if at.key = item.FirstKey + kernels.TileKeys; item.EndKey < keys[token] {
						t.Fatalf("%+v ends before the %d keys of token %d", item, keys[token], token)
					}
				} else if ordered && item.Parts > 1 {
					at.part = int32(kernels.CeilDiv(int(item.EndKey), int(item.SegmentKeys)))
				}
			}
		}
		for i, at := range reached {
			if token := i / layout.heads; at.key < keys[token] || at.part != max(merges[int32(token)].Parts, 1) {
				t.Fatalf("token %d has %d keys and %+v, but reached %+v", token, keys[token], merges[int32(token)], at)
			}
		}
	})
}
