package assemble

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/engine/enginetest"
	"github.com/lucid/lucid/internal/engine/kvcache"
	"github.com/lucid/lucid/internal/longtest"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/modeltest"
	"github.com/lucid/lucid/internal/weights/checkpoint"
)

// A recurrentModel is a small one that has its own MTP block.
type recurrentModel struct{ fixture, architecture string }

func recurrentModels() []recurrentModel {
	return []recurrentModel{{"qwen3.5-moe", "qwen35moe"}, {"glm-5.3-flash", "glm5-next"}}
}

// starter returns a function that starts the model. Its identity does not depend on where and when it was unpacked.
func (m recurrentModel) starter(t *testing.T) func(Options, ...func(*Compiled)) *session {
	fixtures := modeltest.Fixtures(t, m.fixture)
	path := fixtures[slices.IndexFunc(fixtures, func(f modeltest.Fixture) bool { return filepath.Base(f.Path) == "model.gguf" })].Path
	folder := t.TempDir()
	succeed(t, os.Rename(path, filepath.Join(folder, "model.gguf")))
	return func(options Options, changes ...func(*Compiled)) *session {
		c, err := checkpoint.OpenFS(os.DirFS(folder))
		succeed(t, err)
		options.Device, options.Threads, options.MaxSequences, options.MaxPages = cmp.Or(options.Device, CPU), 1, 1, conversationPages
		return startSessionWith(t, c, options, changes...)
	}
}

const conversationPages = 18

// oneSlot leaves the device no room for snapshots.
type oneSlot struct{ backend.Executor }

func (e oneSlot) Pools() backend.Pools {
	pools := e.Executor.Pools()
	pools.Slots = 1
	return pools
}

func counted(from, n int) (tokens []int32) {
	for i := range n {
		tokens = append(tokens, int32((from+i*i)%251))
	}
	return tokens
}

func TestAConversationResumesWithTheBitsOfAColdRun(t *testing.T) {
	longtest.Require(t)
	const turns, answerTokens, mostRecomputed = 20, 24, 256
	for _, m := range recurrentModels() {
		for _, run := range []struct {
			device    string
			toolCalls int
		}{{CPU, 0}, {CPU, 6}, {CUDA, 6}} {
			t.Run(fmt.Sprintf("%s on %s with %d tool calls", m.fixture, run.device, run.toolCalls), func(t *testing.T) {
				if run.device == CUDA {
					needGPU(t)
				}
				start, exact := m.starter(t), Options{Device: run.device, Deterministic: true}
				exact.Overrides = []string{fmt.Sprint(m.architecture, ".context_length=", conversationPages*program.PageSize)}
				drafting := exact
				drafting.Speculate = 2
				inRAM, onDisk := drafting, drafting
				inRAM.CacheRAM, onDisk.CacheDir = 32<<20, t.TempDir()
				cold, ram := start(exact), start(inRAM, func(c *Compiled) { c.Executor = oneSlot{c.Executor} })
				warm := map[string]*session{"the device": start(exact), "the device with drafts": start(drafting), "RAM": ram}
				c := enginetest.Conversation{Random: rand.New(rand.NewPCG(1, 2)), Vocabulary: 256, ToolCalls: run.toolCalls, Longest: 48}
				fromDisk, worst := 0, 0
				for turn := range turns {
					task := engine.Task{MaxTokens: answerTokens, Sampling: engine.SamplingParams{Temperature: 0.7, Seed: 5}}
					task.Prompt, task.AfterTool = c.Next()
					if warm["disk"] = start(onDisk); turn == turns/2 {
						ram.ask(counted(0, conversationPages*program.PageSize-1), 1) // which takes all the device's pages
					}
					alone := task
					alone.Scope = fmt.Sprint(turn)
					want, _ := cold.run(alone)
					for source, s := range warm {
						got, use := s.run(task)
						if fromDisk, worst = fromDisk+use.DiskTokens, max(worst, c.Shared()-use.CachedTokens); worst > mostRecomputed || !slices.Equal(got, want) {
							t.Fatalf("turn %d from %s shares %d tokens, and has %+v:\n%v\ncold:\n%v", turn, source, c.Shared(), use, got, want)
						}
					}
					warm["disk"].stop()
					c.Answer(idsOf(want))
				}
				t.Logf("at most %d tokens were computed again", worst)
				if s := ram.Stats(); min(int64(fromDisk), s.HostTokens, s.Tiers[kvcache.Host].Snapshots.Restored, s.DraftRuns) == 0 {
					t.Errorf("%d tokens came from disk, and with RAM: %+v", fromDisk, s)
				}
				delete(warm, "disk")
				for _, s := range warm {
					s.stop()
				}
				cold.stop()
			})
		}
	}
}

