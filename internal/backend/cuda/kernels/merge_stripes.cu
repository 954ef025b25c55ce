// Joins the partial results of attention over a split cache, for this rank's heads, in the order of the stripes.
#include "partial_attention.cuh"
#include "softmax.cuh"

struct StripeMerge {
  Inbox inbox;
  PartialLayout layout;
  bf16* out;            // [token][head][value_size]
  float* denominators;  // [token][head][stripe]: their natural logarithms
  int out_stride, denominator_stride;
  int heads, degree;
  int mailed;  // The next kernel polls for `out`.
};

// A thread's four columns of one head, in each stripe's message.
struct Partials {
  const StripeMerge& args;
  int token, head, column;
  uint2* first_mean;
  uint32_t* first_exponent;

  DEVICE explicit Partials(const StripeMerge& args) : args(args), token(blockIdx.x) {
    column = 4 * (blockIdx.y * blockDim.x + threadIdx.x), head = small_quotient(column, args.layout.value_size), column -= head * args.layout.value_size;
    char* slots = const_cast<char*>(args.inbox.slots);
    first_mean = reinterpret_cast<uint2*>(slots + args.layout.mean(token, head) + 2 * column);
    first_exponent = reinterpret_cast<uint32_t*>(slots + args.layout.exponent(token, head));
  }

  template <class T>
  DEVICE T* after(T* at, int stripes) const { return reinterpret_cast<T*>(reinterpret_cast<char*>(at) + row_offset(stripes, args.inbox.slot_bytes)); }

  // Stripes past the last get no weight.
  template <bool POLLED, int LOADS>
  DEVICE void load(int first, uint2 (&means)[LOADS], uint32_t (&exponents)[LOADS]) const {
    uint2* const mean = kept(after(first_mean, first));
    uint32_t* const exponent = kept(after(first_exponent, first));
    Watchdog::Patience patience;
#pragma unroll
    for (int i = 0; i < LOADS; i++) means[i] = never_zero(uint2{}), exponents[i] = __float_as_uint(-INFINITY);
    for (;;) {
      uint32_t least = 1;
#pragma unroll
      for (int i = 0; i < LOADS; i++) {
        const bool wanted = first + i < args.degree;
        if (POLLED) poll_if(means[i], after(mean, i), wanted), poll_if(exponents[i], after(exponent, i), wanted);
        else if (wanted) means[i] = __ldcs(after(mean, i)), exponents[i] = *after(exponent, i);
      }
#pragma unroll
      for (int i = 0; POLLED && i < LOADS; i++) least = min(min(least, exponents[i]), min(means[i].x, means[i].y));
      if (least != 0) return;
      if (!patience.due()) continue;
      int late = 0;
#pragma unroll
      for (int i = LOADS - 1; i >= 0; i--) late = has_come(means[i]) & exponents[i] != 0 ? late : first + i;
      if (args.inbox.barrier.watchdog.overdue(patience, args.inbox.barrier.first_rank + late)) return;
    }
  }
};

template <bool POLLED>
DEVICE void merge(const StripeMerge& args, const Partials& from) {
  constexpr int LOADS = 8;  // in flight together
  constexpr float LN_2 = 0.69314718f;
  const bool real = from.head < args.heads;
  uint2* const out = kept(reinterpret_cast<uint2*>(args.out + static_cast<size_t>(from.token) * args.out_stride + from.head * args.layout.value_size + from.column));
  SoftmaxMerge merged;
  float4 sum = {};
#pragma unroll 1
  for (int first = 0; first < args.degree; first += LOADS) {
    uint2 means[LOADS];
    uint32_t bits[LOADS];
    from.load<POLLED>(first, means, bits);
    float exponents[LOADS], largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < LOADS; i++) largest = fmaxf(largest, exponents[i] = __uint_as_float(bits[i]));
    merged.next(largest, 0);
    sum = sum * merged.shrink;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const float weight = exp2_fast(exponents[i] - merged.largest);
      merged.total += weight, sum = fma(widen(means[i]), {weight, weight, weight, weight}, sum);
    }
    const uint2 result = narrow(sum * merged.normaliser());
    if (real && first + LOADS >= args.degree) *out = POLLED && args.mailed ? never_zero(result) : result;
#pragma unroll
    for (int i = 0; POLLED && i < LOADS; i++) store_if(from.after(from.first_mean, first + i), uint2{}, first + i < args.degree);
    // A head's first threads each report a stripe, or several if it has few.
    for (int stripe = first + from.column / 4; real && stripe < min(first + LOADS, args.degree); stripe += args.layout.value_size / 4) {
      float exponent = exponents[0];
#pragma unroll
      for (int i = 1; i < LOADS; i++) exponent = stripe == first + i ? exponents[i] : exponent;
      args.denominators[static_cast<size_t>(from.token) * args.denominator_stride + from.head * args.degree + stripe] = exponent * LN_2;
    }
  }
}

// Grid: tokens, runs of four columns for each thread.
KERNEL_FITTING(4, 256, merge_stripes, StripeMerge) {
  pdl_launch_dependents();
  const Partials from(args);
  pdl_wait();
  args.inbox.barrier.pass();
  if (from.head < args.heads) merge<false>(args, from);
}

// The same for polled messages. A block has whole heads, and clears those that are padding too.
KERNEL(128, merge_polled_stripes, StripeMerge) {
  pdl_launch_dependents();
  const Partials from(args);
  const bool there = from.head < args.layout.member_heads;
  if (there) merge<true>(args, from);
  __syncthreads();
  for (int stripe = from.column / 4; there && stripe < args.degree; stripe += args.layout.value_size / 4) *from.after(from.first_exponent, stripe) = 0;
  pdl_wait();  // The last kernel may still be clearing what it has polled for.
}
