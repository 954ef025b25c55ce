package cuda

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/parallel"
	"github.com/lucid/lucid/internal/measure/synth/synthtest"
	"github.com/lucid/lucid/internal/model"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/conformance"
	"github.com/lucid/lucid/internal/verify/modeltest"
)

// The driver reads its settings once, so ranks can share a GPU only if that is said before any test opens it.
func TestMain(m *testing.M) {
	if err := os.Setenv(ShareVariable, "1"); err != nil {
		panic(err)
	}
	// Making a context takes seconds, so this keeps it between the tests. Those that need one report a failure.
	if device, err := Open(); err == nil {
		defer func() { _ = device.Close() }()
	}
	m.Run()
}

// sharedRanks returns ranks that all run on the first GPU.
func sharedRanks(t *testing.T, count int, change func(rank int, b *Backend)) *parallel.Backend {
	ranks := make([]backend.Backend, count)
	for rank := range ranks {
		b := openGPU(t)
		if ranks[rank] = b; change != nil {
			change(rank, b)
		}
	}
	return parallel.NewBackend(ranks...)
}

func TestRanksSharingAGPU(t *testing.T) {
	for _, ranks := range []int{2, 3, 4, 8} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			device := sharedRanks(t, ranks, nil)
			t.Run("Tiny", func(t *testing.T) { modeltest.Tiny(t, device) })
			t.Run("PicoAnswers", func(t *testing.T) { modeltest.PicoAnswers(t, device) })
			t.Run("PicoScores", func(t *testing.T) { modeltest.PicoScores(t, device) })
			t.Run("TrueSize", func(t *testing.T) { modeltest.TrueSize(t, device) })
		})
	}
}

func TestRanksShareTheDeltaRule(t *testing.T) {
	conformance.RunMatching(t, sharedRanks(t, 2, nil), `^delta/model/`)
}

func TestRanksAreDeterministic(t *testing.T) { modeltest.Deterministic(t, sharedRanks(t, 3, nil)) }

func TestBrokenPeerCopiesGoThroughTheHost(t *testing.T) {
	var log bytes.Buffer
	logger := slog.New(slog.NewTextHandler(&log, nil))
	modeltest.PicoAnswers(t, modeltest.SplitCache(sharedRanks(t, 3, func(rank int, b *Backend) {
		if b.log, b.timeout = logger, 4*time.Second; rank == 2 {
			b.tamper = func(windows []driver.Address) { windows[1] = windows[2] }
		}
	}), 3))
	for _, want := range []string{"through host memory", "rank 1: the test pattern from rank 2 came wrong"} {
		if !strings.Contains(log.String(), want) {
			t.Errorf("the log lacks %q:\n%s", want, &log)
		}
	}
}

func tinyProgram(t *testing.T) *program.Program {
	return synthModel(t, "tiny,hidden=512,dense=0,moe=2").Program
}