// snapshotText has a snapshot after its first page. Two tokens on, that still decides the answer.
func snapshotText() (whole, shortened []int32) {
	whole = counted(7, program.PageSize+40)
	return whole, whole[:program.PageSize+2]
}

// resumesFromDisk checks that a session goes on from the snapshot of snapshotText as a cold one would, but for rounding.
func resumesFromDisk(t *testing.T, cold, resumed *session) {
	t.Helper()
	defer cold.stop()
	defer resumed.stop()
	_, prompt := snapshotText()
	want, _ := cold.ask(prompt, 4)
	if got, use := resumed.repeat(prompt, want); use.DiskTokens != program.PageSize || !sameTokens(got, want, 0.02) {
		t.Errorf("%v with %+v, and %v cold", got, use, want)
	}
}

func TestASnapshotOnDiskSurvivesAChangeOfRanksAndDrafts(t *testing.T) {
	for _, m := range recurrentModels() {
		start := m.starter(t)
		for _, ranks := range [][2]int{{1, 2}, {2, 1}, {2, 4}} {
			dir := t.TempDir()
			s := start(Options{TensorParallel: ranks[0], Speculate: 1, CacheDir: dir})
			whole, _ := snapshotText()
			s.ask(whole, 1)
			s.stop()
			resumesFromDisk(t, start(Options{}), start(Options{TensorParallel: ranks[1], CacheDegree: min(ranks[1], 2), Speculate: 5, CacheDir: dir}))
		}
	}
}

// The sample is what the first release with snapshots stored for snapshotText. It is kept as [TestTheSampleOfVersion1IsRead]'s is, and
// so is the model.
func TestTheSampleOfASnapshotIsRead(t *testing.T) {
	start, dir := recurrentModels()[1].starter(t), t.TempDir()
	succeed(t, os.CopyFS(dir, os.DirFS("testdata/snapshot")))
	resumesFromDisk(t, start(Options{}), start(Options{CacheDir: dir}))
}

func TestADamagedSnapshotIsAMissAndIsWrittenAgain(t *testing.T) {
	start, options := recurrentModels()[1].starter(t), Options{CacheDir: t.TempDir()}
	succeed(t, os.CopyFS(options.CacheDir, os.DirFS("testdata/snapshot")))
	for _, file := range records(t, options.CacheDir) {
		if data, err := os.ReadFile(file); string(data[:8]) == "lucid-ss" {
			data[len(data)/2] ^= 1
			succeed(t, errors.Join(err, os.WriteFile(file, data, 0o600)))
		}
	}
	s := start(options)
	whole, _ := snapshotText()
	if _, use := s.ask(whole, 1); use.CachedTokens > 0 || s.Stats().Tiers[kvcache.Disk].Failures != 1 {
		t.Errorf("%+v, and %+v", use, s.Stats())
	}
	s.stop()
	resumesFromDisk(t, start(Options{}), start(options))
}

// The sizes are about those of Qwen3.8-27B.
func TestSlotsFollowTheMemory(t *testing.T) {
	const slot, page, gib = 160 << 20, 4 << 20, 1 << 30
	for _, test := range []struct {
		room                               int64
		asked, sequences, slots, sequenced int
	}{
		{60 * gib, 0, 256, 128, 86},
		{4 * gib, 0, 256, 8, 5},
		{gib / 2, 0, 16, 4, 1},
		{4 * gib, 32, 32, 35, 32},
		{500 * gib, 0, 16, 68, 16},
	} {
		options := Options{MaxSequences: test.asked}
		if slots := options.slotsIn(test.room, slot, test.sequences); slots != test.slots || options.sequencesIn(slots, test.sequences) != test.sequenced {
			t.Errorf("%+v: %d slots for %d sequences", test, slots, options.sequencesIn(slots, test.sequences))
		}
	}
	if pages, slots := new(Options).divideRAM(64*gib, page, slot, 1<<18); slots != 97 || int64(pages)*page+int64(slots)*slot != 64*gib {
		t.Errorf("64 GiB hold %d pages and %d slots", pages, slots)
	}
}
