// Joins the partial results of attention whose keys were split over blocks.
#include "partial_attention.cuh"
#include "softmax.cuh"

// A token whose keys were split. The list is padded with entries of no parts.
struct MergeItem {
  int token, part, parts;
};

struct Merge {
  const MergeItem* items;
  bf16* partial;
  float* partial_weight;
  bf16* out;
  PartialOutbox partials;  // in place of out, with a split cache
  int out_stride, heads, value_size;
  int polled;  // as merge_polls in attention.cuh; for merge_attention_few
  int mailed;  // The next kernel polls for `out`, as it always may after merge_attention_in_order.
};

// Where some columns of a head's result go. With a split cache its first column also sends the denominator.
struct Destination {
  bf16* mean;
  uint32_t* exponent;

  DEVICE Destination(const Merge& args, int token, int head, int column)
      : mean(column + (args.partials.used() ? args.partials.mean(token, head) : args.out + static_cast<size_t>(token) * args.out_stride + head * args.value_size)),
        exponent(args.partials.used() && column == 0 ? args.partials.exponent(token, head) : nullptr) {}

  DEVICE void write(const Merge& args, float4 sum, const SoftmaxMerge& merged) const {
    const uint2 pairs = narrow(sum * merged.normaliser());
    *reinterpret_cast<uint2*>(mean) = args.partials.layout.polled | args.mailed ? never_zero(pairs) : pairs;
    if (exponent) *exponent = args.partials.word(__float_as_uint(merged.exponent()));
  }
};

// Adds the parts in order. Grid: items, runs of 1,024 columns.
KERNEL_FITTING(4, 256, merge_attention, Merge) {
  constexpr int LOADS = 6;  // in flight together
  pdl_launch_dependents();
  const MergeItem item = args.items[blockIdx.x];
  const int width = args.heads * args.value_size, column = 4 * (blockIdx.y * 256 + threadIdx.x), head = small_quotient(column, args.value_size);
  const float* partial_weight = args.partial_weight + static_cast<size_t>(item.part) * args.heads + head;
  const bf16* partial = args.partial + static_cast<size_t>(item.part) * width + column;
  pdl_wait();
  if (item.parts == 0 || column >= width) return;
  SoftmaxMerge merged;
  float4 sum = {};
#pragma unroll 1
  for (int first = 0; first < item.parts; first += LOADS) {
    uint2 means[LOADS];
    float exponents[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const int part = min(first + i, item.parts - 1);
      exponents[i] = partial_weight[part * args.heads], means[i] = *reinterpret_cast<const uint2*>(partial + part * width);
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) merged.next(first + i < item.parts ? exponents[i] : -INFINITY), sum = merged.with(sum, widen(means[i]));
  }
  Destination(args, item.token, head, column - head * args.value_size).write(args, sum, merged);
}

EXPORT constexpr int FEW_MERGE_LOADS = 6;  // in flight together

// For few tokens, whose parts are many. A block's warps share them, and weigh them all at once. Grid: items, heads, runs of 128 columns.
KERNEL_WITHIN(48, merge_attention_few, Merge) {
  extern __shared__ float4 sums[][32];  // by warp
  __shared__ float2 weights[32];
  pdl_launch_dependents();
  const MergeItem item = args.items[blockIdx.x];
  const int lane = lane_id(), warp = warp_id(), warps = blockDim.x / 32, head = blockIdx.y, column = 128 * blockIdx.z + 4 * lane;
  const size_t first_row = static_cast<size_t>(item.part + warp) * args.heads + head;
  const int rows_apart = warps * args.heads, means_apart = rows_apart * args.value_size / 4;
  const int copies = args.polled ? gridDim.z * POLLED_WEIGHT_STEP : 1;
  uint32_t* exponents = reinterpret_cast<uint32_t*>(args.partial_weight) + (first_row + lane * rows_apart) * copies + args.polled * blockIdx.z * POLLED_WEIGHT_STEP;
  uint2* means = reinterpret_cast<uint2*>(args.partial + first_row * args.value_size + min(column, args.value_size - 4));
  const int own_parts = small_quotient(item.parts - warp + warps - 1, warps);
  const Destination to(args, item.token, head, column);
  // A first turn, which has no parts and writes no result, brings the code to the instruction cache.
#pragma unroll 1
  for (int turn = 0; turn < 2; turn++) {
    if (turn && !args.polled) pdl_wait();
    SoftmaxMerge merged;
    float4 sum = {};
    int left = turn * own_parts;
#pragma unroll 1
    do {
      const bool weighs = lane < min(left, FEW_MERGE_LOADS);
      uint32_t exponent = __float_as_uint(-INFINITY);
      uint2 loaded[FEW_MERGE_LOADS] = {};
      uint2* places[FEW_MERGE_LOADS];
#pragma unroll
      for (int i = 0; i < FEW_MERGE_LOADS; i++) places[i] = kept(means + i * means_apart);
      bool late;
      do {
#pragma unroll
        for (int i = 0; i < FEW_MERGE_LOADS; i++) poll_if(loaded[i], places[i], i < left);
        if (weighs) exponent = poll(exponents);
        late = exponent == 0;
#pragma unroll
        for (int i = 0; i < FEW_MERGE_LOADS; i++) late |= i < left & !has_come(loaded[i]);
      } while (args.polled && __any_sync(ALL_LANES, late));
      sum = merged.with_all<FEW_MERGE_LOADS>(sum, __uint_as_float(exponent), 1, [&](int i) { return widen(loaded[i]); });
      store_if(exponents, 0, args.polled && weighs);
#pragma unroll
      for (int i = 0; i < FEW_MERGE_LOADS; i++) store_if(places[i], uint2{}, args.polled && i < left);
      exponents += turn * FEW_MERGE_LOADS * rows_apart * copies, means += turn * FEW_MERGE_LOADS * means_apart;
    } while ((left -= FEW_MERGE_LOADS) > 0);
    sums[warp][lane] = sum, weights[warp] = {merged.largest, merged.total};
    __syncthreads();
    merged = {}, sum = {};
#pragma unroll 1
    for (int first = 0; warp == 0 && first < warps; first += FEW_MERGE_LOADS) {
      const float2 weight = lane < min(warps - first, FEW_MERGE_LOADS) ? weights[first + lane] : float2{-INFINITY, 0};
      sum = merged.with_all<FEW_MERGE_LOADS>(sum, weight.x, weight.y, [&](int i) { return sums[min(first + i, warps - 1)][lane]; });
    }
    if (turn && warp == 0 && item.parts > 0 && column < args.value_size) to.write(args, sum, merged);
    __syncthreads();
  }
  // What has polled knows that attention has read its inputs. But attention may have written a result itself.
  if (item.parts == 0) pdl_wait();
}

