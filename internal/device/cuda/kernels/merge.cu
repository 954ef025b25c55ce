// Joins the partial results of attention whose keys were split over blocks.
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
  int out_stride, heads, value_size;
  int sharers_log2;  // of the warps that share the parts of each 128 columns: 0 to 3
};

// Grid: items, runs of columns.
KERNEL_FITTING(3, 256, merge_attention, Merge) {
  constexpr int LOADS = 18;  // in flight together: 8 warps then cover a part for each multiprocessor
  __shared__ float4 sums[256];
  __shared__ float2 weights[256];
  admit_successor();
  const MergeItem item = args.items[blockIdx.x];
  const int sharers = 1 << args.sharers_log2, sharer = threadIdx.x / 32 & (sharers - 1), width = args.heads * args.value_size;
  const int wanted = ((blockIdx.y * blockDim.x + threadIdx.x) / 32 >> args.sharers_log2) * 128 + 4 * lane_id(), column = min(wanted, width - 4);
  const float* partial_weight = args.partial_weight + static_cast<size_t>(item.part) * args.heads + small_quotient(column, args.value_size);
  const bf16* partial = args.partial + static_cast<size_t>(item.part) * width + column;
  await_inputs();
  if (item.parts == 0) return;
  Blend blend;
  float4 sum = {};
#pragma unroll 1
  for (int first = sharer; first < item.parts; first += LOADS * sharers) {
    uint2 means[LOADS];
    float exponents[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const int part = min(first + i * sharers, item.parts - 1);
      exponents[i] = partial_weight[part * args.heads], means[i] = *reinterpret_cast<const uint2*>(partial + part * width);
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      if (i % 6 == 0 && first + i * sharers >= item.parts) break;
      blend.next(first + i * sharers < item.parts ? exponents[i] : -INFINITY);
      sum = blend.with(sum, widen(means[i]));
    }
  }
  if (sharers > 1) {
    sums[threadIdx.x] = sum, weights[threadIdx.x] = {blend.largest, blend.total};
    __syncthreads();
    if (sharer > 0) return;
#pragma unroll
    for (int i = 1; i < 8; i++) {
      const int from = threadIdx.x + 32 * min(i, sharers - 1);
      blend.next(i < sharers ? weights[from].x : -INFINITY, weights[from].y);
      sum = blend.with(sum, sums[from]);
    }
  }
  const float4 v = sum * blend.normaliser();
  if (wanted < width) *reinterpret_cast<uint2*>(args.out + static_cast<size_t>(item.token) * args.out_stride + column) = {make_pair(v.x, v.y), make_pair(v.z, v.w)};
}

// Gives the bits of merge_attention with one sharer, but sooner when there are many parts. Only the chain of additions
// has to be in order: the loads and the weights of 128 parts are done side by side. Grid: items, heads, runs of 128
// columns.
KERNEL(128, merge_attention_in_order, Merge) {
  constexpr int PARTS = 128;
  __shared__ __align__(16) uint16_t means[PARTS][128];
  __shared__ float2 factors[PARTS];
  admit_successor();
  const MergeItem item = args.items[blockIdx.x];
  const int head = blockIdx.y, first_column = 128 * blockIdx.z, piece = 8 * (threadIdx.x % 16);
  await_inputs();
  Blend blend;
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
    Blend mine;
    mine.largest = fmaxf(fmaxf(blend.largest, warp_max(lane_id() < warp_id() ? each_warp : -INFINITY)), lane_id() > 0 ? earlier : -INFINITY);
    mine.next(exponent);
    factors[threadIdx.x] = {mine.shrink, mine.weight};
    blend.largest = fmaxf(blend.largest, warp_max(each_warp));
    await_copies<0>();
    __syncthreads();
#pragma unroll 8
    for (int part = 0; part < count; part++) {
      blend.shrink = factors[part].x, blend.weight = factors[part].y;
      blend.total = blend.with(blend.total, 1), sum = blend.with(sum, first_of(means[part][threadIdx.x]));
    }
  }
  const int column = first_column + threadIdx.x;
  if (item.parts > 0 && column < args.value_size) args.out[static_cast<size_t>(item.token) * args.out_stride + head * args.value_size + column] = sum * blend.normaliser();
}
