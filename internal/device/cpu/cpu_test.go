package cpu

import (
	"testing"

	"github.com/lucid/lucid/internal/accuracy"
	"github.com/lucid/lucid/internal/device/devicetest"
)

func newBackend(t testing.TB, options Options) *Backend {
	t.Helper()
	backend, err := New(options)
	if err != nil {
		t.Fatal(err)
	}
	return backend
}

func TestConformance(t *testing.T) {
	onEveryPath(t, func(t *testing.T, path Path) {
		if path == Portable {
			devicetest.RunSmall(t, newBackend(t, Options{Path: path}))
			return
		}
		devicetest.Run(t, newBackend(t, Options{Path: path}))
	})
}

func TestAccuracy(t *testing.T) {
	onEveryPath(t, func(t *testing.T, path Path) {
		backend := newBackend(t, Options{Path: path})
		if path == Portable { // The other suites take minutes in scalar code.
			t.Run("Tiny", func(t *testing.T) { accuracy.Tiny(t, backend) })
			t.Run("Selection", func(t *testing.T) { accuracy.Selection(t, backend) })
			return
		}
		accuracy.Run(t, backend)
	})
}
