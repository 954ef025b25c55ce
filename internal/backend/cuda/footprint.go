package cuda

import (
	"cmp"
	"log/slog"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// Memory is what a program takes on a GPU, in bytes.
type Memory struct {
	Weights, Scratch int
	PageBytes        int // of each page of the cache
	// InRAM is the size of the offloaded experts, of which ResidentShare are on the GPU too, among Weights.
	InRAM         int
	ResidentShare float64
}

// headroom is left free on the GPU, since the driver takes more for graphs and kernels' stacks as it goes.
const headroom = 512 << 20

// Overhead is the memory that the driver takes, as on an H100, and what is left free for it.
const Overhead = 640<<20 + headroom

// absentH100 can compile a program and lower its steps, but not run them.
func absentH100() *Backend {
	return &Backend{multiprocessors: 132, modules: kernels.NewModules(90, 227<<10), log: slog.New(slog.DiscardHandler)}
}

// Footprint returns what [Backend.Compile] would take if it could use room bytes, or why it would refuse the program. It
// needs no GPU, and reads no matrix. The cache gets what the weights and the scratch leave.
func Footprint(prog *program.Program, options backend.Options, room int) (Memory, error) {
	b := absentH100()
	least, err := footprint(b, prog, options, 0)
	if err != nil {
		return least, err
	}
	return divide(b, prog, options, least, room)
}

func footprint(b *Backend, prog *program.Program, options backend.Options, residentShare float64) (Memory, error) {
	if err := prog.Check(); err != nil {
		return Memory{}, err
	}
	c := newCompiler(b, nil, prog, options)
	c.residentShare = residentShare
	c.compileOps()
	memory := Memory{Weights: c.weightBytes, Scratch: c.memory.Taken, PageBytes: c.cache.layout.Bytes, ResidentShare: residentShare}
	if c.offload != nil {
		memory.InRAM = c.offload.Bytes()
	}
	return memory, c.stream.Err
}

// slotsBytes returns the size of all the slots on the GPU.
func slotsBytes(prog *program.Program, options backend.Options) int {
	return options.SlotsFor(prog) * prog.SlotLayout(options.Rollback).Bytes
}

// divide shares what the least footprint leaves of room between the cache and offloaded experts.
func divide(b *Backend, prog *program.Program, options backend.Options, least Memory, room int) (Memory, error) {
	if least.InRAM == 0 || options.Offload.All {
		return least, nil
	}
	left := room - least.Weights - least.Scratch - slotsBytes(prog, options)
	cache := cmp.Or(options.MaxPages, program.PagesFor(options.Context)) * least.PageBytes
	if !options.Offload.WholeContext {
		cache = min(cache, left/3)
	}
	// Packing can pad the experts, so the share is taken of their size on the GPU.
	most, err := footprint(b, prog, options, 1)
	if err != nil {
		return most, err
	}
	share := cmp.Or(b.residentShare, float64(left-cache)/float64(most.Weights-least.Weights))
	return footprint(b, prog, options, min(max(share, 0), 1))
}
