// The plain product of 9 to 32 tokens, with its columns cut over the blocks of a cluster. Those add up their parts in shared memory,
// where gemm_few needs a second launch, and scratch that crowds L2.
//
// A worker takes part of the block's columns of one tile. Each block then finishes every so many tokens. A block that has
// all the columns is in no cluster.
#define WEIGHTS_ARE_READ_ONCE
#include "cluster.cuh"
#include "gemv_epilogue.cuh"

EXPORT constexpr int CLUSTER_TOKENS = 32;  // at most
EXPORT constexpr int CLUSTER_PITCH = TILE_ROWS + 4;  // of a token's sums, which spreads a fragment's writes over all banks
static_assert(CLUSTER_TOKENS % 8 == 0 && CLUSTER_PITCH % 4 == 0);

#if __CUDA_ARCH__ >= 900
// The block's activations: for each slice, a swizzled row of each token.
DEVICE void stage_columns(const Product& args, uint32_t stages, int first_column, int slices, int workers) {
#pragma unroll 1
  for (int token = warp_id(); token < args.tokens; token += workers) {
    const bf16* from = args.in.staged + token * args.in.stride + blockIdx.z * args.in.head_step + first_column + 8 * lane_id();
    uint32_t to = stages + lane_id() / 8 * 128 * CLUSTER_TOKENS + swizzled(token, lane_id() % 8);
#pragma unroll 2
    for (int left = slices; left > 0; left -= 4, to += 4 * 128 * CLUSTER_TOKENS, from += CHUNK_COLUMNS) copy_async<false>(to, from, lane_id() / 8 < left);
  }
  commit_copies(), await_copies<0>();
}

// `await` brings the activations, once the first weights are on their way.
template <class Format, class Await>
DEVICE void multiply_part(float (&sums)[CLUSTER_TOKENS / 2], const char* chunk, int chunks, uint32_t stage, Await await) {
  typename Format::Header header = {};
  typename Format::Slice slices[Format::SLICES] = {};
  Format::load_header(header, chunk, chunks > 0);
#pragma unroll
  for (int i = 0; i < Format::SLICES; i++) Format::load_slice(slices[i], chunk, i, chunks > 0);
  await();
  uint32_t at = stage + swizzled(lane_id() % 8, lane_id() / 8);
#pragma unroll 1
  for (; chunks > 0; chunks--, at += Format::SLICES * 128 * CLUSTER_TOKENS) {
    const typename Format::Scales scales = Format::decode_scales(header);
    if (chunks > 1 && 128 * lane_id() < Format::BYTES) prefetch_l2(chunk + Format::BYTES + 128 * lane_id());
    Format::load_header(header, chunk += Format::BYTES, chunks > 1);
#pragma unroll
    for (int i = 0; i < Format::SLICES; i++) {
      uint32_t a[16];
      Format::unpack(slices[i], scales, i, a);
      Format::load_slice(slices[i], chunk, i, chunks > 1);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        uint32_t b[CLUSTER_TOKENS / 8][4];
#pragma unroll
        for (int n = 0; n < CLUSTER_TOKENS / 8; n++) load_fragments(b[n], (at ^ 64 * half) + 128 * (CLUSTER_TOKENS * i + 8 * n));
#pragma unroll
        for (int n = 0; n < CLUSTER_TOKENS / 4; n++) {
          const int step = n / (CLUSTER_TOKENS / 8), run = n % (CLUSTER_TOKENS / 8);
          mma(sums + 4 * run, a + 8 * half + 4 * step, b[run][2 * step], b[run][2 * step + 1]);
        }
      }
    }
  }
#pragma unroll
  for (float& sum : sums) sum *= Format::GAIN;
}

