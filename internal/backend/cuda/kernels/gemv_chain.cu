// One token's products in the common layout, each of which reads the last one's results, with the sums and the routing between them.
//
// As launches of their own they would leave the memory idle about half of the time. Here every multiprocessor has one block, in which a
// warp streams the weights of all its stages through a ring, as far ahead as there is room. Results pass between blocks as polled mail
// (see peers.cuh), so all must be resident together.
#define WEIGHTS_ARE_READ_ONCE
#include "chain_loader.cuh"
#include "group_integers.cuh"

DEVICE float* units_of(const ChainStage& stage, const ChainMemory& m) { return reinterpret_cast<float*>(m.activations + 2 * stage.columns); }

DEVICE bool is_missing(const uint4& words) { return min(min(words.x, words.y), min(words.z, words.w)) == 0; }

// Run by the workers. Brings a product's input to shared memory.
DEVICE void stage_input(const ChainStage& stage, int copy, const ChainMemory& m) {
  constexpr int AT_ONCE = 2;
  const uint4* const from = reinterpret_cast<const uint4*>(stage.in.staged + copy * stage.in.head_step);
  const int octets = stage.columns >> 3;
#pragma unroll 1
  for (int start = 32 * warp_id(); start < octets; start += AT_ONCE * WORKER_THREADS) {
    const auto index = [&](int n) { return start + n * WORKER_THREADS + lane_id(); };
    uint4 loaded[AT_ONCE] = {};
    bool wanted[AT_ONCE] = {index(0) < octets, index(1) < octets};
    do {
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++) poll_if(loaded[n], from + index(n), wanted[n]);
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++) wanted[n] &= is_missing(loaded[n]);
    } while (stage.polled && __any_sync(ALL_LANES, wanted[0] | wanted[1]));
    if (stage.integers) {
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++) store_group_integers(loaded[n], index(n), index(n) < octets, m.activations, units_of(stage, m));
    } else {
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++)
        if (index(n) < octets) reinterpret_cast<uint4*>(m.activations)[index(n)] = loaded[n];
    }
  }
}

// Adds a chunk's products to the sums, as mma has them. In integers each lane has a quarter of its rows', in the first and the third.
template <class Format, bool INTEGERS>
DEVICE void multiply_chunk(float (&sums)[4], SharedBytes chunk, const char* activations, const float* units) {
  typename Format::Header header;
  typename Format::Slice slices[Format::SLICES];
  Format::load_header(header, chunk, true);
#pragma unroll
  for (int i = 0; i < Format::SLICES; i++) Format::load_slice(slices[i], chunk, i, true);
  if constexpr (INTEGERS) {
    float rows[2] = {sums[0], sums[2]};
    multiply_integers<Format>(rows, header, slices, activations, units);
    sums[0] = rows[0], sums[2] = rows[1];
  } else {
    const typename Format::Scales scales = Format::decode_scales(header);
#pragma unroll
    for (int i = 0; i < Format::SLICES; i++) {
      uint32_t a[16], b[4];
      Format::unpack(slices[i], scales, i, a);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        load_fragments(b, shared_address(activations) + 128 * i + 64 * half + lane_id() / 8 * 16);
        mma(sums, a + 8 * half, b[0], b[1]), mma(sums, a + 8 * half + 4, b[2], b[3]);
      }
    }
  }
}

