//go:build !nomodel

package embedded

import (
	"io/fs"
	"os"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/pico"
)

func TestEveryPartIsEmbedded(t *testing.T) {
	files, err := FS()
	if err != nil {
		t.Fatal(err)
	}
	got, _ := fs.Glob(files, "*")
	want, _ := fs.Glob(os.DirFS(pico.Dir()), "*")
	if len(want) == 0 || !slices.Equal(got, want) {
		t.Errorf("embedded %q, want %q", got, want)
	}
}
