// Q8_0: blocks of 32 signed bytes and a scale. weight = d * code.
#pragma once

#include "format.cuh"

struct Q80 {
  static constexpr int BLOCK_BYTES = 34, SLICES = 2, BYTES = 4 * TILE_ROWS * BLOCK_BYTES;
  static constexpr float GAIN = 1 / SHRINK;
  // A chunk is the slices, of code + 128, then for each lane the d of one block in both of its rows.
  static constexpr int SLICE_BYTES = 1024, D = SLICES * SLICE_BYTES;

  static DEVICE const uint8_t* block(const uint8_t* row, int column) { return row + column / 32 * BLOCK_BYTES; }
  static DEVICE uint32_t code(const uint8_t* row, int column) { return block(row, column)[2 + column % 32]; }

  static DEVICE float value(const uint8_t* row, int column) {
    return half_value(read_u16(block(row, column))) * static_cast<int8_t>(code(row, column));
  }

  static DEVICE void pack(const PackSource& source, char* chunk) {
    const int column = source.first_column + 32 * (lane_id() % 4);
    uint32_t d = 0;
    if (column < source.columns) d = read_u16(block(source.rows[0], column)) | read_u16(block(source.rows[1], column)) << 16;
    store_by_lane(chunk + D, d);
#pragma unroll 1
    for (int n = 0; n < 2 * SLICES; n++) store_by_lane(chunk + 512 * n, source.gather4<Q80, 2>(n / 2, 8 * (n % 2), [](int i, uint32_t code) { return (code ^ 128) << 8 * i; }));
  }

  using Header = uint32_t;
  using Scales = uint32_t;
  struct Slice { uint4 blocks[2]; };

  template <class Bytes>
  static DEVICE void load_header(Header& d, Bytes chunk, bool wanted) { load_weights(d, chunk + D + lane_id() * 4, wanted); }

  template <class Bytes>
  static DEVICE void load_slice(Slice& slice, Bytes chunk, int index, bool wanted) {
#pragma unroll
    for (int n = 0; n < 2; n++) load_weights(slice.blocks[n], chunk + index * SLICE_BYTES + 512 * n + lane_id() * 16, wanted);
  }

  static DEVICE Scales decode_scales(Header d) { return make_pair(half_value(d) * LIFT, half_value(d >> 16) * LIFT); }

  static DEVICE void unpack(const Slice& slice, Scales scales, int index, uint32_t (&a)[16]) {
#pragma unroll
    for (int block = 0; block < 2; block++) {
      const uint32_t steps = from_quad(scales, 2 * index + block), offsets = multiply_pair(steps, PAIR_MINUS_ZERO | 0x00800080);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const uint32_t codes = __byte_perm(word_of(slice.blocks[block], i / 2), 0, i % 2 ? 0x4341 : 0x4240);
        a[8 * block + i] = fma_pair(codes, both(steps, i % 2), both(offsets, i % 2));
      }
    }
  }

  static constexpr int GROUP = 32;

  static DEVICE uint2 bytes(const Slice* slices, int quarter, int run) {
    const uint4& block = slices[quarter / 2].blocks[quarter % 2];
    return {__byte_perm(word_of(block, 2 * run), word_of(block, 2 * run + 1), 0x6240), __byte_perm(word_of(block, 2 * run), word_of(block, 2 * run + 1), 0x7351)};
  }

  static DEVICE Dequantiser affine(Header d, int, int row) { return {half_value(d >> 16 * row), -128 * half_value(d >> 16 * row)}; }
};
