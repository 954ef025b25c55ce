// How a block of gemv_chain.cu lists its jobs, and brings their weights to a ring in its shared memory.
//
// With more than about 30 KB in flight for each multiprocessor the queues of L2 fill, and every read waits in them, even one that hits.
// Prefetches are then dropped. So both warps here ask for more only as the earlier comes.
#pragma once

#include <limits.h>

#include "chain.cuh"
#include "wgmma.cuh"

// A block has at most so much in flight, or so many jobs on their way to L2 while it waits.
EXPORT constexpr int CHAIN_FLIGHT_BYTES = 40 << 10;
constexpr int PREFETCHED_JOBS = 2;

// Only Hopper takes the copy engine. Later GPUs would need a newer PTX to use it well.
#if HAS_WGMMA
constexpr int LANDED_ARRIVALS = 1;

// Run by a warp, of which so many lanes have a job.
DEVICE void copy_jobs(JobBarriers* barriers, uint32_t to, const char* from, int bytes, int count) {
  if (lane_id() < count) barriers[lane_id()].landed.arrive_expecting(bytes);
  if (lane_id() < count && bytes > 0) barriers[lane_id()].landed.copy_weights(to, from, bytes);
}
#else
constexpr int LANDED_ARRIVALS = 33;

DEVICE void copy_jobs(JobBarriers* barriers, uint32_t to, const char* from, int bytes, int count) {
  if (lane_id() < count) barriers[lane_id()].landed.arrive();
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    const char* const first = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(from), i));
    const uint32_t place = __shfl_sync(ALL_LANES, to, i);
#pragma unroll 4
    for (int at = 16 * lane_id(), end = __shfl_sync(ALL_LANES, bytes, i); at < end; at += 512) copy_async<false>(place + at, first + at, true);
    barriers[i].landed.arrive_after_copies();
  }
}
#endif

// Run by a warp, for a product whose first job is the block's nth.
DEVICE void list_jobs(const Chain& args, const ChainMemory& m, int index, int first_job) {
  const ChainStage& stage = args.stages[index];
  const Portion portion(args, index);
  const bool summed = stage.kind == ALL_SLOTS, parted = stage.kind == BY_PART;
#pragma unroll 1
  for (int job = lane_id(); job < args.jobs[index]; job += 32) {
    const int rest = small_quotient(job, stage.split), part = job - rest * stage.split, tile = small_quotient(rest, stage.streams), stream = rest - tile * stage.streams;
    const bool second = summed ? stream == args.router.used : stream > 0, routed = stage.kind == BY_EXPERT || (summed && !second);
    const Matrix matrix = stage.matrices[second];
    const int all = parted ? stage.copy_chunks : matrix.chunks, first = small_quotient(all * part, stage.split), slot = summed ? stream : portion.copy;
    const int chunks = portion.first_tile + tile < matrix.tiles() ? small_quotient(all * (part + 1), stage.split) - first : 0;
    JobSource source = {matrix.chunk(stage.kind == BY_HEAD ? portion.copy : 0, portion.first_tile + tile, first + parted * portion.copy * all)};
    source.expert_bytes = routed * matrix.tiles() * matrix.chunks * matrix.chunk_bytes, source.bytes = chunks * matrix.chunk_bytes, source.slot = routed * slot;
    int slices, first_slices;
    with_format(matrix.type, [&](auto format) { slices = format.SLICES; });
    with_format(stage.matrices[0].type, [&](auto format) { first_slices = format.SLICES; });
    JobUse use = {};
    use.type = matrix.type, use.chunks = chunks, use.slot = slot, use.slice = summed * stream * stage.copy_chunks * first_slices + first * slices;
    m.sources[first_job + job] = source, m.uses[first_job + job] = use;
    m.barriers[first_job + job].landed.expect(LANDED_ARRIVALS), m.barriers[first_job + job].freed.expect(1);
  }
}

