// Q6_K: blocks of 256 weights, each 16 with a signed 8-bit scale. weight = d * scale * (code - 32).
#pragma once

#include "nibbles.cuh"

struct Q6K {
  static constexpr int BLOCK_BYTES = 210, SLICES = 4, BYTES = TILE_ROWS * BLOCK_BYTES;
  static constexpr float GAIN = 1 / SHRINK;
  static constexpr int BLOCK_HIGH = 128, BLOCK_SCALES = 192, BLOCK_D = 208;
  // A chunk is the slices, 8 scales for each lane, then d of each row.
  using Slice = Nibbles<6>;
  static constexpr int SCALES = SLICES * Slice::BYTES, D = SCALES + 256;

  static DEVICE const uint8_t* block(const uint8_t* row, int column) { return row + column / 256 * BLOCK_BYTES; }

  static DEVICE uint32_t code(const uint8_t* row, int column) {
    const uint8_t* b = block(row, column);
    const int half = column % 256 / 128, quarter = column % 128 / 32, i = column % 32;
    const uint32_t low = b[64 * half + 32 * (quarter % 2) + i] >> 4 * (quarter / 2) & 15;
    return low | (b[BLOCK_HIGH + 32 * half + i] >> 2 * quarter & 3) << 4;
  }

  static DEVICE float value(const uint8_t* row, int column) {
    const uint8_t* b = block(row, column);
    const int8_t scale = b[BLOCK_SCALES + column % 256 / 16];
    return half_value(read_u16(b + BLOCK_D)) * scale * (static_cast<int>(code(row, column)) - 32);
  }

  static DEVICE void pack(const PackSource& source, char* chunk) {
    const uint8_t* b[2] = {block(source.rows[0], source.first_column), block(source.rows[1], source.first_column)};
    const int member = lane_id() % 4, scales = BLOCK_SCALES + 4 * member;
    store_by_lane(chunk + SCALES, uint2{read_u32(b[0] + scales), read_u32(b[1] + scales)});
    if (member == 0) reinterpret_cast<uint32_t*>(chunk + D)[lane_id() / 4] = read_u16(b[0] + BLOCK_D) | read_u16(b[1] + BLOCK_D) << 16;
    // With every column known, each byte is read once.
    const PackSource blocks = {{b[0], b[1]}, 0, 256};
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) Slice::pack<Q6K>(blocks, slice, chunk + slice * Slice::BYTES);
  }

  struct Header { uint2 scales; uint32_t d; };
  struct Scales { uint32_t both_rows[4]; };  // of one slice, by group

  template <class Bytes>
  static DEVICE void load_header(Header& header, Bytes chunk, bool wanted) {
    load_weights(header.scales, chunk + SCALES + lane_id() * 8, wanted);
    load_weights(header.d, chunk + D + lane_id() / 4 * 4, wanted);
  }

  template <class Bytes>
  static DEVICE void load_slice(Slice& slice, Bytes chunk, int index, bool wanted) { slice.load(chunk + index * Slice::BYTES, wanted); }

  static DEVICE Scales decode_scales(const Header& header) {
    Scales scales;
#pragma unroll
    for (int n = 0; n < 4; n++)
      scales.both_rows[n] = make_pair(half_value(header.d) * LIFT * static_cast<int8_t>(header.scales.x >> 8 * n),
                                      half_value(header.d >> 16) * (LIFT / Slice::SECOND) * static_cast<int8_t>(header.scales.y >> 8 * n));
    return scales;
  }

  static DEVICE void unpack(const Slice& slice, const Scales& scales, int index, uint32_t (&a)[16]) {
#pragma unroll
    for (int group = 0; group < 4; group++) {
      const uint32_t steps = from_quad(scales.both_rows[group], index), offsets = multiply_pair(steps, PAIR_MINUS_ZERO | 0x00800020);
#pragma unroll
      for (int i = 4 * group; i < 4 * group + 4; i++) a[i] = fma_pair(slice.codes(i), both(steps, i % 2), both(offsets, i % 2));
    }
  }

  static constexpr int GROUP = 16;
  static DEVICE uint2 bytes(const Slice* slices, int quarter, int run) { return slices[quarter].bytes(run); }

  static DEVICE Dequantiser affine(const Header& header, int group, int row) {
    const float step = half_value(header.d >> 16 * row) * (row ? 1.0f / Slice::SECOND : 1) * static_cast<int8_t>((row ? header.scales.y : header.scales.x) >> 8 * group);
    return {step, step * (row ? -32 * Slice::SECOND : -32)};
  }
};
