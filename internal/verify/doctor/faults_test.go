package doctor

import (
	"encoding/binary"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/lucid/lucid/internal/assemble"
	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/longtest"
	"github.com/lucid/lucid/internal/measure/synth/synthtest"
	"github.com/lucid/lucid/internal/pico"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/checkpoint"
	"github.com/lucid/lucid/internal/weights/quant"
)

const (
	// small has a dense layer 0 and a layer 1 with experts, and keeps 8 positions.
	small = "tiny,dense=1,moe=1,heads=8"
	// denseLatents has latent attention with no indexer, whose heads a GPU may expand.
	denseLatents = "flash,hidden=256,heads=2,dense=1,moe=0,dense-width=256,vocabulary=512"
)

// A fault is planted in the building of the program, or else in the ranks' back ends, where nothing but results shows it.
type fault struct {
	name  string
	built func(*program.Program)
	ranks []faultyBackend
	// want holds what the failed check must say, in its name, place and detail.
	want []string
	// subtle faults may get past the self-test.
	subtle bool
}

func hidden(change func(*program.Program)) []faultyBackend { return []faultyBackend{{build: change}} }

// exchangeHalves loads q_a and kv_a as one fused matrix whose halves are in the wrong order.
func exchangeHalves(op *program.Project) {
	q, kv := op.Projections[0].Matrix, op.Projections[1].Matrix
	rows := slices.Concat(decodedRows(kv), decodedRows(q))
	op.Projections[0].Matrix, op.Projections[1].Matrix = asFloats(q, rows[:q.Rows]), asFloats(kv, rows[q.Rows:])
}

func decodedRows(m *program.Matrix) (rows [][]float32) {
	for i := range m.Stack * m.Rows {
		row := make([]float32, m.Cols)
		quant.Decode(m.Type, row, m.Row(i/m.Rows, i%m.Rows))
		rows = append(rows, row)
	}
	return rows
}

func asFloats(like *program.Matrix, rows [][]float32) *program.Matrix {
	m := &program.Matrix{Name: like.Name, Type: quant.F32, Cols: like.Cols, Rows: like.Rows, Stack: like.Stack}
	for _, x := range slices.Concat(rows...) {
		m.Data = binary.LittleEndian.AppendUint32(m.Data, math.Float32bits(x))
	}
	return m
}

func transposeKeys(op *program.LatentAttention) {
	m, rows := op.KeyUp, decodedRows(op.KeyUp)
	var columns [][]float32
	for i := range m.Stack * m.Cols {
		column := make([]float32, m.Rows)
		for j := range column {
			column[j] = rows[i/m.Cols*m.Rows+j][i%m.Cols]
		}
		columns = append(columns, column)
	}
	op.KeyUp = asFloats(m, columns)
}

func scaleBy576(op *program.LatentAttention) { op.Scale = float32(1 / math.Sqrt(576)) }

func halfSplit(rope *program.Rope) *program.Rope {
	return &program.Rope{Frequencies: rope.Frequencies, HalfSplit: true}
}

// swapNibbles misreads every Q4_K matrix of the experts.
func swapNibbles(op *program.Experts) {
	for _, m := range []**program.Matrix{&op.Routed.Gate, &op.Routed.Up, &op.Routed.Down} {
		if (*m).Type == quant.Q4_K {
			*m = rewritten(*m, func(data []byte) {
				for block := range slices.Chunk(data, 144) {
					for i, b := range block[16:] {
						block[16+i] = b<<4 | b>>4
					}
				}
			})
		}
	}
}

// A forgetfulGroup takes part in the sums, and throws away the result of one of them.
type forgetfulGroup struct {
	backend.Group
	calls, skip int
}

func (g *forgetfulGroup) Sum(values []float32) error {
	if g.calls++; g.calls == g.skip {
		values = slices.Clone(values)
	}
	return g.Group.Sum(values)
}

