// The cutoff among the heads of a group's proposals.
#pragma once

#include "proposal_head.cuh"

EXPORT constexpr int MERGED_ENTRIES = 4096;  // of all heads, at most
constexpr int MERGED_PAIRS = MERGED_ENTRIES / 2 / HEAD_THREADS;  // of a thread

// Run by the whole block, which has cleared the bins. `all` is in shared memory, and a thread also holds every HEAD_THREADS-th pair of it.
// `sample` is the same in every warp. Minus infinity does not count, and the result's score is that if the others are fewer than k.
template <class List>
DEVICE Cutoff find_cutoff(RadixScratch& s, const List& all, const float2 (&held)[MERGED_PAIRS], float sample, int k) {
  __shared__ Cutoff compared[MOST_COMPARED + 1];  // and last the result
  Cutoff* const tied = pinned(compared);
  const float2 range = range_in_warp(sample);
  const Bins bins(range.x, range.y);
  uint32_t own_bins[2 * MERGED_PAIRS];
#pragma unroll
  for (int i = 0; i < 2 * MERGED_PAIRS; i++) {
    const float score = i % 2 ? held[i / 2].y : held[i / 2].x;
    own_bins[i] = score > -INFINITY ? bins.of(score) : 0;
    atomicAdd(&s.histogram[own_bins[i]], 1);
  }
  const Threshold last = accumulate_bins(s, k);
  if (last.key == 0) return {-INFINITY, 0};
  if (last.tied > MOST_COMPARED) return find_best_by_radix<false>(all, k, nullptr);
  uint32_t own_tied = 0;
#pragma unroll
  for (int i = 0; i < 2 * MERGED_PAIRS; i++) own_tied |= (own_bins[i] == last.key) << i;
#pragma unroll 1
  for (; own_tied != 0; own_tied &= own_tied - 1) {
    const int i = __ffs(own_tied) - 1, index = 2 * (i / 2 * HEAD_THREADS + threadIdx.x) + i % 2;
    tied[add_in_shared(&s.listed, 1)] = {all.at(index), all.position(index)};
  }
  __syncthreads();
#pragma unroll 1
  for (int i = warp_id(); i < last.tied; i += HEAD_THREADS / 32) {
    const Cutoff own = tied[i];
    int admitted = 0, equal = 0;  // Only a lone rank has equal ones.
#pragma unroll 1
    for (int other = lane_id(); other < last.tied; other += 32) {
      const Cutoff its = tied[other];
      admitted += own.admits(its.score, its.position), equal += other > i && its.score == own.score && its.position == own.position;
    }
    if (__reduce_add_sync(ALL_LANES, admitted - equal) == last.ties && lane_id() == 0) tied[MOST_COMPARED] = own;
  }
  __syncthreads();
  return tied[MOST_COMPARED];
}
