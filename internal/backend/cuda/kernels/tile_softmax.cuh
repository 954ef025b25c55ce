// A softmax whose bits do not depend on how its keys are shared out. Weights are relative to a whole power of two, and bringing them to
// another rounds nothing. So a block may weigh any tile of 32 keys alone, or many against one power, and the results are the same.
#pragma once

#include "softmax.cuh"

// Adding this rounds a score to a multiple of 2^-12, from which a whole number can be taken exactly. It is far beyond any model's scores.
constexpr float SCORE_OFFSET = 3072;

// A lane has N scores for its two queries, as results of mma.
template <int N>
DEVICE float best_score(const float (&scores)[N], int q) {
  float even = scores[2 * q], odd = scores[2 * q + 1];
#pragma unroll
  for (int n = 4; n < N; n += 4) even = fmaxf(even, scores[n + 2 * q]), odd = fmaxf(odd, scores[n + 2 * q + 1]);
  return fmaxf(even, odd);
}

// A query's weights in a tile: the power of two that they are relative to, and their sum.
struct TileScale {
  float exponent, total;
};

// Turns a lane's 16 scores of a tile into 8 words of weights, as operands of mma, and sets the totals. No score may exceed its query's
// exponent, since ex2 may round a positive power differently.
DEVICE void weigh_against(const float* scores, uint32_t* weights, TileScale (&scales)[2]) {
#pragma unroll
  for (int i = 0; i < 8; i++) {
    TileScale& scale = scales[i % 2];
    const uint32_t pair = weights[i] = make_pair(exp2_fast(scores[2 * i] - scale.exponent), exp2_fast(scores[2 * i + 1] - scale.exponent));
    const float both = first_of(pair) + second_of(pair);
    scale.total = i < 2 ? both : scale.total + both;
  }
#pragma unroll
  for (TileScale& scale : scales) scale.total = warp_sum<4>(scale.total);
}

// As that, against exponents of the tile's own.
DEVICE void weigh_tile(const float (&scores)[16], uint32_t (&weights)[8], TileScale (&scales)[2]) {
#pragma unroll
  for (int q = 0; q < 2; q++) scales[q].exponent = ceilf(warp_max<4>(fmaxf(best_score(scores, q), NO_EXPONENT)));
  weigh_against(scores, weights, scales);
}

// The running softmax of a lane's two queries.
struct TileSoftmax {
  float exponents[2] = {NO_EXPONENT, NO_EXPONENT}, total[2] = {};

  // Every score is made by this, or is minus infinity.
  static DEVICE float scaled(float product, float scale) { return fmaf(product, scale, SCORE_OFFSET); }

  // Returns the shrinking.
  DEVICE float raise(int q, float exponent) {
    const float shrink = exp2_fast(exponents[q] - exponent);
    exponents[q] = exponent, total[q] *= shrink;
    return shrink;
  }

  // Brings the weights of some tiles to common exponents. The sums so far must then shrink to match.
  template <int TILES>
  DEVICE void take(const TileScale (&scales)[TILES][2], uint32_t (&weights)[8 * TILES], float (&shrink)[2]) {
#pragma unroll
    for (int q = 0; q < 2; q++) {
      float best = exponents[q];
#pragma unroll
      for (int t = 0; t < TILES; t++) best = fmaxf(best, scales[t][q].exponent);
      shrink[q] = raise(q, best);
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

  // Weighs some tiles against exponents that lie so far above the best score that they seldom have to rise. Only then does it call
  // shrink_by, so no branch comes between the weighing and the product that it should run beside.
  template <int N, class Shrink>
  DEVICE void advance(const float (&scores)[N], uint32_t (&weights)[N / 2], Shrink shrink_by) {
    constexpr float HEADROOM = 24;
    const float best[2] = {best_score(scores, 0), best_score(scores, 1)};
    if (__any_sync(ALL_LANES, best[0] > exponents[0] || best[1] > exponents[1])) {
      float shrink[2];
#pragma unroll
      for (int q = 0; q < 2; q++) shrink[q] = raise(q, fmaxf(exponents[q], ceilf(warp_max<4>(best[q])) + HEADROOM));
      shrink_by(shrink);
    }
#pragma unroll
    for (int t = 0; t < N / 16; t++) {
      TileScale scales[2] = {{exponents[0]}, {exponents[1]}};
      weigh_against(scores + 16 * t, weights + 8 * t, scales);
      total[0] += scales[0].total, total[1] += scales[1].total;
    }
  }

  // The total's own power of two joins the exponent first, or the logarithm's rounding would depend on it.
  DEVICE Softmax::Ending end(int q) const {
    if (total[q] == 0) return {0, -INFINITY};
    const int bits = __float_as_int(total[q]);
    return {reciprocal_fast(total[q]), exponents[q] - SCORE_OFFSET + ((bits >> 23) - 127) + __log2f(__int_as_float(insert_bits(bits, 0x7fffff, 0x3f800000)))};
  }
};
