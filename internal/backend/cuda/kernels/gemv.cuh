// GEMV: the product for few tokens, bound by memory and by latency.
//
// Each worker warp streams part of one tile of weights through its registers into the tensor cores, against up to
// 8 tokens, and meets no barrier until it is done. The block's last warp is the epilogue warp: it routes, computes the norms'
// scales and prepares the final writes meanwhile, and then makes them.
#pragma once

#include "product.cuh"

EXPORT constexpr int GEMV_TOKENS = 8;          // in a block: the width of one mma
EXPORT constexpr int GEMV_RESIDENT_WARPS = 24;  // on a multiprocessor, which its registers allow

// Where a lane copies its tokens' activations from and to. Shared memory has a slot for each slice, with a swizzled row of 128
// bytes for each token.
struct ActivationLoader {
  const bf16* from;  // this lane's piece of one token's row
  int second;        // the distance to the same piece of the token four further on
  int tokens;        // how many of the two are there
  uint32_t write_at, read_at, slot_bytes, token_bytes;

  // Where the warp's shared memory starts, and the row of a lone token.
  DEVICE uint32_t ring() const { return write_at - swizzled(lane_id() / 8, lane_id() % 8); }
  DEVICE const bf16* row() const { return from - 8 * (lane_id() % 8); }

  DEVICE void fetch(int slot, int slice, bool wanted) const {
    const bf16* piece = from + slice * SLICE_COLUMNS;
    copy_async<true>(write_at + slot * slot_bytes, piece, wanted && tokens > 0);
    copy_async<true>((write_at ^ 64) + 4 * token_bytes + slot * slot_bytes, piece + second, wanted && tokens > 1);
  }
};

template <class Formats>
DEVICE uint32_t ring_offset(int token, int piece) { return swizzled(token, piece) + token * (Formats::TOKEN_BYTES - 128); }

// Where a block keeps things in its dynamic shared memory.
struct Layout {
  char* rings;  // by worker
  float* sums;  // [job][token][row]
  int capacity, ring_bytes;

  DEVICE char* ring(int worker) const { return rings + worker * ring_bytes; }
  DEVICE float* sums_of(int job) const { return sums + job * capacity * TILE_ROWS; }
};

// The barriers between the epilogue warp and the workers.
constexpr int ROUTED = 1, SUMMED_UP = 2;

DEVICE bool routes(const Product& args, const Work& work) { return args.mode == SUMMED || (args.mode == BY_SLOT && work.segment == 0); }

// A block's jobs are numbered by tile, then by gate and up or by slot, then by part of the columns. Only when slots
// are summed can there be more jobs than workers.
template <class Formats>
DEVICE void work_on(const Product& args, const Formats& formats, Work work, const Layout& layout, const Routed* routing, int job) {
  const int lane = lane_id(), warp = warp_id(), stream = small_quotient(job, args.split), part = job - stream * args.split;
  int tile = work.first_tile + (stream >> args.gated), slot = work.slot;
  if (args.mode == SUMMED) tile = work.first_tile, slot = stream, work.segment = slot == args.router.used, work.first = work.first * args.slots + slot;
  const Matrix matrix = args.segments[work.segment].matrices[args.gated & stream];
  const int first_chunk = matrix.first_chunk(part, args.split), chunks = matrix.first_chunk(part + 1, args.split) - first_chunk;

  ActivationLoader loader;
  loader.slot_bytes = Formats::slot_bytes(args), loader.token_bytes = Formats::TOKEN_BYTES;
  loader.write_at = shared_address(layout.ring(warp)) + ring_offset<Formats>(lane / 8, lane % 8);
  loader.read_at = shared_address(layout.ring(warp)) + Formats::read_offset(work.count);
  const auto row = [&](int token) { return input_row(args, work, work.output_row(min(token, work.count - 1))); };
  loader.from = row(lane / 8) + 8 * (lane % 8), loader.second = work.count > 4 ? row(lane / 8 + 4) - row(lane / 8) : 0;
  loader.tokens = (work.count - lane / 8 + 3) / 4;

  const char* weights = matrix.chunk(work.matrix, tile, first_chunk);
  bool any = tile < matrix.tiles() && chunks > 0;
  if (routes(args, work)) {
    if (job == warp) barrier_sync(ROUTED, blockDim.x);
    if (work.segment == 0) weights += matrix.chunk(routing[slot].expert, 0, 0) - matrix.data, any &= routing[slot].expert != ELSEWHERE;
  }
  if (any && lane < min(args.segments[work.segment].prefetched, chunks - 1)) prefetch_bytes(weights + (1 + lane) * matrix.chunk_bytes, matrix.chunk_bytes);
  float sums[4] = {};
  if (any) formats.multiply_by(args, matrix.type, weights, chunks, loader, work.count, first_chunk, sums);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int token = 2 * (lane % 4) + i % 2;
    if (token < work.count) layout.sums_of(job)[token * TILE_ROWS + lane / 4 + 8 * (i / 2)] = sums[i];
  }
}

