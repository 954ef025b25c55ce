// Thread block clusters, whose blocks can write to each other's shared memory. They exist from sm_90 on.
#pragma once

#include "hardware.cuh"

DEVICE void arrive_in_cluster() { asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Stores to a place in a member's shared memory, and counts the bytes at that member's barrier. A cluster of one block may not.
DEVICE void send_to_member(int member, float4* to, float4 v, SplitBarrier& barrier) {
  asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, [barrier]; }"
               ::"r"(member), "r"(shared_address(to)), "r"(shared_address(&barrier)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}
