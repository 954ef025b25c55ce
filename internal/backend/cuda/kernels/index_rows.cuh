// What the indexer needs before it scores: a token's key in the cache, and its rotated queries.
#pragma once

#include "rope.cuh"
#include "stripe.cuh"

// A token's work is a job for its key, and one for each 16 columns of its queries.
EXPORT constexpr int INDEX_SIZE = 128, INDEX_JOBS = 9;

struct IndexRows {
  const Token* tokens;
  const int* tables;
  const float *query, *key, *weights;
  const float *norm_weight, *norm_bias;  // or null
  bf16* cache;
  bf16* queries;        // [token][padded_heads / 16][16 columns][lane]: operands of mma
  float* head_weights;  // [token][padded_heads]
  Rope rope;
  Stripe stripe;
  int query_stride, key_stride, weights_stride;
  int heads, padded_heads, top_k;
  int jobs;  // 1 if no token of the step has a choice to make
  float epsilon, scale;
};

// The key is that of a block's last token.
DEVICE void write_index_key(const IndexRows& args, int index, const Token& token, const Rotation (&rotations)[4]) {
  const int key = args.stripe.count(token.position >> args.stripe.ratio_log2);
  const int row = args.stripe.count(args.stripe.candidates(token)) > key ? args.stripe.cache_row(args.tables + token.table, key) : -1;
  if (args.norm_weight) prefetch_l2(args.norm_weight + 4 * lane_id()), prefetch_l2(args.norm_bias + 4 * lane_id());
  pdl_wait();
  if (row < 0) return;
  const float* from = args.key + static_cast<size_t>(index) * args.key_stride;
  const float4 x = reinterpret_cast<const float4*>(from)[lane_id()];
  const float mean = warp_sum(x.x + x.y + (x.z + x.w)) / INDEX_SIZE;
  const float scale = rsqrtf(warp_sum(sum_of_squares(x + float4{-mean, -mean, -mean, -mean})) / INDEX_SIZE + args.epsilon);
  const auto normed = [&](int column) { return args.norm_weight ? (from[column] - mean) * scale * args.norm_weight[column] + args.norm_bias[column] : from[column]; };
  const auto rotated = [&](const Rotation& r) { return r.of(normed(r.column), normed(r.partner)); };
  reinterpret_cast<uint2*>(args.cache + static_cast<size_t>(row) * INDEX_SIZE)[lane_id()] = narrow({rotated(rotations[0]), rotated(rotations[1]), rotated(rotations[2]), rotated(rotations[3])});
}

DEVICE void write_index_queries(const IndexRows& args, size_t index, int step, const Rotation (&rotations)[4]) {
  const int lane = lane_id();
  const bool turns = rotations[0].column < 2 * args.rope.pairs;
#pragma unroll 1
  for (int first = 0; first < args.padded_heads; first += 32) {
    const float weight = step == 0 && first + lane < args.heads ? args.weights[index * args.weights_stride + first + lane] * args.scale : 0;
    uint2 fours[4];
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const float* head = args.query + index * args.query_stride + min(first + 8 * n + lane / 4, args.heads - 1) * INDEX_SIZE;
      const float4 x = *reinterpret_cast<const float4*>(head + rotations[0].column);
      const auto rotated = [&](const Rotation& r, float own) { return r.of(own, turns ? head[r.partner] : own); };
      fours[n] = narrow({rotated(rotations[0], x.x), rotated(rotations[1], x.y), rotated(rotations[2], x.z), rotated(rotations[3], x.w)});
    }
    if (step == 0 && first + lane < args.padded_heads) args.head_weights[index * args.padded_heads + first + lane] = weight;
    uint4* to = reinterpret_cast<uint4*>(args.queries + (index * args.padded_heads + first) * INDEX_SIZE) + 32 * step + lane;
    to[0] = {fours[0].x, fours[1].x, fours[0].y, fours[1].y};
    if (first + 16 < args.padded_heads) to[256] = {fours[2].x, fours[3].x, fours[2].y, fours[3].y};
  }
}

// Run by a warp, which awaits the inputs itself. A block's key is rotated as at its first position. score_positions reads keys 8
// columns a lane, which permutes the columns, and the queries' are permuted alike.
DEVICE void write_index_rows(const IndexRows& args, int index, int job) {
  const Token token = args.tokens[index];
  const int step = job - 1, column = job == 0 ? 4 * lane_id() : 32 * (step / 2) + 8 * (lane_id() % 4) + 4 * (step % 2);
  const int position = job == 0 ? token.position >> args.stripe.ratio_log2 << args.stripe.ratio_log2 : token.position;
  Rotation rotations[4];
#pragma unroll
  for (int i = 0; i < 4; i++) rotations[i] = args.rope.rotation(column + i, position);
  if (job == 0) return write_index_key(args, index, token, rotations);
  pdl_wait();
  if (args.stripe.candidates(token) > args.top_k) write_index_queries(args, index, step, rotations);
}
