package main

import (
	"bytes"
	"cmp"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/lucid/lucid/internal/backend/cuda/cudatest"
	"github.com/lucid/lucid/internal/longtest"
	"github.com/lucid/lucid/internal/measure/synth"
	"github.com/lucid/lucid/internal/verify/doctor"
)

// A standIn runs lucid on 8 GPUs that are played by package cudatest.
type standIn struct {
	cudatest.Library
	model string
}

// A gpuCase is a host, the flags, and what lucid must say there.
type gpuCase struct {
	name, faults, flags string
	card                int    // 120 unless set
	nccl                string // one that suits, unless set
	want                []string
}

func writeGLM5(t *testing.T, changes string) string { return writeHoles(t, "glm5,mtp=1,"+changes) }

// writeHoles writes a model whose weights are holes, since the stand-in discards them.
func writeHoles(t *testing.T, name string) string {
	shape, err := synth.Parse(name)
	if err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(t.TempDir(), "model.gguf")
	model, err := shape.Model()
	if err == nil {
		_, err = model.Write(path, synth.WriteOptions{Parts: 1, Holes: true})
	}
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func (s standIn) command(t *testing.T, c gpuCase, args ...string) *exec.Cmd {
	process := command(t, append(args, strings.Fields(c.flags)...)...)
	host := cudatest.Host{Card: cmp.Or(c.card, 120), NCCL: cmp.Or(c.nccl, "2.28.3+cuda12.9"), Faults: strings.Fields(c.faults)}
	process.Env = append(process.Env, s.Environment(t, host)...)
	return process
}

// serve has steps of few tokens unless the case says otherwise, since the trials' sums are slow on a processor.
func (s standIn) serve(t *testing.T, c gpuCase) *exec.Cmd {
	return s.command(t, c, "serve", s.model, "--port", "0", "--no-self-test", "--tp", "8", "--max-num-seqs", "4", "--max-num-batched-tokens", "16",
		"--cache-ram", "64", "--cache-dir", t.TempDir())
}

// each runs the cases in turn, but those that wait for a timeout run beside the rest, whatever -parallel is.
func each(t *testing.T, cases []gpuCase, run func(*testing.T, gpuCase) (log string)) {
	var waiting sync.WaitGroup
	defer waiting.Wait()
	for _, c := range cases {
		test := func() {
			t.Run(c.name, func(t *testing.T) {
				log := run(t, c)
				if wantAll(t, log, c.want...); strings.Contains(log, cudatest.Misuse) {
					t.Errorf("the driver was misused:\n%s", log)
				}
			})
		}
		if strings.Contains(c.flags, "--rank-timeout") {
			waiting.Go(test)
		} else {
			test()
		}
	}
}

func promptOf(tokens int) string {
	return `{"max_tokens": 3, "ignore_eos": true, "prompt": [` + strings.Repeat("7,", tokens-1) + `7]}`
}

// answers returns the log of a server that has answered a prompt of so many tokens, and stopped.
func answers(t *testing.T, process *exec.Cmd, tokens int) string {
	start, log := runUntil(t, process, `(?s)(.*msg=ready url=\S+)`)
	url := start[strings.LastIndex(start, "=")+1:]
	if status, answer := post(t, url+"/completions", "secret", promptOf(tokens)); status != http.StatusOK {
		t.Errorf("got %d: %s", status, answer)
	}
	signalProcess(t, process, syscall.SIGTERM)
	rest, _ := io.ReadAll(log)
	if err := process.Wait(); err != nil {
		t.Errorf("the server ended with %v:\n%s%s", err, start, rest)
	}
	return start + string(rest)
}

func TestOnEightStandInGPUs(t *testing.T) {
	longtest.Require(t)
	t.Parallel()
	s := standIn{cudatest.Build(t), writeGLM5(t, "dense=0,moe=1,experts=8,vocabulary=2048,top-k=128")}
	t.Run("serves", s.serves)
	t.Run("refuses", s.refuses)
	t.Run("a slow step is no hang", func(t *testing.T) {
		// Its products take about twice as long as a rank may be silent.
		s := standIn{s.Library, writeGLM5(t, "dense=0,moe=6,experts=8,vocabulary=2048,hidden=512,heads=8,query-rank=256,expert-width=256")}
		each(t, []gpuCase{
			{name: "direct", faults: "slow-steps", flags: "--rank-timeout 3s --collectives direct"},
			{name: "NCCL", faults: "slow-steps", flags: "--rank-timeout 3s --collectives nccl"},
		}, func(t *testing.T, c gpuCase) string { return answers(t, s.serve(t, c), 16) })
	})
	t.Run("recurrent models", func(t *testing.T) {
		for _, shape := range []string{"qwen3.5-35b,moe=2,interval=2", "glm5.3-flash,dense=0,moe=2,interval=2"} {
			s := standIn{s.Library, writeHoles(t, shape+",experts=8,vocabulary=2048")}
			each(t, []gpuCase{{name: shape, flags: "--tp 2 --max-num-batched-tokens 136", want: []string{"recurrent state"}}},
				func(t *testing.T, c gpuCase) string { return answers(t, s.serve(t, c), 160) })
		}
	})
	t.Run("doctor", s.doctor)
	t.Run("a GPU hangs in a step", func(t *testing.T) {
		process := s.serve(t, gpuCase{faults: "hung-step", flags: "--rank-timeout 4s"})
		url, log := runUntil(t, process, readyLine)
		if status, answer := post(t, url+"/completions", "secret", promptOf(16)); status < http.StatusInternalServerError {
			t.Fatalf("got %d: %s", status, answer)
		}
		said, _ := io.ReadAll(log)
		if err := process.Wait(); process.ProcessState.ExitCode() != exitFailure {
			t.Errorf("the server ended with %v", err)
		}
		wantAll(t, string(said), "rank 5 did not send its part")
	})
}

func (s standIn) serves(t *testing.T) {
	const host, direct = "collectives=host", "collectives=direct"
	each(t, []gpuCase{
		{name: "a link that loses writes", faults: "lossy-link", flags: "--rank-timeout 4s", want: []string{host, "rank 5: the test pattern from rank 2 came wrong"}},
		{name: "no peer access", faults: "no-peers nccl-start-hangs", want: []string{host, "may not write to rank", "doctor --hardware"}},
		{name: "slow direct writes", faults: "slow-links nccl-poisons", flags: "--max-num-batched-tokens 4", want: []string{host, "4 tokens take"}},
		{name: "a hung link that is avoided", faults: "hung-link", flags: "--collectives host", want: []string{host}},
		{name: "no pinned window", faults: "no-pinning nccl-fails", want: []string{direct}},
		{name: "NCCL as the last resort", faults: "no-peers no-pinning", want: []string{"collectives=nccl"}},
		{name: "no copy engines", faults: "no-peer-copies", flags: "--collectives direct --max-num-batched-tokens 136", want: []string{direct, "copy engines are not used"}},
	}, func(t *testing.T, c gpuCase) string { return answers(t, s.serve(t, c), 16) })

	// The prompt passes the indexer's top-k in a step too large for a graph. Its pages go through RAM to the disk, and come back.
	tiers := "--max-num-batched-tokens 136 --speculate 2 --cache-dir " + t.TempDir()
	each(t, []gpuCase{
		{name: "sm_120", flags: tiers, want: []string{"dcp=4", "cached_tokens=0"}},
		{name: "sm_100", card: 100, flags: tiers + " --dcp 8 --collectives direct", want: []string{"cached_tokens=192"}},
		{name: "sm_80", card: 80, nccl: "2.23.4+cuda12.2", flags: tiers + " --deterministic --kv-cache-dtype fp8 --collectives nccl"},
	}, func(t *testing.T, c gpuCase) string { return answers(t, s.serve(t, c), 200) })
}

// A start that cannot work ends before it loads the weights. The model is the whole of GLM-5, so a test that did would take minutes.
func (s standIn) refuses(t *testing.T) {
	s.model = writeGLM5(t, "top-k=2048")
	const nccl, quickly = "--collectives nccl", " --rank-timeout 3s"
	each(t, []gpuCase{
		{name: "a link hangs", faults: "hung-link", flags: quickly, want: []string{"by direct writes did not end", "--collectives host"}},
		{name: "NCCL's start hangs", faults: "nccl-start-hangs", flags: nccl + quickly, want: []string{"through NCCL did not end", "leave out --collectives"}},
		{name: "NCCL hangs", faults: "nccl-hangs", flags: nccl + quickly, want: []string{"NCCL hangs", "leave out --collectives"}},
		{name: "NCCL fails", faults: "nccl-fails", flags: nccl, want: []string{"unhandled system error", "leave out --collectives"}},
		{name: "NCCL faults", faults: "nccl-poisons", flags: nccl, want: []string{"a GPU failed in a trial of sums through NCCL", "ILLEGAL_ADDRESS"}},
		{name: "NCCL is old", nccl: "2.25.1+cuda12.8", flags: nccl, want: []string{"NCCL 2.25.1+cuda12.8 is too old", "2.26.2+cuda12.8 or later"}},
		{name: "NCCL's CUDA is old", nccl: "2.26.2+cuda12.2", flags: nccl, want: []string{"NCCL 2.26.2+cuda12.2 is too old"}},
		{name: "memory is held", faults: "memory-held", want: []string{"lucid: rank 5: the weights take", "stop other programs"}},
		{name: "memory runs out", faults: "memory-runs-out", want: []string{"lucid: rank 5: the GPU ran out of memory"}},
	}, func(t *testing.T, c gpuCase) string {
		process := s.serve(t, c)
		said, _ := process.CombinedOutput()
		if process.ProcessState.ExitCode() != exitFailure || bytes.Contains(said, []byte("loading weights")) {
			t.Errorf("it ended with %v:\n%s", process.ProcessState, said)
		}
		return string(said)
	})
}

func (s standIn) doctor(t *testing.T) {
	args := []string{"doctor", "--hardware", "--max-num-batched-tokens", "2"}
	each(t, []gpuCase{
		{name: "lossy", faults: "lossy-link nccl-start-hangs", flags: "--rank-timeout 4s", want: []string{
			"came wrong from GPU 2 to 5", "WRONG", "NCCL tends to hang", "quickest through host memory", "the fault is in the hardware",
		}},
		{name: "hung", faults: "hung-link", flags: "--rank-timeout 3s", want: []string{"writing from GPU 2 to 5: it did not end", "the fault is in the hardware"}},
		{name: "NCCL hangs", faults: "nccl-start-hangs", flags: "--tp 2 --rank-timeout 3s", want: []string{"through NCCL did not end", "Verdict: healthy"}},
		{name: "refused", faults: "no-peers", nccl: "2.26.2+cuda12.2", flags: "--tp 3", want: []string{
			"no direct writes from GPU 0 to 1, and on 5 more links", "2.26.2+cuda12.2 is not used", "Verdict: healthy",
		}},
	}, func(t *testing.T, c gpuCase) string {
		process := s.command(t, c, args...)
		said, err := process.CombinedOutput()
		if (err == nil) != slices.Contains(c.want, "Verdict: healthy") {
			t.Errorf("it ended with %v:\n%s", err, said)
		}
		return string(said)
	})

	page := filepath.Join(t.TempDir(), "report.html")
	text, err := s.command(t, gpuCase{}, append(args, "--json", "--html", page)...).Output()
	if err != nil {
		t.Fatal(err)
	}
	report := parse[doctor.Report](t, string(text))
	if m := report.Machine; !report.OK || m.NCCL != "2.28.3+cuda12.9" || m.CUDA != "13.0" || len(m.GPUs) != 8 || len(m.Links) != 8*8 || len(m.Sums) != 3*2 {
		t.Errorf("got %s", text)
	}
	html, _ := os.ReadFile(page)
	wantAll(t, string(html), "Stand-in RTX PRO 6000", "to host")
}