// Four results of one token, which one lane of the epilogue warp writes. What can be known about them before the workers are
// done is gathered here, since every instruction after that adds to the step's time.
struct Quad {
  int row, column, valid;        // valid <= 0: there is nothing to write
  int token;
  const float* sums;             // the first of those to add up
  Sink::Operands operands;
  uint32_t round;                // of a polled sum

  DEVICE void fetch(const Product& args, const Sink& sink) {
    operands = sink.operands(row, column, valid);
    if (args.sum.outbox.members > 0 && valid > 0) round = args.sum.round(row, column);
  }
};

// As PolledSum::send, but the step does not wait for the arguments to be read: lane i of the epilogue warp has member i's slot.
DEVICE void send_part(const PolledSum& sum, const Quad& quad, float4 results, uint64_t slot) {
  const int place = sum.place(quad.row, quad.column, quad.round), copies = sum.slice ? 1 : sum.outbox.members;
  const uint2 part = never_zero(narrow(results));
#pragma unroll 4
  for (int turn = 0; turn < copies; turn++) {
    uint2* to = reinterpret_cast<uint2*>(__shfl_sync(ALL_LANES, slot, sum.slice ? sum.owner(quad.column) : sum.outbox.member(turn)));
    if (quad.valid > 0) asm volatile("st.relaxed.sys.global.v2.u32 [%0], {%1,%2};" ::"l"(to + place), "r"(part.x), "r"(part.y) : "memory");
  }
}

DEVICE Quad locate(const Product& args, const Work& work, const Layout& layout, int index) {
  const int quarter = index % 4, local = small_quotient(index / 4, work.count);
  Quad quad = {};
  quad.token = index / 4 - local * work.count, quad.row = work.output_row(quad.token);
  const int column = (work.first_tile + local) * TILE_ROWS + 4 * quarter;
  quad.column = work.head * args.segments[work.segment].sink.head_step + column;
  quad.valid = local < args.block_tiles ? args.segments[work.segment].rows() - column : 0;
  quad.sums = layout.sums_of((local << args.gated) * args.split) + quad.token * TILE_ROWS + 4 * quarter;
  return quad;
}

DEVICE float4 sum_of_parts(const Product& args, const float* sums, int stream) {
  float4 v = {};
#pragma unroll 4
  for (int part = 0; part < args.split; part++) v = v + *reinterpret_cast<const float4*>(sums + (stream * args.split + part) * args.capacity * TILE_ROWS);
  return v;
}

DEVICE float4 add_up(const Product& args, const Quad& quad, float scale, float clamp) {
  const float4 first = sum_of_parts(args, quad.sums, 0) * scale;
  return args.gated ? gate(first, sum_of_parts(args, quad.sums, 1) * scale, clamp) : first;
}

// Run by the epilogue warp, for the one token and tile of a block that sums slots. Every four lanes weigh a slot, since the step
// waits for this. It rounds as the way through combine_experts does, so the two give the same bits.
DEVICE float4 add_up_slots(const Product& args, const Layout& layout, const Routed* routing) {
  float* const sums = layout.sums + 4 * (lane_id() % 4);
  const auto term = [&](int slot) -> float4& { return *reinterpret_cast<float4*>(sums + slot * args.split * TILE_ROWS); };
#pragma unroll 1
  for (int slot = lane_id() / 4; slot < args.slots; slot += 8) {
    const float4 v = sum_of_parts(args, sums, slot);
    term(slot) = routing[slot].expert == ELSEWHERE ? float4{} : widen({make_pair(v.x, v.y), make_pair(v.z, v.w)}) * routing[slot].weight;
  }
  __syncwarp();
  float4 total = {};
#pragma unroll 4
  for (int slot = 0; slot < args.slots; slot++) total = total + term(slot);
  return total;
}

// Run by the epilogue warp, with a slot in each lane. A worker would ask for the weights of its second job only after its first.
DEVICE void prefetch_later_slots(const Product& args, const Work& work, int expert) {
  const int slot = lane_id(), shared = slot == args.router.used;
  if (slot >= args.slots || (slot + 1) * args.split < blockDim.x / 32 || expert == ELSEWHERE) return;
  const Matrix& matrix = args.segments[shared].matrices[0];
  prefetch_bytes(matrix.chunk(shared ? 0 : expert, work.first_tile, 0), matrix.chunk_bytes);
}

