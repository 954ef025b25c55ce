// A mixture of experts in the common layout, for a few tokens, from their routing to the sum of each token's experts.
//
// As launches of their own its products would each start and end with the memory partly idle. Here every multiprocessor has one block,
// and all must be resident together. Teams of its workers first take the tiles of the gated products in turn. Then it makes some rows of
// every expert's result, which it can therefore add up itself.
#define WEIGHTS_ARE_READ_ONCE
#include "gemv_epilogue.cuh"
#include "job_stream.cuh"
#include "mixture_progress.cuh"

struct MixtureState {
  SplitBarrier landed[MIXTURE_WORKERS], met[MIXTURE_TEAMS], waited;
  Progress progress;
  int next_job;  // of the last product
  Groups groups;
};
static_assert(sizeof(MixtureState) <= MIXTURE_STATIC_BYTES);

DEVICE int own_tiles(const Mixture& args) { return max(min(args.block_tiles, args.rows / TILE_ROWS - static_cast<int>(blockIdx.x) * args.block_tiles), 0); }
DEVICE JobNumbers gated_jobs(const Mixture& args) { return {args.shared_groups, args.kinds[0].gate_tiles, args.kinds[1].gate_tiles}; }

// The last blocks have the fewest rows of the results.
DEVICE int first_job(int team) { return (team + 1) * gridDim.x - 1 - blockIdx.x; }

struct Worker {
  const Mixture& args;
  MixtureState& state;
  JobStream stream;
  float* team_sums;  // [worker][token][gate, up][row]
  bf16* results;     // [row of a slot][block_tiles * TILE_ROWS]
  int team, part;
  int first_run, end_run;  // of the input
  JobNumbers down;
  JobNumbers::Place place;  // of the stream's job

  DEVICE void begin_gated(int number) {
    place = gated_jobs(args).place(number);
    const ExpertMatrices& m = args.kinds[place.kind];
    const TokenGroup group = state.groups.list[place.group];
    const uint32_t run = (group.expert * m.gate_tiles + place.index) * args.runs + first_run;
    stream.job = {m.gate + static_cast<int64_t>(run) * m.gate_run_bytes, m.up - m.gate, args.in + first_run * CHUNK_COLUMNS, group.tokens,
                  args.in_stride, m.gate_type, 2, m.gate_run_bytes, end_run - first_run};
  }

  // Says whether there was a job left. The next kernel may poll, so it starts only when there is none.
  DEVICE bool begin_down() {
    const int number = __shfl_sync(ALL_LANES, add_in_shared(&state.next_job, lane_id() == 0), 0);
    if (number >= down.first_of(state.groups.count)) return pdl_launch_dependents(), false;
    place = down.place(number);
    const ExpertMatrices& m = args.kinds[place.kind];
    const TokenGroup group = state.groups.list[place.group];
    const int runs = m.gate_tiles / (CHUNK_COLUMNS / TILE_ROWS), first = place.index *= m.job_tiles;
    const uint32_t run = (group.expert * (args.rows / TILE_ROWS) + blockIdx.x * args.block_tiles + first) * runs;
    stream.job = {m.down + static_cast<int64_t>(run) * m.down_run_bytes, m.down_run_bytes, args.hidden + group.first_row * args.hidden_stride, (1u << __popc(group.tokens)) - 1,
                  args.hidden_stride, m.down_type, min(m.job_tiles, own_tiles(args) - first), m.down_run_bytes, runs};
    return true;
  }

  // Run by a team. After a hardware barrier of part of a block, racecheck reports hazards that are none.
  DEVICE void meet(int phase) const { state.met[team].arrive(), state.met[team].await_together(phase); }

