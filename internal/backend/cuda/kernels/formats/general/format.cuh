// The general layout, which holds any type, and what its formats share.
//
// Tiles, chunks and slices are as in ../format.cuh, but of each slice a lane holds a run of 16 neighbouring columns in
// both of its rows: register i of lane l is the pair of columns from 16*(l%4) + 2*(i/2) of row l/4 + 8*(i%2). A lane
// then has whole entries of a grid and whole groups of a scale, and needs nothing from its neighbours. The kernels
// put the activations in the same order.
//
// A format derives from Shape, and has:
//   value(place)            one weight, exactly, from the file's layout (the common types have theirs elsewhere)
//   slice_word(source, n)   word n of this lane's part of a slice
//   header_word(source, n)  word n of its part of a chunk's header
//   unpack(slice, header, index, a, grid)  the 16 registers, as bfloat16 pairs of weight * SHRINK; but see levels.cuh
#pragma once

#include "../format.cuh"

// A column of a row in the file: its block, and its index there.
struct Place {
  const uint8_t* block;
  int i;
};

template <class Format>
DEVICE Place place_of(const uint8_t* row, unsigned column) {
  return {row + column / Format::VALUES * Format::BLOCK_BYTES, static_cast<int>(column % Format::VALUES)};
}

// What lies past the end of a row. Only types with small blocks can end inside a chunk.
__device__ const uint32_t ZERO_BLOCK[9] = {};

// The part of the file that a lane packs, from the start of a chunk or of a slice.
template <class Format>
struct RunSource {
  PackSource file;
  int type;

  DEVICE Place at(int row, int column) const {
    column += file.first_column;
    if (Format::VALUES < Format::SLICES * SLICE_COLUMNS && column >= file.columns) return {reinterpret_cast<const uint8_t*>(ZERO_BLOCK), 0};
    return place_of<Format>(row ? file.rows[1] : file.rows[0], column);
  }

  // A column of this lane's run.
  DEVICE Place own(int row, int column) const { return at(row, 16 * (lane_id() % 4) + column); }

  // The first (half 0) or second (half 1) value of register i.
  DEVICE Place in_register(int i, int half) const { return own(i % 2, i / 2 * 2 + half); }
};

// Makes a word of fields, given what belongs at each one's bit.
template <int BITS, class Field>
DEVICE uint32_t join(Field field) {
  uint32_t word = 0;
#pragma unroll 1
  for (unsigned bit = 0; bit < 32; bit += BITS) word |= (field(bit) & ((1u << BITS) - 1)) << bit;
  return word;
}

// A word with BITS bits for each SPAN columns, over SLICES slices. SHARE lanes of a quad read the same word.
template <int BITS, int SPAN, int SLICES>
struct Plane {
  // A lane has ITEMS fields in each slice, STRIDE bits apart, and the first row's come first. LANES lanes have the
  // same fields, and what is left of a stride goes to the next lanes.
  static constexpr int ITEMS = SPAN == 8 ? 4 : 2, STRIDE = 32 / ITEMS, LANES = SPAN == 8 ? 1 : SPAN / 16;
  static constexpr int OWNERS = STRIDE / (SLICES * BITS), SHARE = LANES * OWNERS;
  static constexpr uint32_t MASK = ((1u << BITS) - 1) * (SPAN == 8 ? 0x01010101 : 0x00010001);

  template <class Source, class Field>
  static DEVICE uint32_t pack(const Source& source, Field field) {
    return join<BITS>([&](unsigned bit) {
      const int item = bit / STRIDE, slice = bit / BITS % SLICES, owner = bit % STRIDE / (SLICES * BITS);
      const int member = lane_id() % 4 / SHARE * SHARE + owner * LANES;
      return field(source.at(item / (ITEMS / 2), SLICE_COLUMNS * slice + 16 * member + 8 * (item % (ITEMS / 2))));
    });
  }

  // The word, turned so that this lane's fields of a slice are each at bit `to` of its stride.
  static DEVICE uint32_t turned(uint32_t word, int slice, int to) {
    if (OWNERS > 1) word >>= lane_id() / LANES % OWNERS * SLICES * BITS;
    return __funnelshift_r(word, word, BITS * slice - to);
  }

