// What latent attention needs before it runs, the absorbed queries aside: the token's cache row, and the rotated
// part of each head's query.
#pragma once

#include <cuda_fp8.h>

#include "activations.cuh"
#include "rope.cuh"

EXPORT constexpr int LATENT = 512, LATENT_ROPE = 64, LATENT_ROW = LATENT + LATENT_ROPE;

// A row of the fp8 cache is the latent as E4M3 codes, the rotated key as bfloat16, and a scale for each 128 codes.
// A scale is stored as a pair of bfloat16, times 2^120: the difference between the two formats' exponent biases.
EXPORT constexpr int FP8_ROPE_AT = LATENT, FP8_SCALES_AT = FP8_ROPE_AT + 2 * LATENT_ROPE, FP8_ROW_BYTES = FP8_SCALES_AT + 16;

// Run by a warp, for 128 columns.
DEVICE void write_fp8(char* row, int piece, float4 v) {
  constexpr float LARGEST_CODE = 448;
  const float largest = warp_max(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
  const float scale = first_of(make_pair(largest / LARGEST_CODE, 0));
  v = v * (scale == 0 ? 0 : 1 / scale);
  const auto codes = [](float x, float y) { return static_cast<uint32_t>(__nv_cvt_float2_to_fp8x2({x, y}, __NV_SATFINITE, __NV_E4M3)); };
  reinterpret_cast<uint32_t*>(row)[32 * piece + lane_id()] = codes(v.x, v.y) | codes(v.z, v.w) << 16;
  if (lane_id() == 0) reinterpret_cast<uint32_t*>(row + FP8_SCALES_AT)[piece] = make_pair(scale * 0x1p120f, scale * 0x1p120f);
}

struct LatentRows {
  const Token* tokens;
  const float* kv;
  const bf16* query;  // [token][head][nope + rope]
  const float* norm;
  char* cache;
  bf16* absorbed;     // [token][head][LATENT_ROW]
  Rope rope;
  int kv_stride, query_stride, absorbed_stride;
  int heads, nope, fp8, row_bytes;
  float epsilon;
};

// Run by each of two or more warps. It calls `await` for the inputs.
template <class Await>
DEVICE void write_latent_rows(const LatentRows& args, int index, int warp, int warps, Await await) {
  const Token token = args.tokens[index];
  const int lane = lane_id(), first = args.rope.first(lane), second = args.rope.second(lane);
  const bool rotated = args.rope.pairs > 0;  // Otherwise the queries' rotated parts stay zero.
  const float2 angle = rotated ? args.rope.angle(lane, token.position) : float2{};
  const auto rotate = [&](bf16* to, float x, float y) {
    to[first] = x * angle.x - y * angle.y;
    to[second] = x * angle.y + y * angle.x;
  };
  if (warp > 0) {
    await();
    const bf16* query = args.query + static_cast<size_t>(index) * args.query_stride + args.nope;
    bf16* absorbed = args.absorbed + static_cast<size_t>(index) * args.absorbed_stride + LATENT;
    // Loads are batched by hand: the compiler may not move one above a store that could alias it.
    constexpr int BATCH = 8;
    const int step = warps - 1;
    for (int head = warp - 1; rotated && head < args.heads; head += BATCH * step) {
      bf16 x[BATCH], y[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const bf16* from = query + min(head + i * step, args.heads - 1) * (args.nope + LATENT_ROPE);
        x[i] = from[first], y[i] = from[second];
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (head + i * step < args.heads) rotate(absorbed + (head + i * step) * LATENT_ROW, x[i], y[i]);
    }
    return;
  }
  constexpr int PIECES = LATENT / 128;
  float4 weight[PIECES], c[PIECES];
#pragma unroll
  for (int i = 0; i < PIECES; i++) weight[i] = reinterpret_cast<const float4*>(args.norm)[32 * i + lane];
  await();
  if (token.row < 0) return;
  const float* kv = args.kv + static_cast<size_t>(index) * args.kv_stride;
  const float x = kv[LATENT + first], y = kv[LATENT + second];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    c[i] = reinterpret_cast<const float4*>(kv)[32 * i + lane];
    squares += sum_of_squares(c[i]);
  }
  const float scale = rsqrtf(warp_sum(squares) / LATENT + args.epsilon);
  char* row = args.cache + static_cast<size_t>(token.row) * args.row_bytes;
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    const float4 u = c[i] * scale, w = weight[i], v = {u.x * w.x, u.y * w.y, u.z * w.z, u.w * w.w};
    if (args.fp8) write_fp8(row, i, v);
    else reinterpret_cast<uint2*>(row)[32 * i + lane] = {make_pair(v.x, v.y), make_pair(v.z, v.w)};
  }
  if (rotated || args.fp8) rotate(reinterpret_cast<bf16*>(row + (args.fp8 ? FP8_ROPE_AT : 2 * LATENT)), x, y);
}

// Run by the whole block.
DEVICE void write_latent_rows(const LatentRows& args, int index) { write_latent_rows(args, index, warp_id(), blockDim.x / 32, [] { pdl_wait(); }); }
