// GEMM: the product for many tokens, bound by the tensor cores.
//
// A block multiplies 16 tiles of weights, one for each warp, by up to 128 tokens. Weights go from memory through
// registers, as in GEMV; the tokens' activations go through shared memory.
#pragma once

#include "product.cuh"
#include "spill.cuh"
#include "wgmma.cuh"

EXPORT constexpr int GEMM_WARPS = 16, GEMM_TOKENS = 128, GEMM_STAGE_BYTES = GEMM_TOKENS * 128, GEMM_SHARED_BYTES = 6 * GEMM_STAGE_BYTES;
constexpr int ROWS = GEMM_WARPS * TILE_ROWS;

// Loads the block's tokens' activations. Each thread copies one piece of two tokens' rows.
struct ActivationLoader {
  const bf16* from;  // the piece of the first token
  int second;        // the distance to that of the second
  int tokens;        // how many of the two are there
  int slices;

  DEVICE void fetch(uint32_t stage, int slice) const {
    const uint32_t to = stage + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    const bf16* piece = from + slice * SLICE_COLUMNS;
    copy_async<false>(to, piece, slice < slices && tokens > 0);
    copy_async<false>(to + GEMM_STAGE_BYTES / 2, piece + second, slice < slices && tokens > 1);
  }
};

// Both of these multiply a slice of a warp's tile by the tokens' activations in a stage.

template <int UNIT, int SUMS>
DEVICE void multiply_by_mma(float (&sums)[SUMS], uint32_t (&a)[16], uint32_t stage, int tokens) {
  const uint32_t at = swizzled(lane_id() % 8, lane_id() / 8);
#pragma unroll
  for (int first = 0; first < 2 * SUMS; first += UNIT) {
    if (first >= tokens) break;
#pragma unroll
    for (int n = 0; n < UNIT / 4; n++) {
      const int half = n / (UNIT / 8), token = first + 8 * (n % (UNIT / 8));
      uint32_t b[4];
      load_fragments(b, stage + 128 * token + (at ^ 64 * half));
      mma(sums + token / 2, a + 8 * half, b[0], b[1]);
      mma(sums + token / 2, a + 8 * half + 4, b[2], b[3]);
    }
  }
}

#if HAS_WGMMA
template <int N, int SUMS>
DEVICE void multiply_by_wgmma(float (&sums)[SUMS], uint32_t (&a)[16], uint32_t stage) {
  const uint64_t b = describe_operand(stage);
  pin(a), pin(sums);
  begin_wgmma();
#pragma unroll
  for (int step = 0; step < 4; step++) wgmma<N>(sums, a + 4 * step, b + 2 * step);
  commit_wgmma();
  await_wgmma();
  pin(a), pin(sums);
}
#endif

template <int SUMS>
DEVICE void multiply_slice(float (&sums)[SUMS], uint32_t (&a)[16], uint32_t stage, int tokens) {
#if HAS_WGMMA
  if constexpr (2 * SUMS < GEMM_TOKENS) {
    if (tokens > 8) multiply_by_wgmma<32>(sums, a, stage);
    else multiply_by_mma<8>(sums, a, stage, 8);
  } else if (tokens > 96) multiply_by_wgmma<128>(sums, a, stage);
  else if (tokens > 80) multiply_by_wgmma<96>(sums, a, stage);
  else if (tokens > 64) multiply_by_wgmma<80>(sums, a, stage);
  else if (tokens > 32) multiply_by_wgmma<64>(sums, a, stage);
  else if (tokens > 0) multiply_by_wgmma<32>(sums, a, stage);
#else
  multiply_by_mma<(2 * SUMS < GEMM_TOKENS ? 8 : 32)>(sums, a, stage, tokens);
#endif
}

// To give GEMV's bits, a split-K product sums the columns in the same parts, and carries their total.
using SplitTotals = Spill<GEMM_TOKENS / 8, 32 * GEMM_WARPS>;

// Adds the total so far, if there is any, to the sums. With `keep` they become the new total, and start again from zero.
DEVICE void add_totals(SplitTotals::View totals, float (&sums)[GEMM_TOKENS / 2], int tokens, bool any, bool keep) {
#pragma unroll
  for (int i = 0; i < GEMM_TOKENS / 8; i++) {
    if (i % 4 == 0 && 8 * i >= tokens) break;
    float* s = sums + 4 * i;
    const float4 v = (any ? totals[i] : float4{}) + float4{s[0], s[1], s[2], s[3]};
    if (keep) totals[i] = v;
    s[0] = keep ? 0 : v.x, s[1] = keep ? 0 : v.y, s[2] = keep ? 0 : v.z, s[3] = keep ? 0 : v.w;
  }
}

// A barrier among the warps that multiply.
DEVICE void meet_in_gemm() { barrier_sync(1, 32 * GEMM_WARPS); }

