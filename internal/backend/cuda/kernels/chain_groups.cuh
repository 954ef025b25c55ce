// How every block of gemv_chain_batch.cu learns the tokens' experts, and groups their slots so that it reads each expert once.
#pragma once

#include <limits.h>

#include "chain_routing.cuh"

constexpr int CHAIN_TOKENS = 8;  // at most: the width of one mma
EXPORT constexpr int CHAIN_ROUTED_SLOTS = 64;  // of all tokens, at most
constexpr int NO_SLOT = 0xff;

struct ExpertGroups {
  int count;
  uint16_t experts[CHAIN_ROUTED_SLOTS];
  alignas(8) uint8_t slots[CHAIN_ROUTED_SLOTS][CHAIN_TOKENS];  // each token's in a group, or NO_SLOT
  float weights[CHAIN_TOKENS][MOST_SLOTS];
  int first_slots[MAX_EXPERTS];  // among all tokens'

  // Run by a warp.
  DEVICE void clear() {
#pragma unroll 4
    for (int i = lane_id(); i < MAX_EXPERTS; i += 32) first_slots[i] = INT_MAX;
    for (int i = lane_id(); i < CHAIN_ROUTED_SLOTS; i += 32) *reinterpret_cast<int64_t*>(slots[i]) = -1;
  }

  // Run by a warp. A token's mail has room for 32 slots, each of which is 1 plus its expert, its weight, and both again.
  DEVICE void receive_routing(const uint4* mail, int tokens, int used) {
    static_assert(CHAIN_ROUTED_SLOTS == 64);
    const int lane = lane_id();
    // The third has the shared expert's slots.
    const auto token = [&](int n) { return n < 2 ? small_quotient(32 * n + lane, used) : lane; };
    const auto slot = [&](int n) { return n < 2 ? 32 * n + lane - token(n) * used : used; };
    uint4 words[3];
    receive(words, true, [&](int n) { return mail + 32 * token(n) + slot(n); }, [&](int n) { return token(n) < tokens; });
    int first[2];
#pragma unroll
    for (int n = 0; n < 3; n++) {
      if (token(n) < tokens) weights[token(n)][slot(n)] = __uint_as_float(words[n].y);
      if (token(n) < tokens && n < 2) atomicMin(first_slots + words[n].x - 1, 32 * n + lane);
    }
    __syncwarp();
    uint64_t leaders = 0;
#pragma unroll
    for (int n = 0; n < 2; n++) {
      first[n] = token(n) < tokens ? first_slots[words[n].x - 1] : 0;
      leaders |= static_cast<uint64_t>(__ballot_sync(ALL_LANES, first[n] == 32 * n + lane)) << 32 * n;
    }
#pragma unroll
    for (int n = 0; n < 2; n++) {
      const int group = __popcll(leaders & (1ull << first[n]) - 1);
      if (token(n) < tokens) slots[group][token(n)] = slot(n);
      if (first[n] == 32 * n + lane) experts[group] = words[n].x - 1;
    }
    if (lane == 0) count = __popcll(leaders);
    __syncwarp();
  }
};

// Jobs are listed for as many groups as there can be. The loader leaves out those at the end of each of the experts' products.
struct JobOrder {
  int ends[2], gaps[2];  // The first counts only the jobs that are done.

  DEVICE int job(int turn) const { return turn + (turn >= ends[0] ? gaps[0] : 0) + (turn >= ends[1] ? gaps[1] : 0); }
  DEVICE int left_out() const { return gaps[0] + gaps[1]; }
};

struct BatchState : ChainState {
  using Order = JobOrder;
  JobOrder order;
  ExpertGroups groups;

  DEVICE int expert(int group) const { return groups.experts[group]; }

  // How many of the routed experts' portions the block takes.
  DEVICE int gated_rounds(const ChainStage& stage) const { return small_quotient(groups.count * stage.copy_blocks + gridDim.x - 1 - blockIdx.x, gridDim.x); }

  DEVICE int down_jobs(const Chain& args, const ChainStage& stage) const { return (stage.streams - args.tokens * args.router.used + groups.count) * stage.split; }
};

// Run by a warp, in which lane i has the block's jobs of stage i. Each of the first blocks routes a token.
DEVICE void route_and_group(const Chain& args, BatchState& state, int stage_jobs) {
  const int lane = lane_id(), index = __ffs(__ballot_sync(ALL_LANES, lane < CHAIN_STAGES && args.stages[lane % CHAIN_STAGES].kind == ROUTING)) - 1;
  if (index < 0) return release_next(args);
  const ChainStage& stage = args.stages[index];
  uint4* const mail = reinterpret_cast<uint4*>(args.mail + stage.mail.routing);
  const int gated = __shfl_sync(ALL_LANES, stage_jobs, index + 1), down = __shfl_sync(ALL_LANES, stage_jobs, index + 2);
  const int earlier = __reduce_add_sync(ALL_LANES, lane < index ? stage_jobs : 0);
  state.groups.clear();
  if (blockIdx.x < args.tokens) {
    copy_bias(args, state);
    const Routed routed = route(args, stage, state, blockIdx.x, true, [&] { release_next(args); });
    const uint32_t expert = routed.expert + 1, weight = as_mail(routed.weight);
    store_if(mail + 32 * blockIdx.x + lane, uint4{expert, weight, expert, weight}, lane <= args.router.used);
  } else {
    release_next(args), await_router_input(stage);
  }
  if (gated == 0) return;
  state.groups.receive_routing(mail, args.tokens, args.router.used);
  const int gated_done = state.gated_rounds(args.stages[index + 1]) * round_jobs(args.stages[index + 1]);
  const int down_done = down > 0 ? state.down_jobs(args, args.stages[index + 2]) : 0;
  if (lane == 0) state.order = {{earlier + gated_done, earlier + gated_done + down_done}, {gated - gated_done, down - down_done}};
  state.routed.arrive();
}
