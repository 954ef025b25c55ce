package load

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sort"
	"strings"
	"sync"

	"github.com/lucid/lucid/internal/blame"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cuda"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/parallel"
)

// MaxGPUs is the most GPUs that a model can be cut over.
const MaxGPUs = 16

// A Plan says how a model would lie on some GPUs. It is made from the model's headers, and needs no GPU.
type Plan struct {
	Ranks []RankPlan
	// CacheTokens is the size of the cache that all requests share, which is what the fullest GPU has room for.
	CacheTokens int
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
}

// A RankPlan is one GPU's part of a [Plan]. Sizes are in bytes.
type RankPlan struct {
	Program *device.Program
	cuda.Memory
	Total  int // of the GPU
	Usable int // for the weights, the scratch and the cache
	Cache  int
}

// NewPlan cuts a model over all the GPUs whose memories are given.
func NewPlan(m *model.Model, options Options, gpus []int) (*Plan, error) {
	if err := checkContext(m, options); err != nil {
		return nil, err
	}
	if len(gpus) < 1 || len(gpus) > MaxGPUs {
		return nil, fmt.Errorf("a model can be cut over 1 to %d GPUs, not %d", MaxGPUs, len(gpus))
	}
	compile := deviceOptions(m, options, gpuDefaults().Limits)
	p := &Plan{WantedContext: compile.Context, model: m, options: options}
	p.Cures = sync.OnceValue(p.findCures)
	pages := cmp.Or(options.MaxPages, compile.Sequences*device.PagesFor(compile.Context))
	needed := min(pages, device.PagesFor(compile.Context))
	for rank, total := range gpus {
		program, err := parallel.Shard(m.Program, rank, len(gpus))
		if err != nil {
			return nil, err
		}
		usable := min(total-cuda.Overhead, int(compile.MemoryShare*float64(total)))
		memory, err := cuda.Footprint(program, compile, usable)
		if err != nil {
			return nil, err
		}
		room := usable - memory.Weights - memory.Scratch
		if memory.PageBytes > 0 {
			pages = min(pages, max(room, 0)/memory.PageBytes)
		}
		p.Short = max(p.Short, needed*memory.PageBytes-room)
		p.Ranks = append(p.Ranks, RankPlan{Program: program, Memory: memory, Total: total, Usable: usable})
	}
	for i := range p.Ranks {
		p.Ranks[i].Cache = pages * p.Ranks[i].PageBytes
	}
	p.CacheTokens = pages * device.PageSize
	p.Context = min(p.WantedContext, p.CacheTokens)
	p.Fits = p.Short == 0 || options.Context == 0 && pages > 0
	return p, nil
}

// FewestGPUs returns the plan for the fewest of the GPUs, taken in order, that hold the model and a whole context of
// cache, or all of [Options.MaxPages]. If no number does, it is the plan with the largest cache.
func FewestGPUs(m *model.Model, options Options, gpus []int) (best *Plan, err error) {
	gpus = gpus[:min(len(gpus), MaxGPUs)]
	for count := 1; count <= len(gpus); count++ {
		if count < len(gpus) && !options.offloads() && !mayHold(m, gpus[:count]) {
			continue
		}
		p, err := NewPlan(m, options, gpus[:count])
		if err != nil || p.Short == 0 && p.CacheTokens >= options.MaxPages*device.PageSize {
			return p, err
		}
		if best == nil || p.CacheTokens > best.CacheTokens || best.CacheTokens == 0 {
			best = p
		}
	}
	return best, nil
}

// mayHold spares a search the plans that cannot fit.
func mayHold(m *model.Model, gpus []int) bool {
	total, seen := 0, map[*device.Matrix]bool{}
	for _, memory := range gpus {
		total += memory
	}
	for _, op := range m.Program.Ops {
		for _, matrix := range device.Matrices(op) {
			if !seen[matrix] {
				seen[matrix], total = true, total-matrix.Bytes()
			}
		}
	}
	return total > 0
}

func (p *Plan) gpus() (memories []int) {
	for _, rank := range p.Ranks {
		memories = append(memories, rank.Total)
	}
	return memories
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
	gpus := p.gpus()
	holds := func(options Options, gpus []int) bool {
		other, err := NewPlan(p.model, options, gpus)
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
		return holds(withShare(p.options, lowest+i), gpus)
	}); percent <= mostPercent {
		cures = append(cures, Cure{shareFlag(percent), p.WantedContext})
	}
	fp8 := p.options
	if fp8.FP8Cache = true; holds(fp8, gpus) {
		cures = append(cures, Cure{"--kv-cache-dtype fp8", p.WantedContext})
	} else if len(cures) == 0 && lowest <= mostPercent && holds(withShare(fp8, mostPercent), gpus) {
		cures = append(cures, Cure{"--kv-cache-dtype fp8 " + shareFlag(mostPercent), p.WantedContext})
	}
	if !p.Fits {
		// The scratch shrinks with the context, so more may fit than this plan's cache holds.
		const step = 1024
		longest := func(o Options) int {
			return step * sort.Search(p.WantedContext/step, func(i int) bool {
				o.Context = (i + 1) * step
				return !holds(o, gpus)
			})
		}
		if context := longest(p.options); context > 0 {
			cures = append(cures, Cure{fmt.Sprint("--ctx ", context), context})
		} else if context := longest(withShare(p.options, mostPercent)); context > 0 {
			cures = append(cures, Cure{fmt.Sprint("--ctx ", context, " ", shareFlag(mostPercent)), context})
		}
	}
	for more := append(slices.Clone(gpus), gpus[0]); len(more) <= MaxGPUs; more = append(more, gpus[0]) {
		if !p.options.offloads() && !mayHold(p.model, more) {
			continue
		}
		if other, err := NewPlan(p.model, p.options, more); err == nil && (other.Short == 0 || other.Fits && !p.Fits) {
			if cures = append(cures, Cure{fmt.Sprint("--tp ", len(more)), other.Context}); other.Short == 0 {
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
		return fmt.Errorf("%s; choose a smaller quantisation, or larger GPUs", fault)
	}
	return blame.Settingsf("%s; it would fit with %s", fault, strings.Join(ways, ", or with "))
}

// Lack is Short in words.
func (p *Plan) Lack() string {
	if p.Short < 1<<30 {
		return fmt.Sprintf("%d MiB", (p.Short+1<<20-1)>>20)
	}
	return fmt.Sprintf("%.2f GiB", float64(p.Short)/(1<<30))
}

func countGPUs(count int) string {
	if count == 1 {
		return "1 GPU"
	}
	return fmt.Sprint(count, " GPUs")
}
