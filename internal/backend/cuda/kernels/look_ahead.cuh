// A kernel that starts long before its inputs are there can spend the wait, in which the memory is nearly idle, on bringing to L2 part of
// a later stream. On an H100 half of all reads cross between the halves of L2 even if they hit, which is little quicker than the memory.
// So the gain is small, and is largest if the pieces are spread thinly over the stream.
#pragma once

#include "index_rows.cuh"

EXPORT constexpr int LOOK_AHEAD_BYTES = 32 * 128;  // of a piece

struct LookAhead {
  int pieces;    // of all blocks, at most
  int interval;  // in nanoseconds, between two of a block's. Sooner ones would fill the queues in which the running kernel's reads wait.

  // Run by the whole block in place of pdl_wait, with a barrier that expects a warp. line(piece) is this lane's address, or null.
  template <class Line>
  DEVICE void until_inputs(SplitBarrier& waited, Line line) const {
#if __CUDA_ARCH__ >= 900
    if (warp_id() == 1) {
      int piece = blockIdx.x + gridDim.x * blockIdx.y;
#pragma unroll 1
      for (uint32_t due = nanoseconds(); piece < pieces; piece += gridDim.x * gridDim.y, due += interval) {
        const void* const address = line(piece);
        bool ended;
        do ended = __any_sync(ALL_LANES, waited.ended(0));
        while (!ended && __any_sync(ALL_LANES, static_cast<int>(nanoseconds() - due) < 0));
        if (ended) break;
        if (address) prefetch_l2(address);
      }
    }
#endif
    pdl_wait();
    if (warp_id() == 0) waited.arrive();
  }
};

// Two ranges in turn.
struct WeightsLookAhead {
  LookAhead pace;
  const char* firsts[2];
  int step;  // between the pieces of a range, in pieces

  DEVICE void until_inputs(SplitBarrier& waited) const {
    pace.until_inputs(waited, [&](int piece) { return firsts[piece % 2] + static_cast<size_t>(piece / 2 * step) * LOOK_AHEAD_BYTES + 128 * lane_id(); });
  }
};

// An indexer's first keys, of each token's sequence in turn.
struct KeysLookAhead {
  LookAhead pace;
  const bf16* cache;
  const Token* tokens;
  const int* tables;
  Stripe stripe;
  int count;  // of the tokens

  // Run by the whole block in place of pdl_wait.
  DEVICE void until_inputs(SplitBarrier& waited) const {
    if (pace.pieces == 0) return pdl_wait();
    if (threadIdx.x == 0) waited.expect(32);
    __syncthreads();
    pace.until_inputs(waited, [&](int piece) -> const void* {
      const int turn = small_quotient(piece, count), at = (turn * LOOK_AHEAD_BYTES + 128 * lane_id()) / sizeof(bf16), key = at / INDEX_SIZE;
      const Token token = tokens[piece - turn * count];
      return key < stripe.count(token.position) ? cache + static_cast<size_t>(stripe.cache_row(tables + token.table, key)) * INDEX_SIZE + at % INDEX_SIZE : nullptr;
    });
  }
};