// Gives the bits of merge_attention, but sooner. Only the chain of additions has to be in order: the parts' loads and weights are done
// side by side. Each warp works alone. Grid: items, heads, runs of 128 columns.
KERNEL(128, merge_attention_in_order, Merge) {
  constexpr int PARTS = 16;  // at a time
  pdl_launch_dependents();
  const MergeItem item = args.items[blockIdx.x];
  const int lane = lane_id(), head = blockIdx.y, column = 128 * blockIdx.z + threadIdx.x, means_apart = args.heads * args.value_size;
  const size_t first_row = static_cast<size_t>(item.part) * args.heads + head;
  const Destination to(args, item.token, head, column);
  // A first turn, which has no parts, brings the code to the instruction cache.
#pragma unroll 1
  for (int turn = 0; turn < 2; turn++) {
    const uint16_t* means = kept(reinterpret_cast<const uint16_t*>(args.partial) + first_row * args.value_size + min(column, args.value_size - 1));
    const float* exponents = kept(args.partial_weight + first_row + lane * args.heads);
    if (turn) pdl_wait();
    SoftmaxMerge merged;
    float sum = 0;
    int left = turn * item.parts;
#pragma unroll 1
    do {
      const float exponent = lane < min(left, PARTS) ? *exponents : -INFINITY;
      uint32_t loaded[PARTS];
#pragma unroll
      for (int i = 0; i < PARTS; i++) loaded[i] = i < left ? means[i * means_apart] : 0;
      // Lane i weighs part i against the largest exponent before it.
      float through = fmaxf(merged.largest, exponent);
#pragma unroll
      for (int step = 1; step < PARTS; step *= 2) through = fmaxf(through, __shfl_up_sync(ALL_LANES, through, step));
      const float earlier = __shfl_up_sync(ALL_LANES, through, 1);
      SoftmaxMerge own = {lane > 0 ? earlier : merged.largest};
      own.next(exponent);
      merged.largest = __shfl_sync(ALL_LANES, through, PARTS - 1);
#pragma unroll
      for (int i = 0; i < PARTS; i++) {
        merged.shrink = __shfl_sync(ALL_LANES, own.shrink, i), merged.weight = __shfl_sync(ALL_LANES, own.weight, i);
        merged.total = merged.with(merged.total, 1), sum = merged.with(sum, first_of(loaded[i]));
      }
      exponents += turn * PARTS * args.heads, means += turn * PARTS * means_apart;
    } while ((left -= PARTS) > 0);
    const float mean = sum * merged.normaliser();
    const uint32_t pair = never_zero(make_pair(mean, __shfl_down_sync(ALL_LANES, mean, 1)));
    const bool writes = turn * item.parts > 0 && column < args.value_size && column % 2 == 0;
    store_if(to.mean, pair, writes), store_if(to.exponent, args.partials.word(__float_as_uint(merged.exponent())), writes && to.exponent);
  }
}
