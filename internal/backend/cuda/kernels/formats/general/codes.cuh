// The two ways to store a code for each weight. Both fill WORDS words of a slice, and unpack to pairs of
// level + CENTRE, times SECOND in the second row.
#pragma once

#include "format.cuh"
#include "grids.cuh"

// Codes that are their own levels, but for the centre. The low bits fill the first words, and the high bits the rest.
template <int BITS>
struct Linear {
  static constexpr int WORDS = BITS, CENTRE = 1 << (BITS - 1), LOW = BITS == 8 ? 8 : BITS < 4 ? 2 : 4, HIGH = BITS - LOW;
  // Below 4 bits shifts are the limit, so both rows share each, and the second row's code comes out SECOND times too large.
  static constexpr int SECOND = BITS < 4 ? 4 : 1;

  // Where register i has its high bits, among the lower halves of the words that hold them.
  static DEVICE constexpr int high_bit(int i) { return SECOND > 1 ? i / 4 * 4 + i % 2 * 2 + i / 2 % 2 : i * HIGH; }

  static DEVICE int level(uint32_t code) { return static_cast<int>(code) - CENTRE; }

  // The two values of a register lie 16 bits apart, so that one shift and one mask extract both.
  template <class Source, class Code>
  static DEVICE uint32_t pack(const Source& source, int n, Code code) {
    if constexpr (HIGH > 0)
      if (n >= LOW) return join<HIGH>([&](unsigned bit) {
        const int at = 16 * (n - LOW) + bit % 16;
        return code(source.in_register(SECOND > 1 ? high_bit(at) : at / HIGH, bit / 16)) >> LOW;  // That order is its own inverse.
      });
    return join<LOW>([&](unsigned bit) { return code(source.in_register((16 * n + bit % 16) / LOW, bit / 16)); });
  }

  static DEVICE void unpack(const uint32_t* w, uint32_t (&a)[16]) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const int up = SECOND > 1 ? i % 2 * 2 : 0;
      a[i] = w[i * LOW / 16] >> (i * LOW % 16 - up) & ((1 << LOW) - 1) * 0x00010001 << up;
      if constexpr (HIGH > 0) a[i] = insert_bits(moved(w[LOW + high_bit(i) / 16], high_bit(i) % 16, LOW + up), ((1 << HIGH) - 1) * 0x00010001 << (LOW + up), a[i]);
    }
  }
};

// Nibbles that choose among 16 levels, which are the signed bytes of four words. Word n has 8 columns of row n/2.
template <uint32_t L0, uint32_t L1, uint32_t L2, uint32_t L3>
struct Levels {
  static constexpr int WORDS = 4, CENTRE = 128, SECOND = 1;

  static DEVICE int level(uint32_t code) { return static_cast<int8_t>(code < 8 ? pick_bytes(L0, L1, code) : pick_bytes(L2, L3, code - 8)); }

  template <class Source, class Code>
  static DEVICE uint32_t pack(const Source& source, int n, Code code) {
    return join<4>([&](unsigned bit) { return code(source.own(n / 2, 8 * (n % 2) + bit / 4)); });
  }

  static DEVICE void unpack(const uint32_t* w, uint32_t (&a)[16]) {
    constexpr uint32_t BIAS = 0x80808080;
#pragma unroll
    for (int n = 0; n < 8; n++) {
      const uint32_t word = w[n / 2], among_eight = (word & 0x77777777) >> 16 * (n % 2);
      const uint32_t which_eight = insert_bits(word >> 1, 0x44444444, 0x32103210) >> 16 * (n % 2);
      const uint32_t bytes = pick_bytes(pick_bytes(held(L0 ^ BIAS), L1 ^ BIAS, among_eight), pick_bytes(held(L2 ^ BIAS), L3 ^ BIAS, among_eight), which_eight);
      a[4 * (n % 4) + n / 4] = pick_bytes(bytes, 0, 0x4140), a[4 * (n % 4) + 2 + n / 4] = pick_bytes(bytes, 0, 0x4342);
    }
  }
};

using IQ4Levels = Levels<LEVELS_IQ4_NL[0], LEVELS_IQ4_NL[1], LEVELS_IQ4_NL[2], LEVELS_IQ4_NL[3]>;
using FP4Levels = Levels<LEVELS_MXFP4[0], LEVELS_MXFP4[1], LEVELS_MXFP4[2], LEVELS_MXFP4[3]>;

// Nibble i of those that some bytes hold, first in their low halves and then in their high ones.
DEVICE uint32_t split_nibble(const uint8_t* bytes, int count, int i) { return bytes[i % count] >> 4 * (i / count) & 15; }

// Field i of those that bytes hold in order.
template <int BITS>
DEVICE uint32_t field_at(const uint8_t* bytes, int i) { return bytes[i * BITS / 8] >> i * BITS % 8 & ((1 << BITS) - 1); }
