// The DSA indexer: cache the keys, score every position for every token, and keep the best.
// A token that can see no more than top_k positions attends to them all, and is passed over here.
#include "activations.cuh"
#include "rope.cuh"

constexpr int INDEX_SIZE = 128;

struct IndexRows {
  const Token* tokens;
  const float *query, *key, *weights;
  const float *norm_weight, *norm_bias;
  bf16* cache;
  bf16* queries;        // [token][padded_heads][INDEX_SIZE], each 16 heads in operand_place's order
  float* head_weights;  // [token][padded_heads]
  Rope rope;
  int query_stride, key_stride, weights_stride;
  int heads, padded_heads, top_k;
  float epsilon, scale;
};

// Where a column of one of 16 heads goes, so that an mma operand is one coalesced load. score_positions reads keys
// 8 columns a lane, which permutes the columns, and this permutes them alike.
DEVICE int operand_place(int head, int column) {
  const int step = column / 32 * 2 + column / 4 % 2, lane = 4 * (head % 8) + column / 8 % 4;
  return (32 * step + lane) * 8 + column / 2 % 2 * 4 + head / 8 * 2 + column % 2;
}

// A block of 128 threads for each token and 16 heads. Thread i handles column i.
KERNEL(INDEX_SIZE, cache_index, IndexRows) {
  __shared__ float normed[INDEX_SIZE];
  admit_successor();
  const Token token = args.tokens[blockIdx.x];
  const int i = threadIdx.x;
  const size_t index = blockIdx.x;
  const float weight = args.norm_weight[i], bias = args.norm_bias[i];
  const Rotation rotation = args.rope.rotation(i, token.position);
  await_inputs();
  if (blockIdx.y == gridDim.y - 1) {  // One more block does the key.
    const float x = args.key[index * args.key_stride + i], centred = x - block_sum(x) / INDEX_SIZE;
    normed[i] = centred * rsqrtf(block_sum(centred * centred) / INDEX_SIZE + args.epsilon) * weight + bias;
    __syncthreads();
    args.cache[static_cast<size_t>(token.row) * INDEX_SIZE + i] = rotation.of(normed);
    return;
  }
  if (token.position < args.top_k) return;
  const int first = 16 * blockIdx.y;
  float rotated[16];
#pragma unroll
  for (int n = 0; n < 16; n++) rotated[n] = rotation.of(args.query + index * args.query_stride + min(first + n, args.heads - 1) * INDEX_SIZE);
  if (i < 16) args.head_weights[index * args.padded_heads + first + i] = first + i < args.heads ? args.weights[index * args.weights_stride + first + i] * args.scale : 0;
#pragma unroll
  for (int n = 0; n < 16; n++) args.queries[(index * args.padded_heads + first) * INDEX_SIZE + operand_place(n, i)] = rotated[n];
}

struct Scoring {
  const Token* tokens;
  const int* tables;
  const bf16 *cache, *queries;
  const float* head_weights;
  float* scores;   // [token - first_token][stride]
  int* positions;  // [token][top_k]
  int* rows;       // the same as cache rows
  // With few tokens, several blocks first each shortlist the best of a part of a token's positions.
  float* listed_scores;   // [token - first_token][part][top_k]
  int* listed_positions;
  int parts, listed_stride;
  int first_token, end_token, block_tokens, stride;
  int padded_heads, top_k;
};

// Sums N values over the lanes that share lane%4. Each of those ends with one of the sums, that of index lane/4.
template <int N>
DEVICE float sum_across_quads(const float (&values)[N]) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    const bool upper = lane_id() & 2 * N;
    float kept[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; i++)
      kept[i] = (upper ? values[N / 2 + i] : values[i]) + __shfl_xor_sync(ALL_LANES, upper ? values[i] : values[N / 2 + i], 2 * N);
    return sum_across_quads(kept);
  }
}

// A warp holds 32 keys in registers and takes the block's tokens past them. Grid: runs of keys (strided), runs of
// up to 32 tokens.
KERNEL_FITTING(2, 256, score_positions, Scoring) {
  begin();
  const int lane = lane_id(), first_token = args.first_token + blockIdx.y * args.block_tokens;
  const int end_token = min(first_token + args.block_tokens, args.end_token);
  const Token mine = args.tokens[min(first_token + lane, end_token - 1)];
  const int longest = __reduce_max_sync(ALL_LANES, mine.position < args.top_k ? 0 : mine.position + 1);
  for (int first_key = 32 * (8 * blockIdx.x + warp_id()); first_key < longest; first_key += 256 * gridDim.x) {
    uint4 keys[4][4];  // [8 keys][32 columns]
    int loaded_table = -1;
    for (int index = first_token; index < end_token; index++) {
      const int position = __shfl_sync(ALL_LANES, mine.position, index - first_token);
      const int table = __shfl_sync(ALL_LANES, mine.table, index - first_token);
      if (position < args.top_k || position < first_key) continue;
      if (table != loaded_table) {
        const bf16* from = args.cache + static_cast<size_t>(cache_row(args.tables + table, first_key) + lane / 4) * INDEX_SIZE + 8 * (lane % 4);
#pragma unroll
        for (int n = 0; n < 16; n++) keys[n / 4][n % 4] = *reinterpret_cast<const uint4*>(from + n / 4 * 8 * INDEX_SIZE + n % 4 * 32);
        loaded_table = table;
      }
      const uint4* queries = reinterpret_cast<const uint4*>(args.queries + static_cast<size_t>(index) * args.padded_heads * INDEX_SIZE) + lane;
      const float* weights = args.head_weights + static_cast<size_t>(index) * args.padded_heads + lane / 4;
      float totals[8] = {};
#pragma unroll 1
      for (int heads = 0; heads < args.padded_heads; heads += 16, queries += 256) {
        float dots[16] = {};
#pragma unroll
        for (int step = 0; step < 8; step++) {
          const uint4 q = queries[32 * step];
          const uint32_t a[4] = {q.x, q.y, q.z, q.w};
#pragma unroll
          for (int n = 0; n < 4; n++) {
            const uint4& k = keys[n][step / 2];
            mma(dots + 4 * n, a, step % 2 ? k.z : k.x, step % 2 ? k.w : k.y);
          }
        }
        const float upper = weights[heads], lower = weights[heads + 8];
#pragma unroll
        for (int i = 0; i < 8; i++)
          totals[i] = fmaf(lower, fmaxf(dots[i / 2 * 4 + i % 2 + 2], 0), fmaf(upper, fmaxf(dots[i / 2 * 4 + i % 2], 0), totals[i]));
      }
      const float score = sum_across_quads(totals);
      const int key = first_key + 8 * (lane / 8) + 2 * (lane % 4) + lane / 4 % 2;
      if (key <= position) args.scores[static_cast<size_t>(index - args.first_token) * args.stride + key] = score;
    }
  }
}