// Run by a worker, for its turns among a stage's jobs.
template <bool INTEGERS>
DEVICE void multiply(const ChainStage& stage, const ChainMemory& m, ChainState& state, int first_job, int jobs) {
#pragma unroll 1
  for (int job = warp_id(); job < jobs; job += CHAIN_WORKERS) {
    JobBarriers& barriers = m.barriers[first_job + job];
    barriers.landed.await_together(0);
    const JobUse use = m.uses[first_job + job];
    float sums[4] = {}, gain = 1;
    with_format(use.type, [&](auto format) {
      if constexpr (!INTEGERS || format.GROUP > 0) {
        const char *chunk = m.ring + use.place, *activations = m.activations + 128 * use.slice;
        const float* units = units_of(stage, m) + 2 * use.slice;
#pragma unroll 1
        for (int left = use.chunks; left > 0; left--, chunk += format.BYTES, activations += 128 * format.SLICES, units += 2 * format.SLICES)
          multiply_chunk<decltype(format), INTEGERS>(sums, {chunk}, activations, units);
      }
      gain = format.GAIN;
    });
    // Two lanes of every four each end with a row.
    const bool lower = lane_id() & 1;
    float sum = lower ? sums[2] : sums[0];
    if (INTEGERS) sum += __shfl_xor_sync(ALL_LANES, lower ? sums[0] : sums[2], 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    else sum *= gain;
    if (stage.kind == ALL_SLOTS) sum = weighted(sum, state.routing[use.slot]);
    if (lane_id() % 4 < 2) state.sums[job][lane_id() / 4 + 8 * lower] = sum;
    __syncwarp();
    if (lane_id() == 0) barriers.freed.arrive();
  }
}

// Lane i has the round of block i of the chain's first sum. Only the last sum moves it on.
DEVICE uint32_t first_rounds(const Chain& args) { return args.sum_count > 0 ? poll(args.sums[0].sum.state->rounds + lane_id()) : 0; }

// Run by the workers.
DEVICE void receive_ranks_sum(const Chain& args, const ChainStage& stage, int block, uint32_t rounds) {
  const Polling& polling = args.sums[stage.sum];
  const uint32_t round = __shfl_sync(ALL_LANES, rounds, block) + stage.sum;
  if (warp_id() < COLLECTIVE_THREADS / 32) {
    const int column = 4 * (block * COLLECTIVE_THREADS + threadIdx.x);
    const Sink::Operands operands = stage.sink.operands(0, column, polling.width - column);
    deliver(stage, column, receive_sum(polling, 0, column, round), polling.width - column, operands);
  }
  barrier_sync(SUM_RECEIVED, WORKER_THREADS);
  if (threadIdx.x == 0 && stage.sum == args.sum_count - 1) polling.sum.state->rounds[block] = round + 1;
}

DEVICE void work(const Chain& args, const ChainMemory& m, ChainState& state, uint32_t stages) {
  // Mail from the last kernel comes sooner than its end.
  bool waited = false;
  uint32_t rounds = 0;
#pragma unroll 1
  for (int first_job = 0, products = 0; stages != 0; stages &= stages - 1) {
    const int index = __ffs(stages) - 1, jobs = args.jobs[index];
    const ChainStage& stage = args.stages[index];
    if (!waited && !(index == 0 && stage.polled)) {
      pdl_wait(), rounds = first_rounds(args), waited = true;
    }
    if (stage.kind == RANKS_SUM) {
      receive_ranks_sum(args, stage, blockIdx.x - args.first_blocks[index], rounds);
    } else {
      if (stage.kind == ALL_SLOTS) state.routed.await_together(0);
      stage_input(stage, Portion(args, index).copy, m);
      if (products > 0) state.sums_read.await_together(products - 1);
      products++;
      barrier_sync(STAGED, WORKER_THREADS);
      if (stage.integers) multiply<true>(stage, m, state, first_job, jobs);
      else multiply<false>(stage, m, state, first_job, jobs);
      barrier_sync(MULTIPLIED, WORKER_THREADS + 32);
    }
    first_job += jobs;
  }
}

// Run by a warp.
DEVICE float await_scale(const ChainStage& stage) {
  if (stage.polled && stage.in.squares) {
#pragma unroll 1
    for (bool late = true; __any_sync(ALL_LANES, late);) {
      constexpr int LOADS = 4;
      uint4 words[LOADS];
      late = false;
#pragma unroll 1
      for (int start = 0; start < (stage.in.parts >> 2); start += 32 * LOADS) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) words[i] = poll(reinterpret_cast<const uint4*>(stage.in.squares) + min(start + 32 * i + lane_id(), (stage.in.parts >> 2) - 1));
#pragma unroll
        for (int i = 0; i < LOADS; i++) late |= is_missing(words[i]);
      }
    }
  }
  return stage.in.scale<32, true>(0);
}

