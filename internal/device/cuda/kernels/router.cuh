// The choice of a token's experts from the router's logits.
#pragma once

#include "reduce.cuh"

constexpr int MAX_EXPERTS = 512;

struct Router {
  const float* logits;
  const float* bias;  // zeros if the model has none
  int stride, experts, used;
  int softmax, normalise;
  float scale;
};

struct Routed {
  int expert;
  float weight;
};

template <int PER_LANE>
DEVICE Routed choose_among(const Router& router, int token) {
  const float* logits = router.logits + static_cast<size_t>(token) * router.stride;
  const int lane = lane_id();
  float logit[PER_LANE], largest = -INFINITY, total = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) logit[i] = 32 * i + lane < router.experts ? logits[32 * i + lane] : -INFINITY;
  if (router.softmax) {
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) largest = fmaxf(largest, logit[i]);
    largest = warp_max(largest);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) total += __expf(logit[i] - largest);
    total = warp_sum(total);
  }
  const auto score = [&](float x) {
    const float e = __expf(router.softmax ? x - largest : -x);
    return router.softmax ? __fdividef(e, total) : __fdividef(1, 1 + e);
  };

  uint32_t keys[PER_LANE];  // 0 marks an expert that is taken or does not exist.
#pragma unroll
  for (int i = 0; i < PER_LANE; i++)
    keys[i] = 32 * i + lane < router.experts ? max(sort_key(score(logit[i]) + router.bias[32 * i + lane]), 1u) : 0;
  int mine = router.experts;
  for (int slot = 0; slot < router.used; slot++) {
    uint32_t best = 0;
    int at = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
      if (keys[i] > best) best = keys[i], at = 32 * i + lane;
    const int winner = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? at : MAX_EXPERTS);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
      if (32 * i + lane == winner) keys[i] = 0;
    if (lane == slot) mine = winner;
  }
  float weight = lane < router.used ? score(logits[mine]) : 0;
  if (router.normalise) weight /= warp_sum(weight) + 1e-20f;
  return {mine, lane < router.used ? weight * router.scale : 1};
}

// Run by a warp. Lane i gets the token's i-th expert. The lanes past the routed ones get the shared expert, which
// is numbered after the last routed one and has weight 1.
DEVICE Routed choose_experts(const Router& router, int token) {
  if (router.experts <= 64) return choose_among<2>(router, token);
  if (router.experts <= 256) return choose_among<8>(router, token);
  return choose_among<MAX_EXPERTS / 32>(router, token);
}
