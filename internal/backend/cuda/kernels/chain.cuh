// What the warps of gemv_chain.cu share: its argument, and a block's shared memory.
#pragma once

#include "gemv_epilogue.cuh"
#include "polling.cuh"

EXPORT constexpr int CHAIN_WORKERS = 12, CHAIN_THREADS = 512;
EXPORT constexpr int CHAIN_STAGES = 16, CHAIN_SUMS = 2, CHAIN_BLOCK_TILES = 8, CHAIN_JOBS = 96;  // at most
EXPORT constexpr int CHAIN_MAIL_BYTES = 128 << 10;
EXPORT constexpr int CHAIN_JOB_BYTES = 48;  // of shared memory, beside its weights
constexpr int WORKER_THREADS = 32 * CHAIN_WORKERS;

// The first four are products. Those have one or more copies, each with blocks of its own.
EXPORT enum Stage {
  BY_HEAD,    // A copy is a matrix of the stack.
  BY_PART,    // A copy is a part of a router's columns. It mails its sums as they are, and the first also the norm's scale.
  BY_EXPERT,  // A copy is a routed slot.
  ALL_SLOTS,  // as SUMMED; the second matrix is the shared expert's
  ROUTING,    // In every block a warp adds up the router's parts, and chooses the experts. Its input is the router's, if that is mail.
  RANKS_SUM,  // A warp of each block is one of polling_all_reduce.
};

// Places in the chain's mail, as words from its start, or 0 for none.
struct StageMail {
  int staged, squares;  // where later stages poll for the sink's
  int values;           // in place of the sink's, if a later stage adds to them or routes by them
  int scale;            // of a router's norm, four times
  int old;              // what the results are added to, if an earlier stage makes that
};

struct ChainStage {
  Matrix matrices[2];
  Source in;
  Sink sink;
  StageMail mail;
  int kind;
  int copy_blocks, block_tiles, streams, split;
  int copy_chunks;  // of a tile
  int columns;      // of activations, in a block
  int polled;       // The input is mail.
  int integers;
  int sum;          // the one of the chain's that the results are part of, or -1
  float clamp;
};

struct Chain {
  // Of each stage. A block's jobs are numbered as in gemv_epilogue.cuh.
  int first_blocks[CHAIN_STAGES], end_blocks[CHAIN_STAGES], jobs[CHAIN_STAGES];
  int most_jobs, activation_bytes, ring_bytes;  // of a block
  int overhang_bytes;  // A job that starts in the ring may end past it.
  int first_flight_bytes;  // the most that a block has asked memory for, until the routing
  int sum_count;
  uint32_t *mail, *spent_mail;  // The second is the last chain's, to be cleared.
  Router router;
  Polling polling;  // of all its sums, with no part or sink
  ChainStage stages[CHAIN_STAGES];
};

// Where a job's chunks come from. Those of a routed slot are the first expert's.
struct alignas(16) JobSource {
  const char* from;
  uint32_t expert_bytes;  // 0 if it is not routed
  uint32_t bytes : 24, slot : 8;
};

// What a worker does with them.
struct alignas(16) JobUse {
  uint16_t type, chunks, slot;
  uint16_t slice;  // the first of the block's activations that they meet
  int place;       // in the ring, once they are there
  int start;       // the bytes of all earlier jobs
};

// Each is used once.
struct JobBarriers {
  SplitBarrier landed, freed;
};

struct ChainState {
  SplitBarrier routed;
  SplitBarrier multiplied, sums_read;  // These have a phase for each product.
  int stalled_at;  // the job that the loader cannot ask for yet, or -1
  Routed routing[32];
  alignas(16) float sums[CHAIN_JOBS][TILE_ROWS];
  alignas(16) float logits[MAX_EXPERTS], bias[MAX_EXPERTS];
};

// The dynamic shared memory, which starts with the activations.
struct ChainMemory {
  char *activations, *ring;
  JobSource* sources;
  JobUse* uses;
  JobBarriers* barriers;

  DEVICE ChainMemory(const Chain& args, char* memory) : activations(memory), ring(memory + args.activation_bytes) {
    static_assert(CHAIN_JOB_BYTES == sizeof(JobSource) + sizeof(JobUse) + sizeof(JobBarriers));
    sources = reinterpret_cast<JobSource*>(ring + args.ring_bytes + args.overhang_bytes);
    uses = reinterpret_cast<JobUse*>(sources + args.most_jobs);
    barriers = reinterpret_cast<JobBarriers*>(uses + args.most_jobs);
  }
};

// A block's part of a product.
struct Portion {
  int copy, first_tile;

  DEVICE Portion(const Chain& args, int index) {
    const ChainStage& stage = args.stages[index];
    const int block = blockIdx.x - args.first_blocks[index];
    copy = small_quotient(block, stage.copy_blocks), first_tile = (block - copy * stage.copy_blocks) * stage.block_tiles;
  }
};
