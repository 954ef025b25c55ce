// What the warps of gemv_mixture.cu share: its argument, and the grouping of the slots that every block makes for itself.
#pragma once

#include "look_ahead.cuh"
#include "product.cuh"

EXPORT constexpr int MIXTURE_TOKENS = 32, MIXTURE_SLOTS = 320, MIXTURE_BLOCKS = 256, MIXTURE_TEAMS = 6, MIXTURE_WORKERS = 16;  // at most
EXPORT constexpr int MIXTURE_GROUP_TOKENS = 8;  // the width of one mma
EXPORT constexpr int MIXTURE_STATIC_BYTES = 9216;

// A run is CHUNK_COLUMNS of one tile.
struct ExpertMatrices {
  const char *gate, *up, *down;
  int gate_type, down_type;
  int gate_run_bytes, down_run_bytes;
  int gate_tiles;
  int job_tiles;  // of `down`; more than one only if that has one run
  float clamp;
};

struct Mixture {
  ExpertMatrices kinds[2];  // routed, shared
  const bf16* in;
  const float* scales;   // [token]: of the input's norm
  const int* experts;    // [slot], as the next
  const float* weights;
  Sink sink;
  PolledSum sum;
  WeightsLookAhead likely;  // while the routing is awaited
  int chosen_turns, chosen_step;  // for prefetch_chosen; the second in bytes
  bf16* hidden;  // a row for each slot, in the order of the groups
  uint32_t* progress;  // [block]: its first gated job that is not done, below the number of the launch
  int in_stride, hidden_stride;
  int runs, rows;  // of the input and of the results
  int tokens, slots;
  int shared_expert, shared_groups;
  int teams, team_workers;
  int ordered;       // The sums are in the order of gemv.
  int block_tiles;   // of the results
  int buffer_bytes;  // of a worker
  int flight_bytes;  // that a worker asks for at once, unless one run is more
};

// Some tokens that chose one expert. Their rows follow each other.
struct alignas(8) TokenGroup {
  uint32_t tokens;  // a bit for each
  uint16_t expert, first_row;
};

struct Groups {
  static constexpr int PLACES = MAX_EXPERTS + 32;
  int count;
  TokenGroup list[MIXTURE_SLOTS];
  // These have the shared expert, and then the routed ones.
  uint32_t tokens[PLACES];
  uint16_t first_rows[PLACES];
  Routed slots[MIXTURE_SLOTS];  // with such places for experts
  float scales[MIXTURE_TOKENS];  // of the input's norm

  DEVICE int row(int token, int place) const { return first_rows[place] + __popc(tokens[place] & (1u << token) - 1); }
};

// Keeps the memory busy while the slots are grouped. The blocks take turns at the slots, and each asks for a piece of those experts' gates.
DEVICE void prefetch_chosen(const Mixture& args, int slot, int expert) {
  const ExpertMatrices& m = args.kinds[0];
  const int piece = small_quotient(blockIdx.x, args.chosen_turns), turn = blockIdx.x - piece * args.chosen_turns;
  if (args.chosen_step > 0 && slot % args.chosen_turns == turn)
    prefetch_bytes(m.gate + static_cast<size_t>(expert * m.gate_tiles * args.runs) * m.gate_run_bytes + piece * args.chosen_step, LOOK_AHEAD_BYTES);
}

// Run by the whole block, which has cleared the tokens' bits, and then meets.
DEVICE void read_routing(const Mixture& args, Groups& g) {
  const int experts = args.shared_expert;
#pragma unroll 1
  for (int slot = threadIdx.x; slot < args.tokens * args.slots; slot += blockDim.x) {
    const int expert = __ldcg(args.experts + slot), place = expert == ELSEWHERE ? ELSEWHERE : expert == experts ? 0 : expert + 1;
    g.slots[slot] = {place, __ldcg(args.weights + slot)};
    if (place > 0) prefetch_chosen(args, slot, expert);
    if (place != ELSEWHERE) atomicOr(&g.tokens[place], 1u << small_quotient(slot, args.slots));
  }
  if (const int token = blockDim.x - 1 - threadIdx.x; token < args.tokens) g.scales[token] = __ldcg(args.scales + token);
}

// The same, once the routing is read.
DEVICE void make_groups(const Mixture& args, Groups& g) {
  const int lane = lane_id(), warps = blockDim.x / 32, experts = args.shared_expert;
  // One sum counts the rows and, in its upper half, the groups.
  const auto counts = [&](int place) {
    const int rows = __popc(g.tokens[place]);
    return rows | (rows + MIXTURE_GROUP_TOKENS - 1) / MIXTURE_GROUP_TOKENS << 16;
  };
#pragma unroll 1
  for (int first = 32 * warp_id(); first <= experts; first += 32 * warps) {
    const int place = first + lane, own = counts(place);
    int earlier = 0;
#pragma unroll 4
    for (int i = 0; i < first; i += 32) earlier += counts(i + lane);
    const int through = __reduce_add_sync(ALL_LANES, earlier) + sum_through_lane(own);
    uint16_t row = g.first_rows[place] = through - own;
    TokenGroup* group = g.list + (through - own >> 16);
#pragma unroll 1
    for (uint32_t left = g.tokens[place]; left != 0; row += MIXTURE_GROUP_TOKENS) {
      uint32_t rest = left;
#pragma unroll
      for (int i = 0; i < MIXTURE_GROUP_TOKENS; i++) rest &= rest - 1;
      *group++ = {left ^ rest, static_cast<uint16_t>(max(place - 1, 0)), row}, left = rest;
    }
    if (place == experts) g.count = through >> 16;
  }
}

// Numbers the jobs of all groups, of which each has so many by its kind.
struct JobNumbers {
  int shared_groups, of_routed, of_shared;

  DEVICE int first_of(int group) const { return min(group, shared_groups) * of_shared + max(group - shared_groups, 0) * of_routed; }

  struct Place { int kind, group, index; };

  DEVICE Place place(int job) const {
    const bool shared = job < shared_groups * of_shared;
    const int each = shared ? of_shared : of_routed, within = shared ? job : job - shared_groups * of_shared, group = small_quotient(within, each);
    return {shared, shared ? group : group + shared_groups, within - group * each};
  }
};
