// The product of a token with matrices of floats that have too few tiles for the multiprocessors, such as a router. It writes only values.
//
// A block takes only the two rows of a tile that one lane of `gemv` has. Every four lanes have a chunk of their own, and the same columns of
// the token as their column of the other operand, so their sums are on the diagonal of the product. The last warp writes the results.
#define WEIGHTS_ARE_READ_ONCE
#include "product.cuh"

EXPORT constexpr int NARROW_TILE_BLOCKS = 8;
EXPORT constexpr int NARROW_WORKERS = 15, NARROW_WORKER_CHUNKS = 16;  // the most of a block; those of a worker, at a time

// Returns a worker's sums of two rows.
DEVICE float2 multiply_rows(const Matrix& matrix, int tile, int row, const bf16* token) {
  constexpr int HELD = NARROW_WORKER_CHUNKS / 8;
  const int lane = lane_id(), step = (blockDim.x - 32) / 4;
  const char* weights = matrix.chunk(0, tile, 0) + 16 * (4 * row + lane % 4);
  const uint32_t* activations = reinterpret_cast<const uint32_t*>(token) + lane % 4;
  float products[4] = {};
#pragma unroll 1
  for (int first = 8 * warp_id(); first < matrix.chunks; first += HELD * step) {
    const auto chunk = [&](int i) { return first + i * step + lane / 4; };
    uint4 a[4 * HELD] = {};
    uint32_t b[8 * HELD];
#pragma unroll
    for (int i = 0; i < 4 * HELD; i++) load_weights(a[i], weights + chunk(i / 4) * Unscaled::BYTES + 512 * (i % 4), chunk(i / 4) < matrix.chunks);
    pdl_wait();
#pragma unroll
    for (int i = 0; i < 8 * HELD; i++) b[i] = chunk(i / 8) < matrix.chunks ? activations[chunk(i / 8) * (SLICE_COLUMNS / 2) + 4 * (i % 8)] : 0;
#pragma unroll
    for (int i = 0; i < 4 * HELD; i++) mma(products, &a[i].x, b[2 * i], b[2 * i + 1]);
  }
  const auto diagonal = [&](const float* two) { return warp_sum(lane % 4 != lane / 8 ? 0 : lane / 4 % 2 ? two[1] : two[0]); };
  return {diagonal(products), diagonal(products + 2)};
}

// Grid: the blocks of all segments.
KERNEL_WITHIN(72, gemv_narrow, Product) {
  __shared__ float2 sums[NARROW_WORKERS];
  pdl_launch_dependents();
  const int index = args.segment_at(blockIdx.x), block = blockIdx.x - args.first_blocks[index], tile = block / NARROW_TILE_BLOCKS, row = block % NARROW_TILE_BLOCKS;
  const Segment& segment = args.segments[index];
  const int lane = lane_id(), workers = blockDim.x / 32 - 1, column = tile * TILE_ROWS + row + 8 * lane;
  if (warp_id() < workers) {
    const float2 own = multiply_rows(segment.matrices[0], tile, row, args.in.staged);
    if (lane == 0) sums[threadIdx.x / 32] = own;
    return barrier_sync(1, blockDim.x);
  }
  float* const to = lane < 2 && column < segment.rows() ? segment.sink.values + column : nullptr;
  pdl_wait();
  const float scale = args.in.scale<32>(0);
  barrier_sync(1, blockDim.x);
  const float2 mine = lane < workers ? sums[lane] : float2{};
  const float first = warp_sum<16>(mine.x), second = warp_sum<16>(mine.y);
  if (to) *to = (lane ? second : first) * scale;
}
