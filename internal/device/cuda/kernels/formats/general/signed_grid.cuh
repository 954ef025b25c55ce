// The IQ2 and IQ3 types: for each 8 or 4 weights an index into a grid of magnitudes, and a sign for each weight.
// weight = d * (2 * scale + 1) * UNIT * magnitude.
//
// A lane has four octets in a slice: octet e is 8 columns of row e/2. One word has their signs, that of value j at
// bit e + 4*(j/2) + 16*(j%2). Where the file has 7 signs and leaves the eighth to their parity, so does this word,
// and its top nibble holds something else.
#pragma once

#include "codes.cuh"

DEVICE uint32_t even_signs(uint32_t seven) { return (seven & 127) | (__popc(seven & 127) & 1) << 7; }

// Each of these says how a type lies in the file, after its half. An entry of its grid has ENTRY magnitudes.
struct IQ2XXSFile {
  static constexpr int BLOCK_BYTES = 66, GRID = GRID_IQ2_XXS, ENTRY = 8, INDEX_BITS = 8, GROUP = 32, PARITY = true;
  static constexpr float UNIT = 0.125f;

  static DEVICE uint32_t rest(Place p) { return read_u32(p.block + 6 + p.i / 32 * 8); }
  static DEVICE uint32_t index(Place p) { return p.block[2 + p.i / 32 * 8 + p.i / 8 % 4]; }
  static DEVICE uint32_t signs(Place p) { return even_signs(rest(p) >> p.i / 8 % 4 * 7); }
  static DEVICE uint32_t scale(Place p) { return rest(p) >> 28; }
};

struct IQ2XSFile {
  static constexpr int BLOCK_BYTES = 74, GRID = GRID_IQ2_XS, ENTRY = 8, INDEX_BITS = 9, GROUP = 16, PARITY = true;
  static constexpr float UNIT = 0.125f;

  static DEVICE uint32_t index(Place p) { return read_u16(p.block + 2 + p.i / 8 * 2) & 511; }
  static DEVICE uint32_t signs(Place p) { return even_signs(p.block[3 + p.i / 8 * 2] >> 1); }
  static DEVICE uint32_t scale(Place p) { return field_at<4>(p.block + 66, p.i / 16); }
};

struct IQ2SFile {
  static constexpr int BLOCK_BYTES = 82, GRID = GRID_IQ2_S, ENTRY = 8, INDEX_BITS = 10, GROUP = 16, PARITY = false;
  static constexpr float UNIT = 0.125f;

  static DEVICE uint32_t index(Place p) { return p.block[2 + p.i / 8] | field_at<2>(p.block + 66, p.i / 8) << 8; }
  static DEVICE uint32_t signs(Place p) { return p.block[34 + p.i / 8]; }
  static DEVICE uint32_t scale(Place p) { return field_at<4>(p.block + 74, p.i / 16); }
};

struct IQ3XXSFile {
  static constexpr int BLOCK_BYTES = 98, GRID = GRID_IQ3_XXS, ENTRY = 4, INDEX_BITS = 8, GROUP = 32, PARITY = true;
  static constexpr float UNIT = 0.25f;

  static DEVICE uint32_t rest(Place p) { return read_u32(p.block + 66 + p.i / 32 * 4); }
  static DEVICE uint32_t index(Place p) { return p.block[2 + p.i / 4]; }
  static DEVICE uint32_t signs(Place p) { return even_signs(rest(p) >> p.i / 8 % 4 * 7); }
  static DEVICE uint32_t scale(Place p) { return rest(p) >> 28; }
};

struct IQ3SFile {
  static constexpr int BLOCK_BYTES = 110, GRID = GRID_IQ3_S, ENTRY = 4, INDEX_BITS = 9, GROUP = 32, PARITY = false;
  static constexpr float UNIT = 1;

  static DEVICE uint32_t index(Place p) { return p.block[2 + p.i / 4] | field_at<1>(p.block + 66, p.i / 4) << 8; }
  static DEVICE uint32_t signs(Place p) { return p.block[74 + p.i / 8]; }
  static DEVICE uint32_t scale(Place p) { return field_at<4>(p.block + 106, p.i / 32); }
};

// Where each part of a type goes. A slice is a word of index bytes for each entry of an octet, and the signs.
template <class File>
struct GridParts {
  static constexpr int INDEX_WORDS = 8 / File::ENTRY;
  // The signs' spare nibble holds the indices' ninth bits, or else one row's scale. Two lanes then read both their
  // words, for both rows' scales.
  static constexpr bool NINTH_IN_SIGNS = File::PARITY && File::INDEX_BITS == 9, SCALE_IN_SIGNS = File::PARITY && !NINTH_IN_SIGNS;
  static constexpr bool HIGH_IN_HEADER = File::INDEX_BITS > 8 && !NINTH_IN_SIGNS;
  using Factors = Plane<4, File::GROUP, 4>;
  using High = Plane<File::INDEX_BITS == 10 ? 2 : 1, 8, 4>;
  using Sizes = Shape<256, File::BLOCK_BYTES, 4, INDEX_WORDS + !SCALE_IN_SIGNS, 2 * SCALE_IN_SIGNS, RowHalves::SHARE,
                      !SCALE_IN_SIGNS * Factors::SHARE, HIGH_IN_HEADER * High::SHARE, HIGH_IN_HEADER * (INDEX_WORDS - 1) * High::SHARE>;
};

