// One token's product with a format of the common layout, in integers. The codes go to the tensor cores as they are, and the scales
// meet only their sums, which takes a third of the instructions.
//
// Each 32 activations have a unit (see integers.cuh), and take 64 bytes of shared memory: their high bytes, and then their low ones, each
// in the order of the lanes that read them. Quarter q of a chunk has its high bytes in column 2q of the tensor core's operand, and its
// low ones in column 2q+1. So the lane that has that quarter's scales gets its sums.
#pragma once

#include "integers.cuh"
#include "reduce.cuh"

constexpr int UNIT_COLUMNS = 32;

// Run by a warp. Every four lanes have the octets of a unit, and `index` counts those.
DEVICE void store_group_integers(uint4 octet, int index, bool wanted, char* bytes, float* units) {
  uint32_t bound = bound_of({octet.x, octet.y, octet.z, octet.w});
  bound = max(bound, __shfl_xor_sync(ALL_LANES, bound, 1));
  const Unit unit(max(bound, __shfl_xor_sync(ALL_LANES, bound, 2)));
  // A word has two columns of each of two octets.
  const bool odd = index % 2;
  const uint2 own = odd ? uint2{octet.z, octet.w} : uint2{octet.x, octet.y}, given = odd ? uint2{octet.x, octet.y} : uint2{octet.z, octet.w};
  uint32_t* const to = reinterpret_cast<uint32_t*>(bytes) + 4 * (index & ~3) + 4 * odd + (index >> 1 & 1);
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const uint32_t mine = i ? own.y : own.x, other = __shfl_xor_sync(ALL_LANES, i ? given.y : given.x, 1), near = odd ? other : mine, far = odd ? mine : other;
    uint32_t high, low;
    unit.round({first_of(near), first_of(far), second_of(near), second_of(far)}, high, low);
    if (wanted) to[2 * i] = high, to[2 * i + 8] = low;
  }
  if (wanted && index % 4 == 0) units[index >> 2] = unit.size();
}

// As a predicate this is one instruction, and the compiler would make it two.
DEVICE void join_bytes_if(int& sum, int high, int low, bool wanted) {
  asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p mad.lo.s32 %0, %1, 256, %2; }" : "+r"(sum) : "r"(high), "r"(low), "r"(static_cast<int>(wanted)));
}

// Adds this lane's quarter of a chunk to the sums of its two rows.
template <class Format>
DEVICE void multiply_integers(float (&sums)[2], const typename Format::Header& header, const typename Format::Slice* slices, const char* bytes, const float* units) {
  constexpr int QUARTER = Format::SLICES * SLICE_COLUMNS / 4, UNITS = QUARTER / UNIT_COLUMNS, RUNS = Format::GROUP / 16;
  constexpr uint2 ONES = {0x01010101, 0x01010101};
#pragma unroll
  for (int group = 0; group < QUARTER / Format::GROUP; group++) {
    const int unit = group * Format::GROUP / UNIT_COLUMNS;
    uint2 b = reinterpret_cast<const uint2*>(bytes + (lane_id() / 8 * UNITS + unit) * 2 * UNIT_COLUMNS)[lane_id() % 8];
    if (RUNS == 1) b = {group % 2 ? b.y : b.x, 0};
    int dots[2] = {};
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
      const uint2 first = Format::bytes(slices, quarter, RUNS * group);
      const int4 c = mma_of_codes(first, RUNS == 2 ? Format::bytes(slices, quarter, 2 * group + 1) : uint2{}, b);
      join_bytes_if(dots[0], c.x, c.y, quarter == 0 || lane_id() % 4 == quarter), join_bytes_if(dots[1], c.z, c.w, quarter == 0 || lane_id() % 4 == quarter);
    }
    const int4 totals = mma_of_codes(ONES, ONES, b);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const Dequantiser weight = Format::affine(header, group, row);
      sums[row] = fmaf(fmaf(weight.step, dots[row], weight.offset * (256 * totals.x + totals.y)), units[lane_id() % 4 * UNITS + unit], sums[row]);
    }
  }
}
