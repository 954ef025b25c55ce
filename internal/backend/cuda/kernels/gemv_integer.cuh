// GEMV of one token and a format of few bits, in integers.
//
// A register then holds four weights, not two, and none is scaled before the product. The tensor core's 8 columns, for
// which there are no tokens, keep the sums of the lanes' runs apart instead: run q meets its activations' high bytes in
// column 2q and their low bytes in column 2q+1, and zeros in the others. Those two sums come back to the lane that has the
// run's scale.
#pragma once

#include "formats/general/levels.cuh"
#include "integers.cuh"
#include "reduce.cuh"

// Adds a chunk's products to the sums of this lane's runs in its two rows. As integers they fit 31 bits. `b` is zero
// in the lanes that do not read.
template <class Format>
DEVICE void multiply_chunk(float (&sums)[2], const Weights<Format>& weights, Integers integers, uint32_t (&b)[4], const uint32_t* grid) {
  const uint32_t read_at = integers.address + 16 * (lane_id() % 4) + lane_id() / 4 % 2 * LOW_BYTES;
  int totals[2] = {}, products[4] = {};
  const auto of_row = [&](int row) { return 256 * products[2 * row] + products[2 * row + 1]; };
#pragma unroll
  for (int i = 0; i < Format::SLICES; i++) {
    uint32_t a[8];
    Format::template levels<Format::SCALED ? 0 : Format::CENTRE>(weights.slices[i], weights.header, i, a, grid);
    load_shared(b, read_at + SLICE_COLUMNS * i, lane_id() / 8 == lane_id() % 4);
    mma(products, a, b[0], b[1]), mma(products, a + 4, b[2], b[3]);
    if constexpr (Format::SCALED) {
      const uint32_t scales = Format::scales(weights.slices[i], weights.header, i);
#pragma unroll
      for (int row = 0; row < 2; row++) totals[row] += of_row(row) * static_cast<int>(half_word(scales, row)), products[2 * row] = products[2 * row + 1] = 0;
    }
  }
#pragma unroll
  for (int row = 0; row < 2; row++) {
    if (!Format::SCALED) totals[row] = of_row(row) - (lane_id() % 4 == 0) * Format::CENTRE * integers.sum;
    sums[row] = fmaf(totals[row], half_of_row(Format::halves(weights.header), row) * integers.unit, sums[row]);
  }
}

// Sums a part of a tile. The next chunk is on its way to the registers, and the one after it to L2.
template <class Format, class Activations>
DEVICE void multiply_integers(const char* first, int chunks, Activations activations, float (&sums)[4], const uint32_t* grid) {
  static_assert(Format::SLICES * SLICE_COLUMNS == CHUNK_COLUMNS);
  Cursor chunk(first);
  Weights<Format> even = {}, odd = {};
  even.load(chunk);
  constexpr int PREFETCH_STEP = (Format::BYTES + 1023) / 1024 * 32;
  const char* ahead = first + Format::BYTES + min(lane_id() * PREFETCH_STEP, Format::BYTES - 1);
  if (chunks > 1) prefetch_l2(ahead);
  pdl_wait();
  activations.start();
  uint32_t b[4] = {};
  float run_sums[2] = {};
  // The last turn loads its own chunk again, which is cheaper than to keep the registers as they are.
  const auto turn = [&](const Weights<Format>& weights, Weights<Format>& next) {
    const bool more = --chunks > 0;
    chunk.advance(more * Format::BYTES), ahead += Format::BYTES;
    next.load(chunk);
    if (chunks > 1) prefetch_l2(ahead);
    multiply_chunk(run_sums, weights, activations.template take<!Format::SCALED>(more), b, grid);
    return more;
  };
#pragma unroll 1
  while (turn(even, odd) && turn(odd, even)) {}
  sums[0] = warp_sum<4>(run_sums[0]) * Format::UNIT, sums[2] = warp_sum<4>(run_sums[1]) * Format::UNIT;
}