// Run by the finishing warp, which is what the epilogue warp is to gemv. Every four lanes have a tile.
DEVICE void finish(const Chain& args, ChainState& state, uint32_t stages) {
  const int lane = lane_id();
  const uint64_t slot = lane < args.sums[0].sum.outbox.members ? reinterpret_cast<uint64_t>(args.sums[0].sum.outbox.to[lane]) : 0;
  pdl_wait();
  pdl_launch_dependents();
  const uint32_t rounds = first_rounds(args);
#pragma unroll 1
  for (; stages != 0; stages &= stages - 1) {
    const int index = __ffs(stages) - 1;
    const ChainStage& stage = args.stages[index];
    if (stage.kind >= ROUTING) continue;
    const Portion portion(args, index);
    const int within = portion.first_tile * TILE_ROWS + 4 * lane, column = portion.copy * stage.sink.head_step + within;
    const int valid = lane < 4 * stage.block_tiles ? stage.matrices[0].rows - within : 0, parts = stage.kind == ALL_SLOTS ? stage.streams * stage.split : stage.split;
    const float* const sums = state.sums[valid > 0 ? lane / 4 * stage.streams * stage.split : 0] + 4 * (lane % 4);
    const Sink::Operands operands = stage.sink.operands(0, column, valid);
    const uint32_t round = __shfl_sync(ALL_LANES, rounds, column / (4 * COLLECTIVE_THREADS)) + stage.sum;
    float scale = 1;
    if (stage.kind != BY_PART || blockIdx.x == args.first_blocks[index]) scale = await_scale(stage);
    barrier_sync(MULTIPLIED, WORKER_THREADS + 32);
    const bool gated = stage.kind != ALL_SLOTS && stage.streams == 2;
    float4 results = sum_of_jobs(sums, parts, TILE_ROWS);
    const float4 up = sum_of_jobs(sums + parts * TILE_ROWS, gated ? parts : 0, TILE_ROWS);
    __syncwarp();
    if (lane == 0) state.sums_read.arrive();
    if (stage.kind == BY_PART) {
      if (valid > 0) post(stage.mail + column, {as_mail(results.x), as_mail(results.y)}), post(stage.mail + column + 2, {as_mail(results.z), as_mail(results.w)});
      if (column == 0) post(stage.mail_squares, as_mail(scale));
      continue;
    }
    results = results * scale;
    if (gated) results = gate(results, up * scale, stage.clamp);
    if (stage.sum >= 0) send_part(args.sums[0].sum, 0, column, round, results, slot, valid > 0);
    else deliver(stage, column, results, valid, operands);
  }
}

