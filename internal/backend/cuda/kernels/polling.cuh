// The receiving end of a polled sum. peers.cuh has the sending one.
#pragma once

#include "activations.cuh"
#include "peers.cuh"

// An all-reduce of few rows in one kernel, with no barrier.
struct Polling {
  PolledSum sum;
  char* slots;
  uint64_t slot_bytes;
  Watchdog watchdog;
  const bf16* part;
  Sink sink;
  int stride, width;
  int sent;  // The last kernel sends the part as it makes it, which it does once it has read all its inputs.
};

// Run by a warp. A lane waits for its values from `count` ranks, or from LOADS if that is fewer, clears them, and adds them to the sum.
// `first` is their place in the slot of first_rank.
template <int LOADS>
DEVICE float4 poll_sum(const Polling& args, float4 sum, char* first, int first_rank, int count) {
  const auto slot = [&](uint32_t i) { return reinterpret_cast<uint2*>(first + row_offset(i, args.slot_bytes)); };
  Watchdog::Patience patience;
  uint2 parts[LOADS];
#pragma unroll
  for (uint2& part : parts) part = never_zero(uint2{});
  const auto gives_up = [&] {
    int late = -1;
#pragma unroll
    for (int i = LOADS - 1; i >= 0; i--) late = has_come(parts[i]) ? late : i;
    return __all_sync(ALL_LANES, late < 0 || args.watchdog.overdue(patience, first_rank + late));
  };
  uint32_t least;
  do {
    least = 1;
#pragma unroll
    for (int i = 0; i < LOADS; i++) poll_if(parts[i], slot(i), i < count);
#pragma unroll
    for (const uint2& part : parts) least = min(least, min(part.x, part.y));
  } while (__any_sync(ALL_LANES, least == 0) && !(patience.due() && gives_up()));
#pragma unroll
  for (int i = 0; i < LOADS; i++) sum = sum + widen(parts[i]), store_if(slot(i), uint2{}, i < count);
  return sum;
}

// Run by a warp, once this rank's part is sent. Returns the sum of four columns, or zeros past the row's end.
DEVICE float4 receive_sum(const Polling& args, int row, int column, uint32_t round) {
  constexpr int LOADS = 8;  // in flight together
  const Outbox& outbox = args.sum.outbox;
  const int owner = args.sum.owner(column), slice = args.sum.slice, place = args.sum.place(row, column, round);
  const auto slot = [&](int rank, int place) { return kept(args.slots + row_offset(rank, args.slot_bytes) + place * sizeof(uint2)); };
  char* const from_owner = slot(owner, place + slice);
  const bool adds = column < args.width && (!slice || owner == outbox.own);
  if (!slice || __any_sync(ALL_LANES, adds)) {
    float4 sum = {};
#pragma unroll 1
    for (int done = 0; done < outbox.members; done += LOADS) sum = poll_sum<LOADS>(args, sum, slot(done, place), done, adds ? outbox.members - done : 0);
    if (!slice) return widen(narrow(sum));
    outbox.post_to_all(place + slice, never_zero(narrow(sum)), adds);
  }
  return poll_sum<1>(args, {}, from_owner, owner, column < args.width);
}
