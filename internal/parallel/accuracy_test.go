package parallel

import (
	"fmt"
	"os"
	"testing"

	"github.com/lucid/lucid/internal/accuracy"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cpu"
	"github.com/lucid/lucid/internal/device/devicetest"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func cpuRanks(t testing.TB, count int) []device.Backend {
	ranks := make([]device.Backend, count)
	for i := range ranks {
		backend, err := cpu.New(cpu.Options{Ranks: count})
		must(t, err)
		ranks[i] = backend
	}
	return ranks
}

// thorough says whether to run every suite at every cut, which takes minutes.
func thorough() bool { return os.Getenv("LUCID_TEST_ALL_RANKS") == "1" }

func TestAccuracy(t *testing.T) {
	for _, ranks := range []int{1, 2, 3, 4, 8} {
		t.Run(fmt.Sprint("tp", ranks), func(t *testing.T) {
			backend := NewBackend(cpuRanks(t, ranks)...)
			t.Run("Tiny", func(t *testing.T) { accuracy.Tiny(t, backend) })
			// The widest cut, which leaves some ranks idle, stands for the rest, unless there is only scalar code.
			if thorough() || ranks == 8 && len(cpu.Paths()) > 1 {
				t.Run("PicoScores", func(t *testing.T) { accuracy.PicoScoresBriefly(t, backend) })
			}
			if thorough() {
				t.Run("PicoAnswers", func(t *testing.T) { accuracy.PicoAnswers(t, backend) })
				t.Run("Selection", func(t *testing.T) { accuracy.Selection(t, backend) })
				t.Run("SmolLM2", func(t *testing.T) { accuracy.SmolLM2(t, backend) })
				t.Run("TrueSize", func(t *testing.T) { accuracy.TrueSize(t, backend) })
			}
			if thorough() && ranks == 3 {
				t.Run("Conformance", func(t *testing.T) { devicetest.RunSmall(t, backend) })
			}
		})
	}
}
