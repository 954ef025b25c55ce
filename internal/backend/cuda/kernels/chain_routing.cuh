// The stages of a chain that are no products: the routing, and the sums between ranks.
#pragma once

#include "chain_mail.cuh"

// Only the chain's last sum moves the rounds on.
DEVICE uint32_t round_of(const Chain& args, const ChainStage& stage, int token, int column) { return poll(&args.polling.sum.round(token, column)) + stage.sum; }

// Run by a warp. The parts are added in order, and then scaled, as gemv would.
DEVICE void gather_logits(const Chain& args, const ChainStage& stage, ChainState& state, int token, bool writes) {
  constexpr int PARTS = 4, RUNS = 2;  // in flight together; a run has four experts for each lane
  const int experts = args.router.experts;
#pragma unroll 1
  for (int start = 0; start < experts; start += RUNS * 128) {
    const auto expert = [&](int run) { return start + 128 * run + 4 * lane_id(); };
    float4 sums[RUNS] = {};
    uint32_t scale;
#pragma unroll 1
    for (int first = 0; first < stage.split; first += PARTS) {
      uint4 parts[RUNS * PARTS + 1];  // The last has the scale.
      const auto place = [&](int i) { return args.mail + (i < RUNS * PARTS ? stage.mail.values + (token * stage.split + first + i % PARTS) * experts + expert(i / PARTS) : stage.mail.scale + 4 * token); };
      receive(parts, true, place, [&](int i) { return i == RUNS * PARTS || (expert(i / PARTS) < experts && first + i % PARTS < stage.split); });
      scale = parts[RUNS * PARTS].x;
#pragma unroll
      for (int i = 0; i < RUNS * PARTS; i++) sums[i / PARTS] = sums[i / PARTS] + reinterpret_cast<const float4&>(parts[i]);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const float4 logits = *reinterpret_cast<float4*>(state.logits + expert(run)) = sums[run] * __uint_as_float(scale);
      if (writes && expert(run) < experts) *reinterpret_cast<float4*>(stage.sink.values + token * stage.sink.stride + expert(run)) = logits;
    }
  }
  __syncwarp();
}

// Run by a warp.
DEVICE void copy_bias(const Chain& args, ChainState& state) {
#pragma unroll 4
  for (int expert = lane_id(); expert < args.router.experts; expert += 32) state.bias[expert] = args.router.bias[expert];
}

// Run by a warp. Polling for what the router makes before it has its input would crowd L2.
DEVICE void await_router_input(const ChainStage& stage) {
  while (stage.in.staged && __any_sync(ALL_LANES, poll(reinterpret_cast<const uint32_t*>(stage.in.staged)) == 0)) {}
}

// Run by a warp, which has copied the bias, as choose_experts. `await` waits for the last kernel. One of the blocks that route a token writes its logits.
template <class Await>
DEVICE Routed route(const Chain& args, const ChainStage& stage, ChainState& state, int token, bool writes, Await await) {
  Router router = args.router;
  if (stage.polled) router.logits = state.logits, router.stride = 0, router.bias = state.bias, await(), await_router_input(stage);
  return choose_experts(router, token, router.used, [&] {
    if (stage.polled) gather_logits(args, stage, state, token, writes);
    else await();
  });
}

// Run by a warp, as one of polling_all_reduce, for a run of 128 columns.
DEVICE void receive_ranks_sum(const Chain& args, const ChainStage& stage, int token, int run) {
  const Polling& polling = args.polling;
  const int column = 4 * (32 * run + lane_id());
  const Delivery delivery(args, stage, token, column, column < polling.width);
  const uint32_t round = round_of(args, stage, token, column);
  delivery.deliver(receive_sum(polling, token, column, round));
  if (lane_id() == 0 && stage.sum == args.sum_count - 1) polling.sum.round(token, column) = round + 1;
}
