// The product for few tokens, bound by memory and by latency.
//
// Each worker warp streams part of one tile of weights through its registers into the tensor cores, against up to
// 8 tokens, and meets no barrier until it is done. The block's last warp is a clerk: it routes, computes the norms'
// scales and warms the cache for the final writes, so that the workers wait for none of that.
#include "product.cuh"

constexpr int RUN = 8;   // tokens in a block: the width of one mma
constexpr int RING = 4;  // slices of activations that a warp keeps in flight

// Feeds a warp its tokens' activations, a slice at a time, through a ring in shared memory.
struct Feed {
  const bf16* from;  // this lane's piece of one token's row
  int second;        // the distance to the same piece of the token four further on
  int tokens;        // how many of the two are there
  uint32_t write_at, read_at, slot_bytes;

  DEVICE void fetch(int slot, int slice, bool wanted) const {
    const bf16* piece = from + slice * SLICE_COLUMNS;
    copy_async<true>(write_at + slot * slot_bytes, piece, wanted && tokens > 0);
    copy_async<true>((write_at ^ 64) + 4 * 128 + slot * slot_bytes, piece + second, wanted && tokens > 1);
    commit_copies();
  }

  DEVICE void read(int slot, int half, uint32_t (&b)[4]) const { load_fragments(b, (read_at ^ 64 * half) + slot * slot_bytes); }
};

// As soon as a slice is unpacked its registers are refilled from the next chunk, so a chunk is always in flight.
template <class Format>
DEVICE void multiply(const char* chunk, int chunks, Feed feed, int first_chunk, float (&sums)[4]) {
  constexpr int SLICES = Format::SLICES;
  typename Format::Header header = {};
  typename Format::Slice slices[SLICES] = {};
  Format::load_header(header, chunk, true);
#pragma unroll
  for (int i = 0; i < SLICES; i++) Format::load_slice(slices[i], chunk, i, true);
  feed.from += first_chunk * SLICES * SLICE_COLUMNS;
  await_inputs();
#pragma unroll
  for (int i = 0; i < RING; i++) feed.fetch(i, i, i < chunks * SLICES);
#pragma unroll 1
  for (int done = 0; done < chunks; done++) {
    const bool more = done + 1 < chunks;
    const typename Format::Scales scales = Format::decode_scales(header);
    chunk += Format::BYTES;
    Format::load_header(header, chunk, more);
#pragma unroll
    for (int i = 0; i < SLICES; i++) {
      const int slot = (done * SLICES + i) % RING;
      uint32_t a[16];
      Format::unpack(slices[i], scales, i, a);
      Format::load_slice(slices[i], chunk, i, more);
      await_copies<RING - 1>();
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; half++) {
        uint32_t b[4];
        feed.read(slot, half, b);
        mma(sums, a + 8 * half, b[0], b[1]);
        mma(sums, a + 8 * half + 4, b[2], b[3]);
      }
      __syncwarp();
      feed.fetch(slot, i + RING, done + RING / SLICES < chunks);
    }
    feed.from += SLICES * SLICE_COLUMNS;
  }
}

// Multiplies one part of one tile, and leaves the sums as [token][row] at the start of the warp's ring.
DEVICE void work_on_tile(const Product& args, const Work& work, const Matrix& matrix, int tile, int part, float weight, char* ring) {
  const int lane = lane_id();
  const int first_chunk = matrix.chunks * part / args.split, chunks = matrix.chunks * (part + 1) / args.split - first_chunk;
  float sums[4] = {};
  if (tile < matrix.tiles() && chunks > 0) {
    const char* weights = matrix.chunk(work.matrix, tile, first_chunk);
    prefetch_range(weights + matrix.chunk_bytes, min((chunks - 1) * matrix.chunk_bytes, args.prefetch));

    Feed feed;
    feed.write_at = shared_address(ring) + swizzled(lane / 8, lane % 8), feed.slot_bytes = args.capacity * 128;
    feed.read_at = shared_address(ring) + swizzled(lane % 8 < work.count ? lane % 8 : 0, lane / 8);
    const auto row = [&](int token) { return input_row(args, work, work.output_row(min(token, work.count - 1))); };
    feed.from = row(lane / 8) + 8 * (lane % 8), feed.second = row(lane / 8 + 4) - row(lane / 8);
    feed.tokens = (work.count - lane / 8 + 3) / 4;
    with_format(matrix.type, [&](auto format) { multiply<decltype(format)>(weights, chunks, feed, first_chunk, sums); });
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int token = 2 * (lane % 4) + i % 2, row = lane / 4 + 8 * (i / 2);
    if (token < work.count) reinterpret_cast<float*>(ring)[token * TILE_ROWS + row] = sums[i] * weight;
  }
}

