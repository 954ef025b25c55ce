// How a block of ordered attention joins its own segments.
#pragma once

#include "softmax.cuh"
#include "spill.cuh"

// Merges the segments of a block that has all of its queries' keys, exactly as merge_attention would.
template <int N>
struct SegmentMerge {
  Spill<N / 4, 256> spill;
  // Beside the spill these stay in local memory too. With four registers fewer, the loop over tiles could not load its operands ahead.
  SoftmaxMerge merges[2];

  // Takes in the sums of a segment, and leaves the merged result so far in their place. The block has `used` bytes of its shared memory.
  DEVICE void add(char* memory, uint32_t used, float (&sums)[N], Softmax::Ending (&endings)[2], bool any, bool more) {
    const auto totals = spill.view(memory, used);
    SoftmaxMerge first = merges[0], second = merges[1];
    first.next(endings[0].exponent), second.next(endings[1].exponent);
    merges[0] = first, merges[1] = second;
    // Loads are batched by hand: the compiler may not move one above a store that could alias it.
    constexpr int BATCH = 4;
    static_assert(N / 4 % BATCH == 0);
    float4 olds[BATCH];
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
#pragma unroll
      for (int n = 0; i % BATCH == 0 && n < BATCH; n++) olds[n] = any ? totals[i + n] : float4{};
      float* s = sums + 4 * i;
      const float a = endings[0].normaliser, b = endings[1].normaliser;
      const float4 mean = widen({make_pair(s[0] * a, s[1] * a), make_pair(s[2] * b, s[3] * b)}), old = olds[i % BATCH];
      s[0] = first.with(old.x, mean.x), s[1] = first.with(old.y, mean.y), s[2] = second.with(old.z, mean.z), s[3] = second.with(old.w, mean.w);
      if (more) totals[i] = {s[0], s[1], s[2], s[3]};
    }
    endings[0] = {first.normaliser(), first.exponent()}, endings[1] = {second.normaliser(), second.exponent()};
  }
};
