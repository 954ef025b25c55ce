package assemble

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/engine/kvcache"
	"github.com/lucid/lucid/internal/pico"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/checkpoint"
)

// A session is an engine between its start and its stop.
type session struct {
	*engine.Engine
	t    *testing.T
	stop func()
}

// startSession is [Start] without a tokenizer, which not every model for tests has. It takes over the checkpoint.
func startSession(t *testing.T, c *checkpoint.Checkpoint, options Options) *session {
	t.Helper()
	if options.Device == CUDA {
		needGPU(t)
	}
	options.MaxSequences, options.MaxPages = 2, 3
	return startSessionWith(t, c, options)
}

func startSessionWith(t *testing.T, c *checkpoint.Checkpoint, options Options, changes ...func(*Compiled)) *session {
	t.Helper()
	m, err := ReadModel(c, options)
	succeed(t, err)
	var disk diskTier
	succeed(t, disk.open(options))
	compiled, err := Compile(m, options)
	succeed(t, err)
	succeed(t, disk.attach(c, compiled, options))
	for _, change := range changes {
		change(compiled)
	}
	e := engine.New(compiled.Executor, compiled.Config)
	return &session{Engine: e, t: t, stop: func() {
		e.Close()
		succeed(t, errors.Join(disk.Close(), compiled.Close(), c.Close()))
	}}
}

func (s *session) ask(prompt []int32, tokens int) ([]backend.Candidate, engine.CacheUse) {
	s.t.Helper()
	return s.run(engine.Task{Prompt: prompt, MaxTokens: tokens, Sampling: engine.SamplingParams{Temperature: 0.7, Seed: 5}})
}

// repeat gives the log-probabilities of another session's answer. Where the two round differently, a draw that is nearly a tie would not do.
func (s *session) repeat(prompt []int32, answer []backend.Candidate) ([]backend.Candidate, engine.CacheUse) {
	s.t.Helper()
	return s.run(engine.Task{Prompt: prompt, MaxTokens: len(answer), Constraint: &dictation{tokens: idsOf(answer)}})
}

// A dictation is a constraint that allows one text.
type dictation struct {
	tokens []int32
	said   int
}

func (d *dictation) Mask(allowed []uint32) error {
	id := d.tokens[min(d.said, len(d.tokens)-1)]
	clear(allowed)
	allowed[id/32] = 1 << (id % 32)
	return nil
}

func (d *dictation) Advance(int32) error { return d.Rewind(-1) }

func (d *dictation) Rewind(n int) error {
	d.said -= n
	return nil
}

func idsOf(answer []backend.Candidate) (ids []int32) {
	for _, token := range answer {
		ids = append(ids, token.ID)
	}
	return ids
}

func (s *session) run(task engine.Task) (answer []backend.Candidate, use engine.CacheUse) {
	s.t.Helper()
	stream, err := s.Submit(s.t.Context(), task)
	succeed(s.t, err)
	for update, err := stream.Next(); !errors.Is(err, io.EOF); update, err = stream.Next() {
		succeed(s.t, err)
		for _, token := range update.Tokens {
			answer, use = append(answer, token.Candidate), update.CacheUse
		}
	}
	return answer, use
}

// askOnce starts an engine for one request.
func askOnce(t *testing.T, c *checkpoint.Checkpoint, options Options, prompt []int32, tokens int) ([]backend.Candidate, engine.CacheUse) {
	t.Helper()
	s := startSession(t, c, options)
	defer s.stop()
	return s.ask(prompt, tokens)
}

// prose returns a prompt of so many full pages, and a little more.
func prose(from, pages int) []int32 {
	return pico.Expected().Score("short 0").IDs[from:][:pages*program.PageSize+3]
}

func records(t *testing.T, dir string) []string {
	files, err := filepath.Glob(filepath.Join(dir, "kv-v1", "??", "*"))
	succeed(t, err)
	return files
}

func sameTokens(a, b []backend.Candidate, tolerance float64) bool {
	return slices.EqualFunc(a, b, func(a, b backend.Candidate) bool {
		return a.ID == b.ID && math.Abs(float64(a.Logprob-b.Logprob)) <= tolerance
	})
}

