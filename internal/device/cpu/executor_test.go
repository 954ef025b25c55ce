package cpu

import (
	"math"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

func testLimits() device.Limits {
	return device.Limits{Tokens: 300, Sequences: 3, Outputs: 300, Context: 320}
}

// groupedProgram is one layer of grouped-query attention with a feed-forward network.
func groupedProgram() *device.Program {
	const width, heads, keyHeads, dim, vocabulary = 96, 14, 2, 24, 100
	matrix := func(kind quant.Type, cols, rows int) *device.Matrix {
		return &device.Matrix{Name: kind.String(), Type: kind, Cols: cols, Rows: rows, Stack: 1, Data: randomBlock(kind, rows, cols).data}
	}
	p, norm := &device.Program{Vocabulary: vocabulary}, &device.Norm{Weight: randomFloats(width, 1, 1), Epsilon: 1e-5}
	x, kept, logits := p.NewBuffer(width), p.NewBuffer(width), p.NewBuffer(vocabulary)
	query, key, value, out := p.NewBuffer(heads*dim), p.NewBuffer(keyHeads*dim), p.NewBuffer(keyHeads*dim), p.NewBuffer(heads*dim)
	p.Add(
		&device.Embed{Table: matrix(quant.F16, width, vocabulary), Out: x},
		&device.Project{In: x, Norm: norm, Projections: []device.Projection{
			{Matrix: matrix(quant.Q8_0, width, heads*dim), Out: query},
			{Matrix: matrix(quant.BF16, width, keyHeads*dim), Out: key},
			{Matrix: matrix(quant.F32, width, keyHeads*dim), Out: value},
		}},
		&device.GroupedAttention{
			Query: query, Key: key, Value: value, Out: out, Rope: &device.Rope{Frequencies: []float64{1, 0.1, 0.01}},
			Heads: heads, KVHeads: keyHeads, Dim: dim, Scale: 0.2,
		},
		&device.ProjectAdd{In: out, Matrix: matrix(quant.F16, heads*dim, width), Residual: x},
		&device.KeepOutputs{In: x, Out: kept},
		&device.FeedForward{In: kept, Norm: norm, Residual: kept, MLP: device.GatedMLP{
			Gate: matrix(quant.Q8_0, width, 75), Up: matrix(quant.F16, width, 75), Down: matrix(quant.BF16, 75, width),
		}},
		&device.Project{In: kept, Norm: norm, Projections: []device.Projection{{Matrix: matrix(quant.Q8_0, width, vocabulary), Out: logits}}},
		&device.Sample{Logits: logits},
	)
	return p
}

func testPrograms(t *testing.T) map[string]*device.Program {
	t.Helper()
	sparse, dense := syntheticProgram(t, "tiny"), syntheticProgram(t, "tiny")
	for _, op := range dense.Ops {
		if attention, ok := op.(*device.LatentAttention); ok {
			attention.Sparse = false
		}
	}
	return map[string]*device.Program{"sparse": sparse, "dense": dense, "grouped": groupedProgram()}
}

// candidates runs a text in chunks, beside a second sequence if crowded, and returns the choice after each token.
func candidates(t *testing.T, executor device.Executor, text []int32, chunk int, crowded bool) (all []device.Candidate) {
	t.Helper()
	pages := upTo(2 * device.PagesFor(len(text)))
	for at := 0; at < len(text); at += chunk {
		count, batch := min(chunk, len(text)-at), &device.Batch{}
		if crowded {
			batch.Tokens = []int32{int32(at % 7)}
			batch.Sequences = []device.Sequence{{Position: at / chunk, Count: 1, Pages: pages[len(pages)/2:]}}
		}
		for _, id := range text[at:][:count] {
			batch.Outputs = append(batch.Outputs, device.Output{Token: len(batch.Tokens)})
			batch.Tokens = append(batch.Tokens, id)
		}
		batch.Sequences = append(batch.Sequences, device.Sequence{Position: at, Count: count, Pages: pages})
		for _, choice := range runStep(t, executor, batch) {
			if choice.NonFinite {
				t.Fatalf("the logits after position %d are not finite", len(all))
			}
			all = append(all, choice.Candidate)
		}
	}
	return all
}

func TestResultsIgnoreChunksNeighboursAndThreads(t *testing.T) {
	onEveryPath(t, func(t *testing.T, path Path) {
		for name, program := range testPrograms(t) {
			text, random := make([]int32, 270), rand.New(rand.NewPCG(1, 2))
			if path == Portable {
				text = text[:minSegment+10]
			}
			for i := range text {
				text[i] = random.Int32N(int32(program.Vocabulary))
			}
			want := candidates(t, compiled(t, program, Options{Path: path, Threads: 1}, testLimits()), text, len(text), false)
			for _, way := range []struct {
				threads, chunk int
				crowded        bool
			}{{2, 1, false}, {9, 5, true}, {3, 67, true}} {
				executor := compiled(t, program, Options{Path: path, Threads: way.threads}, testLimits())
				for i, got := range candidates(t, executor, text, way.chunk, way.crowded) {
					if got != want[i] {
						t.Fatalf("%s, %+v: position %d gives %v, and %v as one prompt on one thread", name, way, i, got, want[i])
					}
				}
			}
		}
	})
}

func TestStepAllocatesNothing(t *testing.T) {
	onEveryPath(t, func(t *testing.T, path Path) {
		for name, program := range testPrograms(t) {
			executor := compiled(t, program, Options{Path: path, Threads: 2}, testLimits())
			prompt, decode := streamsAt(2, 0, 10), streamsAt(3, 200, 1)
			decode.Outputs[1].Sampling, decode.Outputs[1].Top = device.Sampling{Temperature: 0.7, TopK: 5}, 3
			if count := testing.AllocsPerRun(10, func() { runStep(t, executor, prompt); runStep(t, executor, decode) }); count > 0 {
				t.Errorf("%s: two steps allocate %v times", name, count)
			}
		}
	})
}

func TestScratchDoesNotGrowWithTheContext(t *testing.T) {
	program := syntheticProgram(t, "tiny")
	scratch := func(context int) int {
		limits := testLimits()
		limits.Context = context
		e, err := newBackend(t, Options{Path: Portable, Threads: 2}).compile(program, device.Options{Limits: limits, MaxPages: 1}, unknownMemory)
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = e.Close() }()
		return len(e.memory)
	}
	if short, long := scratch(4096), scratch(1<<20); short != long {
		t.Errorf("scratch takes %d bytes for a short context and %d for a long one", short, long)
	}
}

