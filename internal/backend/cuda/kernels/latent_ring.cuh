// The shared memory of attention_latent_prompt.cu, and its threads' places in it.
#pragma once

#include "attention.cuh"
#include "wgmma.cuh"

EXPORT constexpr int LATENT_PROMPT_THREADS = 384, LATENT_PROMPT_ITEMS = 16;  // the second at most, for a block
constexpr int PANELS = LATENT_ROW / 64, SLOTS = 3;

// What a slot's warpgroups tell each other.
struct SlotState {
  SplitBarrier landed[2], weighed, added[2];  // by half
  SplitBarrier emptied[2];                    // in both blocks of a pair
  uint8_t job, item, segment;
  // These are for every four lanes' two queries.
  uint32_t shrinks[32];  // pairs
  Softmax::Ending endings[32][2];
};

struct LatentPromptMemory {
  char slots[SLOTS][PANELS][PROMPT_PANEL_BYTES];  // A tile's weights take the place of its rotated keys.
  char later_queries[PROMPT_PANEL_BYTES];         // four runs of 16 columns, for which the registers have no room
};

// The block's items are looked up beforehand, since each would take several loads that wait for each other.
struct LatentPromptState {
  SlotState slots[SLOTS];
  AttentionItem items[LATENT_PROMPT_ITEMS];
  Token tokens[LATENT_PROMPT_ITEMS];
};

EXPORT constexpr int LATENT_PROMPT_SHARED_BYTES = 229376, ARRANGED_TILE_BYTES = 73728;
static_assert(sizeof(LatentPromptMemory) == LATENT_PROMPT_SHARED_BYTES && ARRANGED_TILE_BYTES == PANELS * PROMPT_PANEL_BYTES);

#if HAS_WGMMA
constexpr int ROPE_PANEL = PANELS - 1, HALF_PANELS = LATENT / 128, PAIR = 2;

// What the adding warpgroups do with a slot before they fill it again.
enum Job { NOTHING, ADD, ADD_AND_END_SEGMENT, ADD_AND_END_ITEM };

// A place in the ring.
struct Turn {
  int slot = 0, phase = 0;

  DEVICE void next() {
    if (++slot == SLOTS) slot = 0, phase ^= 1;
  }
};

// What is worked out from this cannot be hoisted out of a loop and then spilled. A load of local memory would wait behind the copies.
struct Thread {
  uint32_t index;

  DEVICE Thread() { asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index)); }
  DEVICE int lane() const { return index % 32; }
  DEVICE int first_row() const { return index / 32 % 4 * 16; }  // of its warp's 16
  DEVICE int own_row() const { return first_row() + index % 16; }
  // Where its row of a run's four 8 x 8 matrices is.
  DEVICE uint32_t fragments(int run) const { return run / 4 * PROMPT_PANEL_BYTES + (swizzled(own_row(), lane() / 16) ^ 32 * (run % 4)); }
};

DEVICE int block_index() { return blockIdx.y * gridDim.x + blockIdx.x; }

DEVICE uint32_t run_offset(int run) { return run / 4 * PROMPT_PANEL_BYTES + run % 4 * 32; }
#endif
