// What the warps of gemv_chain.cu and of gemv_chain_batch.cu share: their argument, and a block's shared memory.
#pragma once

#include "gemv_epilogue.cuh"
#include "polling.cuh"

EXPORT constexpr int CHAIN_WORKERS = 12, CHAIN_THREADS = 512;
EXPORT constexpr int CHAIN_STAGES = 16, CHAIN_SUMS = 2, CHAIN_BLOCK_TILES = 8, CHAIN_JOBS = 96;  // at most
EXPORT constexpr int CHAIN_JOB_BYTES = 32;  // of shared memory, beside its weights
constexpr int WORKER_THREADS = 32 * CHAIN_WORKERS;

// The first four are products. Those have one or more copies, each with blocks of its own.
EXPORT enum Stage {
  BY_HEAD,    // A copy is a matrix of the stack.
  BY_PART,    // A copy is a part of a router's columns. It mails its sums as they are, and the first also the norm's scale.
  BY_EXPERT,  // A copy is a routed slot, or in a batch a group of them.
  ALL_SLOTS,  // as SUMMED; the second matrix is the shared expert's
  ROUTING,    // A warp adds up the router's parts, and chooses a token's experts. Its input is the router's, if that is mail.
  RANKS_SUM,  // Some warps are those of polling_all_reduce.
};

// Places in the chain's mail, as words from its start, or 0 for none. Each has a row for each token.
struct StageMail {
  int width;            // of a row, in columns
  int staged, squares;  // where later stages poll for the sink's
  int values;           // in place of the sink's, if a later stage adds to them or routes by them
  int scale;            // of a router's norm, four times
  int old;              // what the results are added to, if an earlier stage makes that
  int routing;          // of a batch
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
  int staged_blocks[2];  // in a batch, the first and the end of those in which the last product has left this one's input
  int sum;          // the one of the chain's that the results are part of, or -1
  float clamp;
};

struct Chain {
  // Of each stage. A block's jobs are numbered as in gemv_epilogue.cuh.
  int first_blocks[CHAIN_STAGES], end_blocks[CHAIN_STAGES], jobs[CHAIN_STAGES];
  int most_jobs, activation_bytes, ring_bytes;  // of a block
  int overhang_bytes;  // A job that starts in the ring may end past it.
  int flight_bytes, routed_flight_bytes;  // the most that a block has asked memory for; the second when it asks for a routed expert's
  int tokens, sum_count, mail_bytes;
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

constexpr int SHARED_GROUP = 0xff;  // in place of a slot

// What a worker does with them.
struct alignas(16) JobUse {
  uint16_t type, chunks, slot;
  uint16_t slice;  // the first of the block's activations that they meet
  int place;       // in the ring, once they are there
  int start;       // the bytes of all earlier jobs
};

// The workers take the jobs in turn, through all stages. So the turns that share barriers are one worker's, which cannot miss a phase.
// Each job could have its own, but a warp takes about 50 ns to start one.
constexpr int OPEN_JOBS = 4 * CHAIN_WORKERS;

struct JobBarriers {
  SplitBarrier landed, freed;
};

DEVICE int phase_of(uint32_t turn) { return turn / OPEN_JOBS; }

// Returns a worker's first among the jobs from a turn on.
DEVICE int first_own_job(uint32_t turn) { return (warp_id() + CHAIN_WORKERS - turn % CHAIN_WORKERS) % CHAIN_WORKERS; }

struct ChainState {
  SplitBarrier routed;
  SplitBarrier multiplied, sums_read;  // These have a phase for each product, or each round of one.
  int stalled_at;  // the job that the loader cannot ask for yet, or -1
  JobBarriers open[OPEN_JOBS];
  alignas(16) float logits[MAX_EXPERTS], bias[MAX_EXPERTS];

  DEVICE JobBarriers& barriers(uint32_t turn) { return open[turn % OPEN_JOBS]; }
};

// The dynamic shared memory, which starts with the activations.
struct ChainMemory {
  char *activations, *ring;
  JobSource* sources;
  JobUse* uses;

  DEVICE ChainMemory(const Chain& args, char* memory) : activations(memory), ring(memory + args.activation_bytes) {
    static_assert(CHAIN_JOB_BYTES == sizeof(JobSource) + sizeof(JobUse));
    sources = reinterpret_cast<JobSource*>(ring + args.ring_bytes + args.overhang_bytes);
    uses = reinterpret_cast<JobUse*>(sources + args.most_jobs);
  }
};

// The stages that a block takes part in, as a warp sees them.
struct BlockStages {
  int stage_jobs;             // of the lane's stage
  uint32_t products, others;  // a bit for each
  int jobs, first_job;        // The second is that of the warp's stage.

  DEVICE explicit BlockStages(const Chain& args) {
    const int lane = lane_id();
    const bool takes_part = lane < CHAIN_STAGES && blockIdx.x >= args.first_blocks[lane % CHAIN_STAGES] && blockIdx.x < args.end_blocks[lane % CHAIN_STAGES];
    stage_jobs = takes_part ? args.jobs[lane] : 0, products = __ballot_sync(ALL_LANES, stage_jobs > 0), others = __ballot_sync(ALL_LANES, takes_part) & ~products;
    jobs = __reduce_add_sync(ALL_LANES, stage_jobs), first_job = __reduce_add_sync(ALL_LANES, lane < warp_id() ? stage_jobs : 0);
  }
};

// A block's part of a product.
struct Portion {
  int copy, first_tile;

  DEVICE Portion(const Chain& args, int index, int round = 0) {
    const ChainStage& stage = args.stages[index];
    const int block = round * gridDim.x + blockIdx.x - args.first_blocks[index];
    copy = small_quotient(block, stage.copy_blocks), first_tile = (block - copy * stage.copy_blocks) * stage.block_tiles;
  }

  DEVICE int tiles(const ChainStage& stage) const { return min(stage.block_tiles, stage.matrices[0].tiles() - first_tile); }
};

DEVICE int round_jobs(const ChainStage& stage) { return stage.block_tiles * stage.streams * stage.split; }
