package cuda

import (
	"os"
	"testing"

	"github.com/lucid/lucid/internal/accuracy"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/devicetest"
)

// openGPU skips the test without a GPU, unless LUCID_TEST_GPU=1 says that there should be one.
func openGPU(t testing.TB) *Backend {
	t.Helper()
	backend, err := Open()
	if err != nil && os.Getenv("LUCID_TEST_GPU") == "1" {
		t.Fatal(err)
	}
	if err != nil {
		t.Skipf("needs a GPU: %v", err)
	}
	t.Cleanup(func() {
		if err := backend.Close(); err != nil {
			t.Error(err)
		}
	})
	return backend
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
	eachVariant(t, func(t *testing.T, backend *Backend) { devicetest.Run(t, backend) })
}

func TestAccuracy(t *testing.T) {
	eachVariant(t, func(t *testing.T, backend *Backend) { accuracy.Run(t, backend) })
}

func TestDeterministic(t *testing.T) {
	eachVariant(t, func(t *testing.T, backend *Backend) { accuracy.Deterministic(t, backend) })
}

func TestConformanceWhenDeterministic(t *testing.T) {
	eachVariant(t, func(t *testing.T, backend *Backend) {
		devicetest.Run(t, accuracy.With(backend, func(o *device.Options) { o.Deterministic = true }))
	})
}

func TestLongContext(t *testing.T) {
	eachVariant(t, func(t *testing.T, backend *Backend) { accuracy.LongContext(t, backend) })
}

func TestFP8Cache(t *testing.T) {
	eachVariant(t, func(t *testing.T, backend *Backend) {
		fp8 := accuracy.With(backend, func(o *device.Options) { o.FP8Cache = true })
		t.Run("answers", func(t *testing.T) { accuracy.PicoAnswers(t, fp8) })
		t.Run("scores", func(t *testing.T) { accuracy.PicoScores(t, fp8) })
	})
}
