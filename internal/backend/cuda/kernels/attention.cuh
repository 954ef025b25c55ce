// What the kernels of attention share: their argument, and how a warp's results leave.
#pragma once

#include "look_ahead.cuh"
#include "partial_attention.cuh"
#include "softmax.cuh"
#include "stripe.cuh"
#include "tile.cuh"

EXPORT constexpr int PROMPT_TILE_KEYS = 64, PROMPT_PANEL_BYTES = PROMPT_TILE_KEYS * 128;  // of Hopper's kernels for prompts

// A block's work. The host plans them, and pads the list with empty ones.
struct AttentionItem {
  int token, tokens;  // consecutive tokens of one sequence
  int head, heads;
  int first_query;    // the block's, among those tokens' heads
  int first_key, end_key;
  int selected;       // keys are entries of the token's selection, not of the stripe
  int part, parts;    // where the first token's first partial result goes, and how many each token has
  int segment_keys;   // from first_key on; more than there are keys unless the launch is ordered

  DEVICE int segment_end(int first) const { return min(first + segment_keys, end_key); }
};

// Where an item's keys are in the cache. A selection is like a page table whose pages have one row. A lookup is in two steps, so that
// other work can come between the load and its use.
struct KeyTable {
  const int* entries;
  uint32_t page_rows, reciprocal;  // as in a Stripe

  DEVICE const int* place(int key) const { return entries + __umulhi(2 * key, reciprocal); }
  DEVICE int entry(int key, int end) const { return key < end ? *place(key) : -1; }

  // It is negative for a key past the end.
  DEVICE int row(int entry, int key) const { return (entry - __umulhi(2 * key, reciprocal)) * page_rows + key; }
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
  KeysLookAhead next_keys;  // while a selection is awaited
  const char* cache;     // [row][group][row columns]
  bf16* out;             // [token][head][value_size]
  bf16* partial;         // [part][head][value_size]
  float* partial_weight; // [part][head]: log2 of the softmax's denominator
  char* saved;           // [block][saved_segments] of latent_results.cuh
  char* weighed;         // [item][item_tiles] of attention_two_passes.cu
  int saved_segments, item_tiles;
  int whole_scores;      // as attention_latent_prompt.cu sums them, and not in attention.cu's parts
  int query_stride, out_stride, top_k;
  int planned_tiles;     // that the items of a selection with counts share out
  int member_heads;
  int heads, groups, value_size, fp8;
  int row_bytes;         // of a group; a latent with no rotated key is shorter than its row of a tile
  int item_count;
  int merge_polls;       // for the partial results, whose weights then lie as partial_attention.cuh says
  int holds_next;        // The next kernels poll, and must not start until earlier ones have cleared their messages.
  int mailed;            // There is one token, whose queries are polled for. Only its own key need wait for the last kernel.
  int unpaged;           // a key is its row of `cache`
  float scale;           // includes log2(e)

  // An item of a selection with counts takes its planned share of the keys that there are.
  DEVICE void fit_to_count(AttentionItem& item) const {
    if (!item.selected || !counts) return;
    const int count = counts[item.token], count_tiles = (count + TILE_KEYS - 1) / TILE_KEYS;
    const auto actual = [&](int planned) { return min(small_quotient(planned / TILE_KEYS * count_tiles, planned_tiles) * TILE_KEYS, count); };
    item.first_key = actual(item.first_key), item.end_key = actual(item.end_key);
  }

  DEVICE KeyTable keys_of(const AttentionItem& item, const Token& token) const {
    if (item.selected) return {selection + static_cast<size_t>(item.token) * top_k, 1, 1u << 31};
    return {tables + token.table, static_cast<uint32_t>(max(stripe.page_rows, 1)), stripe.reciprocal};
  }

  // The end of the keys that one of an item's tokens may see.
  DEVICE int visible(const AttentionItem& item, const Token& first, int token) const {
    return item.selected ? item.end_key : min(item.end_key, stripe.count(first.position + token + 1));
  }
};

// Which token and head a block's query is.
struct Query {
  int token, head;  // the token counts from the item's first

  DEVICE Query(const AttentionItem& item, int index) {
    index += item.first_query, token = small_quotient(index, item.heads), head = item.head + index - token * item.heads;
  }
};

// Where a query of so many columns is, or null if the item has no such.
DEVICE const char* query_row(const Attention& args, const AttentionItem& item, int index, int columns) {
  const Query q(item, index);
  const int member = small_quotient(q.head, args.member_heads);
  const bf16* row = args.queries.from<bf16>(member) + static_cast<size_t>(item.token + q.token) * args.query_stride + (q.head - member * args.member_heads) * columns;
  return q.token < item.tokens ? reinterpret_cast<const char*>(row) : nullptr;
}

// Writes the results of the lane's two queries, or their partial results if the keys were split.
template <bool MAY_BE_POLLED = false, int N>
DEVICE void write_results(const Attention& args, const AttentionItem& item, int first_query, int first_column, const Softmax::Ending (&endings)[2], const float (&sums)[N]) {
  const int lane = lane_id(), column = first_column + transposed_column();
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
      const uint2 four = lane % 2 ? uint2{traded, high} : uint2{low, traded};
      if (16 * run < left) *reinterpret_cast<uint2*>(to + column + 16 * run) = MAY_BE_POLLED ? never_zero(four) : four;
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
    if (first_column == 0 && lane % 4 == 0 && q.token < item.tokens) args.partials.send_exponent(item.token + q.token, q.head, endings[i].exponent);
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      const uint32_t pair = make_pair(sums[4 * piece + 2 * i] * scale, sums[4 * piece + 2 * i + 1] * scale);
      *reinterpret_cast<uint32_t*>(mine + (lane / 4 + 8 * i) * ROW_BYTES + 16 * piece + 4 * (lane % 4)) = args.partials.word(pair);
    }
  }
  __syncwarp();
  // Lane i knows where query i goes.
  const Query own(item, first_query + lane % 16);
  const uint64_t to = own.token < item.tokens ? reinterpret_cast<uint64_t>(args.partials.mean(item.token + own.token, own.head) + first_column) : 0;
#pragma unroll 8
  for (int n = lane; n < 16 * PIECES; n += 32) {
    uint4* row = reinterpret_cast<uint4*>(__shfl_sync(ALL_LANES, to, n / PIECES));
    if (row && first_column + 8 * (n % PIECES) < args.value_size) row[n % PIECES] = *reinterpret_cast<const uint4*>(mine + n / PIECES * ROW_BYTES + 16 * (n % PIECES));
  }
}
