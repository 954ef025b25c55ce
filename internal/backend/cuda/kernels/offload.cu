// The hand-over of tokens to the CPU, for the experts that it computes, and the return of its results.
#include "activations.cuh"
#include "router.cuh"

// Pinned memory, with an entry for each token. Whoever reads a flag lowers it again.
struct Mailbox {
  int *requested, *done;
  int* experts;    // [token][used], counted from the rank's first; ELSEWHERE, or plus ON_GPU
  float* weights;  // [token][used]
  float *in, *out; // [token][width]
  int width;
};

EXPORT constexpr int ON_GPU = 1 << 16, OFFLOAD_THREADS = 512;

struct HostRequest {
  Mailbox mailbox;
  Source in;
  Router router;      // of all the rank's experts
  const int* places;  // by the router's numbering
  int resident;       // the places on the GPU
};

// A block for each token.
KERNEL(OFFLOAD_THREADS, send_to_host, HostRequest) {
  pdl_launch_dependents();
  const Mailbox& box = args.mailbox;
  const int token = blockIdx.x;
  if (warp_id() == 0) {
    const Routed routed = choose_experts(args.router, token, args.router.used);
    if (lane_id() < args.router.used) {
      const bool here = routed.expert != ELSEWHERE && args.places[args.router.first + routed.expert] < args.resident;
      box.experts[token * args.router.used + lane_id()] = routed.expert + (here ? ON_GPU : 0);
      box.weights[token * args.router.used + lane_id()] = routed.weight;
    }
  }
  pdl_wait();
  const float scale = args.in.scale(token);
  const uint2* from = reinterpret_cast<const uint2*>(args.in.staged + static_cast<size_t>(token) * args.in.stride);
  float4* to = reinterpret_cast<float4*>(box.in + static_cast<size_t>(token) * box.width);
  for (int i = threadIdx.x; i < box.width / 4; i += OFFLOAD_THREADS) to[i] = widen(from[i]) * scale;
  __syncthreads();
  if (threadIdx.x == 0) asm volatile("st.release.sys.u32 [%0], 1;" ::"l"(box.requested + token) : "memory");
}

struct HostResults {
  Mailbox mailbox;
  Sink sink;
  uint64_t timeout;  // nanoseconds; 0 if the CPU was not asked, and zeros are added
};

// A block for each token. A wait that runs out ends the program's use of the GPU.
KERNEL(OFFLOAD_THREADS, add_host_results, HostResults) {
  pdl_wait();
  const Mailbox& box = args.mailbox;
  const int token = blockIdx.x;
  if (threadIdx.x == 0 && args.timeout) {
    uint32_t seen = 0;
    for (const uint64_t start = nanoseconds(); !seen;) {
      if (nanoseconds() - start > args.timeout) __trap();
      asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(box.done + token) : "memory");
    }
    box.done[token] = 0;
  }
  __syncthreads();
  pdl_launch_dependents();
  const float4* from = reinterpret_cast<const float4*>(box.out + static_cast<size_t>(token) * box.width);
#pragma unroll 4
  for (int first = 0; first < box.width; first += 4 * OFFLOAD_THREADS) {
    const int column = first + 4 * threadIdx.x, valid = box.width - column;
    const float4 v = valid > 0 && args.timeout ? __ldcv(from + column / 4) : float4{};
    args.sink.write(token, column, v, valid, args.sink.operands(token, column, valid));
  }
}
