// Ordered latent attention on Hopper for a few tokens of a long context. It is attention_two_passes.cu in one launch, so that the keys come from
// memory once.
//
// The blocks of a cluster share a segment. In each round, each one's first warpgroup weighs a tile and sends the weights to all. Its second
// adds the round's tiles in order, for a quarter of the values' columns. Each warpgroup makes its own copies, two rounds ahead.
#include "cluster.cuh"
#include "latent_panel.cuh"
#include "tile_softmax.cuh"
#include "wgmma.cuh"

EXPORT constexpr int SEGMENT_MEMBERS = 4, SEGMENT_CLUSTER_SHARED_BYTES = 227344;
constexpr int STAGES = 3, KEY_PANELS = LATENT_ROW / 64, OWN_PANELS = VALUE_PANELS / SEGMENT_MEMBERS;

struct SegmentMemory {
  char keys[STAGES][KEY_PANELS][PANEL_BYTES];
  char values[STAGES][SEGMENT_MEMBERS][OWN_PANELS][PANEL_BYTES];
  uint4 weights[SEGMENT_MEMBERS][2][128];  // by tile, and then as a thread has them
  float4 scales[SEGMENT_MEMBERS][32];      // of every four lanes' two queries
  SplitBarrier received, read;             // the second in all members
};

static_assert(sizeof(SegmentMemory) == SEGMENT_CLUSTER_SHARED_BYTES);

#if HAS_WGMMA
constexpr int ROUND_KEYS = SEGMENT_MEMBERS * TILE_KEYS;

// The warps of a warpgroup that have any query.
DEVICE int busy_warps(const AttentionItem& item) { return min((item.tokens * item.heads - item.first_query + 15) / 16, 4); }

