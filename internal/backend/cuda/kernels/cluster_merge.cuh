// Joins the partial results of latent attention among the blocks of a cluster, which saves a launch. Each block takes every so many queries.
#pragma once

#include "attention.cuh"
#include "cluster.cuh"

EXPORT constexpr int DECODE_QUERIES = 16, MERGING_MEMBERS = 8;  // the second at most

// What a block receives, by query and then by member.
struct ClusterInbox {
  static constexpr int PIECES = LATENT / 8, ROWS = 21;  // 7 members have the most
  uint4 means[ROWS][PIECES];
  float exponents[ROWS];
};

#if __CUDA_ARCH__ >= 900
// The cluster is the blocks along x.
struct ClusterMerge {
  ClusterInbox& inbox;
  SplitBarrier& received;

  static DEVICE int own_queries() { return small_quotient(DECODE_QUERIES + gridDim.x - 1 - blockIdx.x, gridDim.x); }

  // Run by a thread. The cluster must meet before anything is sent.
  DEVICE void start() const { received.expect(1), received.arrive_expecting(own_queries() * gridDim.x * (2 * LATENT + sizeof(float))); }

  DEVICE void send(int query, int piece, uint4 mean) const {
    const int turn = small_quotient(query, gridDim.x);
    send_to_member(query - turn * gridDim.x, &inbox.means[turn * gridDim.x + blockIdx.x][piece], mean, received);
  }

  DEVICE void send_exponent(int query, float exponent) const {
    const int turn = small_quotient(query, gridDim.x);
    send_to_member(query - turn * gridDim.x, &inbox.exponents[turn * gridDim.x + blockIdx.x], exponent, received);
  }

  // Run by the first 256 threads. `results` has the place of each query's, or null. They may be polled for.
  DEVICE void finish(const Attention& args, const AttentionItem& item, bf16* const* results) const {
    const int piece = threadIdx.x % ClusterInbox::PIECES;
#pragma unroll 1
    for (int turn = threadIdx.x / ClusterInbox::PIECES; turn < own_queries(); turn += 256 / ClusterInbox::PIECES) {
      const int query = turn * gridDim.x + blockIdx.x, first = turn * gridDim.x;
      const Query q(item, query);
      uint4* const to = reinterpret_cast<uint4*>(results[query]);
      uint32_t* const exponent_to = kept(to && piece == 0 && args.partials.used() ? args.partials.exponent(item.token + q.token, q.head) : nullptr);
      received.await_together(0);
      float exponents[MERGING_MEMBERS], largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < MERGING_MEMBERS; i++) largest = fmaxf(largest, exponents[i] = i < gridDim.x ? inbox.exponents[first + i] : -INFINITY);
      SoftmaxMerge merged;
      merged.next(largest, 0);
      float4 low = {}, high = {};
#pragma unroll
      for (int i = 0; i < MERGING_MEMBERS; i++) {
        const uint4 mean = i < gridDim.x ? inbox.means[first + i][piece] : uint4{};
        const float w = exp2_fast(exponents[i] - merged.largest);
        merged.total += w, low = fma(widen({mean.x, mean.y}), {w, w, w, w}, low), high = fma(widen({mean.z, mean.w}), {w, w, w, w}, high);
      }
      const uint2 first_half = never_zero(narrow(low * merged.normaliser())), second_half = never_zero(narrow(high * merged.normaliser()));
      store_if(to + piece, uint4{first_half.x, first_half.y, second_half.x, second_half.y}, to != nullptr);
      store_if(exponent_to, args.partials.word(__float_as_uint(merged.exponent())), exponent_to != nullptr);
    }
  }
};
#endif
