// The head of a proposal, as decode makes it. It is in HEAD_PARTS parts, each from every so many of the scores, so that blocks can make them
// side by side. A part takes all its scores above a bound, which comes from a coarse histogram, so it need not sort.
//
// A head's time is that of its instructions, so this and head_cutoff.cuh spend few on each score, and have one size of block.
#pragma once

#include "top_k.cuh"

EXPORT constexpr int HEAD_PARTS = 4, HEAD_THREADS = 512;
EXPORT constexpr int HELD_OF_A_PART = 16;  // scores, by a thread. A list needs room for so many entries past its end.

// Run by the whole block, which must then meet.
DEVICE void clear_bins(RadixScratch& s) {
  reinterpret_cast<int2*>(s.histogram)[threadIdx.x] = {};
  if (threadIdx.x == 0) s.listed = 0, s.found = {};
}

// A thread's share of a run of a part's scores. Those past the end are minus infinity.
struct HeldOfPart {
  static constexpr int GROUP = 4, RUN = HELD_OF_A_PART * HEAD_THREADS;
  float scores[HELD_OF_A_PART];
  int first, left;  // the thread's first index, and the scores from its warp's first on

  // Calls visit(score, index less the first) for as long as the warp has any.
  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < HELD_OF_A_PART; i++) {
      if (i % GROUP == 0 && i > 0 && i * HEAD_THREADS >= left) break;
      visit(scores[i], i * HEAD_THREADS);
    }
  }

  DEVICE void load(const float* own, int own_count, int warp_count, int start) {
    first = start + threadIdx.x, left = warp_count - start;
    own = kept(own + HEAD_PARTS * start), own_count -= start;
    each([&](float& score, int at) { load_from_l2(score = -INFINITY, own + HEAD_PARTS * at, at < own_count); });
  }
};

// Run by the whole block, for a part's scores, which it awaits. Lists the bits and the indices of those above a bound, and returns that.
// If they are more than `most`, the list is of no use, and the result is infinity.
template <class Await>
DEVICE float choose_head(RadixScratch& s, const float* scores, int count, int most, uint2* list, Await await) {
  const float *const own = kept(scores + HEAD_PARTS * threadIdx.x), *const sampled = kept(scores + HEAD_PARTS * (lane_id() * max(count, 0) / 32));
  const int own_count = count - threadIdx.x, warp_count = count - 32 * warp_id();
  HeldOfPart held;
  int start = 0;
  await();
  const float sample = __ldcg(sampled);
  held.load(own, own_count, warp_count, start);
  float bound = -INFINITY;
  if (count > most) {
    const float2 range = range_in_warp(sample);
    const Bins bins(range.x, 2 * range.y - range.x);
#pragma unroll 1
    for (;; held.load(own, own_count, warp_count, start += held.RUN)) {
      held.each([&](float score, int) { atomicAdd(&s.histogram[bins.of(score)], 1); });
      if (start + held.RUN >= count) break;
    }
    bound = fminf(bins.top_of(accumulate_bins(s, most).key), INFINITY);
  }
#pragma unroll 1
  for (;; held.load(own, own_count, warp_count, start -= held.RUN)) {
    int chosen = 0;
    held.each([&](float score, int) { chosen += score > bound; });
    uint2* entry = list + min(add_in_shared(&s.listed, chosen), most);
    held.each([&](float score, int at) {
      if (score > bound) *entry++ = {__float_as_uint(score), static_cast<uint32_t>(held.first + at)};
    });
    if (start == 0) break;
  }
  __syncthreads();
  return s.listed > most ? INFINITY : bound;
}
