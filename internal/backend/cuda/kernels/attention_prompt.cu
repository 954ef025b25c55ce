// Attention for prompts by wgmma, which only Hopper has. Tiles have 64 keys, and the queries stay in shared memory.
// attention.cu has the kernels for every GPU and every step.
#include "attention.cuh"
#include "wgmma.cuh"

EXPORT constexpr int PROMPT_TILE_KEYS = 64, PROMPT_PANEL_BYTES = PROMPT_TILE_KEYS * 128;
EXPORT constexpr int LATENT_PROMPT_ITEMS = 16;  // the most of a block
EXPORT constexpr int LATENT_PROMPT_SHARED_BYTES = 28 * PROMPT_PANEL_BYTES, HEADS_PROMPT_SHARED_BYTES = 24 * PROMPT_PANEL_BYTES, HEADS_PROMPT_QUERIES = 128;
static_assert(LATENT_PROMPT_SHARED_BYTES <= 224 << 10 && HEADS_PROMPT_SHARED_BYTES <= 224 << 10 && HEADS_PROMPT_QUERIES == 2 * 64 && LATENT_PROMPT_ITEMS <= 256);

#if HAS_WGMMA
// Starts copying a row of a tile, or zeros for a null one. Every 8 threads have a row.
template <int PANELS>
DEVICE void fetch_row(uint32_t tile, int index, const char* row, const char* any, bool whole = true) {
  const char* piece = (row ? row : any) + 16 * (threadIdx.x % 8);
#pragma unroll
  for (int panel = 0; panel < PANELS; panel++)
    copy_or_clear_async(tile + panel * PROMPT_PANEL_BYTES + swizzled(index, threadIdx.x % 8), piece + 128 * panel, row && (whole || panel < PANELS - 1));
}

// These are run by a warpgroup, for its 64 queries.

template <int PANELS>
DEVICE void start_scores(float (&scores)[32], uint32_t queries, uint32_t keys) {
  const uint64_t a = describe_operand(queries), b = describe_operand(keys);
  pin(scores);
  begin_wgmma();
#pragma unroll
  for (int run = 0; run < 4 * PANELS; run++) {
    const int step = (run / 4 * PROMPT_PANEL_BYTES + run % 4 * 32) / 16;
    wgmma_from_shared(scores, a + step, b + step);
  }
  commit_wgmma();
}

// `visible` counts the tile's keys that each of the lane's queries may see.
DEVICE void finish_scores(float (&scores)[32], float scale, int first_visible, int second_visible) {
  await_wgmma(), pin(scores);
#pragma unroll
  for (float& score : scores) score *= scale;
  if (__all_sync(ALL_LANES, min(first_visible, second_visible) >= PROMPT_TILE_KEYS)) return;
#pragma unroll
  for (int i = 0; i < 32; i++)
    if (8 * (i / 4) + 2 * (lane_id() % 4) + i % 2 >= (i / 2 % 2 ? second_visible : first_visible)) scores[i] = -INFINITY;
}

// Adds 256 columns of a tile's values.
DEVICE void add_values(float (&sums)[128], uint32_t (&weights)[16], uint32_t values) {
  const uint64_t b = describe_operand(values);
  pin(sums), pin(weights);
  begin_wgmma();
#pragma unroll
  for (int i = 0; i < 16; i++) wgmma_by_rows(sums + 32 * (i % 4), weights + 4 * (i / 4), b + (i % 4 * PROMPT_PANEL_BYTES + i / 4 * 16 * 128) / 16);
  commit_wgmma(), await_wgmma(), pin(sums), pin(weights);
}

// A block's items, looked up beforehand, since each would take several loads that wait for each other.
struct BlockItems {
  AttentionItem items[LATENT_PROMPT_ITEMS];
  Token tokens[LATENT_PROMPT_ITEMS];
  int count;

  // Run by the whole block. A barrier must follow.
  DEVICE void load(const Attention& args) {
    if (threadIdx.x == 0) count = (args.item_count - blockIdx.x + gridDim.x - 1) / gridDim.x;
    const int index = blockIdx.x + threadIdx.x * gridDim.x;
    if (index >= args.item_count) return;
    AttentionItem item = args.items[index];
    args.fit_to_count(item);
    items[threadIdx.x] = item, tokens[threadIdx.x] = args.tokens[item.token];
  }
};

constexpr int LATENT_PANELS = LATENT_ROW / 64, LATENT_TILE_BYTES = LATENT_PANELS * PROMPT_PANEL_BYTES;

// The second warpgroup's copies, a tile ahead of the products. It looks up their rows a tile before that.
struct LatentLoader {
  const BlockItems& block;
  int item, first_key;
  int entries[4];  // of the next tile, in its KeyTable

