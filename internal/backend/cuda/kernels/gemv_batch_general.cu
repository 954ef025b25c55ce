// GEMV of up to 8 tokens and matrices of few bits, which have fewer bytes than the activations that a batch brings.
//
// So a warp keeps a chunk's activations in its registers, and takes that chunk of several tiles past them. It keeps its sums in shared
// memory, as [part][stream][tile][lane], and the whole block then adds the parts in order.
#define WEIGHTS_ARE_READ_ONCE
#include "formats/general/all.cuh"
#include "product.cuh"

EXPORT constexpr int BATCH_WARPS = 16, BATCH_TILE_BYTES = 512;
static_assert(BATCH_TILE_BYTES == 32 * sizeof(float4));
constexpr int PREFETCHED = 2;  // chunks of a warp. An H100 reaches its power limit on this kernel, so more would slow it.

// A warp's work: some neighbouring chunks of some neighbouring tiles.
struct Share {
  const char* weights;
  const bf16* activations;  // this lane's run of its token's first slice
  float4* sums;             // this lane's of the first tile
  int tiles, tile_bytes, chunks;
  uint4 chunk[CHUNK_COLUMNS / 32];  // of the activations

  DEVICE void load_activations() {
#pragma unroll
    for (int i = 0; i < CHUNK_COLUMNS / 32; i++) chunk[i] = load_early(activations + i / 2 * SLICE_COLUMNS + i % 2 * 8);
    activations += CHUNK_COLUMNS;
  }
};