// Run by the first warpgroup, which copies half a tile at a time. `round` counts those of all the cluster's items.
DEVICE void weigh_segment(const Attention& args, const AttentionItem& item, SegmentMemory& m, int& round) {
  const int lane = lane_id(), warp = warp_id(), own = blockIdx.x * TILE_KEYS;
  const Token token = args.tokens[item.token];
  const KeyTable keys = args.keys_of(item, token);
  const auto tile = [&](int stage) { return shared_address(m.keys[stage]); };
  const auto key_of = [&](int first_key, int half) { return first_key + own + 16 * half + threadIdx.x / 8; };
  const auto look_up = [&](int first_key) { return int2{keys.entry(key_of(first_key, 0), item.end_key), keys.entry(key_of(first_key, 1), item.end_key)}; };
  const auto fetch = [&](int stage, int first_key, int2 entries) {
#pragma unroll
    for (int half = 0; half < 2 && first_key < item.end_key; half++) {
      const int row = keys.row(half ? entries.y : entries.x, key_of(first_key, half));
      fetch_rows<LATENT_ROW>(tile(stage), 16 * half, args.cache + row_offset(max(row, 0), args.row_bytes), row >= 0, args.row_bytes == 2 * LATENT_ROW);
    }
    commit_copies();
  };
  const int2 first_entries = look_up(item.first_key), second_entries = look_up(item.first_key + ROUND_KEYS);
  int2 entries = look_up(item.first_key + 2 * ROUND_KEYS);
  int visible[2];
#pragma unroll
  for (int q = 0; q < 2; q++) visible[q] = args.visible(item, token, Query(item, 16 * warp + lane / 4 + 8 * q).token) - own - 2 * (lane % 4);

  // The queries pass through the later stages on their way to registers.
#pragma unroll 1
  for (int i = 0; i < 4; i++) {
    const char* const row = query_row(args, item, 16 * i + threadIdx.x / 8, LATENT_ROW);
    fetch_rows<LATENT_ROW>(tile(1 + i / 2), i % 2 * 16, row ? row : args.cache, row);
  }
  commit_copies();
  fetch(0, item.first_key, first_entries);
  await_copies<1>(), barrier_sync(1, 128);
  uint32_t query[4 * LATENT_ROW / 16];
#pragma unroll
  for (int run = 0; run < LATENT_ROW / 16; run++) load_fragments(query + 4 * run, after_runs(tile(1 + warp / 2) + swizzled(16 * (warp % 2) + lane % 16, lane / 16), run));
  barrier_sync(1, 128);
  fetch(1, item.first_key + ROUND_KEYS, second_entries);

#pragma unroll 1
  for (int first_key = item.first_key, stage = 0; first_key < item.end_key; first_key += ROUND_KEYS, stage = (stage + 1) % STAGES, round++) {
    await_copies<1>(), publish_to_wgmma(), barrier_sync(1, 128);
    const int2 later_entries = look_up(first_key + 3 * ROUND_KEYS);
    fetch((stage + 2) % STAGES, first_key + 2 * ROUND_KEYS, entries);
    const uint64_t rows = describe_operand(tile(stage));
    float scores[16] = {};
    pin(scores), begin_wgmma();
#pragma unroll
    for (int run = 0; run < LATENT_ROW / 16; run++) wgmma<TILE_KEYS>(scores, query + 4 * run, rows + after_runs(0, run) / 16);
    commit_wgmma(), await_wgmma(), pin(scores);
#pragma unroll
    for (int i = 0; i < 16; i++) scores[i] = first_key + 8 * (i / 4) + i % 2 < visible[i / 2 % 2] ? TileSoftmax::scaled(scores[i], args.scale) : -INFINITY;
    uint32_t w[8];
    TileScale scales[2];
    weigh_tile(scores, w, scales);
    entries = later_entries;
    if (warp >= busy_warps(item)) continue;
    m.read.await_together(round + 1);  // The phase before the first counts as ended.
#pragma unroll
    for (int member = 0; member < SEGMENT_MEMBERS; member++) {
      send_to_member(member, &m.weights[blockIdx.x][0][threadIdx.x], uint4{w[0], w[1], w[2], w[3]}, m.received);
      send_to_member(member, &m.weights[blockIdx.x][1][threadIdx.x], uint4{w[4], w[5], w[6], w[7]}, m.received);
    }
    send_to_member(lane % 4, &m.scales[blockIdx.x][threadIdx.x / 4], float4{scales[0].exponent, scales[0].total, scales[1].exponent, scales[1].total}, m.received);
  }
  await_copies<0>(), barrier_sync(1, 128);
}

