// F32, F16 and BF16. Products round every weight to bfloat16, so all three are stored as that.
#pragma once

#include "format.cuh"

// A chunk is one slice, and there are no scales.
struct Unscaled {
  static constexpr int SLICES = 1, BYTES = 4 * 512, GROUP = 0;
  static constexpr float GAIN = 1;
  struct Header {};
  struct Scales {};
  struct Slice { uint4 pieces[4]; };

  template <class Bytes>
  static DEVICE void load_header(Header&, Bytes, bool) {}
  static DEVICE Scales decode_scales(Header) { return {}; }

  template <class Bytes>
  static DEVICE void load_slice(Slice& slice, Bytes chunk, int, bool wanted) {
#pragma unroll
    for (int n = 0; n < 4; n++) load_weights(slice.pieces[n], chunk + 512 * n + lane_id() * 16, wanted);
  }

  static DEVICE void unpack(const Slice& slice, Scales, int, uint32_t (&a)[16]) {
#pragma unroll
    for (int i = 0; i < 16; i++) a[i] = word_of(slice.pieces[i / 4], i % 4);
  }
};

template <int TYPE>
struct Floats : Unscaled {
  static DEVICE float value(const uint8_t* row, int column) {
    if (TYPE == TYPE_F32) return __uint_as_float(read_u32(row + 4 * column));
    return TYPE == TYPE_BF16 ? first_of(read_u16(row + 2 * column)) : half_value(read_u16(row + 2 * column));
  }

  static DEVICE uint32_t code(const uint8_t* row, int column) { return make_pair(value(row, column), 0); }

  static DEVICE void pack(const PackSource& source, char* chunk) {
#pragma unroll 1
    for (int n = 0; n < 4; n++) store_by_lane(chunk + 512 * n, source.gather4<Floats, 1>(0, 4 * n, [](int, uint32_t code) { return code; }));
  }
};
