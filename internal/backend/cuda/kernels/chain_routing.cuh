// The stages of gemv_chain.cu that are no products: the routing, and the sums between ranks. One warp of each block has them.
#pragma once

#include "chain_mail.cuh"

// Only the chain's last sum moves the rounds on.
DEVICE uint32_t round_of(const Chain& args, const ChainStage& stage, int column) { return poll(&args.polling.sum.round(0, column)) + stage.sum; }

// Run by a warp. The parts are added in order, and then scaled, as gemv would.
DEVICE void gather_logits(const Chain& args, const ChainStage& stage, ChainState& state) {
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
      const auto place = [&](int i) { return args.mail + (i < RUNS * PARTS ? stage.mail.values + (first + i % PARTS) * experts + expert(i / PARTS) : stage.mail.scale); };
      receive(parts, true, place, [&](int i) { return i == RUNS * PARTS || (expert(i / PARTS) < experts && first + i % PARTS < stage.split); });
      scale = parts[RUNS * PARTS].x;
#pragma unroll
      for (int i = 0; i < RUNS * PARTS; i++) sums[i / PARTS] = sums[i / PARTS] + reinterpret_cast<const float4&>(parts[i]);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const float4 logits = *reinterpret_cast<float4*>(state.logits + expert(run)) = sums[run] * __uint_as_float(scale);
      if (blockIdx.x == 0 && expert(run) < experts) *reinterpret_cast<float4*>(stage.sink.values + expert(run)) = logits;
    }
  }
  __syncwarp();
}

// Run by a warp. `await` waits for the last kernel.
template <class Await>
DEVICE void route(const Chain& args, const ChainStage& stage, ChainState& state, Await await) {
  Router router = args.router;
  if (stage.polled) {
    router.logits = state.logits, router.bias = state.bias;
    await();
    // Polling for all the logits before the router has its input would crowd L2.
    while (stage.in.staged && __any_sync(ALL_LANES, poll(reinterpret_cast<const uint32_t*>(stage.in.staged)) == 0)) {}
  }
  state.routing[lane_id()] = choose_experts(router, 0, router.used, [&] {
    if (stage.polled) gather_logits(args, stage, state);
    else await();
  });
  state.routed.arrive();
}

// Run by a warp, as one of polling_all_reduce.
DEVICE void receive_ranks_sum(const Chain& args, int index) {
  const ChainStage& stage = args.stages[index];
  const Polling& polling = args.polling;
  const int column = 4 * (32 * (blockIdx.x - args.first_blocks[index]) + lane_id());
  const Delivery delivery(args, stage, column, column < polling.width);
  const uint32_t round = round_of(args, stage, column);
  delivery.deliver(receive_sum(polling, 0, column, round));
  if (lane_id() == 0 && stage.sum == args.sum_count - 1) polling.sum.round(0, column) = round + 1;
}

DEVICE void route_and_sum(const Chain& args, ChainState& state, uint32_t stages) {
  bool released = false;
  const auto await = [&] {
    if (!released) release_next(args);
    released = true;
  };
#pragma unroll 4
  for (int expert = lane_id(); expert < args.router.experts; expert += 32) state.bias[expert] = args.router.bias[expert];
#pragma unroll 1
  for (; stages != 0; stages &= stages - 1) {
    const int index = __ffs(stages) - 1;
    if (args.stages[index].kind == ROUTING) route(args, args.stages[index], state, await);
    else await(), receive_ranks_sum(args, index);
  }
  await();
}
