// Attention for prompts with heads of 256, by wgmma, which only Hopper has. Tiles have 64 keys, and the queries stay in shared memory.
// attention.cu has the kernels for every GPU and every step.
#include <type_traits>

#include "attention.cuh"
#include "segment_merge.cuh"
#include "tile_softmax.cuh"
#include "wgmma.cuh"

EXPORT constexpr int HEADS_PROMPT_SHARED_BYTES = 24 * PROMPT_PANEL_BYTES, HEADS_PROMPT_QUERIES = 128;
static_assert(HEADS_PROMPT_SHARED_BYTES <= 224 << 10 && HEADS_PROMPT_QUERIES == 2 * 64);

#if HAS_WGMMA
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

// Adds 256 columns of a tile's values.
DEVICE void add_values(float (&sums)[128], uint32_t (&weights)[16], uint32_t values) {
  const uint64_t b = describe_operand(values);
  pin(sums), pin(weights);
  begin_wgmma();
#pragma unroll
  for (int i = 0; i < 16; i++) wgmma_by_rows(sums + 32 * (i % 4), weights + 4 * (i / 4), b + (i % 4 * PROMPT_PANEL_BYTES + i / 4 * 16 * 128) / 16);
  commit_wgmma(), await_wgmma(), pin(sums), pin(weights);
}

// Each warpgroup has 64 of an item's queries. ORDERED gives the bits of attend_heads_256_ordered.
template <bool ORDERED>
DEVICE void attend(const Attention& args) {
  using AnySoftmax = std::conditional_t<ORDERED, TileSoftmax, Softmax>;
  constexpr int PANELS = 256 / 64, TILE_BYTES = 2 * PANELS * PROMPT_PANEL_BYTES;
  extern __shared__ __align__(1024) char memory[];  // two tiles, and each warpgroup's queries
  pdl_launch_dependents();
  AttentionItem item = args.items[blockIdx.x];
  const Token token = args.tokens[item.token];
  const int first_query = 16 * warp_id(), own_row = threadIdx.x / 8;
  const uint32_t tiles = shared_address(memory), queries = tiles + 2 * TILE_BYTES;
  const char* cache = args.cache + small_quotient(item.head * args.groups, args.heads) * args.row_bytes;
  int visible[2], rows[2];
  const KeyTable keys = args.keys_of(item, token);
  const auto row_of = [&](int key) { return key >= item.end_key ? -1 : args.unpaged ? key : keys.row(keys.entry(key, item.end_key), key); };
#pragma unroll
  for (int i = 0; i < 2; i++) {
    visible[i] = args.visible(item, token, Query(item, first_query + lane_id() / 4 + 8 * i).token) - 2 * (lane_id() % 4);
    rows[i] = row_of(item.first_key + 32 * i + own_row);
  }
  const auto fetch = [&](uint32_t tile, int first_key) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      fetch_rows<512, PROMPT_PANEL_BYTES>(tile, 32 * i, cache + row_offset(max(rows[i], 0), args.groups * args.row_bytes), rows[i] >= 0);
      rows[i] = row_of(first_key + PROMPT_TILE_KEYS + 32 * i + own_row);
    }
    commit_copies();
  };
  pdl_wait();
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const char* const row = query_row(args, item, 32 * i + own_row, 256);
    fetch_rows<256, PROMPT_PANEL_BYTES>(queries + i / 2 * TILE_BYTES / 2, i % 2 * 32, row ? row : cache, row);
  }
  fetch(tiles, item.first_key);
  SegmentMerge<128> segments;
  uint32_t current = 0;
  for (int first_key = item.first_key;; item.part++) {
    const bool first_segment = first_key == item.first_key;
    float sums[128] = {};
    AnySoftmax softmax;
    for (const int end = ORDERED ? item.segment_end(first_key) : item.end_key; first_key < end; first_key += PROMPT_TILE_KEYS, current = TILE_BYTES - current) {
      await_copies<0>(), publish_to_wgmma();
      __syncthreads();
      float scores[32] = {};
      uint32_t weights[16];
      // The second warpgroup starts later, so that each one's softmax falls beside the other's products.
      const bool more = first_key + PROMPT_TILE_KEYS < item.end_key, late = warp_id() >= 4;
      if (more && late) fetch(tiles + TILE_BYTES - current, first_key + PROMPT_TILE_KEYS);
      start_scores<PANELS>(scores, queries + warp_id() / 4 * (TILE_BYTES / 2), tiles + current);
      if (more && !late) fetch(tiles + TILE_BYTES - current, first_key + PROMPT_TILE_KEYS);
      await_wgmma(), pin(scores);
      scale_and_mask<AnySoftmax>(scores, args.scale, visible[0] - first_key, visible[1] - first_key);
      softmax.advance(scores, weights, [&](const float(&shrink)[2]) { shrink_sums(sums, shrink); });
      add_values(sums, weights, tiles + current + TILE_BYTES / 2);
    }
    const bool last = !ORDERED || first_key >= item.end_key;
    Softmax::Ending endings[2] = {softmax.end(0), softmax.end(1)};
    if (ORDERED && item.parts == 1) segments.add(memory, HEADS_PROMPT_SHARED_BYTES, sums, endings, !first_segment, !last);
    if (item.parts > 1 || last) write_results(args, item, first_query, 0, endings, sums);
    if (last) break;
  }
}
#endif

// Heads of 256, with a cache that is not split. A block for each item.
KERNEL(256, attend_heads_256_prompt, Attention) {
#if HAS_WGMMA
  attend<false>(args);
#endif
}

KERNEL(256, attend_heads_256_prompt_ordered, Attention) {
#if HAS_WGMMA
  attend<true>(args);
#endif
}
