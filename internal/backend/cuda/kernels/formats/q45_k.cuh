// Q4_K and Q5_K: blocks of 256 weights, each 32 with a 6-bit scale and a 6-bit minimum.
// weight = d * scale * code - dmin * minimum.
#pragma once

#include "nibbles.cuh"

template <int BITS>
struct AffineK {
  static constexpr int BLOCK_BYTES = 16 + 32 * BITS, SLICES = 4, BYTES = TILE_ROWS * BLOCK_BYTES;
  static constexpr float GAIN = 1 / SHRINK;
  // A chunk is 8 bytes for each lane, then the slices. Those bytes are the scales and minimums of one slice of the
  // lane's two rows, and one of the rows' two d and two dmin.
  static constexpr int HEADER_BYTES = 256;
  using Slice = Nibbles<BITS>;
  // Codes are centred before they are scaled, so that rounding the scale to bfloat16 costs less.
  static constexpr int CENTRE = 1 << (BITS - 1);

  static DEVICE const uint8_t* block(const uint8_t* row, int column) { return row + column / 256 * BLOCK_BYTES; }

  static DEVICE uint32_t code(const uint8_t* row, int column) {
    const uint8_t* b = block(row, column);
    const int group = column % 256 / 32, i = column % 32;
    const uint32_t low = b[BLOCK_BYTES - 128 + group / 2 * 32 + i] >> 4 * (group % 2) & 15;
    return BITS == 4 ? low : low | (b[16 + i] >> group & 1) << 4;
  }

  // A group's scale, with its minimum 6 bits higher.
  static DEVICE uint32_t fields(const uint8_t* b, int group) {
    const uint8_t* s = b + 4 + group % 4;
    if (group < 4) return (s[0] & 63) | (s[4] & 63) << 6;
    return (s[8] & 15) | s[0] >> 6 << 4 | (s[8] >> 4 | s[4] >> 6 << 4) << 6;
  }

  static DEVICE float value(const uint8_t* row, int column) {
    const uint8_t* b = block(row, column);
    const uint32_t f = fields(b, column % 256 / 32);
    return half_value(read_u16(b)) * (f & 63) * code(row, column) - half_value(read_u16(b + 2)) * (f >> 6);
  }

  static DEVICE void pack(const PackSource& source, char* chunk) {
    const uint8_t* b[2] = {block(source.rows[0], source.first_column), block(source.rows[1], source.first_column)};
    const int member = lane_id() % 4;
    uint64_t all = static_cast<uint64_t>(read_u16((member % 2 ? b[1] : b[0]) + 2 * (member / 2))) << 48;
#pragma unroll
    for (int n = 0; n < 4; n++) all |= static_cast<uint64_t>(fields(b[n % 2], 2 * member + n / 2)) << 12 * n;
    store_by_lane(chunk, all);
    // With every column known, each byte is read once.
    const PackSource blocks = {{b[0], b[1]}, 0, 256};
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) Slice::template pack<AffineK>(blocks, slice, chunk + HEADER_BYTES + slice * Slice::BYTES);
  }

  using Header = uint2;
  struct Scales { uint32_t scale_and_offset[4]; };  // of one slice: by group, then by row

  template <class Bytes>
  static DEVICE void load_header(Header& header, Bytes chunk, bool wanted) {
    load_weights(header, chunk + lane_id() * 8, wanted);
  }

  template <class Bytes>
  static DEVICE void load_slice(Slice& slice, Bytes chunk, int index, bool wanted) { slice.load(chunk + HEADER_BYTES + index * Slice::BYTES, wanted); }

  static DEVICE Scales decode_scales(const Header& header) {
    const uint64_t all = header.x | static_cast<uint64_t>(header.y) << 32;
    const float mine = half_value(header.y >> 16) * (lane_id() % 4 < 2 ? 1 : SHRINK);
    const float d[2] = {from_quad(mine, 0), from_quad(mine, 1)}, dmin[2] = {from_quad(mine, 2), from_quad(mine, 3)};
    Scales scales;
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const uint32_t f = all >> 12 * n;
      const float scale = d[n % 2] * (f & 63);
      scales.scale_and_offset[n] = make_pair(scale, fmaf(scale, CENTRE * SHRINK, -dmin[n % 2] * (f >> 6 & 63)));
    }
    return scales;
  }

  static DEVICE void unpack(const Slice& slice, const Scales& scales, int index, uint32_t (&a)[16]) {
    uint32_t s[4];
#pragma unroll
    for (int n = 0; n < 4; n++) s[n] = from_quad(scales.scale_and_offset[n], index);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const uint32_t centred = fma_pair(slice.codes(i), exact_pair(i % 2 ? LIFT / Slice::SECOND : LIFT), held(exact_pair(-CENTRE * SHRINK)));
      const uint32_t mine = s[i / 8 * 2 + i % 2];
      a[i] = fma_pair(centred, both(mine, false), both(mine, true));
    }
  }

  static constexpr int GROUP = 32;
  static DEVICE uint2 bytes(const Slice* slices, int quarter, int run) { return slices[quarter].bytes(run); }

  static DEVICE Dequantiser affine(const Header& header, int group, int row) {
    const uint32_t f = (header.x | static_cast<uint64_t>(header.y) << 32) >> 12 * (2 * group + row);
    const float mine = half_value(header.y >> 16);
    return {from_quad_once(mine, row) * (row ? 1.0f / Slice::SECOND : 1) * (f & 63), -from_quad_once(mine, 2 + row) * (f >> 6 & 63)};
  }
};
