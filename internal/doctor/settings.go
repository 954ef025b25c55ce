package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/device/cpu"
	"github.com/lucid/lucid/internal/model"
)

const (
	// A setting is far better if it lowers the mean logarithm of the right token's rank by leastGain, and by so many
	// standard errors that chance is ruled out. Log-probabilities would not do: any change that damps an overconfident
	// model raises them.
	leastGain, leastErrors = 0.15, 4
	// Less will do against a value that is suspect in itself.
	suspectGain, suspectErrors = 0.03, 2
	// searchTime bounds the search, unless the model is small. A small one is searched even if it predicts well.
	searchTime = 20 * time.Second
	smallBytes = 32 << 20 // read for a token
)

// A variant is another value for a setting that converters get wrong.
type variant struct {
	key   string
	value any
	// suspect says that the model's own value is what a lost key falls back to, and is unknown in its family.
	suspect bool
}

func overrideFlag(key string, value any) string {
	return fmt.Sprintf("--override-kv %s=%v", key, value)
}

// variants returns the likely ones first. Those of the indexer come apart, since they need a text longer than top-k.
func variants(c *checkpoint.Checkpoint, m *model.Model) (general, indexer []variant) {
	add := func(list *[]variant, name string, suspect bool, current any, values ...any) {
		for _, value := range values {
			if fmt.Sprint(value) != fmt.Sprint(current) {
				*list = append(*list, variant{m.Config.Architecture + "." + name, value, suspect})
			}
		}
	}
	var rope *device.Rope
	var route *device.Route
	latent, full := false, make([]bool, m.Config.Layers)
	for _, op := range m.Program.Ops[:m.Program.Trunk()] {
		switch op := op.(type) {
		case *device.LatentAttention:
			rope, latent = op.Rope, true
		case *device.GroupedAttention:
			rope = op.Rope
		case *device.Route:
			route = op
		case *device.Select:
			full[op.Layer] = true
		}
	}
	add(&general, "rope.half_split", false, rope.HalfSplit, !rope.HalfSplit)
	if route != nil {
		biased := route.Bias != nil // as only the routers with a sigmoid, normalised weights and a scale are
		add(&general, "expert_gating_func", biased && route.Gating == device.Softmax, int(route.Gating), int(device.Softmax), int(device.Sigmoid))
		add(&general, "expert_weights_norm", biased && !route.Normalise, route.Normalise, !route.Normalise)
		if !slices.Contains([]float32{2.5, 1.8, 2.827}, route.Scale) { // GLM-5's, GLM-4.7-Flash's and Kimi's
			add(&general, "expert_weights_scale", biased && route.Scale == 1, route.Scale, 2.5, 1.8, 1.0)
		}
	}
	base, _ := c.Float(m.Config.Architecture + ".rope.freq_base") // a llama may have none
	base = cmp.Or(base, 1e4)
	stretched := c.Has(m.Config.Architecture + ".rope.scaling.type") // as DeepSeek's base of 10,000 is
	add(&general, "rope.freq_base", latent && base <= 1e4 && !stretched, int(base), 1_000_000, 10_000, 100_000, 500_000, 8_000_000)
	if full[0] {
		pattern := func(runs func(layer int) bool) string {
			flags := make([]string, len(full))
			for layer := range flags {
				flags[layer] = fmt.Sprint(runs(layer))
			}
			return strings.Join(flags, ",")
		}
		add(&indexer, "attention.indexer.types", false, pattern(func(layer int) bool { return full[layer] }),
			pattern(func(int) bool { return true }), pattern(func(layer int) bool { return layer <= 2 || layer%4 == 2 }))
	}
	return general, indexer
}

// checkSettings tries other settings, and fails if one makes the model predict far better. The trials run on the CPU,
// straight from the mapped files, since placing a large model on a GPU again would take minutes.
func (e *exam) checkSettings() Check {
	const name = "settings.search"
	general, indexer := variants(e.checkpoint, e.Model)
	small := e.Model.Footprint.ReadBytesPerToken <= smallBytes
	if !e.doubtful && !small && !slices.ContainsFunc(general, func(v variant) bool { return v.suspect }) {
		return outcome(name, Skip, "the model predicts well")
	}
	s, length, total := search{exam: e}, len(e.prose()), len(general)+len(indexer)
	if !small {
		if reason := e.tooLargeToSearch(); reason != "" {
			return outcome(name, Warn, "no other settings were tried, as %s; try them by hand with --override-kv", reason)
		}
		s.deadline, length = time.Now().Add(searchTime), 2*device.PageSize
	}
	if e.noise { // from which any cure is a leap
		length = device.PageSize / 2
	}
	err := s.try(general, length)
	if err == nil && len(indexer) > 0 {
		// With a smaller top-k a short text shows whether each layer's selection suits it. These are tried even after a
		// gain, since a wrong RoPE base can partly make up for a wrong selection.
		err = s.try(indexer, length, fmt.Sprintf("%s.attention.indexer.top_k=%d", e.Model.Config.Architecture, min(topKOf(e.Model), max(length/8, 8))))
	}
	switch {
	case err != nil:
		return outcome(name, Warn, "the trials could not be run: %v", err)
	case s.gain > 0:
		return failure(name, Settings, Place{Setting: s.best.key}, overrideFlag(s.best.key, s.best.value),
			"with %s=%v the typical rank of the right token falls from %.1f to %.1f", s.best.key, s.best.value, math.Exp(s.before), math.Exp(s.before-s.gain))
	case s.tried < total:
		return outcome(name, Warn, "none of %d other settings predicts far better, and there was no time for %d more", s.tried, total-s.tried)
	}
	return outcome(name, Pass, "none of %d other values for RoPE, routing and the indexer predicts far better", s.tried)
}

