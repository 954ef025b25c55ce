// Exact top-k of scores by a block of 256, 512 or 1,024 threads. A NaN counts as minus infinity, and ties go to the lower position.
//
// Every instruction is run by up to 32 warps on one multiprocessor, so their number is what counts.
#pragma once

#include "radix_select.cuh"

// The scores that a thread has in registers at a time. Of a longer list, some may be read again for the second pass.
EXPORT constexpr int HELD_SCORES = 16;
// The most scores that are compared with each other. A list of the best k needs room for so many more.
EXPORT constexpr int MOST_COMPARED = 256;

DEVICE float comparable(float score) { return fmaxf(score, -INFINITY); }

// The worst of the best k.
struct Cutoff {
  float score;
  int position;

  DEVICE bool admits(float other, int other_position) const { return other > score || (other == score && other_position <= position); }
};

// Scores at address(index), which may be read in aligned fours, up to the next multiple of 4.
template <class Address, class Position>
struct Scores {
  int count;
  Address address;
  Position position;

  DEVICE Scores(int count, Address address, Position position) : count(count), address(address), position(position) {}
  DEVICE float at(int index) const { return comparable(*address(index)); }
};

// Two bins for each thread, of even width over the range of a sample. Bin 0 is for what is past the list's end.
struct Bins {
  float scale, bias;
  int steps;

  DEVICE Bins(float low, float high) : scale(fmaxf(fminf(__fdividef(1, high - low), 1e30f), 0)), bias(-low * scale), steps(2 * blockDim.x - 2) {}

  // Run by the whole block, with a score from each thread.
  static DEVICE Bins over(float sample) {
    const uint32_t key = sort_key(sample);
    const bool usable = isfinite(sample);
    const uint2 ends = from_each_warp(uint2{__reduce_max_sync(ALL_LANES, usable ? key : 0), __reduce_max_sync(ALL_LANES, usable ? ~key : 0)}, uint2{});
    return {sort_key_value(~__reduce_max_sync(ALL_LANES, ends.y)), sort_key_value(__reduce_max_sync(ALL_LANES, ends.x))};
  }

  // It never falls as the score rises, whatever the range. The bits of a subnormal number are an integer.
  DEVICE uint32_t of(float score) const { return __float_as_uint(fmaf(__saturatef(fmaf(score, scale, bias)), __int_as_float(steps), __int_as_float(1))); }

  // About the highest score of a bin.
  DEVICE float top_of(int bin) const { return (__fdividef(bin - 0.5f, steps) - bias) * reciprocal_fast(scale); }
};

// The least and the largest of the lanes' finite scores.
DEVICE float2 range_in_warp(float score) {
  const uint32_t key = sort_key(score);
  const bool usable = isfinite(score);
  return {sort_key_value(__reduce_min_sync(ALL_LANES, usable ? key : UINT_MAX)), sort_key_value(__reduce_max_sync(ALL_LANES, usable ? key : 0))};
}

// A thread's share of a run of HELD_SCORES * blockDim.x scores, and then their bins in their place.
struct HeldScores {
  static constexpr int VECTORS = HELD_SCORES / 4;
  uint4 held[VECTORS];
  int first;

  DEVICE int index(int vector) const { return first + 4 * (vector * blockDim.x + threadIdx.x); }

  template <class List>
  DEVICE void load(const List& scores, int from) {
    first = from;
#pragma unroll
    for (int i = 0; i < VECTORS; i++)
      if (index(i) < scores.count) held[i] = *reinterpret_cast<const uint4*>(scores.address(index(i)));
  }

  // Calls visit(bin, index), and first turns the scores into bins if there are any.
  template <class Visit>
  DEVICE void each(int count, const Bins* bins, Visit visit) {
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
      const int at = index(i), left = count - at;
      if (left <= 0) break;
      uint4& v = held[i];
      const auto bin = [&](uint32_t bits) { return bins->of(__uint_as_float(bits)); };
      if (bins) v = {bin(v.x), left > 1 ? bin(v.y) : 0, left > 2 ? bin(v.z) : 0, left > 3 ? bin(v.w) : 0};
      visit(v.x, at), visit(v.y, at + 1), visit(v.z, at + 2), visit(v.w, at + 3);
    }
  }
};

