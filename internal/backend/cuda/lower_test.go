package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// dryRun compiles a program for an H100 that is not there. Its steps can be lowered, but not run.
func dryRun(t *testing.T, prog *program.Program, options backend.Options, change func(*Backend)) *compiler {
	t.Helper()
	b := absentH100()
	if change != nil {
		change(b)
	}
	options.Limits = cmp.Or(options.Limits, backend.Limits{Tokens: 300, Sequences: 8, Outputs: 8, Context: 8192})
	least, err := footprint(b, prog, options, 0)
	if err != nil {
		t.Fatal(err)
	}
	c := newCompiler(b, nil, prog, options)
	if c.stream.Check(c.compile(least, 80<<30)); c.stream.Err != nil {
		t.Fatal(c.stream.Err)
	}
	t.Cleanup(func() {
		if err := c.release(); err != nil {
			t.Error(err)
		}
	})
	return c
}

// sampleBatches are prompts and decode steps, shallow and deep, of each stage that the program has.
func sampleBatches(prog *program.Program) (batches []*backend.Batch) {
	for _, s := range []struct{ sequences, count, position int }{{1, 300, 0}, {1, 1, 3}, {8, 1, 5000}, {2, 3, 100}, {2, 16, 200}, {3, 40, 8000}} {
		batch := &backend.Batch{Tokens: make([]int32, s.sequences*s.count), Copies: []backend.Copy{{From: 1}}}
		for i := range s.sequences {
			batch.Sequences = append(batch.Sequences, backend.NewRun(i, s.position, s.count, make([]int32, 128)))
			batch.Sequences[i].Restart = true
			batch.Outputs = append(batch.Outputs, backend.Output{Token: i * s.count})
		}
		if batches = append(batches, batch); prog.Trunk() < len(prog.Ops) {
			draft := *batch
			draft.Hidden, draft.Sequences = batch.Tokens, slices.Clone(batch.Sequences)
			batches = append(batches, &draft)
		}
	}
	return batches
}

func eachDryRun(t *testing.T, test func(*testing.T, *compiler)) {
	drafting, err := synthModel(t, "tiny,hidden=512,dense=1,moe=2,mtp=1").WithDrafts()
	if err != nil {
		t.Fatal(err)
	}
	latent := drafting.Program
	share, err := program.Shard(latent, 1, 3)
	if err != nil {
		t.Fatal(err)
	}
	split, err := program.Shard(latent.WithCacheDegree(4), 0, 4)
	if err != nil {
		t.Fatal(err)
	}
	headless, err := program.Shard(latent.WithCacheDegree(4), 3, 4)
	if err != nil {
		t.Fatal(err)
	}
	pooled, err := program.Shard(synthModel(t, "tiny-glm5.3").Program.WithCacheDegree(2), 0, 2)
	if err != nil {
		t.Fatal(err)
	}
	offloaded := backend.Options{Offload: &backend.Offload{Threads: 1}}
	for name, c := range map[string]struct {
		program *program.Program
		options backend.Options
		change  func(*Backend)
	}{
		"latent":        {latent, backend.Options{}, nil},
		"sm_120":        {latent, backend.Options{}, asSM120},
		"deterministic": {latent, backend.Options{Deterministic: true}, nil},
		"mixed":         {synthModel(t, chainShape).Program, backend.Options{}, nil},
		"a rank":        {share, backend.Options{FP8Cache: true}, nil},
		"split cache":   {split, backend.Options{}, nil},
		"no heads":      {headless, backend.Options{Deterministic: true}, nil},
		"expanded":      {synthModel(t, "flash,dense=1,moe=0,vocabulary=512").Program, backend.Options{}, func(b *Backend) { b.alwaysExpand = true }},
		"in pairs":      {synthModel(t, thinFlash).Program, backend.Options{Deterministic: true}, func(b *Backend) { b.alwaysExpand = true }},
		"grouped":       {groupedProgram(), backend.Options{}, nil},
		"recurrent":     {synthModel(t, "tiny-qwen").Program, backend.Options{}, nil},
		"pooled":        {pooled, backend.Options{}, nil},
		"offloaded":     {latent, offloaded, func(b *Backend) { partly(b) }},
		"unpinned":      {latent, offloaded, func(b *Backend) { partly(b).pinRefusal = errors.New("the test forbids it") }},
	} {
		t.Run(name, func(t *testing.T) { test(t, dryRun(t, c.program, c.options, c.change)) })
	}
}

