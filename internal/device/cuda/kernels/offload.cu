// The hand-over of tokens to the processor, for the experts that it computes, and the return of its results.
#include "activations.cuh"
#include "router.cuh"

// Pinned memory, with an entry for each token. Whoever reads a flag lowers it again.
struct Mailbox {
  int *asked, *answered;
  int* experts;    // [token][used], counted from the rank's first; ELSEWHERE, or plus ON_GPU
  float* weights;  // [token][used]
  float *in, *out; // [token][width]
  int width;
};

constexpr int ON_GPU = 1 << 16, THREADS = 512;

struct Question {
  Mailbox mailbox;
  Source in;
  Router router;      // of all the rank's experts
  const int* places;  // by the router's numbering
  int resident;       // the places on the GPU
};

// A block for each token.
KERNEL(THREADS, ask_host, Question) {
  begin();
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
  const float scale = args.in.scale(token);
  const uint2* from = reinterpret_cast<const uint2*>(args.in.staged + static_cast<size_t>(token) * args.in.stride);
  float4* to = reinterpret_cast<float4*>(box.in + static_cast<size_t>(token) * box.width);
  for (int i = threadIdx.x; i < box.width / 4; i += THREADS) to[i] = widen(from[i]) * scale;
  __syncthreads();
  if (threadIdx.x == 0) asm volatile("st.release.sys.u32 [%0], 1;" ::"l"(box.asked + token) : "memory");
}

struct Answer {
  Mailbox mailbox;
  Sink sink;
  uint64_t patience;  // nanoseconds; 0 if the processor was not asked, and zeros are added
};

// A block for each token. A wait that runs out ends the program's use of the GPU.
KERNEL(THREADS, add_hosts_answer, Answer) {
  await_inputs();
  const Mailbox& box = args.mailbox;
  const int token = blockIdx.x;
  if (threadIdx.x == 0 && args.patience) {
    uint32_t seen = 0;
    for (const uint64_t start = nanoseconds(); !seen;) {
      if (nanoseconds() - start > args.patience) __trap();
      asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(box.answered + token) : "memory");
    }
    box.answered[token] = 0;
  }
  __syncthreads();
  admit_successor();
  const float4* from = reinterpret_cast<const float4*>(box.out + static_cast<size_t>(token) * box.width);
#pragma unroll 4
  for (int first = 0; first < box.width; first += 4 * THREADS) {
    const int column = first + 4 * threadIdx.x, valid = box.width - column;
    const float4 v = valid > 0 && args.patience ? __ldcv(from + column / 4) : float4{};
    args.sink.write(token, column, v, valid, args.sink.operands(token, column, valid));
  }
}
