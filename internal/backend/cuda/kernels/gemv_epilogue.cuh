// The last warp of a block of GEMV is its epilogue warp: it routes, computes the norms' scales and prepares the
// final writes while the workers multiply, and then makes them.
//
// The workers' jobs are numbered by tile, then by stream, then by part of the columns. The streams are the gate and up, or the slots
// that are summed. Each job leaves its sums in shared memory, as [job][token][row].
#pragma once

#include "product.cuh"

EXPORT constexpr int GEMV_TOKENS = 8;  // in a block: the width of one mma
EXPORT constexpr int MOST_SLOTS = 20;   // of a token

// The barriers between the epilogue warp and the workers.
constexpr int ROUTED = 1, SUMMED_UP = 2;

DEVICE bool routes(const Product& args, const Work& work) { return args.mode == SUMMED || (args.mode == BY_SLOT && work.segment == 0); }

// A slot's part of a token's result. It rounds as on the way through combine_experts, so with whole columns the two give the same bits.
DEVICE float weighted(float sum, const Routed& slot) { return slot.expert == ELSEWHERE ? 0 : first_of(make_pair(sum, 0)) * slot.weight; }

// As PolledSum::send, with the addresses worked out before the results are there.
struct PartSender {
  uint2* owner;  // for two shots, else null
  int place, members;

  DEVICE PartSender() : owner(nullptr), place(0), members(0) {}

  DEVICE PartSender(const PolledSum& sum, int row, int column, uint32_t round) : place(sum.place(row, column, round)), members(sum.slice ? 0 : sum.outbox.members) {
    owner = kept(sum.slice ? reinterpret_cast<uint2*>(sum.outbox.to[sum.owner(column)]) + place : nullptr);
  }

  DEVICE void send(const PolledSum& sum, float4 results, bool wanted) const {
    const uint2 part = never_zero(narrow(results));
    store_if(owner, part, wanted && owner);
    if (members > 0) sum.outbox.post_to_all(place, part, wanted);
  }
};

// Four results of one token, which one lane of the epilogue warp writes. What can be known about them before the workers are
// done is gathered here, since every instruction after that adds to the step's time.
struct Quad {
  int row, column, valid;  // valid <= 0: there is nothing to write
  int token;
  const float* sums;       // the first of those to add up
  Sink::Operands operands;
  PartSender sender;       // of a polled sum

  DEVICE Quad(const Product& args, const Work& work, const float* all, int index) : operands{} {
    const int quarter = index % 4, local = small_quotient(index / 4, work.count);
    token = index / 4 - local * work.count, row = work.output_row(token);
    const int within = (work.first_tile + local) * TILE_ROWS + 4 * quarter;
    column = work.head * args.segments[work.segment].sink.head_step + within;
    valid = local < args.block_tiles ? args.segments[work.segment].rows() - within : 0;
    sums = all + ((valid > 0 ? local << args.gated : 0) * args.split * args.capacity + token) * TILE_ROWS + 4 * quarter;
  }

  DEVICE void fetch(const Product& args, const Sink& sink) {
    operands = sink.operands(row, column, valid);
    if (args.sum.outbox.members > 0 && valid > 0) sender = {args.sum, row, column, args.sum.round(row, column)};
  }
};

// Adds so many jobs' sums in order.
template <int LOADS = 6>  // in flight together
DEVICE float4 sum_of_jobs(const float* sums, int jobs, int step) {
  float4 v = {};
#pragma unroll 1
  do {
    float4 loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) loaded[i] = i < jobs ? *reinterpret_cast<const float4*>(sums + i * step) : float4{};
#pragma unroll
    for (int i = 0; i < LOADS; i++) v = v + loaded[i];
    sums += LOADS * step;
  } while ((jobs -= LOADS) > 0);
  return v;
}

// In a gated product, as many jobs of up follow those of the gate.
DEVICE float4 results_of_jobs(const float* sums, int jobs, int step, float scale, bool gated, float clamp) {
  const float4 results = sum_of_jobs(sums, jobs, step) * scale;
  return gated ? gate(results, sum_of_jobs(sums + jobs * step, jobs, step) * scale, clamp) : results;
}