func engineFaults() []fault {
	const operations, wiring = "engine.operations", "engine.program"
	steps, splitIndexer := 0, at(1, "indexer", func(op *program.Select) { op.Rope = halfSplit(op.Rope) })
	return []fault{
		{name: "q_a and kv_a exchanged by the loader", built: at(1, "attn_input", exchangeHalves),
			want: []string{wiring, "layer 1, operation attn_input, tensor blk.1.attn_q_a.weight"}},
		{name: "q_a and kv_a exchanged by the back end", ranks: hidden(at(1, "attn_input", exchangeHalves)),
			want: []string{operations, "layer 1, operation attn_input, tensor blk.1.attn_q_a.weight, kernel ", " Q8_0 "}},
		{name: "attn_k_b transposed", ranks: hidden(at(0, "attention", transposeKeys)),
			want: []string{operations, "layer 0, operation attention", "attn_k_b"}},
		{name: "softmax scale 576^-0.5 in the model", built: at(0, "attention", scaleBy576),
			want: []string{wiring, "layer 0, operation attention", "Scale is 0.0416"}},
		{name: "softmax scale 576^-0.5 in the kernel", ranks: hidden(at(1, "attention", scaleBy576)),
			want: []string{operations, "layer 1, operation attention"}},
		{name: "decode attention only", ranks: []faultyBackend{{decode: at(1, "attention", func(op *program.LatentAttention) { op.Scale *= 3 })}},
			want: []string{operations, "layer 1, operation attention", "wrong in decode, ", "and right in the first token, prefill"}},
		{name: "half-split RoPE in the indexer only", ranks: hidden(splitIndexer),
			want: []string{operations, "layer 1, operation indexer"}},
		{name: "selection ignored", ranks: hidden(at(0, "attention", func(op *program.LatentAttention) { op.Sparse = false })),
			want: []string{operations, "layer 0, operation attention"}},
		{name: "too few positions selected", ranks: hidden(at(0, "indexer", func(op *program.Select) { op.TopK-- })),
			want: []string{operations, "layer 0, operation indexer", "is not 8 different positions"}},
		{name: "an indexer left out", built: func(p *program.Program) { i := indexOf(p, 1, "indexer"); p.Ops = slices.Delete(p.Ops, i, i+1) },
			want: []string{wiring, "layer 1, operation indexer", "lacks"}},
		{name: "a router fed from the wrong buffer", built: func(p *program.Program) {
			at(1, "route", func(op *program.Route) { op.In = p.Ops[0].(*program.Embed).Out })(p)
		}, want: []string{wiring, "layer 1, operation route", "it reads result 0 of attn_output"}},
		{name: "two experts exchanged", subtle: true, ranks: hidden(at(1, "experts", func(op *program.Experts) {
			size := op.Routed.Down.Bytes() / op.Routed.Down.Stack
			op.Routed.Down = rewritten(op.Routed.Down, func(data []byte) { swap(data[2*size:3*size], data[5*size:]) })
		})), want: []string{operations, "layer 1, operation experts", "experts [2 5]"}},
		{name: "Q4_K decoded wrongly", ranks: hidden(at(1, "experts", swapNibbles)), want: []string{operations, "layer 1, operation experts"}},
		{name: "the shared expert left out", ranks: hidden(at(1, "experts", func(op *program.Experts) { op.Shared = nil })),
			want: []string{operations, "layer 1, operation experts"}},
		{name: "gate and up exchanged", ranks: hidden(at(0, "ffn", func(op *program.FeedForward) { op.MLP.Gate, op.MLP.Up = op.MLP.Up, op.MLP.Gate })),
			want: []string{operations, "layer 0, operation ffn"}},
		{name: "a wrong bias in the router", subtle: true, ranks: hidden(at(1, "route", func(op *program.Route) {
			op.Bias = slices.Clone(op.Bias)
			op.Bias[3] += 0.1
		})),
			want: []string{operations, "layer 1, operation route", "it chose expert"}},
		{name: "experts weighed 3% too much", subtle: true, ranks: hidden(at(1, "route", func(op *program.Route) { op.Scale *= 1.03 })),
			want: []string{operations, "layer 1, operation route", "1.030 times"}},
		{name: "a norm's weights ignored", ranks: hidden(at(0, "attn_query", func(op *program.Project) {
			op.Norm = &program.Norm{Weight: slices.Repeat([]float32{1}, len(op.Norm.Weight)), Epsilon: op.Norm.Epsilon}
		})), want: []string{operations, "layer 0, operation attn_query"}},
		{name: "one row of the head lost", subtle: true, ranks: hidden(at(-1, "logits", func(op *program.Project) {
			head := op.Projections[0].Matrix
			op.Projections[0].Matrix = rewritten(head, func(data []byte) { clear(data[301*head.RowBytes():][:head.RowBytes()]) })
		})), want: []string{operations, "operation logits, tensor output.weight"}},
		{name: "a kernel that makes a NaN", ranks: hidden(at(0, "attention", func(op *program.LatentAttention) { op.Scale = float32(math.NaN()) })),
			want: []string{operations, "the fault is in the engine", "layer 0, operation attention"}},
		{name: "a stale cache page", ranks: []faultyBackend{{trace: func(b *backend.Batch) {
			if s := &b.Sequences[0]; s.Count == 1 && s.Position > program.PageSize {
				s.Pages[0] = 9
			}
		}}}, want: []string{operations, "layer 0, operation indexer", "wrong in decode"}},
		{name: "a wrong log-probability", ranks: []faultyBackend{{choices: func(choices []backend.Choice) {
			for i := range choices {
				choices[i].Logprob -= 0.1
			}
		}}}, want: []string{operations, "operation sample"}},
		{name: "a graph that keeps an old position", subtle: true, ranks: []faultyBackend{{submit: func(b *backend.Batch) {
			if s := &b.Sequences[0]; len(b.Tokens) == 1 && s.Position > 0 {
				s.Position--
			}
		}}}, want: []string{"pairs.decode", "in the engine: layer 0", "tokens, positions or pages"}},
		{name: "a graph that ignores the temperature", subtle: true, ranks: []faultyBackend{{submit: func(b *backend.Batch) {
			for i := range b.Outputs {
				b.Outputs[i].Sampling = backend.Sampling{}
			}
		}}}, want: []string{"pairs.graph", "operation sample"}},
		{name: "a long step loses its last tile", subtle: true, ranks: []faultyBackend{{submit: func(b *backend.Batch) {
			clear(b.Tokens[min(128, len(b.Tokens)):])
		}}}, want: []string{"pairs.long_step", "in the engine: layer 0"}},
		{name: "batched sequences share a page", subtle: true, ranks: []faultyBackend{{submit: func(b *backend.Batch) {
			if last := len(b.Sequences) - 1; last > 0 {
				b.Sequences[last].Pages[0] = b.Sequences[0].Pages[0]
			}
		}}}, want: []string{"pairs.batch", "in the engine: layer 0"}},
		{name: "a stale page in the prefix cache", subtle: true, ranks: []faultyBackend{{submit: func(b *backend.Batch) {
			if s := &b.Sequences[0]; s.Position == program.PageSize && len(b.Outputs) == 1 && s.Count > 1 {
				s.Pages[0] = 50
			}
		}}}, want: []string{"pairs.prefix_cache", "in the engine: layer 0"}},
		{name: "memory that flips bits", subtle: true, ranks: []faultyBackend{{choices: func(choices []backend.Choice) {
			if steps++; len(choices) > 0 {
				choices[0].Score += float32(steps) * 1e-5
			}
		}}}, want: []string{"hardware.repeat", "the fault is in the hardware"}},

		{name: "two ranks given one slice", ranks: []faultyBackend{{}, {build: func(p *program.Program) {
			// The whole tensor and the rank's operation are changed in place, as a faulty plan would have made them.
			op := p.Ops[indexOf(p, 1, "attn_query")].(*program.Project)
			op.Projections[0].Matrix = firstRank(op.Projections[0].Matrix)
		}}}, want: []string{"engine.placement", "layer 1, operation attn_query, rank 1, tensor blk.1.attn_q_b.weight", "ranks 0 and 1 have the same slice"}},
		{name: "a rank uploads the wrong heads", ranks: []faultyBackend{{}, {build: at(0, "attention", func(op *program.LatentAttention) {
			op.ValueUp = rewritten(op.ValueUp, func(data []byte) { swap(data[:len(data)/2], data[len(data)/2:]) })
		})}}, want: []string{operations, "layer 0, operation attention, rank 1"}},
		{name: "one rank's part of a sum", ranks: []faultyBackend{{}, {build: at(0, "ffn", func(op *program.FeedForward) { op.MLP.Gate = op.MLP.Up })}},
			want: []string{operations, "layer 0, operation ffn, rank 1", "only this rank's part"}},
		{name: "one rank's copy of a replicated matrix", subtle: true, ranks: []faultyBackend{{}, {build: at(0, "attn_input", exchangeHalves)}},
			want: []string{operations, "layer 0, operation attn_input, rank 1", "differs"}},
		{name: "rank 0's indexer", ranks: []faultyBackend{{build: splitIndexer}, {}}, want: []string{operations, "layer 1, operation indexer, rank 0"}},
		{name: "rank 1's indexer", ranks: []faultyBackend{{}, {build: splitIndexer}}, want: []string{operations, "layer 1, operation indexer, rank 1"}},
		{name: "a rank's embeddings are a row off", subtle: true, ranks: []faultyBackend{{}, {build: at(-1, "embed", func(op *program.Embed) { op.First-- })}},
			want: []string{operations, "operation embed, rank 1"}},
		{name: "an all-reduce skipped on one rank", ranks: []faultyBackend{{}, {options: skipSum}},
			want: []string{operations, "layer 0, operation attn_output, rank 1", "the sum over the ranks differs"}},
		{name: "a rank's part left out of an all-reduce", ranks: []faultyBackend{{}, {build: at(1, "attn_output_sum", func(op *program.Sum) { op.Idle = true })}},
			want: []string{operations, "layer 1, operation attn_output", "each rank's part is right"}},
	}
}

