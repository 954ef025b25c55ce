// What GEMV and GEMM share: their argument, and how a block finds its work.
//
// One launch multiplies one input by several matrices, by each head's matrix, or by the experts that its tokens
// chose. A token has a slot for each of its experts, and experts' results have a row for each slot.
#pragma once

#include "activations.cuh"
#include "formats/all.cuh"
#include "index_rows.cuh"
#include "latent.cuh"
#include "peers.cuh"
#include "router.cuh"

struct Matrix {
  const char* data;
  int type, chunk_bytes;
  int rows, chunks;  // of one matrix of the stack; chunks in a tile

  DEVICE int tiles() const { return static_cast<unsigned>(rows + TILE_ROWS - 1) / TILE_ROWS; }

  DEVICE int bytes() const { return tiles() * chunks * chunk_bytes; }

  DEVICE int first_chunk(int part, int parts) const { return small_quotient(chunks * part, parts); }

  DEVICE const char* chunk(int matrix, int tile, int index) const {
    return data + ((static_cast<size_t>(matrix) * tiles() + tile) * chunks + index) * chunk_bytes;
  }
};

struct Segment {
  Matrix matrices[2];  // one, or in a gated product two: the result is silu(gate * x) * (up * x)
  Sink sink;
  int columns;
  float clamp;      // of gate * x from above, and of up * x from both sides; infinite for none
  int prefetched;   // chunks after its first that a warp of gemv brings to L2 as it starts: up to 32

  DEVICE int rows() const { return matrices[0].rows; }
  DEVICE int tiles() const { return matrices[0].tiles(); }
};

// A run of slots that chose one expert.
struct Group {
  int expert, first, count;
};

EXPORT constexpr int MAX_SEGMENTS = 6;

EXPORT enum Mode {
  PLAIN,    // grid: runs of tokens, the tiles of all segments, heads
  GROUPED,  // grid: tiles, groups. Segment 0 holds the routed experts and segment 1 the shared one.
  BY_SLOT,  // grid: tiles, slots of all tokens. Each block routes its token itself.
  SUMMED,   // grid: tiles, tokens. It follows BY_SLOT, and a block does all the token's slots and sums them.
};

struct Product {
  int mode, segment_count, tokens, slots, gated;
  int block_tiles;      // tiles of results in a block
  int split;            // parts that a tile's columns are summed in, before the parts are added in order
  int part_columns;     // for gemm_loaded: unless 0, the heads are parts of one matrix, of so many columns
  int capacity;         // the most tokens in a block
  int deterministic;    // a token's results must not depend on the batch
  int first_blocks[MAX_SEGMENTS];  // of each segment along y, in a plain product
  Source in;
  const Group* groups;  // ends with empty ones
  int* gated_tiles;     // if set, by group: those that the gated product has written, so that the next need not wait for other groups
  const int* order;     // the slots, sorted by expert
  Router router;
  int* experts;         // [slot], as the next: what BY_SLOT chose, for SUMMED
  float* weights;
  int first_extra;      // unless 0, the blocks from here on along y write `latent`, and then `index` if that has jobs
  int grid_bytes;       // for gemv_batch_general: the room for a grid
  int ahead;            // for GEMV: unless 0, a warp that starts on a chunk brings to L2 the one so many after it
  int later_jobs;       // some of its workers have more than one
  Segment segments[MAX_SEGMENTS];
  LatentRows latent;
  IndexRows index;
  PolledSum sum;        // for gemv and add_partial_products
  Scatter scatter;      // for gemm

  DEVICE int segment_at(int block) const {
    int segment = 0;
#pragma unroll
    for (int i = 1; i < MAX_SEGMENTS; i++) segment += i < segment_count && block >= first_blocks[i];
    return segment;
  }
};

struct Work {
  int segment;
  int matrix;        // of the stack; 0 in a block that has yet to route
  int head, slot;
  int first_tile;
  int first, count;  // rows of the output, or entries of `order`
  const int* order;

