// The types whose levels are -1, 0 and 1.
#pragma once

#include "signed_grid.cuh"

// IQ1_S and IQ1_M have an 11-bit index into one grid for each 8 weights, and move its levels up or down.
// weight = d * (2 * scale + 1) * (level + 1/8), or with - 1/8.
struct IQ1SFile {
  static constexpr int BLOCK_BYTES = 50, FINE = false;

  static DEVICE uint32_t rest(Place p) { return read_u16(p.block + 34 + p.i / 32 * 2); }
  static DEVICE uint32_t d(Place p) { return read_u16(p.block); }
  static DEVICE uint32_t index(Place p) { return p.block[2 + p.i / 8] | (rest(p) >> p.i / 8 % 4 * 3 & 7) << 8; }
  static DEVICE uint32_t scale(Place p) { return rest(p) >> 12 & 7; }
  static DEVICE uint32_t down(Place p) { return rest(p) >> 15; }
};

// FINE: a scale is for 16 weights and a direction for 8, not both for 32.
struct IQ1MFile {
  static constexpr int BLOCK_BYTES = 56, FINE = true;

  static DEVICE uint32_t d(Place p) { return p.block[49] >> 4 | (p.block[51] & 0xf0) | (p.block[53] >> 4 | (p.block[55] & 0xf0)) << 8; }
  static DEVICE uint32_t index(Place p) { return p.block[p.i / 8] | (field_at<4>(p.block + 32, p.i / 8) & 7) << 8; }
  static DEVICE uint32_t scale(Place p) { return read_u16(p.block + 48 + p.i / 64 * 2) >> p.i / 16 % 4 * 3 & 7; }
  static DEVICE uint32_t down(Place p) { return field_at<4>(p.block + 32, p.i / 8) >> 3; }
};

// A slice is the indices' low bytes. The header is d, two planes of the indices' high bits, and the scales with the
// directions above them. When FINE, the scales take two planes and the directions a third.
template <class File, class Middle = Plane<2, 8, 4>, class Top = Plane<1, 8, 4>, class Factors = Plane<File::FINE ? 2 : 4, File::FINE ? 16 : 32, 4>,
          class FactorTops = Plane<1, 16, 4>>
struct ShiftedTernary : Shape<256, File::BLOCK_BYTES, 4, 1, 0, RowHalves::SHARE, Middle::SHARE, Top::SHARE, Factors::SHARE,
                              File::FINE * FactorTops::SHARE, File::FINE * Top::SHARE> {
  static DEVICE float value(Place p) {
    const int code = GRIDS[GRID_IQ1_S + File::index(p)] >> (p.i % 8 / 2 * 2 + p.i % 2 * 16) & 3;
    return half_value(File::d(p)) * (2 * File::scale(p) + 1) * (code - (File::down(p) ? 1.125f : 0.875f));
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int) { return Plane<8, 8, 1>::pack(source, [](Place p) { return turned_byte(File::index(p)); }); }

  template <class Source>
  static DEVICE uint32_t header_word(const Source& source, int n) {
    if (n == 0) return RowHalves::pack(source, [](Place p) { return File::d(p); });
    if (n == 1) return Middle::pack(source, [](Place p) { return File::index(p) >> 8; });
    if (n == 2) return Top::pack(source, [](Place p) { return File::index(p) >> 10; });
    if (n == 3) return Factors::pack(source, [](Place p) { return File::scale(p) | File::down(p) << 3; });
    if (n == 4) return FactorTops::pack(source, [](Place p) { return File::scale(p) >> 2; });
    return Top::pack(source, [](Place p) { return File::down(p); });
  }

  static DEVICE void unpack(const typename ShiftedTernary::Slice& slice, const typename ShiftedTernary::Header& header, int index, uint32_t (&a)[16], const uint32_t* grid) {
    const uint32_t high = insert_bits(Top::turned(header.w[2], index, 4), Top::MASK << 4, Middle::get(header.w[1], index, 2));
    uint32_t factors = Factors::turned(header.w[3], index, 1);
    if (File::FINE) factors = (factors & 0x00060006) | (FactorTops::turned(header.w[4], index, 3) & ~0x00060006);
    // An entry's pair k lies 2k bits up, and stays there: its step is that much smaller.
    uint32_t steps[4];
    steps[3] = odd_steps(header.w[0], LIFT / 64, factors, 0x000e000e);
#pragma unroll
    for (int k = 2; k >= 0; k--) steps[k] = multiply_pair(steps[k + 1], 0x40804080);  // times 4
#pragma unroll
    for (int e = 0; e < 4; e++) {
      // With a step of 64, the offset is -56, or 16 less.
      const uint32_t down = File::FINE ? Top::turned(header.w[5], index, 4 - 8 * (e % 2)) : factors;
      const uint32_t offsets = multiply_pair(steps[3], (down & 0x00100010) + 0x80388038), entry = entry_of(grid, slice.w[0], high, e);
#pragma unroll
      for (int k = 0; k < 4; k++) a[8 * (e % 2) + 2 * k + e / 2] = fma_pair(entry & 0x00030003 << 2 * k, both(steps[k], e / 2), both(offsets, e / 2));
    }
  }
};

