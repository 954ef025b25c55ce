// The two products of attention, as one warp's part of them.
#pragma once

#include "tile.cuh"
#include "wgmma.cuh"

// Adds the partial scores that have been stored, in the same order in each warp.
DEVICE void sum_partial_scores(float (&scores)[16], const float4* ours) {
#pragma unroll
  for (int n = 0; n < 4; n++) {
    float4 sum = ours[32 * n + lane_id()];
#pragma unroll
    for (int other = 1; other < SHARE; other++) sum = sum + ours[128 * other + 32 * n + lane_id()];
    scores[4 * n] = sum.x, scores[4 * n + 1] = sum.y, scores[4 * n + 2] = sum.z, scores[4 * n + 3] = sum.w;
  }
}

// A warp's place in a block of 64 queries, and its parts of the two products. Of the keys' columns it takes every SCORE_PARTS-th run of 16, and
// of the values' a contiguous part.
template <int KEY, int VALUE_AT, int VALUE, int SCORE_PARTS>
struct AttentionWarp {
  static constexpr int KEY_RUNS = KEY / 16 / SCORE_PARTS, COLUMNS = VALUE / SHARE, ROW_TILES = 8 / SHARE;
  // With 64 wide queries, each half of the block is a warpgroup that can multiply as one.
  static constexpr bool AS_WARPGROUP = HAS_WGMMA && VALUE >= 256;

  int row_tile, column_part;
  uint32_t query[4 * KEY_RUNS];

  DEVICE AttentionWarp() : row_tile(warp_id() % ROW_TILES), column_part(warp_id() / ROW_TILES) {}

  DEVICE void load_queries(uint32_t tile) {
    const uint32_t at = tile + swizzled(16 * row_tile % TILE_KEYS + lane_id() % 16, 2 * (column_part % SCORE_PARTS) + lane_id() / 16);
#pragma unroll
    for (int run = 0; run < KEY_RUNS; run++) load_fragments(query + 4 * run, after_runs(at, run * SCORE_PARTS));
  }

  template <class Meanwhile>
  DEVICE void score(float (&scores)[16], uint32_t tile, Meanwhile meanwhile) {
    if constexpr (AS_WARPGROUP) {
#if HAS_WGMMA
      const uint64_t keys = describe_operand(tile + 32 * (column_part % SCORE_PARTS));
      pin(scores);
      begin_wgmma();
#pragma unroll
      for (int run = 0; run < KEY_RUNS; run++) wgmma<TILE_KEYS>(scores, query + 4 * run, keys + after_runs(0, run * SCORE_PARTS) / 16);
      commit_wgmma(), meanwhile(), await_wgmma(), pin(scores);
#endif
    } else {
      static_assert(SCORE_PARTS == SHARE);
      meanwhile();
      const uint32_t at = tile + swizzled(lane_id() % 8 + 8 * (lane_id() / 16), 2 * column_part + lane_id() / 8 % 2);
#pragma unroll
      for (int i = 0; i < 2 * KEY_RUNS; i++) {
        uint32_t b[4];
        load_fragments(b, after_runs(at, i / 2 * SHARE) + 16 * 128 * (i % 2));
        mma(scores + 8 * (i % 2), query + 4 * (i / 2), b[0], b[1]);
        mma(scores + 8 * (i % 2) + 4, query + 4 * (i / 2), b[2], b[3]);
      }
    }
  }

  DEVICE void store_partial_scores(const float (&scores)[16], float4* exchange) const {
    float4* mine = exchange + (row_tile * SHARE + column_part) * 128 + lane_id();
#pragma unroll
    for (int n = 0; n < 4; n++) mine[32 * n] = {scores[4 * n], scores[4 * n + 1], scores[4 * n + 2], scores[4 * n + 3]};
  }

  DEVICE void add_values(float (&sums)[COLUMNS / 2], uint32_t (&weights)[8], uint32_t tile) const {
    const int first = VALUE_AT + column_part * COLUMNS;
    if constexpr (AS_WARPGROUP) {
#if HAS_WGMMA
      const uint64_t values = describe_operand(tile + first / 64 * PANEL_BYTES);
      pin(sums), pin(weights);
      begin_wgmma();
#pragma unroll
      for (int i = 0; i < COLUMNS / 32; i++) {
        const int panel = i % (COLUMNS / 64), keys = i / (COLUMNS / 64);
        wgmma_by_rows(sums + 32 * panel, weights + 4 * keys, values + (panel * PANEL_BYTES + keys * 16 * 128) / 16);
      }
      commit_wgmma(), await_wgmma(), pin(sums), pin(weights);
#endif
    } else {
      add_values_by_mma(sums, weights, tile, first);
    }
  }
};
