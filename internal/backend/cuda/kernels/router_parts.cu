// The routing of up to 32 tokens. A router has too few tiles for the multiprocessors, so one kernel multiplies parts of its columns, and
// the next adds those up as it chooses.
#define WEIGHTS_ARE_READ_ONCE
#include "product.cuh"

EXPORT constexpr int ROUTER_TOKENS = 32, ROUTER_PARTS = 8, ROUTER_WARPS = 8;  // all but the second at most
EXPORT constexpr int ROUTER_WARP_COLUMNS = 128;

struct RouterProduct {
  Matrix matrix;  // of floats
  Source in;
  float* parts;   // [token][part][expert]
  int tokens;
  int block_tokens;  // a multiple of 8
};

// Grid: parts, tiles, runs of tokens. A lane takes whole octets of the columns, so that it can load its activations straight from memory.
KERNEL_WITHIN(120, multiply_router_parts, RouterProduct) {
  constexpr int OCTETS = ROUTER_WARP_COLUMNS / 32, GROUPS = ROUTER_TOKENS / 8;
  extern __shared__ float4 sums[][32];  // by 8 tokens, then by warp
  pdl_launch_dependents();
  const int lane = lane_id(), warp = warp_id(), warps = blockDim.x / 32, first = (blockIdx.x * warps + warp) * ROUTER_WARP_COLUMNS, experts = args.matrix.rows;
  const int first_token = blockIdx.z * args.block_tokens, tokens = min(args.tokens - first_token, args.block_tokens);
  const bool any = first < args.matrix.chunks * SLICE_COLUMNS;
  const char* const weights = args.matrix.chunk(0, blockIdx.y, first / SLICE_COLUMNS) + lane / 4 * 64 + lane % 4 / 2 * 512 + lane % 2 * 8;
  uint2 a[OCTETS][4] = {};  // [32 columns][pair]: both rows
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; i++) load_weights(a[i / 4][i % 4], weights + i / 4 * 1024 + i % 4 * 16, any);
  const uint4* const from = kept(reinterpret_cast<const uint4*>(args.in.staged + (first_token + lane / 4) * args.in.stride + first) + lane % 4);
  float* const to = kept(args.parts + ((first_token + 2 * (lane % 4)) * ROUTER_PARTS + blockIdx.x) * experts + blockIdx.y * TILE_ROWS + lane / 4);
  pdl_wait();
  uint4 b[GROUPS][OCTETS] = {};
#pragma unroll
  for (int i = 0; i < GROUPS * OCTETS; i++)
    if (any && i / OCTETS * 8 + lane / 4 < tokens) b[i / OCTETS][i % OCTETS] = load_early(from + i / OCTETS * args.in.stride + i % OCTETS * 4);
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    if (8 * group >= tokens) break;
    float c[2][4] = {};
#pragma unroll
    for (int i = 0; i < OCTETS; i++) mma(c[0], &a[i][0].x, b[group][i].x, b[group][i].y), mma(c[1], &a[i][2].x, b[group][i].z, b[group][i].w);
    sums[group * warps + warp][lane] = {c[0][0] + c[1][0], c[0][1] + c[1][1], c[0][2] + c[1][2], c[0][3] + c[1][3]};
  }
  __syncthreads();
#pragma unroll 1
  for (int group = warp; 8 * group < tokens; group += warps) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < ROUTER_WARPS; i++) sum = sum + (i < warps ? sums[group * warps + i][lane] : float4{});
    float *const even = to + 8 * group * ROUTER_PARTS * experts, *const odd = even + ROUTER_PARTS * experts;
    even[0] = sum.x, odd[0] = sum.y, even[8] = sum.z, odd[8] = sum.w;
  }
}

struct PartedRouting {
  const float* parts;
  Source in;
  Router router;   // with no logits
  float* logits;   // where those go
  int* experts;    // [slot], as the next
  float* weights;
  float* scales;   // [token]: of the input's norm
  int slots;
};

// A block for each token, with a warp that chooses, and then a thread for each expert.
KERNEL_WITHIN(64, route_from_parts, PartedRouting) {
  extern __shared__ float logits[];
  float* const bias = logits + blockDim.x - 32;
  pdl_launch_dependents();
  Router router = args.router;
  const int token = blockIdx.x, expert = min(threadIdx.x - 32, router.experts - 1);
  if (warp_id() == 0) {
    router.logits = logits, router.bias = bias, router.stride = 0;
    const Routed routed = choose_experts(router, token, router.used, [] { barrier_sync(0, blockDim.x); });
    if (const int slot = token * args.slots + lane_id(); lane_id() < args.slots) args.weights[slot] = routed.weight, args.experts[slot] = routed.expert;
    return;
  }
  bias[threadIdx.x - 32] = router.bias[expert];
  const uint32_t* const from = kept(reinterpret_cast<const uint32_t*>(args.parts) + token * ROUTER_PARTS * router.experts + expert);
  pdl_wait();
  uint32_t parts[ROUTER_PARTS];
#pragma unroll
  for (int i = 0; i < ROUTER_PARTS; i++) parts[i] = poll(from + i * router.experts);
  const float scale = args.in.scale<32>(token);
  float sum = 0;
#pragma unroll
  for (const uint32_t part : parts) sum += __uint_as_float(part);
  logits[threadIdx.x - 32] = sum *= scale;
  barrier_sync(0, blockDim.x);
  if (threadIdx.x - 32 == expert) args.logits[token * router.stride + expert] = sum;
  if (threadIdx.x == 32) args.scales[token] = scale;
}