func asSM120(b *Backend) { b.multiprocessors, b.modules = 188, kernels.NewModules(120, 99<<10) }

func lowerStep(c *compiler, batch *backend.Batch) []launch.Record {
	c.stream.Check(c.slots.table.Enter(batch))
	return slices.Concat(c.lowerPrologue(batch, &c.flights[0]), c.lowerBody())
}

// allocationOf returns the start of the allocation that holds all of an access, or 0.
func allocationOf(c *compiler, a launch.Access) driver.Address {
	for _, m := range c.memory.Allocations {
		if a.At >= m.Start && a.At.Plus(a.Bytes) <= m.Start.Plus(m.Bytes) {
			return m.Start
		}
	}
	return 0
}

func describeRecord(c *compiler, r *launch.Record) string {
	if r.Kind != launch.Kernel || r.Op == launch.NoOp {
		return fmt.Sprintf("a record of kind %d in operation %d", r.Kind, r.Op)
	}
	return fmt.Sprintf("%v in %+v of %d tokens", r.Kernel, c.program.Ops[r.Op].Where(), c.step.tokenCount)
}

func TestRecordsStayWithinTheirMemory(t *testing.T) {
	eachDryRun(t, func(t *testing.T, c *compiler) {
		for _, batch := range sampleBatches(c.program) {
			for _, r := range lowerStep(c, batch) {
				if g := r.Grid; r.Kind == launch.Kernel && (g.X < 1 || max(g.Y, g.Z) > 65535 || g.Threads > 1024 || g.SharedBytes > c.backend.modules.SharedBytes(r.Kernel)) {
					t.Errorf("%s has the grid %+v", describeRecord(c, &r), g)
				}
				for _, a := range r.Accesses() {
					// The experts' slab is no arena's.
					if fromSlab := r.OnCopyStream && !a.Writes && c.backend.pinRefusal == nil; !fromSlab && allocationOf(c, a) == 0 {
						t.Errorf("%s: %+v is in no allocation", describeRecord(c, &r), a)
					}
					for _, b := range c.buffers {
						if b != nil && (a.At == b.values || a.At == b.staged) && b.rows < c.rowsOf(r.Op) {
							t.Errorf("%s: %s has room for %d rows", describeRecord(c, &r), a.Name, b.rows)
						}
					}
				}
			}
		}
	})
}

// unwrittenReads returns the reads of scratch that no earlier record of the step wrote.
func unwrittenReads(c *compiler, records []launch.Record) (faults []string) {
	written := map[driver.Address]bool{c.weights: true, c.sampled: true, c.cache.data: true, c.slots.data: true, c.copier.args.Regions: true}
	for key, scratch := range c.scratch {
		if key == "hidden rows" && c.step.drafts || strings.HasPrefix(fmt.Sprint(key), "{zeros ") {
			written[cmp.Or(scratch.(*buffer).values, scratch.(*buffer).staged)] = true
		}
	}
	written[driver.Address(uintptr(unsafe.Pointer(&c.flights[0].description[0])))] = true
	for _, at := range c.vectors {
		written[at] = true
	}
	for _, rope := range c.ropes {
		written[rope.Turns] = true
	}
	for i := 0; c.offload != nil && i < len(c.offload.Layers); i++ {
		written[c.offload.Layers[i].Places] = true
	}
	for i, r := range records {
		if chain := chainAt(records, i); chain != nil && slices.ContainsFunc(chain.Stages[:], func(s kernels.ChainStage) bool { return s.Kind == kernels.StageByPart }) {
			written[allocationOf(c, launch.Access{At: chain.Router.Logits})] = true // It has the router too.
		}
		if r.Kind == launch.Kernel && r.Kernel == kernels.ID(kernels.PackMatrix) { // It writes through the products' type of matrix.
			written[allocationOf(c, launch.Access{At: launch.ArgsOf[kernels.PackingArgs](&r).Matrix.Data})] = true
		}
		accesses := r.Accesses()
		for _, a := range accesses {
			if fromHost := r.Kind == launch.Copy && (r.Op == launch.NoOp || c.offload != nil); !a.Writes && !fromHost && !written[allocationOf(c, a)] {
				faults = append(faults, describeRecord(c, &r)+" reads "+a.Name)
			}
		}
		for _, a := range accesses {
			if a.Writes {
				written[allocationOf(c, a)] = true
			}
		}
	}
	return faults
}

