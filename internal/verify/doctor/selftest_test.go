package doctor

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/lucid/lucid/internal/assemble"
	"github.com/lucid/lucid/internal/measure/synth/synthtest"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/modeltest"
	"github.com/lucid/lucid/internal/verify/reference"
)

func TestSlicesOfEveryArchitectureRaiseNoAlarm(t *testing.T) {
	options := assemble.Options{Device: assemble.CPU, Threads: 1, MaxSequences: 1}
	if os.Getenv("LUCID_TEST_GPU") == "1" {
		options.Device, options.MemoryShare = assemble.CUDA, 0.05
	}
	for _, fixture := range modeltest.Fixtures(t) {
		c := open(t, fixture.Path)
		m, err := assemble.ReadModel(c, options)
		must(t, err)
		d := newDiagnostics(t.Context(), c, Options{Load: options})
		d.Parts = &assemble.Parts{Model: m}
		d.Compiled, err = assemble.Compile(m, options)
		must(t, err)
		for _, check := range d.checkSlices(selfTestScope(time.Time{}, 1)) { // at the limits of the doctor
			if check.Status != Pass {
				t.Errorf("%s: %+v", fixture.Name, check)
			}
		}
		_, err = d.estimateToken()
		must(t, errors.Join(err, d.Close()))
	}
}

// TestSelfTestChecksSlicesOfAModelTooSlowToRun claims that a token reads 35 TB.
func TestSelfTestChecksSlicesOfAModelTooSlowToRun(t *testing.T) {
	c := synthtest.Open(t, small)
	for want, plant := range map[string]func(*program.Program){
		"warn | engine.operations | a token takes about": nil,
		"layer 0, operation attention":                   at(0, "attention", transposeKeys),
		"layer 0, operation indexer":                     at(0, "indexer", func(op *program.Select) { op.Rope = halfSplit(op.Rope) }),
		"layer 1, operation experts":                     at(1, "experts", swapNibbles),
	} {
		parts, err := assemble.Read(c, assemble.Options{})
		must(t, err)
		parts.Model.Footprint.ReadBytesPerToken = 1 << 45
		compiled, err := compileWith(nil, faultyBackend{
			build: func(p *program.Program) {
				if p.Vocabulary == reference.SliceTokens && plant != nil {
					plant(p)
				}
			},
		})(parts.Model, assemble.Options{})
		must(t, err)
		defer compiled.Close()
		recording := &recorder{Executor: compiled.Executor}
		compiled.Executor = recording
		report, err := SelfTest(t.Context(), c, parts, compiled, assemble.Options{}, time.Minute)
		if text := listing(report); !strings.Contains(text, want) || (err == nil) != (plant == nil) || len(recording.steps) > 0 {
			t.Errorf("after %d whole steps there is the error %v, and the report should say %q:\n%s", len(recording.steps), err, want, text)
		}
	}
}

// Layer 2 of 10 is not among those that the self-test judges, but layer 3 reads its selection.
func TestSelfTestNamesAMalformedResultInALayerThatItPassesOver(t *testing.T) {
	c := synthtest.Open(t, "tiny,dense=1,moe=9")
	options := assemble.Options{Overrides: []string{"glm-dsa.attention.indexer.types=true,true,true,false,true,true,true,true,true,true"}}
	parts, err := assemble.Read(c, options)
	must(t, err)
	compiled, err := compileWith(nil, hidden(at(2, "indexer", func(op *program.Select) { op.TopK-- }))...)(parts.Model, options)
	must(t, err)
	defer compiled.Close()
	report, _ := SelfTest(t.Context(), c, parts, compiled, options, time.Hour)
	wantFault(t, report, "layer 2, operation indexer", "is not 8 different positions")
}
