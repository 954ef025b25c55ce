// Attention over the paged cache, dense or over selected positions.
//
// All heads of a group read the same cache rows, so attention is two matrix products. A block of 8 warps takes up to
// 64 queries (heads of one or more tokens) through a range of keys, 32 at a time, with a running softmax. Several
// warps share each 16 queries, and each holds a part of their columns, for the scores and for the result. Long ranges
// are split over blocks, and merge_attention joins the parts.
//
// In an ordered launch a result must not depend on how its keys were split. They are then cut into segments at places
// that only the token's position decides. Each gives a partial result, and those are merged in order, here or by merge_attention.
//
// With a split cache the heads are the whole group's, the keys are this rank's, and each result goes to its head's rank.
#include <type_traits>

#include "attention.cuh"
#include "attention_warp.cuh"
#include "segment_merge.cuh"
#include "tile_softmax.cuh"

// A cache row has ROW columns: the key is the first KEY of them, and the value the VALUE from VALUE_AT.
template <bool ORDERED, int ROW, int KEY, int VALUE_AT, int VALUE>
DEVICE void attend(const Attention& args) {
  constexpr int TILE_BYTES = ROW / 64 * PANEL_BYTES, EXCHANGE_BYTES = 8 * 16 * TILE_KEYS * sizeof(float);
  extern __shared__ __align__(1024) char memory[];  // two tiles, then the scores' exchange
  if (!args.holds_next) pdl_launch_dependents();
  AttentionItem item = args.items[blockIdx.x];
  if (item.tokens == 0) return pdl_wait();
  const Token token = args.tokens[item.token];
  constexpr bool WHOLE_SCORES = HAS_WGMMA && ORDERED && KEY == 256;  // as attention_prompt.cu sums them
  AttentionWarp<KEY, VALUE_AT, VALUE, WHOLE_SCORES ? 1 : SHARE> me;
  const int lane = lane_id(), first_query = 16 * me.row_tile;
  const bool idle = first_query >= item.tokens * item.heads, fp8 = ROW == LATENT_ROW && args.fp8;
  const bool multiplies = me.AS_WARPGROUP || !idle;
  float4* exchange = reinterpret_cast<float4*>(memory + 2 * TILE_BYTES);
  const uint32_t tiles = shared_address(memory);
  const int row_bytes = ROW == LATENT_ROW ? args.row_bytes : 2 * ROW;
  const char* cache = args.cache + small_quotient(item.head * args.groups, args.heads) * row_bytes;

  // Each 8 threads look up the cache row of one key, a tile or two before it is needed.
  const KeyTable keys = args.keys_of(item, token);
  const auto find_entry = [&](int first_key) { return keys.entry(first_key + threadIdx.x / 8, item.end_key); };
  const auto row_of = [&](int entry, int first_key) { return keys.row(entry, first_key + threadIdx.x / 8); };
  const auto address = [&](int row) { return cache + row_offset(max(row, 0), args.groups * row_bytes); };
  const auto fetch = [&](uint32_t tile, int row) { fp8 ? fetch_fp8(tiles, address(row), row >= 0) : fetch_tile<ROW>(tile, address(row), row >= 0, row_bytes == 2 * ROW); };
  if (item.selected) pdl_wait(), pdl_launch_dependents();
  args.fit_to_count(item);
  int next_entry = find_entry(item.first_key + TILE_KEYS), later_entry = ORDERED ? -1 : find_entry(item.first_key + 2 * TILE_KEYS);
  const int first_row = row_of(find_entry(item.first_key), item.first_key);
  const auto prefetch = [&](int row) {
    for (int at = 128 * (lane % 8); at < row_bytes && row >= 0; at += 8 * 128) prefetch_l2(address(row) + at);
  };
  prefetch(first_row);
  // A short part is a chain of tiles, each of which would wait for memory. Large blocks of latents have so many that they would hold up the first.
  const bool is_short = ROW != LATENT_ROW && item.parts > 1 && !item.selected && (ORDERED || item.end_key - item.first_key <= 256);  // a thread for each key
  if (const int row = is_short ? keys.row(keys.entry(item.first_key + threadIdx.x, item.end_key), item.first_key + threadIdx.x) : -1; row >= 0 && threadIdx.x >= TILE_KEYS) {
#pragma unroll 1
    for (int at = 0; at < row_bytes; at += 128) prefetch_l2(address(row) + at);
  }
  const bool looks_ahead = !ORDERED && item.parts > 1 && !is_short;  // by two tiles; an ordered block lacks the registers
  if (looks_ahead) prefetch(row_of(next_entry, item.first_key + TILE_KEYS));
  int visible[2];  // the end of the keys that each of the lane's queries may see, less the lane's first key
#pragma unroll
  for (int i = 0; i < 2; i++) visible[i] = args.visible(item, token, Query(item, first_query + lane / 4 + 8 * i).token) - 2 * (lane % 4);
  const char* query_rows[(16 * me.ROW_TILES + TILE_KEYS - 1) / TILE_KEYS];
#pragma unroll
  for (int first = 0; first < 16 * me.ROW_TILES; first += TILE_KEYS) query_rows[first / TILE_KEYS] = kept(query_row(args, item, first + threadIdx.x / 8, KEY));
  pdl_wait();
  pdl_launch_dependents();
  fetch(tiles, first_row);
  args.queries.barrier.pass();

  // Queries pass through the second tile on their way to registers.
#pragma unroll
  for (int first = 0; first < 16 * me.ROW_TILES; first += TILE_KEYS) {
    if (first > 0) __syncthreads();
    const char* const row = query_rows[first / TILE_KEYS];
    fetch_tile<KEY>(tiles + TILE_BYTES, row ? row : cache, row);
    await_copies<0>();
    __syncthreads();
    if (first == 0 || first_query >= first) me.load_queries(tiles + TILE_BYTES);
  }

  SegmentMerge<me.COLUMNS / 2> segments;
  uint32_t current = 0;  // the tile in use. With fp8 it is always the second, and rows land in the first.
  // A stripe may have no key for a token. One tile, all masked, then gives the empty result.
  for (int first_key = item.first_key;; item.part++) {
    const bool first_segment = first_key == item.first_key;
    float sums[me.COLUMNS / 2] = {};
    const int segment_end = ORDERED ? item.segment_end(first_key) : item.end_key;
    std::conditional_t<ORDERED, TileSoftmax, Softmax> softmax;
    do {
      await_copies<0>();
      if (fp8) {
        __syncthreads();
        expand_fp8(memory + (current = TILE_BYTES), memory);
      }
      if constexpr (me.AS_WARPGROUP) publish_to_wgmma();
      __syncthreads();
      const auto fetch_next = [&] {
        if (first_key + TILE_KEYS < item.end_key) fetch(tiles + TILE_BYTES - current, row_of(next_entry, first_key + TILE_KEYS));
        if (looks_ahead) prefetch(row_of(later_entry, first_key + 2 * TILE_KEYS));
        if (ORDERED) next_entry = find_entry(first_key + 2 * TILE_KEYS);
        else next_entry = later_entry, later_entry = find_entry(first_key + 3 * TILE_KEYS);
      };
      float scores[16] = {};
      if (multiplies) me.score(scores, tiles + current, fetch_next);
      else fetch_next();
      if (!WHOLE_SCORES && multiplies) me.store_partial_scores(scores, exchange);
      if (!WHOLE_SCORES) __syncthreads();
      if (multiplies) {
        if (!WHOLE_SCORES) sum_partial_scores(scores, exchange + me.row_tile * SHARE * 128);
        scale_and_mask<decltype(softmax)>(scores, args.scale, visible[0] - first_key, visible[1] - first_key);
        uint32_t weights[8];
        softmax.advance(scores, weights, [&](const float(&shrink)[2]) { shrink_sums(sums, shrink); });
        me.add_values(sums, weights, tiles + current);
      }
      first_key += TILE_KEYS, current = TILE_BYTES - current;
    } while (first_key < segment_end);

    const bool last = first_key >= item.end_key;
    Softmax::Ending endings[2] = {softmax.end(0), softmax.end(1)};
    if (ORDERED && item.parts == 1 && !idle) segments.add(memory, 2 * TILE_BYTES + EXCHANGE_BYTES, sums, endings, !first_segment, !last);
    if (item.parts == 1 && last && args.partials.used()) {
      __syncthreads();  // The tiles are no longer read.
      if (!idle) send_results(args, item, first_query, me.column_part * me.COLUMNS, endings, sums, memory);
      break;
    }
    if (!idle && (item.parts > 1 || last)) write_results(args, item, first_query, me.column_part * me.COLUMNS, endings, sums);
    if (!ORDERED || last) break;
  }
}

KERNEL(256, attend_latent, Attention) { attend<false, LATENT_ROW, LATENT_ROW, 0, LATENT>(args); }
KERNEL(256, attend_heads_64, Attention) { attend<false, 128, 64, 64, 64>(args); }
KERNEL(256, attend_heads_128, Attention) { attend<false, 256, 128, 128, 128>(args); }
KERNEL(256, attend_heads_256, Attention) { attend<false, 512, 256, 256, 256>(args); }
KERNEL(256, attend_latent_ordered, Attention) { attend<true, LATENT_ROW, LATENT_ROW, 0, LATENT>(args); }
KERNEL(256, attend_heads_64_ordered, Attention) { attend<true, 128, 64, 64, 64>(args); }
KERNEL(256, attend_heads_128_ordered, Attention) { attend<true, 256, 128, 128, 128>(args); }
KERNEL(256, attend_heads_256_ordered, Attention) { attend<true, 512, 256, 256, 256>(args); }