// Run by the second warpgroup, of which each warp copies a tile.
DEVICE void add_segment(const Attention& args, const AttentionItem& item, SegmentMemory& m, int& round) {
  const int lane = lane_id(), warp = warp_id() - 4, thread = threadIdx.x - 128, busy = busy_warps(item);
  const KeyTable keys = args.keys_of(item, args.tokens[item.token]);
  const Panel panels[OWN_PANELS] = {Panel(args, OWN_PANELS * blockIdx.x), Panel(args, OWN_PANELS * blockIdx.x + 1)};
  const auto look_up = [&](int first_key) { return keys.entry(first_key + thread, item.end_key); };
  const auto fetch = [&](int stage, int first_key, int entry) {
#pragma unroll
    for (int i = 0; i < OWN_PANELS; i++) {
      if (first_key < item.end_key) panels[i].fetch(shared_address(m.values[stage][warp][i]), keys.row(entry, first_key + thread), args.cache);
      else commit_copies();
    }
  };
  const int first_entry = look_up(item.first_key), second_entry = look_up(item.first_key + ROUND_KEYS);
  int entry = look_up(item.first_key + 2 * ROUND_KEYS);
  fetch(0, item.first_key, first_entry), fetch(1, item.first_key + ROUND_KEYS, second_entry);
  float sums[32 * OWN_PANELS] = {};
  TileSoftmax softmax;
#pragma unroll 1
  for (int first_key = item.first_key, stage = 0; first_key < item.end_key; first_key += ROUND_KEYS, stage = (stage + 1) % STAGES, round++) {
    if (thread == 0) m.received.arrive_expecting(SEGMENT_MEMBERS * busy * (64 * sizeof(uint4) + 8 * sizeof(float4)));
    await_copies<OWN_PANELS>(), publish_to_wgmma(), barrier_sync(2, 128);
    const int later_entry = look_up(first_key + 3 * ROUND_KEYS);
    fetch((stage + 2) % STAGES, first_key + 2 * ROUND_KEYS, entry);
    uint32_t weights[8 * SEGMENT_MEMBERS] = {};
    TileScale scales[SEGMENT_MEMBERS][2] = {};
    float shrink[2];
    m.received.await_together(round);
#pragma unroll
    for (int t = 0; t < SEGMENT_MEMBERS && warp < busy; t++) {
      const uint4 words[2] = {m.weights[t][0][thread], m.weights[t][1][thread]};
      const float4 both = m.scales[t][thread / 4];
#pragma unroll
      for (int i = 0; i < 8; i++) weights[8 * t + i] = word_of(words[i / 4], i % 4);
      scales[t][0] = {both.x, both.y}, scales[t][1] = {both.z, both.w};
    }
    softmax.take(scales, weights, shrink);
    pin(weights), __syncwarp();
    if (lane < SEGMENT_MEMBERS) arrive_at_member(lane, m.read);
    shrink_sums(sums, shrink);
    const uint64_t rows = describe_operand(shared_address(m.values[stage]));
    pin(sums), begin_wgmma();
#pragma unroll
    for (int i = 0; i < 2 * SEGMENT_MEMBERS * OWN_PANELS; i++) {
      const int panel = i % OWN_PANELS, run = i / OWN_PANELS;
      wgmma_by_rows(sums + 32 * panel, weights + 4 * run, rows + ((run / 2 * OWN_PANELS + panel) * PANEL_BYTES + run % 2 * 16 * 128) / 16);
    }
    commit_wgmma(), await_wgmma(), pin(sums), pin(weights);
    entry = later_entry;
  }
  await_copies<0>(), barrier_sync(2, 128);
  const Softmax::Ending endings[2] = {softmax.end(0), softmax.end(1)};
  if (item.parts == 1 && args.partials.used()) send_results(args, item, 16 * warp, 64 * OWN_PANELS * blockIdx.x, endings, sums, m.values[0][0][0]);
  else write_results<true>(args, item, 16 * warp, 64 * OWN_PANELS * blockIdx.x, endings, sums);
  barrier_sync(2, 128);
}
#endif

// Grid: the members of a cluster, clusters. Those take the items in turn, each of which is one segment.
KERNEL(256, attend_segment_in_cluster, Attention) {
#if HAS_WGMMA
  extern __shared__ __align__(1024) char memory[];
  SegmentMemory& m = *reinterpret_cast<SegmentMemory*>(memory);
  if (!args.holds_next) pdl_launch_dependents();
  AttentionItem item = args.items[blockIdx.y];
  if (threadIdx.x == 0) m.received.expect(1), m.read.expect(4 * SEGMENT_MEMBERS);
  __syncwarp(), arrive_in_cluster(), await_cluster();
  pdl_wait(), pdl_launch_dependents();
  args.queries.barrier.pass();
#pragma unroll 1
  for (int index = blockIdx.y, round = 0; uniform(item.tokens) > 0;) {
    item.first_key = uniform(item.first_key), item.end_key = uniform(item.end_key);
    if (warp_id() < 4) weigh_segment(args, item, m, round);
    else add_segment(args, item, m, round);
    if ((index += gridDim.y) >= args.item_count) break;
    item = args.items[index];
  }
  arrive_in_cluster(), await_cluster();  // The others may still arrive at this block's barrier.
#endif
}
