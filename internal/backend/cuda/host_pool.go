package cuda

import (
	"log/slog"
	"os"
	"slices"
	"sync"

	"github.com/lucid/lucid/internal/backend/cpu/host"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// A hostPool is pages or slots in the host's memory. Pinning half of a large machine's takes minutes, so the pool takes memory
// and pins it as copies reach it, from its start on.
type hostPool struct {
	data []byte
	// An item has itemBytes. Those below reached have been pinned, stride at a time.
	itemBytes, stride, reached int
	// ends are those of the ranges that were pinned. The driver refuses a copy that spans two.
	ends    []int
	refused bool
	// populating has the system find the next range's memory, which is most of the time that pinning takes.
	populating sync.WaitGroup
}

func (p *hostPool) reserve(s *driver.Stream, items, itemBytes, stride int) {
	if p.itemBytes, p.stride = itemBytes, stride; items*itemBytes > 0 && s.Err == nil {
		p.data, s.Err = host.Reserve(items * itemBytes)
	}
}

func (p *hostPool) offset(items int) int {
	return min(kernels.RoundUp(items*p.itemBytes, os.Getpagesize()), len(p.data))
}

// reach makes an item ready for copies. It reports whether that called for more of the pool, as it does on all ranks alike.
func (p *hostPool) reach(s *driver.Stream, log *slog.Logger, item int32) bool {
	if int(item) < p.reached {
		return false
	}
	first := p.offset(p.reached)
	p.reached = kernels.RoundUp(int(item)+1, p.stride)
	end := p.offset(p.reached)
	if first == end || p.refused {
		return true
	}
	if err := s.Pin(p.data[first:end]); err != nil {
		log.Warn("no more of the cache's tier in RAM can be pinned, so its copies will hold up steps: lower --cache-ram", "error", err)
		p.refused = true
		return true
	}
	const stridesAhead = 4
	next := p.data[end:p.offset(p.reached+stridesAhead*p.stride)]
	p.ends = append(p.ends, end)
	p.populating.Go(func() { host.Populate(next) })
	return true
}

// lowerCopy adds the copy of consecutive items to the GPU, or from it.
func (p *hostPool) lowerCopy(l *launch.List, first int32, count int, device driver.Address, toHost bool) {
	for at, end := int(first)*p.itemBytes, (int(first)+count)*p.itemBytes; at < end; {
		args := launch.CopyArgs{To: device, From: driver.AddressOf(&p.data[at]), Bytes: end - at}
		if i, _ := slices.BinarySearch(p.ends, at+1); i < len(p.ends) {
			args.Bytes = min(args.Bytes, p.ends[i]-at)
		}
		if at, device = at+args.Bytes, device.Plus(args.Bytes); toHost {
			args.To, args.From = args.From, args.To
		}
		launch.Add(l, launch.Record{Kind: launch.Copy}, args)
	}
}

// release follows the end of all copies.
func (p *hostPool) release(s *driver.Stream) {
	if p.populating.Wait(); p.data == nil {
		return
	}
	first := 0
	for _, end := range p.ends {
		s.Check(s.Unpin(p.data[first:end]))
		first = end
	}
	s.Check(host.Release(p.data))
	p.data, p.ends = nil, nil
}
