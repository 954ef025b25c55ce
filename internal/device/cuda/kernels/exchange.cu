// Sums and gathers across ranks, fused with the residual and the next norm.
//
// Through peer memory, each block writes its columns into every rank's inbox, raises a flag there, waits for the
// others' flags, and reads its own inbox in rank order. Without peers the parts have landed already, by NCCL, or the
// rank is alone.
#include "activations.cuh"

constexpr int MAX_RANKS = 16, MAX_BLOCKS = 32, THREADS = 256;
constexpr int ROUND = 4;  // runs of 1,024 columns that a block sends between two flags

// What the other ranks write to. Rounds alternate between two halves: a rank can start round n+2 only after it has
// every flag of round n+1, and each rank raised that one after reading round n.
struct Inbox {
  float4 runs[2][MAX_BLOCKS][MAX_RANKS][ROUND][THREADS];
  uint32_t flags[MAX_BLOCKS][32];  // by sender: its latest round
};

// What only this rank uses.
struct Ledger {
  uint32_t rounds[MAX_BLOCKS];
  int broken;  // a wait has timed out, so later ones need not
};

struct Exchange {
  Inbox* inboxes[MAX_RANKS];  // null without peers
  Ledger* ledger;
  int* missing;               // in host memory: 1 plus the rank that a wait timed out on
  uint64_t patience;          // nanoseconds
  const float* part;          // null for zeros. Without peers, `ranks` parts of `rows` rows each.
  Sink sink;
  int starts[MAX_RANKS + 1];  // of a gather: each rank's first column in the sink
  int gather, rank, ranks;
  int rows, stride, width;    // the width is the widest rank's
};

DEVICE void await_rank(const Exchange& args, int rank, uint32_t round) {
  const uint32_t* flag = &args.inboxes[args.rank]->flags[blockIdx.x][rank];
  for (const uint64_t start = nanoseconds();;) {
    uint32_t seen;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
    if (static_cast<int32_t>(seen - round) >= 0 || *static_cast<volatile int*>(&args.ledger->broken)) return;
    if (nanoseconds() - start > args.patience) {
      args.ledger->broken = 1, *args.missing = 1 + rank;
      return;
    }
  }
}

// Writes four columns of the result, given each rank's part of them.
template <class Part>
DEVICE void deliver(const Exchange& args, int row, int column, Part part) {
  if (!args.gather) {
    const Sink::Operands operands = args.sink.operands(row, column, args.width - column);
    float4 sum = {};
#pragma unroll 4
    for (int rank = 0; rank < (column < args.width ? args.ranks : 0); rank++) sum = sum + part(rank);
    args.sink.write(row, column, sum, args.width - column, operands);
    return;
  }
  for (int rank = 0; rank < args.ranks; rank++) {
    const int left = args.starts[rank + 1] - args.starts[rank] - column;
    if (left <= 0) continue;
    const float4 v = part(rank);
    const float values[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (i < left) args.sink.values[static_cast<size_t>(row) * args.sink.stride + args.starts[rank] + column + i] = values[i];
  }
}

DEVICE float4 own_part(const Exchange& args, size_t row, int column) {
  return args.part && column < args.width ? *reinterpret_cast<const float4*>(args.part + row * args.stride + column) : float4{};
}

// Grid: rows, runs of 1,024 columns.
KERNEL(THREADS, join_parts, Exchange) {
  const int column = 4 * (blockIdx.y * THREADS + threadIdx.x);
  admit_successor();
  if (args.sink.norm && column < args.width) prefetch_l1(args.sink.norm + column);
  await_inputs();
  deliver(args, blockIdx.x, column, [&](int rank) { return own_part(args, static_cast<size_t>(rank) * args.rows + blockIdx.x, column); });
}

// Grid: up to MAX_BLOCKS, the same on every rank.
KERNEL(THREADS, exchange_parts, Exchange) {
  begin();
  const int row_runs = (args.width + 4 * THREADS - 1) / (4 * THREADS), runs = args.rows * row_runs;
  uint32_t round = args.ledger->rounds[blockIdx.x];
  for (int first = blockIdx.x; first < runs; first += ROUND * gridDim.x) {
    round++;
    const auto each_run = [&](auto visit) {
      for (int i = 0, run = first; i < ROUND && run < runs; i++, run += gridDim.x) visit(i, run / row_runs, 4 * (run % row_runs * THREADS + threadIdx.x));
    };
    const auto place = [&](int to, int from, int i) { return &args.inboxes[to]->runs[round % 2][blockIdx.x][from][i][threadIdx.x]; };
    each_run([&](int i, int row, int column) {
      const float4 v = own_part(args, row, column);
      // Each rank starts with another receiver, so that they do not all write to one link at once.
      for (int n = 1; n <= args.ranks && column < args.width; n++) *place((args.rank + n) % args.ranks, args.rank, i) = v;
    });
    __syncthreads();
    if (threadIdx.x < args.ranks) {
      asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&args.inboxes[threadIdx.x]->flags[blockIdx.x][args.rank]), "r"(round) : "memory");
      await_rank(args, threadIdx.x, round);
    }
    __syncthreads();
    each_run([&](int i, int row, int column) { deliver(args, row, column, [&](int rank) { return __ldcv(place(args.rank, rank, i)); }); });
  }
  if (threadIdx.x == 0) args.ledger->rounds[blockIdx.x] = round;
}