func TestNoRecordReadsWhatNoneHasWritten(t *testing.T) {
	eachDryRun(t, func(t *testing.T, c *compiler) {
		for _, batch := range sampleBatches(c.program) {
			records := lowerStep(c, batch)
			if faults := unwrittenReads(c, records); faults != nil {
				t.Error(faults)
			}
			first, _ := c.stage()
			if unwrittenReads(c, slices.DeleteFunc(records, func(r launch.Record) bool { return r.Op == first })) == nil {
				t.Error("the check passes without the embedding")
			}
		}
	})
}

// The group's queries need not wait for the selection. The keys of a sliced projection need not come before the queries are made, nor
// the experts' input before the router has run.
func TestAPromptsMessagesTravelBesideItsProducts(t *testing.T) {
	share, err := program.Shard(synthModel(t, "tiny,hidden=512,dense=0,moe=2").Program.WithCacheDegree(2), 0, 2)
	if err != nil {
		t.Fatal(err)
	}
	var beside []string // the operations whose kernels run between a copy's start and the wait for it
	travels := false
	batch := &backend.Batch{Tokens: make([]int32, 200), Sequences: []backend.Sequence{{Position: 5000, Count: 200, Pages: make([]int32, 128)}}}
	for _, r := range lowerStep(dryRun(t, share, backend.Options{}, nil), batch) {
		switch {
		case r.OnCopyStream || r.Kind == launch.WaitEvent:
			travels = r.OnCopyStream
		case r.Kind == launch.Kernel && travels && (strings.HasPrefix(r.Kernel.String(), "gem") || r.Kernel == kernels.ID(kernels.ScorePositions)):
			beside = append(beside, share.Ops[r.Op].Where().Name)
		}
	}
	// The last layer's experts run on the outputs alone.
	if want := []string{"attn_query", "indexer", "route", "attn_query", "indexer"}; !slices.Equal(beside, want) {
		t.Errorf("messages travel beside %v, want %v", beside, want)
	}
}

// dryRanks returns dry runs that have agreed on their slices, as ranks that meet do.
func dryRanks(t *testing.T, prog *program.Program, count int) (ranks []*compiler) {
	agreed := true
	for rank := range count {
		share, err := program.Shard(prog, rank, count)
		if err != nil {
			t.Fatal(err)
		}
		ranks = append(ranks, dryRun(t, share, backend.Options{}, nil))
		agreed = agreed && slices.Equal(collective.Layout(ranks[rank].slicing.gathers), collective.Layout(ranks[0].slicing.gathers))
	}
	for _, c := range ranks {
		c.slicesRows = c.slicesRows && agreed
	}
	return ranks
}

// Ranks with no share of an operation lack it, so their programs differ in length. Two ranks have even shares, and slice the rows.
func TestRanksAgreeOnTheirBarriers(t *testing.T) {
	for _, layout := range [][2]int{{4, 1}, {4, 2}, {4, 4}, {2, 1}, {2, 2}} {
		ranks, degree := layout[0], layout[1]
		shape := map[int]string{4: "tiny,hidden=512,dense=1,moe=2", 2: evenShape}[ranks]
		type group struct{ first, members int32 }
		first := map[group][]int32{}
		for rank, c := range dryRanks(t, synthModel(t, shape).Program.WithCacheDegree(degree), ranks) {
			own := map[group][]int32{}
			for _, r := range lowerStep(c, sampleBatches(c.program)[0]) {
				if r.Kind == launch.Kernel && r.Kernel == kernels.ID(kernels.WaitForRanks) {
					b := launch.ArgsOf[kernels.WaitArgs](&r).Barrier
					own[group{b.FirstRank, b.Members}] = append(own[group{b.FirstRank, b.Members}], b.Index)
				}
			}
			if c.step.sliced != (ranks == 2) {
				t.Errorf("of %d ranks, rank %d slices: %v", ranks, rank, c.step.sliced)
			}
			for g, indices := range own {
				if first[g] == nil {
					first[g] = indices
				}
				if !slices.Equal(indices, first[g]) || !slices.IsSorted(indices) {
					t.Errorf("at degree %d, rank %d has the barriers %v, and another %v", degree, rank, indices, first[g])
				}
			}
		}
		if len(first[group{0, int32(ranks)}]) == 0 {
			t.Error("no barrier joins all ranks")
		}
	}
}

