// What the forms of the delta rule share: the way from the step's rows to a value head's inputs, and from its results to
// the output. program.DeltaRule has the equations. A block works on one value head of one run.
#pragma once

#include "slots.cuh"

EXPORT constexpr int DELTA_DIM = 128, DELTA_TAPS = 4, DELTA_CHUNK = 16, DELTA_THREADS = 256, STATE_PANEL = 32;

struct Convolution {
  const float *in, *weights;
  int stride;
};

// A run's positions from `first` on.
struct Chunk {
  int run, first;
};

struct DeltaRule {
  Slots slots;
  SlotRegion state, input_ring, decay_ring;
  Convolution convolutions[3];  // of queries, keys and values
  const float *decays, *decay_bias, *decay_rates, *betas, *gates, *norm;
  bf16* out;
  int* readers;  // [run][key head]: the value heads that are done with the ring; zero between launches
  const Chunk* chunks;
  char* operands;  // [head][chunk]: ChunkOperands, or in a scan DeltaInputs
  int chunk_count;
  int decay_stride, beta_stride, gate_stride, out_stride;
  int key_heads, group, key_dim, value_dim, taps;
  int tiled, by_channel, sigmoid_gate;
  float lower_bound, epsilon, scale, norm_epsilon;
};

// The inputs of up to a chunk of positions, padded with zeros.
struct DeltaInputs {
  static constexpr int QUERY = 0, KEY = 1, VALUE = 2, DECAY = 3;
  float rows[4][DELTA_CHUNK][DELTA_DIM + 8];  // The padding spreads a column over the banks.
  float betas[DELTA_CHUNK];
};

// Where a row is: in the step, or in the slot's ring if it comes before the run. The pointers are to this lane's four columns.
struct DeltaSource {
  const float* step;
  int stride;
  float* ring;
  int ring_rows, ring_width;

  DEVICE const float* in_step(const Run& run, int position) const { return step + run.row(position) * stride; }
  DEVICE float* in_ring(int position) const { return ring + position % ring_rows * ring_width; }

  DEVICE const float* at(const Run& run, int position) const {
    if (position >= run.position) return in_step(run, position);
    asm volatile("");  // A branch spares the usual case the division.
    return in_ring(position);
  }
};

struct DeltaHead {
  const DeltaRule& args;
  const Run run;
  int head, key_head, member;

  DEVICE DeltaHead(const DeltaRule& args, int run, int head) : args(args), run(args.slots.runs[run]), head(head) {
    const int divisor = args.tiled ? args.key_heads : args.group, quotient = small_quotient(head, divisor), rest = head - quotient * divisor;
    key_head = args.tiled ? rest : quotient, member = args.tiled ? quotient : rest;
  }

  DEVICE int dim(int kind) const { return kind == DeltaInputs::VALUE ? args.value_dim : args.key_dim; }
  DEVICE int first_channel(int kind) const { return (kind == DeltaInputs::VALUE ? head : key_head) * dim(kind); }
  DEVICE int decay_width() const { return args.by_channel ? args.key_dim : 1; }

  DEVICE DeltaSource source(const float* step, int stride, const SlotRegion& ring, int column) const {
    float* first = args.slots.data + run.slot * args.slots.size + ring.offset + key_head * ring.rows * ring.width;
    return {step, stride, first + column, ring.rows, ring.width};
  }

  DEVICE DeltaSource convolved(int kind) const {
    const Convolution& c = args.convolutions[kind];
    const int in_ring = kind * args.key_dim + (kind == DeltaInputs::VALUE ? member * args.value_dim : 0);
    return source(c.in + first_channel(kind) + 4 * lane_id(), c.stride, args.input_ring, in_ring + 4 * lane_id());
  }

  DEVICE DeltaSource decays() const { return source(args.decays + head * decay_width(), args.decay_stride, args.decay_ring, member * decay_width()); }
  DEVICE DeltaSource betas() const { return source(args.betas + head, args.beta_stride, args.decay_ring, args.group * decay_width() + member); }

  // The state's value for a key channel and a column.
  DEVICE float* state(int channel, int column) const {
    const int panels = (args.value_dim + STATE_PANEL - 1) / STATE_PANEL;
    return args.slots.row(run, args.state, key_head, 0) + ((member * panels + column / STATE_PANEL) * args.key_dim + channel) * STATE_PANEL + column % STATE_PANEL;
  }
};

