package accuracy

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/synth"
)

// With returns a back end that changes the options of everything it compiles.
func With(backend device.Backend, change func(*device.Options)) device.Backend {
	return changed{backend, change}
}

type changed struct {
	device.Backend
	change func(*device.Options)
}

func (c changed) Compile(program *device.Program, options device.Options) (device.Executor, error) {
	c.change(&options)
	return c.Backend.Compile(program, options)
}

// Deterministic checks that with [device.Options.Deterministic] a text's log-probabilities are the same to the bit in
// any chunks, beside other texts, and after a prefix that another sequence cached. Its models reach true sizes, since
// how a back end cuts its sums depends on them, so it is slow without a GPU.
func Deterministic(t *testing.T, backend device.Backend) {
	backend = With(backend, func(o *device.Options) { o.Deterministic, o.Tokens, o.Outputs = true, 1024, 1024 })
	_, long := picoTrials(t)
	trials := slices.Concat(tinyTrials(t), long[:1])
	for _, fixture := range Fixtures(t, "qwen3moe", "glm4moe", "deepseek-v3.2") {
		trials = append(trials, fixture.trial())
	}
	for _, trial := range trials {
		t.Run(trial.name, func(t *testing.T) {
			ids := trial.texts[0].IDs
			trial.check(t, [][]float64{sameBits(t, backend, load(t, open(t, trial.path)).Program, ids)}, trial.backendLimit)
		})
	}
	for _, shape := range []string{"flash,moe=2,vocabulary=4096", "glm5,dense=1,moe=2,experts=16,vocabulary=4096"} {
		t.Run(shape, func(t *testing.T) {
			skipIfShort(t)
			program := sensitiveProgram(t, shape)
			sameBits(t, backend, program, randomTokens(program, 2600))
		})
	}
}

// sameBits scores a text in many ways, and returns the log-probabilities that they agree on.
func sameBits(t *testing.T, backend device.Backend, program *device.Program, ids []int32) []float64 {
	const slots = 20
	r := newRunner(t, backend, program, slots, len(ids))
	texts := []text{{IDs: ids}}
	for i := 1; i < slots; i++ { // They end one after another, so the batch passes through every size.
		texts = append(texts, text{IDs: ids[len(ids)*i/slots:]})
	}
	want := r.score(t, texts[:1], 1024)[0]
	compare := func(way string, got, want []float64) {
		t.Helper()
		for i := range want {
			if got[i] != want[i] {
				t.Errorf("%s: token %d of %d has %v, and %v in one prompt", way, i, len(want), got[i], want[i])
				return
			}
		}
	}
	for _, way := range []struct {
		name         string
		texts, count int
	}{{"token by token", 1, 1}, {"in twos", 1, 2}, {"in chunks", 1, chunk}, {"decoded in a batch", slots, 1}, {"in chunks in a batch", slots, 7}} {
		r.reversePages()
		compare(way.name, r.scoreTogether(t, texts[:way.texts], way.count)[0], want)
	}
	shared := (len(ids) - 2) / device.PageSize / 2
	r.pages[0] = slices.Concat(r.pages[0][:shared], r.pages[1][shared:])
	compare("after a cached prefix", r.scoreFrom(t, texts[:1], shared*device.PageSize, 50)[0], want[shared*device.PageSize:])
	return want
}

// sensitiveProgram returns a model with random weights, whose logits show a fault in any layer.
func sensitiveProgram(t *testing.T, text string) *device.Program {
	shape, err := synth.Parse(text)
	must(t, err)
	shape.Sensitive = true
	c, err := shape.Open()
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return load(t, c).Program
}

func randomTokens(program *device.Program, count int) []int32 {
	ids, random := make([]int32, count), rand.New(rand.NewPCG(1, 2))
	for i := range ids {
		ids[i] = random.Int32N(int32(program.Vocabulary))
	}
	return ids
}