// The share has its first activations. The block meets once the first weights are on their way. The sums still lack the gain.
template <class Format>
DEVICE void multiply(Share& share, const uint32_t* grid) {
  static_assert(Format::GAIN == 1 / SHRINK);
  constexpr bool SMALL = Format::SLICES * Format::SLICE_WORDS <= 16;  // so that a second chunk fits in the registers
  Cursor cursor(share.weights);
  Weights<Format> even = {}, odd = {};
  if (share.tiles > 0) even.load(cursor);
  barrier_sync(0, blockDim.x);
  if (share.tiles == 0) return;
  const int to_next_chunk = Format::BYTES - (share.tiles - 1) * share.tile_bytes;
  float4* const last_tile = share.sums + 32 * (share.tiles - 1);
  float4* to = share.sums;
  const auto turn = [&](const Weights<Format> weights, Weights<Format>& next) {
    // The last turn loads its own chunk again, which is cheaper than to leave it out.
    cursor.advance(to != last_tile ? share.tile_bytes : share.chunks > 1 ? to_next_chunk : 0);
    if (SMALL) next.load(cursor);
    else Format::load_header(next.header, cursor, true);
    float4 sums = *to;
#pragma unroll
    for (int i = 0; i < Format::SLICES; i++) {
      uint32_t a[16];
      if constexpr (Format::WIDE_GRID) Format::unpack_wide(weights.slices[i], weights.header, i, a, grid);
      else unpack_pairs<Format>(weights.slices[i], weights.header, i, a, grid);
      if (!SMALL) Format::load_slice(next.slices[i], cursor, i, true);
#pragma unroll
      for (int n = 0; n < 4; n++) mma(&sums.x, a + 4 * n, word_of(share.chunk[2 * i + n / 2], n % 2 * 2), word_of(share.chunk[2 * i + n / 2], n % 2 * 2 + 1));
    }
    *to = sums;
    if (to != last_tile) return to += 32, true;
    if (--share.chunks == 0) return false;
    return share.load_activations(), to = share.sums, true;
  };
#pragma unroll 1
  while (SMALL ? turn(even, odd) && turn(odd, even) : turn(even, even)) {}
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

// Run by a warp. Turns a result of mma into four rows of the token lane / 4, by way of a tile's place in shared memory.
DEVICE float4 by_token(float4 sums, float4* place) {
  float* const to = reinterpret_cast<float*>(place) + 2 * (lane_id() % 4) * TILE_ROWS + lane_id() / 4;
  __syncwarp();
  to[0] = sums.x, to[TILE_ROWS] = sums.y, to[8] = sums.z, to[TILE_ROWS + 8] = sums.w;
  __syncwarp();
  return place[lane_id()];
}

// Run by the whole block. Every four lanes have a token's rows of a tile.
DEVICE void write_results(const Product& args, const Work& work, float4* sums, const float* scales) {
  const Segment& segment = args.segments[work.segment];
  const int token = lane_id() / 4, stream_step = 32 * args.block_tiles;
#pragma unroll 1
  for (int tile = warp_id(); tile == warp_id() || tile < args.block_tiles; tile += blockDim.x / 32) {
    const int column = (work.first_tile + tile) * TILE_ROWS + 4 * (lane_id() % 4), valid = tile < args.block_tiles && token < work.count ? segment.rows() - column : 0;
    const Sink::Operands operands = segment.sink.operands(token, column, valid);
    if (tile == warp_id()) barrier_sync(0, blockDim.x);
    if (!__any_sync(ALL_LANES, valid > 0)) return;
    const auto total = [&](int stream) {
      float4* const first = sums + stream * stream_step + 32 * tile;
      float4 sum = {};
#pragma unroll 8
      for (int part = 0; part < args.split; part++) sum = sum + first[(part * stream_step << args.gated) + lane_id()];
      return by_token(sum, first) * (1 / SHRINK) * scales[min(token, work.count - 1)];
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
  const Work work = find_plain_work(args);
  const Matrix* matrices = args.segments[work.segment].matrices;
  const int second_grid = args.gated && matrices[0].type != matrices[1].type ? args.grid_bytes : 0;
  const int loaders = blockDim.x / 64;  // of the grids; the other warps find the norm's scales meanwhile
#pragma unroll 1
  for (int i = 0; warp_id() < loaders && i <= (second_grid > 0); i++) load_grid(matrices[i].type, reinterpret_cast<uint4*>(memory + i * second_grid), 32 * loaders);
  const int lane = lane_id(), warp = warp_id(), shares = small_quotient(blockDim.x / 32, args.split) >> args.gated;
  const int rest = small_quotient(warp, args.split), part = warp - rest * args.split, stream = rest & args.gated, share = rest >> args.gated;
  const Matrix matrix = matrices[stream];
  const int tiles = min(args.block_tiles, matrix.tiles() - work.first_tile), first_tile = small_quotient(tiles * share, shares), first_chunk = matrix.first_chunk(part, args.split);
  Share own = {matrix.chunk(0, work.first_tile + first_tile, first_chunk), input_row(args, work, min(lane / 4, work.count - 1)) + first_chunk * CHUNK_COLUMNS + 16 * (lane % 4)};
  own.tiles = small_quotient(tiles * (share + 1), shares) - first_tile, own.tile_bytes = matrix.chunks * matrix.chunk_bytes;
  own.chunks = matrix.first_chunk(part + 1, args.split) - first_chunk;
  float4* const sums = reinterpret_cast<float4*>(pinned(memory) + second_grid + args.grid_bytes);
  own.sums = sums + (((part << args.gated) + stream) * args.block_tiles + first_tile) * 32 + lane;
#pragma unroll 1
  for (int i = 0; i < own.tiles; i++) {
    if (i < PREFETCHED) prefetch_l2(own.weights + i * own.tile_bytes + min(128 * lane, matrix.chunk_bytes - 1));
    own.sums[32 * i] = {};
  }

  pdl_wait();
  own.load_activations();
#pragma unroll 1
  for (int token = warp - loaders; token >= 0 && token < work.count; token += blockDim.x / 32 - loaders)
    if (const float scale = args.in.scale<32>(token); lane == 0) scales[token] = scale;
  with_general_format(matrix.type, [&](auto format) {
    if constexpr (format.SLICES * SLICE_COLUMNS == CHUNK_COLUMNS) multiply<decltype(format)>(own, reinterpret_cast<const uint32_t*>(memory + stream * second_grid));
  });
  write_results(args, work, sums, scales);
}
