package doctor

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/lucid/lucid/internal/assemble"
	"github.com/lucid/lucid/internal/backend/cuda"
	"github.com/lucid/lucid/internal/longtest"
	"github.com/lucid/lucid/internal/measure/synth/synthtest"
	"github.com/lucid/lucid/internal/pico"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/checkpoint"
)

// wantSound runs the self-test and the whole examination, and wants no failure of either.
func wantSound(t *testing.T, c *checkpoint.Checkpoint, options assemble.Options, verdict Verdict) *Report {
	t.Helper()
	parts, err := assemble.Read(c, options)
	must(t, err)
	compiled, err := assemble.Compile(parts.Model, options)
	must(t, err)
	began := time.Now()
	quick, err := SelfTest(t.Context(), c, parts, compiled, options, time.Hour)
	t.Logf("the self-test took %v:\n%s", time.Since(began), listing(quick))
	must(t, compiled.Close())
	must(t, err)
	report, err := Examine(t.Context(), c, Options{Load: options})
	must(t, err)
	if t.Log(listing(report)); !report.OK || report.Verdict != verdict {
		t.Errorf("the verdict is %s, want %s", report.Verdict, verdict)
	}
	return report
}

// withOutliers gives a few channels of each norm a weight hundreds of times that of the rest, as real models have.
func withOutliers(c *checkpoint.Checkpoint) *checkpoint.Checkpoint {
	for _, tensor := range c.Tensors() {
		if strings.HasSuffix(tensor.Name, "norm.weight") && !strings.HasPrefix(tensor.Name, "output") {
			for i := 3; i < tensor.Elements(); i += 97 {
				binary.LittleEndian.PutUint32(tensor.Data[4*i:], math.Float32bits(30))
			}
		}
	}
	return c
}

func noFalseAlarms(t *testing.T, options assemble.Options) {
	t.Run("pico", func(t *testing.T) {
		report := wantSound(t, open(t, pico.Dir()), options, Healthy)
		if slices.ContainsFunc(report.Checks, func(c Check) bool { return c.Status != Pass }) {
			t.Error("not every check passed")
		}
	})
	t.Run("random", func(t *testing.T) { wantSound(t, synthtest.Open(t, small), options, Noise) })
	t.Run("outliers", func(t *testing.T) { wantSound(t, withOutliers(synthtest.Open(t, small)), options, Noise) })
	t.Run("dense latents", func(t *testing.T) { wantSound(t, synthtest.Open(t, denseLatents), options, Noise) })
	if options.FP8Cache {
		return
	}
	t.Run("SmolLM2", func(t *testing.T) {
		path := downloaded(t, smolLM2)
		c := open(t, path)
		if report := wantSound(t, c, options, Healthy); slices.ContainsFunc(report.Checks, func(c Check) bool { return c.Status == Warn }) {
			t.Error("there is a warning")
		}
		if options.Device == assemble.CPU { // A model that can predict needs its tokenizer.
			c = open(t, path)
			c.Files, options.Context = fstest.MapFS{}, program.PageSize
			report, err := Examine(t.Context(), c, Options{Load: options})
			must(t, err)
			wantFault(t, report, "text.tokenizer")
		}
	})
}

func TestNoFalseAlarm(t *testing.T) {
	t.Run("CPU", func(t *testing.T) { noFalseAlarms(t, assemble.Options{Device: assemble.CPU, Threads: 1}) })
	t.Run("CUDA", func(t *testing.T) {
		device, err := cuda.Open()
		if err != nil && os.Getenv("LUCID_TEST_GPU") != "1" {
			t.Skipf("needs a GPU: %v", err)
		}
		must(t, err)
		must(t, device.Close())
		options := assemble.Options{Device: assemble.CUDA, MaxSequences: 16}
		noFalseAlarms(t, options)
		options.Deterministic = true
		t.Run("deterministic", func(t *testing.T) { noFalseAlarms(t, options) })
		options.Deterministic, options.FP8Cache = false, true
		t.Run("fp8", func(t *testing.T) { noFalseAlarms(t, options) })
		options.FP8Cache, options.CPUMoE, options.Speculate = false, true, 2
		t.Run("experts in RAM", func(t *testing.T) { wantSound(t, open(t, pico.Dir()), options, Healthy) })
	})
}

