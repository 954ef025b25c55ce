package assemble

import (
	"cmp"
	"fmt"
	"math"
	"sort"
	"strings"
	"sync"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cpu/host"
	"github.com/lucid/lucid/internal/backend/cuda"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/bytesize"
	"github.com/lucid/lucid/internal/engine/diskcache"
	"github.com/lucid/lucid/internal/errs"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/program"
)

// MaxGPUs is the most GPUs that a model can be cut over.
const MaxGPUs = 16

// A Plan says how a model would lie on some GPUs. It is made from the model's headers, and needs no GPU.
type Plan struct {
	Ranks []RankPlan
	// CacheDegree is the number of ranks that split the cache by position, and DegreeReason says why.
	CacheDegree  int
	DegreeReason string
	// CacheTokens is the size of the cache that all requests share, which is what the fullest GPU has room for.
	CacheTokens int
	// RAMCacheTokens is the size of its tier in RAM.
	RAMCacheTokens int
	// Slots hold a recurrent model's state for each of Sequences running requests, and its snapshots. RAMSlots hold more snapshots.
	Slots, Sequences, RAMSlots int
	// WantedContext is the context asked for or else the model's own, and Context is what a request would get.
	WantedContext, Context int
	// Short is how many bytes the fullest GPU lacks for WantedContext.
	Short int
	// Fits says that the model would start. A context that nobody asked for may be lowered to that end.
	Fits bool

	// Cures returns the changes that would each give the wanted context or, failing that, let the model start.
	Cures func() []Cure

	model   *model.Model
	options Options
	gpus    []int // all that there are
}

// A RankPlan is one GPU's part of a [Plan]. Sizes are in bytes.
type RankPlan struct {
	Program *program.Program // with the types that the GPU holds
	cuda.Memory
	Total  int // of the GPU
	Usable int // for the weights, the scratch and the cache
	Cache  int // its pages and its slots
	// SlotBytes is the size of its part of one slot.
	SlotBytes int
}

func planRank(prog *program.Program, compile backend.Options, total int) (RankPlan, error) {
	usable := min(total-cuda.Overhead, int(compile.MemoryShare*float64(total)))
	memory, err := cuda.Footprint(prog, compile, usable)
	return RankPlan{Program: packing.Widen(prog), Memory: memory, Total: total, Usable: usable, SlotBytes: prog.SlotLayout(compile.Rollback).Bytes}, err
}

// room returns what is left for the cache, which may be negative.
func (r *RankPlan) room() int { return r.Usable - r.Weights - r.Scratch }

// usedOf returns the GPUs that a plan uses: the first [Options.TensorParallel], or as many as a model can be cut over.
func (o *Options) usedOf(gpus []int) []int {
	count := min(len(gpus), MaxGPUs)
	if o.TensorParallel > 0 {
		return gpus[:min(o.TensorParallel, len(gpus))]
	}
	if o.CacheDegree > 0 && count > o.CacheDegree {
		count -= count % o.CacheDegree
	}
	return gpus[:count]
}

// NewPlan cuts a model over as many of the GPUs, whose memories are given, as the options say, or else over all.
func NewPlan(m *model.Model, options Options, all []int) (*Plan, error) {
	if err := checkContext(m, options); err != nil {
		return nil, err
	}
	gpus := options.usedOf(all)
	if len(gpus) < 1 || len(gpus) > MaxGPUs {
		return nil, fmt.Errorf("a model can be cut over 1 to %d GPUs, not %d", MaxGPUs, len(gpus))
	}
	split, reason, err := splitCache(m.Program, options, backend.CUDA, len(gpus))
	if err != nil {
		return nil, err
	}
	compile := deviceOptions(m, options, cuda.Traits().Limits)
	p := &Plan{WantedContext: compile.Context, CacheDegree: split.CacheDegree, DegreeReason: reason, model: m, options: options, gpus: all}
	p.Cures = sync.OnceValue(p.findCures)
	pages := cmp.Or(options.MaxPages, compile.Sequences*program.PagesFor(compile.Context))
	needed := min(pages, program.PagesFor(compile.Context))
	for rank, total := range gpus {
		prog, err := program.Shard(split, rank, len(gpus))
		if err != nil {
			return nil, err
		}
		r, err := planRank(prog, compile, total)
		if err != nil {
			return nil, err
		}
		if rank == 0 && split.HasSlots() {
			p.Slots = options.slotsIn(int64(r.room()), r.SlotBytes, compile.Sequences)
		}
		room := r.room() - p.Slots*r.SlotBytes
		if r.PageBytes > 0 {
			pages = min(pages, max(room, 0)/r.PageBytes)
		}
		p.Short, p.Ranks = max(p.Short, needed*r.PageBytes-room), append(p.Ranks, r)
	}
	for i := range p.Ranks {
		p.Ranks[i].Cache = pages*p.Ranks[i].PageBytes + p.Slots*p.Ranks[i].SlotBytes
	}
	p.CacheTokens, p.Sequences = pages*program.PageSize, options.sequencesIn(p.Slots, compile.Sequences)
	first, ram := &p.Ranks[0], options.cacheRAM(m, backend.CUDA, host.AvailableMemory())
	ramPages, ramSlots := options.divideRAM(ram, first.PageBytes*len(gpus), first.SlotBytes*len(gpus), compile.Context)
	p.RAMCacheTokens, p.RAMSlots = ramPages*program.PageSize, ramSlots
	p.Context = min(p.WantedContext, p.CacheTokens)
	p.Fits = p.Short == 0 || options.Context == 0 && pages > 0
	return p, nil
}