// Run with a slot in each lane. A worker would ask for the weights of its second job only after its first.
DEVICE void prefetch_later_slots(const Product& args, const Work& work, int expert) {
  const int slot = lane_id(), shared = slot == args.router.used;
  if (slot >= args.slots || (slot + 1) * args.split < blockDim.x / 32 || expert == ELSEWHERE) return;
  const Matrix& matrix = args.segments[shared].matrices[0];
  prefetch_bytes(matrix.chunk(shared ? 0 : expert, work.first_tile, 0), matrix.chunk_bytes);
}

// The block that has a token's last routed slot knows them all. It leaves them for SUMMED before it lets that start.
DEVICE void route_token(const Product& args, const Work& work, Routed* routing) {
  const bool summed = args.mode == SUMMED;
  const int token = summed ? work.first : args.in.input_of(work.first), slot = token * args.slots + min(lane_id(), args.slots - 1);
  if (summed) {
    const Routed routed = {static_cast<int>(poll(reinterpret_cast<uint32_t*>(args.experts + slot))), __uint_as_float(poll(reinterpret_cast<uint32_t*>(args.weights + slot)))};
    routing[lane_id()] = routed;
    barrier_sync(ROUTED, blockDim.x);
    if (args.later_jobs) prefetch_later_slots(args, work, routed.expert);
    return;
  }
  if (32 * lane_id() < args.router.experts) prefetch_l2(args.router.bias + 32 * lane_id());
  const Routed routed = routing[lane_id()] = choose_experts(args.router, token, work.slot + 1);
  const bool leaves = blockIdx.x == 0 && work.slot == args.router.used - 1;
  if (leaves && lane_id() < args.slots) args.experts[slot] = routed.expert, args.weights[slot] = routed.weight;
  barrier_sync(ROUTED, blockDim.x);
  if (leaves) __threadfence(), __syncwarp();
}

DEVICE void epilogue(const Product& args, const Work& work, const float* sums, Routed* routing) {
  if (routes(args, work)) route_token(args, work, routing);
  const Sink sink = args.segments[work.segment].sink;
  const float clamp = args.segments[work.segment].clamp;
  const int total = 4 * args.block_tiles * work.count, parts = args.mode == SUMMED ? args.slots * args.split : args.split;
  Quad quad(args, work, sums, lane_id());
  if (sink.norm && quad.valid > 0) prefetch_l2(sink.norm + quad.column);
  const int input = args.in.input_of(work.output_row(min(lane_id() / 4, work.count - 1)));
  float scales = 0;  // by token, four lanes each
#pragma unroll 1
  for (int first = -32;;) {
    const bool rehearses = first < 0;  // That brings the code to the instruction cache. It reads nothing of the workers', and writes nothing.
    if (first == 0) pdl_wait(), pdl_launch_dependents();
    if (!rehearses) quad.fetch(args, sink);
    if (first == 0) scales = work.count == 1 ? args.in.scale<32>(input) : args.in.scale(input);
    const float scale = __shfl_sync(ALL_LANES, scales, 4 * quad.token);
    const int valid = rehearses ? 0 : quad.valid, step = rehearses ? 0 : args.capacity * TILE_ROWS;
    const float* const from = rehearses ? reinterpret_cast<const float*>(routing) : quad.sums;
    if (first == 0) barrier_sync(SUMMED_UP, blockDim.x);
    const float4 results = results_of_jobs(from, parts, step, scale, args.gated, clamp);
    if (args.sum.outbox.members > 0) quad.sender.send(args.sum, results, valid > 0);
    sink.write(quad.row, quad.column, results, valid, quad.operands);
    if ((first += 32) >= total) break;
    if (first > 0) quad = Quad(args, work, sums, first + lane_id());
  }
  __syncwarp();
  if (lane_id() == 0) announce_tiles(args);
}
