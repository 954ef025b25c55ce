package assemble

import (
	"slices"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cpu/host"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/engine/kvcache"
	"github.com/lucid/lucid/internal/program"
)

const (
	// contextSnapshots are those that one conversation needs: at its latest prompt's end, at its answer's, and before its tool calls.
	contextSnapshots = 3
	// usualContext is the length of the contexts for which the tier in RAM is divided between pages and snapshots.
	usualContext = 32 << 10
	// mostHostSlots bounds the time of a search through the snapshots.
	mostHostSlots = 1024
	// mostAutoPages bounds the tier in RAM of a model with small pages, whose index would slow the start.
	mostAutoPages = 1 << 18
)

// rollback returns the [backend.Limits.Rollback] that the engine needs for a program.
func (o *Options) rollback(prog *program.Program) int {
	if !prog.HasSlots() {
		return 0
	}
	return (&engine.Config{Program: prog, Drafts: o.drafts()}).RollbackNeeded()
}

// slotsIn returns the slots of a rank that has so much room for its cache: a third of that, or what the sequences could use if that
// is less. There are always enough for the sequences that the user asked for, and for one conversation's snapshots.
func (o *Options) slotsIn(room int64, slotBytes, sequences int) int {
	most := (1 + contextSnapshots) * (sequences + 1)
	return max(int(min(room/3/int64(max(slotBytes, 1)), int64(most))), max(o.MaxSequences, 1)+contextSnapshots)
}

// sequencesIn returns the requests that may run at once with so many slots. Unless the user has said, a third is left to snapshots.
func (o *Options) sequencesIn(slots, sequences int) int {
	if slots == 0 || o.MaxSequences > 0 {
		return sequences
	}
	return min(sequences, slots-max(slots/3, contextSnapshots))
}

// deviceSlots returns the number of slots for a program's first rank, than which no other has more state.
func deviceSlots(whole, first *program.Program, options Options, traits backend.Traits, compile backend.Options) (int, error) {
	if !whole.HasSlots() {
		return 0, nil
	}
	// On the CPU, weights that do not fit are read from their files, and leave the cache an eighth.
	usable := int64(compile.MemoryShare * float64(min(host.AvailableMemory(), 1<<60)))
	room := max(usable-whole.MatrixBytes(), usable/8) / int64(traits.Ranks)
	if traits.Kind == backend.CUDA {
		gpus, err := GPUs()
		if err != nil {
			return 0, err
		}
		rank, err := planRank(first, compile, slices.Min(options.usedOf(gpus)))
		if err != nil {
			return 0, err
		}
		room = int64(rank.room())
	}
	return options.slotsIn(room, first.SlotLayout(compile.Rollback).Bytes, compile.Sequences), nil
}

// divideRAM shares the bytes of the tier in RAM between pages and slots, whose sizes are over all ranks, so that both run out at about the
// same number of contexts.
func (o *Options) divideRAM(bytes int64, pageBytes, slotBytes, context int) (pages, slots int) {
	if slotBytes > 0 {
		const snapshots = contextSnapshots + 1 // and one at an interval
		contextBytes := snapshots*slotBytes + program.PagesFor(min(context, usualContext))*pageBytes
		slots = int(min(float64(bytes)*snapshots/float64(contextBytes), mostHostSlots))
	}
	if pageBytes > 0 {
		pages = int((bytes - int64(slots)*int64(slotBytes)) / int64(pageBytes))
	}
	if o.CacheRAM == AutoCacheRAM {
		pages = min(pages, mostAutoPages)
	}
	return pages, slots
}

// stagingSlots returns the slots that the tier on disk adds to the host's pool, for the snapshots that it reads and writes at once.
func (o *Options) stagingSlots(prog *program.Program) int {
	if o.CacheDir == "" || !prog.HasSlots() {
		return 0
	}
	return kvcache.MostSnapshotReads + 1
}
