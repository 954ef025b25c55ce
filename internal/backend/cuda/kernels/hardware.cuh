// Thin wrappers around the instructions that CUDA C++ does not name. All of them exist on sm_80, or do nothing there.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
// EXPORT gives Go a constant or an enum, in declarations.go.
#define EXPORT
// Every kernel takes one struct, from which its Go type is generated. A pointer to const is only read.
// KERNEL_FITTING caps the registers so that the given number of blocks fit on a multiprocessor.
#define KERNEL_FITTING(blocks, threads, name, Args) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Args args)
#define KERNEL(threads, name, Args) KERNEL_FITTING(1, threads, name, Args)
// KERNEL_WITHIN caps the registers at so many for each thread.
#define KERNEL_WITHIN(registers, name, Args) extern "C" __global__ void __maxnreg__(registers) name(const __grid_constant__ Args args)

using bf16 = __nv_bfloat16;

constexpr unsigned ALL_LANES = 0xffffffff;

// Tells the compiler that a value is the same across the warp.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int lane_id() { return threadIdx.x & 31; }
DEVICE int warp_id() { return uniform(threadIdx.x >> 5); }

// From sm_90 on, a kernel starts while its predecessors still run (programmatic dependent launch, PDL). Until it has
// called pdl_wait it may read only weights and the step's description, and may write nothing. At least one
// block of every kernel must call it, or the successor could overtake the predecessor. A kernel that departs from this says
// how it knows that its inputs are there.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or has ended.
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The opening of a kernel that has nothing to do before its inputs are there.
DEVICE void pdl_begin() {
  pdl_launch_dependents();
  pdl_wait();
}

// Brings a line of 128 bytes. A load whose result is not used would not do: the assembler drops it.
DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Run by one thread. The range is aligned to 16 bytes at both ends.
DEVICE void prefetch_bytes(const char* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#else
  for (int at = 0; at < bytes; at += 128) prefetch_l2(first + at);
#endif
}

// Run by a warp.
DEVICE void prefetch_range(const char* first, int bytes) {
  for (int at = 128 * lane_id(); at < bytes; at += 32 * 128) prefetch_l2(first + at);
}

// Weights are read once, so they bypass L1. A load that is not wanted leaves its target as it was: as a predicate
// that costs no branch and no copy of the registers. These are not read-only (.nc) loads, since the assembler moves
// those past every barrier to where they are used, and they must start early.
#define LOAD_WEIGHTS(type, targets, address, wanted, policy) \
  "{ .reg .pred p; setp.ne.b32 p, " wanted ", 0; @p ld.global.L1::no_allocate.L2::cache_hint." type " " targets ", [" address "], " policy "; }"

// What is read once should leave L2 first, which keeps the kernels' code and the activations there.
DEVICE uint64_t l2_policy(bool once) {
  uint64_t policy;
  if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

#ifdef WEIGHTS_ARE_READ_ONCE
DEVICE uint64_t weights_policy() { return l2_policy(true); }
#else
DEVICE uint64_t weights_policy() { return l2_policy(false); }
#endif

DEVICE void load_weights(uint4& v, const char* from, int wanted) {
  asm volatile(LOAD_WEIGHTS("v4.u32", "{%0,%1,%2,%3}", "%4", "%5", "%6") : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(from), "r"(wanted), "l"(weights_policy()));
}

DEVICE void load_weights(uint2& v, const char* from, int wanted) {
  asm volatile(LOAD_WEIGHTS("v2.u32", "{%0,%1}", "%2", "%3", "%4") : "+r"(v.x), "+r"(v.y) : "l"(from), "r"(wanted), "l"(weights_policy()));
}

DEVICE void load_weights(uint32_t& v, const char* from, int wanted) {
  asm volatile(LOAD_WEIGHTS("u32", "%0", "%1", "%2", "%3") : "+r"(v) : "l"(from), "r"(wanted), "l"(weights_policy()));
}

// A load through L1 that the compiler cannot put off until it is used.
DEVICE uint4 load_early(const void* from) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}

