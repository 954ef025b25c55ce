// GEMV of 3 to 8 tokens and matrices of few bits, which have fewer bytes than the activations that they meet.
//
// So a warp keeps a chunk's activations in its registers, and takes that chunk of several tiles past them. It keeps its sums in shared
// memory, as [part][stream][tile][token][row], and the whole block then adds the parts in order.
#define WEIGHTS_ARE_READ_ONCE
#include "formats/general/all.cuh"
#include "product.cuh"

EXPORT constexpr int BATCH_WARPS = 16, BATCH_TILE_BYTES = 640;
constexpr int TOKEN_PITCH = TILE_ROWS + 4, TILE_PITCH = BATCH_TILE_BYTES / 4;  // in sums; the first spreads a warp's over all banks
static_assert(TILE_PITCH == 8 * TOKEN_PITCH);

// A warp's work: some neighbouring chunks of some neighbouring tiles.
struct Share {
  const char* weights;
  const bf16* activations;  // this lane's run of its token's first slice
  int tiles, tile_bytes, chunks;
};

template <class Format>
DEVICE void multiply(const Share& share, float* tile_sums, const uint32_t* grid) {
  constexpr bool SMALL = Format::SLICES * Format::SLICE_WORDS <= 16;  // so that a second chunk fits in the registers
  Cursor cursor(share.weights);
  Weights<Format> next = {};
  next.load(cursor);
  const char* upcoming = share.weights + Format::BYTES + min(128 * lane_id(), Format::BYTES - 1);  // the tile's next chunk
#pragma unroll 1
  for (int chunk = 0; chunk < share.chunks; chunk++) {
    // The last turn loads its own chunk again, which is cheaper than to leave it out.
    const bool last = chunk == share.chunks - 1;
    const int to_next_chunk = last ? 0 : Format::BYTES - (share.tiles - 1) * share.tile_bytes;
    const float gain = last ? Format::GAIN : 1;
    uint4 b[2 * Format::SLICES];
#pragma unroll
    for (int i = 0; i < 2 * Format::SLICES; i++) b[i] = load_early(share.activations + chunk * CHUNK_COLUMNS + i / 2 * SLICE_COLUMNS + i % 2 * 8);
#pragma unroll 1
    for (float *to = tile_sums, *end = to + (share.tiles - 1) * TILE_PITCH; to <= end; to += TILE_PITCH) {
      const auto place = [&](int i) -> float& { return to[i % 2 * TOKEN_PITCH + i / 2 * 8]; };
      const Weights<Format> weights = next;
      const int step = to < end ? share.tile_bytes : to_next_chunk;
      if (!last) prefetch_l2(upcoming);
      cursor.advance(step), upcoming += step;
      if (SMALL) next.load(cursor);
      else Format::load_header(next.header, cursor, true);
      float sums[4];
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] = chunk > 0 ? place(i) : 0;
#pragma unroll
      for (int i = 0; i < Format::SLICES; i++) {
        uint32_t a[16];
        if constexpr (Format::WIDE_GRID) Format::unpack_wide(weights.slices[i], weights.header, i, a, grid);
        else unpack_pairs<Format>(weights.slices[i], weights.header, i, a, grid);
        if (!SMALL) Format::load_slice(next.slices[i], cursor, i, true);
#pragma unroll
        for (int half = 0; half < 2; half++) mma(sums, a + 8 * half, b[2 * i + half].x, b[2 * i + half].y), mma(sums, a + 8 * half + 4, b[2 * i + half].z, b[2 * i + half].w);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) place(i) = sums[i] * gain;
    }
  }
}

// Run by the block's first so many threads.
DEVICE void load_grid(int type, uint4* to, int threads) {
  const GridRange range = grid_range(type);
  bool wide;
  with_general_format(type, [&](auto format) { wide = format.WIDE_GRID; });
  if (wide) return widen_grid(GRIDS + range.first, range.words, to, threads);
#pragma unroll 1
  for (int i = threadIdx.x; 4 * i < range.words; i += threads) to[i] = reinterpret_cast<const uint4*>(GRIDS + range.first)[i];
}

