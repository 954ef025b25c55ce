// One token's products in the common layout, each of which reads the last one's results, with the sums and the routing between them.
//
// As launches of their own they would leave the memory idle about half of the time. Here every multiprocessor has one block, in which a
// warp streams the weights of all its stages through a ring, as far ahead as there is room. Results pass between blocks as polled mail
// (see peers.cuh), so all must be resident together.
#define WEIGHTS_ARE_READ_ONCE
#include "chain_loader.cuh"
#include "chain_routing.cuh"
#include "group_integers.cuh"
#include "shared_chunk.cuh"

struct TokenState : ChainState {
  // Every job is done.
  struct Order {
    static DEVICE int job(int turn) { return turn; }
    static DEVICE int left_out() { return 0; }
  } order;
  Routed routing[32];
  alignas(16) float sums[CHAIN_JOBS][TILE_ROWS];

  DEVICE int expert(int slot) const { return routing[slot].expert; }
};

DEVICE float* units_of(const ChainStage& stage, const ChainMemory& m) { return reinterpret_cast<float*>(m.activations + 2 * stage.columns); }

// Run by the workers. Brings a product's input to shared memory.
DEVICE void stage_input(const ChainStage& stage, int copy, const ChainMemory& m) {
  constexpr int AT_ONCE = 2;
  const uint4* const from = reinterpret_cast<const uint4*>(stage.in.staged + copy * stage.in.head_step);
  const int octets = stage.columns >> 3;
#pragma unroll 1
  for (int start = 32 * warp_id(); start < octets; start += AT_ONCE * WORKER_THREADS) {
    const auto index = [&](int n) { return start + n * WORKER_THREADS + lane_id(); };
    uint4 loaded[AT_ONCE];
    receive(loaded, stage.polled, [&](int n) { return from + index(n); }, [&](int n) { return index(n) < octets; });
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

// As multiply_chunk. Each lane has a quarter of its rows' sums, in the first and the third.
template <class Format>
DEVICE void multiply_chunk_in_integers(float (&sums)[4], SharedBytes chunk, const char* activations, const float* units) {
  const SharedChunk<Format> weights(chunk);
  float rows[2] = {sums[0], sums[2]};
  multiply_integers<Format>(rows, weights.header, weights.slices, activations, units);
  sums[0] = rows[0], sums[2] = rows[1];
}

// Run by a worker, for its turns among a stage's jobs.
template <bool INTEGERS>
DEVICE void multiply(const ChainStage& stage, const ChainMemory& m, TokenState& state, int first_job, int jobs) {
#pragma unroll 1
  for (int job = first_own_job(first_job); job < jobs; job += CHAIN_WORKERS) {
    JobBarriers& barriers = state.barriers(first_job + job);
    barriers.landed.await_together(phase_of(first_job + job));
    const JobUse use = m.uses[first_job + job];
    float all[1][4] = {}, (&sums)[4] = all[0], gain = 1;
    with_format(use.type, [&](auto format) {
      if constexpr (!INTEGERS || format.GROUP > 0) {
        const char *chunk = m.ring + use.place, *activations = m.activations + 128 * use.slice;
        const float* units = units_of(stage, m) + 2 * use.slice;
#pragma unroll 1
        for (int left = use.chunks; left > 0; left--, chunk += format.BYTES, activations += 128 * format.SLICES, units += 2 * format.SLICES) {
          if constexpr (INTEGERS) multiply_chunk_in_integers<decltype(format)>(sums, {chunk}, activations, units);
          else multiply_chunk<decltype(format)>(all, {chunk}, shared_address(activations) + lane_id() / 8 * 16);
        }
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

DEVICE void work(const Chain& args, const ChainMemory& m, TokenState& state, uint32_t stages) {
#pragma unroll 1
  for (int first_job = 0, products = 0; stages != 0; stages &= stages - 1, products++) {
    const int index = __ffs(stages) - 1, jobs = args.jobs[index];
    const ChainStage& stage = args.stages[index];
    if (!stage.polled) pdl_wait();  // Mail from the last kernel comes sooner than its end.
    if (stage.kind == ALL_SLOTS) state.routed.await_together(0);
    if (products > 0) state.sums_read.await_together(products - 1);
    stage_input(stage, Portion(args, index).copy, m);
    barrier_sync(1, WORKER_THREADS);
    if (stage.integers) multiply<true>(stage, m, state, first_job, jobs);
    else multiply<false>(stage, m, state, first_job, jobs);
    state.multiplied.arrive();
    first_job += jobs;
  }
}

// Run by the finishing warp, which is what the epilogue warp is to gemv. Every four lanes have a tile.
DEVICE void finish(const Chain& args, TokenState& state, uint32_t stages) {
  const int lane = lane_id();
#pragma unroll 1
  for (int products = 0; stages != 0; stages &= stages - 1) {
    const int index = __ffs(stages) - 1;
    const ChainStage& stage = args.stages[index];
    if (index > 0 || !stage.polled) pdl_wait();  // What mails to the first stage has seen the earlier kernels end.
    const Portion portion(args, index);
    const int within = portion.first_tile * TILE_ROWS + 4 * lane, column = portion.copy * stage.sink.head_step + within;
    const bool valid = lane < 4 * stage.block_tiles && within < stage.matrices[0].rows;
    const bool summed = stage.kind == ALL_SLOTS, gated = !summed && stage.streams == 2, sends = stage.sum >= 0;
    const int parts = summed ? stage.streams * stage.split : stage.split;
    const float* const sums = state.sums[valid ? lane / 4 * stage.streams * stage.split : 0] + 4 * (lane % 4);
    const float clamp = stage.clamp;
    const Delivery delivery(args, stage, 0, column, valid);
    const PartSender sender(args.polling.sum, 0, column, sends && valid ? round_of(args, stage, 0, column) : 0);
    float scale = stage.kind != BY_PART || blockIdx.x == args.first_blocks[index] ? await_scale<32>(stage, 0) : 1;
    if (stage.kind == BY_PART) store_if(args.mail + stage.mail.scale + lane, as_mail(scale), portion.copy + portion.first_tile == 0 && lane < 4), scale = 1;
    state.multiplied.await_together(products++);
    const float4 results = results_of_jobs(sums, parts, TILE_ROWS, scale, gated, clamp);
    if (sends) sender.send(args.polling.sum, results, valid);
    else delivery.deliver(results);
    state.sums_read.arrive();
  }
}

// Run by a warp. Every block chooses the experts for itself.
DEVICE void route_and_sum(const Chain& args, TokenState& state, uint32_t stages) {
  bool released = false;
  const auto await = [&] {
    if (!released) release_next(args);
    released = true;
  };
  copy_bias(args, state);
#pragma unroll 1
  for (; stages != 0; stages &= stages - 1) {
    const int index = __ffs(stages) - 1;
    const ChainStage& stage = args.stages[index];
    if (stage.kind == ROUTING) state.routing[lane_id()] = route(args, stage, state, 0, blockIdx.x == 0, await), state.routed.arrive();
    else await(), receive_ranks_sum(args, stage, 0, blockIdx.x - args.first_blocks[index]);
  }
  await();
}

// Grid: the multiprocessors.
KERNEL_WITHIN(88, gemv_chain, Chain) {
  static_assert(CHAIN_THREADS == WORKER_THREADS + 4 * 32 && CHAIN_STAGES <= CHAIN_THREADS / 32, "a warp lists each stage's jobs");
  extern __shared__ __align__(128) char memory[];
  __shared__ TokenState shared_state;
  TokenState& state = *pinned(&shared_state);
  const ChainMemory m(args, pinned(memory));
  const int warp = warp_id();
  start_barriers(state, 1);
  const BlockStages own(args);
  if (own.products >> warp & 1) list_jobs<false>(args, m, warp, own.first_job);
  publish_to_wgmma();
  __syncthreads();

  if (warp < CHAIN_WORKERS) return work(args, m, state, own.products);
  if (warp == CHAIN_WORKERS) return finish(args, state, own.products);
  if (warp == CHAIN_WORKERS + 1) return route_and_sum(args, state, own.others);
  if (warp == CHAIN_WORKERS + 2) return prefetch_jobs(m, state, own.jobs);
  load_jobs(args, m, state, own.jobs);
}
