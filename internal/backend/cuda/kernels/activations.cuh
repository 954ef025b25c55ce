// How rows of activations pass between kernels.
//
// Products read bfloat16. An RMS norm is never a kernel of its own: whoever writes a row also writes it times the
// norm's weights, with the sum of squares of every 16 columns, and the product that reads it scales its results by 1/rms.
#pragma once

#include "reduce.cuh"

DEVICE float4 operator*(float4 v, float s) { return {v.x * s, v.y * s, v.z * s, v.w * s}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 fma(float4 a, float4 b, float4 c) { return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)}; }
DEVICE float4 sigmoid(float4 v) { return {sigmoid(v.x), sigmoid(v.y), sigmoid(v.z), sigmoid(v.w)}; }
DEVICE float sum_of_squares(float4 v) { return fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w); }

// A token of the step.
struct Token {
  int id;        // negative: the complement of the previous step's output that chose it
  int position;
  int table;     // where its sequence's page table starts among the step's tables
  int row;       // of the cache; negative if another rank has the position
};

EXPORT constexpr int PAGE_SIZE = 64;

// The input of a product. Rows are padded with finite values to a whole chunk.
struct Source {
  const bf16* staged;
  const float* squares;  // [row][parts], padded with zeros to a multiple of 16; null without a norm
  int stride, parts;
  int head_step;         // columns between the inputs of a stack's matrices
  int slots;             // output rows for each input row
  float epsilon, inverse_width;

  DEVICE int input_of(int output_row) const { return small_quotient(output_row, slots); }

  // 1/rms of a row, computed by 4 or 32 neighbouring lanes. Both add in the same order.
  template <int LANES = 4>
  DEVICE float scale(int row) const {
    if (!squares) return 1;
    constexpr int SUMS = 32 / LANES, LOADS = 8;  // the second are in flight together
    const float4* mine = reinterpret_cast<const float4*>(squares + static_cast<size_t>(row) * parts);
    float sums[SUMS] = {};
#pragma unroll 1
    for (int first = lane_id() % LANES; first < parts / 4; first += LOADS * LANES) {
      float4 loaded[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; i++) loaded[i] = first + i * LANES < parts / 4 ? mine[first + i * LANES] : float4{};
#pragma unroll
      for (int i = 0; i < LOADS; i++) sums[i % SUMS] += loaded[i].x + loaded[i].y + (loaded[i].z + loaded[i].w);
    }
#pragma unroll
    for (int half = SUMS / 2; half > 0; half /= 2) {
#pragma unroll
      for (int i = 0; i < half; i++) sums[i] += sums[half + i];
    }
    return rsqrtf(warp_sum<LANES>(sums[0]) * inverse_width + epsilon);
  }
};

// Where results go. Each pointer may be null.
struct Sink {
  float* values;
  bf16* staged;
  const float* norm;  // multiplies what is staged
  float* squares;     // [row][parts]
  int stride, parts;
  int head_step;      // columns between the outputs of a stack's matrices
  int add;            // the results are added to `values`

  // What a write of four columns reads. Fetching it early takes its latency off the write.
  struct Operands { float4 old, weights; };

  DEVICE Operands operands(int row, int column, int valid) const {
    Operands o = {{}, {1, 1, 1, 1}};
    if (add && valid > 0) o.old = *reinterpret_cast<const float4*>(values + static_cast<size_t>(row) * stride + column);
    if (norm && valid > 0) o.weights = *reinterpret_cast<const float4*>(norm + column);
    return o;
  }

  // Writes four columns, of which the first `valid` are results and the rest padding. The whole warp calls it, and
  // every four lanes have 16 neighbouring columns.
  DEVICE void write(int row, int column, float4 v, int valid, const Operands& o) const {
    const size_t at = static_cast<size_t>(row) * stride + column;
    const float4 w = o.weights;
    v = {valid > 0 ? v.x + o.old.x : 0, valid > 1 ? v.y + o.old.y : 0, valid > 2 ? v.z + o.old.z : 0, valid > 3 ? v.w + o.old.w : 0};
    if (values && valid > 0) *reinterpret_cast<float4*>(values + at) = v;
    if (staged && valid > 0) *reinterpret_cast<uint2*>(staged + at) = {make_pair(v.x * w.x, v.y * w.y), make_pair(v.z * w.z, v.w * w.w)};
    if (!squares) return;
    const float sum = warp_sum<4>(sum_of_squares(v));
    if (valid > 0 && lane_id() % 4 == 0) squares[static_cast<size_t>(row) * parts + column / 16] = sum;
  }
};
