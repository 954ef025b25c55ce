package cpu

import (
	"math"

	"github.com/lucid/lucid/internal/device"
)

// A token's positions are cut into segments, which are attended to apart and then merged in order. The cut depends
// on their number alone, so the result is the same whether one thread takes all the segments or many share them.
const (
	minSegment  = 2 * device.PageSize
	maxSegments = 16
	// splitTokens is the most tokens whose segments are shared out. More than that keep the threads busy as they are.
	splitTokens = 8
	// maxHeads is the most heads in a task, and fewHeads the number where tasks are short.
	maxHeads, fewHeads = 66, 6
)

func segmentSize(positions int) int {
	return max(minSegment, roundUp(ceilDiv(positions, maxSegments), device.PageSize))
}

type attentionScratch struct {
	queries []float32 // for each token of a chunk and each head; the head's result then takes its place
	parts   attended  // for each token, segment and head
}

// attended holds, for some heads, a running softmax and the weighted sum of values that goes with it.
type attended struct {
	heads []softmax
	sums  []float32
}

func (a attended) slice(first, count, width int) attended {
	return attended{a.heads[first:][:count], a.sums[first*width:][:count*width]}
}

// An attention works on a chunk of at most blockTokens tokens, which bounds its scratch. Queries come scaled,
// rotated and padded.
type attention struct {
	*executor
	keys, values []shelf // for each key head
	heads        int
	width        int // of a value, padded
	sparse       bool

	first, count int // the chunk's rows
	taskHeads    int
	headTasks    int // for each key head
	segments     int // the most that a token of the chunk has

	whole, part, merge job
}

func (c *compiler) newAttention(keys, values []shelf, heads, valueWidth int, sparse bool) *attention {
	a := &attention{executor: c.executor, keys: keys, values: values, heads: heads, width: roundUp(valueWidth, widest), sparse: sparse}
	a.whole, a.part, a.merge = a.wholeTask, a.partTask, a.mergeTask
	room := func(state *attended, heads int) {
		need(&c.arena, &state.heads, heads)
		need(&c.arena, &state.sums, heads*a.width)
	}
	need(&c.arena, &c.attention.queries, min(c.maxRows, blockTokens)*heads*keys[0].width)
	room(&c.attention.parts, min(c.maxRows, splitTokens)*maxSegments*heads)
	for _, w := range c.workers {
		room(&w.whole, min(heads, maxHeads))
		room(&w.part, min(heads, maxHeads))
		if sparse {
			need(&c.arena, &w.gathered, blockRows*keys[0].rowBytes())
		}
	}
	return a
}

// query returns the place of a head's query, and of the heads after it, for a token of the chunk.
func (a *attention) query(token, head int) []float32 {
	return a.attention.queries[(token*a.heads+head)*a.keys[0].width:]
}

// chunks calls do with the chunk set to each part of the step's rows.
func (a *attention) chunks(do func()) {
	for i := range ceilDiv(a.rows, blockTokens) {
		tokens, first := tokenBlock(a.counting[:a.rows], i)
		a.first, a.count = first, len(tokens)
		do()
	}
}

// positions returns how many positions a token of the chunk attends to, and which, unless they are all.
func (a *attention) positions(token int) (count int, selected []int32) {
	count = a.tokens[a.first+token].position + 1
	if a.sparse && count > a.selection.topK {
		return a.selection.topK, a.selection.row(a.first + token)
	}
	return count, nil
}

// run replaces the chunk's queries with their results.
func (a *attention) run() {
	a.segments = 1
	if a.count <= splitTokens && len(a.workers) > 1 {
		for token := range a.count {
			count, _ := a.positions(token)
			a.segments = max(a.segments, ceilDiv(count, segmentSize(count)))
		}
	}
	a.taskHeads = maxHeads
	if len(a.workers) > 1 && a.count*len(a.keys)*a.segments < 4*len(a.workers) {
		a.taskHeads = fewHeads
	}
	a.headTasks = ceilDiv(a.heads/len(a.keys), a.taskHeads)
	units := a.count * len(a.keys) * a.headTasks
	if a.segments == 1 {
		a.pool.run(units, a.whole)
		return
	}
	a.pool.run(units*a.segments, a.part)
	a.pool.run(units, a.merge)
}

