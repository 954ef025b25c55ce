// Hopper's warpgroup products. Only the sm_90a target has them.
#pragma once

#include "hardware.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define HAS_WGMMA true

// Describes rows of 128 bytes laid out by `swizzled`, from an address aligned to 1,024 bytes plus a column offset.
// Adding n to the description moves it on by 16 * n bytes.
DEVICE uint64_t describe_operand(uint32_t address) {
  constexpr uint64_t SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 1024 >> 4;
  return SWIZZLE_128 | EIGHT_ROWS << 32 | EIGHT_ROWS << 16 | (address & 0x3ffff) >> 4;
}

// Makes this thread's writes to shared memory visible to wgmma. A barrier must follow.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void await_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// The instruction names each of its sums.
#define SUMS4(n) "+f"(c[n]), "+f"(c[n + 1]), "+f"(c[n + 2]), "+f"(c[n + 3])
#define SUMS_16 SUMS4(0), SUMS4(4)
#define SUMS_32 SUMS_16, SUMS4(8), SUMS4(12)
#define SUMS_48 SUMS_32, SUMS4(16), SUMS4(20)
#define SUMS_64 SUMS_48, SUMS4(24), SUMS4(28)
#define SUMS_80 SUMS_64, SUMS4(32), SUMS4(36)
#define SUMS_96 SUMS_80, SUMS4(40), SUMS4(44)
#define SUMS_128 SUMS_96, SUMS4(48), SUMS4(52), SUMS4(56), SUMS4(60)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_128 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(n, rest, ...) asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n "}, " rest ";" : SUMS_##n : __VA_ARGS__)
#define WGMMA_FROM_REGISTERS(n, inputs, transposed) WGMMA(n, inputs ", 1, 1, 1, " #transposed, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// c (64 x N) += a (64 x 16) * b (16 x N), where each row in shared memory is a column of b. Each warp's share of c is
// laid out as N/8 results of mma.
template <int N>
DEVICE void wgmma(float* c, const uint32_t* a, uint64_t b) {
  if constexpr (N == 32) WGMMA_FROM_REGISTERS(32, "{%16,%17,%18,%19}, %20", 0);
  if constexpr (N == 64) WGMMA_FROM_REGISTERS(64, "{%32,%33,%34,%35}, %36", 0);
  if constexpr (N == 80) WGMMA_FROM_REGISTERS(80, "{%40,%41,%42,%43}, %44", 0);
  if constexpr (N == 96) WGMMA_FROM_REGISTERS(96, "{%48,%49,%50,%51}, %52", 0);
  if constexpr (N == 128) WGMMA_FROM_REGISTERS(128, "{%64,%65,%66,%67}, %68", 0);
}

// As wgmma<128>, but it sets c.
DEVICE void wgmma_first(float* c, const uint32_t* a, uint64_t b) {
#pragma unroll
  for (int i = 0; i < 64; i++) asm volatile("" : "=f"(c[i]));
  WGMMA(128, "{%64,%65,%66,%67}, %68, 0, 1, 1, 0", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// As wgmma<64>, where each row in shared memory is a row of b.
DEVICE void wgmma_by_rows(float* c, const uint32_t* a, uint64_t b) { WGMMA_FROM_REGISTERS(64, "{%32,%33,%34,%35}, %36", 1); }

// As wgmma<64>, with the rows of a in shared memory too.
DEVICE void wgmma_from_shared(float* c, uint64_t a, uint64_t b) { WGMMA(64, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b)); }
#else
#define HAS_WGMMA false
DEVICE void publish_to_wgmma() {}
#endif
