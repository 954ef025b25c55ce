// What latent attention needs before it runs, the absorbed queries aside: the token's cache row, and the rotated
// part of each head's query.
#pragma once

#include "activations.cuh"
#include "rope.cuh"

constexpr int LATENT = 512, LATENT_ROPE = 64, LATENT_ROW = LATENT + LATENT_ROPE;

struct LatentRows {
  const Token* tokens;
  const float* kv;
  const bf16* query;  // [token][head][nope + rope]
  const float* norm;
  bf16* cache;
  bf16* absorbed;     // [token][head][LATENT_ROW]
  Rope rope;
  int kv_stride, query_stride, absorbed_stride;
  int heads, nope;
  float epsilon;
};

// Run by a block of at least two warps. It awaits the inputs itself.
DEVICE void write_latent_rows(const LatentRows& args, int index) {
  const Token token = args.tokens[index];
  const int lane = lane_id(), warp = warp_id(), first = args.rope.first(lane), second = args.rope.second(lane);
  const float2 angle = args.rope.angle(lane, token.position);
  const auto rotate = [&](bf16* to, float x, float y) {
    to[first] = x * angle.x - y * angle.y;
    to[second] = x * angle.y + y * angle.x;
  };
  if (warp > 0) {
    await_inputs();
    const bf16* query = args.query + static_cast<size_t>(index) * args.query_stride + args.nope;
    bf16* absorbed = args.absorbed + static_cast<size_t>(index) * args.absorbed_stride + LATENT;
    // Loads are batched by hand: the compiler may not move one above a store that could alias it.
    constexpr int BATCH = 8;
    const int step = blockDim.x / 32 - 1;
    for (int head = warp - 1; head < args.heads; head += BATCH * step) {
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
  await_inputs();
  const float* kv = args.kv + static_cast<size_t>(index) * args.kv_stride;
  const float x = kv[LATENT + first], y = kv[LATENT + second];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    c[i] = reinterpret_cast<const float4*>(kv)[32 * i + lane];
    squares += c[i].x * c[i].x + c[i].y * c[i].y + c[i].z * c[i].z + c[i].w * c[i].w;
  }
  const float scale = rsqrtf(warp_sum(squares) / LATENT + args.epsilon);
  bf16* row = args.cache + static_cast<size_t>(token.row) * LATENT_ROW;
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    const float4 v = c[i] * scale, w = weight[i];
    reinterpret_cast<uint2*>(row)[32 * i + lane] = {make_pair(v.x * w.x, v.y * w.y), make_pair(v.z * w.z, v.w * w.w)};
  }
  rotate(row + LATENT, x, y);
}
