// How a warp brings one panel of a tile of latents to shared memory.
#pragma once

#include <limits.h>

#include "attention.cuh"

constexpr int VALUE_PANELS = LATENT / 64;

// A warp's columns of the cache's rows. Lane i gives the row of key i, or -1 for zeros.
struct Panel {
  const char* first;  // in row 0; null for a rotated key that there is not
  const char* own;    // the piece there that this lane copies, or null
  uint32_t row_bytes;
  int index;
  bool packed;        // It has codes of fp8, which land in the first four pieces of their row, and the scales in the fifth.

  DEVICE Panel(const Attention& args, int index) : row_bytes(args.row_bytes), index(index), packed(args.fp8 && index < VALUE_PANELS) {
    const int offset = (args.fp8 ? 64 : 128) * index, piece = lane_id() % 8;
    first = offset < row_bytes ? args.cache + offset : nullptr;
    own = !first || (packed && piece > 4) ? nullptr : packed && piece == 4 ? args.cache + FP8_SCALES_AT : first + 16 * piece;
  }

  DEVICE void prefetch(int row) const {
    if (row >= 0 && first) prefetch_l2(first + row_offset(row, row_bytes));
  }

  DEVICE void fetch(uint32_t to, int row, const char* any) const {
    const char* const from = kept(own ? own : any);
    const int least = own ? 0 : INT_MAX;
    const uint32_t at = to + swizzled(lane_id() / 8 * 8, lane_id() % 8);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int its_row = __shfl_sync(ALL_LANES, row, i, 8);
      copy_or_clear_async((at ^ 16 * i) + 128 * i, from + row_offset(max(its_row, 0), row_bytes), its_row >= least);
    }
    commit_copies();
  }

  // Follows the landing of a fetch.
  DEVICE void expand(char* panel) const {
    __syncwarp();
    if (!packed) return;
    const auto piece = [&](int i) { return reinterpret_cast<uint4*>(panel + swizzled(lane_id(), i)); };
    const uint32_t scale = reinterpret_cast<const uint32_t*>(piece(4))[index / 2];
#pragma unroll 1
    for (int i = 3; i >= 0; i--) expand_codes(*piece(i), scale, piece(2 * i), piece(2 * i + 1));
    __syncwarp();
  }
};