  static DEVICE int index(int i) { return 16 * i + threadIdx.x % 128 / 8; }

  DEVICE KeyTable keys(const Attention& args) const { return args.keys_of(block.items[item], block.tokens[item]); }

  DEVICE void find_rows(const Attention& args) {
#pragma unroll
    for (int i = 0; i < 4; i++) entries[i] = keys(args).entry(first_key + index(i), block.items[item].end_key);
  }

  DEVICE void start_item(const Attention& args) {
    if (item == block.count) return;
    first_key = block.items[item].first_key, find_rows(args);
    if (const char* query = query_row(args, block.items[item], threadIdx.x % 128 / 2, LATENT_ROW)) prefetch_bytes(query + threadIdx.x % 2 * LATENT_ROW, LATENT_ROW);
  }

  // An item with no key has one tile, all masked.
  DEVICE void fetch_keys(const Attention& args, uint32_t tile) {
    if (item == block.count) return;
    int rows[4];
#pragma unroll
    for (int i = 0; i < 4; i++) rows[i] = keys(args).row(entries[i], first_key + index(i));
#pragma unroll
    for (int i = 0; i < 4; i++)
      fetch_row<LATENT_PANELS>(tile, index(i), rows[i] < 0 ? nullptr : args.cache + row_offset(rows[i], args.row_bytes), args.cache, args.row_bytes == 2 * LATENT_ROW);
    commit_copies();
    if ((first_key += PROMPT_TILE_KEYS) < block.items[item].end_key) find_rows(args);
    else item++, start_item(args);
  }

  DEVICE void fetch_queries(const Attention& args, int of_item, uint32_t to) const {
    if (of_item == block.count) return;
#pragma unroll
    for (int i = 0; i < 4; i++) fetch_row<LATENT_PANELS>(to, index(i), query_row(args, block.items[of_item], index(i), LATENT_ROW), args.cache);
    commit_copies();
  }
};

// What the first warpgroup tells the second, thread by thread.
struct Handover {
  uint4* weights;   // [4][thread]
  float4* factors;  // [thread]: the shrinking, and at an item's end the normalisers
};

// The first warpgroup scores, and the second loads meanwhile. Each then adds half of the values' columns. Both meet the same barriers.
template <bool SCORES>
DEVICE void attend_latent_tiles(const Attention& args, const BlockItems& block, char* memory, Handover handover) {
  const uint32_t tiles = shared_address(memory), queries = tiles + 2 * LATENT_TILE_BYTES;
  const int thread = threadIdx.x % 128, first_query = warp_id() % 4 * 16, first_column = SCORES ? 0 : LATENT / 2;
  LatentLoader loader = {block};
  if (!SCORES) loader.start_item(args), loader.fetch_queries(args, 0, queries), loader.fetch_keys(args, tiles);
  uint32_t current = 0;
  for (int index = 0; index < block.count; index++) {
    const AttentionItem item = block.items[index];
    int first_key = item.first_key;
    float sums[128] = {};
    Softmax softmax;
    Softmax::Ending endings[2] = {};
    int visible[2];
#pragma unroll
    for (int i = 0; i < 2; i++) visible[i] = args.visible(item, block.tokens[index], Query(item, first_query + lane_id() / 4 + 8 * i).token);
    for (bool last = false; !last; first_key += PROMPT_TILE_KEYS, current = LATENT_TILE_BYTES - current) {
      last = first_key + PROMPT_TILE_KEYS >= item.end_key;
      uint32_t weights[16];
      float shrink[2];
      if (!SCORES) await_copies<0>(), publish_to_wgmma();
      barrier_sync(1, 256);
      if (SCORES) {
        float scores[32] = {};
        start_scores<LATENT_PANELS>(scores, queries, tiles + current);
        finish_scores(scores, args.scale, visible[0] - first_key, visible[1] - first_key);
        softmax.advance(scores, weights, shrink);
        if (last) endings[0] = softmax.end(0), endings[1] = softmax.end(1);
#pragma unroll
        for (int i = 0; i < 4; i++) handover.weights[128 * i + thread] = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]};
        handover.factors[thread] = {shrink[0], shrink[1], endings[0].normaliser, endings[1].normaliser};
      } else {
        loader.fetch_keys(args, tiles + LATENT_TILE_BYTES - current);
      }
      barrier_sync(1, 256);
      if (!SCORES) {
        if (last) loader.fetch_queries(args, index + 1, queries);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const uint4 w = handover.weights[128 * i + thread];
          weights[4 * i] = w.x, weights[4 * i + 1] = w.y, weights[4 * i + 2] = w.z, weights[4 * i + 3] = w.w;
        }
        const float4 factors = handover.factors[thread];
        shrink[0] = factors.x, shrink[1] = factors.y, endings[0].normaliser = factors.z, endings[1].normaliser = factors.w;
      }
      shrink_sums(sums, shrink);
      add_values(sums, weights, tiles + current + first_column / 64 * PROMPT_PANEL_BYTES);
    }
    if (item.parts == 1 && args.partials.used()) {
      barrier_sync(1, 256);  // The last tile is no longer read.
      send_results<false>(args, item, first_query, first_column, endings, sums, memory + LATENT_TILE_BYTES - current);
    } else {
      write_results(args, item, first_query, first_column, endings, sums);
    }
  }
}
#endif