DEVICE void clerk(const Product& args, const Work& work, float* scales) {
  const Sink& sink = work.segment->sink;
  const int lane = lane_id(), column = work.first_tile * TILE_ROWS + 8 * (lane % 4);
  const bool mine = 8 * (lane % 4) < args.block_tiles * TILE_ROWS && column < work.segment->matrix.rows;
  if (sink.norm && mine) prefetch_l1(sink.norm + column);
  await_inputs();
  const int row = work.output_row(min(lane / 4, work.count - 1));
  if (sink.add && mine) prefetch_l1(sink.values + static_cast<size_t>(row) * sink.stride + column);
  const float scale = work.count == 1 ? args.in.scale<32>(row / args.in.slots) : args.in.scale<4>(row / args.in.slots);
  if (lane % 4 == 0) scales[lane / 4] = scale;
}

// Adds up the workers' sums and writes the results, four rows for each thread.
DEVICE void finish(const Product& args, const Work& work, int parts, const char* rings, int ring_bytes, const float* scales) {
  const Sink& sink = work.segment->sink;
  const int total = args.block_tiles * work.count * 4;
  for (int first = warp_id() * 32; first < total; first += blockDim.x) {
    const int i = first + lane_id(), quarter = i % 4, token = i / 4 % work.count, local = i / 4 / work.count;
    const int tile = work.first_tile + local, column = tile * TILE_ROWS + 4 * quarter;
    const bool mine = i < total && tile < work.segment->matrix.tiles();
    const int row = work.output_row(token);
    float squares = 0;
    if (mine) {
      const auto sum = [&](int first_warp) {
        float4 v = {};
#pragma unroll 4
        for (int warp = first_warp; warp < first_warp + parts; warp++)
          v = v + reinterpret_cast<const float4*>(rings + warp * ring_bytes)[4 * token + quarter];
        return v * scales[token];
      };
      const float4 v = args.gated ? gate(sum(2 * local * parts), sum((2 * local + 1) * parts)) : sum(local * parts);
      squares = sink.write(row, work.head * sink.head_step + column, v, work.segment->matrix.rows - column);
    }
    squares = warp_sum<4>(squares);
    if (mine && quarter == 0) sink.write_squares(row, tile, squares);
  }
}

KERNEL(768, thin_product, Product) {
  extern __shared__ __align__(128) char rings[];
  __shared__ float scales[RUN];
  __shared__ Routed routing[32];
  const int warp = warp_id(), workers = blockDim.x / 32 - 1, ring_bytes = RING * args.capacity * 128;
  const bool routes = args.mode == BY_SLOT || args.mode == SUMMED;
  if (routes && warp == workers)
    for (int i = 8 * lane_id(); i < args.router.experts; i += 8 * 32) prefetch_l1(args.router.bias + i);
  begin_product(args);

  if (args.latent.tokens && blockIdx.z == gridDim.z - 1) {
    for (int token = blockIdx.x * RUN + blockIdx.y; token < min((blockIdx.x + 1) * RUN, args.tokens); token += gridDim.y)
      write_latent_rows(args.latent, token);
    return;
  }

  Work work = {};
  if (routes) {
    if (warp == workers) routing[lane_id()] = choose_experts(args.router, args.mode == SUMMED ? blockIdx.y : blockIdx.y / args.slots);
    __syncthreads();
    work.set_expert(args, args.mode == SUMMED ? 0 : routing[blockIdx.y % args.slots].expert);
    work.first_tile = blockIdx.x * args.block_tiles, work.first = blockIdx.y, work.count = 1;
  } else {
    work = find_work(args, RUN);
  }
  if (work.empty()) return;

  if (warp == workers) {
    clerk(args, work, scales);
  } else {
    // Workers are numbered by tile, then by gate and up or by slot, then by part.
    const int part = warp % args.split, stream = warp / args.split;
    Work mine = work;
    int tile = work.first_tile + (args.gated ? stream / 2 : stream);
    float weight = 1;
    if (args.mode == SUMMED) {
      mine.set_expert(args, routing[stream].expert);
      mine.first = blockIdx.y * args.slots + stream;
      tile = work.first_tile, weight = routing[stream].weight;
    }
    const Matrix& matrix = args.gated && stream % 2 ? mine.segment->up : mine.segment->matrix;
    work_on_tile(args, mine, matrix, tile, part, weight, rings + warp * ring_bytes);
  }
  __syncthreads();
  finish(args, work, args.mode == SUMMED ? workers : args.split, rings, ring_bytes, scales);
}
