// Ordered latent attention for few tokens, whose segments are too few to give each multiprocessor one.
//
// weigh_keys makes the weights of all tiles side by side. sum_values then goes through a segment's tiles in order, as a block of attention.cu
// or attention_latent_prompt.cu does and with the same bits, but each of its blocks takes only a panel of the values' columns.
#include "attention.cuh"
#include "latent_panel.cuh"
#include "tile_softmax.cuh"

EXPORT constexpr int TWO_PASS_QUERIES = 32;

struct WeighedTile {
  uint4 weights[TWO_PASS_QUERIES][4];  // of each query's four lanes
  TileScale scales[TWO_PASS_QUERIES];
};

constexpr int TILE_BYTES = LATENT_ROW / 64 * PANEL_BYTES;
EXPORT constexpr int WEIGHED_TILE_BYTES = 2304, WEIGHING_SHARED_BYTES = 73728, FP8_LANDING_BYTES = 24576;
static_assert(sizeof(WeighedTile) == WEIGHED_TILE_BYTES && WEIGHING_SHARED_BYTES == 2 * TILE_BYTES && FP8_LANDING_BYTES == 6 * 256 * sizeof(uint4) && TWO_PASS_QUERIES == TILE_KEYS);

DEVICE WeighedTile* weighed_tile(const Attention& args, const AttentionItem& item, int first_key) {
  return reinterpret_cast<WeighedTile*>(args.weighed) + blockIdx.y * args.item_tiles + (first_key - item.first_key) / TILE_KEYS;
}

// Polls for the queries, and puts them in a tile. Each 8 threads give one's row, or null for zeros.
DEVICE void receive_queries(char* tile, const char* row) {
  uint4 words[LATENT_ROW / 64];
  receive(words, true, [&](int panel) { return row + 128 * panel + 16 * (threadIdx.x % 8); }, [&](int) { return row != nullptr; });
#pragma unroll
  for (int panel = 0; panel < LATENT_ROW / 64; panel++) *reinterpret_cast<uint4*>(tile + panel * PANEL_BYTES + swizzled(threadIdx.x / 8, threadIdx.x % 8)) = words[panel];
}

// Run by a warp, for 16 queries. Runs of 16 columns go to the PARTS sums in turn.
template <int PARTS>
DEVICE void score(float (&scores)[16], uint32_t queries, uint32_t keys) {
  const int lane = lane_id();
  const uint32_t query_at = queries + swizzled(lane % 16, lane / 16), key_at = keys + swizzled(lane % 8 + 8 * (lane / 16), lane / 8 % 2);
  float sums[PARTS][16] = {};
#pragma unroll
  for (int panel = 0; panel < LATENT_ROW / 64; panel++) {
    uint32_t a[4][4], b[4][8];
#pragma unroll
    for (int run = 0; run < 4; run++) {
      load_fragments(a[run], after_runs(query_at, run) + panel * PANEL_BYTES);
      load_fragments(b[run], after_runs(key_at, run) + panel * PANEL_BYTES), load_fragments(b[run] + 4, after_runs(key_at, run) + panel * PANEL_BYTES + 16 * 128);
    }
#pragma unroll
    for (int i = 0; i < 16; i++) mma(sums[i / 4 % PARTS] + 4 * (i % 4), a[i / 4], b[i / 4][2 * (i % 4)], b[i / 4][2 * (i % 4) + 1]);
  }
#pragma unroll
  for (int i = 0; i < 16; i++) scores[i] = PARTS == 1 ? sums[0][i] : sums[0][i] + sums[PARTS - 1][i];
}

