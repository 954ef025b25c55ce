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

// The same for rows that go on in further panels, so many bytes apart.
DEVICE uint64_t describe_rows(uint32_t address, uint32_t panel_bytes) { return describe_operand(address) + ((panel_bytes - 1024) >> 4 << 16); }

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
#define SUMS16(n) SUMS4(n), SUMS4(n + 4), SUMS4(n + 8), SUMS4(n + 12)
#define SUMS_256 SUMS_128, SUMS16(64), SUMS16(80), SUMS16(96), SUMS16(112)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_128 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_256 NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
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

// As wgmma, but it sets c.
template <int N>
DEVICE void wgmma_first(float* c, const uint32_t* a, uint64_t b) {
#pragma unroll
  for (int i = 0; i < N / 2; i++) asm volatile("" : "=f"(c[i]));
  if constexpr (N == 64) WGMMA(64, "{%32,%33,%34,%35}, %36, 0, 1, 1, 0", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  if constexpr (N == 128) WGMMA(128, "{%64,%65,%66,%67}, %68, 0, 1, 1, 0", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// As wgmma<64>, where each row in shared memory is a row of b.
DEVICE void wgmma_by_rows(float* c, const uint32_t* a, uint64_t b) { WGMMA_FROM_REGISTERS(64, "{%32,%33,%34,%35}, %36", 1); }

// As wgmma<64>, with the rows of a in shared memory too.
DEVICE void wgmma_from_shared(float* c, uint64_t a, uint64_t b) { WGMMA(64, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b)); }

// As wgmma_by_rows for 256 columns, with the rows of a in shared memory too.
DEVICE void wgmma_by_shared_rows(float* c, uint64_t a, uint64_t b) { WGMMA(256, "%128, %129, 1, 1, 1, 0, 1", "l"(a), "l"(b)); }

// The reverse of load_fragments.
DEVICE void store_fragments(uint32_t address, const uint32_t* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}
#else
#define HAS_WGMMA false
DEVICE void publish_to_wgmma() {}
#endif
