package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lucid/lucid/internal/assemble"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/launch"
	"github.com/lucid/lucid/internal/pico/embedded"
	"github.com/lucid/lucid/internal/weights/checkpoint"
)

const modelHelp = `MODEL is a GGUF file, any part of a split set, a folder, or owner/repo[:quant] on Hugging Face.
Without one, lucid uses pico-glm5, a tiny demonstration model that is built in.`

const revisionHelp = "the `branch`, tag or commit of a model on Hugging Face (default main)"

// modelFlags are the flags that say which model to use and how to run it.
type modelFlags struct {
	name    string // MODEL, or -m
	hubName string // -hf
	options assemble.Options
}

// addSourceFlags adds the flags of every command that reads a model.
func (f *modelFlags) addSourceFlags(command *cobra.Command) {
	flags := command.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.name, "model", "m", "", "another way to give `MODEL`")
	flags.StringVar(&f.hubName, "hf-repo", "", "take `owner/repo[:quant]` from Hugging Face, whatever is on disk (also -hf)")
	flags.StringVar(&f.options.Revision, "revision", "", revisionHelp)
	flags.StringVar(&f.options.MTPFile, "model-draft", "", "take the MTP block from this `file`, such as mtp-*.gguf (also -md, --spec-draft-model)")
	flags.StringArrayVar(&f.options.Overrides, "override-kv", nil, "replace a setting of the model, as `KEY=VALUE`; may be repeated")
}

// addFlags adds the flags of every command that runs a model. contextDefault says what leaving out --ctx means.
func (f *modelFlags) addFlags(command *cobra.Command, contextDefault string) {
	f.addSourceFlags(command)
	flags, o := command.Flags(), &f.options
	flags.StringVar(&o.Device, "device", assemble.Auto, "where the model runs: cpu, cuda, or auto for the CPU only where there is no GPU")
	flags.IntVarP(&o.Threads, "threads", "t", 0, "threads on the CPU (default one for each core)")
	flags.IntVar(&o.TensorParallel, "tp", 0,
		"cut the model over this many GPUs, or with --device cpu groups of threads (default one GPU if that holds it, else all that cut it evenly; also --tensor-parallel-size)")
	flags.IntVar(&o.CacheDegree, "dcp", 0,
		"split the cache by position over this many ranks, a divisor of --tp (default up to 8 on NVLink and 4 on PCIe; also --decode-context-parallel-size)")
	flags.VarP((*tokenCount)(&o.Context), "ctx", "c",
		"most tokens in a prompt and its answer (default "+contextDefault+"; also --max-model-len, --ctx-size)")
	flags.IntVar(&o.MaxSequences, "max-num-seqs", 0, "most requests that run at once (serve's default is 256 on a GPU and 16 on the CPU)")
	flags.Var((*tokenCount)(&o.MaxStepTokens), "max-num-batched-tokens", "most tokens in a step (default, and at most, 2048 on a GPU and 512 on the CPU)")
	flags.Float64Var(&o.MemoryShare, "gpu-memory-utilization", 0.9, "share of the device's memory for the weights and the cache")
	flags.Var((*cacheType)(&o.FP8Cache), "kv-cache-dtype", "the cache's `type`: auto for 16 bits, or on a GPU fp8")
	if slices.Contains([]string{"serve", "plan", "bench"}, command.Name()) {
		o.CacheRAM = assemble.AutoCacheRAM
		flags.Var((*ramSize)(&o.CacheRAM), "cache-ram",
			"RAM for contexts that leave the device's cache: MiB, a size such as 64GiB, or auto for half of what is free beside a GPU")
	}
	if slices.Contains([]string{"serve", "plan"}, command.Name()) {
		o.CacheDirSize, o.CacheDirWrites = assemble.DefaultCacheDirSize, assemble.DefaultCacheDirWrites
		flags.StringVar(&o.CacheDir, "cache-dir", "", "a `folder` in which contexts outlive memory and restarts (default none)")
		flags.Var((*diskSize)(&o.CacheDirSize), "cache-dir-size", "most that --cache-dir holds")
		flags.Var((*diskSize)(&o.CacheDirWrites), "cache-dir-writes", "most that is written to --cache-dir in a day")
	}
	// What measures or records the model itself does so without drafts, unless it is asked.
	if slices.Contains([]string{"serve", "run", "plan", "doctor"}, command.Name()) {
		o.Speculate = engine.AutoDrafts
	}
	flags.Var((*draftCount)(&o.Speculate), "speculate",
		"tokens to draft and check in each step, from the MTP block or else the prompt: 0 to 8, or auto for as many as pay")
	addCollectiveFlags(flags, o)
	flags.BoolVar(&o.CPUMoE, "cpu-moe", false, "keep all routed experts in RAM and compute them on the CPU (default those that do not fit on the GPUs)")
	flags.BoolVar(&o.Deterministic, "deterministic", false, "give the same bits alone and in any batch (always so on the CPU)")
	flags.StringVar(&o.ChatTemplate, "chat-template", "", "a Jinja `file` to use in place of the model's chat template")
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		// vLLM takes underscores for hyphens.
		switch name = strings.ReplaceAll(name, "_", "-"); name {
		case "max-model-len", "ctx-size":
			name = "ctx"
		case "tensor-parallel-size":
			name = "tp"
		case "decode-context-parallel-size":
			name = "dcp"
		case "spec-draft-model":
			name = "model-draft"
		}
		return pflag.NormalizedName(name)
	})
}