// Grid: the members of a cluster, which are a power of 2, the tiles of all segments, heads. The last warp finds the norms' scales.
DEVICE void run_cluster(const Product& args) {
  extern __shared__ __align__(128) char memory[];  // what the members send; then the activations, and later each worker's sums
  __shared__ SplitBarrier received;
  __shared__ float scales[CLUSTER_TOKENS];
  if (args.sum.outbox.members == 0) pdl_launch_dependents();
  if (is_extra(args)) return write_cache_rows(args);
  const int lane = lane_id(), warp = warp_id(), workers = blockDim.x / 32 - 1, member = blockIdx.x, members = gridDim.x;
  const int index = args.segment_at(blockIdx.y), first_tile = (blockIdx.y - args.first_blocks[index]) * args.block_tiles;
  const Segment& segment = args.segments[index];
  const Matrix matrix = segment.matrices[0];
  const int tiles = min(args.block_tiles, matrix.tiles() - first_tile), split = small_quotient(workers, tiles), quads = 4 * tiles;
  const int member_bits = __popc(members - 1), own_tokens = (args.tokens - member + members - 1) >> member_bits;
  const int pitch = (args.tokens + members - 1) >> member_bits | 1;  // of the inbox; odd, for the banks
  if (members > 1) {
    if (threadIdx.x == 0) received.expect(1), received.arrive_expecting(members * own_tokens * quads * sizeof(float4));
    __syncwarp(), arrive_in_cluster();
  }
  float4* const inbox = reinterpret_cast<float4*>(pinned(memory));  // [member][quad][own token]
  float* const parts = reinterpret_cast<float*>(inbox + (members * pitch * 4 * args.block_tiles + 7) / 8 * 8);

  float sums[CLUSTER_TOKENS / 2] = {};
  if (warp < workers) {
    const int runs = (segment.columns + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS, first_run = small_quotient(runs * member, members), end_run = small_quotient(runs * (member + 1), members);
    const int tile = small_quotient(warp, split), part = warp - tile * split;
    with_format(matrix.type, [&](auto format) {
      constexpr int SLICES = format.SLICES;
      const int slices = min(4 * end_run, SLICES * matrix.chunks) - 4 * first_run;
      const int first = small_quotient(slices / SLICES * part, split), chunks = tile < tiles ? small_quotient(slices / SLICES * (part + 1), split) - first : 0;
      multiply_part<decltype(format)>(sums, matrix.chunk(blockIdx.z, first_tile + tile, 4 / SLICES * first_run + first), chunks, shared_address(parts) + first * SLICES * 128 * CLUSTER_TOKENS, [&] {
        pdl_wait(), pdl_launch_dependents();
        stage_columns(args, shared_address(parts), first_run * CHUNK_COLUMNS, slices, workers);
        barrier_sync(0, blockDim.x);
      });
    });
  } else {
    pdl_wait();
#pragma unroll 1
    for (int first = 0; first < own_tokens; first += own_tokens == 1 ? 1 : 8) {
      scales[first + lane / 4] = own_tokens == 1 ? args.in.scale<32>(member) : args.in.scale(member + members * min(first + lane / 4, own_tokens - 1));
      if (first == 0) barrier_sync(0, blockDim.x);
    }
  }

  constexpr int JOB_SUMS = CLUSTER_TOKENS * CLUSTER_PITCH;
  const auto first_sum = [&](int token, uint32_t quad) { return parts + quad / 4 * split * JOB_SUMS + token * CLUSTER_PITCH + 4 * (quad % 4); };
#pragma unroll 1
  for (int first = 0; first == 0 || first < own_tokens * quads; first += blockDim.x) {
    const int own = first + blockDim.x - 32 * (warp + 1) + lane, turn = small_quotient(own, quads), token = member + members * turn;
    const int within = first_tile * TILE_ROWS + 4 * (own - turn * quads), column = blockIdx.z * segment.sink.head_step + within, valid = turn < own_tokens ? matrix.rows - within : 0;
    const Sink::Operands operands = segment.sink.operands(token, column, valid);
    const bool sends = args.sum.outbox.members > 0 && valid > 0;
    const uint32_t round = sends ? args.sum.round(token, column) : 0;
    if (first == 0) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < CLUSTER_TOKENS / 2; i++)
        if (warp < workers) parts[(warp * CLUSTER_TOKENS + 8 * (i / 4) + 2 * (lane % 4) + i % 2) * CLUSTER_PITCH + lane / 4 + 8 * (i / 2 % 2)] = sums[i];
      __syncthreads();
    }
    if (first == 0 && members > 1) {
      await_cluster();
      float4* const to = inbox + member * quads * pitch + (lane >> member_bits);
#pragma unroll 1
      for (int quad = 2 * warp; quad < quads && lane < args.tokens; quad += 2 * (workers + 1)) {
        float4 pair[2] = {};
#pragma unroll 1
        for (int job = 0; job < split; job++) {
          const float4* const from = reinterpret_cast<const float4*>(first_sum(lane, quad) + job * JOB_SUMS);
          pair[0] = pair[0] + from[0], pair[1] = pair[1] + from[1];
        }
#pragma unroll
        for (int i = 0; i < 2; i++) send_to_member(lane & (members - 1), to + (quad + i) * pitch, pair[i], received);
      }
    }
    if (__all_sync(ALL_LANES, turn >= own_tokens)) break;
    const PartSender sender = sends ? PartSender(args.sum, token, column, round) : PartSender();
    const int read_turn = min(turn, own_tokens - 1), quad = own - turn * quads;
    const float* const from = members > 1 ? reinterpret_cast<float*>(inbox + quad * pitch + read_turn) : first_sum(read_turn, quad);
    const int count = members > 1 ? members : split, step = members > 1 ? 4 * pitch * quads : JOB_SUMS;
    const float scale = scales[read_turn];
    if (members > 1) received.await_together(0);
    const float4 results = sum_of_jobs<4>(from, count, step) * scale;
    sender.send(args.sum, results, sends);
    segment.sink.write(token, column, results, valid, operands);
  }
}
#endif

KERNEL_WITHIN(80, gemm_cluster, Product) {
#if __CUDA_ARCH__ >= 900
  run_cluster(args);
#endif
}