  DEVICE int output_row(int i) const { return order ? order[first + i] : first + i; }
  DEVICE bool empty(const Product& args) const { return count == 0 || first_tile >= args.segments[segment].tiles(); }
};

DEVICE Work find_plain_work(const Product& args) {
  Work work = {};
  work.segment = args.segment_at(blockIdx.y), work.matrix = work.head = blockIdx.z;
  work.first_tile = (blockIdx.y - args.first_blocks[work.segment]) * args.block_tiles;
  work.first = blockIdx.x * args.capacity, work.count = min(args.capacity, args.tokens - work.first);
  return work;
}

DEVICE Work find_work(const Product& args) {
  Work work = {};
  if (args.mode != PLAIN) work.first_tile = blockIdx.x * args.block_tiles, work.first = blockIdx.y, work.count = 1;
  if (args.mode == GROUPED) {
    const Group group = args.groups[blockIdx.y];
    work.segment = group.expert == args.router.experts, work.matrix = work.segment ? 0 : group.expert;
    work.first = group.first, work.count = group.count, work.order = args.order;
  }
  if (args.mode == BY_SLOT) work.slot = work.first - args.in.input_of(work.first) * args.slots, work.segment = work.slot == args.router.used;
  return args.mode != PLAIN ? work : find_plain_work(args);
}

DEVICE bool is_extra(const Product& args) { return args.first_extra > 0 && blockIdx.y >= args.first_extra; }

// The work of the extra blocks, which would otherwise be launches of their own. A run of tokens has a block for each one's latent, and
// then a warp for each job of the indexer's.
DEVICE void write_cache_rows(const Product& args) {
  const int first = blockIdx.x * args.capacity, tokens = min(args.capacity, args.tokens - first);
  const int block = (blockIdx.y - args.first_extra) * gridDim.z + blockIdx.z, job = (block - tokens) * (blockDim.x / 32) + warp_id();
  if (block < tokens) return write_latent_rows(args.latent, first + block);
  if (job >= tokens * args.index.jobs) return;
  const int token = small_quotient(job, args.index.jobs);
  write_index_rows(args.index, first + token, job - token * args.index.jobs);
}

// The gated product of experts depends on the routing for everything, so it waits first. It lets the next product
// start only then, which can therefore read the routing and fetch its weights early.
DEVICE void begin_product(const Product& args) {
  if (args.mode != PLAIN && args.gated) pdl_wait();
  pdl_launch_dependents();
}

// Run by one thread of the gated product, after a barrier among those that wrote.
DEVICE void announce_tiles(const Product& args) {
  if (args.gated_tiles) __threadfence(), atomicAdd(args.gated_tiles + blockIdx.y, args.block_tiles);
}

// Run by the whole block, in place of pdl_wait. All of the gated product's blocks have started, since each lets the next kernel start.
DEVICE void await_tiles(const Product& args, int columns) {
  for (int done = 0; threadIdx.x == 0 && done * TILE_ROWS < columns;) asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(done) : "l"(args.gated_tiles + blockIdx.y) : "memory");
  __syncthreads();
}

DEVICE const bf16* input_row(const Product& args, const Work& work, int output_row) {
  return args.in.staged + static_cast<size_t>(args.in.input_of(output_row)) * args.in.stride + work.head * args.in.head_step;
}

// Comparisons keep a NaN, which fminf would drop.
DEVICE float gate(float g, float up, float clamp) {
  g = g > clamp ? clamp : g;
  return g * sigmoid(g) * (fabsf(up) > clamp ? copysignf(clamp, up) : up);
}

DEVICE float4 gate(float4 g, float4 up, float clamp) { return {gate(g.x, up.x, clamp), gate(g.y, up.y, clamp), gate(g.z, up.z, clamp), gate(g.w, up.w, clamp)}; }