func TestNoFalseAlarmOnRanks(t *testing.T) {
	longtest.Require(t)
	for _, ranks := range []int{3, 8} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			wantSound(t, synthtest.Open(t, small), assemble.Options{Device: assemble.CPU, Threads: 1, TensorParallel: ranks}, Noise)
		})
	}
}

func TestNoFalseAlarmWithLittleRoom(t *testing.T) {
	c := synthtest.Open(t, small)
	for _, context := range []int{1, 2, 11, 40, 64, 100} {
		t.Run(fmt.Sprint(context), func(t *testing.T) {
			parts, err := assemble.Read(c, assemble.Options{})
			must(t, err)
			options := assemble.Options{Device: assemble.CPU, Threads: 1, Context: context, MaxSequences: 1}
			compiled, err := assemble.Compile(parts.Model, options)
			must(t, err)
			defer compiled.Close()
			_, err = SelfTest(t.Context(), c, parts, compiled, options, time.Hour)
			must(t, err)
			if context == 1 || context == program.PageSize {
				report, err := Examine(t.Context(), c, Options{Load: options})
				if must(t, err); !report.OK {
					t.Error(listing(report))
				}
			}
		})
	}
}

// withoutTokenizer opens a copy of a folder's GGUF files, in which the tokenizer's keys have other names.
func withoutTokenizer(t *testing.T, folder string) *checkpoint.Checkpoint {
	t.Helper()
	copied := t.TempDir()
	paths, err := filepath.Glob(filepath.Join(folder, "*.gguf"))
	must(t, err)
	for _, path := range paths {
		data, err := os.ReadFile(path)
		must(t, err)
		must(t, os.WriteFile(filepath.Join(copied, filepath.Base(path)), bytes.ReplaceAll(data, []byte("tokenizer."), []byte("forgotten.")), 0o600))
	}
	return open(t, copied)
}

func TestEngineIsCheckedWithoutATokenizer(t *testing.T) {
	folder := t.TempDir()
	synthtest.Write(t, small, filepath.Join(folder, "random.gguf"))
	untrained := withoutTokenizer(t, folder)
	cpu := Options{Load: assemble.Options{Device: assemble.CPU, Threads: 1}}
	report, err := Examine(t.Context(), untrained, cpu)
	must(t, err)
	if text := listing(report); report.Verdict != Noise || !strings.Contains(text, "pass | pairs.generation") || !strings.Contains(text, "warn | text.tokenizer") {
		t.Errorf("random weights need no tokenizer:\n%s", text)
	}
	report, err = Examine(t.Context(), untrained, Options{compile: compileWith(nil, hidden(at(1, "attention", scaleBy576))...)})
	must(t, err)
	wantFault(t, report, "in the engine: layer 1, operation attention")
	cpu.Load.Overrides = []string{"tokenizer.ggml.model=unheard-of"}
	report, err = Examine(t.Context(), synthtest.Open(t, small), cpu)
	must(t, err)
	wantFault(t, report, "text.tokenizer")
}

func TestSelfTestRefusesANaN(t *testing.T) {
	c := synthtest.Open(t, small)
	binary.LittleEndian.PutUint32(c.Lookup("blk.1.ffn_norm.weight").Data, math.Float32bits(float32(math.NaN())))
	options := assemble.Options{Device: assemble.CPU, Threads: 1}
	parts, err := assemble.Read(c, options)
	must(t, err)
	compiled, err := assemble.Compile(parts.Model, options)
	must(t, err)
	defer compiled.Close()
	report, err := SelfTest(t.Context(), c, parts, compiled, options, time.Hour)
	if err == nil {
		t.Error("the model would be served")
	}
	wantFault(t, report, "in the file", "blk.1.ffn_norm.weight")
}

func TestPageShowsTheFault(t *testing.T) {
	report, err := Examine(t.Context(), synthtest.Open(t, small), Options{compile: compileWith(nil, hidden(at(1, "attention", scaleBy576))...)})
	must(t, err)
	report.Model = "<script>"
	var page strings.Builder
	must(t, report.WriteHTML(&page, Run{Command: "<script>"}))
	text := page.String()
	if strings.Count(text, `class="bad"`) != 1 || strings.Count(text, "hsl(205") != len(report.cells)-1 || strings.Contains(text, "<script>") {
		t.Errorf("the page should have one red cell, a blue one for each other operation, and no script:\n%s", text)
	}
}
