// The small kernels between the products, which make whole rows of activations.
#include "formats/general/all.cuh"
#include "product.cuh"

// Kernels that make rows have a grid of rows by runs of 1,024 columns, and four columns for each thread.
DEVICE int my_column() { return 4 * (blockIdx.y * blockDim.x + threadIdx.x); }

template <class Values>
DEVICE void write_row(const Sink& sink, int width, Values values) {
  const int column = my_column();
  const Sink::Operands operands = sink.operands(blockIdx.x, column, width - column);
  sink.write(blockIdx.x, column, column < width ? values(column) : float4{}, width - column, operands);
}

struct Embedding {
  const Token* tokens;
  const int* sampled;
  const uint8_t* table;  // as in the file
  Sink sink;
  int type, row_bytes, width;
  int first, count;      // the tokens that the table holds
};

KERNEL(256, embed, Embedding) {
  pdl_begin();
  const int id = args.tokens[blockIdx.x].id, index = (id < 0 ? args.sampled[~id] : id) - args.first;
  const uint8_t* row = args.table + static_cast<size_t>(index) * args.row_bytes;
  write_row(args.sink, args.width, [&](int column) {
    if (index < 0 || index >= args.count) return float4{};
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; i++) v[i] = stored_value(args.type, row, min(column + i, args.width - 1));
    return float4{v[0], v[1], v[2], v[3]};
  });
}

struct RowCopy {
  const float* values;  // the source, or null if it is `staged`
  const bf16* staged;
  const int* rows;      // the source of each row; null for the same one
  Sink sink;
  int stride, width;
};

KERNEL(256, copy_rows, RowCopy) {
  pdl_begin();
  const size_t row = static_cast<size_t>(args.rows ? args.rows[blockIdx.x] : blockIdx.x) * args.stride;
  write_row(args.sink, args.width, [&](int column) {
    return args.values ? *reinterpret_cast<const float4*>(args.values + row + column)
                       : widen(*reinterpret_cast<const uint2*>(args.staged + row + column));
  });
}

struct HeadGating {
  const bf16* attended;
  const float* queries;  // each head's is followed by its gate
  Sink sink;
  int attended_stride, query_stride, size, width;
};

KERNEL(256, gate_heads, HeadGating) {
  pdl_begin();
  write_row(args.sink, args.width, [&](int column) {
    const float* gates = args.queries + static_cast<size_t>(blockIdx.x) * args.query_stride + (small_quotient(column, args.size) + 1) * args.size;
    return widen(*reinterpret_cast<const uint2*>(args.attended + static_cast<size_t>(blockIdx.x) * args.attended_stride + column)) * sigmoid(*reinterpret_cast<const float4*>(gates + column));
  });
}

struct Combination {
  const bf16* results;   // [slot][stride]
  const int* experts;    // [slot]
  const float* weights;  // [slot]
  Sink sink;
  int stride, width, slots;
  Scatter scatter;
  PolledSum sum;
};

// Sums each token's experts, in the order of its slots. Grid: runs of 1,024 columns, tokens. Ranks start with different tokens, so
// that they do not all scatter to one. The results are read as a stream, which leaves the sums in L2 for the next kernel.
KERNEL(256, combine_experts, Combination) {
  const int row = (blockIdx.y + (args.scatter.outbox.own + 1) * args.scatter.rows) % gridDim.y, column = 4 * (blockIdx.x * 256 + threadIdx.x);
  const bool polled = args.sum.outbox.members > 0 && column < args.width;
  if (args.sum.outbox.members == 0) pdl_launch_dependents();
  pdl_wait();
  pdl_launch_dependents();
  const uint32_t round = polled ? args.sum.round(row, column) : 0;
  const Sink::Operands operands = args.sink.operands(row, column, args.width - column);
  float4 sum = {};
#pragma unroll 9
  for (int i = 0; i < (column < args.width ? args.slots : 0); i++) {
    const size_t slot = static_cast<size_t>(row) * args.slots + i;
    const float4 weighted = widen(__ldcs(reinterpret_cast<const uint2*>(args.results + slot * args.stride + column))) * args.weights[slot];
    if (args.experts[slot] != ELSEWHERE) sum = sum + weighted;
  }
  if (polled) args.sum.send(row, column, round, narrow(sum));
  args.scatter.send(row, column, sum, args.width - column);
  args.sink.write(row, column, sum, args.width - column, operands);
}

struct Clock {
  uint64_t* time;
};

// Notes when its predecessor ended, for profiles.
KERNEL(32, timestamp, Clock) {
  pdl_begin();
  *args.time = nanoseconds();
}