func TestCacheIsSizedFromMemory(t *testing.T) {
	for _, c := range []struct {
		why           string
		room, weights int64
		want          int
	}{
		{"all that is wanted fits", 1e6, 1e5, 1000},
		{"the weights come first", 1e5, 6e4, 400},
		{"the weights cannot fit anyway", 8e4, 1e9, 100},
		{"there is room for one page", 150, 1e9, 1},
		{"there is no room", 99, 0, 0},
	} {
		if got := cachePages(1000, 100, c.room, c.weights); got != c.want {
			t.Errorf("%s: %d pages, want %d", c.why, got, c.want)
		}
	}
	_, err := newBackend(t, Options{}).compile(groupedProgram(), device.Options{Limits: testLimits()}, 1<<10)
	if err == nil || !strings.Contains(err.Error(), "free some memory") {
		t.Errorf("with 1 KiB of memory the error is %v", err)
	}
}

func TestBadProgramsAreRefused(t *testing.T) {
	head := func(p *device.Program) *device.Matrix { return p.Ops[6].(*device.Project).Projections[0].Matrix }
	for want, spoil := range map[string]func(p *device.Program){
		"its shape needs":       func(p *device.Program) { head(p).Data = head(p).Data[1:] },
		"this back end runs":    func(p *device.Program) { head(p).Type = 35 },
		"not whole Q4_K blocks": func(p *device.Program) { head(p).Type = quant.Q4_K },
		"must be 96 x 100 x 1":  func(p *device.Program) { head(p).Cols = 64 },
		"is 47 wide":            func(p *device.Program) { p.Widths[4]-- },
		"not among":             func(p *device.Program) { p.Ops[7].(*device.Sample).Logits = 99 },
		"cannot share":          func(p *device.Program) { p.Ops[2].(*device.GroupedAttention).KVHeads = 0 },
		"95 weights":            func(p *device.Program) { p.Ops[1].(*device.Project).Norm.Weight = make([]float32, 95) },
		"needs every token":     func(p *device.Program) { p.Ops[5] = p.Ops[2] },
		"no Route":              func(p *device.Program) { p.Ops[5] = &device.Experts{} },
	} {
		program := groupedProgram()
		spoil(program)
		if _, err := newBackend(t, Options{}).Compile(program, device.Options{Limits: testLimits()}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the error is %v, want one with %q", err, want)
		}
	}
}

func TestBadOptionsAreRefused(t *testing.T) {
	for _, options := range []Options{{Threads: -1}, {Threads: 1 << 20}, {Path: "mmx"}} {
		if _, err := New(options); err == nil {
			t.Errorf("%+v are accepted", options)
		}
	}
	for _, options := range []device.Options{{}, {Limits: testLimits(), MemoryShare: 1.5}, {Limits: testLimits(), MaxPages: -1}} {
		if _, err := newBackend(t, Options{}).Compile(groupedProgram(), options); err == nil {
			t.Errorf("%+v are accepted", options)
		}
	}
}

// Choices of experts and positions are comparisons, which a NaN loses without a trace unless it is looked for.
func TestNaNInAChoiceReachesTheLogits(t *testing.T) {
	nan := float32(math.NaN())
	onEveryPath(t, func(t *testing.T, path Path) {
		for _, inIndexer := range []bool{false, true} {
			program := syntheticProgram(t, "tiny")
			for _, op := range program.Ops {
				if route, ok := op.(*device.Route); ok && !inIndexer {
					route.Bias[len(route.Bias)-1] = nan
				}
				if indexer, ok := op.(*device.Select); ok && inIndexer {
					indexer.KeyNorm.Bias[0] = nan
				}
			}
			executor := compiled(t, program, Options{Path: path}, testLimits())
			if choices := runStep(t, executor, streamsAt(1, 0, 40)); !choices[0].NonFinite {
				t.Errorf("in the indexer: %v: the choice is %+v", inIndexer, choices[0])
			}
		}
	})
}

func TestClosedExecutorRefusesSteps(t *testing.T) {
	executor := compiled(t, groupedProgram(), Options{Threads: 2 * runtime.NumCPU()}, testLimits())
	if err := executor.Close(); err != nil {
		t.Fatal(err)
	}
	if err := executor.Submit(streamsAt(1, 0, 1)); err == nil {
		t.Error("a step ran on memory that has been released")
	}
}
