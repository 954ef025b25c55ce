package cuda

import (
	"fmt"
	"os"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/verify/conformance"
	"github.com/lucid/lucid/internal/verify/modeltest"
)

// openGPU skips the test without a GPU, unless LUCID_TEST_GPU=1 says that there should be one.
func openGPU(t testing.TB) *Backend {
	t.Helper()
	device, err := Open()
	if err != nil && os.Getenv("LUCID_TEST_GPU") == "1" {
		t.Fatal(err)
	}
	if err != nil {
		t.Skipf("needs a GPU: %v", err)
	}
	t.Cleanup(func() {
		if err := device.Close(); err != nil {
			t.Error(err)
		}
	})
	return device
}

// eachVariant runs a suite with the GPU's own kernels, and with those that need only sm_80.
func eachVariant(t *testing.T, suite func(*testing.T, *Backend)) {
	for _, variant := range []struct{ name, baseline string }{{"native", "0"}, {"baseline", "1"}} {
		t.Run(variant.name, func(t *testing.T) {
			t.Setenv(baselineVariable, variant.baseline)
			suite(t, openGPU(t))
		})
	}
}

func TestConformance(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) { conformance.Run(t, device) })
}

func TestAccuracy(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) { modeltest.Run(t, device) })
}

func TestTrueSize(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) { modeltest.TrueSize(t, device) })
}

func TestDeterministic(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) { modeltest.Deterministic(t, device) })
}

// These have the true heads.
const (
	thinFlash = "flash,hidden=256,dense=2,moe=0,dense-width=256,vocabulary=512"
	thinQwen  = "qwen3.5-35b,hidden=512,moe=2,interval=2,experts=16,vocabulary=512"
)

// The segments' length, their number or the kernels change at each depth.
func TestDeterministicAtDepth(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) {
		t.Run("dense", func(t *testing.T) {
			modeltest.DeterministicAtDepth(t, device, thinFlash, 2560, 3840, fewKeys, 16384, mostTwoPassKeys, 76800)
		})
		t.Run("fp8", func(t *testing.T) {
			modeltest.DeterministicAtDepth(t, modeltest.With(device, func(o *backend.Options) { o.FP8Cache = true }), thinFlash, 2048, 3840, fewKeys, 16384)
		})
		t.Run("sparse", func(t *testing.T) {
			modeltest.DeterministicAtDepth(t, device, "tiny,heads=40,dense=2,moe=0,top-k=2048,context=8192", 2048, 4096)
		})
		t.Run("grouped", func(t *testing.T) {
			modeltest.DeterministicAtDepth(t, device, "tiny-qwen,moe=2,interval=1,context=65536", 1024, 2560, 16384, 32768)
		})
		t.Run("recurrent", func(t *testing.T) {
			modeltest.DeterministicAtDepth(t, device, thinQwen, 1024, 2560, 16384, 32768)
		})
	})
	t.Run("split cache", func(t *testing.T) {
		modeltest.DeterministicAtDepth(t, splitRanks(t, 2, 2), thinFlash, 512, 7680, 2*fewKeys)
	})
}

// The kernels hold their weights relative to different powers of two, and only such scores make those of a prompt rise within a segment.
func TestDeterministicWithSteepScores(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) {
		for _, factor := range []float32{10, 100} {
			t.Run(fmt.Sprint("latent, times ", factor), func(t *testing.T) {
				modeltest.DeterministicWithSteepScores(t, device, thinFlash, factor, 2560, mostTwoPassKeys)
			})
			t.Run(fmt.Sprint("grouped, times ", factor), func(t *testing.T) { modeltest.DeterministicWithSteepScores(t, device, thinQwen, factor, 2560) })
		}
	})
}

func TestConformanceWhenDeterministic(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) {
		conformance.Run(t, modeltest.With(device, func(o *backend.Options) { o.Deterministic = true }))
	})
}

// In service only long prompts are expanded, which these cases lack.
func TestExpandedHeads(t *testing.T) {
	device := openGPU(t)
	if device.alwaysExpand = true; !device.modules.Hopper() {
		t.Skip("needs a GPU with wgmma")
	}
	t.Run("Conformance", func(t *testing.T) { conformance.RunMatching(t, device, `^(latent/|soiled|step/)`) })
	t.Run("TrueSize", func(t *testing.T) { modeltest.TrueSize(t, device) })
	t.Run("or in pairs", func(t *testing.T) {
		conformance.RunMatching(t, modeltest.With(device, func(o *backend.Options) { o.Deterministic = true }), `^(latent/[a-z1]|soiled|step/)`)
	})
}

func TestLongContext(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) { modeltest.LongContext(t, device) })
}

func TestFP8Cache(t *testing.T) {
	eachVariant(t, func(t *testing.T, device *Backend) {
		fp8 := modeltest.With(device, func(o *backend.Options) { o.FP8Cache = true })
		t.Run("answers", func(t *testing.T) { modeltest.PicoAnswers(t, fp8) })
		t.Run("scores", func(t *testing.T) { modeltest.PicoScores(t, fp8) })
		t.Run("deterministic scores", func(t *testing.T) {
			modeltest.PicoScores(t, modeltest.With(fp8, func(o *backend.Options) { o.Deterministic = true }))
		})
	})
}
