// How rows of activations pass between kernels.
//
// Products read bfloat16. An RMS norm is never a kernel of its own: whoever writes a row also writes it times the
// norm's weights, with partial sums of its squares, and the product that reads it scales its results by 1/rms.
#pragma once

#include "reduce.cuh"

// A token of the step.
struct Token {
  int id;        // negative: the complement of the previous step's output that chose it
  int position;
  int table;     // where its sequence's page table starts among the step's tables
  int row;       // of the cache
};

constexpr int PAGE_SIZE = 64;

DEVICE int cache_row(const int* table, int position) { return table[position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE; }

// The input of a product. Rows are padded with finite values to a whole chunk.
struct Source {
  const bf16* staged;
  const float* squares;  // [row][parts]; null without a norm
  int stride, parts;
  int head_step;         // columns between the inputs of a stack's matrices
  int slots;             // input row = output row / slots
  float epsilon, inverse_width;

  // 1/rms of a row, computed by a run of LANES lanes.
  template <int LANES>
  DEVICE float scale(int row) const {
    if (!squares) return 1;
    float sum = 0;
#pragma unroll 4
    for (int i = lane_id() % LANES; i < parts; i += LANES) sum += squares[static_cast<size_t>(row) * parts + i];
    return rsqrtf(warp_sum<LANES>(sum) * inverse_width + epsilon);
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

  // Writes four columns, of which the first `valid` are results and the rest padding. Returns their sum of squares.
  DEVICE float write(int row, int column, float4 v, int valid) const {
    if (valid <= 0) return 0;
    const size_t at = static_cast<size_t>(row) * stride + column;
    if (add) {
      const float4 old = *reinterpret_cast<const float4*>(values + at);
      v = {v.x + old.x, v.y + old.y, v.z + old.z, v.w + old.w};
    }
    v = {v.x, valid > 1 ? v.y : 0, valid > 2 ? v.z : 0, valid > 3 ? v.w : 0};
    const float4 w = norm ? *reinterpret_cast<const float4*>(norm + column) : float4{1, 1, 1, 1};
    if (values) *reinterpret_cast<float4*>(values + at) = v;
    if (staged) *reinterpret_cast<uint2*>(staged + at) = {make_pair(v.x * w.x, v.y * w.y), make_pair(v.z * w.z, v.w * w.w)};
    return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }

  DEVICE void write_squares(int row, int part, float sum) const {
    if (squares) squares[static_cast<size_t>(row) * parts + part] = sum;
  }
};

DEVICE float4 operator*(float4 v, float s) { return {v.x * s, v.y * s, v.z * s, v.w * s}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