// tooLargeToSearch says why even one trial, which reads most of the weights, would take far too long.
func (e *exam) tooLargeToSearch() string {
	const mostCopied = 8 << 30
	copied := 0
	for _, op := range e.Model.Program.Ops {
		for _, m := range device.Matrices(op) {
			if m.Source != nil {
				copied += m.Bytes()
			}
		}
	}
	if copied > mostCopied {
		return fmt.Sprintf("each trial would copy %d GiB of weights that this format keeps in pieces", copied>>30)
	}
	token, err := e.estimateToken()
	if trial := token * time.Duration(e.Model.Footprint.WeightBytes/e.Model.Footprint.ReadBytesPerToken); err == nil && trial > 5*searchTime {
		return fmt.Sprintf("each trial would take this host's CPU about %v", trial.Round(time.Second))
	}
	return ""
}

type search struct {
	*exam
	deadline     time.Time
	tried        int
	best         variant
	before, gain float64
}

func (s *search) late() bool {
	return s.ctx.Err() != nil || !s.deadline.IsZero() && time.Now().After(s.deadline)
}

// try compares each variant with the model as it is, both under the common overrides.
func (s *search) try(variants []variant, length int, common ...string) error {
	if s.late() {
		return nil
	}
	before, _, err := s.trial(length, common...)
	if err != nil {
		return err
	}
	for _, v := range variants {
		if s.late() {
			break
		}
		s.tried++
		after, probes, err := s.trial(length, append(common, fmt.Sprint(v.key, "=", v.value))...)
		if errors.Is(err, errUnfit) {
			continue
		} else if err != nil {
			return err
		}
		gains := make([]float64, len(after))
		for i := range gains {
			gains[i] = before[i] - after[i]
		}
		gain, standardError := mean(gains), deviation(gains)/math.Sqrt(float64(len(gains)))
		needed := max(leastGain, leastErrors*standardError)
		if v.suspect {
			needed = max(suspectGain, suspectErrors*standardError)
		}
		// A likelier variant gives way only to one that is clearly better.
		if gain > max(needed, s.gain+standardError) && !s.isNoise(probes) {
			s.best, s.before, s.gain = v, mean(before), gain
		}
	}
	return nil
}

// errUnfit marks settings that the file's tensors rule out.
var errUnfit = errors.New("the settings do not fit the file")

// trial returns the logarithm of the rank of each token of prose, and the log-probabilities of the obvious continuations.
func (s *search) trial(length int, overrides ...string) (ranks, probes []float64, err error) {
	c, err := s.checkpoint.With(overrides...)
	if err != nil {
		return nil, nil, err
	}
	m, err := model.Load(c)
	if err != nil {
		return nil, nil, errors.Join(errUnfit, err)
	}
	backend, err := cpu.New(cpu.Options{Threads: s.options.Threads})
	if err != nil {
		return nil, nil, err
	}
	defer func() { err = errors.Join(err, backend.Close()) }()
	limits := device.Limits{Tokens: length, Sequences: 1, Outputs: length, Context: length}
	executor, err := backend.Compile(m.Program, device.Options{Limits: limits})
	if err != nil {
		return nil, nil, err
	}
	defer func() { err = errors.Join(err, executor.Close()) }()
	if probes, err = s.scoreObvious(scorer{executor, limits}); err != nil {
		return nil, nil, err
	}
	choices, err := scorer{executor, limits}.score(s.proseOf(length), way{from: len(s.opening)})
	for _, choice := range choices {
		if choice.NonFinite {
			choice.Rank = int32(m.Config.Vocabulary)
		}
		ranks = append(ranks, math.Log(float64(choice.Rank)))
	}
	return ranks, probes, err
}