// As that, for what is read once.
DEVICE uint4 load_once(const void* from) {
  uint4 v;
  asm volatile("ld.global.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from), "l"(l2_policy(true)) : "memory");
  return v;
}

// A load past L1 that leaves the value as it was unless it is wanted.
DEVICE void load_from_l2(float& value, const float* from, int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.f32 %0, [%1]; }" : "+f"(value) : "l"(from), "r"(wanted) : "memory");
}

DEVICE float4 load_early(const float4* from) {
  const uint4 v = load_early(static_cast<const void*>(from));
  return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
}

// One instruction with the addition that follows, where a product of signed or wider numbers takes four.
DEVICE uint64_t row_offset(uint32_t row, uint32_t size) {
  uint64_t offset;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(offset) : "r"(row), "r"(size));
  return offset;
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE uint32_t dynamic_shared_bytes() {
  uint32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

// Run by a warp. From sm_90 on the assembler would make the address of shared memory anew in every branch, from a register that is slow to read.
template <class T>
DEVICE T* pinned(T* shared) { return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(shared), 0))); }

// The compiler would work out an address where it is used, which may be after a wait.
template <class T>
DEVICE T* kept(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// Stops the compiler from moving the use of registers across a wait, or across the asynchronous product that owns them.
template <int N>
DEVICE void pin(float (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(r[i])::"memory");
}

template <int N>
DEVICE void pin(uint32_t (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(r[i])::"memory");
}

// Starts a 16-byte copy to shared memory, or a fill with zeros if the source is not valid.
DEVICE void copy_or_clear_async(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

// Starts a 16-byte copy to shared memory if it is wanted. CACHED keeps it in L1, for other warps that will read it.
// It must have no hint for L2, which ptxas 13.0 can turn into an illegal instruction.
template <bool CACHED>
DEVICE void copy_async(uint32_t to, const void* from, int wanted) {
#define COPY_ASYNC(level)                                                                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async." level ".shared.global [%0], [%1], 16; }" \
               ::"r"(to), "l"(from), "r"(wanted) : "memory")
  if (CACHED) COPY_ASYNC("ca");
  else COPY_ASYNC("cg");
}

DEVICE void copy_word_async(uint32_t to, const void* from) { asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory"); }

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Hardware barrier `id` among the given number of threads.
DEVICE void barrier_sync(int id, int threads) { asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// A barrier in shared memory at which threads arrive first and wait later. Its phases are numbered from 0.
struct SplitBarrier {
  uint64_t state;

  DEVICE void expect(int threads) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads) : "memory"); }

  DEVICE void arrive() { asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this)) : "memory"); }

#if __CUDA_ARCH__ >= 900
  // This thread arrives, and the phase also waits for so many bytes of `copy_weights`.
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.expect_tx.shared.b64 state, [%0], %1; }" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Run by one thread. The range is aligned to 16 bytes at both ends.
  DEVICE void copy_weights(uint32_t to, const char* from, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(this)), "l"(weights_policy()) : "memory");
  }
#endif

  // This thread arrives once the copies that it has started by copy_async have landed.
  DEVICE void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }

  DEVICE void await(int phase) {
#if __CUDA_ARCH__ >= 900
#define TEST_BARRIER "mbarrier.try_wait.parity.shared.b64"
#else
#define TEST_BARRIER "mbarrier.test_wait.parity.shared.b64"
#endif
    asm volatile("{ .reg .pred done; again: " TEST_BARRIER " done, [%0], %1; @!done bra again; }" ::"r"(shared_address(this)), "r"(phase % 2) : "memory");
  }

  // Says at once whether a phase has ended.
  DEVICE bool ended(int phase) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(shared_address(this)), "r"(phase % 2) : "memory");
    return done;
  }

  // Run by a warp, which the assembler can then see to stay together.
  DEVICE void await_together(int phase) {
    uint32_t done;
    do asm volatile("{ .reg .pred p; " TEST_BARRIER " p, [%1], %2; selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(shared_address(this)), "r"(phase % 2) : "memory");
    while (!__all_sync(ALL_LANES, done));
  }
};

