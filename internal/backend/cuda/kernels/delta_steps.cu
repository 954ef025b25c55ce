// The delta rule, position by position, in float32: for decoding, for what chunks leave of a run, and for all of it when the
// bits must not depend on the batch.
#include "delta_rule.cuh"

// A warp has 16 columns of the state. Every 8 lanes share four of them, and each has 16 key channels.
struct StateColumns {
  float4 values[16];

  static DEVICE int channel(int i) { return 32 * (i / 4) + 4 * (lane_id() % 8) + i % 4; }
  static DEVICE int column() { return 4 * (threadIdx.x / 8); }

  template <class Visit>
  DEVICE void each_stored(const DeltaHead& h, Visit visit) {
    float4* first = reinterpret_cast<float4*>(h.state(0, column()));
#pragma unroll
    for (int i = 0; i < 16; i++)
      if (channel(i) < h.args.key_dim && column() < h.args.value_dim) visit(values[i], first[channel(i) * (STATE_PANEL / 4)]);
  }

  // Calls visit(value, factor) with each key channel's value of one of a position's inputs.
  template <class Visit>
  DEVICE void each_with(const float* input, Visit visit) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const float4 x = *reinterpret_cast<const float4*>(input + channel(i));
      visit(values[i], x.x), visit(values[i + 1], x.y), visit(values[i + 2], x.z), visit(values[i + 3], x.w);
    }
  }

  DEVICE float4 times(const float* input) {
    float4 sum = {};
    each_with(input, [&](float4& s, float x) { sum = fma(s, {x, x, x, x}, sum); });
    return {warp_sum<8>(sum.x), warp_sum<8>(sum.y), warp_sum<8>(sum.z), warp_sum<8>(sum.w)};
  }

  // The result takes the place of the position's values.
  DEVICE void advance(DeltaInputs& in, int i) {
    float4& value = *reinterpret_cast<float4*>(in.rows[in.VALUE][i] + column());
    each_with(in.rows[in.DECAY][i], [](float4& s, float kept) { s = s * kept; });
    const float4 change = (value + times(in.rows[in.KEY][i]) * -1) * in.betas[i];
    each_with(in.rows[in.KEY][i], [&](float4& s, float key) { s = fma(change, {key, key, key, key}, s); });
    const float4 result = times(in.rows[in.QUERY][i]);
    __syncwarp();
    if (lane_id() % 8 == 0) value = result;
  }
};

// Puts the run's latest inputs in the rings. A key head's queries and keys are left to the last of its value heads to read them.
DEVICE void keep_inputs(const DeltaHead& h, bool last_reader) {
  const int kind = warp_id() % 4, lane = lane_id(), rows = kind == DeltaInputs::DECAY ? h.args.decay_ring.rows : h.args.input_ring.rows;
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
  const int kind = warp_id() % 4;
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
  StateColumns state = {};
  if (run.stepped > 0 && run.stepped < run.end) state.each_stored(h, [](float4& held, float4& stored) { held = load_early(&stored); });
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
    prepare_inputs<false>(h, first, count, inputs);
    __syncthreads();
    if (first + count == run.end) done_reading();
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      state.advance(inputs, i);
      if (first + i + 1 == run.settled) state.each_stored(h, [](float4& held, float4& stored) { stored = held; });
    }
    __syncthreads();
#pragma unroll 1
    for (int i = warp_id(); i < count; i += 8) write_output(h, first + i, run.end, reinterpret_cast<const float4*>(inputs.rows[inputs.VALUE][i])[lane_id()], i < 8 ? gates : load_gates(h, first + i, run.end), norm);
  }
  keep_inputs(h, __syncthreads_or(threadIdx.x == 0 && earlier_readers == args.group - 1));
}
