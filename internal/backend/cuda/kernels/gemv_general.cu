// GEMV of matrices in the general layout.
//
// Types of few bits are bound by instructions, not by memory, so the loop does little but unpack: a warp copies as
// many activations as it has room for at once. One token meets the smallest types in gemv_integer.cuh.
#define WEIGHTS_ARE_READ_ONCE
#include <limits.h>

#include "block_grids.cuh"
#include "gemv.cuh"
#include "gemv_integer.cuh"

EXPORT constexpr int GEMV_GENERAL_ROOM = 4096;  // for a warp's activations: at least a chunk of 8 tokens

// Copies the next slices of activations, and waits for them.
DEVICE void refill(ActivationLoader& loader, int slices, int tokens) {
  __syncwarp();
  if (tokens == 1) {
    // The lanes of the absent tokens help, so a turn copies four slices.
    const uint32_t to = loader.ring() + 16 * (lane_id() % 8);
#pragma unroll 1
    for (int i = lane_id() / 8; i < slices; i += 4) copy_async<true>(to + i * loader.slot_bytes, loader.from + i * SLICE_COLUMNS, true);
  } else {
#pragma unroll 1
    for (int i = 0; i < slices; i++) loader.fetch(i, i, true);
  }
  commit_copies();
  loader.from += slices * SLICE_COLUMNS;
  await_copies<0>();
  __syncwarp();
}

// A chunk is always in flight. If it is small, all of it is asked for before the last one is unpacked, into a second set of
// registers, and otherwise each slice as its registers come free.
template <class Format>
DEVICE void multiply(const char* first, int chunks, int ahead, ActivationLoader loader, int tokens, int first_chunk, float (&sums)[4], const uint32_t* grid) {
  constexpr int SLICES = Format::SLICES;
  constexpr bool SMALL = SLICES * Format::SLICE_WORDS <= 12;
  Cursor chunk(first);
  const char* upcoming = first + ahead * Format::BYTES + min(128 * lane_id(), Format::BYTES - 1);
  const int prefetches_from = ahead ? ahead : INT_MAX;  // chunks left
  Weights<Format> next = {};
  next.load(chunk);
  loader.from += first_chunk * SLICES * SLICE_COLUMNS;
  const int chunks_in_room = small_quotient(GEMV_GENERAL_ROOM / SLICES, loader.slot_bytes);
  uint32_t b[2][4] = {};
  pdl_wait();
#pragma unroll 1
  while (chunks > 0) {
    const int chunks_after = max(chunks - chunks_in_room, 0);
    refill(loader, (chunks - chunks_after) * SLICES, tokens);
    uint32_t slot = 0;
#pragma unroll 1
    do {
      // The last turn loads its own chunk again, which is cheaper than to keep the registers as they are.
      const Weights<Format> weights = next;
      if (--chunks >= prefetches_from) prefetch_l2(upcoming);
      chunk.advance(chunks > 0 ? Format::BYTES : 0), upcoming += Format::BYTES;
      if (SMALL) next.load(chunk);
      else Format::load_header(next.header, chunk, true);
#pragma unroll
      for (int i = 0; i < SLICES; i++, slot += loader.slot_bytes) {
        uint32_t a[16];
        unpack_pairs<Format>(weights.slices[i], weights.header, i, a, grid);
        if (!SMALL) Format::load_slice(next.slices[i], chunk, i, chunks > 0);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          // Only the lanes of real tokens read. What the others hold reaches no result.
          load_shared(b[half], (loader.read_at ^ 16 * half) + slot, lane_id() < 4 * tokens);
          mma(sums, a + 8 * half, b[half][0], b[half][1]);
          mma(sums, a + 8 * half + 4, b[half][2], b[half][3]);
        }
      }
    } while (chunks > chunks_after);
  }
#pragma unroll
  for (float& sum : sums) sum *= Format::GAIN;
}

DEVICE bool takes_integers(int type) {
  bool integer;
  with_general_format(type, [&](auto format) { integer = format.INTEGER; });
  return integer;
}

struct GeneralFormats {
  BlockGrids grids;
  bool integers;        // the formats that can are to multiply integers
  uint32_t shared_row;  // 0, or where the block keeps them, in place of its workers' rooms

  static DEVICE int ring_bytes(const Product&) { return GEMV_GENERAL_ROOM; }
  static constexpr int TOKEN_BYTES = 128;
  static DEVICE int slot_bytes(const Product& args) { return args.capacity * TOKEN_BYTES; }
  static DEVICE uint32_t read_offset(int tokens) { return swizzled(lane_id() / 4 < tokens ? lane_id() / 4 : 0, 2 * (lane_id() % 4)); }

  DEVICE char* prepare(const Product& args, const Work& work, char* memory) {
    char* rooms = grids.load(args, work, memory);
    integers = work.count == 1 && !args.deterministic, shared_row = 0;
    // By slot the workers share their columns, and have to wait for the routing anyway.
    const Matrix* matrices = args.segments[work.segment].matrices;
    const int workers = blockDim.x / 32 - 1;
    if (!integers || args.mode != BY_SLOT || matrices[0].chunks * INTEGERS_BYTES > workers * GEMV_GENERAL_ROOM) return rooms;
    if (!takes_integers(matrices[0].type) || !takes_integers(matrices[1].type)) return rooms;
    shared_row = shared_address(rooms);
    if (warp_id() < workers) {
      pdl_wait();
      BlockIntegers{shared_row}.convert(input_row(args, work, work.output_row(0)), matrices[0].chunks, workers);
    }
    if (!routes(args, work)) __syncthreads();  // Otherwise they meet when the epilogue warp has routed.
    return rooms;
  }

  DEVICE void multiply_by(const Product& args, int type, const char* weights, int chunks, const ActivationLoader& loader, int tokens, int first_chunk, float (&sums)[4]) const {
    const uint32_t* grid = grids.of(type);
    with_general_format(type, [&](auto format) {
      using Format = decltype(format);
      if constexpr (Format::INTEGER) {
        if (shared_row) return multiply_integers<Format>(weights, chunks, BlockIntegers{shared_row + first_chunk * INTEGERS_BYTES}, sums, grid);
        if (integers) return multiply_integers<Format>(weights, chunks, WarpIntegers{loader.row() + first_chunk * CHUNK_COLUMNS, loader.ring()}, sums, grid);
      }
      multiply<Format>(weights, chunks, args.ahead, loader, tokens, first_chunk, sums, grid);
    });
  }
};

KERNEL(32 * GEMV_RESIDENT_WARPS, gemv_general, Product) { run_gemv<GeneralFormats>(args); }
