// The other two warpgroups of attention_latent_prompt.cu, which add the values and fill the slots.
#pragma once

#include "cluster.cuh"
#include "latent_results.cuh"

#if HAS_WGMMA
DEVICE bool elected() {
  uint32_t is;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is));
  return is;
}

// What a slot is filled with next: the queries of an item, or keys.
struct Filling {
  static constexpr int KEYS = -1, NONE = -2;
  int item;
  int row;  // of the cache, for the warp's key lane % 16; negative for zeros. In a pair it is the arranged tile.
};

// Goes through the block's tiles, and looks up the keys of each a turn early.
template <bool PAIRED>
struct Lookup {
  int index = 0, first_key = -1;  // The key is negative for an item's queries.
  int entry = 0;

  DEVICE Filling next(const Attention& args, const LatentPromptState& state, int items) {
    if (index == items) return {Filling::NONE};
    const AttentionItem& item = state.items[index];
    const KeyTable keys = args.keys_of(item, state.tokens[index]);
    const int own = Thread().own_row(), end_key = uniform(item.end_key);
    const bool queries = first_key < 0;
    const Filling filling = {queries ? index : Filling::KEYS, PAIRED ? first_key / PROMPT_TILE_KEYS : keys.row(entry, first_key + own)};
    first_key = queries ? uniform(item.first_key) : first_key + PROMPT_TILE_KEYS;
    if (!PAIRED) entry = keys.entry(first_key + own, end_key);
    if (queries || first_key < end_key) return filling;
    first_key = -1;
    if (const char* query = query_row(args, state.items[min(++index, items - 1)], own, LATENT_ROW)) {
      const int quarter = threadIdx.x / 128 % 2 * 2 + lane_id() / 16;
      prefetch_l2(query + 128 * quarter), prefetch_l2(query + 128 * (quarter + 4)), prefetch_l2(query + 128 * ROPE_PANEL);
    }
    return filling;
  }
};

// A warp fills 16 rows of its half of a slot, and the second half includes the rotated keys.
template <bool PAIRED>
struct Adder {
  char* memory;
  LatentPromptState& state;
  int half;
  Turn turn = {0, 1};  // The first round only fills the slots.

  DEVICE uint32_t tile() const { return shared_address(memory) + turn.slot * PANELS * PROMPT_PANEL_BYTES; }
  DEVICE uint32_t values() const { return tile() + half * HALF_PANELS * PROMPT_PANEL_BYTES; }
  DEVICE SlotState& slot() const { return state.slots[turn.slot]; }

  // source(row) gives one of the warp's rows, if it is real.
  template <class Source>
  DEVICE void copy_rows(bool has_rope, Source source) const {
    const Thread me;
    const auto copy = [&](int first_panel, int panels, bool wanted) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int row = 4 * i + me.lane() / 8;
        bool real;
        const char* const piece = source(row, real) + 128 * first_panel + 16 * (me.lane() % 8);
        const uint32_t to = tile() + first_panel * PROMPT_PANEL_BYTES + swizzled(me.first_row() + row, me.lane() % 8);
#pragma unroll
        for (int panel = 0; panel < panels; panel++) copy_or_clear_async(to + panel * PROMPT_PANEL_BYTES, piece + 128 * panel, real && wanted);
      }
    };
    copy(half * HALF_PANELS, HALF_PANELS, true);
    if (half == 1) slot().added[0].await_together(turn.phase), copy(ROPE_PANEL, 1, has_rope);
    slot().landed[half].arrive_after_copies();
  }

  // Each block of the pair reads its share of the half for both.
  DEVICE void copy_for_pair(const Attention& args, int index) const {
    SplitBarrier& landed = slot().landed[half];
    const int bytes = (HALF_PANELS + half) * PROMPT_PANEL_BYTES, share = bytes / PAIR, at = half * HALF_PANELS * PROMPT_PANEL_BYTES + blockIdx.x * share;
    if (warp_id() % 4 > 0) return landed.arrive();
    lane_id() > 0 ? landed.arrive() : landed.arrive_expecting(bytes);
    slot().emptied[half].await_together(turn.phase ^ 1);
    if (elected()) copy_to_members(PAIR, tile() + at, args.cache + row_offset(index, ARRANGED_TILE_BYTES) + at, share, landed);
  }

  // A pair's warps arrive in every turn, which keeps the phases those of the ring.
  DEVICE void fill(const Attention& args, Filling filling) const {
    if (PAIRED && filling.item != Filling::NONE && lane_id() < PAIR) {
      if (half == 0) arrive_at_member(lane_id(), slot().emptied[0]);
      arrive_at_member(lane_id(), slot().emptied[1]);
    }
    if (PAIRED && filling.item == Filling::KEYS) {
      copy_for_pair(args, filling.row);
    } else if (filling.item == Filling::KEYS) {
      copy_rows(args.row_bytes == 2 * LATENT_ROW, [&](int row, bool& real) {
        const int its_row = __shfl_sync(ALL_LANES, filling.row, row);
        return real = its_row >= 0, args.cache + row_offset(max(its_row, 0), args.row_bytes);
      });
    } else if (filling.item != Filling::NONE) {
      const char* const own = query_row(args, state.items[filling.item], Thread().own_row(), LATENT_ROW);
      copy_rows(true, [&](int row, bool& real) {
        const char* const query = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(own), row));
        return real = query != nullptr, real ? query : args.cache;
      });
    }
  }

  DEVICE void start_adding(float (&sums)[128]) const {
    const uint32_t shrink = slot().shrinks[threadIdx.x % 128 / 4];
    shrink_sums(sums, {first_of(shrink), second_of(shrink)});
    const uint64_t weights = describe_operand(tile() + ROPE_PANEL * PROMPT_PANEL_BYTES), rows = describe_rows(values(), PROMPT_PANEL_BYTES);
    pin(sums), begin_wgmma();
#pragma unroll
    for (int run = 0; run < PROMPT_TILE_KEYS / 16; run++) wgmma_by_shared_rows(sums, weights + run_offset(run) / 16, rows + run * 16 * 128 / 16);
    commit_wgmma();
  }

  DEVICE void run(const Attention& args, int items) {
    Lookup<PAIRED> lookup;
    float sums[128] = {};
#pragma unroll 1
    for (int unfilled = SLOTS, left = items; left > 0; turn.next()) {
      int job = NOTHING;
      if (unfilled == 0) slot().weighed.await_together(turn.phase), job = uniform(slot().job);
      Filling filling;
      if (job == NOTHING) filling = lookup.next(args, state, items);
      else start_adding(sums), filling = lookup.next(args, state, items), await_wgmma(), pin(sums);
      if (unfilled > 0) unfilled--;
      else slot().added[half].arrive(), slot().added[half].await_together(turn.phase);
      if (job > ADD) {
        const LatentResults results = {memory + (turn.slot * PANELS + half * HALF_PANELS) * PROMPT_PANEL_BYTES, slot(), half};
        results.end_segment(args, state.items[slot().item], uniform(slot().segment), job == ADD_AND_END_ITEM, sums);
        left -= job == ADD_AND_END_ITEM;
#pragma unroll
        for (float& sum : sums) sum = 0;
      }
      fill(args, filling);
    }
  }
};
#endif
