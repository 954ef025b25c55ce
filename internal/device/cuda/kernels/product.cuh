// What the two product kernels share: their argument, and how a block finds its work.
//
// One launch multiplies one input by several matrices, by each head's matrix, or by the experts that its tokens
// chose. A token has a slot for each of its experts, and experts' results have a row for each slot.
#pragma once

#include "activations.cuh"
#include "formats/all.cuh"
#include "latent.cuh"
#include "router.cuh"

struct Matrix {
  const char* data;
  int type, chunk_bytes;
  int rows, chunks;  // of one matrix of the stack; chunks in a tile

  DEVICE int tiles() const { return (rows + TILE_ROWS - 1) / TILE_ROWS; }

  DEVICE const char* chunk(int matrix, int tile, int index) const {
    return data + ((static_cast<size_t>(matrix) * tiles() + tile) * chunks + index) * chunk_bytes;
  }
};

struct Segment {
  Matrix matrix;
  Matrix up;        // in a gated product the result is silu(matrix * x) * (up * x)
  Sink sink;
  int first_block;  // along y, in a plain product
  int columns;
};

// A run of slots that chose one expert.
struct Group {
  int expert, first, count;
};

constexpr int MAX_SEGMENTS = 4;

enum Mode {
  PLAIN,    // grid: runs of tokens, the tiles of all segments, heads
  GROUPED,  // grid: tiles, groups. Segment 0 holds the routed experts and segment 1 the shared one.
  BY_SLOT,  // grid: tiles, slots of all tokens. Each block routes its token itself.
  SUMMED,   // grid: tiles, tokens. As BY_SLOT, but a block does all the token's slots and sums them.
};

struct Product {
  Source in;
  Segment segments[MAX_SEGMENTS];
  const Group* groups;  // ends with empty ones
  const int* order;     // the slots, sorted by expert
  Router router;
  LatentRows latent;    // work for an extra plane of blocks along z, if its `tokens` is set
  int mode, segment_count, tokens, slots, gated;
  int block_tiles;      // tiles of results in a block
  int split;            // thin kernel: warps that share a tile of a matrix
  int capacity;         // thin kernel: the most tokens in a block
  int prefetch;         // thin kernel: bytes that each warp asks L2 for before its inputs are there
};

struct Work {
  const Segment* segment;
  int matrix;        // of the stack
  int head;
  int first_tile;
  int first, count;  // rows of the output, or entries of `order`
  const int* order;

  DEVICE int output_row(int i) const { return order ? order[first + i] : first + i; }
  DEVICE bool empty() const { return count == 0 || first_tile >= segment->matrix.tiles(); }

  DEVICE void set_expert(const Product& args, int expert) {
    const bool shared = expert == args.router.experts;
    segment = &args.segments[shared];
    matrix = shared ? 0 : expert;
  }
};

// Finds a block's work in the modes PLAIN and GROUPED. A block of a plain product takes up to `run` tokens.
DEVICE Work find_work(const Product& args, int run) {
  Work work = {};
  if (args.mode == GROUPED) {
    const Group group = args.groups[blockIdx.y];
    work.set_expert(args, group.expert);
    work.first_tile = blockIdx.x * args.block_tiles;
    work.first = group.first, work.count = group.count, work.order = args.order;
    return work;
  }
  int index = 0;
#pragma unroll
  for (int i = 1; i < MAX_SEGMENTS; i++)
    if (i < args.segment_count && blockIdx.y >= args.segments[i].first_block) index = i;
  work.segment = &args.segments[index];
  work.matrix = work.head = blockIdx.z;
  work.first_tile = (blockIdx.y - work.segment->first_block) * args.block_tiles;
  work.first = blockIdx.x * run, work.count = min(run, args.tokens - work.first);
  return work;
}

// The gated product of experts depends on the routing for everything, so it waits first. It admits the product
// that follows only then, which can therefore read the routing and fetch its weights early.
DEVICE void begin_product(const Product& args) {
  if (args.mode != PLAIN && args.gated) await_inputs();
  admit_successor();
}

DEVICE const bf16* input_row(const Product& args, const Work& work, int output_row) {
  return args.in.staged + static_cast<size_t>(output_row / args.in.slots) * args.in.stride + work.head * args.in.head_step;
}

DEVICE float gate(float g, float up) { return __fdividef(g, 1 + __expf(-g)) * up; }
DEVICE float4 gate(float4 g, float4 up) { return {gate(g.x, up.x), gate(g.y, up.y), gate(g.z, up.z), gate(g.w, up.w)}; }
