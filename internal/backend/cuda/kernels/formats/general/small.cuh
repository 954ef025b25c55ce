// Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and IQ4_NL: blocks of 32 codes after a half, d, and in Q4_1 and Q5_1 a second, m.
// weight = d * level, or d * code + m.
#pragma once

#include "codes.cuh"

template <class Codes, bool AFFINE>
struct Small : Shape<32, 2 + 2 * AFFINE + 4 * Codes::WORDS, 2, Codes::WORDS, 1 + AFFINE> {
  static_assert(Codes::SECOND == 1, "both rows are scaled alike");
  static constexpr int BITS = Codes::WORDS;

  static DEVICE uint32_t code(Place p) {
    const uint8_t* codes = p.block + 2 + 2 * AFFINE;
    if (BITS == 8) return codes[p.i] ^ 0x80;
    return BITS == 5 ? split_nibble(codes + 4, 16, p.i) | field_at<1>(codes, p.i) << 4 : split_nibble(codes, 16, p.i);
  }

  static DEVICE float value(Place p) {
    const float d = half_value(read_u16(p.block));
    return AFFINE ? d * code(p) + half_value(read_u16(p.block + 2)) : d * Codes::level(code(p));
  }

  template <class Source>
  static DEVICE uint32_t slice_word(const Source& source, int n) {
    if (n < BITS) return Codes::pack(source, n, [](Place p) { return code(p); });
    return Plane<16, 32, 1>::pack(source, [&](Place p) { return read_u16(p.block + 2 * (n - BITS)); });
  }

  static DEVICE void unpack(const typename Small::Slice& slice, const typename Small::Header&, int, uint32_t (&a)[16], const uint32_t*) {
    const auto d = [&](int row) { return half_of_row(slice.w[BITS], row); };
    Codes::unpack(slice.w, a);
    if constexpr (AFFINE) scale_and_offset_codes(a, d, [&](int row) { return half_of_row(slice.w[BITS + 1], row); }, Codes::CENTRE);
    else scale_codes(a, steps_of_rows(d), Codes::CENTRE);
  }
};