func TestDiskGivesTheSameBitsAfterARestart(t *testing.T) {
	for _, device := range []string{CPU, CUDA} {
		for _, cut := range [][2]int{{1, 1}, {8, 1}, {8, 8}} {
			t.Run(fmt.Sprintf("%s tp %d dcp %d", device, cut[0], cut[1]), func(t *testing.T) {
				options := Options{
					Device: device, TensorParallel: cut[0], CacheDegree: cut[1], Deterministic: true, Speculate: 2, CacheRAM: 16 << 20, CacheDir: t.TempDir(),
				}
				const cached, tokens = 2 * program.PageSize, 6
				s := startSession(t, openPico(t), options)
				cold, _ := s.ask(prose(0, 2), tokens)
				warm, fromDevice := s.ask(prose(0, 2), tokens)
				s.ask(prose(1, 2), 1)
				back, fromRAM := s.ask(prose(0, 2), tokens)
				s.stop()
				options.CacheRAM = 0
				restarted, fromDisk := askOnce(t, openPico(t), options, prose(0, 2), tokens)
				if uses := []engine.CacheUse{fromDevice, fromRAM, fromDisk}; s.Stats().DraftRuns == 0 || !slices.Equal(uses, []engine.CacheUse{
					{CachedTokens: cached}, {CachedTokens: cached, HostTokens: cached}, {CachedTokens: cached, DiskTokens: cached},
				}) {
					t.Errorf("the cache gave %+v, after %d runs with drafts", uses, s.Stats().DraftRuns)
				}
				if !slices.Equal(warm, cold) || !slices.Equal(back, cold) || !slices.Equal(restarted, cold) {
					t.Errorf("cold: %v\nfrom the device: %v\nfrom RAM: %v\nfrom disk: %v", cold, warm, back, restarted)
				}
			})
		}
	}
}

// alike returns the share of two records' 16-bit values that have the same sign and about the same size.
func alike(a, b []byte) float64 {
	same := 0
	for i := 1; i < min(len(a), len(b)); i += 2 {
		if a[i] == b[i] {
			same++
		}
	}
	return float64(2*same) / float64(max(len(a), len(b)))
}

// Each cut must write the record that one rank does, but for rounding, and answer alike from that rank's.
func TestDiskSurvivesAChangeOfRanks(t *testing.T) {
	llama := func(t *testing.T) *checkpoint.Checkpoint {
		c, err := checkpoint.Open("../verify/modeltest/testdata/llama.gguf")
		succeed(t, err)
		return c
	}
	counting := make([]int32, program.PageSize+3)
	for i := range counting {
		counting[i] = int32(i)
	}
	for _, device := range []string{CPU, CUDA} {
		for name, model := range map[string]struct {
			open   func(*testing.T) *checkpoint.Checkpoint
			prompt []int32
			cuts   [][2]int
		}{"latents": {openPico, prose(0, 1), [][2]int{{2, 1}, {8, 2}, {8, 8}}}, "heads": {llama, counting, [][2]int{{2, 1}, {3, 1}, {4, 2}}}} {
			t.Run(device+" "+name, func(t *testing.T) {
				one := Options{Device: device, TensorParallel: 1, CacheDir: t.TempDir()}
				want, _ := askOnce(t, model.open(t), one, model.prompt, 1)
				record, err := os.ReadFile(records(t, one.CacheDir)[0])
				succeed(t, err)
				for _, cut := range model.cuts {
					options := Options{Device: device, TensorParallel: cut[0], CacheDegree: cut[1], CacheDir: one.CacheDir}
					s := startSession(t, model.open(t), options)
					got, use := s.repeat(model.prompt, want)
					if s.stop(); use.DiskTokens != program.PageSize || !sameTokens(got, want, 0.1) {
						t.Errorf("tp and dcp %v: %v with %+v, after %v", cut, got, use, want)
					}
					options.CacheDir = t.TempDir()
					askOnce(t, model.open(t), options, model.prompt, 1)
					own, err := os.ReadFile(records(t, options.CacheDir)[0])
					succeed(t, err)
					// Rows that are out of place leave well under half alike.
					if share := alike(own, record); share < 0.85 {
						t.Errorf("tp and dcp %v: only %.2f of the record is like one rank's", cut, share)
					} else {
						t.Logf("tp and dcp %v: %.3f alike", cut, share)
					}
				}
			})
		}
	}
}

func TestPagesOnDiskAreNotForAnotherModelOrOtherBits(t *testing.T) {
	folder := t.TempDir()
	succeed(t, os.CopyFS(folder, os.DirFS(pico.Dir())))
	parts, err := filepath.Glob(filepath.Join(folder, "*.gguf"))
	succeed(t, err)
	hits := func(options Options) bool {
		c, err := checkpoint.Open(folder)
		succeed(t, err)
		_, use := askOnce(t, c, options, prose(0, 1), 1)
		return use.DiskTokens > 0
	}
	base := Options{Device: CPU, Deterministic: true, Build: "a", CacheDir: t.TempDir()}
	hits(base)
	for name, change := range map[string]func(*Options){
		"threads":       func(o *Options) { o.Threads = 1 },
		"build":         func(o *Options) { o.Build = "b" },
		"tp":            func(o *Options) { o.TensorParallel = 2 },
		"dcp":           func(o *Options) { o.TensorParallel, o.CacheDegree = 2, 2 },
		"MTP":           func(o *Options) { o.Speculate = 1 },
		"override":      func(o *Options) { o.Overrides = []string{"glm-dsa.rope.freq_base=5000"} },
		"deterministic": func(o *Options) { o.Deterministic = false },
	} {
		options := base
		if change(&options); hits(options) != (name == "threads") {
			t.Errorf("after a change of %s, the page on disk is wrongly used or missed", name)
		}
	}

	// One bit of the weights changes, and the file keeps its size and its time.
	last := parts[len(parts)-1]
	before, err := os.Stat(last)
	succeed(t, err)
	data, err := os.ReadFile(last)
	succeed(t, err)
	data[len(data)-100] ^= 1
	succeed(t, errors.Join(os.WriteFile(last, data, 0o600), os.Chtimes(last, time.Time{}, before.ModTime())))
	if hits(base) {
		t.Error("the page is used with other weights")
	}
}

