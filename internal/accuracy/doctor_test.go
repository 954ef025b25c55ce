package accuracy_test

import (
	"os"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/accuracy"
	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device/cuda"
	"github.com/lucid/lucid/internal/doctor"
	"github.com/lucid/lucid/internal/load"
)

func TestDoctorFindsNoFaultInAnyArchitecture(t *testing.T) {
	t.Run("CPU", func(t *testing.T) {
		examineAll(t, func(i int) load.Options {
			return load.Options{Device: load.CPU, Threads: 1, Context: 128, TensorParallel: []int{1, 1, 2}[i%3]}
		})
	})
	t.Run("CUDA", func(t *testing.T) {
		backend, err := cuda.Open()
		if err != nil && os.Getenv("LUCID_TEST_GPU") != "1" {
			t.Skipf("needs a GPU: %v", err)
		}
		if err != nil {
			t.Fatal(err)
		}
		defer backend.Close()
		examineAll(t, func(int) load.Options { return load.Options{Device: load.CUDA, Context: 256, MaxSequences: 16} })
	})
}

func examineAll(t *testing.T, optionsFor func(fixture int) load.Options) {
	for i, fixture := range accuracy.Fixtures(t) {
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
			if !report.OK || !passed("file.weights") || !passed("engine.program") || !passed("engine.operations") {
				t.Errorf("%s\n%+v", report.Summary, report.Checks)
			}
		})
	}
}
