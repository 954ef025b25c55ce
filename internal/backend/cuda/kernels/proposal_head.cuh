// The head of a proposal, as decode makes it. It is in HEAD_PARTS parts, each from every so many of the scores, so that blocks can make them
// side by side. A part takes whole bins of a coarse histogram, as many as fit, so it need not sort.
#pragma once

#include "top_k.cuh"

EXPORT constexpr int HEAD_PARTS = 4;

struct HeadScratch {
  int placed;
  uint32_t best_left;  // a sort key

  // Run by the whole block, which must then meet.
  DEVICE void clear() {
    reinterpret_cast<int2*>(radix_scratch().histogram)[threadIdx.x] = {};
    if (threadIdx.x == 0) placed = 0, best_left = 1;
  }
};

// Run by the whole block, for a part's scores. Lists the bits and the indices of up to `most` of the best, and leaves their number and the
// best of the others in the scratch.
DEVICE void choose_head(HeadScratch& s, const float* scores, int count, int most, int2* list) {
  constexpr int HELD = 12;
  RadixScratch& histograms = *pinned(&radix_scratch());
  const int threads = blockDim.x, run = HELD * threads;
  float held[HELD];
  int first = 0;
  // Calls visit(i, index) for as long as any thread has a score.
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      if (i % 2 == 0 && first + i * threads >= count) break;
      visit(i, first + i * threads + static_cast<int>(threadIdx.x));
    }
  };
  asm("" : "+l"(scores));  // The compiler would add up this address again for each load.
  const auto score = [&](int index) { return __ldcg(scores + HEAD_PARTS * static_cast<uint32_t>(min(index, max(count - 1, 0)))); };
  const auto load = [&] { each([&](int i, int index) { held[i] = score(index); }); };
  const float sample = score(lane_id() * count / 32);  // the same in every warp
  load();
  const float low = sort_key_value(__reduce_min_sync(ALL_LANES, sort_key(sample))), high = sort_key_value(__reduce_max_sync(ALL_LANES, sort_key(sample)));
  const Bins bins(low, 2 * high - low);
#pragma unroll 1
  for (;; first += run, load()) {
    each([&](int i, int index) { atomicAdd(&histograms.histogram[index < count ? bins.of(held[i]) : 0], 1); });
    if (first + run >= count) break;
  }
  const uint32_t lowest = count > most ? accumulate_bins(histograms, most + 1).key + 1 : 0;
  float best_left = NAN;
#pragma unroll 1
  for (;; first -= run, load()) {
    uint32_t chosen = 0;
    each([&](int i, int index) {
      const bool there = index < count, taken = there & bins.of(held[i]) >= lowest;
      chosen |= taken << i, best_left = fmaxf(best_left, there & !taken ? comparable(held[i]) : NAN);
    });
    int2* entry = list + (chosen ? atomicAdd(&s.placed, __popc(chosen)) : 0);
    each([&](int i, int index) {
      if (chosen >> i & 1) *entry++ = {__float_as_int(comparable(held[i])), index};
    });
    if (first == 0) break;
  }
  const uint32_t best = __reduce_max_sync(ALL_LANES, best_left == best_left ? sort_key(best_left) : 0);
  if (lane_id() == 0) atomicMax(&s.best_left, best);
  __syncthreads();
}
