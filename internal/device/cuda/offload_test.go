package cuda

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/lucid/lucid/internal/accuracy"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/devicetest"
)

func offloading(backend device.Backend, all bool) device.Backend {
	return accuracy.With(backend, func(o *device.Options) { o.Offload = &device.Offload{All: all, Threads: 3} })
}

// partly keeps some experts on the GPU, and has the others visit a few at a time.
func partly(b *Backend) *Backend {
	b.residentShare, b.visitBytes = 0.4, 600<<10
	return b
}

func TestOffload(t *testing.T) {
	t.Run("all", func(t *testing.T) {
		backend := offloading(openGPU(t), true)
		devicetest.RunMatching(t, backend, `^(experts/(Q4_K|IQ2_S|crowded)|step/(glm/|drafts|sources))`)
		accuracy.PicoScoresBriefly(t, backend)
	})
	t.Run("some", func(t *testing.T) {
		backend := offloading(partly(openGPU(t)), false)
		devicetest.RunMatching(t, backend, `^(experts/(Q4_K|IQ2_S|crowded)|step/sources)`)
		accuracy.Tiny(t, backend)
		accuracy.PicoScoresBriefly(t, backend)
		accuracy.PicoAnswers(t, backend)
	})
	t.Run("unpinned", func(t *testing.T) {
		b := partly(openGPU(t))
		b.pinRefusal = errors.New("the test forbids it")
		devicetest.RunMatching(t, offloading(b, false), `^experts/(Q4_K|crowded)`)
	})
	t.Run("ranks", func(t *testing.T) {
		accuracy.PicoScoresBriefly(t, offloading(sharedRanks(t, 3, func(_ int, b *Backend) { partly(b) }), false))
	})
	t.Run("deterministic", func(t *testing.T) { accuracy.Deterministic(t, offloading(partly(openGPU(t)), false)) })
}

func TestUsedExpertsMoveToTheGPU(t *testing.T) {
	for _, deterministic := range []bool{false, true} {
		program := tinyProgram(t)
		var favourites []int32
		for _, op := range program.Ops {
			if route, ok := op.(*device.Route); ok {
				route.Bias, favourites = make([]float32, route.Router.Rows), nil
				for expert := route.Router.Rows - route.Used; expert < route.Router.Rows; expert++ {
					route.Bias[expert], favourites = 2, append(favourites, int32(expert))
				}
			}
		}
		b := openGPU(t)
		b.residentShare = 0.5
		limits := device.Limits{Tokens: 1, Sequences: 1, Outputs: 1, Context: device.PageSize}
		compiled, err := offloading(b, false).Compile(program, device.Options{Limits: limits, Deterministic: deterministic})
		if err != nil {
			t.Fatal(err)
		}
		checker := devicetest.NewChecker(program, compiled, devicetest.Coverage{})
		for position := range 40 {
			batch := &device.Batch{
				Tokens: []int32{int32(position)}, Outputs: []device.Output{{}},
				Sequences: []device.Sequence{{Position: position, Count: 1, Pages: []int32{0}}},
			}
			if _, err := checker.Step(batch); err != nil {
				t.Fatal(err)
			}
		}
		for _, verdict := range checker.Verdicts() {
			if verdict.Failed() {
				t.Error(verdict)
			}
		}
		for _, l := range compiled.(*executor).offload.layers {
			for _, expert := range favourites {
				if resident := l.order[:l.resident]; slices.Contains(resident, expert) == deterministic {
					t.Errorf("deterministic %t: the GPU has experts %v, and all tokens chose %v", deterministic, resident, favourites)
				}
			}
		}
		if err := compiled.Close(); err != nil {
			t.Error(err)
		}
	}
}

func TestExpertsTradePlacesOnlyForAClearGain(t *testing.T) {
	l := &offloadedLayer{order: []int32{3, 0, 2, 1}, resident: 2, uses: make([]atomic.Int32, 4)}
	for range 5000 {
		l.count([]int32{0 + onGPU, 1, 2, 3 + onGPU, -1})
	}
	if _, _, worthwhile := l.bestTrade(); worthwhile {
		t.Error("experts that are used alike trade places")
	}
	// Old uses fade, so a change shows in fewer steps than came before it.
	for range 1000 {
		l.count([]int32{1, 3 + onGPU})
	}
	if cold, hot, worthwhile := l.bestTrade(); cold != 1 || hot != 3 || !worthwhile {
		t.Errorf("places %d and %d trade: %t", cold, hot, worthwhile)
	}
}
