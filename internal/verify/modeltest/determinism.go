package modeltest

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/measure/synth/synthtest"
	"github.com/lucid/lucid/internal/program"
)

// With returns a back end that changes the options of everything it compiles.
func With(device backend.Backend, change func(*backend.Options)) backend.Backend {
	return changed{device, change}
}

type changed struct {
	backend.Backend
	change func(*backend.Options)
}

func (c changed) Compile(prog *program.Program, options backend.Options) (backend.Executor, error) {
	c.change(&options)
	return c.Backend.Compile(prog, options)
}

// optionsOf returns what [With] has changed.
func optionsOf(device backend.Backend) (options backend.Options) {
	for c, wrapped := device.(changed); wrapped; c, wrapped = c.Backend.(changed) {
		c.change(&options)
	}
	return options
}

// Deterministic checks that with [backend.Options.Deterministic] a text's log-probabilities are the same to the bit in
// any chunks, beside other texts, and after a prefix that another sequence cached. Its models reach true sizes, since
// how a back end cuts its sums depends on them, so it is slow without a GPU.
func Deterministic(t *testing.T, device backend.Backend) {
	device = With(device, func(o *backend.Options) { o.Deterministic, o.Tokens, o.Outputs = true, 1024, 1024 })
	_, long := picoGoldens()
	goldens := slices.Concat(tinyGoldens(t), long[:1])
	for _, fixture := range Fixtures(t, "qwen3moe", "glm4moe", "deepseek-v3.2", "qwen3.5-moe", "glm-5.3-flash") {
		goldens = append(goldens, fixture.golden())
	}
	for _, golden := range goldens {
		t.Run(golden.name, func(t *testing.T) {
			ids := golden.texts[0].IDs
			golden.check(t, [][]float64{sameBits(t, device, load(t, open(t, golden.path)).Program, ids)}, golden.limits().on(device))
		})
	}
	for _, shape := range []string{"flash,moe=2,vocabulary=4096", "glm5,dense=1,moe=2,experts=16,vocabulary=4096", "qwen3.5-35b,moe=2,interval=2,experts=32,vocabulary=4096"} {
		t.Run(shape, func(t *testing.T) {
			skipUnlessLong(t, device)
			prog := sensitiveProgram(t, shape)
			sameBits(t, device, prog, randomTokens(prog, 2600))
		})
	}
}

// sameBits scores a text in many kinds of step, and returns the log-probabilities that they agree on.
func sameBits(t *testing.T, device backend.Backend, prog *program.Program, ids []int32) []float64 {
	const slots = 20
	r := newRunner(t, device, prog, slots, len(ids))
	texts := []text{{IDs: ids}}
	for i := 1; i < slots; i++ { // They end one after another, so the batch passes through every size.
		texts = append(texts, text{IDs: ids[len(ids)*i/slots:]})
	}
	want := r.score(t, texts[:1], 1024)[0]
	compare := func(steps string, got, want []float64) {
		t.Helper()
		for i := range want {
			if got[i] != want[i] {
				t.Errorf("%s: token %d of %d has %v, and %v in one prompt", steps, i, len(want), got[i], want[i])
				return
			}
		}
	}
	for _, steps := range []struct {
		name         string
		texts, count int
	}{{"token by token", 1, 1}, {"in twos", 1, 2}, {"in chunks", 1, chunk}, {"decoded in a batch", slots, 1}, {"in chunks in a batch", slots, 7}} {
		r.reversePages()
		compare(steps.name, r.scoreTogether(t, texts[:steps.texts], steps.count)[0], want)
	}
	shared := (len(ids) - 2) / program.PageSize / 2
	if prog.HasSlots() { // A slot cannot be wound back to the prefix's end.
		r.score(t, []text{{IDs: ids[:shared*program.PageSize+1]}}, chunk)
	}
	r.pages[0] = slices.Concat(r.pages[0][:shared], r.pages[1][shared:])
	compare("after a cached prefix", r.scoreFrom(t, texts[:1], shared*program.PageSize, 50)[0], want[shared*program.PageSize:])
	return want
}

// sensitiveProgram returns a model with random weights, whose logits show a fault in any layer.
func sensitiveProgram(t *testing.T, text string) *program.Program {
	return load(t, synthtest.OpenSensitive(t, text)).Program
}

func randomTokens(prog *program.Program, count int) []int32 {
	ids, random := make([]int32, count), rand.New(rand.NewPCG(1, 2))
	for i := range ids {
		ids[i] = random.Int32N(int32(prog.Vocabulary))
	}
	return ids
}
