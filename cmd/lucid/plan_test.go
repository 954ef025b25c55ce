package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/pico"
)

func TestPlan(t *testing.T) {
	wantAll(t, succeed(t, "plan", pico.Dir(), "--gpus", "4x24GiB").stdout, "--tp 4", "2 heads", "It fits.", "assumed", "will do: 1")

	text := succeed(t, "plan", "--synthetic", "flash,moe=3", "--gpus", "24GiB, 2x48gb", "--tensor-parallel-size", "2", "--bandwidth", "1000", "--json").stdout
	wantKeys(t, text, "model", "tp", "fits", "context", "wanted_context", "cache_tokens", "short_bytes", "cures", "bandwidth_gb_s", "decode_limit_tok_s", "gpus")
	wantAll(t, text, `"memory_bytes":25769803776`, `"memory_bytes":48000000000`, "usable_bytes", "weight_bytes", "scratch_bytes", "cache_bytes")
	if r := parse[planReport](t, text); r.TP != 2 || !r.Fits || r.DecodeLimit != 1e12/float64(r.GPUs[0].ReadBytesPerToken) {
		t.Errorf("got %+v", r)
	}

	got := lucid(t, "", "plan", "--synthetic", "flash,moe=11", "--gpus", "6GiB", "--ctx", "8K", "--json")
	if r := parse[planReport](t, got.stdout); got.code != exitFailure || r.Fits || r.ShortBytes <= 0 || !slices.Contains(r.Cures, plannedCure{"--tp 2", 8192}) {
		t.Errorf("got %+v", got)
	}
	wantAll(t, got.stderr, "lacks", "--tp 2")
	wantAll(t, got.stdout, `"hybrid":{"ram_bytes":`, "gpu_share")
	wantAll(t, succeed(t, "plan", "--synthetic", "flash,moe=11", "--gpus", "6GiB", "--ctx", "8K", "--cpu-moe").stdout, "It fits.", "GiB of RAM and 0%")
}

func TestWrongUsageOfRanks(t *testing.T) {
	for line, want := range map[string]string{
		"plan --gpus 8":                     "8x96GiB",
		"plan --gpus 8x96":                  "8x96GiB",
		"plan --gpus 0x96GiB":               "may be 0",
		"plan --gpus 8x0GiB":                "may be 0",
		"plan --gpus 17x96GiB":              "at most 16",
		"plan --gpus 2x8GiB --tp 3":         "only 2",
		"plan --gpus 8GiB --bandwidth NaN":  "--bandwidth",
		"plan --gpus 8GiB --device cpu":     "for GPUs",
		"plan a --gpus 8GiB --synthetic b":  "not both",
		"plan --gpus 8GiB --synthetic glm6": "glm6",
		"bench --rank 0":                    "--tp",
		"bench --tp 2 --rank 2":             "--tp",
		"run -tp -1":                        "tensor parallelism",
	} {
		if got := lucid(t, "", strings.Fields(line)...); got.code != exitUsage || !strings.Contains(got.stderr, want) {
			t.Errorf("%s gave %+v, want %q", line, got, want)
		}
	}
}

func TestRanksAnswer(t *testing.T) {
	got := succeed(t, "run", pico.Dir(), "--device", "cpu", "--tp", "8", "--temperature", "0", "-p", "What is the capital of France?")
	wantAll(t, got.stdout, "The capital of France is Paris.")

	alone := succeed(t, "bench", "--synthetic", "tiny,heads=8", "--device", "cpu", "--tp", "2", "--rank", "1", "--prompt", "4", "--gen", "2", "--json")
	wantAll(t, alone.stdout, "rank 1 of 2, alone", "decode_tok_s")
}
