package cuda

import (
	"maps"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/measure/synth"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// TestTour launches every kernel of a step in a few small steps. It is the workload for compute-sanitizer, under which
// the other tests are very slow.
func TestTour(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) {
		unseen := map[string]bool{}
		for id := range kernels.ID(kernels.Count) {
			unseen[id.String()] = true
		}
		// Loading runs the first on another stream, the next needs a profile, and the others need Hopper.
		delete(unseen, "pack_matrix")
		delete(unseen, "timestamp")
		for _, name := range []string{"gemm_loaded", "score_prompt_positions", "attend_latent_prompt", "attend_latent_in_pairs", "arrange_keys", "attend_segment_in_cluster", "attend_heads_256_prompt", "attend_heads_256_prompt_ordered", "transpose_matrices", "join_queries", "gather_latents"} {
			unseen[name] = device.modules.Hopper()
		}
		unseen["gemm"] = !device.modules.Hopper()
		for _, name := range []string{"gemm_cluster", "gemm_held", "attend_latent_cluster"} {
			unseen[name] = device.modules.Capability >= 90
		}
		maps.DeleteFunc(unseen, func(_ string, wanted bool) bool { return !wanted })
		device.alwaysExpand = true
		latent, grouped := synthModel(t, "tiny,hidden=512,dense=0,moe=2,index-heads=32").Program, groupedProgram()
		share, err := program.Shard(latent.WithCacheDegree(3), 0, 3)
		if err != nil {
			t.Fatal(err)
		}
		headless, err := program.Shard(latent.WithCacheDegree(4), 3, 4)
		if err != nil {
			t.Fatal(err)
		}
		chained, err := program.Shard(synthModel(t, chainShape+",top-k=160").Program.WithCacheDegree(2), 0, 2)
		if err != nil {
			t.Fatal(err)
		}
		dense := synthModel(t, "flash,hidden=256,heads=2,dense=2,moe=0,dense-width=256,vocabulary=512").Program
		recurrent := synthModel(t, "tiny-qwen,moe=2,interval=2").Program
		for _, stop := range []struct {
			program *program.Program
			options backend.Options
		}{
			{latent, backend.Options{}}, {latent, backend.Options{Deterministic: true}},
			{latent, backend.Options{Deterministic: true, FP8Cache: true}},
			{share, backend.Options{FP8Cache: true}},
			{share, backend.Options{Deterministic: true}}, {headless, backend.Options{}}, {chained, backend.Options{}}, {chained, backend.Options{Deterministic: true}},
			{latent, backend.Options{Offload: &backend.Offload{All: true, Threads: 2}}},
			{grouped, backend.Options{}}, {grouped, backend.Options{Deterministic: true}},
			{wideProgram(), backend.Options{}}, {wideProgram(), backend.Options{Deterministic: true}}, {dense, backend.Options{}}, {dense, backend.Options{Deterministic: true}},
			{synthModel(t, "tiny,hidden=2304,dense=0,moe=2").Program, backend.Options{Deterministic: true}}, // Its experts are summed in parts.
			{recurrent, backend.Options{}}, {recurrent, backend.Options{Deterministic: true}}, {synthModel(t, "tiny-glm5.3,moe=1").Program, backend.Options{}},
		} {
			tour(t, device, stop.program, stop.options, func(kernel string) { delete(unseen, kernel) })
		}
		if len(unseen) > 0 {
			t.Errorf("the tour misses %v", slices.Sorted(maps.Keys(unseen)))
		}
	})
}

func tour(t *testing.T, device *Backend, prog *program.Program, options backend.Options, launched func(kernel string)) {
	options.Limits, options.HostPages = backend.Limits{Tokens: 200, Sequences: 1, Outputs: 7, Context: 40000}, 1
	options.MaxPages = 5 // A long context brings in a second stage of selection.
	compiled, err := device.Compile(prog, options)
	if err != nil {
		t.Fatal(err)
	}
	e := compiled.(*executor)
	sequence := backend.Sequence{Pages: make([]int32, compiled.Pools().Pages)}
	for i := range sequence.Pages {
		sequence.Pages[i] = int32(i)
	}
	steps := []struct{ count, depth int }{{count: 200}, {count: 40}, {count: 20}, {count: 7}, {count: 4}, {count: 2}, {count: 1}}
	if e.expands && options.Deterministic {
		steps = append(steps, []struct{ count, depth int }{{3, fewKeys / 2}, {1, fewKeys}}...)
	}
	for _, step := range steps {
		if sequence.Count = step.count; step.depth > 0 { // in a context that repeats the full pages
			sequence.Position, sequence.Pages = step.depth, append(slices.Repeat(sequence.Pages[:4], step.depth/program.PageSize/4), 4)
		}
		sequence.Settled = sequence.Position + sequence.Count
		batch := &backend.Batch{Sequences: []backend.Sequence{sequence}, Outputs: []backend.Output{{
			Token: sequence.Count - 1, Top: 2, Sampling: backend.Sampling{Temperature: 1, TopK: 40, TopP: 0.5},
			Adjustments: []backend.Adjustment{{ID: 3, Repetition: 2}}, Allowed: slices.Repeat([]uint32{0x55555555}, prog.Vocabulary/32),
		}}}
		if sequence.Count == 2 || sequence.Count == 7 { // as in a step that checks drafts
			batch.Outputs = slices.Repeat(batch.Outputs, sequence.Count)
			for i := range batch.Outputs {
				batch.Outputs[i].Token = i
			}
		}
		for i := range sequence.Count {
			batch.Tokens = append(batch.Tokens, int32(i*37%prog.Vocabulary))
		}
		if sequence.Position > 0 {
			batch.Copies = []backend.Copy{{Direction: backend.ToHost, From: 1}, {Direction: backend.FromHost, To: 1}}
		}
		if err := compiled.Submit(batch); err != nil {
			t.Fatal(err)
		}
		if choices, err := compiled.Wait(); err != nil || choices[0].NonFinite || choices[0].ID%2 != 0 {
			t.Fatalf("a step of %d tokens that allows even ids gave %+v, %v", sequence.Count, choices, err)
		}
		for _, r := range slices.Concat(e.prologue.Records, e.body.Records) {
			if r.Kind == launch.Kernel {
				launched(r.Kernel.String())
			}
		}
		sequence.Position += sequence.Count
	}
	if err := compiled.Close(); err != nil {
		t.Error(err)
	}
}

