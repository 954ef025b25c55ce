package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// usualFewestChained is the number of launches that a chain must replace to repay its start.
const usualFewestChained = 3

// mostChainedTokens is the largest step that chains make quicker. With more, activations leave the weights too little shared memory.
const mostChainedTokens = 6

// A chainer replaces runs of a few tokens' products, and the sums between them, by launches of kernels/gemv_chain.cu and
// kernels/gemv_chain_batch.cu.
type chainer struct {
	backend *Backend
	// These are the most of a launch. No blocks mean that there are no chains.
	blocks, mostTokens            int
	sharedBytes, batchSharedBytes int
	// batches says for each size of a step that a chain takes some experts. Chains without them make a batch slower.
	batches [mostChainedTokens + 1]bool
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
	ch := chainer{
		backend: b, mostTokens: min(c.limits.Tokens, mostChainedTokens),
		sharedBytes: b.modules.SharedBytes(kernels.ID(kernels.GEMVChain)), batchSharedBytes: b.modules.SharedBytes(kernels.ID(kernels.GEMVChainBatch)),
	}
	ch.mail = c.memory.Reserve(2 * mailBytes(ch.mostTokens))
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

// links says that a step of so many tokens may have chains.
func (c *chainer) links(tokens int) bool {
	return c.blocks > 0 && (tokens == 1 || tokens <= c.mostTokens && c.batches[tokens])
}

// firstMailBytes returns how much of the mail a step must clear for its first chain.
func (c *chainer) firstMailBytes(tokens int) int {
	return int(kernels.Flag(c.links(tokens))) * mailBytes(tokens)
}

// link returns a step's records with their chains. With byOp each operation has a launch of its own, which gives the same bits.
func (c *chainer) link(records []launch.Record, tokens int, byOp bool) []launch.Record {
	if c.made.Reset(); !c.links(tokens) {
		return records
	}
	kept := records[:0]
	for i := 0; i < len(records); {
		early := c.besideAttention(kept, records[i].Op)
		whole := c.longest(records[i:], len(records)-i, early, tokens)
		if whole.replaced() < cmp.Or(c.backend.fewestChained, usualFewestChained) {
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
				part = c.longest(records[i:], n, early, tokens)
			}
			if part.records > 0 {
				if !byOp {
					part.follow(kept, r.Op)
				}
				c.made.Op = r.Op
				r = *part.lower(&c.made)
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
	return c.mail.Plus(chain % 2 * mailBytes(c.mostTokens))
}

// longest returns the next chain, of up to so many of the first records of a step of so many tokens.
func (c *chainer) longest(records []launch.Record, most int, early earlyStart, tokens int) chain {
	ch := chain{blocks: c.blocks, early: early, mailWords: mailLineWords}
	ch.args.Mail, ch.args.SpentMail = c.half(len(c.made.Records)), c.half(len(c.made.Records)+1)
	ch.args.MailBytes = int32(mailBytes(tokens))
	for ch.records < most && c.blocks > 0 {
		longer := ch
		if !longer.add(records[ch.records:]) || !longer.fit(c.sharedBytes, c.batchSharedBytes) {
			break
		}
		ch = longer
	}
	return ch
}
