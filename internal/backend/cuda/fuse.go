package cuda

import (
	"cmp"

	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// A fuser shortens a step's list of records.
type fuser struct {
	multiprocessors int
	// made holds the arguments of new launches.
	made launch.List
}

// fuse has kernels take on the work of small neighbours, each of whose launches would cost a decode step about 2 µs. It changes
// no bit of a result or of a message, so ranks need not agree on it. With byOp, every operation must leave its results in its buffers.
func (f *fuser) fuse(records []launch.Record, byOp bool) []launch.Record {
	f.made.Reset()
	kept := records[:0]
	for i := range records {
		copyBesideScoring(records[i:])
		r, last := &records[i], kept[max(len(kept)-1, 0):]
		if sendQueriesWithProposals(records[i:]) || indexWhileAbsorbing(last, records[i:]) || f.scoreWhileAbsorbing(last, records[i:]) {
			continue
		}
		sendPartAsMade(last, records[i:])
		f.absorbBesideChain(kept, records[i:], byOp)
		kept = append(kept, *r)
	}
	return kept
}

// argsAt returns the arguments of a record, if it launches the kernel, and else nil.
func argsAt[Args any](records []launch.Record, index int, k kernels.Kernel[Args]) *Args {
	if index >= len(records) || records[index].Kind != launch.Kernel || records[index].Kernel != kernels.ID(k) {
		return nil
	}
	return launch.ArgsOf[Args](&records[index])
}

func gemvAt(records []launch.Record) *kernels.ProductArgs {
	return cmp.Or(argsAt(records, 0, kernels.GEMV), argsAt(records, 0, kernels.GEMVGeneral))
}

func chainAt(records []launch.Record, index int) *kernels.ChainArgs {
	return cmp.Or(argsAt(records, index, kernels.GEMVChain), argsAt(records, index, kernels.GEMVChainBatch), argsAt(records, index, kernels.GEMVChainBatchOrdered))
}

// In these, last has the latest record that is kept, and next those from the current one on. True says that the current one can go.

func sendQueriesWithProposals(next []launch.Record) bool {
	const proposal = 3 // after cache_index and the scoring
	queries := argsAt(next, 0, kernels.BroadcastRows)
	if queries == nil || argsAt(next, 1, kernels.CacheIndex) == nil {
		return false
	}
	if heads := argsAt(next, proposal, kernels.ProposeHeads); heads != nil {
		heads.Proposing.Queries, next[proposal].Grid.X = *queries, next[proposal].Grid.X+int(queries.Count)
		return true
	}
	proposing := argsAt(next, proposal, kernels.ProposePositions)
	if proposing == nil || next[proposal].Grid.X != int(queries.Count) {
		return false
	}
	proposing.Queries, next[proposal].Grid.Z = *queries, 2
	return true
}

// copyBesideScoring moves a prompt's copy of its queries from the second stream to after the scoring, which then has its multiprocessors first.
func copyBesideScoring(next []launch.Record) {
	const scoring = 3 // after the second stream's event and cache_index
	if argsAt(next, 0, kernels.BroadcastBeside) == nil || argsAt(next, scoring, kernels.ScorePromptPositions) == nil {
		return
	}
	moved := next[0]
	moved.Op, moved.OnCopyStream, moved.NoPDL = next[scoring].Op, false, false
	copy(next, next[1:scoring+1])
	next[scoring] = moved
}

func indexWhileAbsorbing(last, next []launch.Record) bool {
	absorb, rows := takingCacheRows(last), argsAt(next, 0, kernels.CacheIndex)
	if absorb == nil || rows == nil || absorb.FirstExtra == 0 || absorb.Index.Jobs > 0 || last[0].Op != next[0].Op+1 {
		return false
	}
	addCacheRows(&last[0], &absorb.Latent, rows)
	return true
}

// sendPartAsMade keeps both launches, but the second need not wait for the end of the first.
func sendPartAsMade(last, next []launch.Record) {
	polling, product := argsAt(next, 0, kernels.PollingAllReduce), cmp.Or(gemvAt(last), argsAt(last, 0, kernels.GEMMCluster))
	if polling == nil {
		return
	}
	if partial := argsAt(last, 0, kernels.AddPartialProducts); partial != nil {
		product = &partial.Product
	}
	if combination := argsAt(last, 0, kernels.CombineExperts); combination != nil && combination.Sink.Sets(polling.Part) {
		combination.Sum, polling.Sent = polling.Sum, 1
	}
	if mixture := argsAt(last, 0, kernels.GEMVMixture); mixture != nil && mixture.Sink.Sets(polling.Part) {
		mixture.Sum, polling.Sent = polling.Sum, 1
	}
	// Some of a product's blocks may still be reading when the sum of others' columns is written.
	if product != nil && product.Segments[0].Sink.Sets(polling.Part) && product.In.Staged != polling.Sink.Staged {
		product.Sum, polling.Sent = polling.Sum, 1
	}
}
