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