// The low byte of an index is stored turned by two places, so that it needs no shift to become an offset in bytes.
DEVICE uint32_t turned_byte(uint32_t index) { return index << 2 | (index >> 6 & 3); }

// The entry of an octet. Its byte of `low` is a turned_byte, and its byte of `high` has the index's other bits from bit 2.
DEVICE uint32_t entry_of(const uint32_t* grid, uint32_t low, uint32_t high, int octet) {
  const uint32_t offset = pick_bytes(low & 0xfcfcfcfc, insert_bits(low, 0x03030303, high), 0xcc40 + 0x11 * octet);
  return *reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(grid) + offset);
}

template <class File, class Parts = GridParts<File>>
struct SignedGrid : Parts::Sizes {
  static constexpr int SIGNS = Parts::INDEX_WORDS;
  // The IQ2 grids hold ranks. These are the three magnitudes above CENTRE, and below it.
  static constexpr uint32_t CENTRE = 64, ABOVE = CENTRE * 0x010101 + MAGNITUDES_IQ2, BELOW = CENTRE * 0x010101 - MAGNITUDES_IQ2;

  static DEVICE float value(Place p) {
    const uint32_t entry = GRIDS[File::GRID + File::index(p)], j = p.i % File::ENTRY;
    const int magnitude = (File::ENTRY == 4 ? entry >> 8 * j : MAGNITUDES_IQ2 >> 8 * (entry >> (j / 2 * 4 + j % 2 * 16) & 3)) & 255;
    return half_value(read_u16(p.block)) * (2 * File::scale(p) + 1) * File::UNIT * (File::signs(p) >> p.i % 8 & 1 ? -magnitude : magnitude);
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int n) {
    if (n < SIGNS) return Plane<8, 8, 1>::pack(source, [&](Place p) { return turned_byte(File::index({p.block, p.i + 4 * n})); });
    const int member = Parts::SCALE_IN_SIGNS ? (lane_id() & 2) + n - SIGNS : lane_id() % 4;
    return join<1>([&](unsigned bit) {
      const Place p = source.at(bit % 4 / 2, 16 * member + 8 * (bit % 2));
      if (Parts::SCALE_IN_SIGNS && bit >= 28) return File::scale(source.at(member % 2, 16 * member)) >> bit % 4;
      return Parts::NINTH_IN_SIGNS && bit >= 28 ? File::index(p) >> 8 : File::signs(p) >> (bit % 16 / 4 * 2 + bit / 16);
    });
  }

  template <class Source>
  static DEVICE uint32_t header_word(const Source& source, int n) {
    if (n == 0) return RowHalves::pack(source, [](Place p) { return read_u16(p.block); });
    if (n == 1) return Parts::Factors::pack(source, [](Place p) { return File::scale(p); });
    return Parts::High::pack(source, [&](Place p) { return File::index({p.block, p.i + 4 * (n - 2)}) >> 8; });
  }

  static DEVICE void unpack(const typename SignedGrid::Slice& slice, const typename SignedGrid::Header& header, int index, uint32_t (&a)[16], const uint32_t* grid) {
    uint32_t signs = slice.w[SIGNS], high[SIGNS] = {};
    if constexpr (Parts::SCALE_IN_SIGNS) signs = lane_id() % 2 ? slice.w[SIGNS + 1] : signs;
    if (Parts::NINTH_IN_SIGNS) high[0] = (signs >> 28) * 0x00810204 & 0x04040404;
#pragma unroll
    for (int n = 0; n < SIGNS; n++)
      if (Parts::HIGH_IN_HEADER) high[n] = Parts::High::get(header.w[2 + n], index, 2);
    if (File::PARITY) {
      uint32_t parity = signs ^ signs << 16;
      parity ^= parity << 8;
      signs ^= (parity ^ parity << 4) & 0xf0000000;
    }
#pragma unroll
    for (int e = 0; e < 4; e++) {
      uint32_t* pairs = a + 8 * (e % 2) + e / 2;  // every second one
      if constexpr (File::ENTRY == 8) {
        const uint32_t ranks = insert_bits(moved(signs, e, 2), 0x44444444, entry_of(grid, slice.w[0], high[0], e));
        const uint32_t even = pick_bytes(held(ABOVE), BELOW, ranks), odd = pick_bytes(held(ABOVE), BELOW, ranks >> 16);
#pragma unroll
        for (int k = 0; k < 4; k++) pairs[2 * k] = pick_bytes(even, odd, 0x8480 + 0x0101 * k);
      } else {
#pragma unroll
        for (int k = 0; k < 4; k++) {
          const uint32_t magnitudes = pick_bytes(entry_of(grid, slice.w[k / 2], high[k / 2], e), 0, k % 2 ? 0x4342 : 0x4140);
          pairs[2 * k] = insert_bits(moved(signs, e + 4 * k, 15), 0x80008000, magnitudes);
        }
      }
    }
    uint32_t scales = Parts::Factors::turned(header.w[1], index, 1);
    if constexpr (Parts::SCALE_IN_SIGNS) scales = pick_bytes(slice.w[SIGNS], slice.w[SIGNS + 1], 0x7733) >> 3;
    scale_codes(a, odd_steps(header.w[0], File::UNIT * LIFT, scales, 0x001e001e), File::ENTRY == 8 ? CENTRE : 0);
  }
};
