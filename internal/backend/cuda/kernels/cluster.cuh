// Thread block clusters, whose blocks can write to each other's shared memory. They exist from sm_90 on.
#pragma once

#include "hardware.cuh"

DEVICE void arrive_in_cluster() { asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// These store to a place in a member's shared memory, and count the bytes at that member's barrier. A cluster of one block may not.
#define SEND_TO_MEMBER(type, values, ...)                                                                                              \
  asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"               \
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." type " [to], " values ", [barrier]; }"                    \
               ::"r"(member), "r"(shared_address(to)), "r"(shared_address(&barrier)), __VA_ARGS__ : "memory")

DEVICE void send_to_member(int member, float* to, float v, SplitBarrier& barrier) { SEND_TO_MEMBER("f32", "%3", "f"(v)); }
DEVICE void send_to_member(int member, float4* to, float4 v, SplitBarrier& barrier) { SEND_TO_MEMBER("v4.f32", "{%3,%4,%5,%6}", "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)); }
DEVICE void send_to_member(int member, uint4* to, uint4 v, SplitBarrier& barrier) { SEND_TO_MEMBER("v4.u32", "{%3,%4,%5,%6}", "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)); }

DEVICE void arrive_at_member(int member, SplitBarrier& barrier) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %1, %0; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(member), "r"(shared_address(&barrier)) : "memory");
}

// Run by one thread. Copies to the same place in each of the first members, and counts the bytes at each one's barrier.
DEVICE void copy_to_members(int members, uint32_t to, const char* from, int bytes, SplitBarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "h"(static_cast<uint16_t>((1 << members) - 1)) : "memory");
}
