// The IQ2 and IQ3 types: for each 8 or 4 weights an index into a grid of magnitudes, and a sign for each weight.
// weight = d * (2 * scale + 1) * UNIT * magnitude.
//
// One word has the signs of a lane's four octets, that of octet e's value j at bit e + 4*(j/2) + 16*(j%2). Where the file
// has 7 signs and leaves the eighth to their parity, this word's top nibble holds something else. Each other
// nibble then has the parity of the signs up to it, so that one shift gives all eight.
#pragma once

#include "levels.cuh"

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

// A wide grid has each entry of an IQ2 grid as four pairs of bfloat16, in as many copies as fit. With 8, the lanes that read together
// never meet in a bank.
EXPORT constexpr int WIDE_GRID_BYTES = 32 << 10;

// Run by the block's first so many threads.
DEVICE void widen_grid(const uint32_t* grid, int entries, uint4* to, int threads) {
  constexpr int PIECES = WIDE_GRID_BYTES / 16;
  const uint32_t lower = make_pair(MAGNITUDES_IQ2 & 255, MAGNITUDES_IQ2 >> 8 & 255), upper = make_pair(MAGNITUDES_IQ2 >> 16, 0);
  const int copies = small_quotient(PIECES, entries);
#pragma unroll 1
  for (int i = threadIdx.x; i < entries; i += threads) {
    const uint32_t ranks = grid[i];
    const auto pair = [&](int k) { return pick_bytes(lower, upper, ((ranks >> 4 * k & 3) | (ranks >> (4 * k + 8) & 0x300)) * 0x22 + 0x1010); };
    const uint4 pairs = {pair(0), pair(1), pair(2), pair(3)};
#pragma unroll 2
    for (int n = 0; n < copies; n++) to[i * copies + (i + n & copies - 1)] = pairs;
  }
}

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

template <class File, class Parts = GridParts<File>>
struct SignedGrid : Parts::Sizes {
  static constexpr int SIGNS = Parts::INDEX_WORDS;
  static constexpr bool INTEGER = File::ENTRY == 8, WIDE_GRID = INTEGER, SCALED = true;
  static constexpr int CENTRE = 64;
  static constexpr uint32_t SEVEN_SIGNS = 0x0fffffff;
  static constexpr float UNIT = File::UNIT;
  using typename Parts::Sizes::Header;
  using typename Parts::Sizes::Slice;

  static DEVICE float value(Place p) {
    const uint32_t entry = GRIDS[File::GRID + File::index(p)], j = p.i % File::ENTRY;
    const int magnitude = (File::ENTRY == 4 ? entry >> 8 * j : MAGNITUDES_IQ2 >> 8 * (entry >> (j / 2 * 4 + j % 2 * 16) & 3)) & 255;
    return half_value(read_u16(p.block)) * (2 * File::scale(p) + 1) * File::UNIT * (File::signs(p) >> p.i % 8 & 1 ? -magnitude : magnitude);
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int n) {
    if (n < SIGNS) return Plane<8, 8, 1>::pack(source, [&](Place p) { return File::index({p.block, p.i + 4 * n}); });
    const int member = Parts::SCALE_IN_SIGNS ? (lane_id() & 2) + n - SIGNS : lane_id() % 4;
    const uint32_t word = join<1>([&](unsigned bit) {
      const Place p = source.at(bit % 4 / 2, 16 * member + 8 * (bit % 2));
      if (Parts::SCALE_IN_SIGNS && bit >= 28) return File::scale(source.at(member % 2, 16 * member)) >> bit % 4;
      return Parts::NINTH_IN_SIGNS && bit >= 28 ? File::index(p) >> 8 : File::signs(p) >> (bit % 16 / 4 * 2 + bit / 16);
    });
    uint32_t parities = word ^ word << 4;
    parities ^= parities << 8;
    return File::PARITY ? insert_bits(parities ^ parities << 16, SEVEN_SIGNS, word & ~SEVEN_SIGNS) : word;
  }

  template <class Source>
  static DEVICE uint32_t header_word(const Source& source, int n) {
    if (n == 0) return RowHalves::pack(source, [](Place p) { return read_u16(p.block); });
    if (n == 1) return Parts::Factors::pack(source, [](Place p) { return File::scale(p); });
    return Parts::High::pack(source, [&](Place p) { return File::index({p.block, p.i + 4 * (n - 2)}) >> 8; });
  }

  static DEVICE uint32_t halves(const Header& header) { return header.w[0]; }

  static DEVICE uint32_t tops_of_signs(const Slice& slice) { return pick_bytes(slice.w[SIGNS], slice.w[SIGNS + Parts::SCALE_IN_SIGNS], 0x7733); }

