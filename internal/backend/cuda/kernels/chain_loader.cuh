// How a block of a chain lists its jobs, and brings their weights to a ring in its shared memory.
//
// With more than about 30 KB in flight for each multiprocessor the queues of L2 fill, and every read waits in them, even one that hits.
// Prefetches are then dropped. So both warps here ask for more only as the earlier comes.
#pragma once

#include <limits.h>

#include "chain.cuh"
#include "wgmma.cuh"

// A block has at most so many jobs on their way to L2 while it waits.
constexpr int PREFETCHED_JOBS = 2;

// Only Hopper takes the copy engine. Later GPUs would need a newer PTX to use it well.
#if HAS_WGMMA
constexpr int LANDED_ARRIVALS = 1;

// Run by a warp, of which so many lanes have a job.
DEVICE void copy_jobs(ChainState& state, int turn, uint32_t to, const char* from, int bytes, int count) {
  SplitBarrier& landed = state.barriers(turn + lane_id()).landed;
  if (lane_id() < count) landed.arrive_expecting(bytes);
  if (lane_id() < count && bytes > 0) landed.copy_weights(to, from, bytes);
}
#else
constexpr int LANDED_ARRIVALS = 33;

DEVICE void copy_jobs(ChainState& state, int turn, uint32_t to, const char* from, int bytes, int count) {
  if (lane_id() < count) state.barriers(turn + lane_id()).landed.arrive();
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    const char* const first = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(from), i));
    const uint32_t place = __shfl_sync(ALL_LANES, to, i);
#pragma unroll 4
    for (int at = 16 * lane_id(), end = __shfl_sync(ALL_LANES, bytes, i); at < end; at += 512) copy_async<false>(place + at, first + at, true);
    state.barriers(turn + i).landed.arrive_after_copies();
  }
}
#endif

// Run by the whole block, which must then meet.
DEVICE void start_barriers(ChainState& state, int finishing_warps) {
  constexpr int WARPS = CHAIN_THREADS / 32;
  const int warp = warp_id();
  if (lane_id() > 0 || warp >= WARPS) return;
#pragma unroll
  for (int i = 0; i < OPEN_JOBS; i += WARPS) state.open[i + warp].landed.expect(LANDED_ARRIVALS), state.open[i + warp].freed.expect(1);
  if (warp == WARPS - 1) state.routed.expect(32), state.multiplied.expect(WORKER_THREADS), state.sums_read.expect(32 * finishing_warps), state.stalled_at = -1;
}

DEVICE void list_job(const ChainMemory& m, int job, const char* from, int bytes, int expert_bytes, const JobUse& use) {
  JobSource source = {from};
  source.expert_bytes = expert_bytes, source.bytes = bytes, source.slot = use.slot;
  m.sources[job] = source, m.uses[job] = use;
}

// Run by a warp, for a product whose first job is the block's nth.
template <bool BATCH>
DEVICE void list_jobs(const Chain& args, const ChainMemory& m, int index, int first_job) {
  const ChainStage& stage = args.stages[index];
  const bool summed = !BATCH && stage.kind == ALL_SLOTS, parted = stage.kind == BY_PART;
#pragma unroll 1
  for (int job = lane_id(); job < args.jobs[index]; job += 32) {
    const int round = BATCH ? small_quotient(job, round_jobs(stage)) : 0, own = job - round * round_jobs(stage);
    const Portion portion(args, index, round);
    const int rest = small_quotient(own, stage.split), part = own - rest * stage.split, tile = small_quotient(rest, stage.streams), stream = rest - tile * stage.streams;
    const bool second = summed ? stream == args.router.used : stream > 0, routed = stage.kind == BY_EXPERT || (summed && !second);
    const Matrix matrix = stage.matrices[second];
    const int all = parted ? stage.copy_chunks : matrix.chunks, first = small_quotient(all * part, stage.split);
    JobUse use = {};
    use.type = matrix.type, use.chunks = portion.first_tile + tile < matrix.tiles() ? small_quotient(all * (part + 1), stage.split) - first : 0;
    use.slot = summed ? stream : portion.copy, use.slice = summed * stream * stage.copy_chunks * slices_of(stage.matrices[0].type) + first * slices_of(matrix.type);
    const char* const from = matrix.chunk(stage.kind == BY_HEAD ? portion.copy : 0, portion.first_tile + tile, first + parted * portion.copy * all);
    list_job(m, first_job + job, from, use.chunks * matrix.chunk_bytes, routed * matrix.bytes(), use);
  }
}