// The bins of the two runs before the held one, two in a word, which spares reading their scores again.
struct EarlierBins {
  uint2 runs[2][HeldScores::VECTORS];
  int count = 0;

  DEVICE void push(const HeldScores& from) {
#pragma unroll
    for (int i = 0; i < HeldScores::VECTORS; i++) {
      const uint4 bins = from.held[i];
      runs[1][i] = runs[0][i], runs[0][i] = {bins.x | bins.y << 16, bins.z | bins.w << 16};
    }
    count = min(count + 1, 2);
  }

  DEVICE void pop(HeldScores& to) {
#pragma unroll
    for (int i = 0; i < HeldScores::VECTORS; i++) {
      const uint2 pairs = runs[0][i];
      to.held[i] = {pairs.x & 0xffff, pairs.x >> 16, pairs.y & 0xffff, pairs.y >> 16}, runs[0][i] = runs[1][i];
    }
    to.first -= HELD_SCORES * blockDim.x, count--;
  }
};

// Finds the bin of the kth best score, and replaces each bin's count by that of the bins above it.
DEVICE Threshold accumulate_bins(RadixScratch& s, int k) {
  const uint32_t upper = 2 * (blockDim.x - threadIdx.x) - 1;
  int2& mine = *reinterpret_cast<int2*>(s.histogram + upper - 1);
  __syncthreads();
  const int2 counts = mine;
  const int above = sum_of_earlier_threads(counts.x + counts.y), between = above + counts.y;
  mine = {between, above};
  if (above < k && k <= between + counts.x) s.found = k <= between ? Threshold{upper, k - above, counts.y} : Threshold{upper - 1, k - between, counts.x};
  __syncthreads();
  return s.found;
}

// For when the bins do not tell enough scores apart.
template <bool LISTED, class List>
DEVICE Cutoff find_best_by_radix(const List& scores, int k, int* list) {
  const auto each = [&](auto visit) {
#pragma unroll 2
    for (int i = threadIdx.x; i < scores.count; i += blockDim.x) visit(scores.at(i), i);
  };
  const Threshold best = kth_largest([&](auto visit) { each([&](float score, int) { visit(sort_key(score)); }); }, k);
  Cutoff cutoff = {comparable(sort_key_value(best.key)), INT_MAX};
  const auto tied_positions = [&](auto visit) { each([&](float score, int i) { visit(sort_key(score) == best.key ? ~scores.position(i) : 0); }); };
  if (best.ties < best.tied) cutoff.position = min(~kth_largest(tied_positions, best.ties).key, static_cast<uint32_t>(INT_MAX));
  if (!LISTED) return cutoff;
  int& listed = radix_scratch().listed;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  each([&](float score, int i) {
    if (score >= cutoff.score && cutoff.admits(score, scores.position(i))) list[min(atomicAdd(&listed, 1), k)] = i;
  });
  __syncthreads();
  return cutoff;
}

