// Sums, maxima and order statistics across a warp or a block. Every sum has a fixed order.
#pragma once

#include "hardware.cuh"

// The sum over each run of LANES lanes, in all of them.
template <int LANES = 32>
DEVICE float warp_sum(float x) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

template <int LANES = 32>
DEVICE float warp_max(float x) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// Gives lane i of every warp what warp i passed, or `none` if there is no such warp.
template <class T>
DEVICE T from_each_warp(T value, T none) {
  __shared__ T values[32];
  __syncthreads();  // The previous call may still be reading.
  if (lane_id() == 0) values[threadIdx.x / 32] = value;
  __syncthreads();
  return lane_id() < blockDim.x / 32 ? values[lane_id()] : none;
}

DEVICE float block_sum(float x) { return warp_sum(from_each_warp(warp_sum(x), 0.0f)); }

// The sum of what the earlier warps passed.
DEVICE int sum_of_earlier_warps(int total) {
  const int each = from_each_warp(total, 0);
  return __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? each : 0);
}

// The sum of what this lane and the earlier ones passed.
DEVICE int sum_through_lane(int x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, x, step);
    if (lane_id() >= step) x += earlier;
  }
  return x;
}

// The sum of what the earlier threads passed.
DEVICE int sum_of_earlier_threads(int x) {
  const int through = sum_through_lane(x);
  return through - x + sum_of_earlier_warps(__shfl_sync(ALL_LANES, through, 31));
}

// An integer that sorts as the float does, with both zeros equal. A NaN sorts at one end.
DEVICE uint32_t sort_key(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0f);
  return bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000);
}

DEVICE float sort_key_value(uint32_t key) {
  return __uint_as_float(key ^ (static_cast<int32_t>(~key) >> 31 | 0x80000000));
}

// Calls visit(index, value) for this thread's share of the values, in ascending order. They are aligned to 16
// bytes, and may be read up to the next multiple of 4.
template <class Visit>
DEVICE void for_each_value(const float* values, int count, Visit visit) {
  constexpr int LOADS = 4;  // in flight together
  const int step = 4 * blockDim.x;
  for (int first = 4 * threadIdx.x; first < count; first += LOADS * step) {
    float4 loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (first + i * step < count) loaded[i] = *reinterpret_cast<const float4*>(values + first + i * step);
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const int at = first + i * step;
      if (at < count) visit(at, loaded[i].x);
      if (at + 1 < count) visit(at + 1, loaded[i].y);
      if (at + 2 < count) visit(at + 2, loaded[i].z);
      if (at + 3 < count) visit(at + 3, loaded[i].w);
    }
  }
}

// The k largest values are those above `key` and `ties` of those equal to it.
struct Threshold {
  uint32_t key;
  int ties;
};

// Radix selection by a block of 1,024 threads, 11 bits a pass. 1 <= k <= count.
DEVICE Threshold kth_largest(const float* values, int count, int k) {
  constexpr int BINS = 2048;
  __shared__ int histogram[BINS];
  __shared__ Threshold found;
  Threshold threshold = {0, k};
  uint32_t known = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3; pass++) {
    const int shift = max(21 - 11 * pass, 0);
    const int upper = BINS - 1 - 2 * threadIdx.x;  // Each thread owns two bins, the first thread the highest.
    histogram[upper] = histogram[upper - 1] = 0;
    __syncthreads();
    for_each_value(values, count, [&](int, float value) {
      const uint32_t key = sort_key(value);
      if ((key & known) == threshold.key) atomicAdd(&histogram[key >> shift & (BINS - 1)], 1);
    });
    __syncthreads();
    const int high = histogram[upper], low = histogram[upper - 1];
    const int wanted = threshold.ties - sum_of_earlier_threads(high + low);
    if (wanted > 0 && wanted <= high + low) {
      const uint32_t bin = wanted <= high ? upper : upper - 1;
      found = {threshold.key | bin << shift, wanted <= high ? wanted : wanted - high};
    }
    __syncthreads();
    threshold = found;
    known = ~0u << shift;
  }
  return threshold;
}
