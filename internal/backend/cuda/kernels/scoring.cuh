// The indexer's scores of 32 keys that a warp holds in registers.
#pragma once

#include "index_rows.cuh"

struct Scoring {
  const Token* tokens;
  const int* tables;
  const bf16 *cache, *queries;
  const float* head_weights;
  float* scores;   // [token - first_token][stride]
  Stripe stripe;
  int first_token, end_token, stride;
  int padded_heads, top_k;
};

// Twice the ReLU, for which the heads' weights are halved. An addition issues at twice the rate of a maximum.
DEVICE float doubled_relu(float x) { return x + fabsf(x); }

// Sums N values over the lanes that share lane%4. Each of those ends with one of the sums, that of index lane/4.
template <int N>
DEVICE float sum_across_quads(const float (&values)[N]) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    const bool upper = lane_id() & 2 * N;
    float kept[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; i++)
      kept[i] = (upper ? values[N / 2 + i] : values[i]) + __shfl_xor_sync(ALL_LANES, upper ? values[i] : values[N / 2 + i], 2 * N);
    return sum_across_quads(kept);
  }
}

// A warp's 32 keys, in registers.
struct HeldKeys {
  int rows[4];
  uint4 keys[4][4];  // [8 keys][32 columns]

  // The page table ends at the last key.
  DEVICE void find(const Scoring& args, int table, int first_key, int last) {
#pragma unroll
    for (int n = 0; n < 4; n++) rows[n] = args.stripe.cache_row(args.tables + table, min(first_key + 8 * n + lane_id() / 4, last));
  }

  DEVICE const bf16* row(const Scoring& args, int n) const { return args.cache + static_cast<size_t>(rows[n]) * INDEX_SIZE; }

  template <bool ONCE>
  DEVICE void load(const Scoring& args) {
#pragma unroll
    for (int n = 0; n < 16; n++) {
      const bf16* const from = row(args, n / 4) + 8 * (lane_id() % 4) + n % 4 * 32;
      keys[n / 4][n % 4] = ONCE ? load_once(from) : load_early(from);
    }
  }

  // Writes their scores for one token.
  DEVICE void score(const Scoring& args, const uint4* queries, const float* weights, int index, int first_key, int count) const {
    const int lane = lane_id();
    float totals[8] = {};
#pragma unroll 1
    for (int heads = 0; heads < args.padded_heads; heads += 16, queries += 256) {
      const float upper = weights[heads + lane / 4], lower = weights[heads + 8 + lane / 4];
      float dots[16] = {};
#pragma unroll
      for (int step = 0; step < 8; step++) {
        const uint4 q = queries[32 * step + lane];
        const uint32_t a[4] = {q.x, q.y, q.z, q.w};
#pragma unroll
        for (int n = 0; n < 4; n++) {
          const uint4& k = keys[n][step / 2];
          mma(dots + 4 * n, a, step % 2 ? k.z : k.x, step % 2 ? k.w : k.y);
        }
      }
#pragma unroll
      for (int i = 0; i < 8; i++)
        totals[i] = fmaf(lower, doubled_relu(dots[i / 2 * 4 + i % 2 + 2]), fmaf(upper, doubled_relu(dots[i / 2 * 4 + i % 2]), totals[i]));
    }
    const float score = sum_across_quads(totals);
    const int key = first_key + 8 * (lane / 8) + 2 * (lane % 4) + lane / 4 % 2;
    if (key < count) args.scores[static_cast<size_t>(index - args.first_token) * args.stride + key] = score;
  }
};

// In decode a block has one token. The warps of all its blocks take runs of 32 keys in turn, so that a short context is spread over many.
struct KeyRuns {
  const Scoring& args;
  int table, count, first, step;
  HeldKeys held;

  DEVICE KeyRuns(const Scoring& args, const Token& token, int block, int blocks)
      : args(args), table(token.table), count(args.stripe.scored(token, args.top_k)), first(32 * (warp_id() * blocks + block)), step(blockDim.x * blocks) {}

  DEVICE bool any_left() const { return first < count; }

  // A run may be brought to L2 at any time, since that sees what is written meanwhile.
  DEVICE void find(int key, bool prefetches) {
    if (key >= count) return;
    held.find(args, table, key, count - 1);
#pragma unroll
    for (int n = 0; n < 4; n++)
      if (lane_id() % 2 == 0 && prefetches) prefetch_l2(held.row(args, n) + lane_id() % 4 * 32);
  }

  DEVICE void load(bool prefetches) {
    if (any_left()) held.load<true>(args), find(first + step, prefetches);
  }

  // The heads' weights follow their queries.
  DEVICE void score(const uint4* queries, int index, int end) const {
    held.score(args, queries, reinterpret_cast<const float*>(queries + args.padded_heads * (INDEX_SIZE / 8)), index, first, end);
  }

  DEVICE void score(const uint4* queries, int index) const { score(queries, index, count); }
};
