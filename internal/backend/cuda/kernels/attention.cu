// Attention over the paged cache, dense or over selected positions.
//
// All heads of a group read the same cache rows, so attention is two matrix products. A block of 8 warps takes up to
// 64 queries (heads of one or more tokens) through a range of keys, 32 at a time, with a running softmax. Several
// warps share each 16 queries, and each holds a part of their columns, for the scores and for the result. Long ranges
// are split over blocks, and merge_attention joins the parts.
//
// In an ordered launch a result must not depend on how its keys were split. They are then cut into segments at fixed
// places, each gives a partial result, and those are merged in order, here or by merge_attention.
//
// With a split cache the heads are the whole group's, the keys are this rank's, and each result goes to its head's rank.
#include "attention_warp.cuh"
#include "partial_attention.cuh"
#include "softmax.cuh"
#include "spill.cuh"
#include "stripe.cuh"

// A block's work. The host plans them, and pads the list with empty ones.
struct AttentionItem {
  int token, tokens;  // consecutive tokens of one sequence
  int head, heads;
  int first_key, end_key;
  int selected;       // keys are entries of the token's selection, not of the stripe
  int part, parts;    // where the first token's first partial result goes, and how many each token has
};

struct Attention {
  const AttentionItem* items;
  const Token* tokens;
  const int* tables;
  const int* selection;  // [token][top_k] cache rows
  const int* counts;     // [token]: the selection's rows, if the cache is split and so they vary
  Inbox queries;         // from each member, or only this rank's: [token][member_heads][key columns]
  PartialOutbox partials;  // in place of out, with a split cache
  Stripe stripe;
  const char* cache;     // [row][group][row columns]
  bf16* out;             // [token][head][value_size]
  bf16* partial;         // [part][head][value_size]
  float* partial_weight; // [part][head]: log2 of the softmax's denominator
  int query_stride, out_stride, top_k;
  int planned_tiles;     // that the items of a selection with counts share out
  int member_heads;
  int heads, groups, value_size, fp8;
  int row_bytes;         // of a group; a latent with no rotated key is shorter than its row of a tile
  float scale;           // includes log2(e)
};

// Segments are short at first, so that a short context is spread over many blocks.
EXPORT constexpr int SHORT_SEGMENT = 128, SHORT_SEGMENTS = 16, LONG_SEGMENT = 256;

DEVICE bool ends_segment(int key) { return key % (key <= SHORT_SEGMENT * SHORT_SEGMENTS ? SHORT_SEGMENT : LONG_SEGMENT) == 0; }

// Which token and head a block's query is.
struct Query {
  int token, head;  // the token counts from the item's first

  DEVICE Query(const AttentionItem& item, int index) : token(small_quotient(index, item.heads)), head(item.head + index - token * item.heads) {}
};

// Writes the results of the lane's two queries, or their partial results if the keys were split.
template <int N>
DEVICE void write_results(const Attention& args, const AttentionItem& item, int first_query, int first_column, const Softmax::Ending (&endings)[2], const float (&sums)[N]) {
  const int lane = lane_id(), column = first_column + 8 * (lane % 2) + 4 * (lane / 2 % 2);
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const Query q(item, first_query + lane / 4 + 8 * i);
    const float scale = endings[i].normaliser;
    const size_t part = static_cast<size_t>(item.part + q.token * item.parts) * args.heads + q.head;
    const int left = q.token < item.tokens ? args.value_size - column : 0;
    if (item.parts > 1 && column == 0 && left > 0) args.partial_weight[part] = endings[i].exponent;
    bf16* to = item.parts > 1 ? args.partial + part * args.value_size
                              : args.out + static_cast<size_t>(item.token + q.token) * args.out_stride + q.head * args.value_size;
    // Neighbouring lanes trade pairs, so that four lanes write a whole sector.
#pragma unroll
    for (int run = 0; run < N / 8; run++) {
      const float* s = sums + 8 * run + 2 * i;
      const uint32_t low = make_pair(s[0] * scale, s[1] * scale), high = make_pair(s[4] * scale, s[5] * scale);
      const uint32_t traded = __shfl_xor_sync(ALL_LANES, lane % 2 ? low : high, 1);
      if (16 * run < left) *reinterpret_cast<uint2*>(to + column + 16 * run) = lane % 2 ? uint2{traded, high} : uint2{low, traded};
    }
  }
}

// Sends a warp's results to their heads' ranks. They pass through shared memory, since a link carries long runs best.
template <int N>
DEVICE void send_results(const Attention& args, const AttentionItem& item, int first_query, int first_column, const Softmax::Ending (&endings)[2], const float (&sums)[N], char* memory) {
  constexpr int PIECES = 2 * N / 8, ROW_BYTES = 16 * (PIECES + 1);
  const int lane = lane_id();
  char* mine = memory + warp_id() * 16 * ROW_BYTES;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const Query q(item, first_query + lane / 4 + 8 * i);
    const float scale = endings[i].normaliser;
    if (first_column == 0 && lane % 4 == 0 && q.token < item.tokens) args.partials.exponent(item.token + q.token, q.head) = endings[i].exponent;
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++)
      *reinterpret_cast<uint32_t*>(mine + (lane / 4 + 8 * i) * ROW_BYTES + 16 * piece + 4 * (lane % 4)) = make_pair(sums[4 * piece + 2 * i] * scale, sums[4 * piece + 2 * i + 1] * scale);
  }
  __syncwarp();