DEVICE void epilogue(const Product& args, const Work& work, const Layout& layout, Routed* routing) {
  if (routes(args, work)) {
    for (int i = 8 * lane_id(); i < args.router.experts; i += 8 * 32) prefetch_l1(args.router.bias + i);
    begin_product(args);
    routing[lane_id()] = args.mode == SUMMED ? choose_experts(args.router, work.first, args.router.used)
                                             : choose_experts(args.router, args.in.input_of(work.first), work.slot + 1);
    barrier_sync(ROUTED, blockDim.x);
    if (args.mode == SUMMED && args.later_jobs) prefetch_later_slots(args, work, routing[lane_id()].expert);
  }
  const Sink sink = args.segments[work.segment].sink;
  const int total = 4 * args.block_tiles * work.count;
  Quad quad = locate(args, work, layout, lane_id());
  if (sink.norm && quad.valid > 0) prefetch_l1(sink.norm + quad.column);
  const int input = args.in.input_of(work.output_row(min(lane_id() / 4, work.count - 1)));
  const uint64_t slot = lane_id() < args.sum.outbox.members ? reinterpret_cast<uint64_t>(args.sum.outbox.to[lane_id()]) : 0;
  pdl_wait();
  pdl_launch_dependents();
  quad.fetch(args, sink);
  const float scales = work.count == 1 ? args.in.scale<32>(input) : args.in.scale(input);  // by token, four lanes each
  barrier_sync(SUMMED_UP, blockDim.x);
#pragma unroll 1
  for (int first = 32;; first += 32) {
    const float scale = __shfl_sync(ALL_LANES, scales, 4 * quad.token);
    const float4 results = args.mode == SUMMED ? add_up_slots(args, layout, routing) : quad.valid > 0 ? add_up(args, quad, scale, args.segments[work.segment].clamp) : float4{};
    if (args.sum.outbox.members > 0) send_part(args.sum, quad, results, slot);
    sink.write(quad.row, quad.column, results, quad.valid, quad.operands);
    if (first >= total) break;
    quad = locate(args, work, layout, first + lane_id());
    quad.fetch(args, sink);
  }
}

// The work of the extra planes, which would otherwise be launches of their own.
DEVICE void write_cache_rows(const Product& args, int plane) {
  const int first = blockIdx.x * GEMV_TOKENS, tokens = min(GEMV_TOKENS, args.tokens - first), warps = blockDim.x / 32;
#pragma unroll 1
  for (int token = blockIdx.y; plane == 0 && token < tokens; token += gridDim.y) write_latent_rows(args.latent, first + token);
#pragma unroll 1
  for (int i = warp_id() * gridDim.y + blockIdx.y; plane == 1 && i < tokens * args.index.jobs; i += warps * gridDim.y) {
    const int token = small_quotient(i, args.index.jobs);
    write_index_rows(args.index, first + token, i - token * args.index.jobs);
  }
}

// Formats is the set of formats that the kernel takes. It has:
//   ring_bytes(args)               the shared memory for a worker's activations
//   slot_bytes(args), TOKEN_BYTES  the steps in it
//   read_offset(tokens)            where in a slot this lane reads
//   prepare(args, work, memory)    run by the whole block; returns what it leaves of the shared memory
//   multiply_by(args, type, ...)   sums a part of a tile
template <class Formats>
DEVICE void run_gemv(const Product& args) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Routed routing[32];
  // By slot, only the epilogue warp's routing has to wait. That warp then lets the next kernel start, as it does one that polls.
  if (args.mode != BY_SLOT && args.sum.outbox.members == 0) begin_product(args);
  if (blockIdx.z >= gridDim.z - args.extra_planes) return write_cache_rows(args, blockIdx.z - (gridDim.z - args.extra_planes));
  const Work work = find_work(args);
  if (work.empty(args)) return;

  const int warp = warp_id(), workers = blockDim.x / 32 - 1;
  Formats formats;
  Layout layout = {formats.prepare(args, work, memory), nullptr, args.capacity, Formats::ring_bytes(args)};
  layout.sums = reinterpret_cast<float*>(layout.ring(workers));
  if (warp == workers) {
    epilogue(args, work, layout, routing);
    return;
  }
  const int jobs = args.mode == SUMMED ? args.slots * args.split : workers;
#pragma unroll 1
  for (int job = warp; job < jobs; job += workers) work_on(args, formats, work, layout, routing, job);
  barrier_sync(SUMMED_UP, blockDim.x);
}
