// All-reduce and all-gather across ranks.
//
// An all-reduce takes parts in bfloat16, adds them in float32 in rank order, and rounds the sum to bfloat16, whichever
// kernels do it, so every way gives the same bits. Its last kernel also applies the residual and the next norm.
#include "polling.cuh"

struct Wait {
  Barrier barrier;
};

// A barrier alone, for where many waiting blocks would be slow, or would starve a rank that shares the GPU.
KERNEL(32, wait_for_ranks, Wait) {
  pdl_begin();
  args.barrier.pass();
}

DEVICE int my_column() { return 4 * (blockIdx.y * COLLECTIVE_THREADS + threadIdx.x); }

// Grid: rows, runs of 1,024 columns; at most POLLING_BLOCKS. A warp waits only for the same warp of the other ranks.
KERNEL(COLLECTIVE_THREADS, polling_all_reduce, Polling) {
  const int row = blockIdx.x, column = my_column();
  const bool there = column < args.width;
  pdl_launch_dependents();
  if (args.sink.norm && there) prefetch_l2(args.sink.norm + column);
  if (args.sent) __threadfence();  // L1 may hold the residual as it was before the last sum.
  else pdl_wait();
  const uint32_t round = args.sum.round(row, column);
  const uint2 mine = there && !args.sent ? *reinterpret_cast<const uint2*>(args.part + static_cast<size_t>(row) * args.stride + column) : uint2{};
  const Sink::Operands operands = args.sink.operands(row, column, args.width - column);
  if (there && !args.sent) args.sum.send(row, column, round, mine);
  args.sink.write(row, column, receive_sum(args, row, column, round), args.width - column, operands);
  if (lane_id() == 0 && there) args.sum.round(row, column) = round + 1;
}

DEVICE uint4 piece_of(const Sending& args, int index, int first_piece) {
  const int row = index / args.pieces, piece = first_piece + index - row * args.pieces;
  return piece < args.width ? reinterpret_cast<const uint4*>(args.rows + static_cast<size_t>(row) * args.row_bytes)[piece] : uint4{};
}

// Sends whole rows to every member. Grid: runs of pieces.
KERNEL(COLLECTIVE_THREADS, broadcast_rows, Sending) {
  const int index = blockIdx.x * COLLECTIVE_THREADS + threadIdx.x;
  pdl_begin();
  if (index < args.count * args.pieces) args.outbox.broadcast(index, piece_of(args, index, 0));
}

EXPORT constexpr int BESIDE_THREADS = 128, BESIDE_PIECES = 3;  // the second for each thread

// As broadcast_rows for rows that follow each other, but in so few threads and registers that it can run beside the last kernel. That must
// have waited for the rows before it lets this start. Grid: runs of pieces.
KERNEL_WITHIN(32, broadcast_beside, Sending) {
  const int count = args.count * args.pieces, first = blockIdx.x * BESIDE_THREADS * BESIDE_PIECES + threadIdx.x;
  pdl_launch_dependents();
  uint4 pieces[BESIDE_PIECES];
#pragma unroll
  for (int i = 0; i < BESIDE_PIECES; i++) pieces[i] = __ldcg(reinterpret_cast<const uint4*>(args.rows) + min(first + i * BESIDE_THREADS, count - 1));
#pragma unroll 1
  for (int member = 0; member < args.outbox.members; member++) {
#pragma unroll
    for (int i = 0; i < BESIDE_PIECES; i++)
      if (first + i * BESIDE_THREADS < count) reinterpret_cast<uint4*>(args.outbox.to[member])[first + i * BESIDE_THREADS] = pieces[i];
  }
  if (blockIdx.x == gridDim.x - 1) pdl_wait();
}

// Sends each member its slice of the columns. Grid: members, runs of pieces.
KERNEL(COLLECTIVE_THREADS, scatter_columns, Sending) {
  const int index = blockIdx.y * COLLECTIVE_THREADS + threadIdx.x, member = args.outbox.member(blockIdx.x);
  pdl_begin();
  if (index < args.count * args.pieces) reinterpret_cast<uint4*>(args.outbox.to[member])[index] = piece_of(args, index, member * args.pieces);
}

struct Reduction {
  Inbox parts;
  Outbox sums;
  int count;  // pieces
};

// The middle of a two-shot all-reduce: adds the parts of this rank's slice, and sends all ranks the sums. Grid: runs of pieces.
KERNEL(COLLECTIVE_THREADS, reduce_slice, Reduction) {
  const int index = blockIdx.x * COLLECTIVE_THREADS + threadIdx.x;
  pdl_begin();
  args.parts.barrier.pass();
  if (index >= args.count) return;
  float4 low = {}, high = {};
#pragma unroll 8
  for (int rank = 0; rank < args.sums.members; rank++) {
    const uint4 part = args.parts.from<uint4>(rank)[index];
    low = low + widen({part.x, part.y}), high = high + widen({part.z, part.w});
  }
  const uint2 first = narrow(low), second = narrow(high);
  args.sums.broadcast(index, uint4{first.x, first.y, second.x, second.y});
}

struct Summing {
  Inbox inbox;
  Sink sink;
  int width;
  int columns;  // in a row of a message
  int parts;    // to add: 1 if each rank has sent a slice of the sum, and all if each has sent its part of these rows
  int unrounded;  // No other rank gets these rows' sums, and their bits need not be those of an all-reduce.
};

// The end of an all-reduce. Grid: rows, runs of 1,024 columns.
KERNEL_FITTING(6, COLLECTIVE_THREADS, finish_all_reduce, Summing) {
  const int row = blockIdx.x, column = my_column(), slice = small_quotient(column, args.columns);
  pdl_launch_dependents();
  if (args.sink.norm && column < args.width) prefetch_l2(args.sink.norm + column);
  pdl_wait();
  const Sink::Operands operands = args.sink.operands(row, column, args.width - column);
  args.inbox.barrier.pass();
  float4 sum = {};
  const uint2* part = args.inbox.from<uint2>(slice) + (static_cast<size_t>(row) * args.columns + column - slice * args.columns) / 4;
#pragma unroll 8
  for (int i = 0; i < (column < args.width ? args.parts : 0); i++) sum = sum + widen(__ldcs(part + i * (args.inbox.slot_bytes / sizeof(uint2))));
  args.sink.write(row, column, args.unrounded ? sum : widen(narrow(sum)), args.width - column, operands);
}

struct Gathering {
  Inbox inbox;
  float* values;
  int stride;
  int columns;                // in a row of a message
  int starts[MAX_RANKS + 1];  // each rank's first column among the values
};

// The end of an all-gather of float32. Grid: rows, runs of 1,024 columns, ranks.
KERNEL(COLLECTIVE_THREADS, finish_all_gather, Gathering) {
  const int row = blockIdx.x, rank = blockIdx.z, width = args.starts[rank + 1] - args.starts[rank];
  pdl_begin();
  args.inbox.barrier.pass();
  const float* from = args.inbox.from<float>(rank) + static_cast<size_t>(row) * args.columns;
  float* to = args.values + static_cast<size_t>(row) * args.stride + args.starts[rank];
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (const int column = (4 * blockIdx.y + i) * COLLECTIVE_THREADS + threadIdx.x; column < width) to[column] = from[column];
}
