package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lucid/lucid/internal/assemble"
	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/measure/synth/synthtest"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/trace"
)

// A fakeGPU gives a CPU's executor the methods that only a GPU's has.
type fakeGPU struct {
	prefix string // of its kernels' names
	// altered is a tensor whose copy differs from the file, in bytes that a sample passes over if unsampled is set.
	altered   string
	unsampled bool
	err       error // of reading back
}

type onFakeGPU struct {
	*faultyExecutor
	*fakeGPU
	program *program.Program
}

func (e onFakeGPU) ReadBack(full bool, goOn func(done, total int64) bool) (*program.Matrix, []float32, error) {
	goOn(1, 2)
	for _, op := range e.program.Ops {
		for _, m := range program.Matrices(op) {
			if m.Name == e.altered && (full || !e.unsampled) {
				return m, nil, nil
			}
		}
		if project, ok := op.(*program.Project); ok && e.altered == fmt.Sprintf("blk.%d.attn_q_a_norm.weight", project.Layer) && project.Name == "attn_query" {
			return nil, project.Norm.Weight, nil
		}
	}
	goOn(2, 2)
	return nil, nil, e.err
}

// Profile runs the step, so it hangs in the first sum unless every rank is in it.
func (e onFakeGPU) Profile(batch *backend.Batch, record func(int, string, time.Duration)) error {
	_, err := e.Trace(batch, func(op int, _ backend.Taps) error {
		record(op, e.prefix+e.program.Ops[op].Where().Name, 0)
		return nil
	})
	return err
}

func TestAlteredWeightsOnADeviceAreNamed(t *testing.T) {
	const tensor = "blk.1.attn_q_b.weight"
	c := synthtest.Open(t, small)
	for place, ranks := range map[string][]faultyBackend{
		"tensor " + tensor:         {{gpu: &fakeGPU{altered: tensor}}},
		"rank 1, tensor " + tensor: {{gpu: &fakeGPU{}}, {gpu: &fakeGPU{altered: tensor}}},
	} {
		compile, want := compileWith(nil, ranks...), "in the hardware: layer 1, operation attn_query, "+place
		parts, err := assemble.Read(c, assemble.Options{})
		must(t, err)
		compiled, err := compile(parts.Model, assemble.Options{})
		must(t, err)
		defer compiled.Close()
		if _, err := SelfTest(t.Context(), c, parts, compiled, assemble.Options{}, time.Hour); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the self-test gives %v, want %q", err, want)
		}

		gpu := ranks[len(ranks)-1].gpu
		gpu.unsampled = true
		report, err := Examine(t.Context(), c, Options{Full: true, compile: compile})
		must(t, err)
		wantFault(t, report, "engine.placement", want)

		// The self-test only samples, and a device that cannot read back may still compute rightly.
		gpu.err = errors.New("out of memory")
		report, err = SelfTest(t.Context(), c, parts, compiled, assemble.Options{}, time.Hour)
		if must(t, err); !strings.Contains(listing(report), "warn | engine.placement") {
			t.Errorf("there is no warning:\n%s", listing(report))
		}
	}
}

func TestAnAlteredNormIsNamedAndReadingBackShowsProgress(t *testing.T) {
	const tensor = "blk.1.attn_q_a_norm.weight"
	told := map[string]int64{}
	options := Options{Full: true, compile: compileWith(nil, faultyBackend{gpu: &fakeGPU{}}, faultyBackend{gpu: &fakeGPU{altered: tensor}})}
	options.Load.Progress = func(task string, _, total int64) { told[task] = total }
	report, err := Examine(t.Context(), synthtest.Open(t, small), options)
	must(t, err)
	wantFault(t, report, "in the hardware: layer 1, operation attn_query, rank 1, tensor "+tensor)
	if told["reading weights"] == 0 || told["reading weights back"] != 4 {
		t.Errorf("the totals of the progress bars are %v", told)
	}
}

func TestKernelsAreNamedOnEachRank(t *testing.T) {
	c := synthtest.Open(t, small)
	ranks := []faultyBackend{{gpu: &fakeGPU{prefix: "a_"}}, {gpu: &fakeGPU{prefix: "b_"}}, {gpu: &fakeGPU{prefix: "a_"}}}
	m, err := assemble.ReadModel(c, assemble.Options{})
	must(t, err)
	compiled, err := compileWith(nil, ranks...)(m, assemble.Options{})
	must(t, err)
	defer compiled.Close()
	recorded, err := trace.Record(t.Context(), compiled.Executor, m.Program, compiled.Config.Limits, "fake", []int32{1, 2, 3})
	must(t, err)
	route := recorded.Tensors[slices.IndexFunc(recorded.Tensors, func(t *trace.Tensor) bool { return t.Name == "blk.1.route" })]
	if want := "a_route on ranks [0 2]; b_route on ranks [1]"; route.Kernel != want {
		t.Errorf("the kernel is %q, want %q", route.Kernel, want)
	}

	ranks[1].build = at(1, "attention", scaleBy576)
	report, err := Examine(t.Context(), c, Options{compile: compileWith(nil, ranks[:2]...)})
	must(t, err)
	if fault, _ := report.Fault(); fault.Place.Kernel != "b_attention" {
		t.Errorf("the kernel should be rank 1's:\n%s", listing(report))
	}
}

func TestAFaultThatOnlyLongPromptsMeetIsNamed(t *testing.T) {
	ranks := intermittent(0, "attn_query", func(b *backend.Batch, _ bool) bool { return b.Sequences[0].AsLong })
	ranks[0].kind = backend.CUDA
	testFaults(t, synthtest.Open(t, denseLatents), []fault{
		{name: "a GPU's", ranks: ranks, want: []string{"layer 0, operation attn_query", "wrong in prefill as in a long prompt"}},
	})
}
