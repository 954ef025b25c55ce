// The choice of a token's experts from the router's logits.
#pragma once

#include "reduce.cuh"

EXPORT constexpr int MAX_EXPERTS = 512;

struct Router {
  const float* logits;
  const float* bias;  // zeros if the model has none
  const int* places;  // if set, each expert's place in the order that `first` and `held` count in
  const float* shared_logits;  // if set, each token's gate on the shared expert
  int shared_stride;
  int bias_stride;    // 0, unless exclude_groups has made a row for each token
  int stride, experts, used;
  int first, held;  // the experts that this rank holds
  int softmax, normalise;
  float scale;
};

constexpr int ELSEWHERE = -1;

struct Routed {
  int expert;  // counted from the rank's first, or ELSEWHERE
  float weight;
};

// Run by a warp. Entry i of a lane is for expert 32 * i + lane. A negative token reads nothing.
template <int PER_LANE>
DEVICE void score_experts(const Router& router, int token, float (&scores)[PER_LANE], float (&bias)[PER_LANE]) {
  const float* logits = router.logits + static_cast<size_t>(token) * router.stride;
  const int lane = lane_id();
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    const bool there = token >= 0 && 32 * i + lane < router.experts;
    bias[i] = there ? router.bias[token * router.bias_stride + 32 * i + lane] : 0, scores[i] = there ? logits[32 * i + lane] : -INFINITY;
  }
  if (router.softmax) {
    float largest = -INFINITY, total = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) largest = fmaxf(largest, scores[i]);
    largest = warp_max(largest);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) total += scores[i] = __expf(scores[i] - largest);
    total = warp_sum(total);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) scores[i] = __fdividef(scores[i], total);
  } else {
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) scores[i] = sigmoid(scores[i]);
  }
}

// Run by a warp. Lane i gets the expert of the i-th largest key, for i below `wanted`. Of equal keys the lower expert comes first.
template <int PER_LANE>
DEVICE int rank_experts(uint32_t (&keys)[PER_LANE], int wanted) {
  const int lane = lane_id();
  int mine = 0;
#pragma unroll 1
  for (int slot = 0; slot < wanted; slot++) {
    uint32_t best = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) best = max(best, keys[i]);
    best = __reduce_max_sync(ALL_LANES, best);
    int at = MAX_EXPERTS;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) at = min(at, keys[i] == best ? 32 * i + lane : MAX_EXPERTS);
    const int winner = __reduce_min_sync(ALL_LANES, at);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
      if (32 * i + lane == winner) keys[i] = 0;
    if (lane == slot) mine = winner;
  }
  return mine;
}

// As that in half the time, but it returns -1 in all lanes if any of those keys has an equal. Less the last one taken, the keys below that
// wrap round to the top, so none has to be struck out.
template <int PER_LANE>
DEVICE int rank_distinct_experts(const uint32_t (&keys)[PER_LANE], int wanted) {
  uint32_t last = 0, own = 0, holders = 0;
  bool falls = true;
#pragma unroll 1
  for (int slot = 0; slot < wanted; slot++) {
    uint32_t halves[2] = {};
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) halves[i % 2] = max(keys[i] - last, halves[i % 2]);
    const uint32_t best = max(halves[0], halves[1]), step = __reduce_max_sync(ALL_LANES, best), lanes = __ballot_sync(ALL_LANES, best == step);
    falls &= slot == 0 || last + step < last, last += step;
    if (lane_id() == slot) own = last, holders = lanes;
  }
  const int holder = 31 - __clz(holders);
  int mine = 0, reached = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) mine = __shfl_sync(ALL_LANES, keys[i], holder) == own ? 32 * i + holder : mine, reached += keys[i] >= last;
  return falls & __reduce_add_sync(ALL_LANES, reached) == wanted ? mine : -1;
}

template <int PER_LANE>
DEVICE Routed choose_among(const Router& router, int token, int wanted) {
  const int lane = lane_id();
  float scores[PER_LANE], bias[PER_LANE];
  const float shared_logit = router.shared_logits && token >= 0 ? router.shared_logits[static_cast<size_t>(token) * router.shared_stride] : INFINITY;
  score_experts(router, token, scores, bias);
  uint32_t keys[PER_LANE];  // 0 marks an expert that is taken or does not exist.
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) keys[i] = 32 * i + lane < router.experts ? max(sort_key(scores[i] + bias[i]), 1u) : 0;
  int mine = rank_distinct_experts(keys, token < 0 ? 1 : wanted);
  if (token >= 0 && __any_sync(ALL_LANES, mine < 0)) mine = rank_experts(keys, wanted);
  if (lane >= wanted) mine = router.experts;
  const int index = (router.places && token >= 0 && mine < router.experts ? router.places[mine] : mine) - router.first;
  const int expert = mine == router.experts ? mine : index >= 0 && index < router.held ? index : ELSEWHERE;
  if (wanted < router.used) return {expert, 0};
  float weight = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    const float score = __shfl_sync(ALL_LANES, scores[i], mine % 32);
    if (lane < router.used && mine / 32 == i) weight = score;
  }
  if (router.normalise) weight = __fdividef(weight, warp_sum(weight) + 1e-20f);
  return {expert, lane < router.used ? weight * router.scale : sigmoid(shared_logit)};
}

// Run by a warp. Lane i gets the token's i-th expert, for i below `wanted`. The others get the shared expert, which
// is numbered after the last routed one. There are weights only if all the experts are wanted.
// It awaits the logits itself, after a turn without them that brings its code to the instruction cache.
template <class Await>
DEVICE Routed choose_experts(const Router& router, int token, int wanted, Await await) {
#pragma unroll 1
  for (int current = -1;; current = token) {
    if (current >= 0) await();
    const Routed routed = router.experts <= 64    ? choose_among<2>(router, current, wanted)
                          : router.experts <= 256 ? choose_among<8>(router, current, wanted)
                                                  : choose_among<MAX_EXPERTS / 32>(router, current, wanted);
    if (current >= 0) return routed;
  }
}

DEVICE Routed choose_experts(const Router& router, int token, int wanted) { return choose_experts(router, token, wanted, [] { pdl_wait(); }); }
