// The types whose codes are floats: MXFP4, NVFP4, lucid's ScaledNVFP4 and FP8, and the plain ones.
#pragma once

#include "../floats.cuh"
#include "codes.cuh"

// MXFP4: an exponent, and 32 nibbles. The levels are doubled, so weight = 2^(exponent-128) * level.
struct MXFP4 : Shape<32, 17, 2, 4, 0, Plane<8, 32, 2>::SHARE> {
  using Exponents = Plane<8, 32, 2>;

  static DEVICE uint32_t code(Place p) { return split_nibble(p.block + 1, 16, p.i); }

  static DEVICE float value(Place p) {
    const uint32_t exponent = p.block[0];
    return __uint_as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23) * FP4Levels::level(code(p));
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int n) { return FP4Levels::pack(source, n, [](Place p) { return code(p); }); }

  template <class Source>
  static DEVICE uint32_t header_word(const Source& source, int) { return Exponents::pack(source, [](Place p) { return p.block[0]; }); }

  static DEVICE void unpack(const Slice& slice, const Header& header, int index, uint32_t (&a)[16], const uint32_t*) {
    FP4Levels::unpack(slice.w, a);
    scale_codes(a, multiply_pair(Exponents::get(header.w[0], index, 7), make_pair(LIFT / 2, LIFT / 2)), FP4Levels::CENTRE);
  }
};

// The float32 that opens one row's block.
template <class Source>
DEVICE uint32_t block_scale(const Source& source, int row) { return read_u32(source.at(row, 0).block); }

// NVFP4: four unsigned E4M3 scales, and 16 nibbles for each. SCALED puts a float32 before two such blocks.
template <bool SCALED, class Factors = Plane<8, 16, 2>>
struct NVFP4 : Shape<SCALED ? 128 : 64, SCALED ? 76 : 36, 2, 4, 0, Factors::SHARE, 4 * SCALED, 4 * SCALED> {
  static DEVICE const uint8_t* inner(Place p) { return SCALED ? p.block + 4 + p.i / 64 * 36 : p.block; }
  static DEVICE uint32_t code(Place p) { return split_nibble(inner(p) + 4 + p.i % 64 / 16 * 8, 8, p.i % 16); }

  // ggml reads 0x7f as 0, and otherwise ignores the sign. Seven places up, the rest is the half of 1/256 of the scale.
  static DEVICE uint32_t factor(Place p) {
    const uint32_t byte = inner(p)[p.i % 64 / 16];
    return byte == 0x7f ? 0 : byte & 0x7f;
  }

  static DEVICE float value(Place p) {
    const float weight = 128 * half_value(factor(p) << 7) * FP4Levels::level(code(p));
    return SCALED ? weight * __uint_as_float(read_u32(p.block)) : weight;
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int n) { return FP4Levels::pack(source, n, [](Place p) { return code(p); }); }

  template <class Source>
  static DEVICE uint32_t header_word(const Source& source, int n) {
    return n == 0 ? Factors::pack(source, [](Place p) { return factor(p); }) : block_scale(source, n - 1);
  }

  static DEVICE void unpack(const typename NVFP4::Slice& slice, const typename NVFP4::Header& header, int index, uint32_t (&a)[16], const uint32_t*) {
    const uint32_t halves = Factors::get(header.w[0], index, 7);
    const auto step = [&](int row) { return half_of_row(halves, row) * ((SCALED ? __uint_as_float(header.w[1 + row]) : 1) * (128 * LIFT)); };
    FP4Levels::unpack(slice.w, a);
    scale_codes(a, make_pair(step(0), step(1)), FP4Levels::CENTRE);
  }
};

// FP8: a float32, and 128 E4M3 bytes. Word n holds registers 2n and 2n+1.
struct FP8 : Shape<128, 132, 2, 8, 0, 4, 4> {
  static DEVICE float value(Place p) {
    const uint32_t code = p.block[4 + p.i];
    const float weight = (code & 0x7f) == 0x7f ? NAN : 256 * half_value((code & 0x80) << 8 | (code & 0x7f) << 7);
    return weight * __uint_as_float(read_u32(p.block));
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int n) {
    const auto pair = [&](int i) { return read_u16(source.in_register(i, 0).block + 4 + source.in_register(i, 0).i); };
    return pair(2 * n) | pair(2 * n + 1) << 16;
  }

  // `unpack` makes a NaN finite, so the block's scale carries it to the results.
  template <class Source>
  static DEVICE uint32_t header_word(const Source& source, int n) {
    uint32_t nans = 0;
#pragma unroll 1
    for (int i = 32 * (lane_id() % 4), end = i + 32; i < end; i += 4) nans |= (read_u32(source.at(n, 0).block + 4 + i) & 0x7f7f7f7f) + 0x01010101;
    return __ballot_sync(ALL_LANES, nans & 0x80808080) >> (lane_id() & ~3) & 15 ? __float_as_uint(NAN) : block_scale(source, n);
  }

  static DEVICE void unpack(const Slice& slice, const Header& header, int, uint32_t (&a)[16], const uint32_t*) {
    // A code's exponent and mantissa, moved to the low end of a bfloat16's, are its value over 2^120.
#pragma unroll
    for (int i = 0; i < 16; i++) a[i] = pick_bytes(slice.w[i / 2], 0, i % 2 ? 0xb3a2 : 0x9180) << 4 & 0x87f087f0;
    scale_codes(a, steps_of_rows([&](int row) { return __uint_as_float(header.w[row]); }, 0x1p120f * SHRINK), 0);
  }
};

// F32, F16 and BF16. Products round all three to bfloat16, so that is what is stored.
struct Plain : Shape<1, 2, 1, 16, 0> {
  static constexpr float GAIN = 1;

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int n) {
    const uint8_t* row = n % 2 ? source.file.rows[1] : source.file.rows[0];
    const auto weight = [&](int half) {
      const int column = source.file.first_column + 16 * (lane_id() % 4) + n / 2 * 2 + half;
      if (column >= source.file.columns) return 0.f;
      return source.type == TYPE_F32 ? Floats<TYPE_F32>::value(row, column) : source.type == TYPE_F16 ? Floats<TYPE_F16>::value(row, column) : Floats<TYPE_BF16>::value(row, column);
    };
    return make_pair(weight(0), weight(1));
  }

  static DEVICE void unpack(const Slice& slice, const Header&, int, uint32_t (&a)[16], const uint32_t*) {
#pragma unroll
    for (int i = 0; i < 16; i++) a[i] = slice.w[i];
  }
};
