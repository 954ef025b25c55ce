// As gemv_chain.cu, for a few tokens.
//
// The tokens are the columns of the tensor cores' operand, so there are no integers. The routed experts' first products go in rounds, in
// each of which a block takes a portion of one group's. Their last one gives each worker some of the groups, for all the block's tiles.
// An ORDERED chain sums in the order of gemv.
#define WEIGHTS_ARE_READ_ONCE
#include "chain_batch.cuh"
#include "chain_loader.cuh"
#include "shared_chunk.cuh"

EXPORT constexpr int BATCH_CHAIN_BLOCK_TILES = 4, BATCH_CHAIN_STATIC_BYTES = 8448;
// After the workers come a warp that routes, one that loads, and a finishing one for every two tokens. There are at least CHAIN_THREADS.
EXPORT constexpr int FIRST_FINISHER = 14;
static_assert(FIRST_FINISHER == CHAIN_WORKERS + 2 && 4 * BATCH_CHAIN_BLOCK_TILES == 16);
static_assert(sizeof(BatchState) <= BATCH_CHAIN_STATIC_BYTES);

// Multiplies some chunks, and returns where they end. `activations` is the lane's address for ldmatrix.
template <bool ORDERED>
DEVICE const char* multiply_chunks(float (&results)[4], int type, const char* chunk, int chunks, uint32_t activations) {
  with_format(type, [&](auto format) {
    using Format = decltype(format);
    float sums[ORDERED ? 1 : 2][4] = {};
#pragma unroll 1
    for (; chunks > 0; chunks--, activations += 128 * Format::SLICES, chunk += Format::BYTES) multiply_chunk<Format>(sums, {chunk}, activations);
#pragma unroll
    for (int i = 0; i < 4; i++) results[i] = (ORDERED ? sums[0][i] : sums[0][i] + sums[!ORDERED][i]) * Format::GAIN;
  });
  return chunk;
}

// A lane's four results of each job, as mma has them.
struct LaneSums {
  float* first;
  int step;

  DEVICE LaneSums(const Chain& args, const StagedRows& rows) : first(rows.sums(args) + token(0) * TILE_ROWS + lane_id() / 4), step(args.tokens * TILE_ROWS) {}

  static DEVICE int token(int i) { return 2 * (lane_id() % 4) + i % 2; }
  DEVICE float& at(int job, int i) const { return first[job * step + i % 2 * TILE_ROWS + 8 * (i / 2)]; }
};

// How far a block's workers are: in the list of jobs, among those that are done, and in the rounds of all products.
struct Progress {
  int job, turn, round;
  int columns;  // of the latest product
};

// Run by a worker, for all the rounds of a product. It stores no sum until the last round's are read.
template <bool ORDERED>
DEVICE void multiply(const Chain& args, int index, const ChainMemory& m, BatchState& state, Progress& done) {
  const ChainStage& stage = args.stages[index];
  const bool routed = stage.kind == BY_EXPERT;
  const int lane = lane_id(), jobs = round_jobs(stage);
  const StagedRows rows(stage, m);
  const LaneSums sums(args, rows);
  const uint32_t activations = shared_address(rows.row(min(lane % 8, args.tokens - 1))) + 16 * (lane / 8);
  const auto await_reading = [&] {
    if (done.round > 0) state.sums_read.await_together(done.round - 1);
  };
  int job = first_own_job(done.turn);
  if (!stage.polled) pdl_wait();  // Mail from the last kernel comes sooner than its end.
  // Rows no longer than the last product's leave its sums alone.
  if (stage.columns > done.columns) await_reading();
  else if (done.round > 0) state.multiplied.await_together(done.round - 1);
  done.columns = stage.columns;
  if (blockIdx.x < stage.staged_blocks[0] || blockIdx.x >= stage.staged_blocks[1]) stage_input(args, stage, routed ? 0 : Portion(args, index).copy, rows);
  if (routed) state.routed.await_together(0);
#pragma unroll 1
  for (int left = routed ? state.gated_rounds(stage) : 1, first_job = done.job; left > 0; left--, first_job += jobs, job -= jobs, done.turn += jobs, done.round++) {
#pragma unroll 1
    for (; job < jobs; job += CHAIN_WORKERS) {
      JobBarriers& barriers = state.barriers(done.turn + job);
      barriers.landed.await_together(phase_of(done.turn + job));
      const JobUse use = m.uses[first_job + job];
      float results[4];
      multiply_chunks<ORDERED>(results, use.type, m.ring + use.place, use.chunks, activations + 128 * use.slice);
      __syncwarp();
      if (lane == 0) barriers.freed.arrive();
      await_reading();
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (sums.token(i) < args.tokens) sums.at(job, i) = results[i];
    }
    await_reading();
    state.multiplied.arrive();
  }
}