// expandAliases respells llama.cpp's -hf and -md, and vLLM's -tp and -dcp, which would each be read as several flags. Their
// other such flags get two hyphens, so that a command that lacks -ctk does not read it as -c tk. serve reads its own line.
func expandAliases(args []string) []string {
	args = append([]string{}, args...) // never nil, for which cobra would read the process's own
	for i, arg := range args {
		if arg == "--" || args[0] == "serve" {
			break
		}
		long := map[string]string{"-hf": "--hf-repo", "-md": "--model-draft", "-tp": "--tp", "-dcp": "--dcp"}[arg]
		if long == "" && len(arg) > 2 && arg[1] != '-' && launch.IsForeign(arg) {
			long = "-" + arg
		}
		if long != "" && (i == 0 || !slices.Contains([]string{"-p", "--prompt"}, args[i-1])) {
			args[i] = long
		}
	}
	return args
}

// A tokenCount is a length as vLLM's users write it: 32768, 32K, or 32k for 32,000. 0, -1 and auto leave it unset.
type tokenCount int

func (n *tokenCount) String() string { return strconv.Itoa(int(*n)) }
func (n *tokenCount) Type() string   { return "tokens" }

func (n *tokenCount) Set(text string) error {
	if text == "-1" || text == "auto" {
		*n = 0
		return nil
	}
	digits := strings.TrimRight(text, "kKmM")
	unit := map[string]int{"": 1, "k": 1e3, "K": 1 << 10, "m": 1e6, "M": 1 << 20}[text[len(digits):]]
	count, err := strconv.Atoi(digits)
	if err != nil || unit == 0 || count < 0 || count > math.MaxInt32/unit {
		return errors.New("it must be a number of tokens, such as 32768 or 32K")
	}
	*n = tokenCount(count * unit)
	return nil
}

// A ramSize is [assemble.Options.CacheRAM]. As in llama.cpp a bare number is MiB, and -1 leaves the size to lucid.
type ramSize int64

func (n *ramSize) Type() string { return "size" }

func (n *ramSize) String() string {
	if *n == assemble.AutoCacheRAM {
		return "auto"
	}
	return strconv.FormatFloat(float64(*n)/(1<<20), 'f', -1, 64)
}

func (n *ramSize) Set(text string) error {
	if text == "-1" || text == "auto" {
		*n = assemble.AutoCacheRAM
		return nil
	}
	if strings.TrimRight(text, "0123456789. ") != text {
		text += "MiB"
	}
	bytes, err := humanize.ParseBytes(text)
	if err != nil || bytes > math.MaxInt64 {
		return errors.New("it must be a number of MiB, a size such as 64GiB, or auto")
	}
	*n = ramSize(bytes)
	return nil
}

// A diskSize is a number of bytes with its unit.
type diskSize int64

func (n *diskSize) Type() string   { return "size" }
func (n *diskSize) String() string { return strings.ReplaceAll(humanize.IBytes(uint64(*n)), " ", "") }

func (n *diskSize) Set(text string) error {
	bytes, err := humanize.ParseBytes(text)
	if err != nil || bytes == 0 || bytes > math.MaxInt64 || strings.TrimRight(text, "0123456789. ") != text {
		return errors.New("it must be a size above 0 with its unit, such as 500GiB or 2TB")
	}
	*n = diskSize(bytes)
	return nil
}

// A draftCount is a number of drafts, or auto.
type draftCount int

func (n *draftCount) Type() string { return "N" }

func (n *draftCount) String() string {
	if *n == engine.AutoDrafts {
		return "auto"
	}
	return strconv.Itoa(int(*n))
}

func (n *draftCount) Set(text string) error {
	count, err := strconv.Atoi(text)
	if text == "auto" {
		count = engine.AutoDrafts
	} else if err != nil || count < 0 || count > engine.MaxDrafts {
		return fmt.Errorf("it must be auto, or a number of drafts from 0 to %d", engine.MaxDrafts)
	}
	*n = draftCount(count)
	return nil
}

