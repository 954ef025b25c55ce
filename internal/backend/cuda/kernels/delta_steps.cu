// The delta rule in one kernel: for decoding, and for what chunks leave of a run.
#include "delta_state.cuh"

using State = StateColumns<8 * DELTA_DIM / DELTA_THREADS>;

// Puts the run's latest inputs in the rings. A key head's queries and keys are left to the last of its value heads to read them.
DEVICE void keep_inputs(const DeltaHead& h, bool last_reader) {
  const int kind = input_kind(), lane = lane_id(), rows = kind == DeltaInputs::DECAY ? h.args.decay_ring.rows : h.args.input_ring.rows;
  for (int position = max(h.run.position, h.run.end - rows) + warp_id() / 4; position < h.run.end; position += 2) {
    if (kind == DeltaInputs::DECAY) {
      for (int i = lane; i < h.decay_width(); i += 32) h.decays().in_ring(position)[i] = h.decays().in_step(h.run, position)[i];
      if (lane == 0) *h.betas().in_ring(position) = *h.betas().in_step(h.run, position);
    } else if (4 * lane < h.dim(kind) && (kind == DeltaInputs::VALUE || last_reader)) {
      const DeltaSource source = h.convolved(kind);
      *reinterpret_cast<float4*>(source.in_ring(position)) = *reinterpret_cast<const float4*>(source.in_step(h.run, position));
    }
  }
}

// What the first position needs besides the step's rows.
DEVICE void prefetch_inputs(const DeltaHead& h) {
  const int kind = input_kind();
  if (kind == DeltaInputs::DECAY) {
    prefetch_l2(h.args.decay_rates + h.head), prefetch_l2(h.args.decay_bias + h.head * h.decay_width() + min(4 * lane_id(), h.decay_width() - 1));
  } else if (4 * lane_id() < h.dim(kind)) {
    prefetch_l2(h.args.convolutions[kind].weights + (h.first_channel(kind) + 4 * lane_id()) * h.args.taps);
    for (int back = 1; back < h.args.taps && back <= h.run.stepped; back++) prefetch_l2(h.convolved(kind).in_ring(h.run.stepped - back));
  }
}

// Grid: value heads, runs.
KERNEL_FITTING(2, DELTA_THREADS, delta_rule_steps, DeltaRule) {
  __shared__ __align__(16) DeltaInputs inputs;
  pdl_launch_dependents();
  const DeltaHead h(args, blockIdx.y, blockIdx.x);
  const Run& run = h.run;
  if (run.end == 0) return;
  if (run.stepped > run.base) pdl_wait();  // for the chunks' state
  State state(0);
  if (run.stepped > 0 && run.stepped < run.end) state.each_stored(h, [](State::Row& held, State::Row& stored) {
    const float4 v = load_early(reinterpret_cast<const float4*>(&stored));
    held = {v.x, v.y, v.z, v.w};
  });
  const float4 norm = load_norm(args);
  prefetch_inputs(h);
  pdl_wait();
  int earlier_readers = 0;
  const auto done_reading = [&] {
    if (threadIdx.x == 0 && args.group > 1) earlier_readers = atomicInc(reinterpret_cast<unsigned*>(args.readers) + blockIdx.y * args.key_heads + h.key_head, args.group - 1);
  };
  if (run.stepped == run.end) done_reading();
#pragma unroll 1
  for (int first = run.stepped; first < run.end; first += DELTA_CHUNK) {
    const int count = min(DELTA_CHUNK, run.end - first), own = first + warp_id();
    if (first > run.stepped) __syncthreads();
    const float4 gates = load_gates(h, own, run.end);
    prepare_inputs<false, false>(h, first, count, inputs);
    __syncthreads();
    if (first + count == run.end) done_reading();
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      const State::Row results = State::total(args.by_channel ? state.advance<true>(inputs, i) : state.advance<false>(inputs, i));
      __syncwarp();
      if (lane_id() < 4) state.values(inputs, i) = results;
      if (first + i + 1 == run.settled) state.store(h);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = warp_id(); i < count; i += 8) write_output(h, first + i, run.end, reinterpret_cast<const float4*>(inputs.rows[inputs.VALUE][i])[lane_id()], i < 8 ? gates : load_gates(h, first + i, run.end), norm);
  }
  keep_inputs(h, __syncthreads_or(threadIdx.x == 0 && earlier_readers == args.group - 1));
}
