package tokenizer

import (
	"math"
	"math/bits"
	"slices"
)

// noMerge is the rank of a pair that does not merge.
const noMerge int32 = math.MaxInt32

// mergeTable finds the rank of a pair of tokens. It is the inner loop of encoding, so it is a flat table with open
// addressing, where a Go map would take twice as long to fill and to search.
type mergeTable struct {
	bytes   [256]int32 // The token of each byte, or none.
	slots   []mergeSlot
	shift   int
	results []int32 // The token that each rank makes.
}

type mergeSlot struct{ left, right, rank int32 }

func newMergeTable(merges int) mergeTable {
	size := bits.Len(uint(2*merges + 1))
	table := mergeTable{slots: make([]mergeSlot, 1<<size), shift: 64 - size, results: make([]int32, 0, merges)}
	for i := range table.slots {
		table.slots[i].rank = noMerge
	}
	return table
}

// add gives a pair the next rank. If it is listed twice the later rank holds, as in Hugging Face's tokenizers.
func (m *mergeTable) add(left, right, result int32) {
	*m.slot(left, right) = mergeSlot{left, right, int32(len(m.results))}
	m.results = append(m.results, result)
}

func (m *mergeTable) rank(left, right int32) int32 { return m.slot(left, right).rank }

// slot returns the slot of a pair, or the free one where it belongs.
func (m *mergeTable) slot(left, right int32) *mergeSlot {
	at := int((uint64(left)<<32 | uint64(right)) * 0x9E3779B97F4A7C15 >> m.shift)
	for {
		slot := &m.slots[at]
		if slot.rank == noMerge || slot.left == left && slot.right == right {
			return slot
		}
		at = (at + 1) & (len(m.slots) - 1)
	}
}

// merger applies BPE to a piece: it merges the pair of lowest rank, leftmost first, until none is left.
// It keeps its buffers from one piece to the next.
type merger struct {
	ranks []int32
	nodes []node
	queue mergeQueue
}

// maxShortPiece is about where a queue begins to beat searching all pairs for each merge.
const maxShortPiece = 128

func (m *merger) appendTokens(ids []int32, table *mergeTable, piece string) []int32 {
	start := len(ids)
	ids = slices.Grow(ids, len(piece))
	for i := range len(piece) {
		// SmolLM2 has no token for a few control characters. They are left out, as they were in training.
		if id := table.bytes[piece[i]]; id != none {
			ids = append(ids, id)
		}
	}
	if len(ids)-start <= maxShortPiece {
		return ids[:start+m.mergeShort(table, ids[start:])]
	}
	return ids[:start+m.mergeLong(table, ids[start:])]
}

// mergeShort merges tokens in place, in quadratic time, and returns how many are left.
func (m *merger) mergeShort(table *mergeTable, tokens []int32) int {
	ranks := m.ranks[:0]
	for i := 1; i < len(tokens); i++ {
		ranks = append(ranks, table.rank(tokens[i-1], tokens[i]))
	}
	m.ranks = ranks
	for {
		at, best := 0, noMerge
		for i, rank := range ranks {
			if rank < best {
				at, best = i, rank
			}
		}
		if best == noMerge {
			return len(tokens)
		}
		tokens = append(tokens[:at], tokens[at+1:]...)
		ranks = append(ranks[:at], ranks[at+1:]...)
		tokens[at] = table.results[best]
		if at > 0 {
			ranks[at-1] = table.rank(tokens[at-1], tokens[at])
		}
		if at < len(ranks) {
			ranks[at] = table.rank(tokens[at], tokens[at+1])
		}
	}
}

// node is a token in a linked list, at the position of its first byte.
type node struct {
	token, previous, next int32
	rank                  int32 // Of the pair that starts here.
}

// mergeLong merges tokens in place, in linear time, and returns how many are left.
func (m *merger) mergeLong(table *mergeTable, tokens []int32) int {
	nodes := slices.Grow(m.nodes[:0], len(tokens))
	for i, token := range tokens {
		nodes = append(nodes, node{token: token, previous: int32(i - 1), next: int32(i + 1)})
	}
	m.nodes = nodes
	end := int32(len(nodes))
	offer := func(at int32) {
		n := &nodes[at]
		if n.rank = noMerge; n.next < end {
			n.rank = table.rank(n.token, nodes[n.next].token)
		}
		if n.rank != noMerge {
			m.queue.push(n.rank, at)
		}
	}
	for at := range end {
		offer(at)
	}
	for !m.queue.empty() {
		rank, at := m.queue.pop()
		left := &nodes[at]
		if left.rank != rank { // One of the pair has since merged with its other neighbour.
			continue
		}
		right := &nodes[left.next]
		left.token, left.next, right.rank = table.results[rank], right.next, noMerge
		if left.next < end {
			nodes[left.next].previous = at
		}
		if left.previous >= 0 {
			offer(left.previous)
		}
		offer(at)
	}
	count := 0
	for at := int32(0); at < end; at = nodes[at].next {
		tokens[count] = nodes[at].token
		count++
	}
	return count
}