func TestLoweringAllocatesNothing(t *testing.T) {
	eachDryRun(t, func(t *testing.T, c *compiler) {
		for _, batch := range sampleBatches(c.program) {
			if n := testing.AllocsPerRun(20, func() { c.lowerPrologue(batch, &c.flights[0]); c.lowerBody() }); n > 0 {
				t.Errorf("a step of %d tokens allocates %v times", len(batch.Tokens), n)
			}
		}
	})
}

// A graph is replayed for every step of its shape.
func TestStepsOfOneShapeHaveTheSameBody(t *testing.T) {
	eachDryRun(t, func(t *testing.T, c *compiler) {
		bodies, compared := map[shape]string{}, 0
		for _, shift := range []int{0, 1, 90} {
			for _, batch := range sampleBatches(c.program) {
				batch.Sequences[0].Position += shift
				if c.lowerPrologue(batch, &c.flights[shift%backend.MaxInFlight]); !c.step.replayable {
					continue
				}
				var body []byte
				for _, r := range c.lowerBody() {
					var args any = r.Args
					if r.Kind == launch.Kernel {
						args = reflect.NewAt(r.Kernel.Args(), unsafe.Pointer(&r.Args[0])).Interface()
					}
					body = fmt.Appendln(body, r.Kind, r.Kernel, r.Grid, args)
				}
				if earlier, ok := bodies[c.step.shape]; ok {
					if compared++; earlier != string(body) || !launch.Capturable(c.body.Records) {
						t.Errorf("%+v cannot be one graph", c.step.shape)
					}
				}
				bodies[c.step.shape] = string(body)
			}
		}
		if compared == 0 {
			t.Error("no shape came twice")
		}
	})
}

// A multiprocessor of sm_120 has 100 KiB of shared memory, of which CUDA keeps 1 for each block.
func TestTwoBlocksOfALargeGEMVFitOnSM120(t *testing.T) {
	c := dryRun(t, synthModel(t, "tiny,vocabulary=65536").Program, backend.Options{}, asSM120)
	records := lowerStep(c, sampleBatches(c.program)[2])
	head := slices.IndexFunc(records, func(r launch.Record) bool { return r.Kernel == kernels.ID(kernels.GEMV) && r.Grid.Y > 188 })
	if g := records[head].Grid; 2*(g.SharedBytes+1<<10) > 100<<10 || g.Threads < 256 {
		t.Errorf("the head's grid for 8 tokens is %+v", g)
	}
}

func TestAPromptsPartsTravelWhileTheyAreMade(t *testing.T) {
	share, err := program.Shard(synthModel(t, "tiny,hidden=2048,heads=32,dense=0,moe=2").Program, 0, 2)
	if err != nil {
		t.Fatal(err)
	}
	c := dryRun(t, share, backend.Options{}, nil)
	var senders []string
	for _, r := range lowerStep(c, sampleBatches(share)[0]) {
		if r.Kind == launch.Kernel && slices.ContainsFunc(r.Accesses(), func(a launch.Access) bool { return strings.HasPrefix(a.Name, "Scatter.") }) {
			senders = append(senders, r.Kernel.String())
		}
	}
	if want := []string{"gemm_loaded", "combine_experts", "gemm_loaded"}; !slices.Equal(senders, want) {
		t.Errorf("%v send their parts of sums, want %v", senders, want)
	}
}

type unknownOp struct{ program.Sample }

func TestUnknownOperationsAreRefused(t *testing.T) {
	prog := &program.Program{}
	prog.Add(&unknownOp{program.Sample{Logits: prog.NewBuffer(8)}})
	if _, err := Footprint(prog, backend.Options{Limits: Traits().Limits}, 0); err == nil || !strings.Contains(err.Error(), "no kernels for *cuda.unknownOp") {
		t.Errorf("got %v", err)
	}
}

func TestOnlyALongPromptAtDepthIsExpanded(t *testing.T) {
	decoding := backend.Sequence{Position: 100, Count: 1}
	for prompt, want := range map[[2]int]expandedRun{
		{32768, 2048}: {token: 1, count: 2048, table: 2, keys: 34816}, {0, 2048}: {}, {131072, 512}: {},
	} {
		batch := &backend.Batch{Sequences: []backend.Sequence{decoding, {Position: prompt[0], Count: prompt[1]}, decoding}}
		if got := absentH100().findExpandedRun(batch); got != want {
			t.Errorf("%d tokens at %d give %+v, want %+v", prompt[1], prompt[0], got, want)
		}
	}
}
