// The small kernels between the products: those that make whole rows of activations, and those that route.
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
};

// Sums each token's experts, in the order of its slots.
KERNEL(256, combine_experts, Combination) {
  pdl_begin();
  write_row(args.sink, args.width, [&](int column) {
    float4 sum = {};
#pragma unroll 5
    for (int i = 0; i < args.slots; i++) {
      const size_t slot = static_cast<size_t>(blockIdx.x) * args.slots + i;
      const float4 weighted = widen(*reinterpret_cast<const uint2*>(args.results + slot * args.stride + column)) * args.weights[slot];
      if (args.experts[slot] != ELSEWHERE) sum = sum + weighted;
    }
    args.scatter.send(blockIdx.x, column, sum, 4);
    return sum;
  });
}

struct Routing {
  Router router;
  int* experts;    // [slot]
  float* weights;  // [slot]
  int tokens, slots;
};

// A warp for each token.
KERNEL(128, route, Routing) {
  pdl_begin();
  const int token = 4 * blockIdx.x + warp_id(), slot = token * args.slots + lane_id();
  if (token >= args.tokens) return;
  const Routed routed = choose_experts(args.router, token, args.router.used);
  if (lane_id() < args.slots) args.experts[slot] = routed.expert, args.weights[slot] = routed.weight;
}

struct Grouping {
  const int* experts;
  int* order;
  Group* groups;
  int slots, run, max_groups;  // slots of all tokens; the most slots in a group
};

// Calls visit(slot, expert) for this thread's share of the slots that are on this rank.
template <class Visit>
DEVICE void each_slot(const Grouping& args, Visit visit) {
  constexpr int LOADS = 9;  // in flight together
#pragma unroll 1
  for (int first = threadIdx.x; first < args.slots; first += LOADS * 1024) {
    int experts[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) experts[i] = first + 1024 * i < args.slots ? args.experts[first + 1024 * i] : ELSEWHERE;
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (experts[i] != ELSEWHERE) visit(first + 1024 * i, experts[i]);
  }
}

// One block sorts the slots by expert and cuts them into groups. Their order within an expert varies from run to
// run, which changes no result: tensor cores treat every token's column alike.
KERNEL(1024, group_slots, Grouping) {
  static_assert(MAX_EXPERTS < 1024, "a thread looks after each expert, the shared one included");
  __shared__ int counts[1024];
  counts[threadIdx.x] = 0;
  pdl_begin();
  __syncthreads();
  each_slot(args, [&](int, int expert) { atomicAdd(&counts[expert], 1); });
  for (int i = threadIdx.x; i < args.max_groups; i += blockDim.x) args.groups[i] = {};
  __syncthreads();
  const int expert = 1023 - threadIdx.x;  // The shared one's groups are the fullest, so they come first.
  const int count = counts[expert], groups = (count + args.run - 1) / args.run;
  const int first = sum_of_earlier_threads(count), first_group = sum_of_earlier_threads(groups);
  for (int i = 0; i < groups; i++)
    args.groups[first_group + i] = {expert, first + i * args.run, min(args.run, count - i * args.run)};
  counts[expert] = first;
  __syncthreads();
  each_slot(args, [&](int slot, int expert) { args.order[atomicAdd(&counts[expert], 1)] = slot; });
}

struct Clock {
  uint64_t* time;
};

// Notes when its predecessor ended, for profiles.
KERNEL(32, timestamp, Clock) {
  pdl_begin();
  *args.time = nanoseconds();
}
