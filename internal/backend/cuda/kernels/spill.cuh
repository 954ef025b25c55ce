// Spills a second set of sums, for which the registers have no room.
#pragma once

#include "hardware.cuh"

// N values for each of a block's threads. They are in shared memory if the launch gave any beyond the `used` bytes,
// which only some GPUs can, and otherwise in local memory, whose writes all travel to L2.
template <int N, int THREADS>
struct Spill {
  float4 local[N];

  struct View {
    float4* first;
    int step;

    DEVICE float4& operator[](int i) const { return first[i * step]; }
  };

  DEVICE View view(char* memory, uint32_t used) {
    return dynamic_shared_bytes() > used ? View{reinterpret_cast<float4*>(memory + used) + threadIdx.x, THREADS} : View{local, 1};
  }
};
