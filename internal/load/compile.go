package load

import (
	"cmp"
	"errors"

	"github.com/lucid/lucid/internal/blame"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/model"
)

// The values of [Options.Device].
const (
	Auto = "auto" // a GPU if there is one, else the CPU
	CPU  = "cpu"
	CUDA = "cuda"
)

// mostSequences bounds [Options.MaxSequences], each of which takes a row of logits.
const mostSequences = 4096

// defaultShare is the part of a device's memory that a model takes unless [Options.MemoryShare] says.
const defaultShare = 0.9

// A Compiled model is on its device. It must be closed before its checkpoint.
type Compiled struct {
	Backend  device.Backend
	Executor device.Executor
	// Config has the executor's limits, and the way of driving it that suits the device.
	Config engine.Config
	// Offloaded says that the processor computes some of a GPU's experts.
	Offloaded bool
}

// Compile chooses a back end, places the model's weights and sizes the cache.
func Compile(m *model.Model, options Options) (*Compiled, error) {
	if err := options.Validate(); err != nil {
		return nil, blame.Settingsf("%w", err)
	}
	if err := checkContext(m, options); err != nil {
		return nil, err
	}
	if options.Cluster != nil {
		return options.Cluster.compile(m, options)
	}
	return compileRanks(m, withOverflow(m, options), nil)
}

// compileRanks is [Compile] for the ranks that this process drives, one for each of groups. With nil they are all here.
func compileRanks(m *model.Model, options Options, groups []device.Group) (*Compiled, error) {
	backend, config, err := openBackend(m, options, groups)
	if err != nil {
		return nil, err
	}
	compiled, err := compileOn(backend, config, m, options)
	if err != nil {
		return nil, errors.Join(err, backend.Close())
	}
	return compiled, nil
}

func checkContext(m *model.Model, options Options) error {
	if options.Context > m.Config.ContextLength {
		return blame.Settingsf("a context of %d tokens is longer than the %d that the model was made for; "+
			"ask for less, or raise its limit with --override-kv %s.context_length=%[1]d",
			options.Context, m.Config.ContextLength, m.Config.Architecture)
	}
	return nil
}

// deviceOptions applies the user's choices to a device's default limits.
func deviceOptions(m *model.Model, options Options, limits device.Limits) device.Options {
	limits.Context = cmp.Or(options.Context, m.Config.ContextLength)
	limits.Sequences = cmp.Or(options.MaxSequences, limits.Sequences)
	limits.Tokens, limits.Outputs = max(limits.Tokens, limits.Sequences), max(limits.Outputs, limits.Sequences)
	var offload *device.Offload
	if options.offloads() {
		offload = &device.Offload{All: options.CPUMoE, WholeContext: options.Context != 0, Threads: options.Threads}
	}
	return device.Options{
		Offload: offload, Limits: limits, MaxPages: options.MaxPages, MemoryShare: cmp.Or(options.MemoryShare, defaultShare),
		Deterministic: options.Deterministic, FP8Cache: options.FP8Cache,
		Progress: func(done, total int64) { options.progress("loading weights", done, total) },
	}
}

func compileOn(backend device.Backend, config engine.Config, m *model.Model, options Options) (*Compiled, error) {
	dropUnpaidDrafts(m, config, options)
	compile := deviceOptions(m, options, config.Limits)
	config.Program, config.Vocabulary, config.Limits = m.Program, m.Program.Vocabulary, compile.Limits
	limits := &config.Limits
	executor, err := backend.Compile(m.Program, compile)
	if err != nil {
		return nil, err
	}
	capacity := executor.Pages() * device.PageSize
	if capacity < limits.Context && (options.MaxPages == 0 || executor.Pages() < options.MaxPages) {
		if options.Context != 0 || capacity == 0 {
			return nil, errors.Join(blame.Settingsf("a context of %d tokens does not fit: the memory left for the cache holds %d; "+
				"lower --ctx, or raise --gpu-memory-utilization", limits.Context, capacity), executor.Close())
		}
		options.log().Warn("the model's whole context does not fit in memory, so it is lowered", "from", limits.Context, "to", capacity)
		limits.Context = capacity
	}
	options.log().Info("device", "name", backend.Name(), "context", limits.Context, "sequences", limits.Sequences, "cache_tokens", capacity)
	configureDrafts(&config, executor, options)
	return &Compiled{Backend: backend, Executor: executor, Config: config, Offloaded: options.offloads()}, nil
}

// Close releases the device.
func (c *Compiled) Close() error { return errors.Join(c.Executor.Close(), c.Backend.Close()) }
