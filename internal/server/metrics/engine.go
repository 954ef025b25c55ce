package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/engine"
)

// An engineCollector reads one snapshot of the engine for each scrape, so that its figures agree with each other.
type engineCollector func() engine.Stats

func (stats engineCollector) Describe(out chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(stats, out)
}

func (stats engineCollector) Collect(out chan<- prometheus.Metric) {
	gauge := func(name, help string, value float64) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, nil), prometheus.GaugeValue, value)
	}
	counter := func(name, help string, value int64) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, nil), prometheus.CounterValue, float64(value))
	}
	s := stats()
	gauge("vllm:num_requests_running", "Requests in the batch.", float64(s.Running))
	gauge("vllm:num_requests_waiting", "Requests that wait for their turn.", float64(s.Waiting))
	gauge("vllm:kv_cache_usage_perc", "Share of the cache that running requests hold, from 0 to 1.", float64(s.PagesUsed)/float64(s.Pages))
	gauge("lucid_kv_cache_capacity_tokens", "Tokens that the cache can hold.", float64(s.Pages*device.PageSize))
	counter("vllm:prompt_tokens_total", "Prompt tokens, cached or not.", s.PromptTokens)
	counter("vllm:generation_tokens_total", "Tokens generated.", s.GeneratedTokens)
	counter("vllm:prefix_cache_queries_total", "Prompt tokens looked for in the prefix cache.", s.PromptTokens)
	counter("vllm:prefix_cache_hits_total", "Prompt tokens found in the prefix cache.", s.CachedTokens)
	counter("vllm:num_preemptions_total", "Times that a request gave up its pages, to be computed again.", s.Preemptions)
	counter("vllm:spec_decode_num_drafts_total", "Runs of drafted tokens that were checked.", s.DraftRuns)
	counter("vllm:spec_decode_num_draft_tokens_total", "Drafted tokens that were checked.", s.DraftedTokens)
	counter("vllm:spec_decode_num_accepted_tokens_total", "Drafted tokens that were accepted.", s.AcceptedTokens)
}