#pragma unroll 4
  for (int n = lane; n < 16 * PIECES; n += 32) {
    const Query q(item, first_query + n / PIECES);
    const int column = first_column + 8 * (n % PIECES);
    if (q.token < item.tokens && column < args.value_size)
      *reinterpret_cast<uint4*>(args.partials.mean(item.token + q.token, q.head) + column) = *reinterpret_cast<const uint4*>(mine + n / PIECES * ROW_BYTES + 16 * (n % PIECES));
  }
}

// Merges the segments of a block that has all of its queries' keys, exactly as merge_attention would.
template <int N>
struct SegmentMerge {
  using Totals = Spill<N / 4, 256>;
  SoftmaxMerge merges[2];

  // Takes in the sums of a segment, and leaves the merged result so far in their place.
  DEVICE void add(typename Totals::View totals, float (&sums)[N], Softmax::Ending (&endings)[2], bool any, bool more) {
    SoftmaxMerge &first = merges[0], &second = merges[1];
    first.next(endings[0].exponent), second.next(endings[1].exponent);
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
      float* s = sums + 4 * i;
      const float a = endings[0].normaliser, b = endings[1].normaliser;
      const float4 mean = widen({make_pair(s[0] * a, s[1] * a), make_pair(s[2] * b, s[3] * b)}), old = any ? totals[i] : float4{};
      s[0] = first.with(old.x, mean.x), s[1] = first.with(old.y, mean.y), s[2] = second.with(old.z, mean.z), s[3] = second.with(old.w, mean.w);
      if (more) totals[i] = {s[0], s[1], s[2], s[3]};
    }
    endings[0] = {first.normaliser(), first.exponent()}, endings[1] = {second.normaliser(), second.exponent()};
  }
};

// A cache row has ROW columns: the key is the first KEY of them, and the value the VALUE from VALUE_AT.
template <bool ORDERED, int SHARE, int ROW, int KEY, int VALUE_AT, int VALUE>
DEVICE void attend(const Attention& args) {
  constexpr int TILE_BYTES = ROW / 64 * PANEL_BYTES, EXCHANGE_BYTES = 8 * 16 * TILE_KEYS * sizeof(float);
  extern __shared__ __align__(1024) char memory[];  // two tiles, then the scores' exchange
  pdl_launch_dependents();
  AttentionItem item = args.items[blockIdx.x];
  if (item.tokens == 0) return;
  const Token token = args.tokens[item.token];
  AttentionWarp<SHARE, KEY, VALUE_AT, VALUE> me;
  const int lane = lane_id(), first_query = 16 * me.row_tile;
  const bool idle = first_query >= item.tokens * item.heads, fp8 = ROW == LATENT_ROW && args.fp8;
  const bool multiplies = me.AS_WARPGROUP || !idle;
  float4* exchange = reinterpret_cast<float4*>(memory + 2 * TILE_BYTES);
  const uint32_t tiles = shared_address(memory);
  const int row_bytes = ROW == LATENT_ROW ? args.row_bytes : 2 * ROW;
  const char* cache = args.cache + small_quotient(item.head * args.groups, args.heads) * row_bytes;

  // Each 8 threads look up the cache row of one key, a tile before it is needed.
  const auto find_row = [&](int first_key) {
    const int key = first_key + threadIdx.x / 8;
    if (key >= item.end_key) return -1;
    return item.selected ? args.selection[static_cast<size_t>(item.token) * args.top_k + key] : args.stripe.cache_row(args.tables + token.table, key);
  };
  const auto address = [&](int row) { return row < 0 ? nullptr : cache + static_cast<size_t>(row) * (args.groups * row_bytes); };
  const auto fetch = [&](uint32_t tile, int row) { fp8 ? fetch_fp8(tiles, address(row), cache) : fetch_tile<ROW>(tile, address(row), cache, row_bytes == 2 * ROW); };
  if (item.selected) pdl_wait();
  if (item.selected && args.counts) {
    const int count = args.counts[item.token], count_tiles = (count + TILE_KEYS - 1) / TILE_KEYS;
    const auto actual = [&](int planned) { return min(small_quotient(planned / TILE_KEYS * count_tiles, args.planned_tiles) * TILE_KEYS, count); };
    item.first_key = actual(item.first_key), item.end_key = actual(item.end_key);
  }
  const int first_row = find_row(item.first_key);
  int next_row = find_row(item.first_key + TILE_KEYS);
  for (int at = 128 * (lane % 8); at < row_bytes && first_row >= 0; at += 8 * 128) prefetch_l2(address(first_row) + at);
  int visible[2];  // the end of the keys that each of the lane's queries may see, less the lane's first key
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int own = token.position + Query(item, first_query + lane / 4 + 8 * i).token;
    visible[i] = (item.selected ? item.end_key : min(item.end_key, args.stripe.count(own + 1))) - 2 * (lane % 4);
  }
  pdl_wait();
  fetch(tiles, first_row);
  args.queries.barrier.pass();

  // Queries pass through the second tile on their way to registers.
