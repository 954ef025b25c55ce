// Package cpu runs programs on the processor's cores, straight from the mapped weights.
//
// Each operation is cut into tasks for a pool of spinning workers. The arithmetic is behind one small interface,
// with a portable form in Go and vector forms in generated assembly. On any one path a token's result is the same,
// bit for bit, whatever the batch, the chunk and the number of threads: no sum's order depends on them.
package cpu

//go:generate go run -C _asm .

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"github.com/lucid/lucid/internal/blame"
	"github.com/lucid/lucid/internal/device"
)

// A Path is a set of kernels for one instruction set.
type Path string

// The paths, slowest first.
const (
	Portable Path = "portable"
	AVX2     Path = "avx2"
	AVX512   Path = "avx512-vnni"
	NEON     Path = "neon"
)

// Paths returns the paths that this build can run on this processor, slowest first.
func Paths() []Path { return append([]Path{Portable}, vectorPaths()...) }

// PathVariable names the environment variable with which a user chooses a slower path than the processor allows.
const PathVariable = "LUCID_CPU_KERNELS"

// DefaultPath returns the path that [PathVariable] names, which may be none of [Paths], or else the fastest.
func DefaultPath() Path {
	paths := Paths()
	return cmp.Or(Path(os.Getenv(PathVariable)), paths[len(paths)-1])
}

// maxThreads is above any machine's core count, and stops a mistyped number from taking all memory for scratch.
const maxThreads = 1024

// Options configure a [Backend].
type Options struct {
	// Threads is the number of threads that run a step. Zero means [DefaultThreads].
	Threads int
	// Path forces a set of kernels. Empty means [DefaultPath].
	Path Path
	// Ranks is the number of back ends, this one included, that divide those threads and the memory between them. Each
	// has at least one thread. Zero means 1.
	Ranks int
	// Node, if set, is where the threads stay, and where a copy of the weights takes the place of their mapping.
	Node *Node
	// Log hears of whatever slows the back end down. It may be nil.
	Log *slog.Logger
}

// A Backend is the [device.Backend] of the processor. Each of its executors has threads of its own.
type Backend struct {
	threads int
	ranks   int
	path    Path
	node    *Node
	log     *slog.Logger
}

// New returns a back end, or says why the options cannot be met.
func New(options Options) (*Backend, error) {
	if options.Threads < 0 || options.Threads > maxThreads {
		return nil, fmt.Errorf("cpu: %d threads are asked for: give 1 to %d, or 0 for one on each core", options.Threads, maxThreads)
	}
	if options.Threads == 0 {
		options.Threads = DefaultThreads()
	}
	path, ranks := cmp.Or(options.Path, DefaultPath()), max(options.Ranks, 1)
	if !slices.Contains(Paths(), path) {
		return nil, fmt.Errorf("cpu: this processor and build cannot run the %q kernels: choose one of %q, or unset %s", path, Paths(), PathVariable)
	}
	log := cmp.Or(options.Log, slog.New(slog.DiscardHandler))
	return &Backend{threads: max(options.Threads/ranks, 1), ranks: ranks, path: path, node: options.Node, log: log}, nil
}

// Name implements [device.Backend].
func (b *Backend) Name() string {
	if b.threads == 1 {
		return fmt.Sprintf("cpu: %s, 1 thread", b.path)
	}
	return fmt.Sprintf("cpu: %s, %d threads", b.path, b.threads)
}

// Compile implements [device.Backend].
func (b *Backend) Compile(program *device.Program, options device.Options) (device.Executor, error) {
	if options.FP8Cache {
		return nil, blame.Settingsf("cpu: the fp8 cache needs a GPU: leave out --kv-cache-dtype")
	}
	available := availableMemory() / int64(b.ranks)
	if b.node != nil {
		available = min(available, b.node.Memory)
	}
	e, err := b.compile(program, options, available)
	if err != nil {
		return nil, fmt.Errorf("cpu: %w", err)
	}
	return e, nil
}

// Close implements [device.Backend]. The back end itself holds nothing.
func (b *Backend) Close() error { return nil }