// A cacheType says whether the cache is fp8, in vLLM's words.
type cacheType bool

func (c *cacheType) Type() string { return "type" }

func (c *cacheType) String() string {
	if *c {
		return "fp8"
	}
	return "auto"
}

func (c *cacheType) Set(text string) error {
	if *c = text == "fp8" || text == "fp8_e4m3"; !*c && text != "auto" {
		return errors.New("it must be auto or fp8")
	}
	return nil
}

// prepare checks the flags, takes MODEL if it is among the arguments, and connects the options to the console.
func (a *app) prepare(command *cobra.Command, f *modelFlags, model []string) error {
	given := slices.Clone(model)
	for flag, value := range map[string]string{"model": f.name, "hf-repo": f.hubName} {
		if command.Flags().Changed(flag) {
			given = append(given, value)
		}
	}
	switch {
	case len(given) > 1:
		return usagef("the model is given more than once; use one of MODEL, -m and -hf")
	case slices.Contains(given, ""): // an unset shell variable must not pass for the demonstration model
		return usagef("the model's name is empty")
	case command.Flags().Changed("gpu-memory-utilization") && f.options.MemoryShare == 0:
		return usagef("--gpu-memory-utilization must be above 0")
	case command.Flags().Changed("tp") && f.options.TensorParallel == 0:
		return usagef("--tp must be at least 1")
	case command.Flags().Changed("dcp") && f.options.CacheDegree == 0:
		return usagef("--dcp must be at least 1")
	case command.Flags().Changed("chat-template") && f.options.ChatTemplate == "":
		return usagef("--chat-template is empty; leave it out to use the model's own")
	case command.Flags().Changed("revision") && (f.options.Revision == "" || len(given) == 0):
		return usagef("--revision needs a branch, a tag or a commit, and the name of a model on Hugging Face")
	case command.Flags().Changed("model-draft") && (f.options.MTPFile == "" || len(given) == 0):
		return usagef("--model-draft needs a file with an MTP block, and the MODEL that it is for")
	case f.options.CacheDir == "" && slices.ContainsFunc([]string{"cache-dir", "cache-dir-size", "cache-dir-writes"}, command.Flags().Changed):
		return usagef("the cache's tier on disk needs a folder; give it with --cache-dir")
	case len(model) == 1:
		f.name = model[0]
	}
	if f.options.Threads == -1 { // llama.cpp's spelling of the default
		f.options.Threads = 0
	}
	if err := f.options.Validate(); err != nil {
		return usageError{err}
	}
	f.options.Log, f.options.Progress, f.options.Build = a.log, a.stderr.bytesProgress, buildID()
	if f.options.CacheDir != "" {
		f.options.Build = exactBuild()
	}
	return a.joinCluster(command, f)
}

// announce writes the first line of the log.
func (a *app) announce(command *cobra.Command) {
	a.log.Info(command.CommandPath(), "build", buildID(), "pid", os.Getpid())
}

// open maps the model that the flags name.
func (a *app) open(ctx context.Context, f *modelFlags) (*checkpoint.Checkpoint, error) {
	switch {
	case f.hubName != "":
		return assemble.OpenHub(ctx, f.hubName, f.options)
	case f.name != "":
		return assemble.Open(ctx, f.name, f.options)
	}
	files, err := embedded.FS()
	if err != nil {
		return nil, usageError{err}
	}
	a.log.Warn("no MODEL was given, so this is pico-glm5, a tiny demonstration model that can add, count and name capitals; " +
		"for a real one give a GGUF file or a name on Hugging Face, such as HuggingFaceTB/SmolLM2-135M-Instruct")
	return checkpoint.OpenFS(files)
}

// start opens the model and sets its engine going.
func (a *app) start(ctx context.Context, f *modelFlags) (*assemble.Runtime, error) {
	c, err := a.open(ctx, f)
	if err != nil {
		return nil, err
	}
	defer a.stderr.endBars()
	return assemble.Start(c, f.options)
}

// offerForZeros adds the way past a refusal of zeroed stretches, which may be a model's own.
func offerForZeros(err error, way string) error {
	if _, zeros := errors.AsType[*checkpoint.ZerosError](err); zeros {
		return fmt.Errorf("%w\nif its SHA-256 is the publisher's, %s all the same", err, way)
	}
	return err
}

// closeInto closes something on the way out of a command, and adds a failure to the command's error.
func closeInto(err *error, closer interface{ Close() error }) {
	*err = errors.Join(*err, closer.Close())
}