func synthModel(t testing.TB, name string) *model.Model {
	t.Helper()
	m, err := model.Load(synthtest.Open(t, name))
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func oneToken() (backend.Limits, *backend.Batch) {
	return backend.Limits{Tokens: 1, Sequences: 1, Outputs: 1, Context: 64},
		&backend.Batch{Tokens: []int32{1}, Sequences: []backend.Sequence{{Count: 1, Pages: []int32{0}}}, Outputs: []backend.Output{{}}}
}

func TestSilentRankIsNamed(t *testing.T) {
	prog, groups := tinyProgram(t), parallel.NewGroup(2)
	limits, batch := oneToken()
	batch.Outputs = nil // A decode step would wait for rank 1 on the host, to make its graph, and not in the kernel.
	executors, failures := make([]backend.Executor, 2), make([]error, 2)
	var compiling sync.WaitGroup
	for rank, group := range groups {
		device := openGPU(t)
		device.timeout = 2 * time.Second
		share, err := program.Shard(prog, rank, 2)
		if err != nil {
			t.Fatal(err)
		}
		compiling.Go(func() {
			executors[rank], failures[rank] = device.Compile(share, backend.Options{Limits: limits, Group: group})
		})
	}
	if compiling.Wait(); errors.Join(failures...) != nil {
		t.Fatal(failures)
	}
	if err := executors[0].Submit(batch); err != nil {
		t.Fatal(err)
	}
	if _, err := executors[0].Wait(); err == nil || !strings.Contains(err.Error(), "rank 1 did not send") {
		t.Errorf("a step that rank 1 never ran ended with %v", err)
	}
	for _, executor := range executors {
		_ = executor.Close() // Rank 0's repeats its failure.
	}
}

// A pipeGroup joins two processes.
type pipeGroup struct {
	backend.Group // GPUs use no other call.
	rank          int
	in            *gob.Decoder
	out           *gob.Encoder
}

func (g *pipeGroup) Rank() int { return g.rank }
func (g *pipeGroup) Size() int { return 2 }

func trade[T any](g *pipeGroup, mine T) ([]T, error) {
	sent := make(chan error)
	go func() { sent <- g.out.Encode(mine) }()
	both := make([]T, 2)
	both[g.rank] = mine
	return both, errors.Join(g.in.Decode(&both[1-g.rank]), <-sent)
}

func (g *pipeGroup) Exchange(mine []byte) ([][]byte, error) { return trade(g, mine) }

func (g *pipeGroup) Sum(values []float32) error {
	both, err := trade(g, values)
	for i := 0; err == nil && i < len(values); i++ {
		values[i] = both[0][i] + both[1][i]
	}
	return err
}

// TestNCCL runs a rank in each of two processes. NCCL wants a GPU for each rank of a host, so each process claims to
// be a host of its own, and the sums go over loopback.
func TestNCCL(t *testing.T) {
	const rankVariable = "LUCID_TEST_NCCL_RANK"
	device := openGPU(t)
	if _, err := driver.OpenLibrary("libnccl.so.2"); err != nil {
		t.Skipf("needs a GPU with NCCL: %v", err)
	}
	if rank := os.Getenv(rankVariable); rank != "" {
		group := &pipeGroup{nil, int(rank[0] - '0'), gob.NewDecoder(os.NewFile(3, "in")), gob.NewEncoder(os.NewFile(4, "out"))}
		ncclRank(t, device, group)
		return
	}
	limit := "5m"
	if deadline, ok := t.Deadline(); ok {
		limit = (time.Until(deadline) * 9 / 10).String() // so that a rank that hangs says where
	}
	var pipes [2][2]*os.File
	for i := range pipes {
		var err error
		if pipes[i][0], pipes[i][1], err = os.Pipe(); err != nil {
			t.Fatal(err)
		}
	}
	var running sync.WaitGroup
	for rank := range pipes {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestNCCL$", "-test.v", "-test.timeout="+limit)
		child.Env = append(os.Environ(), fmt.Sprint(rankVariable, "=", rank), fmt.Sprint("NCCL_HOSTID=rank", rank), "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1")
		child.ExtraFiles = []*os.File{pipes[rank][0], pipes[1-rank][1]}
		running.Go(func() {
			output, err := child.CombinedOutput()
			if t.Logf("rank %d:\n%s", rank, output); err != nil {
				t.Error(err)
			}
			_ = child.ExtraFiles[1].Close() // so that the other rank does not wait for this one
		})
	}
	running.Wait()
}

func ncclRank(t *testing.T, device *Backend, group backend.Group) {
	joined := parallel.NewPartialBackend([]backend.Backend{device}, []backend.Group{group})
	// Two processes take turns on the GPU at every sum, which is too slow for more than a short answer.
	t.Run("an answer", func(t *testing.T) { modeltest.PicoAnswer(t, joined, "capital") })
	t.Run("a split cache", func(t *testing.T) { modeltest.PicoAnswer(t, modeltest.SplitCache(joined, 2), "capital") })
	t.Run("a sliced prompt", func(t *testing.T) {
		run := func(unfused bool) []uint32 {
			device.unfused = unfused
			return transcript(t, joined, synthModel(t, evenShape).Program.WithCacheDegree(2), backend.Options{Deterministic: true}, false, 131, 1)
		}
		plain := run(true)
		compareTranscripts(t, run(false), plain)
	})
	t.Run("a rank stops", func(t *testing.T) {
		device.timeout = 2 * time.Second
		limits, batch := oneToken()
		executor, err := joined.Compile(tinyProgram(t), backend.Options{Limits: limits})
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = executor.Close() }()
		if group.Rank() == 0 {
			if err = executor.Submit(batch); err == nil {
				_, err = executor.Wait()
			}
			if err == nil || !strings.Contains(err.Error(), "another rank has stopped") {
				t.Errorf("a step that rank 1 never ran ended with %v", err)
			}
		}
		if _, err := group.Exchange(nil); err != nil {
			t.Error(err)
		}
	})
}

func TestFootprintNeedsNoGPU(t *testing.T) {
	prog := tinyProgram(t)
	limits, _ := oneToken()
	stored := 0
	for _, op := range prog.Ops {
		for _, m := range program.Matrices(op) {
			stored += m.Bytes()
		}
	}
	for fp8, rowBytes := range map[bool]int{false: 1152, true: 656} {
		memory, err := Footprint(prog, backend.Options{Limits: limits, FP8Cache: fp8}, 0)
		if err != nil {
			t.Fatal(err)
		}
		// The tiny model has two layers, each with an indexer. Only its narrow attn_k_b is padded.
		if want := 2 * program.PageSize * (rowBytes + 256); memory.PageBytes != want || memory.Weights < stored || memory.Weights > stored*11/10 {
			t.Errorf("got %+v for %d bytes of weights, and want pages of %d", memory, stored, want)
		}
	}
}
