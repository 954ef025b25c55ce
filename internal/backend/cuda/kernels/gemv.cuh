// GEMV: the product for few tokens, bound by memory and by latency.
//
// Each worker warp streams part of one tile of weights through its registers into the tensor cores, against up to
// 8 tokens, and meets no barrier until it is done.
#pragma once

#include "gemv_epilogue.cuh"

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

// Only when slots are summed can there be more jobs than workers.
template <class Formats>
DEVICE void work_on(const Product& args, const Formats& formats, Work work, const char* ring, float* all_sums, const Routed* routing, int job) {
  const int lane = lane_id(), stream = small_quotient(job, args.split), part = job - stream * args.split;
  int tile = work.first_tile + (stream >> args.gated);
  if (args.mode == SUMMED) tile = work.first_tile, work.segment = stream == args.router.used, work.first = work.first * args.slots + stream, work.slot = stream;
  const Matrix matrix = args.segments[work.segment].matrices[args.gated & stream];
  const int first_chunk = matrix.first_chunk(part, args.split), chunks = matrix.first_chunk(part + 1, args.split) - first_chunk;

  ActivationLoader loader;
  loader.slot_bytes = Formats::slot_bytes(args), loader.token_bytes = Formats::TOKEN_BYTES;
  loader.write_at = shared_address(ring) + ring_offset<Formats>(lane / 8, lane % 8);
  loader.read_at = shared_address(ring) + Formats::read_offset(work.count);
  const auto row = [&](int token) { return input_row(args, work, work.output_row(min(token, work.count - 1))); };
  loader.from = row(lane / 8) + 8 * (lane % 8), loader.second = work.count > 4 ? row(lane / 8 + 4) - row(lane / 8) : 0;
  loader.tokens = (work.count - lane / 8 + 3) / 4;

  const char* weights = matrix.chunk(work.matrix, tile, first_chunk);
  bool any = tile < matrix.tiles() && chunks > 0;
  if (routes(args, work)) {
    if (job == warp_id()) barrier_sync(ROUTED, blockDim.x);
    if (work.segment == 0) weights += matrix.chunk(routing[work.slot].expert, 0, 0) - matrix.data, any &= routing[work.slot].expert != ELSEWHERE;
  }
  if (any && lane < min(args.segments[work.segment].prefetched, chunks - 1)) prefetch_bytes(weights + (1 + lane) * matrix.chunk_bytes, matrix.chunk_bytes);
  float sums[4] = {};
  if (any) formats.multiply_by(args, matrix.type, weights, chunks, loader, work.count, first_chunk, sums);
  if (args.mode == SUMMED) sums[0] = weighted(sums[0], routing[stream]), sums[2] = weighted(sums[2], routing[stream]);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int token = 2 * (lane % 4) + i % 2;
    if (token < work.count) all_sums[(job * args.capacity + token) * TILE_ROWS + lane / 4 + 8 * (i / 2)] = sums[i];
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
  __shared__ __align__(16) Routed routing[32];
  // By slot, only the epilogue warp's routing has to wait. That warp then lets the next kernel start, as it does one that polls.
  if (args.mode != BY_SLOT && args.sum.outbox.members == 0) begin_product(args);
  if (is_extra(args)) return write_cache_rows(args);
  const Work work = find_work(args);
  if (work.empty(args)) return;

  const int warp = warp_id(), workers = blockDim.x / 32 - 1, ring_bytes = Formats::ring_bytes(args);
  Formats formats;
  char* const rings = formats.prepare(args, work, memory);
  float* const sums = reinterpret_cast<float*>(rings + workers * ring_bytes);
  if (warp == workers) return epilogue(args, work, sums, routing);
  const int jobs = args.mode == SUMMED ? args.slots * args.split : workers;
#pragma unroll 1
  for (int job = warp; job < jobs; job += workers) work_on(args, formats, work, rings + warp * ring_bytes, sums, routing, job);
  barrier_sync(SUMMED_UP, blockDim.x);
}
