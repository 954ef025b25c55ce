package load

import (
	"errors"
	"fmt"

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
	ranks, config, err := openRanks(m, options, count)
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

// openRanks takes a count of 0 for as few as will do.
func openRanks(m *model.Model, options Options, count int) ([]device.Backend, engine.Config, error) {
	if options.Device != CPU {
		backend, err := cuda.Open()
		if err == nil {
			if count > 1 {
				return nil, engine.Config{}, errors.Join(errors.New("this build runs on one GPU"), backend.Close())
			}
			return []device.Backend{backend}, gpuDefaults(), nil
		}
		if options.Device == CUDA {
			return nil, engine.Config{}, fmt.Errorf("there is no GPU to use: %w; --device cpu runs without one", err)
		}
		options.log().Warn("no GPU, so the model runs on the CPU", "reason", err)
	}
	ranks := make([]device.Backend, max(count, 1))
	for i := range ranks {
		var err error
		if ranks[i], err = cpu.New(cpu.Options{Threads: options.Threads, Ranks: len(ranks)}); err != nil {
			return nil, engine.Config{}, err
		}
	}
	return ranks, cpuDefaults(), nil
}