// Grid: the blocks that take an item's tiles in turn, items. Three fit on a multiprocessor of Hopper.
KERNEL_WITHIN(80, weigh_keys, Attention) {
  extern __shared__ __align__(1024) char memory[];  // the keys, the queries, and where rows of the fp8 cache land
  if (!args.holds_next) pdl_launch_dependents();
  const AttentionItem item = args.items[blockIdx.y];
  const bool counted = item.selected && args.counts;
  const int lane = lane_id(), first_query = 16 * warp_id();
  // Until the count is known, this reads what may be an older selection's rows.
  int step = gridDim.x * TILE_KEYS, first_key = item.first_key + blockIdx.x * TILE_KEYS, end_key = counted ? args.top_k : item.end_key;
  if (first_key >= end_key && blockIdx.x + blockIdx.y > 0) return;
  if (!counted && first_key < end_key) first_key += (end_key - 1 - first_key) / step * step, step = -step;  // L2 keeps the last, which sum_values reads first.
  const auto inside = [&](int key) { return key >= item.first_key && key < end_key; };
  const Token token = args.tokens[item.token];
  const KeyTable keys = args.keys_of(item, token);
  const uint32_t tile = shared_address(memory), queries = tile + TILE_BYTES, landing = queries + TILE_BYTES;
  const auto entry_of = [&](int first) { return first < item.first_key ? -1 : keys.entry(first + threadIdx.x / 8, end_key); };
  const auto row_of = [&](int entry, int first) { return first + threadIdx.x / 8 < end_key ? keys.row(entry, first + threadIdx.x / 8) : -1; };
  const auto address = [&](int row) { return args.cache + row_offset(max(row, 0), args.row_bytes); };
  // With mail, only the last tile may have a key that is not there yet.
  const auto fetch = [&](int entry, int first) {
    const int row = row_of(entry, first);
    if (!args.mailed || first + TILE_KEYS >= end_key) pdl_wait();
    if (args.fp8) fetch_fp8(landing, address(row), row >= 0);
    else fetch_tile<LATENT_ROW>(tile, address(row), row >= 0, args.row_bytes == 2 * LATENT_ROW);
  };
  const char* const query = kept(query_row(args, item, threadIdx.x / 8, LATENT_ROW));
  int visible[2];
#pragma unroll
  for (int i = 0; i < 2; i++) visible[i] = item.selected ? end_key : args.visible(item, token, Query(item, first_query + lane / 4 + 8 * i).token);
  if (item.selected) pdl_wait(), pdl_launch_dependents();
  const int count = counted ? args.counts[item.token] : end_key, first_entry = entry_of(first_key);
  end_key = count;
  if (const int row = row_of(first_entry, first_key); !item.selected && row >= 0)
    for (int at = 128 * (lane % 8); at < args.row_bytes; at += 8 * 128) prefetch_l2(address(row) + at);
  fetch(first_entry, first_key);
  pdl_launch_dependents();
  args.queries.barrier.pass();
  if (args.mailed) receive_queries(memory + TILE_BYTES, query);
  else fetch_tile<LATENT_ROW>(queries, query ? query : args.cache, query);

#pragma unroll 1
  for (; inside(first_key); first_key += step) {
    const int entry = entry_of(first_key + step);
    await_copies<0>();
    __syncthreads();
    if (args.fp8) expand_fp8(memory, memory + 2 * TILE_BYTES), __syncthreads();
    const bool scores_any = first_query < min(item.tokens * item.heads - item.first_query, TWO_PASS_QUERIES);
    float scores[16];
    if (scores_any) args.whole_scores ? score<1>(scores, queries + first_query * 128, tile) : score<SHARE>(scores, queries + first_query * 128, tile);
    if (inside(first_key + step)) __syncthreads(), fetch(entry, first_key + step);
    if (!scores_any) continue;
#pragma unroll
    for (int i = 0; i < 16; i++) scores[i] = first_key + 8 * (i / 4) + 2 * (lane % 4) + i % 2 < min(visible[i / 2 % 2], end_key) ? TileSoftmax::scaled(scores[i], args.scale) : -INFINITY;
    uint32_t weights[8];
    TileScale scales[2];
    weigh_tile(scores, weights, scales);
    WeighedTile& to = *weighed_tile(args, item, first_key);
#pragma unroll
    for (int q = 0; q < 2; q++) {
      to.weights[first_query + lane / 4 + 8 * q][lane % 4] = {weights[q], weights[2 + q], weights[4 + q], weights[6 + q]};
      if (lane % 4 == 0) to.scales[first_query + lane / 4 + 8 * q] = scales[q];
    }
  }
  await_copies<0>();
}

// Four warps each bring a tile of a stage, while the other four add the last one.
constexpr int STAGE_TILES = 4, STAGE_KEYS = STAGE_TILES * TILE_KEYS;

struct Stage {
  char values[STAGE_TILES][PANEL_BYTES];
  WeighedTile tiles[STAGE_TILES];
  int entries[STAGE_KEYS];  // in the KeyTable, of the stage that is fetched once this has landed
};

// The launch's shared memory says which number of stages there is.
EXPORT constexpr int STAGE_BYTES = 26112, FEW_STAGES = 3, MANY_STAGES = 6;
static_assert(sizeof(Stage) == STAGE_BYTES);