  // Run by a team, whose workers each have a part of the columns, and then finish a token.
  DEVICE void write_hidden(const JobNumbers::Place& done, const float (&sums)[2][4], float gain) const {
    constexpr int TOKEN = 2 * TILE_ROWS, PART = MIXTURE_GROUP_TOKENS * TOKEN;
    const TokenGroup group = state.groups.list[done.group];
    const int lane = lane_id(), count = __popc(group.tokens);
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (const int token = 2 * (lane % 4) + i % 2; token < count) team_sums[part * PART + token * TOKEN + 8 * (i / 2) + lane / 4] = sums[i / 4][i % 4];
    meet(0);
#pragma unroll 1
    for (int token = part; token < count; token += args.team_workers) {
      const int input = __ffs(__ballot_sync(ALL_LANES, __popc(group.tokens << (31 - lane)) > token)) - 1;
      float sum = 0;
#pragma unroll 4
      for (int i = 0; i < args.team_workers; i++) sum += team_sums[i * PART + token * TOKEN + lane];
      sum = sum * gain * state.groups.scales[input];
      const float result = gate(sum, __shfl_down_sync(ALL_LANES, sum, TILE_ROWS), args.kinds[done.kind].clamp);
      if (lane < TILE_ROWS) args.hidden[(group.first_row + token) * args.hidden_stride + done.index * TILE_ROWS + lane] = result;
    }
    meet(1);
  }

  // Says whether it has begun a job of the last product, whose activations may not be there yet.
  DEVICE bool multiply_gated(int end) {
    int number = first_job(team);
    bool begun = true;
    const auto begin = [&] { number < end ? begin_gated(number) : void(begun = begin_down()); };
    const auto fetch = [&] {
      if (begun) stream.fetch_weights();
      if (number < end) stream.fetch_activations();
    };
    begin(), fetch();
#pragma unroll 1
    while (number < end) {
      const JobNumbers::Place done = place;
      float sums[2][4] = {}, gain;
#pragma unroll 1
      for (bool more = true; more; fetch()) {
        stream.await(), gain = stream.multiply(sums, 0);
        if (!(more = stream.advance())) number += args.teams * gridDim.x, begin();
      }
      write_hidden(done, sums, gain);
      if (part == 0 && lane_id() == 0) state.progress.move_on(team, number);
    }
    return begun;
  }

  DEVICE void multiply_down() {
    float sums[1][4] = {};
#pragma unroll 1
    for (;; stream.fetch_weights()) {
      state.progress.await(gated_jobs(args).first_of(place.group + 1));
      stream.fetch_activations(), stream.await();
#pragma unroll 1
      for (int tile = 0; tile < stream.tiles; tile++) {
        const float gain = args.ordered ? stream.multiply(sums, tile) : stream.multiply<1, true>(sums, tile);
        if (stream.job.runs > stream.runs) break;
        const int row = state.groups.list[place.group].first_row + lane_id() / 4;
#pragma unroll
        for (float& sum : sums[0]) sum *= gain;
        const uint2 four = transpose_results(sums[0]);
        if (lane_id() / 4 < stream.count()) *reinterpret_cast<uint2*>(results + (row * args.block_tiles + place.index) * TILE_ROWS + transposed_column()) = four;
        place.index++;
#pragma unroll
        for (float& sum : sums[0]) sum = 0;
      }
      if (!stream.advance() && !begin_down()) return;
    }
  }
};

// Run by the whole block, which first meets. The last warps come first, since they have time to prepare.
DEVICE void sum_slots(const Mixture& args, const Groups& g, const bf16* results) {
  const int quads = 4 * args.block_tiles;
#pragma unroll 1
  for (int first = 0; first < args.tokens * quads; first += blockDim.x) {
    const int index = first + blockDim.x - 32 * (warp_id() + 1) + lane_id(), token = small_quotient(index, quads), within = 4 * (index - token * quads);
    const int column = blockIdx.x * args.block_tiles * TILE_ROWS + within, valid = token < args.tokens ? args.rows - column : 0;
    const Sink::Operands operands = args.sink.operands(token, column, valid);
    const bool sends = args.sum.outbox.members > 0 && valid > 0;
    const PartSender sender = sends ? PartSender(args.sum, token, column, args.sum.round(token, column)) : PartSender();
    if (first == 0) __syncthreads();
    if (__all_sync(ALL_LANES, token >= args.tokens)) continue;
    float4 sum = {};
#pragma unroll 3
    for (int i = 0, own = min(token, args.tokens - 1); i < args.slots; i++) {
      const Routed slot = g.slots[own * args.slots + i];
      const uint2 result = *reinterpret_cast<const uint2*>(results + g.row(own, max(slot.expert, 0)) * 4 * quads + within);
      if (slot.expert != ELSEWHERE) sum = sum + widen(result) * slot.weight;
    }
    sender.send(args.sum, sum, sends);
    args.sink.write(token, column, sum, valid, operands);
  }
}

