// One token's activations as integers, for gemv_integer.cuh and group_integers.cuh.
//
// Each 256 or 32 columns get a unit, which is a power of 2, and become integers of up to 2^14 of it. So the large ones stay
// exact, and no other is off by more than 2^-14 of their bound. An integer is 256 * high + low, in two signed bytes.
#pragma once

#include "formats/format.cuh"

// In shared memory a chunk has its high bytes, a gap that puts the next in other banks, and its low bytes. Each octet
// has its even columns first, as the levels do.
constexpr int LOW_BYTES = CHUNK_COLUMNS + 64, INTEGERS_BYTES = LOW_BYTES + CHUNK_COLUMNS;

struct Integers {
  uint32_t address;
  float unit;  // infinite if an activation is not finite
  int sum;
};

// Bounds some pairs' magnitudes, as an integer. Their sum keeps a NaN, and costs less than their maximum.
DEVICE uint32_t bound_of(const uint32_t (&pairs)[4]) {
  float bound = fabsf(first_of(pairs[0])) + fabsf(second_of(pairs[0]));
#pragma unroll
  for (int i = 1; i < 4; i++) bound += fabsf(first_of(pairs[i])) + fabsf(second_of(pairs[i]));
  return __float_as_uint(bound);
}

// The unit for values within a bound.
struct Unit {
  uint32_t exponent;

  DEVICE explicit Unit(uint32_t bound) : exponent(max(bound & 0x7f800000, 14u << 23)) {}
  DEVICE float size() const { return __uint_as_float(exponent) * 0x1p-13f; }

  // Makes the bytes of four values, and returns the sum of their integers.
  DEVICE uint32_t round(float4 values, uint32_t& high, uint32_t& low) const {
    // Adding 1.5 * 2^23 leaves the integer in a float's low bits. The 128 makes its low byte signed, but for the top bit.
    constexpr float ROUNDER = 0x1.8p23f + 128;
    const auto bits = [&](float value) { return __float_as_uint(fmaf(value, __uint_as_float((267u << 23) - exponent), ROUNDER)); };
    const uint32_t first = __byte_perm(bits(values.x), bits(values.y), 0x5140), second = __byte_perm(bits(values.z), bits(values.w), 0x5140);
    high = __byte_perm(first, second, 0x7632), low = __byte_perm(first, second, 0x5410) ^ 0x80808080;
    return bits(values.x) + bits(values.y) + bits(values.z) + bits(values.w) - 4 * __float_as_uint(ROUNDER);
  }
};

// Run by a warp, with an octet of the chunk in each lane.
template <bool WITH_SUM>
DEVICE Integers store_integers(uint4 octet, uint32_t address) {
  const Unit unit(__reduce_max_sync(ALL_LANES, bound_of({octet.x, octet.y, octet.z, octet.w})));
  uint32_t high[2], low[2];
  const uint32_t sum = unit.round({first_of(octet.x), first_of(octet.y), first_of(octet.z), first_of(octet.w)}, high[0], low[0]) +
                       unit.round({second_of(octet.x), second_of(octet.y), second_of(octet.z), second_of(octet.w)}, high[1], low[1]);
  __syncwarp();
  store_shared(address + 8 * lane_id(), high[0], high[1]), store_shared(address + LOW_BYTES + 8 * lane_id(), low[0], low[1]);
  __syncwarp();
  return {address, unit.size(), WITH_SUM ? static_cast<int>(__reduce_add_sync(ALL_LANES, sum)) : 0};
}

// The two sources of integers. `take` returns the next chunk's, and is told whether there is another after it.

// A warp converts each chunk as it comes to it.
struct WarpIntegers {
  const bf16* from;
  uint32_t room;
  uint4 octet;

  DEVICE void start() { octet = load_early(from += 8 * lane_id()); }

  template <bool WITH_SUM>
  DEVICE Integers take(bool more) {
    const uint4 current = octet;
    octet = load_early(from += more * CHUNK_COLUMNS);
    return store_integers<WITH_SUM>(current, room);
  }
};

// Workers that all read the same row convert it together beforehand. A chunk's unit and sum lie in its gap.
struct BlockIntegers {
  uint32_t address;

  // Run by all workers, which must then meet.
  DEVICE void convert(const bf16* row, int chunks, int workers) const {
    constexpr int AT_ONCE = 4;
#pragma unroll 1
    for (int first = warp_id(); first < chunks; first += AT_ONCE * workers) {
      uint4 octets[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) octets[i] = load_early(row + min(first + i * workers, chunks - 1) * CHUNK_COLUMNS + 8 * lane_id());
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        if (first + i * workers >= chunks) break;
        const Integers integers = store_integers<true>(octets[i], address + (first + i * workers) * INTEGERS_BYTES);
        if (lane_id() == 0) store_shared(integers.address + CHUNK_COLUMNS, __float_as_uint(integers.unit), integers.sum);
      }
    }
  }

  DEVICE void start() {}

  template <bool>
  DEVICE Integers take(bool) {
    const uint2 gap = *static_cast<const uint2*>(__cvta_shared_to_generic(address + CHUNK_COLUMNS));
    address += INTEGERS_BYTES;
    return {address - INTEGERS_BYTES, __uint_as_float(gap.x), static_cast<int>(gap.y)};
  }
};
