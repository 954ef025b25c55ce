package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// A copier runs a batch's copies. Those that its tokens do not depend on run beside its operations, on a second stream, and the
// step ends when both streams have.
//
// A page lies in pieces on the GPU and whole on the host. So a kernel gathers it in staging memory, or scatters it from there,
// and a copy engine carries it, which takes no multiprocessor from the step.
type copier struct {
	hostPages, hostSlots hostPool
	// args holds the addresses, and is the scratch in which launches are lowered.
	args                  kernels.PageCopyArgs
	regions, stagingPages int

	// beside holds the current step's records for the second stream, which is runner's.
	beside         launch.List
	runner         *launch.Runner
	forked, joined driver.Handle // events
	uses           []pageUse     // by page
}

// A pageUse is what the current step's tokens do with a page.
type pageUse uint8

const (
	unused pageUse = iota
	read
	written
)

func (c *compiler) layOutCopies() {
	const stagingBytes = 16 << 20 // A round's launches then take a few per cent of its time on the bus.
	var joined []kernels.PageRegion
	for _, regions := range c.cache.layout.Regions {
		if len(regions) > 0 {
			first, last := regions[0], regions[len(regions)-1]
			joined = append(joined, kernels.PageRegion{Offset: int32(first.Offset), Bytes: int32(last.Offset + last.Bytes() - first.Offset)})
		}
	}
	p, bytes := &c.copier, c.cache.layout.Bytes
	p.regions, p.stagingPages = len(joined), min(stagingBytes/max(bytes, 1)+1, kernels.MaxPageCopies)
	p.args = kernels.PageCopyArgs{Regions: driver.Upload(c.memory, joined), Staging: c.memory.Reserve(p.stagingPages * bytes), PageBytes: int32(bytes)}
}

func (c *compiler) prepareCopies() {
	const pagesPinnedTogether = 32
	p, pools := &c.copier, c.cache.pools
	p.args.Cache, p.args.Pages, p.uses = c.cache.data, int32(pools.Pages), make([]pageUse, pools.Pages)
	p.hostPages.reserve(c.stream, pools.HostPages, pools.PageBytes, pagesPinnedTogether)
	p.hostSlots.reserve(c.stream, pools.HostSlots, pools.SlotBytes, 1)
	if pools.HostPages+pools.HostSlots > 0 {
		p.runner, p.forked, p.joined = &launch.Runner{Modules: c.backend.modules, Stream: driver.NewStream(c.stream.Context)}, c.stream.NewEvent(), c.stream.NewEvent()
		c.stream.Check(p.runner.Stream.Err)
	}
}

// HostPools implements [backend.HostPooler].
func (e *executor) HostPools() []backend.HostPool {
	return []backend.HostPool{{Data: e.copier.hostPages.data, Layout: e.cache.layout, Interleaved: true, SlotData: e.copier.hostSlots.data, SlotLayout: e.slots.layout}}
}

// reachHostPools pins what the copies need of the host's memory.
func (e *executor) reachHostPools(copies []backend.Copy) {
	page, slot := int32(-1), int32(-1)
	for _, c := range copies {
		item := [...]int32{backend.OnDevice: -1, backend.ToHost: c.To, backend.FromHost: c.From}[c.Direction]
		if c.Slot {
			slot = max(slot, item)
		} else {
			page = max(page, item)
		}
	}
	if pinned := e.copier.hostPages.reach(e.stream, e.backend.log, page); e.copier.hostSlots.reach(e.stream, e.backend.log, slot) || pinned {
		e.collectives.Barrier()
	}
}

// awaited returns how many of a batch's copies must end before its operations start.
func (p *copier) awaited(batch *backend.Batch) int {
	if p.runner == nil || len(batch.Copies) == 0 || len(batch.Tokens) == 0 {
		return len(batch.Copies)
	}
	clear(p.uses)
	for _, s := range batch.Sequences {
		for i, page := range s.Pages[:program.PagesFor(s.Position+s.Count)] {
			if p.uses[page] = max(p.uses[page], read); i >= s.Position/program.PageSize {
				p.uses[page] = written
			}
		}
	}
	use := func(c backend.Copy, item int32) pageUse {
		if !c.Slot {
			return p.uses[item]
		}
		if slices.ContainsFunc(batch.Sequences, func(s backend.Sequence) bool { return s.Slot == item }) {
			return written
		}
		return unused
	}
	for i, c := range slices.Backward(batch.Copies) {
		if c.Direction != backend.FromHost && use(c, c.From) == written || c.Direction != backend.ToHost && use(c, c.To) != unused {
			return i + 1
		}
	}
	return 0
}

