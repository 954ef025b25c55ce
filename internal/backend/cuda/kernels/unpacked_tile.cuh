// Some slices of a tile in the common layout, which a kernel unpacks to a warp's registers before it waits for its inputs.
#pragma once

#include "formats/all.cuh"

template <int SLICES>
struct UnpackedTile {
  uint32_t slices[SLICES][16];
  float gain;  // that their products need

  // Only the first so many slices from the chunk on are read.
  DEVICE UnpackedTile(int type, const char* first, int count) {
    with_format(type, [&](auto format) {
      using Format = decltype(format);
      constexpr int EACH = Format::SLICES, CHUNKS = (SLICES + EACH - 1) / EACH;
      typename Format::Header headers[CHUNKS] = {};
      typename Format::Slice packed[SLICES] = {};
#pragma unroll
      for (int i = 0; i < SLICES; i++) {
        if (i % EACH == 0) Format::load_header(headers[i / EACH], first + i / EACH * Format::BYTES, i < count);
        Format::load_slice(packed[i], first + i / EACH * Format::BYTES, i % EACH, i < count);
      }
      typename Format::Scales scales;
#pragma unroll
      for (int i = 0; i < SLICES; i++) {
        if (i % EACH == 0) scales = Format::decode_scales(headers[i / EACH]);
        Format::unpack(packed[i], scales, i % EACH, slices[i]), pin(slices[i]);
      }
      gain = Format::GAIN;
    });
  }
};
