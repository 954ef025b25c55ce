package cuda

import (
	"maps"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
	"github.com/lucid/lucid/internal/quant"
	"github.com/lucid/lucid/internal/synth"
)

// TestTour launches every kernel of a step in a few small steps. It is the workload for compute-sanitizer, under which
// the other tests are very slow.
func TestTour(t *testing.T) {
	eachVariant(t, func(t *testing.T, backend *Backend) {
		unseen := map[string]bool{}
		for _, symbols := range backend.kernels.byModule() {
			for _, s := range symbols {
				unseen[s.name] = true
			}
		}
		// Loading runs the first on another stream, and the other needs a profile.
		for _, name := range []string{"pack_matrix", "stamp"} {
			delete(unseen, name)
		}
		latent, grouped := tinyProgram(t), groupedProgram()
		share, err := parallel.Shard(latent, 1, 3)
		if err != nil {
			t.Fatal(err)
		}
		for _, stop := range []struct {
			program *device.Program
			options device.Options
		}{
			{latent, device.Options{}}, {latent, device.Options{Deterministic: true}}, {share, device.Options{FP8Cache: true}},
			{share, device.Options{}}, {latent, device.Options{Offload: &device.Offload{All: true, Threads: 2}}},
			{grouped, device.Options{}}, {grouped, device.Options{Deterministic: true}},
		} {
			tour(t, backend, stop.program, stop.options, func(kernel string) { delete(unseen, kernel) })
		}
		if len(unseen) > 0 {
			t.Errorf("the tour misses %v", slices.Sorted(maps.Keys(unseen)))
		}
	})
}

func tour(t *testing.T, backend *Backend, program *device.Program, options device.Options, launched func(kernel string)) {
	options.Limits = device.Limits{Tokens: 200, Sequences: 1, Outputs: 1, Context: 256}
	compiled, err := backend.Compile(program, options)
	if err != nil {
		t.Fatal(err)
	}
	e := compiled.(*executor)
	e.stream.afterLaunch = launched
	if e.team.widest > 0 && !options.FP8Cache {
		writeToOwnInbox(t, e)
	}
	sequence := device.Sequence{Pages: make([]int32, compiled.Pages())}
	for i := range sequence.Pages {
		sequence.Pages[i] = int32(i)
	}
	for _, sequence.Count = range []int{200, 20, 2, 1} {
		batch := &device.Batch{Sequences: []device.Sequence{sequence}, Outputs: []device.Output{{
			Token: sequence.Count - 1, Top: 2, Sampling: device.Sampling{Temperature: 1, TopK: 40, TopP: 0.5},
			Adjustments: []device.Adjustment{{ID: 3, Repetition: 2}}, Allowed: slices.Repeat([]uint32{0x55555555}, program.Vocabulary/32),
		}}}
		for i := range sequence.Count {
			batch.Tokens = append(batch.Tokens, int32(i*37%program.Vocabulary))
		}
		if err := compiled.Submit(batch); err != nil {
			t.Fatal(err)
		}
		if choices, err := compiled.Wait(); err != nil || choices[0].NonFinite || choices[0].ID%2 != 0 {
			t.Fatalf("a step of %d tokens that allows even ids gave %+v, %v", sequence.Count, choices, err)
		}
		sequence.Position += sequence.Count
	}
	if err := compiled.Close(); err != nil {
		t.Error(err)
	}
}

// writeToOwnInbox has a rank alone use the peers' kernel. The sanitizer runs one kernel at a time, so there can be no other.
func writeToOwnInbox(t *testing.T, e *executor) {
	defer e.backend.leave()
	if err := e.backend.enter(); err != nil {
		t.Fatal(err)
	}
	e.team.peers = exchangeArgs{
		inboxes: [maxRanks]address{allocate[byte](e.memory, inboxBytes)}, ledger: allocate[byte](e.memory, ledgerBytes),
		missing: allocate[int32](e.memory, 1), patience: e.backend.patience, ranks: 1,
	}
	e.team.small, e.team.large, e.team.mostOnOneGPU = byPeerMemory, byPeerMemory, 1
}

// groupedProgram has grouped-query attention of both sizes of head, and experts. Its matrices take the types in turn.
func groupedProgram() *device.Program {
	const hidden, vocabulary, heads, kvHeads = 256, 512, 4, 2
	types, made := quant.Supported(), 0
	stack := func(cols, rows, count int) *device.Matrix {
		kind := types[made%len(types)]
		m := &device.Matrix{Type: kind, Cols: cols, Rows: rows, Stack: count, Data: make([]byte, count*rows*kind.RowBytes(cols))}
		made++
		synth.Fill(kind, m.Data, 0.05, uint64(made))
		return m
	}
	matrix := func(cols, rows int) *device.Matrix { return stack(cols, rows, 1) }
	p := &device.Program{Vocabulary: vocabulary}
	h, kept, logits := p.NewBuffer(hidden), p.NewBuffer(hidden), p.NewBuffer(vocabulary)
	p.Add(&device.Embed{Table: matrix(hidden, vocabulary), Out: h})
	for _, dim := range []int{64, 128} {
		a := &device.GroupedAttention{
			Query: p.NewBuffer(heads * dim), Key: p.NewBuffer(kvHeads * dim), Value: p.NewBuffer(kvHeads * dim), Out: p.NewBuffer(heads * dim),
			Rope: &device.Rope{Frequencies: []float64{1, 0.1}}, Heads: heads, KVHeads: kvHeads, Dim: dim, Scale: 0.1,
		}
		project := &device.Project{In: h}
		for _, out := range []device.Buffer{a.Query, a.Key, a.Value} {
			project.Projections = append(project.Projections, device.Projection{Matrix: matrix(hidden, p.Widths[out]), Out: out})
		}
		p.Add(project, a, &device.ProjectAdd{In: a.Out, Matrix: matrix(heads*dim, hidden), Residual: h})
	}
	norm := &device.Norm{Weight: slices.Repeat([]float32{1}, hidden), Epsilon: 1e-5}
	p.Add(
		&device.Route{In: h, Norm: norm, Router: matrix(hidden, 8), Gating: device.Sigmoid, Used: 2, Scale: 1, Groups: 4, GroupsKept: 2, GroupBest: 2},
		&device.Remember{In: h, Norm: norm},
	)
	mlp := func(count int) device.GatedMLP {
		return device.GatedMLP{Gate: stack(hidden, hidden, count), Up: stack(hidden, hidden, count), Down: stack(hidden, hidden, count)}
	}
	for range 3 {
		p.Add(&device.Route{In: h, Norm: norm, Router: matrix(hidden, 3), Used: 2, Gating: device.Softmax, Scale: 1})
		p.Add(&device.Experts{In: h, Norm: norm, Routed: mlp(3), Shared: new(mlp(1)), Residual: h})
	}
	head := device.Projection{Matrix: matrix(hidden, vocabulary), Out: logits}
	p.Add(&device.KeepOutputs{In: h, Out: kept}, &device.Project{In: kept, Projections: []device.Projection{head}}, &device.Sample{Logits: logits})
	return p
}