// The offset of a 16-byte piece among rows of 128 bytes, swizzled so that a column of 8 rows meets every bank.
// wgmma calls this layout the 128-byte swizzle.
DEVICE uint32_t swizzled(int row, int piece) { return row * 128 + ((piece ^ (row & 7)) << 4); }

DEVICE void store_shared(uint32_t address, uint32_t first, uint32_t second) {
  asm volatile("st.shared.v2.u32 [%0], {%1,%2};" ::"r"(address), "r"(first), "r"(second) : "memory");
}

// As atomicAdd, which the compiler would first sum over the warp. Adding 0 is left out, and gives 0.
DEVICE int add_in_shared(int* to, int value) {
  int old = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p atom.shared.add.s32 %0, [%1], %2; }" : "+r"(old) : "r"(shared_address(to)), "r"(value) : "memory");
  return old;
}

// Reads 16 bytes of shared memory if they are wanted, and otherwise leaves the registers as they were.
DEVICE void load_shared(uint32_t (&r)[4], uint32_t address, int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3]) : "r"(address), "r"(wanted));
}

DEVICE void load_fragments(uint32_t* r, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

DEVICE void load_fragments_transposed(uint32_t* r, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

// c (16x8, float32) += a (16x16, bfloat16) * b (16x8, bfloat16).
DEVICE void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// c (16x8, int32) += a (16x32, int8) * b (32x8, int8).
DEVICE void mma(int* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// As that, for an unsigned `a`, and with nothing to add to.
DEVICE int4 mma_of_codes(uint2 first, uint2 second, uint2 b) {
  int4 c;
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
      : "=r"(c.x), "=r"(c.y), "=r"(c.z), "=r"(c.w)
      : "r"(first.x), "r"(first.y), "r"(second.x), "r"(second.y), "r"(b.x), "r"(b.y), "r"(0));
  return c;
}

DEVICE uint32_t word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// A pair is two bfloat16 values in a word, the first in the low half.
DEVICE uint32_t make_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
DEVICE float first_of(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float second_of(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE float4 widen(uint2 pairs) { return {first_of(pairs.x), second_of(pairs.x), first_of(pairs.y), second_of(pairs.y)}; }
DEVICE uint2 narrow(float4 v) { return {make_pair(v.x, v.y), make_pair(v.z, v.w)}; }

// Transposes an 8 x 8 matrix of which each lane has a pair, as in an operand of mma.
DEVICE uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Turns a result of mma, with tokens for columns, into four bfloat16 values of the token lane / 4, from transposed_column() on.
DEVICE uint2 transpose_results(const float* c) {
  const uint32_t low = transposed(make_pair(c[0], c[1])), high = transposed(make_pair(c[2], c[3]));
  const uint32_t traded = __shfl_xor_sync(ALL_LANES, lane_id() % 2 ? low : high, 1);
  return lane_id() % 2 ? uint2{traded, high} : uint2{low, traded};
}
DEVICE int transposed_column() { return 8 * (lane_id() % 2) + 4 * (lane_id() / 2 % 2); }

// a * b + c on both halves.
DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// One half of a pair in both halves. The assembler folds this into the instruction that uses it.
DEVICE uint32_t both(uint32_t pair, bool second) {
  uint32_t d;
  if (second) asm("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {hi, hi}; }" : "=r"(d) : "r"(pair));
  else asm("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {lo, lo}; }" : "=r"(d) : "r"(pair));
  return d;
}

// (value & mask) | rest in one instruction.
DEVICE uint32_t insert_bits(uint32_t value, uint32_t mask, uint32_t rest) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(value), "r"(mask), "r"(rest));
  return d;
}

DEVICE float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// x / y for 0 <= x < 2^20, in a tenth of the instructions of an integer division.
DEVICE int small_quotient(int x, int y) { return (x + 0.5f) * reciprocal_fast(y); }

DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float sigmoid(float x) { return reciprocal_fast(1 + exp2_fast(-1.44269504f * x)); }
