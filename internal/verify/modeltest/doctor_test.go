package modeltest_test

import (
	"os"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/assemble"
	"github.com/lucid/lucid/internal/backend/cuda"
	"github.com/lucid/lucid/internal/longtest"
	"github.com/lucid/lucid/internal/verify/doctor"
	"github.com/lucid/lucid/internal/verify/modeltest"
	"github.com/lucid/lucid/internal/weights/checkpoint"
)

func TestDoctorFindsNoFaultInAnyArchitecture(t *testing.T) {
	t.Run("CPU", func(t *testing.T) {
		longtest.Require(t)
		examineAll(t, func(i int) assemble.Options {
			return assemble.Options{Device: assemble.CPU, Threads: 1, Context: 128, TensorParallel: []int{1, 1, 2}[i%3]}
		})
	})
	t.Run("CUDA", func(t *testing.T) {
		device, err := cuda.Open()
		if err != nil && os.Getenv("LUCID_TEST_GPU") != "1" {
			t.Skipf("needs a GPU: %v", err)
		}
		if err != nil {
			t.Fatal(err)
		}
		defer device.Close()
		examineAll(t, func(int) assemble.Options {
			return assemble.Options{Device: assemble.CUDA, Context: 256, MaxSequences: 16}
		})
	})
}

func examineAll(t *testing.T, optionsFor func(fixture int) assemble.Options) {
	for i, fixture := range modeltest.Fixtures(t) {
		t.Run(fixture.Name, func(t *testing.T) {
			c, err := checkpoint.Open(fixture.Path)
			if err != nil {
				t.Fatal(err)
			}
			defer c.Close()
			report, err := doctor.Examine(t.Context(), c, doctor.Options{Load: optionsFor(i)})
			if err != nil {
				t.Fatal(err)
			}
			passed := func(name string) bool {
				return slices.ContainsFunc(report.Checks, func(c doctor.Check) bool { return c.Name == name && c.Status == doctor.Pass })
			}
			uncached := slices.ContainsFunc(report.Checks, func(c doctor.Check) bool { return c.Name == "pairs.prefix_cache" && c.Status == doctor.Warn })
			if !report.OK || uncached || !passed("file.weights") || !passed("engine.program") || !passed("engine.operations") {
				t.Errorf("%s\n%+v", report.Summary, report.Checks)
			}
		})
	}
}