// Returns those of a token in the experts' last product, the shared expert's included.
DEVICE int slots_of(const Chain& args, const ChainStage& stage) { return stage.streams - (args.tokens - 1) * args.router.used; }

// Run by a worker, for the experts' last product. It adds up its own groups, as one of CHAIN_WORKERS jobs of each tile. If
// ORDERED, a tile's jobs are each token's slots instead.
template <bool ORDERED>
DEVICE void multiply_down(const Chain& args, int index, const ChainMemory& m, BatchState& state, Progress& done) {
  const ChainStage& stage = args.stages[index];
  const int own = first_own_job(done.turn), tiles = Portion(args, index).tiles(stage), jobs = state.down_jobs(args, stage);
  const StagedRows rows(stage, m);
  const LaneSums sums(args, rows);
  HiddenRows next(args, stage, state, m.uses[done.job + min(own, jobs - 1)]);
  if (done.round > 0) state.sums_read.await_together(done.round - 1);
  if (own < jobs) next.fetch(stage, rows);
#pragma unroll 1
  for (int tile = 0; tile < tiles && !ORDERED; tile++) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (sums.token(i) < args.tokens) sums.at(tile * CHAIN_WORKERS + own, i) = 0;
  }
#pragma unroll 1
  for (int job = own; job < jobs; job += CHAIN_WORKERS) {
    const uint32_t members = next.members, activations = next.fragments(rows);
    const float weight = next.slot == NO_SLOT ? 0 : state.groups.weights[lane_id() % CHAIN_TOKENS][next.slot];
    const float weights[2] = {__shfl_sync(ALL_LANES, weight, sums.token(0)), __shfl_sync(ALL_LANES, weight, sums.token(1))};
    const int slots[2] = {__shfl_sync(ALL_LANES, next.slot, sums.token(0)), __shfl_sync(ALL_LANES, next.slot, sums.token(1))};
    next.await(stage, rows);
    if (job + CHAIN_WORKERS < jobs) (next = {args, stage, state, m.uses[done.job + job + CHAIN_WORKERS]}).fetch(stage, rows);
    JobBarriers& barriers = state.barriers(done.turn + job);
    barriers.landed.await_together(phase_of(done.turn + job));
    const JobUse use = m.uses[done.job + job];
    const char* chunk = m.ring + use.place;
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile++) {
      float results[4];
      chunk = multiply_chunks<ORDERED>(results, use.type, chunk, use.chunks, activations);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float& sum = sums.at(ORDERED ? tile * slots_of(args, stage) + slots[i % 2] : tile * CHAIN_WORKERS + own, i);
        if (members >> sums.token(i) & 1) sum = ORDERED ? weighted(results[i], {0, weights[i % 2]}) : fmaf(results[i], weights[i % 2], sum);
      }
    }
    __syncwarp();
    if (lane_id() == 0) barriers.freed.arrive();
  }
  state.multiplied.arrive();
  done.turn += jobs, done.round++, done.columns = stage.columns;
}

// Run by a worker. Each takes at most one run of a token's columns.
DEVICE void share_ranks_sum(const Chain& args, const ChainStage& stage) {
  const int runs = (args.polling.width + 127) / 128, own = (CHAIN_WORKERS - 1 - warp_id()) * gridDim.x + blockIdx.x, token = small_quotient(own, runs);
  if (token < args.tokens) pdl_wait(), receive_ranks_sum(args, stage, token, own - token * runs);
  barrier_sync(1, WORKER_THREADS);  // Polling for the sums any sooner would crowd L2.
}

template <bool ORDERED>
DEVICE void work(const Chain& args, const ChainMemory& m, BatchState& state, uint32_t stages) {
#pragma unroll 1
  for (Progress done = {}; stages != 0; stages &= stages - 1) {
    const int index = __ffs(stages) - 1, kind = args.stages[index].kind;
    if (kind <= BY_EXPERT) multiply<ORDERED>(args, index, m, state, done);
    else if (kind == ALL_SLOTS) multiply_down<ORDERED>(args, index, m, state, done);
    else if (kind == RANKS_SUM) share_ranks_sum(args, args.stages[index]);
    done.job += args.jobs[index];
  }
}