// A unit is some heads of one token that read the same keys.
type unit struct{ token, keyHead, head, heads int }

func (a *attention) unit(index int) unit {
	share := a.heads / len(a.keys)
	within, keyHead := index%a.headTasks*a.taskHeads, index/a.headTasks%len(a.keys)
	return unit{token: index / a.headTasks / len(a.keys), keyHead: keyHead, head: keyHead*share + within, heads: min(a.taskHeads, share-within)}
}

func (a *attention) wholeTask(w *worker, task int) {
	u := a.unit(task)
	whole, part := w.whole.slice(0, u.heads, a.width), w.part.slice(0, u.heads, a.width)
	a.attend(w, u, 0, whole)
	for segment := 1; a.attend(w, u, segment, part); segment++ {
		a.absorb(whole, part)
	}
	a.finish(u, whole)
}

func (a *attention) sharedPart(u unit, segment int) attended {
	return a.attention.parts.slice((u.token*a.segments+segment)*a.heads+u.head, u.heads, a.width)
}

func (a *attention) partTask(w *worker, task int) {
	units := a.count * len(a.keys) * a.headTasks
	u, segment := a.unit(task%units), task/units
	a.attend(w, u, segment, a.sharedPart(u, segment))
}

func (a *attention) mergeTask(_ *worker, task int) {
	u := a.unit(task)
	count, _ := a.positions(u.token)
	whole := a.sharedPart(u, 0)
	for segment := 1; segment*segmentSize(count) < count; segment++ {
		a.absorb(whole, a.sharedPart(u, segment))
	}
	a.finish(u, whole)
}

// attend fills state from one segment, and reports whether the token has that segment.
func (a *attention) attend(w *worker, u unit, segment int, state attended) bool {
	count, selected := a.positions(u.token)
	start := segment * segmentSize(count)
	end := min(start+segmentSize(count), count)
	if start >= end {
		return false
	}
	clear(state.sums)
	for h := range state.heads {
		state.heads[h] = softmax{peak: -math.MaxFloat32}
	}
	t, keys, values := &a.tokens[a.first+u.token], a.keys[u.keyHead], a.values[u.keyHead]
	for at := start; at < end; at += blockRows {
		rows := min(blockRows, end-at)
		keyRows, valueRows := w.gathered, w.gathered // Only latent attention is sparse, and its keys are its values.
		if selected == nil {
			keyRows, valueRows = a.cache.from(keys, t, at), a.cache.from(values, t, at)
		} else {
			for i, position := range selected[at:][:rows] {
				copy(w.gathered[i*keys.rowBytes():], a.cache.from(keys, t, int(position))[:keys.rowBytes()])
			}
		}
		w.block = cachedBlock(keys, keyRows, rows)
		if selected == nil && at+blockRows < count {
			w.block.next = a.cache.from(keys, t, at+blockRows)
		}
		a.kernels.score(&w.product, &w.block, a.query(u.token, u.head), w.sums[:u.heads])
		for h := range u.heads {
			for i := rows; i < blockRows; i++ {
				w.sums[h][i] = float32(math.Inf(-1))
			}
		}
		a.kernels.soften(w.sums, state.heads)
		w.block = cachedBlock(values, valueRows, rows)
		a.kernels.mix(state.sums, a.width, w.sums, state.heads, &w.block)
	}
	return true
}

// absorb merges a later segment into whole.
func (a *attention) absorb(whole, part attended) {
	for h := range whole.heads {
		into, from, sums := &whole.heads[h], part.heads[h], whole.sums[h*a.width:][:a.width]
		weight := float32(1)
		if from.peak > into.peak {
			decay := exp(into.peak - from.peak)
			a.kernels.scale(sums, sums, decay)
			into.peak, into.total = from.peak, into.total*decay
		} else {
			weight = exp(from.peak - into.peak)
		}
		a.kernels.addScaled(sums, part.sums[h*a.width:][:a.width], weight)
		into.total += from.total * weight
	}
}

func (a *attention) finish(u unit, whole attended) {
	for h, head := range whole.heads {
		if a.sparse && a.selection.broken[a.first+u.token] {
			head.total = float32(math.NaN())
		}
		a.kernels.scale(a.query(u.token, u.head+h), whole.sums[h*a.width:][:a.width], 1/head.total)
	}
}
