// The K types and IQ4_XS: blocks of 256 codes with a half, d, and a small scale for each group of 16 or 32.
// weight = d * (scale - BIAS) * level, or in the affine ones d * scale * code - dmin * minimum.
#pragma once

#include "../q45_k.cuh"
#include "../q6_k.cuh"
#include "codes.cuh"

// Each of these says how a type lies in the file. d is at D, and dmin after it. factor gives a group's scale, or with
// `second` its minimum.
struct Q2KFile {
  using Codes = Linear<2>;
  static constexpr int BLOCK_BYTES = 84, D = 80, GROUP = 16, SCALE_BITS = 4, BIAS = 0, AFFINE = true;

  static DEVICE uint32_t pair(const uint8_t* pairs, int i) { return pairs[i / 128 * 32 + i % 32] >> i / 32 % 4 * 2 & 3; }
  static DEVICE uint32_t code(Place p) { return pair(p.block + 16, p.i); }
  static DEVICE uint32_t factor(Place p, bool second) { return p.block[p.i / 16] >> 4 * second & 15; }
};

struct Q3KFile {
  using Codes = Linear<3>;
  static constexpr int BLOCK_BYTES = 110, D = 108, GROUP = 16, SCALE_BITS = 6, BIAS = 32, AFFINE = false;

  static DEVICE uint32_t code(Place p) { return Q2KFile::pair(p.block + 32, p.i) | (p.block[p.i % 32] >> p.i / 32 & 1) << 2; }
  static DEVICE uint32_t factor(Place p, bool) { return split_nibble(p.block + 96, 8, p.i / 16) | (p.block[104 + p.i / 16 % 4] >> p.i / 64 * 2 & 3) << 4; }
};

template <int BITS>
struct Q45KFile {
  using Codes = Linear<BITS>;
  static constexpr int BLOCK_BYTES = AffineK<BITS>::BLOCK_BYTES, D = 0, GROUP = 32, SCALE_BITS = 6, BIAS = 0, AFFINE = true;

  static DEVICE uint32_t code(Place p) { return AffineK<BITS>::code(p.block, p.i); }
  static DEVICE uint32_t factor(Place p, bool second) { return AffineK<BITS>::fields(p.block, p.i / 32) >> 6 * second & 63; }
};

struct Q6KFile {
  using Codes = Linear<6>;
  static constexpr int BLOCK_BYTES = Q6K::BLOCK_BYTES, D = Q6K::BLOCK_D, GROUP = 16, SCALE_BITS = 8, BIAS = 128, AFFINE = false;

  static DEVICE uint32_t code(Place p) { return Q6K::code(p.block, p.i); }
  static DEVICE uint32_t factor(Place p, bool) { return p.block[Q6K::BLOCK_SCALES + p.i / 16] ^ 0x80; }
};

struct IQ4XSFile {
  using Codes = IQ4Levels;
  static constexpr int BLOCK_BYTES = 136, D = 0, GROUP = 32, SCALE_BITS = 6, BIAS = 32, AFFINE = false;

  static DEVICE uint32_t code(Place p) { return split_nibble(p.block + 8 + p.i / 32 * 16, 16, p.i % 32); }
  static DEVICE uint32_t factor(Place p, bool) { return field_at<4>(p.block + 4, p.i / 32) | field_at<2>(p.block + 2, p.i / 32) << 4; }
};

// The header is d, the scales' low nibbles and their high bits, if any, and then the same for the minimums.
template <class File, class Low = Plane<4, File::GROUP, 4>, class High = Plane<File::SCALE_BITS == 6 ? 2 : 4, File::GROUP, 4>,
          int HIGH_SHARE = File::SCALE_BITS == 4 ? 0 : High::SHARE>
struct Grouped : Shape<256, File::BLOCK_BYTES, 4, File::Codes::WORDS, 0, RowHalves::SHARE, Low::SHARE, HIGH_SHARE,
                       File::AFFINE * RowHalves::SHARE, File::AFFINE * Low::SHARE, File::AFFINE * HIGH_SHARE> {
  using Codes = typename File::Codes;

  static DEVICE float value(Place p) {
    const auto factor = [&](int n) { return half_value(read_u16(p.block + File::D + 2 * n)) * (static_cast<int>(File::factor(p, n)) - File::BIAS); };
    return File::AFFINE ? factor(0) * File::code(p) - factor(1) : factor(0) * Codes::level(File::code(p));
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int n) { return Codes::pack(source, n, [](Place p) { return File::code(p); }); }

  template <class Source>
  static DEVICE uint32_t header_word(const Source& source, int n) {
    if (n % 3 == 0) return RowHalves::pack(source, [&](Place p) { return read_u16(p.block + File::D + 2 * (n / 3)); });
    if (n % 3 == 1) return Low::pack(source, [&](Place p) { return File::factor(p, n / 3); });
    return High::pack(source, [&](Place p) { return File::factor(p, n / 3) >> 4; });
  }

  static DEVICE void unpack(const typename Grouped::Slice& slice, const typename Grouped::Header& header, int index, uint32_t (&a)[16], const uint32_t*) {
    const auto factor = [&](const uint32_t* w, int row, float lift) {
      const uint32_t fields = Low::get(w[1], index) | (HIGH_SHARE ? High::get(w[2], index, 4) : 0);
      return half_of_row(w[0], row) * lift * (field_of_row(fields, row) - File::BIAS);
    };
    Codes::unpack(slice.w, a);
    if constexpr (File::AFFINE)
      scale_and_offset_codes(a, [&](int row) { return factor(header.w, row, 1); }, [&](int row) { return factor(header.w + 3, row, -1); }, Codes::CENTRE, Codes::SECOND);
    else scale_codes(a, make_pair(factor(header.w, 0, LIFT), factor(header.w, 1, LIFT / Codes::SECOND)), Codes::CENTRE, Codes::SECOND);
  }
};