// Run by a finishing warp. Each half has a token, and every four lanes a tile.
template <bool ORDERED>
DEVICE void finish(const Chain& args, const ChainMemory& m, BatchState& state, uint32_t stages) {
  const int quad = lane_id() % 16, own = threadIdx.x / 16 - 2 * FIRST_FINISHER, token = min(own, args.tokens - 1), step = args.tokens * TILE_ROWS;
#pragma unroll 1
  for (int round = 0; stages != 0; stages &= stages - 1) {
    const int index = __ffs(stages) - 1;
    const ChainStage& stage = args.stages[index];
    if (index > 0 || !stage.polled) pdl_wait();  // What mails to the first stage has seen the earlier kernels end.
    const bool routed = stage.kind == BY_EXPERT, summed = stage.kind == ALL_SLOTS, gated = !summed && stage.streams == 2, sends = stage.sum >= 0;
    const int parts = !summed ? stage.split : ORDERED ? slots_of(args, stage) : CHAIN_WORKERS;
    float scale = 1;
    if (routed) scale = await_scale<16>(stage, token), state.routed.await_together(0);
#pragma unroll 1
    for (int i = 0, rounds = routed ? state.gated_rounds(stage) : 1; i < rounds; i++) {
      const Portion portion(args, index, i);
      const int within = portion.first_tile * TILE_ROWS + 4 * quad, copy = routed ? state.groups.slots[portion.copy][token] : portion.copy;
      const int column = copy * stage.sink.head_step + within;
      const bool valid = own < args.tokens && quad < 4 * portion.tiles(stage) && !(routed && copy == NO_SLOT);
      const float* const sums = StagedRows(stage, m).sums(args) + (valid ? (quad / 4 * parts << gated) * step : 0) + token * TILE_ROWS + 4 * (quad % 4);
      const float clamp = stage.clamp;
      const Delivery delivery(args, stage, token, column, valid);
      const PartSender sender(args.polling.sum, token, column, sends && valid ? round_of(args, stage, token, column) : 0);
      const bool mails_scale = stage.kind == BY_PART && blockIdx.x == args.first_blocks[index];
      if (mails_scale || stage.kind == BY_HEAD) scale = await_scale<16>(stage, token);
      if (mails_scale) store_if(args.mail + stage.mail.scale + 4 * token + quad, as_mail(scale), own < args.tokens && quad < 4), scale = 1;
      state.multiplied.await_together(round++);
      const float4 results = results_of_jobs(sums, parts, step, scale, gated, clamp);
      if (sends) sender.send(args.polling.sum, results, valid);
      else delivery.deliver(results);
      state.sums_read.arrive();
    }
  }
}

// Run by a warp, for the experts' last product. A job is a group's part of the columns of all the block's tiles, which lie together.
DEVICE void list_down_jobs(const Chain& args, const ChainMemory& m, int index, int first_job) {
  const ChainStage& stage = args.stages[index];
  const Portion portion(args, index);
#pragma unroll 1
  for (int job = lane_id(); job < args.jobs[index]; job += 32) {
    const int stream = small_quotient(job, stage.split), part = job - stream * stage.split, group = stream - (stage.streams - args.tokens * args.router.used);
    const Matrix matrix = stage.matrices[group < 0];
    const int first = matrix.first_chunk(part, stage.split);
    JobUse use = {};
    use.type = matrix.type, use.chunks = matrix.first_chunk(part + 1, stage.split) - first, use.slot = group < 0 ? SHARED_GROUP : group, use.slice = first * slices_of(matrix.type);
    list_job(m, first_job + job, matrix.chunk(0, portion.first_tile, first), portion.tiles(stage) * use.chunks * matrix.chunk_bytes, group >= 0 ? matrix.bytes() : 0, use);
  }
}

template <bool ORDERED>
DEVICE void run_chain(const Chain& args) {
  extern __shared__ __align__(128) char memory[];
  __shared__ BatchState shared_state;
  BatchState& state = *pinned(&shared_state);
  const ChainMemory m(args, pinned(memory));
  const int warp = warp_id();
  start_barriers(state, blockDim.x / 32 - FIRST_FINISHER);
  const BlockStages own(args);
  if (own.products >> warp & 1) (args.stages[warp].kind == ALL_SLOTS ? list_down_jobs(args, m, warp, own.first_job) : list_jobs<true>(args, m, warp, own.first_job));
  publish_to_wgmma();
  __syncthreads();

  if (warp < CHAIN_WORKERS) return work<ORDERED>(args, m, state, own.products | own.others);
  if (warp >= FIRST_FINISHER) return finish<ORDERED>(args, m, state, own.products);
  if (warp == CHAIN_WORKERS) return route_and_group(args, state, own.stage_jobs), prefetch_jobs(m, state, own.jobs);
  load_jobs(args, m, state, own.jobs);
}

// Grid: the multiprocessors. Up to 4 tokens leave registers for a block of absorb_queries.
KERNEL_WITHIN(96, gemv_chain_batch, Chain) { run_chain<false>(args); }
KERNEL_WITHIN(96, gemv_chain_batch_ordered, Chain) { run_chain<true>(args); }
