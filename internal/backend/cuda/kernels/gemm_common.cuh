// GEMM's loop for the common types, which is compiled once for each.
#pragma once

#include "gemm.cuh"

// Activations pass through three stages of STAGE_SLICES each, so that their fence and their barrier are rare.
//
// A warp announces its part of the next stage as it starts on this one, and waits for the others' halfway through. So warps can
// drift apart, and one's unpacking hides behind the others' products. By then all are done with the last stage, which can be
// filled again. Warps of one block may run this with different formats.
struct CommonFormats {
  static constexpr int STAGE_SLICES = 2, STAGE_BYTES = STAGE_SLICES * GEMM_STAGE_BYTES;
  float sums_gain;

  DEVICE void prepare(const Product&, const Work&, char*) {}
  DEVICE float gain() const { return sums_gain; }

  static DEVICE void fetch(const ActivationLoader& loader, uint32_t stage, int first_slice) {
#pragma unroll
    for (int i = 0; i < STAGE_SLICES; i++) loader.fetch(stage + i * GEMM_STAGE_BYTES, first_slice + i);
    commit_copies();
  }

  DEVICE void start(const ActivationLoader& loader, uint32_t stages) const { fetch(loader, stages, 0), fetch(loader, stages + STAGE_BYTES, STAGE_SLICES); }

  template <class Format, class AtChunk>
  static DEVICE void multiply(const char* chunk, const ActivationLoader& loader, uint32_t stages, SplitBarrier* landed, int tokens, float (&sums)[GEMM_TOKENS / 2], AtChunk at_chunk) {
    constexpr int SLICES = Format::SLICES, UNROLLED = 4;
    typename Format::Header header = {};
    typename Format::Scales scales = {};
    typename Format::Slice slice = {};
    Format::load_header(header, chunk, true);
    Format::load_slice(slice, chunk, 0, true);
    await_copies<1>();
    publish_to_wgmma();
    landed[0].arrive(), landed[0].await(0);
    uint32_t stage = stages, spare = stages + 2 * STAGE_BYTES;
#pragma unroll 1
    for (int first = 0; first < loader.slices; first += UNROLLED) {
#pragma unroll
      for (int i = 0; i < UNROLLED; i++) {
        const int done = first + i, next_stage = done / STAGE_SLICES + 1, index = i % SLICES;
        if (i % STAGE_SLICES == 0) await_copies<0>(), publish_to_wgmma(), landed[next_stage % 2].arrive();
        if (i % STAGE_SLICES == STAGE_SLICES / 2) landed[next_stage % 2].await(next_stage / 2), fetch(loader, spare, (next_stage + 1) * STAGE_SLICES);
        if (SLICES == UNROLLED || done < loader.slices) {
          if (index == 0) {
            at_chunk(done / SLICES);
            scales = Format::decode_scales(header);
            Format::load_header(header, chunk + Format::BYTES, done + SLICES < loader.slices);
            if (done + 2 * SLICES < loader.slices) prefetch_range(chunk + 2 * Format::BYTES, Format::BYTES);
          }
          uint32_t a[16];
          Format::unpack(slice, scales, index, a);
          if (index == SLICES - 1) chunk += Format::BYTES;
          Format::load_slice(slice, chunk, (index + 1) % SLICES, index < SLICES - 1 || done + 1 < loader.slices);
          multiply_slice(sums, a, stage + i % STAGE_SLICES * GEMM_STAGE_BYTES, tokens);
        }
        if (i % STAGE_SLICES == STAGE_SLICES - 1) spare = stage, stage = stage == stages + 2 * STAGE_BYTES ? stages : stage + STAGE_BYTES;
      }
    }
  }

  template <class AtChunk>
  DEVICE void multiply_by(const Matrix& matrix, const char* chunk, const ActivationLoader& loader, uint32_t stages, SplitBarrier* landed, int tokens, float (&sums)[GEMM_TOKENS / 2], AtChunk at_chunk) {
    with_format(matrix.type, [&](auto format) { sums_gain = format.GAIN, multiply<decltype(format)>(chunk, loader, stages, landed, tokens, sums, at_chunk); });
  }
};
