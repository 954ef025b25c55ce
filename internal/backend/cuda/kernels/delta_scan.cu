// The delta rule for prompts, with the bits of delta_steps.cu. As in delta_chunks.cu, only the second of three kernels goes through the
// positions in order, and its blocks share a head's columns.
#include "delta_state.cuh"

EXPORT constexpr int DELTA_INPUT_BYTES = 34880, DELTA_SCAN_THREADS = 128, DELTA_SCAN_COLUMNS = 32;
static_assert(sizeof(DeltaInputs) == DELTA_INPUT_BYTES);

// Of the value heads that share queries and keys, only the first has them.
DEVICE DeltaInputs* inputs_of(const DeltaRule& args, int head, int chunk) { return reinterpret_cast<DeltaInputs*>(args.operands) + static_cast<size_t>(head) * args.chunk_count + chunk; }

// Grid: value heads, chunks.
KERNEL_FITTING(4, DELTA_THREADS, prepare_delta_scan, DeltaRule) {
  pdl_launch_dependents();
  const Chunk chunk = args.chunks[blockIdx.y];
  const DeltaHead h(args, chunk.run, blockIdx.x);
  pdl_wait();
  if (h.member > 0 && input_kind() <= DeltaInputs::KEY) return;
  prepare_inputs<false, true>(h, chunk.first, min(DELTA_CHUNK, h.run.stepped - chunk.first), *inputs_of(args, h.head, blockIdx.y));
}

constexpr int LANE_COLUMNS = 8 * DELTA_SCAN_COLUMNS / DELTA_SCAN_THREADS;
using State = StateColumns<LANE_COLUMNS>;

// Gives lanes 4i to 4i + 3 the State::total of position i, in a quarter of the exchanges.
DEVICE State::Row totals(State::Row (&parts)[8]) {
#pragma unroll
  for (int step = 0; step < 3; step++) {
    const int half = 4 >> step;
    const bool upper = lane_id() & 4 * half;
#pragma unroll
    for (int n = 0; n < 4 * LANE_COLUMNS; n++) {
      const int i = n / LANE_COLUMNS, column = n % LANE_COLUMNS;
      if (i >= half) break;
      const float low = parts[i].at[column], high = parts[half + i].at[column];
      parts[i].at[column] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, 4 * half);
    }
  }
  return parts[0];
}

// Of 8 positions together, one's waits fall beside the next one's work. On an H100, 4 are slower, and 16 much slower.
template <bool BY_CHANNEL>
DEVICE void advance(State& state, DeltaInputs& in, int count, DeltaInputs& out) {
  int done = 0;
#pragma unroll 1
  for (; done + 8 <= count; done += 8) {
    State::Row parts[8];
#pragma unroll
    for (int i = 0; i < 8; i++) parts[i] = state.advance<BY_CHANNEL>(in, done + i);
    state.values(out, done + lane_id() / 4) = totals(parts);
  }
#pragma unroll 1
  for (; done < count; done++) {
    const State::Row results = State::total(state.advance<BY_CHANNEL>(in, done));
    if (lane_id() < 4) state.values(out, done) = results;
  }
}

// Two chunks' inputs are in shared memory. Grid: value heads, runs, parts of the columns.
KERNEL(DELTA_SCAN_THREADS, delta_rule_scan, DeltaRule) {
  extern __shared__ __align__(16) char memory[];
  DeltaInputs* const stages = reinterpret_cast<DeltaInputs*>(memory);
  pdl_launch_dependents();
  const DeltaHead h(args, blockIdx.y, blockIdx.x);
  const Run& run = h.run;
  DeltaInputs* const inputs = inputs_of(args, h.head, run.first_chunk);
  const DeltaInputs* const of_key_head = inputs_of(args, args.tiled ? h.key_head : h.head - h.member, run.first_chunk);
  const int first_column = blockIdx.z * DELTA_SCAN_COLUMNS;
  const auto fetch = [&](int chunk) {
    const DeltaInputs& own = inputs[chunk];
    DeltaInputs& to = stages[chunk % 2];
    const auto copy = [&](const DeltaInputs& from, int kind, int i, int column, bool wanted) { copy_async<false>(shared_address(&to.rows[kind][i][column]), &from.rows[kind][i][column], wanted); };
#pragma unroll
    for (int first = 0; first < DELTA_CHUNK; first += DELTA_SCAN_THREADS / 32) {
      const int i = first + threadIdx.x / 32, channel = 4 * lane_id();
      copy(of_key_head[chunk], own.QUERY, i, channel, true), copy(of_key_head[chunk], own.KEY, i, channel, true), copy(own, own.DECAY, i, channel, args.by_channel || channel == 0);
    }
    copy(own, own.VALUE, threadIdx.x / 8 % DELTA_CHUNK, first_column + 4 * (threadIdx.x % 8), threadIdx.x < 8 * DELTA_CHUNK);
    copy_async<false>(shared_address(to.betas + 4 * (threadIdx.x % 4)), own.betas + 4 * (threadIdx.x % 4), threadIdx.x < DELTA_CHUNK / 4);
    commit_copies();
  };
  State state(first_column);
  if (run.base > 0 && run.base < run.stepped) state.each_stored(h, [](State::Row& held, State::Row& stored) { held = stored; });
  pdl_wait();
  if (run.base == run.stepped) return;
  fetch(0);
#pragma unroll 1
  for (int chunk = 0, left = run.stepped - run.base; left > 0; chunk++, left -= DELTA_CHUNK) {
    await_copies<0>();
    __syncthreads();
    if (left > DELTA_CHUNK) fetch(chunk + 1);
    if (args.by_channel) advance<true>(state, stages[chunk % 2], min(left, DELTA_CHUNK), inputs[chunk]);
    else advance<false>(state, stages[chunk % 2], min(left, DELTA_CHUNK), inputs[chunk]);
  }
  state.store(h);
}

// Grid: value heads, chunks.
KERNEL(128, finish_delta_scan, DeltaRule) {
  finish_chunk(args, [&](const DeltaHead& h, int, int i) { return reinterpret_cast<const float4*>(inputs_of(args, h.head, blockIdx.y)->rows[DeltaInputs::VALUE][i])[lane_id()]; });
}
