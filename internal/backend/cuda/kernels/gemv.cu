// GEMV of matrices in the common layout.
#define WEIGHTS_ARE_READ_ONCE
#include "gemv.cuh"

EXPORT constexpr int GEMV_RING = 4;  // slices of activations that a warp keeps in flight
EXPORT constexpr int GEMV_RING_BYTES = GEMV_RING * 128;  // for each worker and token

// As soon as a slice is unpacked its registers are refilled from the next chunk. The assembler has each turn wait for all those loads,
// so a chunk that is not yet in L2 costs memory's whole latency.
template <class Format>
DEVICE void multiply(const char* chunk, int chunks, int ahead, ActivationLoader loader, int first_chunk, float (&sums)[4]) {
  constexpr int SLICES = Format::SLICES;
  typename Format::Header header = {};
  typename Format::Slice slices[SLICES] = {};
  Format::load_header(header, chunk, true);
#pragma unroll
  for (int i = 0; i < SLICES; i++) Format::load_slice(slices[i], chunk, i, true);
  loader.from += first_chunk * SLICES * SLICE_COLUMNS;
  pdl_wait();
#pragma unroll
  for (int i = 0; i < GEMV_RING; i++) loader.fetch(i, i, i < chunks * SLICES), commit_copies();
#pragma unroll 1
  for (int done = 0; done < chunks; done++) {
    const bool more = done + 1 < chunks;
    const typename Format::Scales scales = Format::decode_scales(header);
    if (ahead > 0 && done + ahead < chunks && 128 * lane_id() < Format::BYTES) prefetch_l2(chunk + ahead * Format::BYTES + 128 * lane_id());
    chunk += Format::BYTES;
    Format::load_header(header, chunk, more);
#pragma unroll
    for (int i = 0; i < SLICES; i++) {
      const int slot = (done * SLICES + i) % GEMV_RING;
      uint32_t a[16], b[8];
      await_copies<GEMV_RING - 1>();
      __syncwarp();
      load_fragments(b, loader.read_at + slot * loader.slot_bytes), load_fragments(b + 4, (loader.read_at ^ 64) + slot * loader.slot_bytes);
      __syncwarp();
      loader.fetch(slot, i + GEMV_RING, done + GEMV_RING / SLICES < chunks);
      commit_copies();
      Format::unpack(slices[i], scales, i, a);
      Format::load_slice(slices[i], chunk, i, more);
#pragma unroll
      for (int step = 0; step < 4; step++) mma(sums, a + 4 * step, b[2 * step], b[2 * step + 1]);
    }
    loader.from += SLICES * SLICE_COLUMNS;
  }
#pragma unroll
  for (float& sum : sums) sum *= Format::GAIN;
}

struct CommonFormats {
  static DEVICE int ring_bytes(const Product& args) { return args.capacity * GEMV_RING_BYTES; }
  // A token's slots lie together, so that the steps between them take no registers.
  static constexpr int TOKEN_BYTES = GEMV_RING_BYTES;
  static DEVICE int slot_bytes(const Product&) { return 128; }
  static DEVICE uint32_t read_offset(int tokens) { return ring_offset<CommonFormats>(lane_id() % 8 < tokens ? lane_id() % 8 : 0, lane_id() / 8); }

  DEVICE char* prepare(const Product&, const Work&, char* memory) { return memory; }

  DEVICE void multiply_by(const Product& args, int type, const char* weights, int chunks, const ActivationLoader& loader, int, int first_chunk, float (&sums)[4]) const {
    with_format(type, [&](auto format) { multiply<decltype(format)>(weights, chunks, args.ahead, loader, first_chunk, sums); });
  }
};

KERNEL(32 * GEMV_RESIDENT_WARPS, gemv, Product) { run_gemv<CommonFormats>(args); }
