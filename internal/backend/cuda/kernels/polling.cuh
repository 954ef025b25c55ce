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

// Run by a warp. The lanes that want to wait for the values at a place in the slots of so many ranks, clear them, and return their sum.
DEVICE float4 poll_sum(const Polling& args, int place, int first_rank, int ranks, bool wanted) {
  constexpr int LOADS = 8;  // in flight together
  float4 sum = {};
  Watchdog::Patience patience;
#pragma unroll 1
  for (int done = 0; done < ranks; done += LOADS) {
    char* const first = kept(args.slots + (first_rank + done) * args.slot_bytes + place * sizeof(uint2));
    const auto slot = [&](uint32_t i) { return reinterpret_cast<uint2*>(first + static_cast<uint64_t>(i) * static_cast<uint32_t>(args.slot_bytes)); };
    const int count = wanted ? ranks - done : 0;
    uint2 parts[LOADS];
#pragma unroll
    for (uint2& part : parts) part = never_zero(uint2{});
    const auto gives_up = [&] {
      int late = -1;
#pragma unroll
      for (int i = LOADS - 1; i >= 0; i--) late = has_come(parts[i]) ? late : i;
      return __all_sync(ALL_LANES, late < 0 || args.watchdog.overdue(patience, first_rank + done + late));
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
  }
  return sum;
}

// Run by a warp, once this rank's part is sent. Returns the sum of four columns, or zeros past the row's end.
DEVICE float4 receive_sum(const Polling& args, int row, int column, uint32_t round) {
  const Outbox& outbox = args.sum.outbox;
  const int owner = args.sum.owner(column), slice = args.sum.slice, place = args.sum.place(row, column, round);
#pragma unroll 1
  for (bool second = false;; second = true) {
    const bool wanted = column < args.width && (second || !slice || owner == outbox.own);
    const uint2 sum = narrow(poll_sum(args, place + second * slice, second * owner, second ? 1 : outbox.members, wanted));
    if (second || !slice) return widen(sum);
#pragma unroll 1
    for (int turn = 0; turn < outbox.members; turn++)
      if (wanted) reinterpret_cast<uint2*>(outbox.to[outbox.member(turn)])[place + slice] = never_zero(sum);
  }
}