  // Just those fields.
  static DEVICE uint32_t get(uint32_t word, int slice, int to = 0) { return turned(word, slice, to) & MASK << to; }
};

// A half for each row of a chunk.
using RowHalves = Plane<16, 64, 1>;

DEVICE float half_of_row(uint32_t halves, int row) { return half_value(halves >> 16 * row); }
DEVICE int field_of_row(uint32_t fields, int row) { return row ? fields >> 16 : fields & 0xffff; }

template <int N>
DEVICE void load_words(uint32_t* w, const char* from, bool wanted) {
  if constexpr (N == 4) {
    uint4 v = {w[0], w[1], w[2], w[3]};
    load_weights(v, from, wanted);
    w[0] = v.x, w[1] = v.y, w[2] = v.z, w[3] = v.w;
  } else if constexpr (N == 2) {
    uint2 v = {w[0], w[1]};
    load_weights(v, from, wanted);
    w[0] = v.x, w[1] = v.y;
  } else {
    load_weights(w[0], from, wanted);
  }
}

// A chunk's address, plus this lane's offset among pieces of each size and sharing. Only those that a format uses take
// registers.
struct Cursor {
  const char* at[3][3];

  DEVICE explicit Cursor(const char* chunk) {
#pragma unroll
    for (int n = 0; n < 9; n++) at[n / 3][n % 3] = chunk + (lane_id() >> n % 3 << (2 + n / 3));
  }

  DEVICE const char* piece(int words, int share) const { return at[words / 2][share / 2]; }

  // Were the compiler to see through this, it would work out each address from the lane again for every load.
  DEVICE void advance(int bytes) {
#pragma unroll
    for (int n = 0; n < 9; n++) asm("add.s64 %0, %0, %1;" : "+l"(at[n / 3][n % 3]) : "l"(static_cast<int64_t>(bytes)));
  }
};

// The sizes of a format. A chunk is its slices and then its header. A slice has OWN words for each lane, and then
// PAIRED words for each two. The header has a word for each of SHARES, which so many lanes share; 0 leaves it out.
template <int BLOCK_VALUES, int BYTES_OF_BLOCK, int SLICES_OF_CHUNK, int OWN, int PAIRED, int... SHARES>
struct Shape {
  static constexpr int VALUES = BLOCK_VALUES, BLOCK_BYTES = BYTES_OF_BLOCK, SLICES = SLICES_OF_CHUNK;
  static constexpr int SLICE_WORDS = OWN + PAIRED, SLICE_BYTES = 128 * OWN + 64 * PAIRED, HEADER_WORDS = sizeof...(SHARES);
  static constexpr int BYTES = ((SLICES * SLICE_BYTES) + ... + (SHARES ? 128 / (SHARES + !SHARES) : 0));
  static_assert(BYTES == TILE_ROWS * SLICES * SLICE_COLUMNS / VALUES * BLOCK_BYTES, "a chunk is as large as in the file");
  // What undoes SHRINK.
  static constexpr float GAIN = 1 / SHRINK;
  static constexpr bool INTEGER = false;    // see levels.cuh
  static constexpr bool WIDE_GRID = false;  // see signed_grid.cuh

  struct Slice { uint32_t w[SLICE_WORDS]; };
  struct Header { uint32_t w[HEADER_WORDS ? HEADER_WORDS : 1]; };

  // A lane's own words are loaded in pieces of four, two and one, and its paired words in one piece.
  static DEVICE constexpr int piece_words(int n) { return n >= OWN ? PAIRED : n < OWN / 4 * 4 ? 4 : n < OWN / 2 * 2 ? 2 : 1; }

  static DEVICE int slice_offset(int n) {
    if (n >= OWN) return 128 * OWN + 4 * (lane_id() / 2 * PAIRED + n - OWN);
    const int size = piece_words(n), within = n & (size - 1);
    return 128 * (n - within) + 4 * (lane_id() * size + within);
  }

