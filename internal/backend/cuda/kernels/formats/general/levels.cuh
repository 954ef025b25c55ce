// What the formats of under 3 bits share. Instructions bound them, not memory, so they unpack only as far as bytes, which
// one token multiplies as integers (gemv_integer.cuh). In place of `unpack` such a format sets INTEGER, and has:
//   levels<BIAS>(slice, header, index, a, grid)  8 registers of level + BIAS, where BIAS is its CENTRE or, if SCALED, 0
//   halves(header)                               d of each row, in the halves of a word
//   scales(slice, header, index)                 if SCALED, an integer for each row, likewise
// weight = d * UNIT * scale * level.
//
// A lane has four octets in a slice: octet e is 8 columns of row e/2.
#pragma once

#include "codes.cuh"

// The unit that does logic and shifts is the busiest, so fields are picked out by dot products, which run beside it.
DEVICE uint32_t half_word(uint32_t word, int half) { return __dp2a_lo(word, 1u << 8 * half, 0u); }

// The register that has the even values of an octet, or its odd ones.
DEVICE constexpr int level_register(int octet, int odd) { return 4 * (octet % 2) + 2 * odd + octet / 2; }

// Sets an octet's registers from a word of nibbles, value j's at bit 4*(j/2) + 16*(j%2), which choose among 8 bytes.
DEVICE void choose_levels(uint32_t (&a)[8], int octet, uint32_t low, uint32_t high, uint32_t ranks) {
  a[level_register(octet, 0)] = pick_bytes(low, high, ranks), a[level_register(octet, 1)] = pick_bytes(low, high, half_word(ranks, 1));
}

// The entry of an octet, whose byte of `low` starts its index, and whose byte of `high` ends it if it is LONG.
template <bool LONG, class Entry = uint32_t, uint32_t STEP = 4>
DEVICE Entry entry_of(const uint32_t* grid, uint32_t low, uint32_t high, int octet) {
  const uint32_t start = held(shared_address(grid));
  const uint32_t address = LONG ? __dp2a_lo(pick_bytes(low, high, octet < 2 ? 0x5140 : 0x7362), STEP << octet % 2 * 8, start) : __dp4a(low, STEP << 8 * octet, start);
  return *static_cast<const Entry*>(__cvta_shared_to_generic(address));
}

// Turns scales that lie one place up in the bits of `mask` into 2 * scale + 1.
DEVICE uint32_t odd_scales(uint32_t scales, uint32_t mask) { return insert_bits(scales, mask, held(0x00010001)); }

// A pair of steps times integers below 128. It is for types of few bits, where rounding d to bfloat16 first is as nothing.
DEVICE uint32_t scaled(uint32_t steps, uint32_t scales) { return fma_pair(scales | PAIR_128, steps, multiply_pair(steps, PAIR_128 | PAIR_MINUS_ZERO)); }

// Turns a slice's pairs of codes into weights, by the format's `halves` and `scales`.
template <class Format>
DEVICE void scale_slice(uint32_t (&a)[16], const typename Format::Slice& slice, const typename Format::Header& header, int index, int centre) {
  uint32_t steps = steps_of_rows([&](int row) { return half_of_row(Format::halves(header), row); }, Format::UNIT * LIFT);
  if constexpr (Format::SCALED) steps = scaled(steps, Format::scales(slice, header, index));
  scale_codes(a, steps, centre);
}

// Any format's `unpack`.
template <class Format>
DEVICE void unpack_pairs(const typename Format::Slice& slice, const typename Format::Header& header, int index, uint32_t (&a)[16], const uint32_t* grid) {
  if constexpr (Format::INTEGER) {
    uint32_t levels[8];
    Format::template levels<Format::CENTRE>(slice, header, index, levels, grid);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const int octet = i / 8 + 2 * (i % 2);
      a[i] = pick_bytes(levels[level_register(octet, 0)], levels[level_register(octet, 1)], 0x8480 + 0x0101 * (i % 8 / 2));
    }
    scale_slice<Format>(a, slice, header, index, Format::CENTRE);
  } else {
    Format::unpack(slice, header, index, a, grid);
  }
}