// skipSum loses the second sum of the first step. The first is the embedding's.
func skipSum(options *backend.Options) {
	options.Group = &forgetfulGroup{Group: options.Group, skip: 2}
}

// firstRank returns rank 0's slice of a matrix that two ranks share by rows, given rank 1's.
func firstRank(m *program.Matrix) *program.Matrix {
	own := *m
	own.Data = unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(&m.Data[0]), -m.Bytes())), m.Bytes())
	return &own
}

func wantFault(t *testing.T, report *Report, want ...string) {
	t.Helper()
	check, failed := report.Fault()
	text := strings.Join([]string{check.Name, report.Summary, check.Detail, check.Cure}, " | ")
	for _, part := range want {
		if !failed || report.OK || !strings.Contains(text, part) {
			t.Fatalf("the failure does not say %q:\n%s", part, listing(report))
		}
	}
	t.Log(text)
}

func TestFaultsInTheEngineAreNamed(t *testing.T) {
	testFaults(t, synthtest.Open(t, small), slices.Concat(engineFaults(), unlistedFaults()))
}

// testFaults wants each fault named by the doctor, and stopped by the self-test unless it is subtle. Without
// LUCID_TEST_LONG=1 it plants every fourth.
func testFaults(t *testing.T, c *checkpoint.Checkpoint, faults []fault) {
	for i, f := range faults {
		if i%4 != 0 && !longtest.Enabled() {
			continue
		}
		if f.ranks == nil {
			f.ranks = []faultyBackend{{}}
		}
		t.Run(f.name, func(t *testing.T) {
			compile := compileWith(f.built, f.ranks...)
			report, err := Examine(t.Context(), c, Options{compile: compile, memoryBytes: 100_000})
			must(t, err)
			wantFault(t, report, f.want...)
			if f.subtle {
				return
			}
			parts, err := assemble.Read(c, assemble.Options{})
			must(t, err)
			compiled, err := compile(parts.Model, assemble.Options{})
			must(t, err)
			defer compiled.Close()
			if report, err = SelfTest(t.Context(), c, parts, compiled, assemble.Options{}, time.Hour); err == nil || report.Verdict != Engine {
				t.Errorf("the self-test lets it through:\n%s", listing(report))
			}
		})
	}
}

