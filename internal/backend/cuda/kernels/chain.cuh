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
  RANKS_SUM,  // Blocks do the work of polling_all_reduce.
};

struct ChainStage {
  Matrix matrices[2];
  Source in;
  Sink sink;
  // Where later stages poll for the sink's `staged` and `squares`, or null. ROUTING reads them.
  uint32_t *mail, *mail_squares;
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
  int flight_bytes;  // the most that a block has asked memory for
  int sum_count;
  int prefetches;
  int routing_stage;
  char* spent_mail;  // the last chain's, to be cleared
  Router router;
  Polling sums[CHAIN_SUMS];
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
  SplitBarrier routed, sums_read;  // The second has a phase for each product.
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

// The hardware barriers. They are the workers', whom the finishing warp joins at the second.
constexpr int STAGED = 1, MULTIPLIED = 2, SUM_RECEIVED = 3;

DEVICE void post(uint32_t* to, uint32_t word) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory"); }
DEVICE void post(uint32_t* to, uint2 words) { asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(words.x), "r"(words.y) : "memory"); }

// A float as mail, where zero becomes minus zero.
DEVICE uint32_t as_mail(float value) { return __float_as_uint(value) ? __float_as_uint(value) : 0x80000000; }

// As Sink::write for the token, which the mail precedes.
DEVICE void deliver(const ChainStage& stage, int column, float4 v, int valid, const Sink::Operands& o) {
  if (stage.mail && valid > 0) post(stage.mail + column / 2, never_zero(narrow((v + o.old) * o.weights)));
  const float squares = warp_sum<4>(sum_of_squares(v + o.old));
  if (stage.mail_squares && valid > 0 && lane_id() % 4 == 0) post(stage.mail_squares + column / 16, as_mail(squares));
  stage.sink.write(0, column, v, valid, o);
}
