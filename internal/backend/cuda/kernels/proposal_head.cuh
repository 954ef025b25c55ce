// The quick way to the head of a proposal, for decode. It takes whole bins of a coarse histogram, as many as fit, so it need not sort.
#pragma once

#include "top_k.cuh"

constexpr int HEAD_BINS = 512;

struct HeadScratch {
  alignas(16) int counts[HEAD_BINS];
  int lowest, placed;
  uint32_t best_left;  // a sort key

  // Run by the whole block, which must then meet.
  DEVICE void clear() {
    for (int i = threadIdx.x; i < HEAD_BINS; i += blockDim.x) counts[i] = 0;
    placed = 0, best_left = 1;
  }

  // Run by a warp. Returns the lowest bin that, with those above it, has at most so many scores.
  DEVICE int lowest_bin(int most) {
    constexpr int OWN = HEAD_BINS / 32;
    int own[OWN], total = 0, fitting = 0;
#pragma unroll
    for (int i = 0; i < OWN; i += 4) *reinterpret_cast<int4*>(own + i) = *reinterpret_cast<const int4*>(counts + HEAD_BINS - OWN * (lane_id() + 1) + i);
#pragma unroll
    for (int i = OWN - 1; i >= 0; i--) own[i] = total += own[i];
    const int room = most - (sum_through_lane(total) - total);
#pragma unroll
    for (int i = 0; i < OWN; i++) fitting += own[i] <= room;
    return HEAD_BINS - __reduce_add_sync(ALL_LANES, fitting);
  }
};

// Run by the whole block. Lists the bits and the indices of up to `most` of the best scores, and leaves their number and the best of
// the others in the scratch.
DEVICE void choose_head(HeadScratch& s, const float* scores, int count, int most, int2* list) {
  constexpr int VECTORS = HELD_SCORES / 4;
  float4 held[VECTORS];
  const auto index = [&](int first, int vector) { return first + 4 * (vector * static_cast<int>(blockDim.x) + static_cast<int>(threadIdx.x)); };
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < VECTORS; i++)
      if (index(first, i) < count) held[i] = *reinterpret_cast<const float4*>(scores + index(first, i));
  };
  // Every warp takes the same sample. The bins reach half as far again above it.
  const int sampled = 4 * (lane_id() * (count / 128));
  const float4 sample = count >= 4 ? *reinterpret_cast<const float4*>(scores + sampled) : float4{};
  load(0);
  const float high = sort_key_value(__reduce_max_sync(ALL_LANES, sort_key(fmaxf(fmaxf(sample.x, sample.y), fmaxf(sample.z, sample.w)))));
  const float low = sort_key_value(__reduce_min_sync(ALL_LANES, sort_key(sample.x)));
  const float scale = fmaxf(fminf(__fdividef(2.0f / 3, high - low), 1e30f), 0), bias = -low * scale;
  const auto bin = [&](float score) { return static_cast<int>(__float_as_uint(fmaf(__saturatef(fmaf(score, scale, bias)), HEAD_BINS - 1, 0x1p23f)) % HEAD_BINS); };
  const int run = HELD_SCORES * blockDim.x;
  int first = 0;
#pragma unroll 1
  for (;; load(first += run)) {
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
      const int left = count - index(first, i);
      if (left <= 0) break;
#pragma unroll
      for (int n = 0; n < 4; n++)
        if (n < left) atomicAdd(&s.counts[bin((&held[i].x)[n])], 1);
    }
    if (first + run >= count) break;
  }
  __syncthreads();
  if (threadIdx.x < 32) s.lowest = s.lowest_bin(most);
  __syncthreads();
  const int lowest = s.lowest;
  float best_left = NAN;
#pragma unroll 1
  for (;; load(first -= run)) {
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
      const int left = count - index(first, i);
      if (left <= 0) break;
      bool chosen[4];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const float score = (&held[i].x)[n];
        chosen[n] = n < left && bin(score) >= lowest;
        if (n < left && !chosen[n]) best_left = fmaxf(best_left, comparable(score));
      }
      const int number = chosen[0] + chosen[1] + chosen[2] + chosen[3];
      if (number == 0) continue;
      int entry = atomicAdd(&s.placed, number);
#pragma unroll
      for (int n = 0; n < 4; n++)
        if (chosen[n]) list[entry++] = {__float_as_int((&held[i].x)[n]), index(first, i) + n};
    }
    if (first == 0) break;
  }
  const uint32_t best = __reduce_max_sync(ALL_LANES, best_left == best_left ? sort_key(best_left) : 0);
  if (lane_id() == 0) atomicMax(&s.best_left, best);
  __syncthreads();
}
