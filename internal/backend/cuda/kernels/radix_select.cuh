// The kth largest of integer keys, by a block of 256, 512 or 1,024 threads.
#pragma once

#include <limits.h>

#include "reduce.cuh"

// The k largest keys are those above `key`, and `ties` of the `tied` that equal it. If those are the same number, they are
// all from `key` on, which need not be one of them.
struct Threshold {
  uint32_t key;
  int ties, tied;
};

constexpr int RADIX_BINS = 2048, RADIX_LIST = 1024;

struct RadixScratch {
  alignas(8) int histogram[RADIX_BINS];
  uint32_t list[RADIX_LIST];
  int listed;
  Threshold found;
};

// One for all of a kernel's selections.
DEVICE RadixScratch& radix_scratch() {
  __shared__ RadixScratch scratch;
  return scratch;
}

// Finds the bin of the histogram that holds the kth largest entry. The result's key is the bin.
DEVICE Threshold kth_in_histogram(int k) {
  RadixScratch& s = radix_scratch();
  const int own_bins = RADIX_BINS / blockDim.x, upper = RADIX_BINS - 1 - own_bins * threadIdx.x;  // The first thread has the highest.
  __syncthreads();
  int total = 0;
#pragma unroll 2
  for (int i = 0; i < own_bins; i++) total += s.histogram[upper - i];
  int wanted = k - sum_of_earlier_threads(total);
  if (wanted > 0 && wanted <= total) {
    int bin = upper;
    for (; wanted > s.histogram[bin]; bin--) wanted -= s.histogram[bin];
    s.found = {static_cast<uint32_t>(bin), wanted, s.histogram[bin]};
  }
  __syncthreads();
  return s.found;
}

DEVICE void clear_histogram() {
#pragma unroll 2
  for (int bin = threadIdx.x; bin < RADIX_BINS; bin += blockDim.x) radix_scratch().histogram[bin] = 0;
}

// Radix selection, 11 bits a pass. each(visit) calls visit(key) for this thread's keys, of which 0 stands for none.
// There are at least k. Once few are still in question, they move to shared memory.
template <class Each>
DEVICE Threshold kth_largest(Each each, int k) {
  RadixScratch& s = radix_scratch();
  Threshold threshold = {0, k, INT_MAX};
  uint32_t known = 0;
  int listed = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3 && threshold.ties < threshold.tied; pass++) {
    const int shift = max(21 - 11 * pass, 0);
    const auto in_question = [&](uint32_t key) { return (key & known) == threshold.key && key != 0; };
    const auto tally = [&](uint32_t key) {
      if (in_question(key)) atomicAdd(&s.histogram[key >> shift & (RADIX_BINS - 1)], 1);
    };
    clear_histogram();
    if (threadIdx.x == 0 && pass == 0) s.listed = 0;
    if (listed == 0 && threshold.tied <= RADIX_LIST) {
      int mine = 0;
      each([&](uint32_t key) { mine += in_question(key); });
      const int through = sum_through_lane(mine);
      int at = lane_id() == 31 ? atomicAdd(&s.listed, through) : 0;
      at = __shfl_sync(ALL_LANES, at, 31) + through - mine;
      each([&](uint32_t key) {
        if (in_question(key)) s.list[at++] = key;
      });
      listed = threshold.tied;
    }
    __syncthreads();
    if (listed == 0) each(tally);
    for (int i = threadIdx.x; i < listed; i += blockDim.x) tally(s.list[i]);
    const Threshold bin = kth_in_histogram(threshold.ties);
    threshold = {threshold.key | bin.key << shift, bin.ties, bin.tied}, known = ~0u << shift;
  }
  return threshold;
}