// Transposes the sums through shared memory, half the tokens at a time, so that a warp writes along a token's row.
DEVICE void epilogue(const Product& args, const Work& work, const float (&sums)[GEMM_TOKENS / 2], float* transposed, const int* rows, const float* scales) {
  constexpr int PITCH = ROWS + 4;  // spreads a fragment's writes over all banks
  const Sink sink = args.segments[work.segment].sink;
  const int lane = lane_id(), warp = warp_id();
  const int column = work.first_tile * TILE_ROWS + 4 * lane, at = work.head * sink.head_step + column;
  const int left = args.segments[work.segment].rows() - column, valid[2] = {left, args.gated ? 0 : left - ROWS / 2};
#pragma unroll
  for (int first = 0; first < GEMM_TOKENS; first += GEMM_TOKENS / 2) {
    if (first >= work.count) break;
    meet_in_gemm();
#pragma unroll
    for (int i = 0; i < GEMM_TOKENS / 4; i++) {
      const int token = 8 * (i / 4) + 2 * (lane % 4) + i % 2, row = TILE_ROWS * warp + lane / 4 + 8 * (i / 2 % 2);
      transposed[token * PITCH + row] = sums[first / 2 + i];
    }
    meet_in_gemm();
    constexpr int TOKENS = 2;  // at a time, so that their reads are in flight together
    for (int token = first + TOKENS * warp; token < min(first + GEMM_TOKENS / 2, work.count); token += TOKENS * GEMM_WARPS) {
      Sink::Operands operands[TOKENS][2];
#pragma unroll
      for (int i = 0; i < 2 * TOKENS; i++) operands[i / 2][i % 2] = sink.operands(rows[token + i / 2], at + i % 2 * ROWS / 2, valid[i % 2]);
#pragma unroll
      for (int i = 0; i < TOKENS; i++) {
        if (token + i >= work.count) break;
        const float4* mine = reinterpret_cast<const float4*>(transposed + (token + i - first) * PITCH) + lane;
        const float4 low = mine[0] * scales[token + i], high = mine[32] * scales[token + i];
        const int row = rows[token + i];
        sink.write(row, at, args.gated ? gate(low, high, args.segments[work.segment].clamp) : low, valid[0], operands[i][0]);
        if (!args.gated) sink.write(row, at + ROWS / 2, high, valid[1], operands[i][1]);
        args.scatter.send(row, at, low, valid[0]), args.scatter.send(row, at + ROWS / 2, high, valid[1]);
      }
    }
  }
  if (args.gated_tiles) meet_in_gemm();
  if (threadIdx.x == 0) announce_tiles(args);
}

// A warp's tile. In a gated product the first 8 warps take the gate, and the others the same rows of up.
struct WarpTile {
  Matrix matrix;
  const char* weights;
  int tokens;  // Four warps multiply together, so they can rest only together.

  DEVICE WarpTile(const Product& args, const Work& work) {
    const int warp = warp_id(), tile = work.first_tile + (warp & args.block_tiles - 1);
    matrix = args.segments[work.segment].matrices[warp >= args.block_tiles], weights = matrix.chunk(work.matrix, min(tile, matrix.tiles() - 1), 0);
    tokens = tile - warp % 4 < matrix.tiles() ? __shfl_sync(ALL_LANES, work.count, 0) : 0;
  }
};

// Formats is the set of formats that the kernel takes. It has:
//   prepare(args, work, memory)    run by the whole block, before it fetches any activations
//   start(loader, stages)          fetches the first
//   multiply_by(matrix, ...)       sums all the columns, and calls at_chunk before each chunk
//   gain()                         what the sums are then to be multiplied by
template <class Formats, bool SPLIT>
DEVICE void run_gemm(const Product& args) {
  extern __shared__ __align__(1024) char stages[];
  __shared__ int rows[GEMM_TOKENS];
  __shared__ float scales[GEMM_TOKENS];
  __shared__ SplitBarrier landed[2];  // by the slice's parity
  if (threadIdx.x < 2) landed[threadIdx.x].expect(32 * GEMM_WARPS);
  __syncthreads();
  begin_product(args);
  const Work work = find_work(args);
  if (work.empty(args)) return;

  const WarpTile own(args, work);
  const Matrix& matrix = own.matrix;
  prefetch_range(own.weights, min(2, matrix.chunks) * matrix.chunk_bytes);
  Formats formats;
  formats.prepare(args, work, stages);

  const auto input = [&](int token) { return input_row(args, work, work.output_row(min(token, work.count - 1))); };
  const int token = threadIdx.x / 8;
  ActivationLoader loader;
  loader.from = input(token) + 8 * (threadIdx.x % 8), loader.second = input(token + GEMM_TOKENS / 2) - input(token);
  loader.tokens = (work.count - token + GEMM_TOKENS / 2 - 1) / (GEMM_TOKENS / 2);
  loader.slices = (args.segments[work.segment].columns + SLICE_COLUMNS - 1) / SLICE_COLUMNS;
  const int row = work.output_row(min(static_cast<int>(threadIdx.x) / 4, work.count - 1));
  pdl_wait();
  formats.start(loader, shared_address(stages));
  const float scale = args.in.scale(args.in.input_of(row));
  if (threadIdx.x % 4 == 0) rows[threadIdx.x / 4] = row, scales[threadIdx.x / 4] = scale;

  float sums[GEMM_TOKENS / 2] = {};
  SplitTotals carry;
  // With more parts than chunks, each chunk is a part and the others are empty.
  const int parts = min(args.split, matrix.chunks);
  int part = 1, part_end = matrix.first_chunk(1, parts);
  const auto at_chunk = [&](int index) {
    if (!SPLIT || index != part_end) return;
    add_totals(carry.view(stages, GEMM_SHARED_BYTES), sums, own.tokens, part > 1, true);
    part_end = matrix.first_chunk(++part, parts);
  };
  formats.multiply_by(matrix, own.weights, loader, shared_address(stages), landed, own.tokens, sums, at_chunk);
  if (SPLIT) add_totals(carry.view(stages, GEMM_SHARED_BYTES), sums, own.tokens, part > 1, false);
#pragma unroll
  for (float& sum : sums) sum *= formats.gain();
  epilogue(args, work, sums, reinterpret_cast<float*>(stages), rows, scales);
}
