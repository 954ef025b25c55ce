// How the blocks of gemv_mixture.cu learn which hidden rows are written.
//
// Gated jobs are taken in order, so all are done that come before every team's current one. A fence takes microseconds while the memory
// is busy, so two warps that do nothing else pass that number on.
#pragma once

#include <limits.h>

#include "mixture.cuh"

constexpr int JOB_BITS = 20;

struct Progress {
  int teams[MIXTURE_TEAMS];  // each one's current job
  int done;                  // the first job that some block has not done
  uint32_t launch;           // its number, above JOB_BITS

  // Run by a warp.
  static DEVICE int read(int* word) { return __shfl_sync(ALL_LANES, lane_id() == 0 ? atomicOr(word, 0) : 0, 0); }
  DEVICE int of_block(const Mixture& args) { return __reduce_min_sync(ALL_LANES, lane_id() < args.teams ? atomicOr(teams + lane_id(), 0) : INT_MAX); }

  // Run by a thread, after a barrier among those that wrote.
  DEVICE void move_on(int team, int job) { __threadfence_block(), atomicExch(teams + team, job); }

  // Run by a warp.
  DEVICE void await(int jobs) {
    while (read(&done) < jobs) __nanosleep(40);
  }

  // Run by a warp.
  DEVICE void publish(const Mixture& args, int jobs) {
#pragma unroll 1
    for (int published = -1; published < jobs; __nanosleep(100)) {
      const int now = min(of_block(args), jobs);
      if (now > published) __threadfence(), store_if(args.progress + blockIdx.x, launch + now, lane_id() == 0);
      published = now;
    }
  }

  // Run by a warp. It starts near the end, since writes to a line that others poll are slow.
  DEVICE void collect(const Mixture& args, int jobs) {
    while (of_block(args) + 2 * args.teams * static_cast<int>(gridDim.x) < jobs) __nanosleep(200);
#pragma unroll 1
    for (int least = -1; least < jobs; __nanosleep(100)) {
      uint32_t words[MIXTURE_BLOCKS / 32];
#pragma unroll
      for (int i = 0; i < MIXTURE_BLOCKS / 32; i++) words[i] = poll(args.progress + min(32 * i + lane_id(), gridDim.x - 1));
      int own = INT_MAX;
#pragma unroll
      for (const uint32_t word : words) own = min(own, static_cast<int>(word - launch));
      const int now = __reduce_min_sync(ALL_LANES, own);
      if (now > least) __threadfence();
      if (now > least && lane_id() == 0) atomicExch(&done, now);
      least = now;
    }
  }
};
