package load

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cpu"
	"github.com/lucid/lucid/internal/device/cuda"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/parallel"
)

// gpuDefaults and cpuDefaults are the limits, and the way of driving an executor, that suit each kind of device.
func gpuDefaults() engine.Config {
	return engine.Config{Limits: device.Limits{Tokens: 2048, Sequences: 256, Outputs: 256}, Overlap: true}
}

func cpuDefaults() engine.Config {
	// A whole step of prompt takes seconds on a CPU, which is too long a pause in someone else's answer.
	return engine.Config{Limits: device.Limits{Tokens: 512, Sequences: 16, Outputs: 64}, PrefillBesideDecode: 128}
}

// openBackend opens a device for each of this process's ranks, and also returns the defaults of their kind. groups
// are those ranks' ways to the others, or nil if there are no other processes.
func openBackend(m *model.Model, options Options, groups []device.Group) (device.Backend, engine.Config, error) {
	count := options.TensorParallel
	if groups != nil {
		count = len(groups)
	}
	ranks, config, err := openRanks(m, options, count, groups == nil)
	if err != nil {
		return nil, config, err
	}
	if len(ranks) == 1 && groups == nil {
		return ranks[0], config, nil
	}
	backend := parallel.NewPartialBackend(ranks, groups)
	backend.Build = options.Build
	return backend, config, nil
}

// openRanks takes a count of 0 for as few as will do. whole says that no other process has ranks.
func openRanks(m *model.Model, options Options, count int, whole bool) ([]device.Backend, engine.Config, error) {
	if options.Device != CPU {
		gpus, err := GPUs()
		open := func(i int) (device.Backend, error) {
			return cuda.OpenDevice((options.FirstGPU+i)%len(gpus), options.log())
		}
		var first device.Backend
		if err == nil {
			// Alone, since it may prove too old to use, and the driver then has the kernels compiled for the rest.
			first, err = open(0)
		}
		if err == nil {
			if count, err = countGPURanks(m, options, gpus, count, whole); err != nil {
				return nil, engine.Config{}, errors.Join(err, first.Close())
			}
			ranks, err := openEach(count, func(i int) (device.Backend, error) {
				if i == 0 {
					return first, nil
				}
				return open(i)
			})
			return ranks, gpuDefaults(), err
		}
		if options.Device == CUDA {
			return nil, engine.Config{}, fmt.Errorf("there is no GPU to use: %w; --device cpu runs without one", err)
		}
		options.log().Warn("no GPU, so the model runs on the CPU", "reason", err)
	}
	nodes := placeOnNodes(m, options, cpu.ThisHost(), count, whole)
	ranks, err := openEach(len(nodes), func(i int) (device.Backend, error) {
		return cpu.New(cpu.Options{Threads: options.Threads, Ranks: len(nodes), Node: nodes[i], Log: options.Log})
	})
	return ranks, cpuDefaults(), err
}

// placeOnNodes returns the NUMA node of each of the CPU's ranks, or nil for each if the system is to place them. A count
// of 0 asks for a rank on each node, and else gets one rank.
func placeOnNodes(m *model.Model, options Options, host cpu.Host, count int, whole bool) []*cpu.Node {
	loose := make([]*cpu.Node, max(count, 1))
	if len(host.Nodes) < 2 || count == 1 || !whole {
		return loose
	}
	weights, err := rankWeights(m.Program, cmp.Or(count, len(host.Nodes)))
	var nodes []*cpu.Node
	if err == nil {
		nodes, err = host.Place(weights, cmp.Or(options.Threads, host.Threads), cmp.Or(options.MemoryShare, defaultShare))
	}
	if err != nil {
		options.log().Info("the NUMA nodes do not get slices of their own", "nodes", len(host.Nodes), "reason", err)
		return loose
	}
	options.log().Info("each NUMA node holds its own slice of the weights; --tp 1 shares them", "nodes", len(host.Nodes), "ranks", len(nodes))
	return nodes
}

// rankWeights returns the bytes of each rank's matrices.
func rankWeights(program *device.Program, ranks int) ([]int64, error) {
	weights := make([]int64, ranks)
	for rank := range ranks {
		share, err := parallel.NewShare(program, rank, ranks)
		if err != nil {
			return nil, err
		}
		seen := map[*device.Matrix]bool{}
		for _, op := range share.Program.Ops {
			for _, matrix := range device.Matrices(op) {
				if !seen[matrix] {
					seen[matrix], weights[rank] = true, weights[rank]+int64(matrix.Bytes())
				}
			}
		}
	}
	return weights, nil
}

// GPUs returns the memory of each of this host's GPUs, in bytes.
func GPUs() ([]int, error) {
	devices, err := cuda.Devices()
	var gpus []int
	for _, d := range devices {
		gpus = append(gpus, d.MemoryBytes)
	}
	return gpus, err
}

// countGPURanks follows the plan, so that a model that does not fit is refused before any of it is read.
func countGPURanks(m *model.Model, options Options, gpus []int, count int, whole bool) (int, error) {
	var plan *Plan
	var err error
	switch {
	case options.FirstGPU+count > len(gpus) && os.Getenv(cuda.ShareVariable) != "1":
		return 0, fmt.Errorf("%d ranks need a GPU each, and this host has %s; lower --tp, or check CUDA_VISIBLE_DEVICES",
			options.FirstGPU+count, countGPUs(len(gpus)))
	case !whole || count > len(gpus): // The ranks find out what fits when they meet.
		return count, nil
	case count == 0:
		FitDrafts(m, options, gpus)
		plan, err = FewestGPUs(m, options, gpus)
	default:
		FitDrafts(m, options, gpus[:count])
		plan, err = NewPlan(m, options, gpus[:count])
	}
	if err != nil {
		return 0, err
	}
	if err := plan.Err(); err != nil {
		return 0, err
	}
	gib := func(bytes int) string { return fmt.Sprintf("%.2fGiB", float64(bytes)/(1<<30)) }
	first := plan.Ranks[0] // No rank has more.
	options.log().Info("plan", "tp", len(plan.Ranks), "gpus", len(gpus), "weights", gib(first.Weights), "scratch", gib(first.Scratch), "cache", gib(first.Cache))
	return len(plan.Ranks), nil
}

// openEach opens the ranks' devices at the same time, since a GPU may take seconds to load its kernels.
func openEach(count int, open func(i int) (device.Backend, error)) ([]device.Backend, error) {
	ranks, failures := make([]device.Backend, count), make([]error, count)
	var opening sync.WaitGroup
	for i := range ranks {
		opening.Go(func() { ranks[i], failures[i] = open(i) })
	}
	opening.Wait()
	err := cmp.Or(failures...)
	if err == nil {
		return ranks, nil
	}
	for i, rank := range ranks {
		if failures[i] == nil {
			err = errors.Join(err, rank.Close())
		}
	}
	return nil, err
}