// Run by a warp, for up to half a chunk.
DEVICE void convolve(const DeltaHead& h, int kind, int first, int count, float (*rows)[DELTA_DIM + 8]) {
  constexpr int LOADS = 4, HISTORY = DELTA_TAPS - 1;  // positions in flight together
  const DeltaRule& args = h.args;
  const bool mine = 4 * lane_id() < h.dim(kind);
  const float* weights = args.convolutions[kind].weights + (h.first_channel(kind) + 4 * lane_id()) * args.taps;
  const DeltaSource source = h.convolved(kind);
  const auto load = [&](int position, bool wanted) { return mine && wanted ? *reinterpret_cast<const float4*>(source.at(h.run, position)) : float4{}; };
  float4 taps[DELTA_TAPS], window[HISTORY + LOADS];
#pragma unroll
  for (int back = 0; back < DELTA_TAPS; back++) {
    const float* w = weights + args.taps - 1 - back;
    taps[back] = mine && back < args.taps ? float4{w[0], w[args.taps], w[2 * args.taps], w[3 * args.taps]} : float4{};
    if (back > 0) window[HISTORY - back] = load(first - back, back < args.taps && back <= first);
  }
#pragma unroll 1
  for (int done = 0; done < count; done += LOADS) {
#pragma unroll
    for (int i = 0; i < LOADS; i++) window[HISTORY + i] = load(first + done + i, done + i < count);
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      if (done + i >= count) break;
      float4 v = {};
#pragma unroll
      for (int back = 0; back < DELTA_TAPS; back++) v = fma(taps[back], window[HISTORY + i - back], v);
      v = v * sigmoid(v);
      if (kind != DeltaInputs::VALUE) v = v * (rsqrtf(warp_sum(sum_of_squares(v)) + args.epsilon) * (kind == DeltaInputs::QUERY ? args.scale : 1));
      reinterpret_cast<float4*>(rows[done + i])[lane_id()] = v;
    }
#pragma unroll
    for (int i = 0; i < HISTORY; i++) window[i] = window[LOADS + i];
  }
}

DEVICE float softplus(float x) { return (x > 0 ? x : 0) + log1pf(__expf(-fabsf(x))); }
DEVICE float bounded_log_kept(const DeltaRule& args, float rate, float x) { return args.lower_bound * sigmoid(-rate * x); }

// Run by a warp, for up to half a chunk. It gives each key channel the share that is kept, or only the first if the head has one decay.
// With SUMMED it gives each the sum of the shares' logarithms so far.
template <bool SUMMED>
DEVICE void find_decays(const DeltaHead& h, int first, int count, float (*rows)[DELTA_DIM + 8], float* betas) {
  const DeltaRule& args = h.args;
  const int lane = lane_id(), own = first + min(lane, count - 1);
  const DeltaSource source = h.decays();
  const float rate = args.decay_rates[h.head], *bias = args.decay_bias + h.head * h.decay_width(), beta = *h.betas().at(h.run, own);
  if (args.by_channel) {
    // A ring's rows of decays are not aligned for vectors.
    float biases[4], sums[4] = {};
#pragma unroll
    for (int n = 0; n < 4; n++) biases[n] = bias[min(32 * n + lane, args.key_dim - 1)];
    constexpr int LOADS = 4;  // positions in flight together
#pragma unroll 1
    for (int done = 0; done < count; done += LOADS) {
      float x[LOADS][4];
#pragma unroll
      for (int i = 0; i < LOADS; i++) {
        if (done + i >= count) break;
        const float* from = source.at(h.run, first + done + i);
#pragma unroll
        for (int n = 0; n < 4; n++) x[i][n] = from[min(32 * n + lane, args.key_dim - 1)];
      }
#pragma unroll
      for (int i = 0; i < LOADS; i++) {
        if (done + i >= count) break;
        float g[4];
#pragma unroll
        for (int n = 0; n < 4; n++) g[n] = bounded_log_kept(args, rate, x[i][n] + biases[n]);
        if (!SUMMED && args.lower_bound == 0) {
#pragma unroll
          for (int n = 0; n < 4; n++) g[n] = rate * softplus(x[i][n] + biases[n]);
        }
#pragma unroll
        for (int n = 0; n < 4; n++) rows[done + i][32 * n + lane] = SUMMED ? sums[n] += g[n] : __expf(g[n]);
      }
    }
  } else {
    const float x = *source.at(h.run, own) + *bias, g = args.lower_bound != 0 ? bounded_log_kept(args, rate, x) : rate * softplus(x);
    const float mine = SUMMED ? sum_through_lane(g) : __expf(g);
    if (!SUMMED && lane < count) rows[lane][0] = mine;
    for (int i = 0; SUMMED && i < count; i++) {
      const float v = __shfl_sync(ALL_LANES, mine, i);
      reinterpret_cast<float4*>(rows[i])[lane] = {v, v, v, v};
    }
  }
  if (lane < count) betas[lane] = sigmoid(beta);
}

