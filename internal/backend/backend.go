// Package backend is the contract between a model and the hardware that runs it.
//
// A model describes its forward pass once, as a [program.Program]. A [Backend] compiles that into an [Executor], which
// owns the weights, the scratch memory and the paged cache, and runs one [Batch] at a time. Prefill and decode
// are the same call. Package conformance holds the conformance suite that every back end passes.
package backend

import "github.com/lucid/lucid/internal/program"

// A Backend runs programs on one kind of hardware.
type Backend interface {
	// Name says what runs the program, such as "cuda: NVIDIA H100 80GB HBM3" or "cpu: avx2, 16 threads".
	Name() string
	Traits() Traits
	// Compile places the weights and takes all the memory that steps will need. The program's weights must stay
	// mapped until the executor is closed. A program that the back end cannot run, or that does not fit, is an
	// error that says why and what would help.
	Compile(prog *program.Program, options Options) (Executor, error)
	// Close releases the hardware. Its executors must be closed first.
	Close() error
}

// Limits bound every batch of an executor.
type Limits struct {
	Tokens    int // tokens in a step
	Sequences int // sequences in a step
	Outputs   int // rows of logits in a step; at least Sequences
	Context   int // positions in a sequence
	// Rollback is the most positions by which a run may end past [Sequence.Settled]. Each costs a slot a row of inputs.
	Rollback int
}

// Options are the choices made at compile time.
type Options struct {
	Limits
	// MaxPages caps the cache. Zero means enough for Sequences sequences of Context positions. The cache is
	// smaller where memory is short: see [Executor.Pools].
	MaxPages int
	// HostPages is the size of the pool in the host's memory, to and from which a batch can copy pages.
	HostPages int
	// Slots is the number of slots on the device, for running sequences and for snapshots. Zero means Sequences, if the program has
	// slots. They are taken before the pages. HostSlots is the number in the host's pool.
	Slots, HostSlots int
	// MemoryShare is the part of the device's memory that the executor may take, in (0, 1]. Zero means 0.9.
	MemoryShare float64
	// Deterministic makes a token's results the same to the bit whatever the batch, the chunk and the pages. A back
	// end on which that costs nothing does it unasked.
	Deterministic bool
	// FP8Cache stores attention's latents in 8 bits, in place of 16. A back end or a model that cannot is an error.
	FP8Cache bool
	// Offload, if set, keeps the routed experts in the host's memory. A back end that runs on the host ignores it.
	Offload *Offload
	// Group joins the ranks of a [program.Sum] or a [program.Gather]. All of them compile at the same time, and then run the same
	// batches. Without one a rank runs alone, to be timed: its own messages come back as the others'.
	Group Group
	// Progress, if set, is told how many of the weights' bytes have been placed.
	Progress func(done, total int64)
}

// Offload has the processor compute the routed experts that a GPU has no room for.
type Offload struct {
	All bool // leave none on the GPU
	// WholeContext has the cache hold a whole context, however few experts that leaves room for.
	WholeContext bool
	Threads      int // of all this process's ranks together; 0 is one for each core
}

// MaxInFlight is the number of steps that may be submitted and not yet waited for.
const MaxInFlight = 4

// An Executor runs the steps of one program. One goroutine at a time may use it. After an error from Wait or
// Trace the device is in an unknown state, and only Close may follow.
type Executor interface {
	// Pools returns the size of the cache.
	Pools() Pools
	// Submit queues a step, and keeps no reference to the batch. Steps run in order. A back end may run the step
	// before it returns.
	Submit(batch *Batch) error
	// Wait returns the choices of the oldest step not yet waited for, one for each of its outputs. They are valid
	// until the next call of Submit or Wait.
	Wait() ([]Choice, error)
	// Trace runs one step with the kernels that Submit would use, and calls visit after each operation of its stage, by its
	// index in [program.Program.Ops]. No step may be in flight.
	Trace(batch *Batch, visit func(op int, taps Taps) error) ([]Choice, error)
	// Close waits for the steps in flight and releases the executor's memory.
	Close() error
}

// Taps reads the buffers that the operation which just ran has written, as copies that the caller may keep. There is a
// method for each [program.Kind]. Rows are the batch's tokens, or its outputs once [program.KeepOutputs] has run.
type Taps interface {
	// Values returns a buffer of activations, row after row.
	Values(buffer program.Buffer) []float32
	// Selection returns the positions, or the blocks of them, that are selected for each token, in ascending order.
	Selection(buffer program.Buffer) [][]int32
	// Routing returns each row's experts, best first, and their weights, row after row.
	Routing(buffer program.Buffer) (experts []int32, weights []float32)
}
