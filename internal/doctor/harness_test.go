package doctor

import (
	"errors"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cpu"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/gguf"
	"github.com/lucid/lucid/internal/load"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/parallel"
	"github.com/lucid/lucid/internal/pico"
	"github.com/lucid/lucid/internal/synth"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, path string) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(path)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

// random makes a model in memory, whose tensors may be written to.
func random(t *testing.T, text string) *checkpoint.Checkpoint {
	t.Helper()
	shape, err := synth.Parse(text)
	must(t, err)
	c, err := shape.Open()
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

// damagedPico returns a copy of pico-glm5 in which damage has changed the bytes of one tensor.
func damagedPico(t *testing.T, tensor string, damage func(data []byte)) *checkpoint.Checkpoint {
	t.Helper()
	folder := t.TempDir()
	must(t, os.CopyFS(folder, os.DirFS(pico.Dir())))
	whole, err := checkpoint.Open(folder)
	must(t, err)
	path := whole.Lookup(tensor).File
	must(t, whole.Close())
	data, err := os.ReadFile(path)
	must(t, err)
	file, err := gguf.Parse(data)
	must(t, err)
	entry := file.Tensors[slices.IndexFunc(file.Tensors, func(e gguf.Tensor) bool { return e.Name == tensor })]
	damage(data[entry.Offset:][:entry.Size()])
	must(t, os.WriteFile(path, data, 0o600))
	return open(t, folder)
}

// A saboteur is a back end that goes wrong out of the doctor's sight.
type saboteur struct {
	device.Backend
	// build changes the back end's own copy of a program, and submit and trace each step that is run that way.
	build         func(*device.Program)
	options       func(*device.Options)
	submit, trace func(*device.Batch)
	// decode, if set, is a fault that only steps of one token have.
	decode func(*device.Program)
	// fickle, if set, damages a norm during some steps, in the back end's own program.
	fickle *fickleNorm
	// after is called after each operation of a trace.
	after func(op int)
	// choices changes what any step returns.
	choices func([]device.Choice)
	// gpu, if set, makes the executor read its weights back and name its kernels.
	gpu *fakeGPU
}

// A fickleNorm is the norm of one operation, whose first weights are negated during the steps that when picks.
type fickleNorm struct {
	layer   int
	name    string
	when    func(batch *device.Batch, traced bool) bool
	weights []float32
}

func (f *fickleNorm) plant(p *device.Program) {
	i := indexOf(p, f.layer, f.name)
	own := reflect.New(reflect.TypeOf(p.Ops[i]).Elem())
	own.Elem().Set(reflect.ValueOf(p.Ops[i]).Elem())
	field := own.Elem().FieldByName("Norm")
	norm := *field.Interface().(*device.Norm)
	f.weights = slices.Clone(norm.Weight)
	field.Set(reflect.ValueOf(&device.Norm{Weight: f.weights, Epsilon: norm.Epsilon}))
	p.Ops[i] = own.Interface().(device.Op)
}

// toggle starts the fault, or ends it.
func (f *fickleNorm) toggle(batch *device.Batch, traced bool) {
	if f != nil && f.when(batch, traced) {
		for i := range len(f.weights) / 2 {
			f.weights[i] = -f.weights[i]
		}
	}
}

func (s saboteur) Compile(program *device.Program, options device.Options) (device.Executor, error) {
	if s.options != nil {
		s.options(&options)
	}
	compile := func(change func(*device.Program)) (device.Executor, error) {
		own := *program
		own.Ops = slices.Clone(own.Ops)
		if change != nil {
			change(&own)
		}
		return s.Backend.Compile(&own, options)
	}
	if s.fickle != nil {
		s.build = s.fickle.plant
	}
	executor, err := compile(s.build)
	if err != nil {
		return nil, err
	}
	e := &sabotaged{Executor: executor, saboteur: s}
	if s.decode != nil {
		e.decoder, err = compile(s.decode)
	}
	if s.gpu != nil {
		return onFakeGPU{e, s.gpu, program}, err
	}
	return e, err
}

type sabotaged struct {
	device.Executor
	saboteur saboteur
	decoder  device.Executor // traces every step too, and answers for those of one token
}

func altered(batch *device.Batch, change func(*device.Batch)) *device.Batch {
	own := device.Batch{Tokens: slices.Clone(batch.Tokens), Sequences: slices.Clone(batch.Sequences), Outputs: slices.Clone(batch.Outputs)}
	own.States = slices.Clone(batch.States)
	for i := range own.Sequences {
		own.Sequences[i].Pages = slices.Clone(own.Sequences[i].Pages)
	}
	if change != nil {
		change(&own)
	}
	return &own
}

func (e *sabotaged) answer(choices []device.Choice, err error) ([]device.Choice, error) {
	if e.saboteur.choices != nil {
		e.saboteur.choices(choices)
	}
	return choices, err
}

func (e *sabotaged) Submit(batch *device.Batch) error {
	e.saboteur.fickle.toggle(batch, false)
	defer e.saboteur.fickle.toggle(batch, false)
	return e.Executor.Submit(altered(batch, e.saboteur.submit))
}

func (e *sabotaged) Wait() ([]device.Choice, error) { return e.answer(e.Executor.Wait()) }

func (e *sabotaged) Trace(batch *device.Batch, visit func(int, device.Taps) error) ([]device.Choice, error) {
	e.saboteur.fickle.toggle(batch, true)
	defer e.saboteur.fickle.toggle(batch, true)
	batch = altered(batch, e.saboteur.trace)
	seen, unseen := e.Executor, e.decoder
	if unseen != nil {
		if len(batch.Tokens) == 1 {
			seen, unseen = unseen, seen
		}
		if _, err := unseen.Trace(batch, func(int, device.Taps) error { return nil }); err != nil {
			return nil, err
		}
	}
	return e.answer(seen.Trace(batch, func(op int, taps device.Taps) error {
		if e.saboteur.after != nil {
			defer e.saboteur.after(op)
		}
		return visit(op, taps)
	}))
}

func (e *sabotaged) NameKernels(batch *device.Batch, record func(op int, kernel string)) error {
	launches, err := parallel.LaunchesOf(e.Executor, batch)
	for _, launch := range launches {
		record(launch.Op, launch.Kernel)
	}
	return err
}

func (e *sabotaged) Close() error {
	if e.decoder != nil {
		return errors.Join(e.decoder.Close(), e.Executor.Close())
	}
	return e.Executor.Close()
}

// compileWith returns a stand-in for load.Compile, in which each rank's back end is the saboteur's of that index.
func compileWith(built func(*device.Program), ranks ...saboteur) func(*model.Model, load.Options) (*load.Compiled, error) {
	return func(m *model.Model, _ load.Options) (*load.Compiled, error) {
		if built != nil {
			built(m.Program)
		}
		var backends []device.Backend
		for _, rank := range ranks {
			var err error
			if rank.Backend, err = cpu.New(cpu.Options{Threads: 1}); err != nil {
				return nil, err
			}
			backends = append(backends, rank)
		}
		backend := backends[0]
		if len(backends) > 1 {
			backend = parallel.NewBackend(backends...)
		}
		limits := device.Limits{Tokens: 256, Sequences: 8, Outputs: 32, Context: min(m.Config.ContextLength, 1024)}
		executor, err := backend.Compile(m.Program, device.Options{Limits: limits})
		if err != nil {
			return nil, err
		}
		return &load.Compiled{Backend: backend, Executor: executor, Config: engine.Config{Limits: limits, Vocabulary: m.Config.Vocabulary}}, nil
	}
}

// at returns a change of one operation, which it makes to a copy.
func at[T any](layer int, name string, change func(*T)) func(*device.Program) {
	return func(p *device.Program) {
		i := indexOf(p, layer, name)
		own := reflect.New(reflect.TypeFor[T]())
		own.Elem().Set(reflect.ValueOf(p.Ops[i]).Elem())
		if project, ok := own.Interface().(*device.Project); ok {
			project.Projections = slices.Clone(project.Projections)
		}
		change(own.Interface().(*T))
		p.Ops[i] = own.Interface().(device.Op)
	}
}

func indexOf(p *device.Program, layer int, name string) int {
	return slices.IndexFunc(p.Ops, func(op device.Op) bool { return op.Where() == device.Site{Layer: layer, Name: name} })
}

// rewritten returns a copy of a matrix whose bytes have been changed.
func rewritten(m *device.Matrix, change func(data []byte)) *device.Matrix {
	own := *m
	own.Data = slices.Clone(m.Data)
	change(own.Data)
	return &own
}

func swap(a, b []byte) {
	for i := range a {
		a[i], b[i] = b[i], a[i]
	}
}

func listing(r *Report) string {
	var text strings.Builder
	for _, check := range r.Checks {
		text.WriteString(strings.Join([]string{string(check.Status), check.Name, check.Detail, check.Place.String(), check.Cure}, " | ") + "\n")
	}
	return text.String() + r.Summary
}