#pragma unroll
  for (int first = 0; first < 16 * me.ROW_TILES; first += TILE_KEYS) {
    const Query q(item, first + threadIdx.x / 8);
    const int member = small_quotient(q.head, args.member_heads);
    const auto row = reinterpret_cast<const char*>(args.queries.from<bf16>(member) + static_cast<size_t>(item.token + q.token) * args.query_stride + (q.head - member * args.member_heads) * KEY);
    if (first > 0) __syncthreads();
    fetch_tile<KEY>(tiles + TILE_BYTES, q.token < item.tokens ? row : nullptr, cache);
    await_copies<0>();
    __syncthreads();
    if (first == 0 || first_query >= first) me.load_queries(tiles + TILE_BYTES);
  }

  SegmentMerge<me.COLUMNS / 2> segments;
  typename decltype(segments)::Totals totals;
  uint32_t current = 0;  // the tile in use. With fp8 it is always the second, and rows land in the first.
  // A stripe may have no key for a token. One tile, all masked, then gives the empty result.
  for (int first_key = item.first_key;; item.part++) {
    const bool first_segment = first_key == item.first_key;
    float sums[me.COLUMNS / 2] = {};
    Softmax softmax;
    do {
      await_copies<0>();
      if (fp8) {
        __syncthreads();
        expand_fp8(memory + (current = TILE_BYTES), memory);
      }
      if constexpr (me.AS_WARPGROUP) publish_to_wgmma();
      __syncthreads();
      if (first_key + TILE_KEYS < item.end_key) fetch(tiles + TILE_BYTES - current, next_row);
      next_row = find_row(first_key + 2 * TILE_KEYS);
      float scores[16] = {};
      if (multiplies) me.score(scores, tiles + current), me.store_partial_scores(scores, exchange);
      __syncthreads();
      if (multiplies) {
        me.sum_partial_scores(scores, exchange);
#pragma unroll
        for (int i = 0; i < 16; i++) scores[i] = first_key + 8 * (i / 4) + i % 2 < visible[i / 2 % 2] ? scores[i] * args.scale : -INFINITY;
        uint32_t weights[8];
        softmax.advance(scores, weights, sums);
        me.add_values(sums, weights, tiles + current);
      }
      first_key += TILE_KEYS, current = TILE_BYTES - current;
    } while (first_key < item.end_key && !(ORDERED && ends_segment(first_key)));

    const bool last = first_key >= item.end_key, sends = item.parts == 1 && args.partials.used();
    if (sends && last) __syncthreads();  // The tiles are no longer read.
    if (!idle) {
      Softmax::Ending endings[2] = {softmax.end(0), softmax.end(1)};
      if (ORDERED && item.parts == 1) segments.add(totals.view(memory, 2 * TILE_BYTES + EXCHANGE_BYTES), sums, endings, !first_segment, !last);
      if (sends && last) send_results(args, item, first_query, me.column_part * me.COLUMNS, endings, sums, memory);
      else if (item.parts > 1 || last) write_results(args, item, first_query, me.column_part * me.COLUMNS, endings, sums);
    }
    if (!ORDERED || last) break;
  }
}

// In decode a block takes only 32 queries. It then ends sooner, and leaves registers for the kernels around it.
KERNEL_FITTING(2, 256, attend_latent_few, Attention) { attend<false, 4, LATENT_ROW, LATENT_ROW, 0, LATENT>(args); }
KERNEL(256, attend_latent, Attention) { attend<false, 2, LATENT_ROW, LATENT_ROW, 0, LATENT>(args); }
KERNEL(256, attend_heads_64, Attention) { attend<false, 2, 128, 64, 64, 64>(args); }
KERNEL(256, attend_heads_128, Attention) { attend<false, 2, 256, 128, 128, 128>(args); }
KERNEL(256, attend_heads_256, Attention) { attend<false, 2, 512, 256, 256, 256>(args); }
KERNEL(256, attend_latent_ordered, Attention) { attend<true, 2, LATENT_ROW, LATENT_ROW, 0, LATENT>(args); }
KERNEL(256, attend_heads_64_ordered, Attention) { attend<true, 2, 128, 64, 64, 64>(args); }
KERNEL(256, attend_heads_128_ordered, Attention) { attend<true, 2, 256, 128, 128, 128>(args); }
KERNEL(256, attend_heads_256_ordered, Attention) { attend<true, 2, 512, 256, 256, 256>(args); }
