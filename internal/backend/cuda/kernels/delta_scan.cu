// The delta rule for prompts, with the bits of delta_steps.cu. As in delta_chunks.cu, only the second of three kernels goes through the
// positions in order, and its blocks share a head's columns.
#include "delta_state.cuh"

EXPORT constexpr int DELTA_INPUT_BYTES = 34880, DELTA_SCAN_THREADS = 128, DELTA_SCAN_COLUMNS = 32;
static_assert(sizeof(DeltaInputs) == DELTA_INPUT_BYTES);

DEVICE DeltaInputs* inputs_of(const DeltaRule& args, int chunk) { return reinterpret_cast<DeltaInputs*>(args.operands) + static_cast<size_t>(blockIdx.x) * args.chunk_count + chunk; }

// Grid: value heads, chunks.
KERNEL_FITTING(4, DELTA_THREADS, prepare_delta_scan, DeltaRule) {
  pdl_launch_dependents();
  const Chunk chunk = args.chunks[blockIdx.y];
  const DeltaHead h(args, chunk.run, blockIdx.x);
  pdl_wait();
  prepare_inputs<false, true>(h, chunk.first, min(DELTA_CHUNK, h.run.stepped - chunk.first), *inputs_of(args, blockIdx.y));
}

using State = StateColumns<8 * DELTA_SCAN_COLUMNS / DELTA_SCAN_THREADS>;

// Unrolled, one position's waits fall beside the next one's work.
template <bool BY_CHANNEL, int UNROLLED>
DEVICE void advance(State& state, DeltaInputs& in, int count, DeltaInputs& out) {
#pragma unroll UNROLLED
  for (int i = 0; i < count; i++) {
    const State::Row results = state.advance<BY_CHANNEL>(in, i);
    if (lane_id() < 4) state.values(out, i) = results;
  }
}

// Two chunks' inputs are in shared memory. Grid: value heads, runs, parts of the columns.
KERNEL(DELTA_SCAN_THREADS, delta_rule_scan, DeltaRule) {
  extern __shared__ __align__(16) char memory[];
  DeltaInputs* const stages = reinterpret_cast<DeltaInputs*>(memory);
  pdl_launch_dependents();
  const DeltaHead h(args, blockIdx.y, blockIdx.x);
  const Run& run = h.run;
  DeltaInputs* const inputs = inputs_of(args, run.first_chunk);
  const int first_column = blockIdx.z * DELTA_SCAN_COLUMNS;
  const auto fetch = [&](int chunk) {
    const DeltaInputs& in = inputs[chunk];
    const auto copy = [&](const float& from, bool wanted) {
      copy_async<false>(shared_address(stages + chunk % 2) + (reinterpret_cast<const char*>(&from) - reinterpret_cast<const char*>(&in)), &from, wanted);
    };
#pragma unroll
    for (int first = 0; first < DELTA_CHUNK; first += DELTA_SCAN_THREADS / 32) {
      const int i = first + threadIdx.x / 32, channel = 4 * lane_id();
      copy(in.rows[in.QUERY][i][channel], true), copy(in.rows[in.KEY][i][channel], true), copy(in.rows[in.DECAY][i][channel], true);
    }
    copy(in.rows[in.VALUE][threadIdx.x / 8 % DELTA_CHUNK][first_column + 4 * (threadIdx.x % 8)], threadIdx.x < 8 * DELTA_CHUNK);
    copy(in.betas[4 * (threadIdx.x % 4)], threadIdx.x < DELTA_CHUNK / 4);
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
    if (left < DELTA_CHUNK) advance<true, 1>(state, stages[chunk % 2], left, inputs[chunk]);
    else if (args.by_channel) advance<true, 8>(state, stages[chunk % 2], DELTA_CHUNK, inputs[chunk]);
    else advance<false, 8>(state, stages[chunk % 2], DELTA_CHUNK, inputs[chunk]);
  }
  state.store(h);
}

// Grid: value heads, chunks.
KERNEL(128, finish_delta_scan, DeltaRule) {
  finish_chunk(args, [&](const DeltaHead&, int, int i) { return reinterpret_cast<const float4*>(inputs_of(args, blockIdx.y)->rows[DeltaInputs::VALUE][i])[lane_id()]; });
}