  static DEVICE uint32_t scales(const Slice& slice, const Header& header, int index) {
    if constexpr (Parts::SCALE_IN_SIGNS) return odd_scales(tops_of_signs(slice) >> 3, 0x001e001e);
    else return odd_scales(Parts::Factors::turned(header.w[1], index, 1), 0x001e001e);
  }

  static DEVICE uint32_t stored_signs(const Slice& slice) { return Parts::SCALE_IN_SIGNS && lane_id() % 2 ? slice.w[SIGNS + Parts::SCALE_IN_SIGNS] : slice.w[SIGNS]; }

  static DEVICE uint32_t all_signs(const Slice& slice) {
    uint32_t signs = stored_signs(slice);
    // This is (signs & SEVEN_SIGNS) ^ signs << 4, which the compiler would work out again for some of the bits.
    if (File::PARITY) asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(signs) : "r"(signs), "n"(SEVEN_SIGNS), "r"(signs << 4));
    return signs;
  }

  // Entry n of an octet, in a grid with so many bytes for each.
  template <class Entry = uint32_t, int STEP = 4>
  static DEVICE Entry entry(const Slice& slice, const Header& header, int index, int octet, int n, const uint32_t* grid) {
    const uint32_t high = Parts::NINTH_IN_SIGNS ? (stored_signs(slice) >> 28) * 0x00204081 & 0x01010101 : Parts::High::get(header.w[2 + n], index);
    return entry_of<(File::INDEX_BITS > 8), Entry, STEP>(grid, slice.w[n], high, octet);
  }

  // The IQ2 grids hold ranks among three magnitudes.
  template <int BIAS>
  static DEVICE void levels(const Slice& slice, const Header& header, int index, uint32_t (&a)[8], const uint32_t* grid) {
    constexpr uint32_t ABOVE = BIAS * 0x010101 + MAGNITUDES_IQ2, BELOW = (BIAS ? BIAS * 0x010101 : 0x01010100) - MAGNITUDES_IQ2;
#pragma unroll
    for (int e = 0; e < 4; e++) choose_levels(a, e, held(ABOVE), BELOW, insert_bits(moved(all_signs(slice), e, 2), 0x44444444, entry(slice, header, index, e, 0, grid)));
  }

  // Gives the weights that unpack_pairs does, from a wide grid and in fewer instructions.
  static DEVICE void unpack_wide(const Slice& slice, const Header& header, int index, uint32_t (&a)[16], const uint32_t* grid) {
    constexpr int STEP = WIDE_GRID_BYTES >> File::INDEX_BITS, ROTATED = 5;
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const uint4 magnitudes = entry<uint4, STEP>(slice, header, index, e, 0, grid + lane_id() % (STEP / 16) * 4);
#pragma unroll
      for (int k = 0; k < 4; k++) {
        // The assembler would make every shift a multiplication, on the unit that also scales. So some are rotations, which run beside it.
        const uint32_t signs = all_signs(slice), sign = e + 4 * k < ROTATED ? __funnelshift_l(signs, signs, 15 - e - 4 * k) : moved(signs, e + 4 * k, 15);
        a[8 * (e % 2) + e / 2 + 2 * k] = insert_bits(sign, 0x80008000, word_of(magnitudes, k));
      }
    }
    // The scales are read as codes are: see LIFT. Those in the signs stay where they are, and so come out 8 times too large.
    const uint32_t steps = steps_of_rows([&](int row) { return half_of_row(halves(header), row); }, UNIT * LIFT / (Parts::SCALE_IN_SIGNS ? 8 : 1));
    const uint32_t codes = Parts::SCALE_IN_SIGNS ? insert_bits(tops_of_signs(slice), 0x00f000f0, held(0x00080008)) : scales(slice, header, index);
    scale_codes(a, multiply_pair(codes, steps), 0);
  }

  // The IQ3 grids hold magnitudes.
  static DEVICE void unpack(const Slice& slice, const Header& header, int index, uint32_t (&a)[16], const uint32_t* grid) {
#pragma unroll
    for (int e = 0; e < 4; e++) {
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const uint32_t magnitudes = pick_bytes(entry(slice, header, index, e, k / 2, grid), 0, k % 2 ? 0x4342 : 0x4140);
        a[8 * (e % 2) + e / 2 + 2 * k] = insert_bits(moved(all_signs(slice), e + 4 * k, 15), 0x80008000, magnitudes);
      }
    }
    scale_slice<SignedGrid>(a, slice, header, index, 0);
  }
};
