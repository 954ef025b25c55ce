// What attention needs before it runs: the tokens' rows of the cache, and their rotated queries.
#include "latent.cuh"

// A block for each token. For few tokens the absorption of the queries does this instead, in extra blocks.
KERNEL(256, cache_latent, LatentRows) {
  pdl_launch_dependents();
  write_latent_rows(args, blockIdx.x);
}

// The queries, the keys or the values of grouped-query attention.
struct Heads {
  const float* values;
  const float *bias, *norm;  // each may be null
  int stride, step;          // between tokens, and between heads
  float epsilon;
};

struct HeadRows {
  const Token* tokens;
  Heads kinds[3];  // keys, values, queries
  bf16* rotated;   // [token][head][padded]
  bf16* cache;     // [row][group][key and value, each padded]
  Rope rope;
  int rotated_stride;
  int heads, size, padded;
};

// Rotates the queries of grouped-query attention, and caches its keys and values. Grid: tokens, groups. A warp takes
// a head at a time.
KERNEL(256, cache_heads, HeadRows) {
  constexpr int WARPS = 8, WIDEST = 256, KEY = 0, VALUE = 1, QUERY = 2;
  __shared__ __align__(16) float prepared[WARPS][WIDEST];
  pdl_begin();
  const Token token = args.tokens[blockIdx.x];
  const int lane = lane_id(), group = blockIdx.y, in_group = args.heads / gridDim.y;
  float* mine = prepared[warp_id()];
  for (int which = warp_id(); which < QUERY + in_group; which += WARPS) {
    if (which < QUERY && token.row < 0) continue;
    const Heads& kind = args.kinds[min(which, QUERY)];
    const int head = which < QUERY ? group : group * in_group + which - QUERY;
    float squares = 0;
    __syncwarp();
    const float* from = kind.values + static_cast<size_t>(blockIdx.x) * kind.stride + head * kind.step;
    float4 v[WIDEST / 128] = {}, weights[WIDEST / 128] = {};
#pragma unroll
    for (int n = 0; n < WIDEST / 128; n++) {
      const int column = 128 * n + 4 * lane;
      const auto four = [&](const float* row, float none) { return row ? *reinterpret_cast<const float4*>(row + column) : float4{none, none, none, none}; };
      if (column < args.size) v[n] = four(from, 0) + four(kind.bias ? kind.bias + head * args.size : nullptr, 0), weights[n] = four(kind.norm, 1);
      squares += sum_of_squares(v[n]);
    }
    const float scale = kind.norm ? rsqrtf(warp_sum(squares) / args.size + kind.epsilon) : 1;
#pragma unroll
    for (int n = 0; n < WIDEST / 128; n++) reinterpret_cast<float4*>(mine)[32 * n + lane] = v[n] * (weights[n] * scale);
    __syncwarp();
    bf16* to = which < QUERY ? args.cache + ((static_cast<size_t>(token.row) * gridDim.y + group) * 2 + which - KEY) * args.padded
                             : args.rotated + static_cast<size_t>(blockIdx.x) * args.rotated_stride + head * args.padded;
    for (int pair = lane; pair < args.rope.pairs && which != VALUE; pair += 32) {
      const float2 angle = args.rope.angle(pair, token.position);
      float &x = mine[args.rope.first(pair)], &y = mine[args.rope.second(pair)];
      const float turned = x * angle.x - y * angle.y;
      y = y * angle.x + x * angle.y, x = turned;
    }
    __syncwarp();
    for (int i = lane; i < args.padded / 4; i += 32) reinterpret_cast<uint2*>(to)[i] = narrow(reinterpret_cast<const float4*>(mine)[i]);
  }
}
