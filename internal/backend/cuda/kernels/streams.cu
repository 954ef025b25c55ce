// A residual of several streams (hyper-connections), in float32. Grids: rows, runs of 1,024 columns of a stream.
#include "activations.cuh"

EXPORT constexpr int MAX_STREAMS = 4;

// Values scale * logits[first + i] + bias[i].
struct Affine {
  const float* bias;
  int first;
  float scale;
};

struct Streams {
  const float *in, *branch, *logits;
  Sink sink;  // only of values, unless the width is a multiple of 16
  Affine gate, mix;
  int in_stride, branch_stride, logit_stride;
  int streams, width, iterations;
  float epsilon;
};

DEVICE int my_column() { return 4 * (blockIdx.y * blockDim.x + threadIdx.x); }

DEVICE float value_of(const Streams& args, const Affine& a, int i) {
  return fmaf(a.scale, args.logits[static_cast<size_t>(blockIdx.x) * args.logit_stride + a.first + i], a.bias[i]);
}

DEVICE void prefetch_bias(const Affine& a) {
  if (a.bias) prefetch_l2(a.bias);
}

// This thread's columns of a stream. Rows are padded, so they may pass its end.
DEVICE float4 read(const Streams& args, const float* rows, int stride, int stream) {
  const float* from = rows + static_cast<size_t>(blockIdx.x) * stride + stream * args.width + my_column();
  if (my_column() >= args.width || stream >= args.streams) return {};
  return args.width % 4 == 0 ? *reinterpret_cast<const float4*>(from) : float4{from[0], from[1], from[2], from[3]};
}

DEVICE Sink::Operands operands_of(const Streams& args, int stream) {
  return args.sink.operands(blockIdx.x, stream * args.width + my_column(), stream < args.streams ? args.width - my_column() : 0);
}

DEVICE void write(const Streams& args, int stream, float4 v, const Sink::Operands& operands) {
  const int column = stream * args.width + my_column(), valid = args.width - my_column();
  if (args.width % 16 == 0) return args.sink.write(blockIdx.x, column, v, valid, operands);
  const float each[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < valid) args.sink.values[static_cast<size_t>(blockIdx.x) * args.sink.stride + column + i] = each[i];
}

KERNEL(256, spread_streams, Streams) {
  pdl_begin();
  const float4 v = read(args, args.in, args.in_stride, 0);
  for (int stream = 0; stream < args.streams; stream++) write(args, stream, v, operands_of(args, stream));
}

// With no logits it takes the streams' mean.
KERNEL(256, read_streams, Streams) {
  pdl_launch_dependents();
  const Sink::Operands operands = operands_of(args, 0);
  prefetch_bias(args.gate);
  pdl_wait();
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < MAX_STREAMS; i++) {
    const float weight = args.logits ? sigmoid(value_of(args, args.gate, min(i, args.streams - 1))) + args.epsilon : 1.0f / args.streams;
    sum = sum + read(args, args.in, args.in_stride, i) * weight;
  }
  write(args, 0, sum, operands);
}

// Row lane % 4 of the mix's logits. They are read past L1, which must not keep a guess.
DEVICE float4 mix_logits(const Streams& args) {
  const int n = args.streams, first = min(lane_id() % MAX_STREAMS, n - 1) * n;
  const volatile float* logits = args.logits + static_cast<size_t>(blockIdx.x) * args.logit_stride + args.mix.first + first;
  const auto logit = [&](int j) { return j < n ? fmaf(args.mix.scale, logits[j], args.mix.bias[first + j]) : -INFINITY; };
  return {logit(0), logit(1), logit(2), logit(3)};
}

// Run by a warp: program.WriteStreams' method. Lane i returns row i of the mix.
DEVICE float4 sinkhorn(const Streams& args, float4 z) {
  const int n = args.streams, i = lane_id() % MAX_STREAMS;
  const auto total = [](float4 v) { return v.x + v.y + (v.z + v.w); };
  const float largest = fmaxf(fmaxf(z.x, z.y), fmaxf(z.z, z.w));
  const float4 e = {__expf(z.x - largest), __expf(z.y - largest), __expf(z.z - largest), __expf(z.w - largest)};
  float4 row = i < n ? e * (1 / total(e)) + float4{1, n > 1 ? 1.0f : 0, n > 2 ? 1.0f : 0, n > 3 ? 1.0f : 0} * args.epsilon : float4{};
  const float epsilon = fmaxf(args.epsilon, 1e-30f);  // Absent streams stay zero.
#pragma unroll 1
  for (int iteration = 0; iteration < args.iterations; iteration++) {
    if (iteration > 0) row = row * reciprocal_fast(total(row) + epsilon);
    const auto by_column = [&](float x) { return x * reciprocal_fast(warp_sum<MAX_STREAMS>(x) + epsilon); };
    row = {by_column(row.x), by_column(row.y), by_column(row.z), by_column(row.w)};
  }
  return row;
}

KERNEL_FITTING(4, 256, write_streams, Streams) {
  __shared__ float4 mix[MAX_STREAMS];
  pdl_launch_dependents();
  for (int i = 0; i < args.streams && args.sink.norm && my_column() < args.width; i++) prefetch_l2(args.sink.norm + i * args.width + my_column());
  prefetch_bias(args.gate);
  // The logits were written before the branch, so they are nearly always there already. Nothing promises that, so they are read again.
  constexpr int MOST_GUESSING = 128;  // rows; with more, most blocks have nothing to wait for
  float4 guess = {NAN}, row = {};
  if (warp_id() == 0 && gridDim.x <= MOST_GUESSING) row = sinkhorn(args, guess = mix_logits(args));
  pdl_wait();
  const float4 branch = read(args, args.branch, args.branch_stride, 0);
  float4 old[MAX_STREAMS];
  float gates[MAX_STREAMS];
#pragma unroll
  for (int i = 0; i < MAX_STREAMS; i++) old[i] = read(args, args.in, args.in_stride, i), gates[i] = value_of(args, args.gate, min(i, args.streams - 1));
  if (warp_id() == 0) {
    const float4 z = mix_logits(args);
    if (__any_sync(ALL_LANES, z.x != guess.x || z.y != guess.y || z.z != guess.z || z.w != guess.w)) row = sinkhorn(args, z);
    if (threadIdx.x < MAX_STREAMS) mix[threadIdx.x] = row;
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < MAX_STREAMS; j++) {
    float4 sum = branch * (2 * sigmoid(gates[j]));
#pragma unroll
    for (int i = 0; i < MAX_STREAMS; i++) sum = sum + old[i] * reinterpret_cast<const float*>(mix + i)[j];
    if (j < args.streams) write(args, j, sum, operands_of(args, j));
  }
}