// DiskCacheTokens returns the size of the cache's tier on disk, whose pages are whole however the model is cut.
func (p *Plan) DiskCacheTokens() (int, error) {
	if p.options.CacheDir == "" {
		return 0, nil
	}
	whole, err := cuda.Footprint(p.model.Program, deviceOptions(p.model, p.options, cuda.Traits().Limits), 0)
	return program.PageSize * int(p.options.cacheDirSize()/diskcache.FileBytes(whole.PageBytes)), err
}

// Conversations returns how many requests of the whole context the cache holds at once.
func (p *Plan) Conversations() int { return p.CacheTokens / max(p.Context, 1) }

// DefaultPlan is the plan for a user who gives no number of GPUs. It takes the first GPU if that holds the model and a
// whole context of cache, or all of [Options.MaxPages]. Otherwise it takes the most that cut the model evenly and hold as
// much, since each adds speed and cache, and failing that the number that gives the largest cache.
func DefaultPlan(m *model.Model, options Options, gpus []int) (best *Plan, err error) {
	most := len(options.usedOf(gpus))
	counts := []int{1}
	for count := most; count > 1; count-- {
		counts = append(counts, count)
	}
	for _, count := range counts {
		if options.TensorParallel = count; count < most && (count%max(options.CacheDegree, 1) != 0 || !options.offloads() && !mayHold(m, gpus[:count])) {
			continue
		}
		p, err := NewPlan(m, options, gpus)
		if err != nil || p.Short == 0 && p.CacheTokens >= options.MaxPages*program.PageSize && m.Program.CutsEvenly(count) {
			return p, err
		}
		if best == nil || p.CacheTokens > best.CacheTokens || best.CacheTokens == 0 && count == most {
			best = p
		}
	}
	return best, nil
}

// mayHold spares a search the plans that cannot fit.
func mayHold(m *model.Model, gpus []int) bool {
	total := 0
	for _, memory := range gpus {
		total += memory
	}
	return int64(total) > m.Program.MatrixBytes()
}

// A Cure is a change that makes room. Each has been planned in its turn.
type Cure struct {
	Flags   string
	Context int // that a request then gets
}

func (p *Plan) findCures() (cures []Cure) {
	if p.Short == 0 {
		return nil
	}
	holds := func(options Options) bool {
		other, err := NewPlan(p.model, options, p.gpus)
		return err == nil && other.Short == 0
	}
	// Above this a GPU has too little left for whatever else uses it, such as a display.
	const mostPercent = 98
	lowest := int(math.Round(100*cmp.Or(p.options.MemoryShare, defaultShare))) + 1
	shareFlag := func(percent int) string { return fmt.Sprintf("--gpu-memory-utilization %.2f", float64(percent)/100) }
	withShare := func(o Options, percent int) Options {
		o.MemoryShare = float64(percent) / 100
		return o
	}

	if percent := lowest + sort.Search(mostPercent+1-lowest, func(i int) bool {
		return holds(withShare(p.options, lowest+i))
	}); percent <= mostPercent {
		cures = append(cures, Cure{shareFlag(percent), p.WantedContext})
	}
	fp8 := p.options
	if fp8.FP8Cache = true; holds(fp8) {
		cures = append(cures, Cure{"--kv-cache-dtype fp8", p.WantedContext})
	} else if len(cures) == 0 && lowest <= mostPercent && holds(withShare(fp8, mostPercent)) {
		cures = append(cures, Cure{"--kv-cache-dtype fp8 " + shareFlag(mostPercent), p.WantedContext})
	}
	if !p.Fits {
		// The scratch shrinks with the context, so more may fit than this plan's cache holds.
		const step = 1024
		longest := func(o Options) int {
			return step * sort.Search(p.WantedContext/step, func(i int) bool {
				o.Context = (i + 1) * step
				return !holds(o)
			})
		}
		if context := longest(p.options); context > 0 {
			cures = append(cures, Cure{fmt.Sprint("--ctx ", context), context})
		} else if context := longest(withShare(p.options, mostPercent)); context > 0 {
			cures = append(cures, Cure{fmt.Sprint("--ctx ", context, " ", shareFlag(mostPercent)), context})
		}
	}
	more := p.options
	for more.TensorParallel = len(p.Ranks) + 1; more.TensorParallel <= min(len(p.gpus), MaxGPUs); more.TensorParallel++ {
		if !p.options.offloads() && !mayHold(p.model, more.usedOf(p.gpus)) {
			continue
		}
		if other, err := NewPlan(p.model, more, p.gpus); err == nil && (other.Short == 0 || other.Fits && !p.Fits) {
			if cures = append(cures, Cure{fmt.Sprint("--tp ", more.TensorParallel), other.Context}); other.Short == 0 {
				break
			}
		}
	}
	return cures
}

// Err says why the model would not start, by how much, and what would help. It is nil if the plan fits.
func (p *Plan) Err() error {
	if p.Fits {
		return nil
	}
	var ways []string
	for _, cure := range p.Cures() {
		ways = append(ways, fmt.Sprintf("%s (%d tokens)", cure.Flags, cure.Context))
	}
	fault := fmt.Sprintf("the model and a context of %d tokens do not fit on %s: the fullest lacks %s",
		p.WantedContext, countGPUs(len(p.Ranks)), p.Lack())
	if len(ways) == 0 {
		return fmt.Errorf("%s; choose a smaller quantisation, or more or larger GPUs", fault)
	}
	return errs.Settingsf("%s; it would fit with %s", fault, strings.Join(ways, ", or with "))
}

// Lack is Short in words.
func (p *Plan) Lack() string { return bytesize.Binary(p.Short) }

func countGPUs(count int) string {
	if count == 1 {
		return "1 GPU"
	}
	return fmt.Sprint(count, " GPUs")
}
