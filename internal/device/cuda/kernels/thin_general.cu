// The thin product of matrices in the general layout.
//
// Types of few bits are bound by instructions, not by memory, so the loop does little but unpack: a warp copies as
// many activations as it has room for at once, which for one token is usually all of them.
#include "block_grids.cuh"
#include "thin.cuh"

constexpr int ROOM = 4096;  // for a warp's activations: at least a chunk of 8 tokens

// Copies the next slices of activations, and waits for them.
DEVICE void refill(Feed& feed, int slices, int tokens) {
  __syncwarp();
  if (tokens == 1) {
    // The lanes of the absent tokens help, so a turn copies four slices.
    const uint32_t to = feed.write_at - swizzled(lane_id() / 8, lane_id() % 8) + 16 * (lane_id() % 8);
#pragma unroll 1
    for (int i = lane_id() / 8; i < slices; i += 4) copy_async<true>(to + i * feed.slot_bytes, feed.from + i * SLICE_COLUMNS, true);
  } else {
#pragma unroll 1
    for (int i = 0; i < slices; i++) feed.fetch(i, i, true);
  }
  commit_copies();
  feed.from += slices * SLICE_COLUMNS;
  await_copies<0>();
  __syncwarp();
}

// Only the lanes of real tokens read. What the others hold reaches no result.
DEVICE void read_run(uint32_t (&b)[4], uint32_t address, int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(b[0]), "+r"(b[1]), "+r"(b[2]), "+r"(b[3]) : "r"(address), "r"(wanted));
}

// A chunk is always in flight. If it is small, all of it is asked for before the last one is unpacked, and otherwise
// each slice as its registers come free.
template <class Format>
DEVICE void multiply(Cursor chunk, int chunks, Feed feed, int tokens, int first_chunk, float (&sums)[4], const uint32_t* grid) {
  constexpr int SLICES = Format::SLICES;
  constexpr bool SMALL = SLICES * Format::SLICE_WORDS <= 12;
  typename Format::Header next_header = {};
  typename Format::Slice next[SLICES] = {};
  Format::load_header(next_header, chunk, true);
#pragma unroll
  for (int i = 0; i < SLICES; i++) Format::load_slice(next[i], chunk, i, true);
  feed.from += first_chunk * SLICES * SLICE_COLUMNS;
  const int chunks_in_room = small_quotient(ROOM / SLICES, feed.slot_bytes);
  uint32_t b[2][4] = {};
  await_inputs();
#pragma unroll 1
  while (chunks > 0) {
    const int chunks_after = max(chunks - chunks_in_room, 0);
    refill(feed, (chunks - chunks_after) * SLICES, tokens);
    uint32_t slot = 0;
#pragma unroll 1
    do {
      const bool more = --chunks > 0;
      const typename Format::Header header = next_header;
      typename Format::Slice slices[SLICES];
      chunk.advance(Format::BYTES);
      Format::load_header(next_header, chunk, more);
#pragma unroll
      for (int i = 0; i < SLICES; i++) {
        slices[i] = next[i];
        if (SMALL) Format::load_slice(next[i], chunk, i, more);
      }
#pragma unroll
      for (int i = 0; i < SLICES; i++, slot += feed.slot_bytes) {
        uint32_t a[16];
        Format::unpack(slices[i], header, i, a, grid);
        if (!SMALL) Format::load_slice(next[i], chunk, i, more);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          read_run(b[half], (feed.read_at ^ 16 * half) + slot, lane_id() < 4 * tokens);
          mma(sums, a + 8 * half, b[half][0], b[half][1]);
          mma(sums, a + 8 * half + 4, b[half][2], b[half][3]);
        }
      }
    } while (chunks > chunks_after);
  }
#pragma unroll
  for (float& sum : sums) sum *= Format::GAIN;
}

struct GeneralFormats {
  BlockGrids grids;

  static DEVICE int ring_bytes(int) { return ROOM; }
  static DEVICE uint32_t read_offset(int tokens) { return swizzled(lane_id() / 4 < tokens ? lane_id() / 4 : 0, 2 * (lane_id() % 4)); }

  DEVICE char* prepare(const Product& args, const Work& work, char* memory) { return grids.load(args, work, memory); }

  DEVICE void multiply_by(int type, const char* weights, int chunks, const Feed& feed, int tokens, int first_chunk, float (&sums)[4]) const {
    const uint32_t* grid = grids.of(type);
    with_general_format(type, [&](auto format) { multiply<decltype(format)>(Cursor(weights), chunks, feed, tokens, first_chunk, sums, grid); });
  }
};

KERNEL(768, thin_general_product, Product) { run_thin<GeneralFormats>(args); }
