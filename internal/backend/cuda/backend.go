// Package cuda runs programs on an NVIDIA GPU, from Ampere (sm_80) on.
//
// Compiling a program places its weights, buffers and cache. Each step is then lowered to a list of launch records, which
// is run, kept as a graph, traced or profiled. The records depend on the step's shape. What else differs between steps
// (tokens, page tables, attention's work list, sampling) is read by the kernels from one block of memory, so a decode step
// can be captured as a graph once for each shape and replayed.
package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
)

const oldestCapability = 80

// baselineVariable names the environment variable that, set to 1, keeps a newer GPU to the kernels for sm_80.
const baselineVariable = "LUCID_CUDA_BASELINE"

// ShareVariable names the environment variable that, set to 1, says that several ranks may run on one GPU.
const ShareVariable = "LUCID_CUDA_SHARE"

// A Backend is one GPU.
type Backend struct {
	name            string
	log             *slog.Logger
	multiprocessors int
	driverCUDA      int
	modules         *kernels.Modules

	path    collective.Path
	timeout time.Duration
	// hung is set once a call of the driver has been left behind.
	hung bool

	// tamper lets a test break the direct way to other ranks.
	tamper func(windows []driver.Address)
	// alwaysFuse lets a test have kernels wait for ranks that share their GPU.
	alwaysFuse bool
	// unfused lets a test run steps without [fuse], [slicing] or polled results.
	unfused bool
	// fewestChained lets a test replace usualFewestChained.
	fewestChained int
	// alwaysExpand lets a test give every prompt an [expandedRun].
	alwaysExpand bool
	// mostGraphs lets a test replace usualGraphs.
	mostGraphs int
	// These let a test stream small experts in batches, keep a given share of them on the GPU, and leave them unpinned.
	streamBytes   int
	residentShare float64
	pinRefusal    error
}

// A Device is a GPU that CUDA_VISIBLE_DEVICES leaves visible.
type Device = driver.Device

// ErrNoDriver and ErrNoDevice tell a machine that may have no GPU from one whose driver fails.
var ErrNoDriver, ErrNoDevice = driver.ErrNoDriver, driver.ErrNoDevice

// Devices lists the GPUs by ordinal. Its error says why there is none.
func Devices() ([]Device, error) {
	// Ranks that share a GPU wait for each other, so each needs a hardware queue of its own. The default is 8 in all.
	const queues = "CUDA_DEVICE_MAX_CONNECTIONS"
	if os.Getenv(ShareVariable) == "1" && os.Getenv(queues) == "" {
		if err := os.Setenv(queues, "32"); err != nil {
			return nil, err
		}
	}
	return driver.Devices()
}

// DefaultTimeout is that of [Options.Timeout].
const DefaultTimeout = 15 * time.Second

// Options say how a GPU reaches other ranks.
type Options struct {
	Path collective.Path
	// Timeout bounds a wait for another rank.
	Timeout time.Duration
	// Log is told how ranks reach each other.
	Log *slog.Logger
}

// Open is [OpenDevice] for the first GPU, with the defaults.
func Open() (*Backend, error) { return OpenDevice(0, Options{}) }

// OpenDevice loads the kernels on a GPU. Its error says why that cannot be used. Several ranks may each open the same GPU.
func OpenDevice(ordinal int, options Options) (*Backend, error) {
	devices, err := Devices()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= len(devices) {
		return nil, fmt.Errorf("there is no GPU %d, as the driver sees %d: check CUDA_VISIBLE_DEVICES", ordinal, len(devices))
	}
	d := devices[ordinal]
	if d.Capability < oldestCapability {
		return nil, fmt.Errorf("%s has compute capability %d.%d, and lucid needs 8.0 (Ampere) or later", d.Name, d.Capability/10, d.Capability%10)
	}
	b := &Backend{
		name: d.Name, multiprocessors: d.Multiprocessors, driverCUDA: d.DriverCUDA, modules: kernels.NewModules(d.Capability, d.SharedBytes),
		path: options.Path, timeout: cmp.Or(options.Timeout, DefaultTimeout), log: cmp.Or(options.Log, slog.New(slog.DiscardHandler)),
	}
	if os.Getenv(baselineVariable) == "1" {
		b.name, b.modules.Capability, b.modules.SpillBytes = b.name+", sm_80 kernels", oldestCapability, 0
	}
	if b.modules.Context, err = d.Open(); err != nil {
		return nil, err
	}
	if err := b.modules.Load(); err != nil {
		return nil, errors.Join(fmt.Errorf("loading the kernels on %s: %w", b.name, err), b.Close())
	}
	return b, nil
}

// Name implements [backend.Backend].
func (b *Backend) Name() string { return "cuda: " + b.name }

// Traits implements [backend.Backend].
func (b *Backend) Traits() backend.Traits { return Traits() }

// Traits returns those of any GPU, so that a plan can be made without one.
func Traits() backend.Traits {
	return backend.Traits{
		Kind: backend.CUDA, Ranks: 1, Async: true, OwnMemory: true, Limits: backend.Limits{Tokens: 2048, Sequences: 256, Outputs: 256},
		StepTime: 100 * time.Millisecond,
		// These fit the times of GLM-4.7-Flash's decode steps of 1 to 200 tokens on an H100, whose memory gives
		// 3.0 TB/s where pinned RAM gives 43 GB/s.
		Speed: backend.Speed{ProductsPerByte: 40, OperationBytes: 6e6, HostCopyBytes: 70},
	}
}

// Close implements [backend.Backend].
func (b *Backend) Close() error {
	if b.modules.Context == nil || b.hung {
		return nil
	}
	err := errors.Join(b.modules.Unload(), b.modules.Context.Close())
	b.modules.Context = nil
	return err
}
