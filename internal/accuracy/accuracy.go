// Package accuracy holds the test suites that check whole models on a back end, against transformers and against
// package reference. A back end's tests call [Run]. Each suite drives the executor directly, and logs what it measured.
//
// This package's own tests hold package reference to the same expected values, within far tighter limits.
package accuracy

import (
	"testing"

	"github.com/lucid/lucid/internal/device"
)

// Run runs the suites that any back end is quick enough for, each as a subtest. It leaves the back end open.
func Run(t *testing.T, backend device.Backend) {
	t.Run("Tiny", func(t *testing.T) { Tiny(t, backend) })
	t.Run("PicoAnswers", func(t *testing.T) { PicoAnswers(t, backend) })
	t.Run("PicoScores", func(t *testing.T) { PicoScores(t, backend) })
	t.Run("IndexShare", func(t *testing.T) { IndexShare(t, backend) })
	t.Run("Selection", func(t *testing.T) { Selection(t, backend) })
	t.Run("SmolLM2", func(t *testing.T) { SmolLM2(t, backend) })
	t.Run("TrueSize", func(t *testing.T) { TrueSize(t, backend) })
	t.Run("SmallPublishedShapes", func(t *testing.T) { SmallPublishedShapes(t, backend) })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("too slow for -short")
	}
}