// Run by the whole block. Every four lanes have a token's rows of a tile.
DEVICE void write_results(const Product& args, const Work& work, const float* sums, const float* scales) {
  const Segment& segment = args.segments[work.segment];
  const int token = lane_id() / 4, stream_step = args.block_tiles * TILE_PITCH;
#pragma unroll 1
  for (int tile = warp_id(); tile == warp_id() || tile < args.block_tiles; tile += blockDim.x / 32) {
    const int column = (work.first_tile + tile) * TILE_ROWS + 4 * (lane_id() % 4), valid = tile < args.block_tiles && token < work.count ? segment.rows() - column : 0;
    const Sink::Operands operands = segment.sink.operands(token, column, valid);
    if (tile == warp_id()) barrier_sync(0, blockDim.x);
    const auto total = [&](int stream) {
      const float* from = sums + stream * stream_step + tile * TILE_PITCH + token * TOKEN_PITCH + 4 * (lane_id() % 4);
      float4 sum = {};
#pragma unroll 4
      for (int part = 0; part < (valid > 0 ? args.split : 0); part++) sum = sum + *reinterpret_cast<const float4*>(from + (part * stream_step << args.gated));
      return sum * scales[token];
    };
    segment.sink.write(token, column, args.gated ? gate(total(0), total(1), segment.clamp) : total(0), valid, operands);
  }
}

// The warps are numbered by share of the tiles, then by stream, then by part. All chunks have CHUNK_COLUMNS. The shared memory has a
// grid for each type of the block's, and then the sums.
KERNEL(32 * BATCH_WARPS, gemv_batch_general, Product) {
  extern __shared__ __align__(128) char memory[];
  __shared__ float scales[8];
  pdl_launch_dependents();
  const Work work = find_work(args);
  const Matrix* matrices = args.segments[work.segment].matrices;
  const int lane = lane_id(), warp = warp_id(), shares = small_quotient(blockDim.x / 32, args.split) >> args.gated;
  const int rest = small_quotient(warp, args.split), part = warp - rest * args.split, stream = rest & args.gated, share = rest >> args.gated;
  const Matrix matrix = matrices[stream];
  const int tiles = min(args.block_tiles, matrix.tiles() - work.first_tile), first_tile = small_quotient(tiles * share, shares), first_chunk = matrix.first_chunk(part, args.split);
  Share own = {matrix.chunk(0, work.first_tile + first_tile, first_chunk), input_row(args, work, min(lane / 4, work.count - 1)) + first_chunk * CHUNK_COLUMNS + 16 * (lane % 4)};
  own.tiles = small_quotient(tiles * (share + 1), shares) - first_tile, own.tile_bytes = matrix.chunks * matrix.chunk_bytes;
  own.chunks = own.tiles > 0 ? matrix.first_chunk(part + 1, args.split) - first_chunk : 0;
#pragma unroll 1
  for (int i = 0; i < own.tiles; i++) prefetch_l2(own.weights + i * own.tile_bytes + min(128 * lane, matrix.chunk_bytes - 1));

  const int second_grid = args.gated && matrices[0].type != matrices[1].type ? args.grid_bytes : 0;
  const int loaders = blockDim.x / 64;  // of the grids; the other warps find the norm's scales meanwhile
#pragma unroll 1
  for (int i = 0; warp < loaders && i <= (second_grid > 0); i++) load_grid(matrices[i].type, reinterpret_cast<uint4*>(memory + i * second_grid), 32 * loaders);
  pdl_wait();
#pragma unroll 1
  for (int token = warp - loaders; token >= 0 && token < work.count; token += blockDim.x / 32 - loaders)
    if (const float scale = args.in.scale<32>(token); lane == 0) scales[token] = scale;
  __syncthreads();
  float* const sums = reinterpret_cast<float*>(memory + second_grid + args.grid_bytes);
  float* const own_sums = sums + (((part << args.gated) + stream) * args.block_tiles + first_tile) * TILE_PITCH + 2 * (lane % 4) * TOKEN_PITCH + lane / 4;
  with_general_format(matrix.type, [&](auto format) {
    if constexpr (format.SLICES * SLICE_COLUMNS == CHUNK_COLUMNS)
      if (own.tiles > 0) multiply<decltype(format)>(own, own_sums, reinterpret_cast<const uint32_t*>(memory + stream * second_grid));
  });
  write_results(args, work, sums, scales);
}