// Finds the best k of at least as many scores, of which there is one or more. With LISTED, their indices are then the first of
// `list`, roughly from the best down, in an order that varies from run to run. That is in shared memory, with room for
// k + MOST_COMPARED.
template <bool LISTED, class List>
DEVICE Cutoff find_best(const List& scores, int k, int* list) {
  __shared__ uint64_t compared[MOST_COMPARED];
  __shared__ Cutoff cutoff;
  RadixScratch& s = *pinned(&radix_scratch());
  list = pinned(list);
  const int run = HELD_SCORES * blockDim.x;
  HeldScores held;
  EarlierBins earlier;
  held.load(scores, 0);
  __syncthreads();  // An earlier selection may still be reading.
  reinterpret_cast<int2*>(s.histogram)[threadIdx.x] = {};
  const Bins bins = Bins::over(held.index(0) >= scores.count ? NAN : __uint_as_float(threadIdx.x % 2 && held.index(3) < scores.count ? held.held[3].x : held.held[0].x));
#pragma unroll 1
  for (;; held.load(scores, held.first + run)) {
    held.each(scores.count, &bins, [&](uint32_t bin, int) { atomicAdd(&s.histogram[bin], 1); });
    if (held.first + run >= scores.count) break;
    if (LISTED) earlier.push(held);
  }
  const Threshold last = accumulate_bins(s, k);
  if (last.tied > MOST_COMPARED) return find_best_by_radix<LISTED>(scores, k, list);

  // A counting sort of the bins that have winners.
#pragma unroll 1
  while (true) {
    held.each(scores.count, nullptr, [&](uint32_t bin, int index) {
      if (LISTED ? bin >= last.key : bin == last.key) list[atomicAdd(&s.histogram[bin], 1)] = index;
    });
    if (held.first == 0) break;
    if (earlier.count > 0) earlier.pop(held);
    else held.load(scores, held.first - run), held.each(scores.count, &bins, [](uint32_t, int) {});
  }
  __syncthreads();
  int* const rest = list + k - last.ties;
  const bool compares = threadIdx.x < last.tied;
  int index;
  Cutoff own;
  uint64_t key;
  if (compares) {
    index = rest[threadIdx.x], own = {scores.at(index), scores.position(index)};
    compared[threadIdx.x] = key = static_cast<uint64_t>(sort_key(own.score)) << 32 | ~static_cast<uint32_t>(own.position);
  }
  __syncthreads();
  if (compares) {
    int rank = 0;
#pragma unroll 4
    for (int i = 0; i < last.tied; i++) rank += compared[i] + (i < threadIdx.x) > key;  // Only a lone rank has equal ones.
    rest[rank] = index;
    if (rank == last.ties - 1) cutoff = own;
  }
  __syncthreads();
  return cutoff;
}

// Calls place(key, look_up(key), rank) for some distinct keys below `end`, and returns their number. key_of(i) is -1 where there is none.
template <class KeyOf, class LookUp, class Place>
DEVICE int rank_keys(int count, int end, KeyOf key_of, LookUp look_up, Place place) {
  __shared__ int warp_totals[32];
  RadixScratch& s = *pinned(&radix_scratch());
  // Each thread looks after a bit for each of 64 keys.
  uint64_t* bits = reinterpret_cast<uint64_t*>(s.histogram);
  const uint32_t window = 64 * blockDim.x;
  // In decode a thread has only this key, whose lookup then runs beside the ranking.
  const int own_key = threadIdx.x < count ? key_of(threadIdx.x) : -1, own_value = look_up(max(own_key, 0));
  int before = 0;
#pragma unroll 1
  for (int first = 0; first < end; first += window) {
    if (first > 0) __syncthreads();
    bits[threadIdx.x] = 0;
    __syncthreads();
    const auto each = [&](auto visit) {
      if (const uint32_t at = own_key - first; at < window) visit(at, true);
#pragma unroll 1
      for (int i = threadIdx.x + blockDim.x; i < count; i += blockDim.x)
        if (const uint32_t at = key_of(i) - first; at < window) visit(at, false);
    };
    each([&](uint32_t at, bool) { atomicOr(s.histogram + at / 32, 1 << at % 32); });
    __syncthreads();
    const int mine = __popcll(bits[threadIdx.x]), through = sum_through_lane(mine);
    if (lane_id() == 31) warp_totals[threadIdx.x / 32] = through;
    __syncthreads();
    const int warp_total = lane_id() < blockDim.x / 32 ? warp_totals[lane_id()] : 0;
    s.list[threadIdx.x] = before + through - mine + __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? warp_total : 0);
    before += __reduce_add_sync(ALL_LANES, warp_total);
    __syncthreads();
    each([&](uint32_t at, bool own) { place(first + at, own ? own_value : look_up(first + at), s.list[at / 64] + __popcll(bits[at / 64] & ((1ull << at % 64) - 1))); });
  }
  return before;
}