func TestFaultsInTheModelAreNamed(t *testing.T) {
	longtest.Require(t)
	const experts = "blk.2.ffn_down_exps.weight"
	sound := func(t *testing.T) *checkpoint.Checkpoint { return open(t, pico.Dir()) }
	template := func(text string) string {
		path := filepath.Join(t.TempDir(), "template.jinja")
		must(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	overridden := func(assignment string) assemble.Options { return assemble.Options{Overrides: []string{assignment}} }
	for _, f := range []struct {
		name    string
		open    func(*testing.T) *checkpoint.Checkpoint
		options assemble.Options
		want    []string
	}{
		{"a zeroed megabyte", func(t *testing.T) *checkpoint.Checkpoint {
			c := synthtest.Open(t, "tiny,experts=32")
			clear(c.Lookup(experts).Data[12345:][:1<<20])
			return c
		}, assemble.Options{}, []string{"in the file: tensor " + experts, "zero bytes in a row"}},
		{"a NaN scale", func(t *testing.T) *checkpoint.Checkpoint {
			return damagedPico(t, "blk.1.attn_k_b.weight", func(data []byte) { binary.LittleEndian.PutUint16(data[34*100:], 0x7fff) })
		}, assemble.Options{}, []string{"in the file: tensor blk.1.attn_k_b.weight, file ", "pico-glm5-0000", "NaN"}},
		{"a tensor 10,000 times too large", func(t *testing.T) *checkpoint.Checkpoint {
			c := synthtest.Open(t, "tiny,moe=3")
			router := c.Lookup("blk.2.ffn_gate_inp.weight")
			for i, x := range router.Floats() {
				binary.LittleEndian.PutUint32(router.Data[4*i:], math.Float32bits(1e4*x))
			}
			return c
		}, assemble.Options{}, []string{"file.statistics", "tensor blk.2.ffn_gate_inp.weight"}},
		{"a wrong RoPE base", sound, overridden("glm-dsa.rope.freq_base=10000"), []string{"in the settings", "--override-kv glm-dsa.rope.freq_base=1000000"}},
		{"a wrong RoPE pairing", sound, overridden("glm-dsa.rope.half_split=true"), []string{"--override-kv glm-dsa.rope.half_split=false"}},
		{"a wrong gating function", sound, overridden("glm-dsa.expert_gating_func=1"), []string{"--override-kv glm-dsa.expert_gating_func=2"}},
		{"a wrong IndexShare pattern", sound,
			assemble.Options{Overrides: []string{"glm-dsa.attention.indexer.top_k=32", "glm-dsa.attention.indexer.types=true,false,false,false"}},
			[]string{"in the settings", "--override-kv glm-dsa.attention.indexer.types=true,true,true,true"}},
		{"lost merges", sound, overridden("tokenizer.ggml.merges=Ġ t,h e"), []string{"text.tokenizer", "setting tokenizer.ggml.merges"}},
		{"a misspelt override", sound, overridden("glm-dsa.rope.freq_bass=1"), []string{"in the settings", "did you mean"}},
		{"a template that drops answers", func(t *testing.T) *checkpoint.Checkpoint { return synthtest.Open(t, small) },
			assemble.Options{ChatTemplate: template("{{ messages[-1].content }}")}, []string{"text.template", "tokenizer or template", "loses the message"}},
		{"a turn that no stop token ends", sound,
			assemble.Options{ChatTemplate: template("[gMASK]<sop>{% for m in messages %}<|system|>{{ m.content }}{% endfor %}")},
			[]string{"text.stop_tokens", "<|system|>", "--override-kv tokenizer.ggml.eos_token_id="}},
		{"a doubled BOS", func(t *testing.T) *checkpoint.Checkpoint { return synthtest.Open(t, small) },
			assemble.Options{ChatTemplate: template("{{ bos_token }}{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")},
			[]string{"text.template", "BOS token"}},
	} {
		t.Run(f.name, func(t *testing.T) {
			f.options.Device, f.options.Threads, f.options.Context, f.options.MaxSequences = assemble.CPU, 1, program.PageSize, 1
			report, err := Examine(t.Context(), f.open(t), Options{Load: f.options})
			must(t, err)
			wantFault(t, report, f.want...)
		})
	}
}
