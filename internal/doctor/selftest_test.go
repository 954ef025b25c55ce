package doctor

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/lucid/lucid/internal/accuracy"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/load"
)

func TestSlicesOfEveryArchitectureRaiseNoAlarm(t *testing.T) {
	options := load.Options{Device: load.CPU, Threads: 1, MaxSequences: 1}
	if os.Getenv("LUCID_TEST_GPU") == "1" {
		options.Device, options.MemoryShare = load.CUDA, 0.05
	}
	for _, fixture := range accuracy.Fixtures(t) {
		c := open(t, fixture.Path)
		m, err := load.ReadModel(c, options)
		must(t, err)
		e := newExam(t.Context(), c, Options{Load: options})
		e.Parts = &load.Parts{Model: m}
		e.Compiled, err = load.Compile(m, options)
		must(t, err)
		effort := selfTestEffort(time.Time{}, 1)
		effort.slack = 1
		for _, check := range e.checkSlices(effort) {
			if check.Status != Pass {
				t.Errorf("%s: %+v", fixture.Name, check)
			}
		}
		_, err = e.estimateToken()
		must(t, errors.Join(err, e.Close()))
	}
}

// TestSelfTestChecksSlicesOfAModelTooSlowToRun claims that a token reads 35 TB.
func TestSelfTestChecksSlicesOfAModelTooSlowToRun(t *testing.T) {
	c := random(t, small)
	for want, plant := range map[string]func(*device.Program){
		"warn | engine.operations | a token takes about": nil,
		"layer 0, operation attention":                   at(0, "attention", transposeKeys),
		"layer 0, operation indexer":                     at(0, "indexer", func(op *device.Select) { op.Rope = halfSplit(op.Rope) }),
		"layer 1, operation experts":                     at(1, "experts", swapNibbles),
	} {
		parts, err := load.Read(c, load.Options{})
		must(t, err)
		parts.Model.Footprint.ReadBytesPerToken = 1 << 45
		compiled, err := compileWith(nil, saboteur{
			build: func(p *device.Program) {
				if p.Vocabulary == sliceTokens && plant != nil {
					plant(p)
				}
			},
		})(parts.Model, load.Options{})
		must(t, err)
		defer compiled.Close()
		taping := &recorder{Executor: compiled.Executor}
		compiled.Executor = taping
		report, err := SelfTest(t.Context(), c, parts, compiled, load.Options{}, time.Minute)
		if text := listing(report); !strings.Contains(text, want) || (err == nil) != (plant == nil) || len(taping.tape) > 0 {
			t.Errorf("after %d whole steps there is the error %v, and the report should say %q:\n%s", len(taping.tape), err, want, text)
		}
	}
}
