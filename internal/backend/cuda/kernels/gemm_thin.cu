// GEMM of matrices with few columns, such as a rank's part of the experts' last product, or a head's. There a block of gemm or
// of gemv would end soon after it starts. These write only the staged form, from their registers.
#define WEIGHTS_ARE_READ_ONCE
#include "thin.cuh"

EXPORT constexpr int THIN_WARPS = 8;

template <int TOKENS>
DEVICE void run_thin(const Product& args) {
  extern __shared__ __align__(1024) char stages[];
  __shared__ int offsets[TOKENS];  // of the tokens' results, in fours
  begin_product(args);
  if (TOKENS == FEW_TOKENS && is_extra(args)) return write_cache_rows(args);
  const Work work = find_work(args);
  if (args.gated_tiles && blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1) pdl_wait();
  if (work.empty(args)) return;
  const Segment& segment = args.segments[work.segment];
  const Matrix matrix = segment.matrices[0];
  const int slices = (segment.columns + SLICE_COLUMNS - 1) / SLICE_COLUMNS, stage_bytes = 128 * args.capacity, tokens = __shfl_sync(ALL_LANES, work.count, 0);
  // Four warps may multiply together, so those past the last tile do it again.
  const int first_tile = work.first_tile + warp_id(), tiles_left = min(work.first_tile + args.block_tiles, matrix.tiles()) - first_tile;
  const int tile_bytes = matrix.chunks * matrix.chunk_bytes, prefetched = min(tile_bytes, 4 * matrix.chunk_bytes);
  const char* const first_weights = matrix.chunk(work.matrix, first_tile, 0);
  const auto weights = [&](int tile) { return first_weights + min(tile, tiles_left - 1) * tile_bytes; };
  const auto prefetch = [&](int tile) {  // Experts with few tokens have warps enough without it.
    if (tile < tiles_left && (TOKENS > FEW_TOKENS || args.mode == PLAIN)) prefetch_range(weights(tile), prefetched);
  };
  prefetch(0), prefetch(THIN_WARPS);
  __shared__ const bf16* rows[TOKENS];
  if (threadIdx.x < TOKENS) {
    const int row = work.output_row(min(threadIdx.x, tokens - 1));
    offsets[threadIdx.x] = threadIdx.x < tokens ? row * (segment.sink.stride / 4) : -1;
    rows[threadIdx.x] = input_row(args, work, row);
  }
  if (args.gated_tiles) await_tiles(args, segment.columns);
  else __syncthreads(), pdl_wait();
  stage_activations(shared_address(stages), stage_bytes, tokens, slices, [&](int token) { return rows[token]; });
  const int column = first_tile * TILE_ROWS + transposed_column();
  const int valid_tiles = min(tiles_left, (matrix.rows - column + TILE_ROWS - 1) / TILE_ROWS), end = tiles_left + warp_id() % 4;
  uint2* const results = reinterpret_cast<uint2*>(segment.sink.staged + work.head * segment.sink.head_step + column);
  with_format(matrix.type, [&](auto format) {
    ChunkStream<decltype(format)> stream(weights(0));
#pragma unroll 1
    for (int tile = 0; tile < end; tile += THIN_WARPS) {
      float sums[TOKENS / 2] = {};
      prefetch(tile + 2 * THIN_WARPS);
      stream.multiply(sums, weights(tile), weights(tile + THIN_WARPS), shared_address(stages), stage_bytes, slices, tokens);
#pragma unroll
      for (int first = 0; first < TOKENS; first += 8) {
        if (first >= tokens) break;
        const uint2 four = transpose_results(sums + first / 2);
        if (const int offset = offsets[first + lane_id() / 4]; offset >= 0 && tile < valid_tiles) results[offset + tile * (TILE_ROWS / 4)] = four;
      }
    }
  });
}

// A stage has room for `capacity` tokens: 8, or a multiple of 32.
KERNEL_FITTING(2, 32 * THIN_WARPS, gemm_thin, Product) { run_thin<GEMM_TOKENS>(args); }
KERNEL_FITTING(FEW_RESIDENT_WARPS / THIN_WARPS, 32 * THIN_WARPS, gemm_thin_few, Product) { run_thin<FEW_TOKENS>(args); }
