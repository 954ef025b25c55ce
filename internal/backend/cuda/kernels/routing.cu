// Routing for steps whose slots are grouped by expert.
#include "product.cuh"

struct Routing {
  Router router;
  int* experts;    // [slot]
  float* weights;  // [slot]
  int tokens, slots;
  Source in;
  float* scales;   // [token]: of that input's norm
};

// Run by a warp, which awaits the inputs. Returns the expert of this lane's slot.
DEVICE int route_token(const Routing& args, int token) {
  if (token >= args.tokens) return pdl_wait(), ELSEWHERE;
  const Routed routed = choose_experts(args.router, token, args.router.used);
  const int slot = token * args.slots + lane_id();
  if (lane_id() >= args.slots) return ELSEWHERE;
  return args.weights[slot] = routed.weight, args.experts[slot] = routed.expert;
}

// A warp for each token. Before gemv_mixture a block has four more, which find the scales.
KERNEL(256, route, Routing) {
  pdl_launch_dependents();
  const int token = 4 * blockIdx.x + warp_id() % 4;
  if (warp_id() < 4) return void(route_token(args, token));
  pdl_wait();
  if (const float scale = args.in.scale<32>(min(token, args.tokens - 1)); token < args.tokens && lane_id() == 0) args.scales[token] = scale;
}

struct Grouping {
  Routing routing;  // of up to 32 tokens, which spares them a launch; or of none
  int* order;
  Group* groups;
  int* gated_tiles;  // to be cleared
  int slots, run, max_groups;  // slots of all tokens; the most slots in a group
};

// Calls visit(slot, expert) for this thread's share of the slots that are on this rank. If the block has routed, that is the lane's own.
template <class Visit>
DEVICE void each_slot(const Grouping& args, int own, Visit visit) {
  if (args.routing.tokens > 0) return own == ELSEWHERE ? void() : visit(threadIdx.x / 32 * args.routing.slots + lane_id(), own);
  constexpr int LOADS = 9;  // in flight together
#pragma unroll 1
  for (int first = threadIdx.x; first < args.slots; first += LOADS * 1024) {
    int experts[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) experts[i] = first + 1024 * i < args.slots ? args.routing.experts[first + 1024 * i] : ELSEWHERE;
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (experts[i] != ELSEWHERE) visit(first + 1024 * i, experts[i]);
  }
}

// Sorts the slots by expert and cuts them into groups. Their order within an expert varies from run to run, which changes no result:
// tensor cores treat every token's column alike. Each of a power of 2 of blocks counts them all, and places some experts'.
KERNEL(1024, group_slots, Grouping) {
  static_assert(MAX_EXPERTS < 1024, "a thread looks after each expert, the shared one included");
  __shared__ int counts[1024];
  counts[threadIdx.x] = 0;
  pdl_launch_dependents();
  __syncthreads();
  const int own = route_token(args.routing, warp_id());
  each_slot(args, own, [&](int, int expert) { atomicAdd(&counts[expert], 1); });
  for (int i = threadIdx.x; i < args.max_groups && blockIdx.x == 0; i += blockDim.x) args.groups[i] = {}, args.gated_tiles[i] = 0;
  __syncthreads();
  const int expert = 1023 - threadIdx.x;  // The shared one's groups are the fullest, so they come first.
  const int count = counts[expert], groups = (count + args.run - 1) / args.run;
  const int first = sum_of_earlier_threads(count), first_group = sum_of_earlier_threads(groups);
  for (int i = 0; i < groups && blockIdx.x == 0; i++)
    args.groups[first_group + i] = {expert, first + i * args.run, min(args.run, count - i * args.run)};
  counts[expert] = first;
  __syncthreads();
  each_slot(args, own, [&](int slot, int expert) {
    if ((expert & gridDim.x - 1) == blockIdx.x) args.order[atomicAdd(&counts[expert], 1)] = slot;
  });
}