// Run by a warp, for up to half a chunk. A prompt's rows come from memory, and the loads would otherwise wait for it in turn.
DEVICE void prefetch_rows(const DeltaHead& h, int kind, int first, int count) {
  const int position = first + lane_id() / 4, column = 32 * (lane_id() % 4);
  const DeltaSource source = kind == DeltaInputs::DECAY ? h.decays() : h.convolved(kind);
  if (position >= h.run.position && position < first + count && column < (kind == DeltaInputs::DECAY ? h.decay_width() : h.dim(kind)))
    prefetch_l2(source.in_step(h.run, position) + column - (kind == DeltaInputs::DECAY ? 0 : 4 * lane_id()));
}

// Each of 8 warps makes one kind of input for one half of the chunk.
DEVICE int input_kind() { return warp_id() % 4; }

// A barrier must come before the inputs are read.
template <bool SUMMED, bool IN_PROMPT>
DEVICE void prepare_inputs(const DeltaHead& h, int first, int count, DeltaInputs& inputs) {
  const int kind = input_kind(), start = warp_id() / 4 * (DELTA_CHUNK / 2), mine = min(count - start, DELTA_CHUNK / 2);
  if (mine <= 0) return;
  if (IN_PROMPT) prefetch_rows(h, kind, first + start, mine);
  if (kind == DeltaInputs::DECAY) find_decays<SUMMED>(h, first + start, mine, inputs.rows[kind] + start, inputs.betas + start);
  else convolve(h, kind, first + start, mine, inputs.rows[kind] + start);
}

// These are run by a warp, with four of a head's columns in each lane.

DEVICE float4 load_gates(const DeltaHead& h, int position, int end) {
  if (position < h.run.position || position >= end || 4 * lane_id() >= h.args.value_dim) return {};
  return reinterpret_cast<const float4*>(h.args.gates + h.run.row(position) * h.args.gate_stride + h.head * h.args.value_dim)[lane_id()];
}

DEVICE float4 load_norm(const DeltaRule& args) { return 4 * lane_id() < args.value_dim ? reinterpret_cast<const float4*>(args.norm)[lane_id()] : float4{}; }

DEVICE uint2& output_of(const DeltaHead& h, int position, int column) {
  return *reinterpret_cast<uint2*>(h.args.out + h.run.row(position) * h.args.out_stride + h.head * h.args.value_dim + column);
}

// A position that is replayed has no output. The results are padded with zeros.
DEVICE void write_output(const DeltaHead& h, int position, int end, float4 v, float4 gates, float4 norm) {
  if (position < h.run.position || position >= end) return;
  const DeltaRule& args = h.args;
  v = v * rsqrtf(__fdividef(warp_sum(sum_of_squares(v)), args.value_dim) + args.norm_epsilon) * norm * sigmoid(gates);
  if (!args.sigmoid_gate) v = v * gates;
  if (4 * lane_id() < args.value_dim) output_of(h, position, 4 * lane_id()) = narrow(v);
}

// Run by a block of four warps, for a chunk. results(h, position, i) gives the lane's columns of its position i.
template <class Results>
DEVICE void finish_chunk(const DeltaRule& args, Results results) {
  constexpr int POSITIONS = DELTA_CHUNK / 4;  // of a warp
  pdl_launch_dependents();
  const Chunk chunk = args.chunks[blockIdx.y];
  const DeltaHead h(args, chunk.run, blockIdx.x);
  const int first = chunk.first + POSITIONS * warp_id(), end = h.run.stepped;
  const float4 norm = load_norm(args);
  pdl_wait();
  float4 gates[POSITIONS], loaded[POSITIONS];
#pragma unroll
  for (int i = 0; i < POSITIONS; i++) {
    gates[i] = load_gates(h, first + i, end);
    loaded[i] = first + i >= h.run.position && first + i < end && 4 * lane_id() < args.value_dim ? results(h, first + i, first + i - chunk.first) : float4{};
  }
#pragma unroll
  for (int i = 0; i < POSITIONS; i++) write_output(h, first + i, end, loaded[i], gates[i], norm);
}