template <int STAGES>
DEVICE void bring_stages(const Attention& args, const AttentionItem& item, Stage* stages) {
  const int lane = lane_id(), own = warp_id() % STAGE_TILES, queries = min(item.tokens * item.heads - item.first_query, TWO_PASS_QUERIES);
  const KeyTable keys = args.keys_of(item, args.tokens[item.token]);
  const Panel panel(args, blockIdx.x);
  const bool counted = item.selected && args.counts;
  int end_key = counted ? args.top_k : item.end_key, rows[STAGES];
  const auto key_in = [&](int first_key) { return first_key + own * TILE_KEYS + lane; };
  const auto row_of = [&](int entry, int first_key) { return key_in(first_key) < end_key ? keys.row(entry, key_in(first_key)) : -1; };
  const auto fetch = [&](Stage& to, int first_key, int row) {
    if (first_key >= end_key) return commit_copies();
    const bool real = first_key + own * TILE_KEYS < end_key;
    const uint4* const from = reinterpret_cast<const uint4*>(weighed_tile(args, item, first_key) + real * own);
    const uint32_t at = shared_address(&to.tiles[own]) + 16 * lane;
#pragma unroll
    for (int i = 0; i < 4; i++) copy_or_clear_async(at + 512 * i, from + 32 * i + lane, real && 8 * i + lane / 4 < queries);
    if (lane < 16) copy_or_clear_async(at + 512 * 4, from + 32 * 4 + lane, real && 2 * lane < queries);
    if (const int later = key_in(first_key + (STAGES - 1) * STAGE_KEYS); later < end_key) copy_word_async(shared_address(&to.entries[key_in(0)]), keys.place(later));
    panel.fetch(shared_address(to.values[own]), row, args.cache);
  };
  if (item.selected) pdl_wait();
  const int count = counted ? args.counts[item.token] : end_key;
#pragma unroll
  for (int i = 0; i < STAGES; i++) rows[i] = keys.entry(key_in(item.first_key + i * STAGE_KEYS), end_key);
  end_key = count;
#pragma unroll
  for (int i = 0; i < STAGES; i++) rows[i] = row_of(rows[i], item.first_key + i * STAGE_KEYS);
  pdl_wait();
#pragma unroll
  for (int i = 0; i < STAGES; i++) fetch(stages[i], item.first_key + i * STAGE_KEYS, rows[i]);
#pragma unroll 1
  for (int first_key = item.first_key, current = 0, last = -1; first_key < end_key; first_key += STAGE_KEYS, last = current, current = current + 1 < STAGES ? current + 1 : 0) {
    if (last < 0) await_copies<STAGES - 1>();
    else await_copies<STAGES - 2>();
    panel.expand(stages[current].values[own]);
    const int later = first_key + (STAGES - 1) * STAGE_KEYS, row = row_of(stages[current].entries[key_in(0)], later);
    barrier_sync(1, 256);
    if (last >= 0) fetch(stages[last], later, row);
  }
}

// A warp has 16 queries and half of the panel.
DEVICE void add_stages(const Attention& args, const AttentionItem& item, Stage* stages, int count) {
  const int lane = lane_id(), first_query = 16 * (warp_id() % 2), first_column = 32 * (warp_id() / 2);
  pdl_wait();
  const int end_key = item.selected && args.counts ? args.counts[item.token] : item.end_key;
  float sums[16] = {};
  TileSoftmax softmax;
#pragma unroll 1
  for (int current = 0, first_key = item.first_key; first_key < end_key; first_key += STAGE_KEYS, current = current + 1 < count ? current + 1 : 0) {
    const Stage& stage = stages[current];
    uint32_t weights[8 * STAGE_TILES];
    TileScale scales[STAGE_TILES][2];
    float shrink[2];
    barrier_sync(1, 256);
#pragma unroll
    for (int i = 0; i < 2 * STAGE_TILES; i++) {
      const int t = i / 2, q = i % 2, query = first_query + lane / 4 + 8 * q;
      const uint4 words = stage.tiles[t].weights[query][lane % 4];
#pragma unroll
      for (int n = 0; n < 4; n++) weights[8 * t + 2 * n + q] = word_of(words, n);
      if (scales[t][q] = stage.tiles[t].scales[query]; first_key + t * TILE_KEYS >= end_key) scales[t][q].exponent = NO_EXPONENT;
    }
    softmax.take(scales, weights, shrink);
#pragma unroll
    for (int i = 0; i < 16; i++) sums[i] *= shrink[i / 2 % 2];
#pragma unroll
    for (int t = 0; t < STAGE_TILES; t++) add_values_by_mma(sums, weights + 8 * t, shared_address(stage.values[t]), first_column);
  }
  const Softmax::Ending endings[2] = {softmax.end(0), softmax.end(1)};
  if (item.parts > 1 || !args.partials.used()) return write_results<true>(args, item, first_query, 64 * blockIdx.x + first_column, endings, sums);
  barrier_sync(2, 128);  // The stages are no longer read.
  send_results(args, item, first_query, 64 * blockIdx.x + first_column, endings, sums, stages[0].values[0]);
}

// Grid: the values' panels, items.
KERNEL_WITHIN(112, sum_values, Attention) {
  extern __shared__ __align__(1024) char memory[];
  pdl_launch_dependents();
  const AttentionItem item = args.items[blockIdx.y];
  if (item.tokens == 0) return;
  Stage* const stages = reinterpret_cast<Stage*>(memory);
  const bool many = dynamic_shared_bytes() > FEW_STAGES * STAGE_BYTES;
  if (warp_id() < 4) add_stages(args, item, stages, many ? MANY_STAGES : FEW_STAGES);
  else if (many) bring_stages<MANY_STAGES>(args, item, stages);
  else bring_stages<FEW_STAGES>(args, item, stages);
}