func TestAStopSavesTheContextOfARunningRequest(t *testing.T) {
	options := Options{Device: CPU, CacheDir: t.TempDir()}
	s := startSession(t, openPico(t), options)
	stream, err := s.Submit(t.Context(), engine.Task{Prompt: prose(0, 1), MaxTokens: 120})
	succeed(t, err)
	_, err = stream.Next()
	succeed(t, err)
	if s.stop(); len(records(t, options.CacheDir)) == 0 {
		t.Error("nothing was saved")
	}
}

func TestADamagedRecordIsALoggedMissAndIsWrittenAgain(t *testing.T) {
	var log bytes.Buffer
	options := Options{Device: CPU, CacheDir: t.TempDir(), Log: slog.New(slog.NewTextHandler(&log, nil))}
	want, _ := askOnce(t, openPico(t), options, prose(0, 2), 3)
	for _, file := range records(t, options.CacheDir) {
		succeed(t, os.Truncate(file, 5000))
	}
	for _, fromDisk := range []int{0, 2 * program.PageSize} {
		s := startSession(t, openPico(t), options)
		got, use := s.ask(prose(0, 2), 3)
		failures := s.Stats().Tiers[kvcache.Disk].Failures
		if s.stop(); !slices.Equal(got, want) || use.DiskTokens != fromDisk || (failures > 0) != (fromDisk == 0) {
			t.Errorf("%v with %+v and %d failures, after %v", got, use, failures, want)
		}
	}
	if !strings.Contains(log.String(), "a page on disk cannot be used") {
		t.Errorf("the log has only:\n%s", &log)
	}
}

// The sample is what the first release with a tier on disk stored for prose(0, 1), with `lucid serve --speculate 0`. Every
// later one must use it. It is never made again: only raising valuesRevision, for a cause, may turn it into a miss.
func TestTheSampleOfVersion1IsRead(t *testing.T) {
	builtIn := func() *checkpoint.Checkpoint {
		c, err := checkpoint.OpenFS(os.DirFS(pico.Dir()))
		succeed(t, err)
		return c
	}
	options := Options{Device: CPU}
	want, _ := askOnce(t, builtIn(), options, prose(0, 1), 4)
	options.CacheDir = t.TempDir()
	succeed(t, os.CopyFS(options.CacheDir, os.DirFS("testdata/cache")))
	s := startSession(t, builtIn(), options)
	defer s.stop()
	if got, use := s.repeat(prose(0, 1), want); use.DiskTokens != program.PageSize || !sameTokens(got, want, 0.1) {
		t.Errorf("%v with %+v, and %v cold", got, use, want)
	}
}

func TestOnlyPagesThatMayHoldWrongKeysAreMisses(t *testing.T) {
	for _, c := range []struct {
		sparse  bool
		kind    backend.Kind
		options Options
		want    int
	}{
		{false, backend.CUDA, Options{}, 2},
		{true, backend.CUDA, Options{}, 1},
		{false, backend.CPU, Options{}, 1},
		{false, backend.CUDA, Options{Deterministic: true}, 1},
		{false, backend.CUDA, Options{FP8Cache: true}, 1},
	} {
		prog := &program.Program{Ops: []program.Op{&program.Embed{}, &program.LatentAttention{Sparse: c.sparse}}}
		if got := valuesRevision(&engine.Config{Program: prog, Traits: backend.Traits{Kind: c.kind}}, c.options); got != c.want {
			t.Errorf("%+v has revision %d", c, got)
		}
	}
}

func TestAFolderThatCannotServeIsRefused(t *testing.T) {
	dir, file := t.TempDir(), filepath.Join(t.TempDir(), "file")
	succeed(t, os.WriteFile(file, nil, 0o600))
	first, err := Start(openPico(t), Options{Device: CPU, CacheDir: dir})
	succeed(t, err)
	defer first.Close()
	for want, options := range map[string]Options{
		"another server":           {CacheDir: dir},
		"another folder":           {CacheDir: file},
		"raise --cache-dir-size":   {CacheDir: t.TempDir(), CacheDirSize: 5000},
		"raise --cache-dir-writes": {CacheDir: t.TempDir(), CacheDirWrites: 5000},
		"without MPI":              {CacheDir: t.TempDir(), Cluster: &Cluster{}},
	} {
		options.Device = CPU
		if _, err := Start(openPico(t), options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gave %v", options, err)
		}
	}
}
