package cuda

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"unsafe"
)

//go:embed ptx/*.ptx
var ptx embed.FS

// maxSharedBytes is the most dynamic shared memory that a kernel needs. Every GPU from sm_80 on allows it.
const maxSharedBytes = 96 << 10

// stashBytes is the shared memory that some deterministic kernels can use beyond that: see kernels/stash.cuh.
const stashBytes = 128 << 10

// sharedPercent is the part of a multiprocessor's memory that is shared memory, and not L1, unless a launch needs
// more. Kernels can be on one together only if they divide it alike.
const sharedPercent = 57

// A kernel is a loaded function whose one argument is an Args.
type kernel[Args any] struct{ loadedKernel }

type loadedKernel struct {
	name     string
	function handle
}

type kernels struct {
	thinProduct, wideProduct, wideSplitProduct          kernel[productArgs]
	thinGeneralProduct, wideGeneralProduct              kernel[productArgs]
	attendLatent, attendHeads64, attendHeads128         attentionKernels
	attendLatentFew                                     kernel[attentionArgs]
	joinParts, exchangeParts                            kernel[exchangeArgs]
	mergeAttention, mergeInOrder                        kernel[mergeArgs]
	cacheLatent                                         kernel[latentRowsArgs]
	cacheHeads                                          kernel[headRowsArgs]
	cacheIndex                                          kernel[indexRowsArgs]
	scorePositions, shortlistPositions, selectPositions kernel[scoringArgs]
	sample                                              kernel[samplingArgs]
	embed                                               kernel[embeddingArgs]
	copyRows                                            kernel[rowCopyArgs]
	combineExperts                                      kernel[combinationArgs]
	route                                               kernel[routingArgs]
	groupSlots                                          kernel[groupingArgs]
	excludeGroups                                       kernel[groupExclusionArgs]
	normaliseRows                                       kernel[normalisationArgs]
	askHost                                             kernel[questionArgs]
	addHostsAnswer                                      kernel[answerArgs]
	stamp                                               kernel[stampArgs]
	packMatrix                                          kernel[packingArgs]

	generalOnce sync.Once
	generalErr  error
}

// attentionKernels are the two forms of attention for one size of heads.
type attentionKernels struct{ plain, ordered kernel[attentionArgs] }

// A symbol says where in the PTX a kernel is, and what it takes.
type symbol struct {
	name        string
	kernel      *loadedKernel
	argBytes    uintptr
	sharedBytes int
}

func (k *kernel[Args]) named(name string, sharedBytes int) symbol {
	return symbol{name, &k.loadedKernel, unsafe.Sizeof(*new(Args)), sharedBytes}
}

func (k *attentionKernels) named(name string) []symbol {
	return []symbol{k.plain.named(name, maxSharedBytes), k.ordered.named(name+"_ordered", maxSharedBytes+stashBytes)}
}

// byModule lists the kernels by the name of their source file.
func (k *kernels) byModule() map[string][]symbol {
	return map[string][]symbol{
		"thin":         {k.thinProduct.named("thin_product", maxSharedBytes)},
		"wide":         {k.wideProduct.named("wide_product", maxSharedBytes)},
		"wide_split":   {k.wideSplitProduct.named("wide_split_product", maxSharedBytes+stashBytes)},
		"thin_general": {k.thinGeneralProduct.named("thin_general_product", maxSharedBytes)},
		"wide_general": {k.wideGeneralProduct.named("wide_general_product", maxSharedBytes+stashBytes)},
		"attention": slices.Concat(
			k.attendLatent.named("attend_latent"), k.attendHeads64.named("attend_heads_64"), k.attendHeads128.named("attend_heads_128"),
			[]symbol{k.attendLatentFew.named("attend_latent_few", maxSharedBytes)},
		),
		"cache":    {k.cacheLatent.named("cache_latent", 0), k.cacheHeads.named("cache_heads", 0)},
		"merge":    {k.mergeAttention.named("merge_attention", 0), k.mergeInOrder.named("merge_attention_in_order", 0)},
		"exchange": {k.joinParts.named("join_parts", 0), k.exchangeParts.named("exchange_parts", 0)},
		"select": {
			k.cacheIndex.named("cache_index", 0), k.scorePositions.named("score_positions", 0),
			k.shortlistPositions.named("shortlist_positions", 0), k.selectPositions.named("select_positions", 0),
		},
		"groups":  {k.excludeGroups.named("exclude_groups", 0)},
		"draft":   {k.normaliseRows.named("normalise_rows", 0)},
		"offload": {k.askHost.named("ask_host", 0), k.addHostsAnswer.named("add_hosts_answer", 0)},
		"sample":  {k.sample.named("sample", 0)},
		"rows": {
			k.embed.named("embed", 0), k.copyRows.named("copy_rows", 0), k.combineExperts.named("combine_experts", 0),
			k.route.named("route", 0), k.groupSlots.named("group_slots", 0), k.stamp.named("stamp", 0),
		},
		"pack": {k.packMatrix.named("pack_matrix", 0)},
	}
}

// moduleText returns the PTX that makes the most of a compute capability.
func moduleText(module string, capability int) ([]byte, error) {
	if capability == 90 { // Hopper's own instructions run on no later GPU.
		if text, err := ptx.ReadFile("ptx/" + module + ".sm_90a.ptx"); !errors.Is(err, fs.ErrNotExist) {
			return text, err
		}
	}
	return ptx.ReadFile(fmt.Sprintf("ptx/%s.sm_%d.ptx", module, min(capability/10*10, 90)))
}

// loadKernels loads all but the kernels of the general layout.
func (b *Backend) loadKernels() error { return b.loadModules(false) }

// loadGeneralKernels loads the rest, the first time that it is called.
func (b *Backend) loadGeneralKernels() error {
	k := &b.kernels
	k.generalOnce.Do(func() { k.generalErr = b.loadModules(true) })
	return k.generalErr
}

// loadModules loads modules side by side, since the first time on a machine the driver has to compile them.
func (b *Backend) loadModules(general bool) error {
	var loading sync.WaitGroup
	var lock sync.Mutex
	var failure error
	for name, symbols := range b.kernels.byModule() {
		if strings.HasSuffix(name, "_general") != general {
			continue
		}
		loading.Go(func() {
			module, err := b.loadModule(name, symbols)
			lock.Lock()
			defer lock.Unlock()
			if module != 0 {
				b.modules = append(b.modules, module)
			}
			if err != nil {
				failure = fmt.Errorf("%s: %w", name, err)
			}
		})
	}
	loading.Wait()
	return failure
}

func (b *Backend) loadModule(name string, symbols []symbol) (module handle, err error) {
	defer b.leave()
	if err := b.enter(); err != nil {
		return 0, err
	}
	text, err := moduleText(name, b.capability)
	if err != nil {
		return 0, err
	}
	d := b.driver
	if err := d.loadModule.call(uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&append(text, 0)[0]))); err != nil {
		return 0, err
	}
	const maxDynamicShared, preferredSharedShare = 8, 9
	for _, s := range symbols {
		s.kernel.name = s.name
		if err := d.moduleFunction.call(uintptr(unsafe.Pointer(&s.kernel.function)), module, uintptr(unsafe.Pointer(cString(s.name)))); err != nil {
			return module, err
		}
		if err := errors.Join(
			d.setFunctionAttribute.call(s.kernel.function, maxDynamicShared, uintptr(min(s.sharedBytes, maxSharedBytes+b.stashBytes))),
			d.setFunctionAttribute.call(s.kernel.function, preferredSharedShare, sharedPercent),
		); err != nil {
			return module, err
		}
	}
	return module, nil
}
