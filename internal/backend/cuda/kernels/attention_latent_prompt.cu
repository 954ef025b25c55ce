// Latent attention by wgmma, which only Hopper has, for prompts and for ordered steps of many tokens. attention.cu has the kernels for every GPU.
//
// A block takes 64 queries through tiles of 64 keys. Its first warpgroup holds the queries in registers, scores a tile and makes its weights. The
// other two each add half of the values' columns, and then fill that half of the tile's slot again. The slots are a ring, through which each
// item's queries pass too, so that an item's rows arrive while the last one ends.
#include "latent_adder.cuh"
#include "latent_scorer.cuh"

#if HAS_WGMMA
template <bool PAIRED>
DEVICE void attend(const Attention& args) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ LatentPromptState state;
  if (!args.holds_next) pdl_launch_dependents();
  const int own = block_index() + threadIdx.x * gridDim.x * gridDim.y;
  AttentionItem item = {};
  if (own < args.item_count) item = args.items[own];
  if (threadIdx.x < SLOTS) {
    SlotState& slot = state.slots[threadIdx.x];
    slot.landed[0].expect(128), slot.landed[1].expect(128), slot.weighed.expect(128), slot.added[0].expect(128), slot.added[1].expect(128);
    slot.emptied[0].expect(4 * PAIR), slot.emptied[1].expect(8 * PAIR);
  }
  if (PAIRED) __syncwarp(), arrive_in_cluster(), await_cluster();
  if (item.tokens > 0) state.tokens[threadIdx.x] = args.tokens[item.token];
  pdl_wait(), pdl_launch_dependents();
  if (item.tokens > 0) args.fit_to_count(item), state.items[threadIdx.x] = item;
  args.queries.barrier.pass();
  const int items = uniform(__syncthreads_count(item.tokens > 0)), group = warp_id() / 4;
  if (group == 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
    Scorer<PAIRED>{shared_address(memory), state}.run(args, items);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 160;");
    Adder<PAIRED>{memory, state, group - 1}.run(args, items);
  }
  if (PAIRED) arrive_in_cluster(), await_cluster();  // A block's copies may be on their way to the other.
}
#endif

// The blocks take the items in turn. Grid: 1, blocks.
KERNEL(LATENT_PROMPT_THREADS, attend_latent_prompt, Attention) {
#if HAS_WGMMA
  attend<false>(args);
#endif
}

// Two neighbouring items have the same keys, and the cache is the tiles of arrange_keys. Grid: a cluster of two, pairs.
KERNEL(LATENT_PROMPT_THREADS, attend_latent_in_pairs, Attention) {
#if HAS_WGMMA
  attend<true>(args);
#endif
}

struct KeyArranging {
  const char* cache;
  const int* table;
  Stripe stripe;
  char* tiles;
  int count, row_bytes;
};

// Copies a sequence's keys out of their pages, as they will lie in the slots. Grid: tiles.
KERNEL(8 * PROMPT_TILE_KEYS, arrange_keys, KeyArranging) {
  const int row = threadIdx.x / 8, piece = threadIdx.x % 8, key = PROMPT_TILE_KEYS * blockIdx.x + row;
  const char* const from = key < args.count ? args.cache + row_offset(args.stripe.cache_row(args.table, key), args.row_bytes) : nullptr;
  pdl_begin();
  uint4 pieces[PANELS];
#pragma unroll
  for (int i = 0; i < PANELS; i++) pieces[i] = from && 128 * i < args.row_bytes ? reinterpret_cast<const uint4*>(from)[8 * i + piece] : uint4{};
#pragma unroll
  for (int i = 0; i < PANELS; i++) *reinterpret_cast<uint4*>(args.tiles + row_offset(blockIdx.x, ARRANGED_TILE_BYTES) + i * PROMPT_PANEL_BYTES + swizzled(row, piece)) = pieces[i];
}