// Run by a thread, while the router still runs.
DEVICE void prefetch_shared_expert(const Mixture& args) {
  const ExpertMatrices& m = args.kinds[1];
  const int runs = m.gate_tiles * args.runs, first = runs * blockIdx.x / gridDim.x, own = runs * (blockIdx.x + 1) / gridDim.x - first;
  const int down_bytes = m.gate_tiles / (CHUNK_COLUMNS / TILE_ROWS) * m.down_run_bytes;  // of a tile
  if (own > 0) prefetch_bytes(m.gate + first * m.gate_run_bytes, own * m.gate_run_bytes), prefetch_bytes(m.up + first * m.gate_run_bytes, own * m.gate_run_bytes);
  if (own_tiles(args) > 0) prefetch_bytes(m.down + blockIdx.x * args.block_tiles * down_bytes, own_tiles(args) * down_bytes);
}

// Grid: the multiprocessors. The two warps after the workers are those of mixture_progress.cuh.
KERNEL_WITHIN(72, gemv_mixture, Mixture) {
  extern __shared__ __align__(128) char memory[];
  __shared__ MixtureState shared_state;
  MixtureState& state = *pinned(&shared_state);
  const int warp = warp_id(), workers = args.teams * args.team_workers;
  if (threadIdx.x < workers) state.landed[threadIdx.x].expect(1);
  if (threadIdx.x < args.teams) state.progress.teams[threadIdx.x] = first_job(threadIdx.x), state.met[threadIdx.x].expect(32 * args.team_workers);
  if (threadIdx.x == 0) state.next_job = state.progress.done = 0, state.waited.expect(32);
  if (threadIdx.x == blockDim.x - 1 && args.shared_groups > 0) prefetch_shared_expert(args);
  publish_to_wgmma();
  for (int i = threadIdx.x; i < Groups::PLACES; i += blockDim.x) state.groups.tokens[i] = 0;
  __syncthreads();
  args.likely.until_inputs(state.waited);
  const uint32_t last_progress = poll(args.progress + blockIdx.x);
  read_routing(args, state.groups);
  if (threadIdx.x == 0) state.progress.launch = (last_progress | (1 << JOB_BITS) - 1) + 1;
  __syncthreads();
  make_groups(args, state.groups);
  __syncthreads();

  constexpr int WORKER_SUMS = 2 * TILE_ROWS * MIXTURE_GROUP_TOKENS;
  char* const buffers = pinned(memory);
  float* const sums = reinterpret_cast<float*>(buffers + workers * args.buffer_bytes);
  bf16* const results = reinterpret_cast<bf16*>(sums + workers * WORKER_SUMS);
  const int gated = gated_jobs(args).first_of(state.groups.count);
  if (warp < workers) {
    const int team = small_quotient(warp, args.team_workers), part = warp - team * args.team_workers;
    const auto first_run = [&](int part) { return small_quotient(args.runs * part, args.team_workers); };
    const auto jobs = [&](int kind) { return small_quotient(own_tiles(args) + args.kinds[kind].job_tiles - 1, args.kinds[kind].job_tiles); };
    Worker worker = {args, state, {buffers + warp * args.buffer_bytes, state.landed[warp], args.flight_bytes, args.buffer_bytes}, sums + (warp - part) * WORKER_SUMS, results,
                     team, part, first_run(part), first_run(part + 1), {args.shared_groups, jobs(0), jobs(1)}};
    const bool begun = worker.multiply_gated(gated);
    if (begun) worker.multiply_down();
  } else if (warp == workers) {
    state.progress.publish(args, gated);
  } else if (own_tiles(args) > 0) {
    state.progress.collect(args, gated);
  }
  sum_slots(args, state.groups, results);
}
