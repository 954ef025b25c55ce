package kernels

import (
	"cmp"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
)

//go:embed ptx/*.ptx
var ptx embed.FS

// MaxSharedBytes is the most dynamic shared memory that a kernel needs. Every GPU from sm_80 on allows it.
const MaxSharedBytes = 96 << 10

// SpillBytes is the shared memory that some deterministic kernels can use beyond that: see spill.cuh.
const SpillBytes = 128 << 10

// ReservedSharedBytes is what CUDA keeps of a multiprocessor's shared memory for each block.
const ReservedSharedBytes = 1 << 10

// Modules are the kernels as loaded on one GPU.
type Modules struct {
	Context *driver.Context
	// Capability is the compute capability whose kernels run, as 10*major + minor.
	Capability int
	// SpillBytes is that constant if the GPU has so much shared memory, and otherwise 0.
	SpillBytes int
	// MultiprocessorBytes is the most shared memory that a multiprocessor can have.
	MultiprocessorBytes int

	functions   [Count]driver.Handle
	loaded      []driver.Handle
	generalOnce sync.Once
	generalErr  error
}

// NewModules describes a GPU on which a block can have so much shared memory.
func NewModules(capability, sharedBytes int) *Modules {
	m := &Modules{Capability: capability, MultiprocessorBytes: sharedBytes + ReservedSharedBytes}
	if sharedBytes >= MaxSharedBytes+SpillBytes+3<<10 { // Kernels have some static shared memory too.
		m.SpillBytes = SpillBytes
	}
	return m
}

// Carveout returns the part of a multiprocessor's memory that is shared memory, and not L1, unless a launch needs more. Kernels
// can be on one together only if they divide it alike.
func (m *Modules) Carveout(id ID) int {
	switch id {
	case ID(GEMMThin), ID(DeltaRuleScan), ID(GEMVChain), ID(GEMVChainBatch), ID(GEMVChainBatchOrdered), ID(GEMVMixture): // The blocks of the first two are to run in pairs.
		return m.MultiprocessorBytes
	case ID(ScorePromptPositions), ID(BroadcastBeside):
		return min(196<<10, m.MultiprocessorBytes)
	}
	return min(132<<10, m.MultiprocessorBytes)
}

// SpreadingBytes returns half of a kernel's carveout. Blocks of few warps that start early would crowd the first multiprocessors with room,
// unless each asks for that.
func (m *Modules) SpreadingBytes(id ID) int { return m.Carveout(id) / 2 }

// Hopper says that the kernels have wgmma, and its shared memory.
func (m *Modules) Hopper() bool { return m.Capability == 90 && m.SpillBytes > 0 }

// Function returns a loaded kernel.
func (m *Modules) Function(id ID) driver.Handle { return m.functions[id] }

// Load loads all but the products of the general layout, which take the driver long to compile.
func (m *Modules) Load() error { return m.load(false) }

// LoadGeneral loads the rest, the first time that it is called.
func (m *Modules) LoadGeneral() error {
	m.generalOnce.Do(func() { m.generalErr = m.load(true) })
	return m.generalErr
}

func byModule() map[string][]ID {
	modules := map[string][]ID{}
	for id, kernel := range table {
		modules[kernel.module] = append(modules[kernel.module], ID(id))
	}
	return modules
}

// load loads modules side by side, since the first time on a machine the driver has to compile them.
func (m *Modules) load(general bool) (failure error) {
	var loading sync.WaitGroup
	var lock sync.Mutex
	for name, ids := range byModule() {
		if strings.HasSuffix(name, "_general") != general || m.Hopper() && ids[0] == ID(GEMM) {
			continue
		}
		loading.Go(func() {
			module, err := m.loadModule(name, ids)
			lock.Lock()
			defer lock.Unlock()
			if module != 0 {
				m.loaded = append(m.loaded, module)
			}
			if err != nil {
				failure = fmt.Errorf("%s: %w", name, err)
			}
		})
	}
	loading.Wait()
	return failure
}

func (m *Modules) loadModule(name string, ids []ID) (module driver.Handle, err error) {
	defer m.Context.Leave()
	text, err := moduleText(name, m.Capability)
	if err = cmp.Or(m.Context.Enter(), err); err == nil {
		module, err = m.Context.LoadModule(text)
	}
	for i := 0; i < len(ids) && err == nil; i++ {
		m.functions[ids[i]], err = m.Context.Function(module, ids[i].String(), m.SharedBytes(ids[i]), 100*m.Carveout(ids[i])/m.MultiprocessorBytes)
	}
	return module, err
}

// SharedBytes returns the most dynamic shared memory that a launch of the kernel may ask for.
func (m *Modules) SharedBytes(id ID) int {
	switch id {
	case ID(GEMMLoaded), ID(GEMMSplitK), ID(GEMMGeneral), ID(GEMMFew), ID(ScorePromptPositions), ID(AttendLatentPrompt), ID(AttendLatentInPairs), ID(AttendSegmentInCluster), ID(SumValues), ID(AttendHeads256Prompt), ID(AttendHeads256PromptOrdered),
		ID(AttendLatentOrdered), ID(AttendHeads64Ordered), ID(AttendHeads128Ordered), ID(AttendHeads256Ordered):
		return MaxSharedBytes + m.SpillBytes
	case ID(GEMV), ID(GEMVGeneral), ID(GEMVBatchGeneral), ID(GEMVNarrow), ID(GEMM), ID(GEMMThin), ID(GEMMThinFew), ID(GEMMHeld),
		ID(ScoreTokenPositions), ID(ScorePairPositions), ID(AbsorbAndScore), ID(AbsorbQueries), ID(AttendLatent), ID(AttendLatentDecode), ID(AttendLatentCluster), ID(WeighKeys), ID(AttendHeads64), ID(AttendHeads128), ID(AttendHeads256):
		return MaxSharedBytes
	case ID(ShortlistPositions), ID(SelectPositions), ID(ProposePositions), ID(MergeProposals), ID(ProposeHeads), ID(MergeHeads):
		return SelectionBytes(MaxTopK)
	case ID(GEMVChain): // The rest is its static part, and room for its neighbours, of which absorb_and_score needs the most.
		return m.Carveout(id) - 31<<10
	case ID(GEMVChainBatch), ID(GEMVChainBatchOrdered): // It starts beside the merges of attention.
		return m.Carveout(id) - BatchChainStaticBytes - 5*ReservedSharedBytes
	case ID(GEMVMixture): // A sum between ranks starts beside it.
		return m.Carveout(id) - MixtureStaticBytes - 3*ReservedSharedBytes
	case ID(GEMMCluster):
		return m.Carveout(id) - 4<<10
	case ID(MergeAttentionFew):
		return driver.SizeOf[float32](4 * 1024)
	case ID(MultiplyRouterParts):
		return driver.SizeOf[float32](RouterWarps * RouterTokens * TileRows)
	case ID(RouteFromParts):
		return driver.SizeOf[float32](2 * MaxExperts)
	case ID(DeltaRuleChunks):
		return DeltaChunksSharedBytes
	case ID(DeltaRuleScan):
		return max(2*DeltaInputBytes, m.SpreadingBytes(id))
	}
	return 0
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

// Unload frees the modules.
func (m *Modules) Unload() error {
	defer m.Context.Leave()
	err := m.Context.Enter()
	for _, module := range m.loaded {
		err = cmp.Or(err, m.Context.UnloadModule(module))
	}
	return err
}
