// How a warp brings a job through its own buffer in shared memory, as many runs of CHUNK_COLUMNS at a time as fit.
#pragma once

#include "product.cuh"
#include "wgmma.cuh"

constexpr int RUN_BYTES = 2 * CHUNK_COLUMNS;  // of a token's activations

// Some columns of a few tiles, for up to 8 tokens.
struct Job {
  const char* weights;
  int64_t tile_step;
  const bf16* rows;
  uint32_t tokens;  // a bit for each row that is read
  int stride, type, tiles;
  int run_bytes, runs;  // of a tile
};

// The buffer has each token's swizzled row, and then each tile's weights.
struct JobStream {
  char* buffer;
  SplitBarrier& landed;
  int flight_bytes, buffer_bytes, phase = 0;
  Job job;   // what is left, with what the buffer has
  int runs, tiles;  // that the buffer has; only a job of one run can have more tiles than fit

  DEVICE int count() const { return __popc(job.tokens); }
  DEVICE const char* weights(int tile) const { return buffer + runs * (count() * RUN_BYTES + tile * job.run_bytes); }

  // Where this lane's row of an operand starts.
  DEVICE uint32_t fragments() const {
    const int token = lane_id() % 8 < count() ? lane_id() % 8 : 0;
    return shared_address(buffer) + token * runs * RUN_BYTES + 16 * (lane_id() / 8 ^ token);
  }

  DEVICE void fetch_weights() {
    runs = min(job.runs, max(small_quotient(flight_bytes, count() * RUN_BYTES + job.tiles * job.run_bytes), 1));
    tiles = job.tiles;
#pragma unroll 1
    while (count() * RUN_BYTES + tiles * job.run_bytes > buffer_bytes) tiles--;
    const int copies = job.tile_step == job.run_bytes ? 1 : tiles, bytes = (copies == 1 ? tiles : 1) * runs * job.run_bytes;
    __syncwarp();
#if HAS_WGMMA  // See chain_loader.cuh.
    if (lane_id() == 0) landed.arrive_expecting(copies * bytes);
#endif
#pragma unroll 1
    for (int tile = 0; tile < copies; tile++) {
      const uint32_t to = shared_address(weights(tile));
      const char* const from = job.weights + tile * job.tile_step;
#if HAS_WGMMA
      if (lane_id() == 0) landed.copy_weights(to, from, bytes);
#else
#pragma unroll 4
      for (int at = 16 * lane_id(); at < bytes; at += 512) copy_async<false>(to + at, from + at, true);
#endif
    }
  }

  DEVICE void fetch_activations() const {
    uint32_t to = shared_address(buffer);
#pragma unroll 1
    for (uint32_t left = job.tokens, token = 0; left != 0; left &= left - 1, token++) {
      const bf16* from = job.rows + (__ffs(left) - 1) * job.stride + 8 * lane_id();
#pragma unroll 1
      for (int run = 0; run < runs; run++, to += RUN_BYTES, from += CHUNK_COLUMNS) copy_async<false>(to + 16 * (lane_id() ^ token), from, true);
    }
    commit_copies();
  }

  DEVICE void await() {
    await_copies<0>();
    if (HAS_WGMMA) landed.await_together(phase++ & 1);
    __syncwarp();
  }

  // Says whether the job has more.
  DEVICE bool advance() {
    if (tiles < job.tiles) return job.weights += tiles * job.tile_step, job.tiles -= tiles, true;
    job.weights += runs * job.run_bytes, job.rows += runs * CHUNK_COLUMNS;
    return (job.runs -= runs) > 0;
  }

  // Adds the products of some tiles in the buffer to their sums, and returns the gain that those still need.
  template <int TILES, bool TWO_CHAINS = false>
  DEVICE float multiply(float (&sums)[TILES][4], int first_tile) const {
    const char* chunk = weights(first_tile);
    const int step = runs * job.run_bytes;
    uint32_t at = fragments();
    float gain, second[4] = {};  // of a lone tile, whose products would each wait for the last
    with_format(job.type, [&](auto format) {
      using Format = decltype(format);
#pragma unroll 1
      for (const char* end = chunk + step; chunk < end; chunk += Format::BYTES, at += 128 * Format::SLICES) {
        typename Format::Scales scales[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
          typename Format::Header header;
          Format::load_header(header, SharedBytes{chunk + tile * step}, true);
          scales[tile] = Format::decode_scales(header);
        }
#pragma unroll
        for (int i = 0; i < Format::SLICES; i++) {
          uint32_t a[16], b[8];
          load_fragments(b, at + 128 * i), load_fragments(b + 4, (at ^ 64) + 128 * i);
#pragma unroll
          for (int tile = 0; tile < TILES; tile++) {
            typename Format::Slice slice;
            Format::load_slice(slice, SharedBytes{chunk + tile * step}, i, true);
            Format::unpack(slice, scales[tile], i, a);
#pragma unroll
            for (int n = 0; n < 4; n++) mma(TWO_CHAINS && n % 2 ? second : sums[tile], a + 4 * n, b[2 * n], b[2 * n + 1]);
          }
        }
      }
      gain = Format::GAIN;
    });
#pragma unroll
    for (int i = 0; TWO_CHAINS && i < 4; i++) sums[0][i] += second[i];
    return gain;
  }
};
