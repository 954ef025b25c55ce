// An indexer with one key for each block of positions: the pooling of the keys, and the way back from blocks to positions.
#include "slots.cuh"
#include "stripe.cuh"

EXPORT constexpr int POOLED_WIDTH = 128, POOLING_WARPS = 4;

struct Pooling {
  Slots slots;
  SlotRegion ring;
  const float *in, *gates;
  const float *norm_weight, *norm_bias;  // or null
  const float* bias;                     // [place in a block][column]
  Sink sink;
  int in_stride, gate_stride, ratio;
  float epsilon;
};

DEVICE float4 lane_of(const float* row) { return reinterpret_cast<const float4*>(row)[lane_id()]; }

// A position's row, as the ring has it.
struct PooledRow {
  float4 values, gates;
};

DEVICE PooledRow row_at(const Pooling& args, const Run& run, int position) {
  if (position < run.position) {
    const float* kept = args.slots.row(run, args.ring, 0, position);
    return {lane_of(kept), lane_of(kept + POOLED_WIDTH)};
  }
  float4 v = lane_of(args.in + run.row(position) * args.in_stride);
  const float4 gates = lane_of(args.gates + run.row(position) * args.gate_stride);
  if (!args.norm_weight) return {v, gates};
  const float4 weight = lane_of(args.norm_weight), bias = lane_of(args.norm_bias);
  const float mean = warp_sum(v.x + v.y + (v.z + v.w)) / POOLED_WIDTH;
  v = v + float4{-mean, -mean, -mean, -mean};
  return {fma(v * rsqrtf(warp_sum(sum_of_squares(v)) / POOLED_WIDTH + args.epsilon), weight, bias), gates};
}

// A softmax-weighted mean of one column, so far.
struct RunningMean {
  float largest = -1e30f, total = 0, sum = 0;

  DEVICE float with(float logit, float value) {
    const float best = fmaxf(largest, logit), shrink = __expf(largest - best), weight = __expf(logit - best);
    largest = best, total = fmaf(total, shrink, weight), sum = fmaf(sum, shrink, weight * value);
    return __fdividef(sum, total);
  }
};

// A warp goes through a block of positions. Only a run's first block reads the ring, so that warp then fills it.
// Grid: runs, and their blocks (strided).
KERNEL(32 * POOLING_WARPS, pool_blocks, Pooling) {
  pdl_launch_dependents();
  const Run run = args.slots.runs[blockIdx.x];
  const int index = blockIdx.y * POOLING_WARPS + warp_id();
  pdl_wait();
  for (int first = (run.position / args.ratio + index) * args.ratio; first < run.end; first += gridDim.y * POOLING_WARPS * args.ratio) {
    RunningMean means[4];
    for (int position = first; position < min(first + args.ratio, run.end); position++) {
      const float4 bias = lane_of(args.bias + (position - first) * POOLED_WIDTH);
      const PooledRow row = row_at(args, run, position);
      const float4 z = row.gates + bias, v = row.values;
      const float4 mean = {means[0].with(z.x, v.x), means[1].with(z.y, v.y), means[2].with(z.z, v.z), means[3].with(z.w, v.w)};
      if (position >= run.position) args.sink.write(run.row(position), 4 * lane_id(), mean, 4, args.sink.operands(run.row(position), 4 * lane_id(), 4));
    }
  }
  for (int position = max(run.position, run.end - args.ring.rows); position < run.end && index == 0; position++) {
    const PooledRow row = row_at(args, run, position);
    float4* kept = reinterpret_cast<float4*>(args.slots.row(run, args.ring, 0, position)) + lane_id();
    kept[0] = row.values, kept[POOLED_WIDTH / 4] = row.gates;
  }
}

struct BlockExpansion {
  const Token* tokens;
  const int* tables;
  const int* blocks;  // [token][top_k]
  int* rows;          // [token][room] of attention's cache
  int* counts;        // [token]; with a split cache only
  Stripe stripe;      // of positions
  int top_k, ratio, room;
};

// Lists the stripe's rows of a token's selected blocks, and of its open block. A block of threads for each token.
KERNEL(512, expand_blocks, BlockExpansion) {
  __shared__ int listed;
  pdl_begin();
  const Token token = args.tokens[blockIdx.x];
  const int length = token.position + 1;
  if (length / args.ratio <= args.top_k) return;
  int* rows = args.rows + static_cast<size_t>(blockIdx.x) * args.room;
  int before = 0;
  for (int first = 0; first <= args.top_k; first += blockDim.x) {
    const int i = first + threadIdx.x, open = length / args.ratio;
    const int start = args.ratio * (i < args.top_k ? min(args.blocks[static_cast<size_t>(blockIdx.x) * args.top_k + i], open - 1) : open);  // A lone rank's may be later.
    const int key = args.stripe.count(start), count = i <= args.top_k ? args.stripe.count(min(start + args.ratio, length)) - key : 0;
    const int at = before + sum_of_earlier_threads(count);
    for (int n = 0; n < count; n++) rows[at + n] = args.stripe.cache_row(args.tables + token.table, key + n);
    if (threadIdx.x == blockDim.x - 1) listed = at + count;
    __syncthreads();
    before = listed;
  }
  if (threadIdx.x == 0 && args.counts) args.counts[blockIdx.x] = before;
}
