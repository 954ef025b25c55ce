// Tiles of 32 rows of the cache in shared memory, and how a block of 256 threads fills them.
#pragma once

#include "latent.cuh"

EXPORT constexpr int TILE_KEYS = 32;
constexpr int PANEL_BYTES = TILE_KEYS * 128;  // a tile is panels of 64 columns

// Starts copying a row of COLUMNS values to panels that are STEP bytes apart, or zeros unless it is real. Each 8 threads give one of the
// rows from `first` on. Unless the row is whole, its last panel is zeros too.
template <int COLUMNS, int STEP = PANEL_BYTES>
DEVICE void fetch_rows(uint32_t tile, int first, const char* row, bool real, bool whole = true) {
  const char* piece = row + 16 * (threadIdx.x % 8);
#pragma unroll
  for (int panel = 0; panel < COLUMNS / 64; panel++)
    copy_or_clear_async(tile + panel * STEP + swizzled(first + threadIdx.x / 8, threadIdx.x % 8), piece + 128 * panel, real && (whole || panel < COLUMNS / 64 - 1));
}

// As that for a whole tile, in one group of copies.
template <int COLUMNS>
DEVICE void fetch_tile(uint32_t tile, const char* row, bool real, bool whole = true) { fetch_rows<COLUMNS>(tile, 0, row, real, whole), commit_copies(); }

// As fetch_tile, for rows of the fp8 cache. They land as they are, each thread's pieces apart, for expand_fp8.
DEVICE void fetch_fp8(uint32_t landing, const char* row, bool real) {
#pragma unroll
  for (int i = 0; i < 6; i++)  // 4 pieces of codes, one of the rotated key, and the scales
    copy_or_clear_async(landing + 16 * (256 * i + threadIdx.x), row + 128 * i + (i < 5 ? 16 * (threadIdx.x % 8) : 0), real);
  commit_copies();
}

// Turns 16 codes into two pieces of bfloat16.
DEVICE void expand_codes(uint4 codes, uint32_t scale, uint4* first, uint4* second) {
  // A code's exponent and mantissa, moved to the low end of a bfloat16's, are its value over 2^120.
  const auto pair = [&](uint32_t word, bool upper) {
    const uint32_t spread = __byte_perm(word, 0, upper ? 0x3424 : 0x1404);
    return fma_pair(insert_bits(spread >> 4, 0x07f007f0, spread & 0x80008000), scale, 0x80008000);
  };
  *first = {pair(codes.x, false), pair(codes.x, true), pair(codes.y, false), pair(codes.y, true)};
  *second = {pair(codes.z, false), pair(codes.z, true), pair(codes.w, false), pair(codes.w, true)};
}

DEVICE void expand_fp8(char* tile, const char* landing) {
  const uint4* mine = reinterpret_cast<const uint4*>(landing) + threadIdx.x;
  const auto piece = [&](int index) { return reinterpret_cast<uint4*>(tile + index / 8 * PANEL_BYTES + swizzled(threadIdx.x / 8, index % 8)); };
#pragma unroll 1
  for (int i = 0; i < 4; i++) {
    const int first = 16 * i + 2 * (threadIdx.x % 8);
    expand_codes(mine[256 * i], reinterpret_cast<const uint32_t*>(mine + 256 * 5)[i], piece(first), piece(first + 1));
  }
  *piece(LATENT / 8 + threadIdx.x % 8) = mine[256 * 4];
}

// Moves an address in a tile on by runs of 16 columns. Within a panel, the move must need no carry.
DEVICE uint32_t after_runs(uint32_t at, int runs) { return (at ^ 32 * (runs % 4)) + runs / 4 * PANEL_BYTES; }

// Adds a tile's values from a column on, by mma.
template <int N>
DEVICE void add_values_by_mma(float (&sums)[N], const uint32_t* weights, uint32_t tile, int first) {
  const uint32_t at = tile + first / 64 * PANEL_BYTES + swizzled(lane_id() % 16, first % 64 / 8 + lane_id() / 16);
#pragma unroll
  for (int i = 0; i < N / 4; i++) {
    const int run = i % (N / 8), keys = i / (N / 8);
    uint32_t b[4];
    load_fragments_transposed(b, after_runs(at, run) + keys * 16 * 128);
    mma(sums + 8 * run, weights + 4 * keys, b[0], b[1]);
    mma(sums + 8 * run + 4, weights + 4 * keys, b[2], b[3]);
  }
}

constexpr int SHARE = 2;  // the parts that attention.cu sums a score in
