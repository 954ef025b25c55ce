package cuda

import (
	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// fewestChunked is the shortest run whose delta rule is quicker in chunks, which take three more launches.
const fewestChunked = 2 * kernels.DeltaChunk

// slots hold what a program keeps for each sequence.
type slots struct {
	layout program.SlotLayout
	table  *backend.SlotTable
	data   driver.Address
	// scans says that long runs take kernels/delta_scan.cu, and not kernels/delta_chunks.cu.
	scans bool
	// runs and chunks describe the current step.
	runs   []kernels.Run
	chunks []kernels.Chunk
}

func (c *compiler) layOutSlots() {
	s, limits := &c.slots, c.limits
	if s.layout = c.program.SlotLayout(limits.Rollback); s.layout.Bytes == 0 {
		return
	}
	s.scans = c.options.Deterministic || !chunksSuit(c.program)
	s.runs = make([]kernels.Run, 0, max(limits.Sequences, min(limits.Tokens, maxGraphTokens)))
	// A run replays up to Rollback positions, and may end in a part of a chunk.
	runs := min(limits.Sequences, limits.Tokens/fewestChunked)
	s.chunks = make([]kernels.Chunk, 0, (limits.Tokens+runs*(limits.Rollback+kernels.DeltaChunk-1))/kernels.DeltaChunk)
}

// slotRegion returns one of the current operation's.
func (c *compiler) slotRegion(index int) kernels.SlotRegion {
	r := c.slots.layout.Regions[c.index][index]
	return kernels.SlotRegion{Offset: int32(r.Offset / 4), Rows: int32(r.Rows), Width: int32(r.Width)}
}

func (s *slots) at(slot int32) driver.Address { return s.data.Plus(int(slot) * s.layout.Bytes) }

// plan describes a batch that has been entered in the table. The lists of a replayable step depend only on its shape.
func (s *slots) plan(batch *backend.Batch, replayable bool) {
	if s.layout.Bytes == 0 {
		return
	}
	s.runs, s.chunks = s.runs[:0], s.chunks[:0]
	token := 0
	for i, sequence := range batch.Sequences {
		run := kernels.Run{
			Token: int32(token), Position: int32(sequence.Position), End: int32(sequence.Position + sequence.Count), Slot: sequence.Slot,
			Base: int32(s.table.Base(i)), Settled: int32(sequence.Settled), FirstChunk: int32(len(s.chunks)),
		}
		run.Stepped = run.Base
		if !replayable && !batch.Drafts() && run.Settled-run.Position >= fewestChunked {
			run.Stepped = run.Settled
		}
		for first := run.Base; first < run.Stepped; first += kernels.DeltaChunk {
			s.chunks = append(s.chunks, kernels.Chunk{Run: int32(i), First: first})
		}
		s.runs, token = append(s.runs, run), token+sequence.Count
	}
	if replayable {
		s.runs = padded(s.runs, token)
	}
}

// lowerRestarts clears the slots of the runs that ask for it.
func (s *slots) lowerRestarts(l *launch.List, batch *backend.Batch) {
	for _, sequence := range batch.Sequences {
		if sequence.Restart && s.layout.Bytes > 0 && !batch.Drafts() {
			launch.Add(l, launch.Record{Kind: launch.Clear}, launch.ClearArgs{At: s.at(sequence.Slot), Bytes: s.layout.Bytes})
		}
	}
}
