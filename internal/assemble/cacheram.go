package assemble

import (
	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cpu"
	"github.com/lucid/lucid/internal/backend/cpu/host"
	"github.com/lucid/lucid/internal/backend/cuda"
	"github.com/lucid/lucid/internal/bytesize"
	"github.com/lucid/lucid/internal/errs"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/program"
)

// AutoCacheRAM is the [Options.CacheRAM] that gives GPUs half of the free memory, after any experts in RAM. The CPU's
// cache is in RAM already, and gets no second tier.
const AutoCacheRAM = -1

// cacheRAM returns the bytes of the cache's tier in RAM, where so many are free.
func (o *Options) cacheRAM(m *model.Model, kind backend.Kind, free int64) int64 {
	switch {
	case o.CacheRAM != AutoCacheRAM:
		return o.CacheRAM
	case kind != backend.CUDA || free == host.UnknownMemory:
		return 0
	case o.offloads():
		free -= m.Program.MatrixBytes()
	}
	return max(free/2, 0)
}

// sizePools sets the numbers of slots on the device, and of pages and slots on the host. Each has a part on every rank.
func sizePools(m *model.Model, options Options, traits backend.Traits, compile *backend.Options) error {
	free := host.AvailableMemory()
	bytes := options.cacheRAM(m, traits.Kind, free)
	compile.HostPages, compile.HostSlots = options.stagingPages(), options.stagingSlots(m.Program)
	if bytes == 0 && !m.Program.HasSlots() {
		return nil
	}
	processes := int64(1)
	if options.Cluster != nil {
		processes = int64(options.Cluster.Size())
	}
	if bytes/processes > free {
		return errs.Settingsf("the cache's tier in RAM would take %s, and only %s are free; lower --cache-ram",
			bytesize.Binary(bytes/processes), bytesize.Binary(free))
	}
	first, err := program.Shard(m.Program, 0, traits.Ranks) // No rank has more.
	if err != nil {
		return err
	}
	if compile.Slots, err = deviceSlots(m.Program, first, options, traits, *compile); err != nil {
		return err
	}
	pageBytes := cpu.PageBytes(first)
	if traits.Kind == backend.CUDA {
		memory, err := cuda.Footprint(first, *compile, 0)
		if err != nil {
			return err
		}
		pageBytes = memory.PageBytes
	}
	pages, slots := options.divideRAM(bytes, pageBytes*traits.Ranks, first.SlotLayout(compile.Rollback).Bytes*traits.Ranks, compile.Context)
	compile.HostPages, compile.HostSlots = compile.HostPages+pages, compile.HostSlots+slots
	return nil
}