// Run by the loading warp. A turn takes hundreds of cycles, so it looks at several jobs at once.
DEVICE void load_jobs(const Chain& args, const ChainMemory& m, ChainState& state, int jobs) {
  constexpr int WINDOW = 8;
  const int lane = lane_id();
  int next = 0, landed = 0, freed = 0;  // the first job that is not asked for, not there, and not done
  int asked_bytes = 0, next_place = 0, reported = -1;
  bool routed = false;
#pragma unroll 1
  while (next < jobs) {
    const int watched = (lane < WINDOW ? landed : freed) + lane % WINDOW;
    SplitBarrier& barrier = lane < WINDOW ? m.barriers[watched].landed : m.barriers[watched].freed;
    const uint32_t ended = __ballot_sync(ALL_LANES, lane < 2 * WINDOW && watched < next && barrier.ended(0));
    if (!routed && __all_sync(ALL_LANES, state.routed.ended(0))) state.routed.await_together(0), routed = true;  // racecheck follows only a wait.
    const JobSource source = m.sources[min(next + lane, jobs - 1)];
    const int bytes = source.bytes;
    int through = bytes;
#pragma unroll
    for (int step = 1; step < WINDOW; step *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, through, step);
      through += lane >= step ? earlier : 0;
    }
    landed += __ffs(~ended | 1 << WINDOW) - 1, freed += __ffs(~ended >> WINDOW | 1 << WINDOW) - 1;
    const auto bytes_since = [&](int job) { return through + (job < next ? asked_bytes - m.uses[job].start : 0); };
    const bool possible = bytes_since(freed) <= args.ring_bytes && (routed || source.expert_bytes == 0);
    const bool timely = bytes_since(landed) <= (routed ? CHAIN_FLIGHT_BYTES : args.first_flight_bytes) || next + lane == landed;
    const int count = __ffs(~__ballot_sync(ALL_LANES, lane < min(WINDOW, jobs - next) && possible && timely)) - 1;
    if (count > 0) {
      const auto wrapped = [&](int place) { return place < args.ring_bytes ? place : place - args.ring_bytes; };
      const int place = wrapped(next_place + through - bytes), all = __shfl_sync(ALL_LANES, through, count - 1);
      const uint32_t expert = lane < count && source.expert_bytes > 0 ? state.routing[source.slot].expert : 0;
      if (lane < count) m.uses[next + lane].place = place, m.uses[next + lane].start = asked_bytes + through - bytes;
      copy_jobs(m.barriers + next, shared_address(m.ring) + place, source.from + static_cast<size_t>(source.expert_bytes) * expert, bytes, count);
      next += count, asked_bytes += all, next_place = wrapped(next_place + all);
      __syncwarp();
    }
    const int stalled_at = next == jobs ? INT_MAX : landed == next ? next : -1;
    if (stalled_at != reported && lane == 0) atomicExch(&state.stalled_at, stalled_at);
    reported = stalled_at;
  }
}

// Run by a warp, which brings later jobs' weights to L2 while the loader waits for room or for the routing.
DEVICE void prefetch_jobs(const ChainMemory& m, ChainState& state, int jobs) {
#pragma unroll 1
  for (int next = 0; next < jobs;) {
    const int stalled_at = __shfl_sync(ALL_LANES, lane_id() == 0 ? atomicOr(&state.stalled_at, 0) : 0, 0);
    if (stalled_at == INT_MAX) return;
    if (stalled_at < 0) {
      __nanosleep(100);
      continue;
    }
    next = max(next, stalled_at);
    const JobSource source = m.sources[min(next + lane_id(), jobs - 1)];
    uint32_t word = 0;
    if (lane_id() < PREFETCHED_JOBS && source.bytes > 0 && source.expert_bytes == 0) {
      prefetch_bytes(source.from, source.bytes);
      word = poll(reinterpret_cast<const uint32_t*>(source.from + source.bytes) - 1);
    }
    // The vote waits for the last word, and so paces the next turn.
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0; vote.sync.any.pred p, p, 0xffffffff; @p nanosleep.u32 0; }" ::"r"(word));
    next += PREFETCHED_JOBS;
  }
}
