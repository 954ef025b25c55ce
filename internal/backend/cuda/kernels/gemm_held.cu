// The plain product of up to 32 tokens by a matrix so small that the registers hold it unpacked. That is done while the last kernel still
// runs, which leaves little but the tensor cores' work for after it. It writes only the staged form.
#define WEIGHTS_ARE_READ_ONCE
#include "product.cuh"
#include "unpacked_tile.cuh"

EXPORT constexpr int HELD_TOKENS = 32, HELD_WARPS = 12;  // at most
EXPORT constexpr int HELD_RUN_BYTES = 2 * HELD_TOKENS * 4 * SLICE_COLUMNS, HELD_WARP_BYTES = 4 * HELD_TOKENS * TILE_ROWS;  // of shared memory
constexpr int SLICE_BYTES = HELD_RUN_BYTES / 4, GROUPS = HELD_TOKENS / 8;

// Grid: one, the blocks of a matrix, heads. A warp has a run of CHUNK_COLUMNS of a tile, and the warps are numbered by tile.
KERNEL_WITHIN(112, gemm_held, Product) {
  extern __shared__ __align__(128) char memory[];  // for each slice, a swizzled row of each token; then each warp's sums
  __shared__ __align__(8) float scales[HELD_TOKENS];
  static_assert(112 * 32 * HELD_WARPS <= 65536, "a block has its registers");
  if (is_extra(args)) return pdl_launch_dependents(), write_cache_rows(args);
  const Segment& segment = args.segments[0];
  const Matrix matrix = segment.matrices[0];
  const int lane = lane_id(), warp = warp_id(), runs = args.split, own_tile = small_quotient(warp, runs), run = warp - own_tile * runs;
  const int tile = blockIdx.y * args.block_tiles + own_tile, slices = (segment.columns - run * CHUNK_COLUMNS + SLICE_COLUMNS - 1) / SLICE_COLUMNS;
  const UnpackedTile<4> weights(matrix.type, matrix.chunk(blockIdx.z, min(tile, matrix.tiles() - 1), run * small_quotient(4, slices_of(matrix.type))), slices);
  const uint32_t stages = shared_address(pinned(memory)) + run * HELD_RUN_BYTES;
  const bf16* from = kept(args.in.staged + 8 * own_tile * args.in.stride + blockIdx.z * args.in.head_step + run * CHUNK_COLUMNS + 8 * lane);
  const int column = tile * TILE_ROWS + transposed_column();
  bf16* const to = kept(segment.sink.staged + lane / 4 * segment.sink.stride + blockIdx.z * segment.sink.head_step + column);
  float4* const tile_sums = reinterpret_cast<float4*>(pinned(memory) + runs * HELD_RUN_BYTES + (warp - run) * HELD_WARP_BYTES) + lane;
  if (!args.in.squares && warp == 0) scales[lane] = 1;
  pdl_wait(), pdl_launch_dependents();  // The next kernel's start would delay the loads above.
#pragma unroll 1
  for (int first = 8 * own_tile; first < args.tokens; first += 8 * args.block_tiles, from += 8 * args.block_tiles * args.in.stride) {
    const int count = lane / 8 < slices ? args.tokens - first : 0;
#pragma unroll
    for (int i = 0; i < 8; i++) copy_async<false>(stages + lane / 8 * SLICE_BYTES + 128 * first + swizzled(i, lane % 8), from + row_offset(i, args.in.stride), i < count);
  }
  commit_copies();
#pragma unroll 1
  for (int first = 8 * warp; args.in.squares && first < args.tokens; first += blockDim.x / 4) {
    const float scale = args.in.scale(min(first + lane / 4, args.tokens - 1));
    if (lane % 4 == 0) scales[first + lane / 4] = scale;
  }
  await_copies<0>();
  __syncthreads();

  float sums[GROUPS][4] = {};
#pragma unroll
  for (int half = 0; half < 8; half++) {
    if (half / 2 >= slices) break;
    uint32_t b[GROUPS][4];
#pragma unroll
    for (int n = 0; n < GROUPS; n++) load_fragments(b[n], stages + half / 2 * SLICE_BYTES + swizzled(8 * n + lane % 8, half % 2 * 4 + lane / 8));
#pragma unroll
    for (int n = 0; n < 2 * GROUPS; n++) mma(sums[n % GROUPS], weights.slices[half / 2] + half % 2 * 8 + n / GROUPS * 4, b[n % GROUPS][n / GROUPS * 2], b[n % GROUPS][n / GROUPS * 2 + 1]);
  }
#pragma unroll
  for (int n = 0; n < GROUPS; n++) tile_sums[32 * (run * GROUPS + n)] = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
  __syncthreads();
#pragma unroll 1
  for (int group = run; 8 * group < args.tokens; group += runs) {
    const float2 scale = reinterpret_cast<const float2*>(scales)[4 * group + lane % 4];
    float4 sum = tile_sums[32 * group];
#pragma unroll 1
    for (int i = 1; i < runs; i++) sum = sum + tile_sums[32 * (i * GROUPS + group)];
    sum = sum * weights.gain * float4{scale.x, scale.y, scale.x, scale.y};
    store_if(reinterpret_cast<uint2*>(to + 8 * group * segment.sink.stride), transpose_results(&sum.x), 8 * group + lane / 4 < args.tokens && column < matrix.rows);
  }
}