// Run by a warp. The parts are added in order, and then scaled, as gemv would.
DEVICE void gather_logits(const ChainStage& stage, int experts, ChainState& state) {
  constexpr int PARTS = 4, RUNS = 2;  // in flight together; a run has four experts for each lane
  // Polling for them all from the start would crowd L2.
  while (stage.in.staged && __any_sync(ALL_LANES, poll(reinterpret_cast<const uint32_t*>(stage.in.staged)) == 0)) {}
#pragma unroll 1
  for (int start = 0; start < experts; start += RUNS * 128) {
    const auto expert = [&](int run) { return start + 128 * run + 4 * lane_id(); };
    float4 sums[RUNS] = {};
    uint32_t scale;
#pragma unroll 1
    for (int first = 0; first < stage.split; first += PARTS) {
      uint4 parts[RUNS * PARTS] = {};
      const auto there = [&](int i) { return expert(i / PARTS) < experts && first + i % PARTS < stage.split; };
      for (bool late = true; __any_sync(ALL_LANES, late);) {
        scale = poll(stage.mail_squares);
#pragma unroll
        for (int i = 0; i < RUNS * PARTS; i++) poll_if(parts[i], reinterpret_cast<const uint4*>(stage.mail + (first + i % PARTS) * experts + expert(i / PARTS)), there(i));
        late = scale == 0;
#pragma unroll
        for (int i = 0; i < RUNS * PARTS; i++) late |= there(i) && is_missing(parts[i]);
      }
#pragma unroll
      for (int i = 0; i < RUNS * PARTS; i++) sums[i / PARTS] = sums[i / PARTS] + reinterpret_cast<const float4&>(parts[i]);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const float4 logits = *reinterpret_cast<float4*>(state.logits + expert(run)) = sums[run] * __uint_as_float(scale);
      if (blockIdx.x == 0 && expert(run) < experts) *reinterpret_cast<float4*>(stage.sink.values + expert(run)) = logits;
    }
  }
  __syncwarp();
}

// Run by the routing warp.
DEVICE void route(const Chain& args, ChainState& state) {
  const ChainStage& stage = args.stages[args.routing_stage];
  Router router = args.router;
  if (stage.polled) {
#pragma unroll 4
    for (int expert = lane_id(); expert < router.experts; expert += 32) state.bias[expert] = router.bias[expert];
    router.logits = state.logits, router.bias = state.bias;
  }
  state.routing[lane_id()] = choose_experts(router, 0, router.used, [&] {
    pdl_wait();
    if (stage.polled) gather_logits(stage, router.experts, state);
  });
  __syncwarp();
  if (lane_id() == 0) state.routed.arrive();
}

// Grid: the multiprocessors.
KERNEL_WITHIN(80, gemv_chain, Chain) {
  static_assert(CHAIN_THREADS == WORKER_THREADS + 4 * 32 && CHAIN_STAGES <= CHAIN_THREADS / 32, "a warp lists each stage's jobs");
  extern __shared__ __align__(128) char memory[];
  __shared__ ChainState shared_state;
  ChainState& state = *pinned(&shared_state);
  const ChainMemory m(args, pinned(memory));
  const int lane = lane_id(), warp = warp_id();
  const bool takes_part = lane < CHAIN_STAGES && blockIdx.x >= args.first_blocks[lane % CHAIN_STAGES] && blockIdx.x < args.end_blocks[lane % CHAIN_STAGES];
  const uint32_t stages = __ballot_sync(ALL_LANES, takes_part), stage_jobs = takes_part ? args.jobs[lane] : 0;
  const int jobs = __reduce_add_sync(ALL_LANES, stage_jobs), first_job = __reduce_add_sync(ALL_LANES, lane < warp ? stage_jobs : 0);
  if (stages >> warp & 1) list_jobs(args, m, warp, first_job);
  if (threadIdx.x == 0) state.routed.expect(1), state.sums_read.expect(1), state.stalled_at = -1;
  publish_to_wgmma();
  __syncthreads();

  if (warp < CHAIN_WORKERS) return work(args, m, state, stages);
  if (warp == CHAIN_WORKERS) return finish(args, state, stages);
  if (warp == CHAIN_WORKERS + 1) return args.router.used > 0 ? route(args, state) : void();
  if (warp == CHAIN_WORKERS + 2) return jobs > 0 && args.prefetches > 0 ? prefetch_jobs(args, m, state, jobs) : void();
  load_jobs(args, m, state, jobs);
  pdl_wait();
#pragma unroll 1
  for (int first = 32 * blockIdx.x; first < CHAIN_MAIL_BYTES / 16; first += 32 * gridDim.x) reinterpret_cast<uint4*>(args.spent_mail)[first + lane] = {};
}