// Run by the loading warp. A turn takes hundreds of cycles, so it looks at several jobs at once. Once the routing is known, the state
// has its experts, and an order that leaves out the jobs that it does not need.
template <class State>
DEVICE void load_jobs(const Chain& args, const ChainMemory& m, State& state, int jobs) {
  constexpr int WINDOW = 8;
  const int lane = lane_id();
  int next = 0, landed = 0, freed = 0;  // the first job that is not asked for, not there, and not done
  int asked_bytes = 0, next_place = 0, reported = -1;
  bool routed = false;
  typename State::Order order = {};
#pragma unroll 1
  while (next < jobs) {
    const int watched = (lane < WINDOW ? landed : freed) + lane % WINDOW;
    SplitBarrier& barrier = lane < WINDOW ? state.barriers(watched).landed : state.barriers(watched).freed;
    const uint32_t ended = __ballot_sync(ALL_LANES, lane < 2 * WINDOW && watched < next && barrier.ended(phase_of(watched)));
    if (!routed && __all_sync(ALL_LANES, state.routed.ended(0))) {
      state.routed.await_together(0);  // racecheck follows only a wait.
      routed = true, order = state.order, jobs -= order.left_out();
    }
    const int own = order.job(max(min(next + lane, jobs - 1), 0));
    const JobSource source = m.sources[own];
    const int bytes = source.bytes;
    int through = bytes;
#pragma unroll
    for (int step = 1; step < WINDOW; step *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, through, step);
      through += lane >= step ? earlier : 0;
    }
    landed += __ffs(~ended | 1 << WINDOW) - 1, freed += __ffs(~ended >> WINDOW | 1 << WINDOW) - 1;
    const auto bytes_since = [&](int job) { return through + (job < next ? asked_bytes - m.uses[order.job(job)].start : 0); };
    const bool possible = bytes_since(freed) <= args.ring_bytes && next + lane < min(landed, freed) + OPEN_JOBS && (routed || source.expert_bytes == 0);
    const bool timely = bytes_since(landed) <= (source.expert_bytes > 0 ? args.routed_flight_bytes : args.flight_bytes) || next + lane == landed;
    const int count = __ffs(~__ballot_sync(ALL_LANES, lane < min(WINDOW, jobs - next) && possible && timely)) - 1;
    if (count > 0) {
      const auto wrapped = [&](int place) { return place < args.ring_bytes ? place : place - args.ring_bytes; };
      const int place = wrapped(next_place + through - bytes), all = __shfl_sync(ALL_LANES, through, count - 1);
      const uint32_t expert = lane < count && source.expert_bytes > 0 ? state.expert(source.slot) : 0;
      if (lane < count) m.uses[own].place = place, m.uses[own].start = asked_bytes + through - bytes;
      copy_jobs(state, next, shared_address(m.ring) + place, source.from + static_cast<size_t>(source.expert_bytes) * expert, bytes, count);
      next += count, asked_bytes += all, next_place = wrapped(next_place + all);
      __syncwarp();
    }
    const int stalled_at = next == jobs ? INT_MAX : landed == next ? order.job(next) : -1;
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
    const uint32_t known = __ballot_sync(ALL_LANES, source.expert_bytes == 0);
    if (known % 2 == 0) {
      next += known ? __ffs(known) - 1 : 32;
      continue;
    }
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
