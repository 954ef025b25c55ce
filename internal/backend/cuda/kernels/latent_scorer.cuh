// The first warpgroup of attention_latent_prompt.cu, which makes the weights.
#pragma once

#include "latent_ring.cuh"
#include "tile_softmax.cuh"

#if HAS_WGMMA
template <bool PAIRED>
struct Scorer {
  uint32_t memory;
  LatentPromptState& state;
  // wgmma cannot read the first 24 registers, which leaves it these. Four more runs are in shared memory, and the last is multiplied by mma.
  // Two runs must not take turns in the same registers: after a wait for part of the products, ptxas 13.0 overwrites another.
  static constexpr int RUNS = LATENT_ROW / 16, HELD_RUNS = RUNS - 5;
  uint32_t query[4 * HELD_RUNS], last_run[4];
  Turn turn;
  int held = -1;  // The slot whose weights are made. They are added during the next softmax, when the tensor cores would be idle.

  DEVICE uint32_t tile() const { return memory + turn.slot * PANELS * PROMPT_PANEL_BYTES; }
  DEVICE uint32_t later_queries() const { return memory + offsetof(LatentPromptMemory, later_queries); }

  // Follows publish_to_wgmma.
  DEVICE void release() {
    if (held >= 0) state.slots[held].weighed.arrive();
    held = -1;
  }

  DEVICE void await(int half) {
    SplitBarrier& landed = state.slots[turn.slot].landed[half];
    if (!__all_sync(ALL_LANES, landed.ended(turn.phase))) publish_to_wgmma(), release();
    landed.await_together(turn.phase);
    if (!PAIRED) publish_to_wgmma();  // the adders' copies
  }

  DEVICE void take_queries() {
    publish_to_wgmma(), release(), await(0), await(1);
    const Thread me;
    uint32_t words[4];
#pragma unroll
    for (int run = 0; run < 4; run++) {
      load_fragments(words, tile() + me.fragments(HELD_RUNS + run));
      store_fragments(later_queries() + me.fragments(run), words);
    }
#pragma unroll
    for (int run = 0; run < HELD_RUNS; run++) load_fragments(query + 4 * run, tile() + me.fragments(run));
    load_fragments(last_run, tile() + me.fragments(RUNS - 1));
    publish_to_wgmma(), barrier_sync(1, 128);
    if (threadIdx.x == 0) state.slots[turn.slot].job = NOTHING;
    state.slots[turn.slot].weighed.arrive(), turn.next();
  }

  DEVICE void score(float (&scores)[32]) {
    constexpr int HALF_RUNS = 4 * HALF_PANELS;
    const uint64_t keys = describe_operand(tile()), later = describe_operand(later_queries());
    await(0), begin_wgmma();
    wgmma_first<PROMPT_TILE_KEYS>(scores, query, keys);
#pragma unroll
    for (int run = 1; run < HALF_RUNS; run++) wgmma<PROMPT_TILE_KEYS>(scores, query + 4 * run, keys + run_offset(run) / 16);
    commit_wgmma();
    await(1), begin_wgmma();
#pragma unroll
    for (int run = HALF_RUNS; run < HELD_RUNS; run++) wgmma<PROMPT_TILE_KEYS>(scores, query + 4 * run, keys + run_offset(run) / 16);
#pragma unroll
    for (int run = 0; run < 4; run++) wgmma_from_shared(scores, later + run_offset(run) / 16, keys + run_offset(HELD_RUNS + run) / 16);
    commit_wgmma();
    const int lane = Thread().lane();
    const uint32_t last_keys = tile() + ROPE_PANEL * PROMPT_PANEL_BYTES + swizzled(lane % 8 + 8 * (lane / 16), 6 + lane / 8 % 2);
    uint32_t b[2][4];
    load_fragments(b[0], last_keys), load_fragments(b[1], last_keys + 16 * 128);
    publish_to_wgmma(), await_wgmma(), pin(scores), release();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      mma(scores + 8 * i, last_run, b[i % 2][0], b[i % 2][1]), mma(scores + 8 * i + 4, last_run, b[i % 2][2], b[i % 2][3]);
      if (i < 2) load_fragments(b[i], last_keys + (i + 2) * 16 * 128);
    }
  }

  DEVICE void weigh(const Attention& args, int index, int segment, int first_key, int unmasked, TileSoftmax& softmax, Job job) {
    float scores[32], shrink[2] = {1, 1};
    uint32_t weights[16];
    score(scores);
    const Thread me;
#pragma unroll
    for (float& score : scores) score = TileSoftmax::scaled(score, args.scale);
    if (first_key + PROMPT_TILE_KEYS > unmasked) {
#pragma unroll
      for (int q = 0; q < 2; q++) {
        const AttentionItem& item = state.items[index];
        const int visible = args.visible(item, state.tokens[index], Query(item, me.first_row() + me.lane() / 4 + 8 * q).token) - first_key - 2 * (me.lane() % 4);
#pragma unroll
        for (int i = 0; i < 16; i++)
          if (8 * (i / 2) + i % 2 >= visible) scores[4 * (i / 2) + 2 * q + i % 2] = -INFINITY;
      }
    }
    softmax.advance(scores, weights, [&](const float(&by)[2]) { shrink[0] = by[0], shrink[1] = by[1]; });
    barrier_sync(1, 128);  // No warp reads the rotated keys any more.
#pragma unroll
    for (int run = 0; run < 4; run++) store_fragments(tile() + ROPE_PANEL * PROMPT_PANEL_BYTES + me.fragments(run), weights + 4 * run);
    SlotState& slot = state.slots[turn.slot];
    if (lane_id() % 4 == 0) slot.shrinks[threadIdx.x / 4] = make_pair(shrink[0], shrink[1]);
    if (threadIdx.x == 0) slot.job = job, slot.item = index, slot.segment = segment;
    if (job != ADD && lane_id() % 4 == 0) slot.endings[threadIdx.x / 4][0] = softmax.end(0), slot.endings[threadIdx.x / 4][1] = softmax.end(1);
    held = turn.slot, turn.next();
  }

  // An item with no key has one tile, all masked.
  DEVICE void run(const Attention& args, int items) {
#pragma unroll 1
    for (int index = 0; index < items; index++) {
      const AttentionItem& item = state.items[index];
      const int unmasked = uniform(args.visible(item, state.tokens[index], 0));
      int first_key = uniform(item.first_key), segment = 0;
      take_queries();
      do {
        const int end = uniform(item.segment_end(first_key));
        const Job ending = end < uniform(item.end_key) ? ADD_AND_END_SEGMENT : ADD_AND_END_ITEM;
        TileSoftmax softmax;
#pragma unroll 1
        do weigh(args, index, segment, first_key, unmasked, softmax, first_key + PROMPT_TILE_KEYS < end ? ADD : ending);
        while ((first_key += PROMPT_TILE_KEYS) < end);
      } while (segment++, first_key < uniform(item.end_key));
    }
    publish_to_wgmma(), release();
  }
};
#endif
