package load

import (
	"errors"
	"io/fs"
	"log/slog"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/engine/enginetest"
	"github.com/lucid/lucid/internal/model"
)

// A smallBackend has memory for so many pages.
type smallBackend int

func (smallBackend) Name() string { return "small" }
func (smallBackend) Close() error { return nil }

func (pages smallBackend) Compile(_ *device.Program, options device.Options) (device.Executor, error) {
	return enginetest.New(enginetest.Options{Limits: options.Limits, Pages: int(pages)}), nil
}

func TestTheContextIsLoweredOnlyIfItWasNotAskedFor(t *testing.T) {
	m := &model.Model{Config: model.Config{ContextLength: 1000}, Program: &device.Program{Vocabulary: 10}}
	for _, test := range []struct {
		pages, asked, want int
		message            string
	}{
		{pages: 16, want: 1000},
		{pages: 10, asked: 640, want: 640},
		{pages: 10, want: 640, message: "lowered\" from=1000 to=640"},
		{pages: 10, asked: 641, message: "641 tokens does not fit: the memory left for the cache holds 640"},
	} {
		var said strings.Builder
		options := Options{Context: test.asked, Log: slog.New(slog.NewTextHandler(&said, &slog.HandlerOptions{Level: slog.LevelWarn}))}
		got := 0
		if compiled, err := compileOn(smallBackend(test.pages), engine.Config{}, m, options); err != nil {
			said.WriteString(err.Error())
		} else {
			got = compiled.Config.Limits.Context
		}
		if got != test.want || !strings.Contains(said.String(), test.message) || (said.Len() == 0) != (test.message == "") {
			t.Errorf("%+v: the context is %d, and the message %q", test, got, said.String())
		}
	}
}

func TestAMistypedFileIsNotLookedForOnTheHub(t *testing.T) {
	t.Setenv("HF_HUB_OFFLINE", "1")
	t.Setenv("HF_HUB_CACHE", t.TempDir())
	if _, err := Open(t.Context(), "models/absent.gguf", Options{}); !errors.Is(err, fs.ErrNotExist) || strings.Contains(err.Error(), "taken for") {
		t.Errorf("a missing file gave %v", err)
	}
	if _, err := Open(t.Context(), "models/absent", Options{}); err == nil || !strings.Contains(err.Error(), "taken for a model on Hugging Face") {
		t.Errorf("a name gave %v", err)
	}
}