// Calls keep(rank, index) for the k best of the scores, ranked by index. Of those that tie, it takes the first.
template <class Keep>
DEVICE void select_best(const float* scores, int count, int k, Keep keep) {
  const Threshold threshold = kth_largest(scores, count, k);
  const int lane = lane_id();

  // A warp takes a run of positions, first to count its winners and then, knowing its place, to write them.
  const int run = (count + 4095) / 4096 * 128, first = warp_id() * run, end = min(first + run, count);
  const auto classify = [&](int at, uint32_t& above, uint32_t& ties) {
    const float4 v = at < end ? *reinterpret_cast<const float4*>(scores + at) : float4{};
    const uint32_t keys[4] = {sort_key(v.x), sort_key(v.y), sort_key(v.z), sort_key(v.w)};
    above = ties = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (at + i < end) above |= (keys[i] > threshold.key) << i, ties |= (keys[i] == threshold.key) << i;
  };
  int above_count = 0, tie_count = 0;
#pragma unroll 4
  for (int at = first + 4 * lane; at < end; at += 128) {
    uint32_t above, ties;
    classify(at, above, ties);
    above_count += __popc(above), tie_count += __popc(ties);
  }
  int above_before = sum_of_earlier_warps(__reduce_add_sync(ALL_LANES, above_count));
  int ties_before = sum_of_earlier_warps(__reduce_add_sync(ALL_LANES, tie_count));
  uint32_t next_above, next_ties;
  classify(first + 4 * lane, next_above, next_ties);
  for (int start = first; start < end; start += 128) {
    const uint32_t above = next_above, ties = next_ties;
    classify(start + 128 + 4 * lane, next_above, next_ties);
    const int counts = __popc(above) | __popc(ties) << 16, through = sum_through_lane(counts);
    int my_above = above_before + ((through - counts) & 0xffff), my_ties = ties_before + ((through - counts) >> 16);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (above >> i & 1 || (ties >> i & 1 && my_ties < threshold.ties)) keep(my_above + min(my_ties, threshold.ties), start + 4 * lane + i);
      my_above += above >> i & 1, my_ties += ties >> i & 1;
    }
    const int all = __shfl_sync(ALL_LANES, through, 31);
    above_before += all & 0xffff, ties_before += all >> 16;
  }
  __syncthreads();
}

// The number of parts to shortlist from. It balances the two stages, and 1 means that one stage is quicker.
DEVICE int parts_for(const Scoring& args, int count) {
  const int parts = min(static_cast<int>(sqrtf(count / (args.top_k + 4))), args.parts);
  return parts < 3 ? 1 : parts;
}

// Grid: tokens, parts.
KERNEL(1024, shortlist_positions, Scoring) {
  begin();
  const int count = args.tokens[args.first_token + blockIdx.x].position + 1, parts = parts_for(args, count), part = blockIdx.y;
  if (parts == 1 || part >= parts) return;
  const int length = count / parts / 4 * 4, first = part * length;
  const float* scores = args.scores + static_cast<size_t>(blockIdx.x) * args.stride;
  const size_t list = static_cast<size_t>(blockIdx.x) * args.listed_stride + part * args.top_k;
  int* positions = args.listed_positions + list;
  select_best(scores + first, part == parts - 1 ? count - first : length, args.top_k, [&](int rank, int i) { positions[rank] = first + i; });
  for (int i = threadIdx.x; i < args.top_k; i += blockDim.x) args.listed_scores[list + i] = scores[positions[i]];
}

// A block for each token lists its best positions in ascending order.
KERNEL(1024, select_positions, Scoring) {
  begin();
  const Token token = args.tokens[args.first_token + blockIdx.x];
  const int count = token.position + 1, parts = parts_for(args, count);
  if (count <= args.top_k) return;
  const size_t list = static_cast<size_t>(blockIdx.x) * args.listed_stride, chosen = static_cast<size_t>(args.first_token + blockIdx.x) * args.top_k;
  const float* scores = parts > 1 ? args.listed_scores + list : args.scores + static_cast<size_t>(blockIdx.x) * args.stride;
  select_best(scores, parts > 1 ? parts * args.top_k : count, args.top_k, [&](int rank, int i) { args.positions[chosen + rank] = i; });
  for (int i = threadIdx.x; i < args.top_k; i += blockDim.x) {
    int position = args.positions[chosen + i];
    if (parts > 1) args.positions[chosen + i] = position = args.listed_positions[list + position];
    args.rows[chosen + i] = cache_row(args.tables + token.table, position);
  }
}
