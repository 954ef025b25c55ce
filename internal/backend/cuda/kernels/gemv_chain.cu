// One token's products in the common layout, each of which reads the last one's results, with the sums and the routing between them.
//
// As launches of their own they would leave the memory idle about half of the time. Here every multiprocessor has one block, in which a
// warp streams the weights of all its stages through a ring, as far ahead as there is room. Results pass between blocks as polled mail
// (see peers.cuh), so all must be resident together.
#define WEIGHTS_ARE_READ_ONCE
#include "chain_loader.cuh"
#include "chain_routing.cuh"
#include "group_integers.cuh"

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

DEVICE void work(const Chain& args, const ChainMemory& m, ChainState& state, uint32_t stages) {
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
DEVICE void finish(const Chain& args, ChainState& state, uint32_t stages) {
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
    const Delivery delivery(args, stage, column, valid);
    const PartSender sender(args.polling.sum, 0, column, sends && valid ? round_of(args, stage, column) : 0);
    float scale = stage.kind != BY_PART || blockIdx.x == args.first_blocks[index] ? await_scale(stage) : 1;
    if (stage.kind == BY_PART) store_if(args.mail + stage.mail.scale + lane, as_mail(scale), portion.copy + portion.first_tile == 0 && lane < 4), scale = 1;
    state.multiplied.await_together(products++);
    float4 results = sum_of_jobs(sums, parts, TILE_ROWS) * scale;
    if (gated) results = gate(results, sum_of_jobs(sums + parts * TILE_ROWS, parts, TILE_ROWS) * scale, clamp);
    if (sends) sender.send(args.polling.sum, results, valid);
    else delivery.deliver(results);
    state.sums_read.arrive();
  }
}

// Grid: the multiprocessors.
KERNEL_WITHIN(88, gemv_chain, Chain) {
  static_assert(CHAIN_THREADS == WORKER_THREADS + 4 * 32 && CHAIN_STAGES <= CHAIN_THREADS / 32, "a warp lists each stage's jobs");
  extern __shared__ __align__(128) char memory[];
  __shared__ ChainState shared_state;
  ChainState& state = *pinned(&shared_state);
  const ChainMemory m(args, pinned(memory));
  const int lane = lane_id(), warp = warp_id();
  const bool takes_part = lane < CHAIN_STAGES && blockIdx.x >= args.first_blocks[lane % CHAIN_STAGES] && blockIdx.x < args.end_blocks[lane % CHAIN_STAGES];
  const uint32_t stage_jobs = takes_part ? args.jobs[lane] : 0, products = __ballot_sync(ALL_LANES, stage_jobs > 0), others = __ballot_sync(ALL_LANES, takes_part) & ~products;
  const int jobs = __reduce_add_sync(ALL_LANES, stage_jobs), first_job = __reduce_add_sync(ALL_LANES, lane < warp ? stage_jobs : 0);
  if (products >> warp & 1) list_jobs(args, m, warp, first_job);
  if (threadIdx.x == 0) state.routed.expect(32), state.multiplied.expect(WORKER_THREADS), state.sums_read.expect(32), state.stalled_at = -1;
  publish_to_wgmma();
  __syncthreads();

  if (warp < CHAIN_WORKERS) return work(args, m, state, products);
  if (warp == CHAIN_WORKERS) return finish(args, state, products);
  if (warp == CHAIN_WORKERS + 1) return route_and_sum(args, state, others);
  if (warp == CHAIN_WORKERS + 2) return jobs > 0 ? prefetch_jobs(m, state, jobs) : void();
  load_jobs(args, m, state, jobs);
}