// A block goes through every gridDim.x-th item, so that the next one's rows arrive while it ends the last.
KERNEL(256, attend_latent_prompt, Attention) {
#if HAS_WGMMA
  extern __shared__ __align__(1024) char memory[];  // two tiles, the queries, and a tile's weights
  __shared__ float4 factors[128];
  __shared__ BlockItems block;
  pdl_begin();
  block.load(args);
  args.queries.barrier.pass();
  __syncthreads();
  const Handover handover = {reinterpret_cast<uint4*>(memory + 3 * LATENT_TILE_BYTES), factors};
  if (warp_id() < 4) attend_latent_tiles<true>(args, block, memory, handover);
  else attend_latent_tiles<false>(args, block, memory, handover);
#endif
}

// Heads of 256, with a cache that is not split. Each warpgroup has 64 of an item's queries. A block for each item.
KERNEL(256, attend_heads_256_prompt, Attention) {
#if HAS_WGMMA
  constexpr int PANELS = 256 / 64, TILE_BYTES = 2 * PANELS * PROMPT_PANEL_BYTES;
  extern __shared__ __align__(1024) char memory[];  // two tiles, and each warpgroup's queries
  pdl_launch_dependents();
  const AttentionItem item = args.items[blockIdx.x];
  const Token token = args.tokens[item.token];
  const int first_query = 16 * warp_id(), own_row = threadIdx.x / 8;
  const uint32_t tiles = shared_address(memory), queries = tiles + 2 * TILE_BYTES;
  const char* cache = args.cache + small_quotient(item.head * args.groups, args.heads) * args.row_bytes;
  int visible[2], rows[2];
  const KeyTable keys = args.keys_of(item, token);
  const auto row_of = [&](int key) { return key >= item.end_key ? -1 : args.unpaged ? key : keys.row(keys.entry(key, item.end_key), key); };
#pragma unroll
  for (int i = 0; i < 2; i++) {
    visible[i] = args.visible(item, token, Query(item, first_query + lane_id() / 4 + 8 * i).token);
    rows[i] = row_of(item.first_key + 32 * i + own_row);
  }
  const auto fetch = [&](uint32_t tile, int first_key) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      fetch_row<2 * PANELS>(tile, 32 * i + own_row, rows[i] < 0 ? nullptr : cache + static_cast<size_t>(rows[i]) * (args.groups * args.row_bytes), cache);
      rows[i] = row_of(first_key + PROMPT_TILE_KEYS + 32 * i + own_row);
    }
    commit_copies();
  };
  pdl_wait();
#pragma unroll
  for (int i = 0; i < 4; i++) fetch_row<PANELS>(queries + i / 2 * TILE_BYTES / 2, i % 2 * 32 + own_row, query_row(args, item, 32 * i + own_row, 256), cache);
  fetch(tiles, item.first_key);
  float sums[128] = {};
  Softmax softmax;
  uint32_t current = 0;
  for (int first_key = item.first_key; first_key < item.end_key; first_key += PROMPT_TILE_KEYS, current = TILE_BYTES - current) {
    await_copies<0>(), publish_to_wgmma();
    __syncthreads();
    float scores[32] = {}, shrink[2];
    uint32_t weights[16];
    // The second warpgroup starts later, so that each one's softmax falls beside the other's products.
    const bool more = first_key + PROMPT_TILE_KEYS < item.end_key, late = warp_id() >= 4;
    if (more && late) fetch(tiles + TILE_BYTES - current, first_key + PROMPT_TILE_KEYS);
    start_scores<PANELS>(scores, queries + warp_id() / 4 * (TILE_BYTES / 2), tiles + current);
    if (more && !late) fetch(tiles + TILE_BYTES - current, first_key + PROMPT_TILE_KEYS);
    finish_scores(scores, args.scale, visible[0] - first_key, visible[1] - first_key);
    softmax.advance(scores, weights, shrink);
    shrink_sums(sums, shrink);
    add_values(sums, weights, tiles + current + TILE_BYTES / 2);
  }
  const Softmax::Ending endings[2] = {softmax.end(0), softmax.end(1)};
  write_results(args, item, first_query, 0, endings, sums);
#endif
}
