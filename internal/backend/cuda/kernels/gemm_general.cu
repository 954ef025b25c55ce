// GEMM of matrices in the general layout. One loop serves all formats, and chooses among them for each
// slice, which keeps the module small. A warp loads a slice, from L2, only as it needs it: holding the next in
// registers is no quicker. The kernel can sum in parts, so deterministic products need no other.
#include "block_grids.cuh"
#include "gemm.cuh"

// Puts a slice that has landed in the order of the general layout. Each warp turns the rows that it copied itself.
DEVICE void reorder(const ActivationLoader& loader, uint32_t stage) {
  const int lane = lane_id(), first_row = threadIdx.x / 32 * 4;
  const uint32_t from = stage + swizzled(first_row + lane % 8 / 2, lane / 8 * 2 + lane % 2), to = stage + swizzled(threadIdx.x / 8, lane % 8);
  __syncwarp();
  uint32_t r[8];
  load_fragments(r, from), load_fragments(r + 4, from + GEMM_STAGE_BYTES / 2);
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; half++)
    if (loader.tokens > half)
      asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(to + half * GEMM_STAGE_BYTES / 2), "r"(r[4 * half]), "r"(r[4 * half + 1]), "r"(r[4 * half + 2]), "r"(r[4 * half + 3]) : "memory");
}

struct GeneralFormats {
  // The grids take the room of one stage.
  static constexpr int STAGES = GEMM_SHARED_BYTES / GEMM_STAGE_BYTES - 1, AHEAD = STAGES - 2;
  BlockGrids grids;
  float sums_gain;

  DEVICE void prepare(const Product& args, const Work& work, char* memory) { grids.load(args, work, memory + STAGES * GEMM_STAGE_BYTES); }
  DEVICE float gain() const { return sums_gain; }

  DEVICE void start(const ActivationLoader& loader, uint32_t stages) const {
#pragma unroll
    for (int slice = 0; slice < AHEAD; slice++) loader.fetch(stages + slice * GEMM_STAGE_BYTES, slice), commit_copies();
  }

  // A warp announces its part of a slice a turn before it needs the slice, so warps can drift apart. Once all have announced
  // slice s, all are done with slice s-2, whose stage can be filled again.
  template <class AtChunk>
  DEVICE void multiply_by(const Matrix& matrix, const char* chunk, const ActivationLoader& loader, uint32_t stages, SplitBarrier* landed, int tokens, float (&sums)[GEMM_TOKENS / 2], AtChunk at_chunk) {
    const uint32_t* grid = grids.of(matrix.type);
    int slices;  // in a chunk
    with_general_format(matrix.type, [&](auto format) { slices = format.SLICES, sums_gain = format.GAIN; });
    await_copies<AHEAD - 1>();
    reorder(loader, stages);
    publish_to_wgmma();
    landed[0].arrive();
    int stage = 0;
#pragma unroll 1
    for (int done = 0; done < loader.slices; done++) {
      const int next_stage = stage == STAGES - 1 ? 0 : stage + 1, index = done & (slices - 1);
      await_copies<AHEAD - 2>();
      reorder(loader, stages + next_stage * GEMM_STAGE_BYTES);
      publish_to_wgmma();
      landed[(done + 1) % 2].arrive();
      if (index == 0) {
        at_chunk(done >> slices / 2);
        if (done + 2 * slices < loader.slices) prefetch_range(chunk + 2 * matrix.chunk_bytes, matrix.chunk_bytes);
      }
      uint32_t a[16];
      with_general_format(matrix.type, [&](auto format) {
        typename decltype(format)::Slice slice = {};
        typename decltype(format)::Header header = {};
        format.load_header(header, Cursor(chunk), true), format.load_slice(slice, Cursor(chunk), index, true);
        unpack_pairs<decltype(format)>(slice, header, index, a, grid);
      });
      if (index == slices - 1) chunk += matrix.chunk_bytes;
      landed[done % 2].await(done / 2);
      loader.fetch(stages + (stage < 2 ? stage + AHEAD : stage - 2) * GEMM_STAGE_BYTES, done + AHEAD), commit_copies();
      multiply_slice(sums, a, stages + stage * GEMM_STAGE_BYTES, tokens);
      stage = next_stage;
    }
  }
};

KERNEL(32 * GEMM_WARPS, gemm_general, Product) { run_gemm<GeneralFormats, true>(args); }
