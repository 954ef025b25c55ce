// What the products share whose block keeps all its activations in shared memory, a stage for each slice. Each warp then takes one
// tile after another past them, and meets no barrier.
#pragma once

#include "gemm.cuh"

// The most tokens of the kernels for few, whose smaller sums leave room for more warps.
EXPORT constexpr int FEW_TOKENS = 32, FEW_RESIDENT_WARPS = 24;

// Copies some slices of the block's tokens' activations, and waits for them. row(token) gives where a token's start.
template <class Row>
DEVICE void stage_activations(uint32_t stages, int stage_bytes, int tokens, int slices, Row row) {
#pragma unroll 2
  for (int token = warp_id(); token < tokens; token += blockDim.x / 32) {
    const bf16* from = row(token);
#pragma unroll 1
    for (int piece = lane_id(); piece < 8 * slices; piece += 32) copy_async<false>(stages + piece / 8 * stage_bytes + swizzled(token, piece % 8), from + 8 * piece, true);
  }
  commit_copies(), await_copies<0>(), publish_to_wgmma();
  __syncthreads();
}

// A warp's way through chunks of weights, with one in its registers.
template <class Format>
struct ChunkStream {
  typename Format::Header header = {};
  typename Format::Slice slices[Format::SLICES] = {};

  DEVICE explicit ChunkStream(const char* first) {
    Format::load_header(header, first, true);
#pragma unroll
    for (int i = 0; i < Format::SLICES; i++) Format::load_slice(slices[i], first, i, true);
  }

  // Multiplies so many slices from `chunk` on, into sums that are zero, and then has the chunk at `next`, unless that is null.
  template <int N>
  DEVICE void multiply(float (&sums)[N], const char* chunk, const char* next, uint32_t stage, int stage_bytes, int count, int tokens) {
#pragma unroll 1
    for (; count > 0; count -= Format::SLICES) {
      const typename Format::Scales scales = Format::decode_scales(header);
      chunk = count > Format::SLICES ? chunk + Format::BYTES : next;
      Format::load_header(header, chunk, chunk != nullptr);
#pragma unroll
      for (int i = 0; i < Format::SLICES; i++, stage += stage_bytes) {
        uint32_t a[16];
        Format::unpack(slices[i], scales, i, a);
        Format::load_slice(slices[i], chunk, i, chunk != nullptr);
        if (Format::SLICES == 4 || i < count) multiply_slice(sums, a, stage, tokens);
      }
    }
#pragma unroll
    for (float& sum : sums) sum *= Format::GAIN;
  }
};
