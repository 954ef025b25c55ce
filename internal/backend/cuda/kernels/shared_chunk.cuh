// A chunk of the common layout that has been copied to shared memory.
#pragma once

#include "formats/format.cuh"

template <class Format>
struct SharedChunk {
  typename Format::Header header;
  typename Format::Slice slices[Format::SLICES];

  DEVICE explicit SharedChunk(SharedBytes chunk) {
    Format::load_header(header, chunk, true);
#pragma unroll
    for (int i = 0; i < Format::SLICES; i++) Format::load_slice(slices[i], chunk, i, true);
  }
};

// Adds a chunk's products to one or two sets of sums in turn, as mma has them. `activations` is this lane's address for ldmatrix.
template <class Format, int N>
DEVICE void multiply_chunk(float (&sums)[N][4], SharedBytes chunk, uint32_t activations) {
  const SharedChunk<Format> weights(chunk);
  const typename Format::Scales scales = Format::decode_scales(weights.header);
#pragma unroll
  for (int i = 0; i < Format::SLICES; i++) {
    uint32_t a[16], b[4];
    Format::unpack(weights.slices[i], scales, i, a);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      load_fragments(b, activations + 128 * i + 64 * half);
      mma(sums[0], a + 8 * half, b[0], b[1]), mma(sums[N - 1], a + 8 * half + 4, b[2], b[3]);
    }
  }
}