// TQ1_0: a byte is a fraction in base 3, whose five digits are codes. weight = d * (code - 1).
//
// The digits are dealt out afresh, so that two bytes 16 bits apart give five registers. A slice's word gives its
// first 10, and the header's first two words 5 more. Its third word gives the last register of every slice.
struct TQ1 : Shape<256, 54, 4, 1, 0, 1, 1, 2, RowHalves::SHARE> {
  static DEVICE uint32_t power_of_three(int n) { return pick_bytes(0x1b090301, 81, 0x5550 + n); }

  static DEVICE uint32_t code(Place p) {
    const int start = p.i < 160 ? 0 : p.i < 240 ? 32 : 48, size_log2 = p.i < 160 ? 5 : p.i < 240 ? 4 : 2, i = p.i - 5 * start;
    return (p.block[start + (i & ((1 << size_log2) - 1))] * power_of_three(i >> size_log2) & 255) * 3 >> 8;
  }

  static DEVICE float value(Place p) { return half_value(read_u16(p.block + 52)) * (static_cast<int>(code(p)) - 1); }

  // Makes a word whose byte at each bit has the codes at place(bit % 16 / 8, bit / 16, digit).
  template <class Where>
  static DEVICE uint32_t fractions(Where place) {
    return join<8>([&](unsigned bit) {
      uint32_t number = 0;
#pragma unroll 1
      for (int digit = 0; digit < 5; digit++) number = 3 * number + code(place(bit % 16 / 8, bit / 16, digit));
      return (256 * number + 242) / 243;
    });
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int) {
    return fractions([&](int byte, int half, int digit) { return source.in_register(5 * byte + digit, half); });
  }

  template <class Source>
  static DEVICE uint32_t header_word(const Source& source, int n) {
    if (n == 3) return RowHalves::pack(source, [](Place p) { return read_u16(p.block + 52); });
    if (n == 2) return fractions([&](int byte, int half, int digit) { return source.at(1, SLICE_COLUMNS * (digit % 4) + 16 * ((lane_id() & 2) + byte) + 14 + half); });
    return fractions([&](int byte, int half, int digit) { return source.own(digit % 2, SLICE_COLUMNS * (2 * n + byte) + 10 + digit / 2 * 2 + half); });
  }

  static DEVICE void unpack(const Slice& slice, const Header& header, int index, uint32_t (&a)[16], const uint32_t*) {
    const auto byte = [](uint32_t word, int which) { return pick_bytes(word, 0, 0x4240 + 0x0101 * which); };
    uint32_t rest[3] = {byte(slice.w[0], 0), byte(slice.w[0], 1), byte(index < 2 ? header.w[0] : header.w[1], index % 2)};
#pragma unroll
    for (int i = 0; i < 15; i++) {
      const uint32_t tripled = 3 * rest[i / 5];
      a[i] = byte(tripled, 1), rest[i / 5] = tripled & 0x00ff00ff;
    }
    a[15] = byte(byte(byte(header.w[2], lane_id() % 2) * (0x1b090301 >> 8 * index & 255), 0) * 3, 1);
    scale_codes(a, steps_of_rows([&](int row) { return half_of_row(header.w[3], row); }), 1);
  }
};