  // Calls visit(n, share, offset of the first lane's) for each word of the header.
  template <class Visit>
  static DEVICE void each_header_word(Visit visit) {
    constexpr int shares[] = {SHARES..., 0};
    int offset = SLICES * SLICE_BYTES;
#pragma unroll
    for (int n = 0; n != HEADER_WORDS; n++)
      if (shares[n]) visit(n, shares[n], offset), offset += 128 / shares[n];
  }

  static DEVICE void load_header(Header& header, const Cursor& chunk, bool wanted) {
    each_header_word([&](int n, int share, int offset) { load_weights(header.w[n], chunk.piece(1, share) + offset, wanted); });
  }

  template <int N = 0>
  static DEVICE void load_slice(Slice& slice, const Cursor& chunk, int index, bool wanted) {
    if constexpr (N < SLICE_WORDS) {
      load_words<piece_words(N)>(slice.w + N, chunk.piece(piece_words(N), N < OWN ? 1 : 2) + 128 * N + index * SLICE_BYTES, wanted);
      load_slice<N + piece_words(N)>(slice, chunk, index, wanted);
    }
  }

  template <class Source>
  static DEVICE uint32_t header_word(const Source&, int) { return 0; }
};

// A chunk of one tile's weights, as a lane holds it.
template <class Format>
struct Weights {
  typename Format::Header header;
  typename Format::Slice slices[Format::SLICES];

  DEVICE void load(const Cursor& chunk) {
    Format::load_header(header, chunk, true);
#pragma unroll
    for (int i = 0; i < Format::SLICES; i++) Format::load_slice(slices[i], chunk, i, true);
  }
};

// Writes this lane's part of a chunk. Lanes that share a word write the same value.
template <class Format>
DEVICE void pack_general(const PackSource& file, int type, char* chunk) {
  RunSource<Format> source = {file, type};
  Format::each_header_word([&](int n, int share, int offset) {
    reinterpret_cast<uint32_t*>(chunk + offset)[lane_id() / share] = Format::header_word(source, n);
  });
#pragma unroll 1
  for (int slice = 0; slice < Format::SLICES; slice++, chunk += Format::SLICE_BYTES, source.file.first_column += SLICE_COLUMNS) {
#pragma unroll 1
    for (int n = 0; n < Format::SLICE_WORDS; n++) *reinterpret_cast<uint32_t*>(chunk + Format::slice_offset(n)) = Format::slice_word(source, n);
  }
}

// Each of the low four nibbles of `selector` picks one of the 8 bytes, or with its top bit set that byte's sign, 8 times.
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

// The pair of step(row) * lift for the two rows.
template <class Step>
DEVICE uint32_t steps_of_rows(Step step, float lift = LIFT) { return make_pair(step(0) * lift, step(1) * lift); }

// Turns pairs of codes into step * (code - centre). The centre is 0 or a power of 2, so its product is exact.
// The second row's codes, and so its centre, may be `second` times too large.
DEVICE void scale_codes(uint32_t (&a)[16], uint32_t steps, uint32_t centre, uint32_t second = 1) {
  const uint32_t offsets = centre ? multiply_pair(steps, PAIR_MINUS_ZERO + centre + (centre * second << 16)) : PAIR_MINUS_ZERO;
#pragma unroll
  for (int i = 0; i < 16; i++) a[i] = fma_pair(a[i], both(steps, i % 2), centre ? both(offsets, i % 2) : offsets);
}

// Turns pairs of codes into step(row) * code + offset(row). They are centred first, so that rounding the step and the
// offset to bfloat16 costs less.
template <class Step, class Offset>
DEVICE void scale_and_offset_codes(uint32_t (&a)[16], Step step, Offset offset, int centre, int second = 1) {
  const uint32_t steps = steps_of_rows(step, 1);
  const uint32_t offsets = steps_of_rows([&](int row) { return fmaf(step(row), centre, offset(row)); }, SHRINK);
#pragma unroll
  for (int i = 0; i < 16; i++) a[i] = fma_pair(fma_pair(a[i], exact_pair(i % 2 ? LIFT / second : LIFT), exact_pair(-centre * SHRINK)), both(steps, i % 2), both(offsets, i % 2));
}