// lowerCopies adds those that a step awaits to its prologue, and leaves the others in copier.beside.
func (e *executor) lowerCopies(prologue *launch.List, batch *backend.Batch) {
	p, awaited := &e.copier, e.copier.awaited(batch)
	p.beside.Reset()
	p.lower(prologue, batch.Copies[:awaited], &e.slots)
	if awaited < len(batch.Copies) {
		prologue.AddEvent(launch.RecordEvent, p.forked)
		p.beside.AddEvent(launch.WaitEvent, p.forked)
		p.lower(&p.beside, batch.Copies[awaited:], &e.slots)
		p.beside.AddEvent(launch.RecordEvent, p.joined)
	}
}

// fork follows the prologue, and join the body.

func (p *copier) fork(step *driver.Stream) {
	if len(p.beside.Records) > 0 && step.Live() {
		p.runner.Run(p.beside.Records)
		step.Check(p.runner.Stream.Err)
	}
}

func (p *copier) join(step *driver.Stream) {
	if len(p.beside.Records) > 0 && step.Live() {
		step.WaitEvent(p.joined)
	}
}

func (p *copier) lower(l *launch.List, copies []backend.Copy, s *slots) {
	for len(copies) > 0 {
		count := 1
		switch c := copies[0]; {
		case !c.Slot:
			for count < min(len(copies), p.stagingPages) && mayJoin(copies[:count], copies[count]) {
				count++
			}
			p.lowerPages(l, copies[:count])
		case s.layout.Bytes == 0:
		case c.Direction == backend.ToHost:
			p.hostSlots.lowerCopy(l, c.To, 1, s.at(c.From), true)
		case c.Direction == backend.FromHost:
			p.hostSlots.lowerCopy(l, c.From, 1, s.at(c.To), false)
		default:
			launch.Add(l, launch.Record{Kind: launch.Copy}, launch.CopyArgs{To: s.at(c.To), From: s.at(c.From), Bytes: s.layout.Bytes})
		}
		copies = copies[count:]
	}
}

// mayJoin says that a copy can be in one round with earlier ones, which reads all its pages on the GPU before it writes any.
func mayJoin(round []backend.Copy, next backend.Copy) bool {
	return !next.Slot && !slices.ContainsFunc(round, func(c backend.Copy) bool {
		return c.Direction != backend.ToHost && (next.Direction != backend.FromHost && next.From == c.To || next.Direction != backend.ToHost && next.To == c.To)
	})
}

// lowerPages adds a round of copies, each with a page of the staging memory.
func (p *copier) lowerPages(l *launch.List, round []backend.Copy) {
	if p.args.PageBytes == 0 {
		return
	}
	move := func(leftOut backend.Direction) {
		pairs := p.args.Copies[:0]
		for i, c := range round {
			if c.Direction != leftOut && leftOut == backend.FromHost {
				pairs = append(pairs, kernels.PagePair{From: c.From, To: ^int32(i)})
			} else if c.Direction != leftOut {
				pairs = append(pairs, kernels.PagePair{From: ^int32(i), To: c.To})
			}
		}
		if len(pairs) > 0 {
			launch.AddKernel(l, kernels.CopyPages, launch.Grid{X: len(pairs), Y: p.regions, Threads: kernels.PageCopyThreads}, &p.args).NoPDL = true
		}
	}
	onHost := func(c backend.Copy) int32 {
		if c.Direction == backend.ToHost {
			return c.To
		}
		return c.From
	}
	move(backend.FromHost)
	for i, count := 0, 0; i < len(round); i += count {
		first := round[i]
		for count = 1; i+count < len(round) && round[i+count].Direction == first.Direction && onHost(round[i+count]) == onHost(first)+int32(count); {
			count++
		}
		if first.Direction != backend.OnDevice {
			p.hostPages.lowerCopy(l, onHost(first), count, p.args.Staging.Plus(i*int(p.args.PageBytes)), first.Direction == backend.ToHost)
		}
	}
	move(backend.ToHost)
}

// release follows the end of the step's stream.
func (p *copier) release(s *driver.Stream) {
	if p.runner != nil {
		s.Check(p.runner.Stream.Close())
	}
	p.hostPages.release(s)
	p.hostSlots.release(s)
}
