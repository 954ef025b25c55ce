// Softmax in pieces: over one tile of keys after another, and over partial results. Exponents are to base 2.
#pragma once

#include "activations.cuh"

constexpr float NO_EXPONENT = -1e30f;  // before any key; its difference from itself is a number

// The running softmax of a lane's two queries.
struct Softmax {
  float largest[2] = {NO_EXPONENT, NO_EXPONENT}, total[2] = {};

  static DEVICE float scaled(float product, float scale) { return product * scale; }

  // Turns a tile's scores into weights, as mma operands. It calls shrink_by with the factors for the sums so far.
  template <int N, class Shrink>
  DEVICE void advance(float (&scores)[N], uint32_t (&weights)[N / 2], Shrink shrink_by) {
    float shrink[2];
#pragma unroll
    for (int q = 0; q < 2; q++) {
      float best = largest[q];
#pragma unroll
      for (int n = 0; n < N / 4; n++) best = fmaxf(best, fmaxf(scores[4 * n + 2 * q], scores[4 * n + 2 * q + 1]));
      best = warp_max<4>(best);
      shrink[q] = exp2_fast(largest[q] - best), largest[q] = best;
      total[q] *= shrink[q];
#pragma unroll
      for (int n = 0; n < N / 4; n++) {
        const float first = exp2_fast(scores[4 * n + 2 * q] - best), second = exp2_fast(scores[4 * n + 2 * q + 1] - best);
        total[q] += first + second;
        weights[2 * n + q] = make_pair(first, second);
      }
    }
    shrink_by(shrink);
  }

  // What turns a query's sums into a mean, and the logarithm of its denominator. If every key was masked they are 0
  // and minus infinity, which a SoftmaxMerge passes over.
  struct Ending { float normaliser, exponent; };

  DEVICE Ending end(int q) const {
    const float all = warp_sum<4>(total[q]);
    return {all == 0 ? 0 : __fdividef(1, all), largest[q] + __log2f(all)};
  }
};

// Scales a tile's products, and masks the keys that the lane's two queries may not see. Those that they may count from the lane's first.
template <class AnySoftmax, int N>
DEVICE void scale_and_mask(float (&scores)[N], float scale, int first_visible, int second_visible) {
#pragma unroll
  for (float& score : scores) score = AnySoftmax::scaled(score, scale);
  if (__all_sync(ALL_LANES, min(first_visible, second_visible) >= 2 * N - 6)) return;
#pragma unroll
  for (int i = 0; i < N; i++)
    if (8 * (i / 4) + i % 2 >= (i / 2 % 2 ? second_visible : first_visible)) scores[i] = -INFINITY;
}

template <int N>
DEVICE void shrink_sums(float (&sums)[N], const float (&shrink)[2]) {
  if (__all_sync(ALL_LANES, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
  for (int i = 0; i < N; i++) sums[i] *= shrink[i / 2 % 2];
}

// Joins partial results in order. Each is a mean of values, and the logarithm of its softmax's denominator.
struct SoftmaxMerge {
  float largest = NO_EXPONENT, total = 0;
  float shrink, weight;

  // Takes on the next partial result, which `with` then adds column by column.
  DEVICE void next(float exponent, float count = 1) {
    const float best = fmaxf(largest, exponent);
    shrink = exp2_fast(largest - best), weight = exp2_fast(exponent - best), largest = best;
    total = fmaf(count, weight, total * shrink);
  }

  DEVICE float with(float sum, float value) const { return fmaf(value, weight, sum * shrink); }
  DEVICE float4 with(float4 s, float4 v) const { return {with(s.x, v.x), with(s.y, v.y), with(s.z, v.z), with(s.w, v.w)}; }

  // Run by a warp, whose first N lanes each have a partial result's exponent and count, and the others minus infinity. Adds values(i) of each.
  template <int N, class Values>
  DEVICE float4 with_all(float4 sum, float exponent, float count, Values values) {
    next(sort_key_value(__reduce_max_sync(ALL_LANES, sort_key(exponent))), 0);
    const float own = exp2_fast(exponent - largest), counted = own * count;
    sum = sum * shrink;
#pragma unroll
    for (int i = 0; i < N; i++) {
      const float w = __shfl_sync(ALL_LANES, own, i);
      sum = fma(values(i), {w, w, w, w}, sum), total += __shfl_sync(ALL_LANES, counted, i);
    }
    return sum;
  }

  DEVICE float normaliser() const { return total == 0 ? 0 : __fdividef(1, total); }
  DEVICE float exponent() const { return largest + __log2f(total); }
};
