// Joins the partial results of attention whose keys were split over blocks.
#include "partial_attention.cuh"
#include "softmax.cuh"

// A token whose keys were split. The list is padded with entries of no parts.
struct MergeItem {
  int token, part, parts;
};

struct Merge {
  const MergeItem* items;
  const bf16* partial;
  const float* partial_weight;
  bf16* out;
  PartialOutbox partials;  // in place of out, with a split cache
  int out_stride, heads, value_size;
  int splits_log2;  // of the warps that share the parts of each 128 columns: 0 to 3
};

// Returns where a column of a head's result goes. With a split cache its first column also sends the denominator.
DEVICE bf16* result(const Merge& args, int token, int head, int column, const SoftmaxMerge& merged) {
  if (!args.partials.used()) return args.out + static_cast<size_t>(token) * args.out_stride + head * args.value_size + column;
  if (column == 0) args.partials.send_exponent(token, head, merged.exponent());
  return args.partials.mean(token, head) + column;
}

// Grid: items, runs of columns.
KERNEL_FITTING(3, 256, merge_attention, Merge) {
  constexpr int LOADS = 18;  // in flight together: 8 warps then cover a part for each multiprocessor
  __shared__ float4 sums[256];
  __shared__ float2 weights[256];
  pdl_launch_dependents();
  const MergeItem item = args.items[blockIdx.x];
  const int splits = 1 << args.splits_log2, split = threadIdx.x / 32 & (splits - 1), width = args.heads * args.value_size;
  const int wanted = ((blockIdx.y * blockDim.x + threadIdx.x) / 32 >> args.splits_log2) * 128 + 4 * lane_id(), column = min(wanted, width - 4);
  const float* partial_weight = args.partial_weight + static_cast<size_t>(item.part) * args.heads + small_quotient(column, args.value_size);
  const bf16* partial = args.partial + static_cast<size_t>(item.part) * width + column;
  pdl_wait();
  if (item.parts == 0) return;
  SoftmaxMerge merged;
  float4 sum = {};
#pragma unroll 1
  for (int first = split; first < item.parts; first += LOADS * splits) {
    uint2 means[LOADS];
    float exponents[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      if (i % 6 == 0 && first + i * splits >= item.parts) break;
      const int part = min(first + i * splits, item.parts - 1);
      exponents[i] = partial_weight[part * args.heads], means[i] = *reinterpret_cast<const uint2*>(partial + part * width);
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      if (i % 6 == 0 && first + i * splits >= item.parts) break;
      merged.next(first + i * splits < item.parts ? exponents[i] : -INFINITY);
      sum = merged.with(sum, widen(means[i]));
    }
  }
  if (splits > 1) {
    sums[threadIdx.x] = sum, weights[threadIdx.x] = {merged.largest, merged.total};
    __syncthreads();
    if (split > 0) return;
#pragma unroll
    for (int i = 1; i < 8; i++) {
      const int from = threadIdx.x + 32 * min(i, splits - 1);
      merged.next(i < splits ? weights[from].x : -INFINITY, weights[from].y);
      sum = merged.with(sum, sums[from]);
    }
  }
  const float4 v = sum * merged.normaliser();
  const int head = small_quotient(column, args.value_size);
  if (wanted < width) *reinterpret_cast<uint2*>(result(args, item.token, head, column - head * args.value_size, merged)) = {args.partials.word(make_pair(v.x, v.y)), args.partials.word(make_pair(v.z, v.w))};
}

// Gives the bits of merge_attention with splits_log2 = 0, but sooner when there are many parts. Only the chain of additions
// has to be in order: the loads and the weights of 128 parts are done side by side. Grid: items, heads, runs of 128
// columns.
KERNEL(128, merge_attention_in_order, Merge) {
  constexpr int PARTS = 128;
  __shared__ __align__(16) uint16_t means[PARTS][128];
  __shared__ float2 factors[PARTS];
  pdl_launch_dependents();
  const MergeItem item = args.items[blockIdx.x];
  const int head = blockIdx.y, first_column = 128 * blockIdx.z, piece = 8 * (threadIdx.x % 16);
  pdl_wait();
  SoftmaxMerge merged;
  float sum = 0;
  for (int first = 0; first < item.parts; first += PARTS) {
    const int count = min(PARTS, item.parts - first);
    const auto row = [&](int part) { return static_cast<size_t>(item.part + first + part) * args.heads + head; };
    __syncthreads();
    for (int part = threadIdx.x / 16; part < count; part += 8)
      copy_async<false>(shared_address(&means[part][piece]), args.partial + row(part) * args.value_size + first_column + piece, first_column + piece < args.value_size);
    commit_copies();

    // Thread i weighs part i against the largest exponent before it.
    const float exponent = threadIdx.x < count ? args.partial_weight[row(threadIdx.x)] : -INFINITY;
    float through = exponent;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) through = fmaxf(through, __shfl_up_sync(ALL_LANES, through, step));
    const float each_warp = from_each_warp(__shfl_sync(ALL_LANES, through, 31), -INFINITY), earlier = __shfl_up_sync(ALL_LANES, through, 1);
    SoftmaxMerge mine;
    mine.largest = fmaxf(fmaxf(merged.largest, warp_max(lane_id() < warp_id() ? each_warp : -INFINITY)), lane_id() > 0 ? earlier : -INFINITY);
    mine.next(exponent);
    factors[threadIdx.x] = {mine.shrink, mine.weight};
    merged.largest = fmaxf(merged.largest, warp_max(each_warp));
    await_copies<0>();
    __syncthreads();
#pragma unroll 8
    for (int part = 0; part < count; part++) {
      merged.shrink = factors[part].x, merged.weight = factors[part].y;
      merged.total = merged.with(merged.total, 1), sum = merged.with(sum, first_of(means[part][threadIdx.x]));
    }
  }
  const int column = first_column + threadIdx.x;
  const float mean = sum * merged.normaliser();
  const uint32_t pair = args.partials.word(make_pair(mean, __shfl_down_sync(ALL_LANES, mean, 1)));
  if (item.parts > 0 && column < args.value_size && column % 2 == 0) *reinterpret_cast<uint32_t*>(result(args, item.token, head, column, merged)) = pair;
}
