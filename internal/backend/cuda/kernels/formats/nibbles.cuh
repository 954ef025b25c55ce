// A slice of codes of 4, 5 or 6 bits, as the K types of the common layout have it.
//
// A byte has four bits of a column's code in each of the lane's rows: the low ones in the first row, and the high ones in the second.
// So one shift puts the other bits of both beside their four, and the second row's code comes out SECOND times too large.
#pragma once

#include "format.cuh"

template <int BITS>
struct Nibbles {
  static constexpr int MORE = BITS - 4, BYTES = 128 * BITS, SECOND = 16 >> MORE;
  uint4 fours;
  uint2 more;

  template <class Format>
  static DEVICE void pack(const PackSource& source, int slice, char* to) {
    store_by_lane(to, source.gather4<Format, 4>(slice, 0, [](int i, uint32_t code) { return (i % 2 ? code >> MORE : code % 16) << 4 * i; }));
    const auto other_bits = [](int i, uint32_t code) { return (i % 2 ? code % (1 << MORE) : code / 16 << MORE) << (8 * (i / 2 % 2) + 2 * MORE * (i / 4)); };
    if (MORE == 1) store_by_lane(to + 512, source.gather<Format, 16>(slice, 0, other_bits));
    if (MORE == 2) store_by_lane(to + 512, uint2{source.gather<Format, 8>(slice, 0, other_bits), source.gather<Format, 8>(slice, 8, other_bits)});
  }

  template <class Bytes>
  DEVICE void load(Bytes from, bool wanted) {
    load_weights(fours, from + lane_id() * 16, wanted);
    if (MORE == 1) load_weights(more.x, from + 512 + lane_id() * 4, wanted);
    if (MORE == 2) load_weights(more, from + 512 + lane_id() * 8, wanted);
  }

  // The codes of register i.
  DEVICE uint32_t codes(int i) const { return fields(i / 4, 8 * (i / 2 % 2), i % 2, 0x00010001); }

  // Those of a run of 16 columns in each row, as bytes.
  DEVICE uint2 bytes(int run) const { return {fields(run, 0, 0, 0x01010101), fields(run, 0, 1, 0x01010101)}; }

  // A row's codes in the bytes that `ones` marks, of a word from some bit on.
  DEVICE uint32_t fields(int word, int from, int row, uint32_t ones) const {
    const uint32_t four = word_of(fours, word) >> from & ones * (row ? 0xf0 : 0x0f);
    if (MORE == 0) return four;
    const uint32_t others = moved(MORE == 2 && word >= 2 ? more.y : more.x, from + 2 * MORE * word % 8, 4 - MORE);
    return insert_bits(others, ((1 << MORE) - 1) * ones << (row ? 4 - MORE : 4), four);
  }
};
