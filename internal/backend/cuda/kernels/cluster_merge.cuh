// Joins the partial results of latent attention among the blocks of a cluster, which saves a launch. Each block takes every so many queries.
#pragma once

#include "attention.cuh"
#include "cluster.cuh"

EXPORT constexpr int DECODE_QUERIES = 16, MERGING_MEMBERS = 8;  // the second at most

// Where a query's results go. A block works that out before it waits.
struct QueryPlaces {
  bf16* mean;          // or null
  uint32_t* exponent;  // null unless the cache is split
  int member, row;     // in a cluster, of the inbox
};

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
  const QueryPlaces* places;

  static DEVICE int own_queries() { return small_quotient(DECODE_QUERIES + gridDim.x - 1 - blockIdx.x, gridDim.x); }

  // Run by a thread. The cluster must meet before anything is sent.
  DEVICE void start() const { received.expect(1), received.arrive_expecting(own_queries() * gridDim.x * (2 * LATENT + sizeof(float))); }

  static DEVICE void place(QueryPlaces& to, int query) {
    const int turn = small_quotient(query, gridDim.x);
    to.member = query - turn * gridDim.x, to.row = turn * gridDim.x + blockIdx.x;
  }

  DEVICE void send(const QueryPlaces& to, int piece, uint4 mean) const { send_to_member(to.member, &inbox.means[to.row][piece], mean, received); }
  DEVICE void send_exponent(const QueryPlaces& to, float exponent) const { send_to_member(to.member, &inbox.exponents[to.row], exponent, received); }

  // Run by the first 256 threads. The results may be polled for.
  DEVICE void finish(const Attention& args) const {
    const int piece = threadIdx.x % ClusterInbox::PIECES;
#pragma unroll 1
    for (int first = warp_id() / (ClusterInbox::PIECES / 32) * gridDim.x; first + blockIdx.x < DECODE_QUERIES; first += 256 / ClusterInbox::PIECES * gridDim.x) {
      const QueryPlaces to = places[first + blockIdx.x];
      received.await_together(0);
      const float exponent = lane_id() < gridDim.x ? inbox.exponents[first + lane_id()] : -INFINITY;
      SoftmaxMerge merged;
      merged.next(sort_key_value(__reduce_max_sync(ALL_LANES, sort_key(fmaxf(exponent, -INFINITY)))), 0);
      const float weights = exp2_fast(exponent - merged.largest);
      float4 low = {}, high = {};
#pragma unroll
      for (int i = 0; i < MERGING_MEMBERS; i++) {
        if (i > 2 && i >= gridDim.x) break;
        const uint4 mean = i < 2 || i < gridDim.x ? inbox.means[first + i][piece] : uint4{};
        const float w = __shfl_sync(ALL_LANES, weights, i);
        merged.total += w, low = fma(widen({mean.x, mean.y}), {w, w, w, w}, low), high = fma(widen({mean.z, mean.w}), {w, w, w, w}, high);
      }
      const float normaliser = merged.normaliser();
      const uint2 first_half = never_zero(narrow(low * normaliser)), second_half = never_zero(narrow(high * normaliser));
      store_if(reinterpret_cast<uint4*>(to.mean) + piece, uint4{first_half.x, first_half.y, second_half.x, second_half.y}, to.mean != nullptr);
      store_if(to.exponent, args.partials.word(__float_as_uint(merged.exponent())), to.exponent && piece == 0);
    }
  }
};
#endif