// groupedProgram has grouped-query attention of each size of head, and experts. Its matrices take the types in turn.
func groupedProgram() *program.Program {
	const hidden, vocabulary, heads, kvHeads = 256, 512, 4, 2
	types, made := quant.Supported(), 0
	stack := func(cols, rows, count int) *program.Matrix {
		kind := types[made%len(types)]
		m := &program.Matrix{Type: kind, Cols: cols, Rows: rows, Stack: count, Data: make([]byte, count*rows*kind.RowBytes(cols))}
		made++
		synth.Fill(kind, m.Data, 0.05, uint64(made))
		return m
	}
	matrix := func(cols, rows int) *program.Matrix { return stack(cols, rows, 1) }
	p := &program.Program{Vocabulary: vocabulary}
	h, kept, logits := p.NewBuffer(hidden), p.NewBuffer(hidden), p.NewBuffer(vocabulary)
	p.Add(&program.Embed{Table: matrix(hidden, vocabulary), Out: h})
	for _, dim := range []int{64, 128, 256} {
		a := &program.GroupedAttention{
			Query: p.NewBuffer(heads * dim), Key: p.NewBuffer(kvHeads * dim), Value: p.NewBuffer(kvHeads * dim), Out: p.NewBuffer(heads * dim),
			Rope: &program.Rope{Frequencies: []float64{1, 0.1}}, Heads: heads, KVHeads: kvHeads, Dim: dim, Scale: 0.1,
		}
		project := &program.Project{In: h}
		for _, out := range []program.Buffer{a.Query, a.Key, a.Value} {
			project.Projections = append(project.Projections, program.Projection{Matrix: matrix(hidden, p.Width(out)), Out: out})
		}
		p.Add(project, a, &program.ProjectAdd{In: a.Out, Matrix: matrix(heads*dim, hidden), Residual: h})
	}
	norm := &program.Norm{Weight: slices.Repeat([]float32{1}, hidden), Epsilon: 1e-5}
	p.Add(
		&program.Route{In: h, Out: p.NewRouting(2, 8), Norm: norm, Router: matrix(hidden, 8), Gating: program.Sigmoid, Used: 2, Scale: 1, Groups: 4, GroupsKept: 2, GroupBest: 2},
		&program.SaveHidden{In: h, Norm: norm},
	)
	mlp := func(count int) program.GatedMLP {
		return program.GatedMLP{Gate: stack(hidden, hidden, count), Up: stack(hidden, hidden, count), Down: stack(hidden, hidden, count)}
	}
	for range 3 {
		routing := p.NewRouting(2, 3)
		p.Add(&program.Route{In: h, Out: routing, Norm: norm, Router: matrix(hidden, 3), Used: 2, Gating: program.Softmax, Scale: 1})
		p.Add(&program.Experts{In: h, Routing: routing, Norm: norm, Routed: mlp(3), Shared: new(mlp(1)), Residual: h})
	}
	head := program.Projection{Matrix: matrix(hidden, vocabulary), Out: logits}
	p.Add(&program.KeepOutputs{In: h, Out: kept}, &program.Project{In: kept, Projections: []program.Projection{head}}, &program.Sample{Logits: logits})
	return p
}

// wideProgram has a product whose columns are worth cutting over blocks.
func wideProgram() *program.Program {
	const hidden, vocabulary = 4096, 4096
	m := &program.Matrix{Type: quant.Q4_K, Cols: hidden, Rows: vocabulary, Stack: 1, Data: make([]byte, vocabulary*quant.Q4_K.RowBytes(hidden))}
	synth.Fill(m.Type, m.Data, 0.05, 1)
	p := &program.Program{Vocabulary: vocabulary}
	h, in, kept, logits := p.NewBuffer(hidden), p.NewBuffer(hidden), p.NewBuffer(hidden), p.NewBuffer(vocabulary)
	p.Add(&program.Embed{Table: m, Out: h}, &program.Embed{Table: m, Out: in}, &program.ProjectAdd{In: in, Matrix: m, Residual: h}, &program.KeepOutputs{In: h, Out: kept})
	p.Add(&program.Project{In: kept, Projections: []program.Projection{{Matrix: m, Out: logits}}}, &program.Sample{Logits: logits})
	return p
}
