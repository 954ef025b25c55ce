// A softmax whose weights can be made for each tile of 32 keys alone, in any order and by any block. A tile's weights are relative to a
// whole power of two of its own. Bringing them to a common one then rounds nothing, so it does not matter when that is done.
#pragma once

#include "softmax.cuh"

// A query's weights in a tile: the power of two that they are relative to, and their sum.
struct TileScale {
  float exponent, total;
};

// Turns the 16 scores that a lane has of a tile, for its two queries, into 8 words of weights as mma operands.
DEVICE void weigh_tile(const float* scores, uint32_t* weights, TileScale (&scales)[2]) {
#pragma unroll
  for (int q = 0; q < 2; q++) {
    float best = NO_EXPONENT, total = 0;
#pragma unroll
    for (int n = 0; n < 4; n++) best = fmaxf(best, fmaxf(scores[4 * n + 2 * q], scores[4 * n + 2 * q + 1]));
    best = ceilf(warp_max<4>(best));
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const uint32_t pair = weights[2 * n + q] = make_pair(exp2_fast(scores[4 * n + 2 * q] - best), exp2_fast(scores[4 * n + 2 * q + 1] - best));
      const float both = first_of(pair) + second_of(pair);
      total = n == 0 ? both : total + both;
    }
    scales[q] = {best, warp_sum<4>(total)};
  }
}

// The running softmax of a lane's two queries.
struct TileSoftmax {
  float largest[2] = {NO_EXPONENT, NO_EXPONENT}, total[2] = {};

  // Brings the weights of some tiles to the common power of two. The sums so far must then shrink to match.
  template <int TILES>
  DEVICE void take(const TileScale (&scales)[TILES][2], uint32_t (&weights)[8 * TILES], float (&shrink)[2]) {
#pragma unroll
    for (int q = 0; q < 2; q++) {
      float best = largest[q];
#pragma unroll
      for (int t = 0; t < TILES; t++) best = fmaxf(best, scales[t][q].exponent);
      shrink[q] = exp2_fast(largest[q] - best), largest[q] = best;
      total[q] *= shrink[q];
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        const float factor = exp2_fast(scales[t][q].exponent - best);
        const uint32_t factors = make_pair(factor, factor);
        total[q] = fmaf(scales[t][q].total, factor, total[q]);
#pragma unroll
        for (int n = 0; n < 4; n++) weights[8 * t + 2 * n + q] = fma_pair(weights[8 * t + 2 * n + q], factors, 0x80008000);
      }
    }
  }

  // As Softmax::advance.
  template <int N>
  DEVICE void advance(float (&scores)[N], uint32_t (&weights)[N / 2], float (&shrink)[2]) {
    TileScale scales[N / 16][2];
#pragma unroll
    for (int t = 0; t < N / 16; t++) weigh_tile(scores + 16 * t, weights + 8 * t, scales[t]);
    take(scales, weights, shrink);
  }

  DEVICE Softmax::Ending end(int q) const { return {total[q] == 0 ? 0 : reciprocal_fast(total[q]), largest[q] + __log2f(total[q])}; }
};
