// The plain product of up to a few hundred tokens. gemv would unpack each weight again for every 8 tokens,
// and gemm has too few blocks. Here each block has a part of the columns, and a second kernel adds the parts.
// A block that has all the columns can write the results itself.
#define WEIGHTS_ARE_READ_ONCE
#include "thin.cuh"

EXPORT constexpr int FEW_ROWS = 4 * TILE_ROWS;  // of the four warps that multiply together

// The matrices' rows follow each other, each padded to FEW_ROWS. A segment's first_block counts in that unit.
struct PartialProduct {
  Product product;
  float* partials;  // [part][token][row]
  int rows, part_columns;
  int stride;       // of the partials
  int finishes;     // There is one part, and the partials are the sink's values.

  // A deterministic product has the parts of gemv.
  DEVICE int first_column(int part) const {
    const int columns = product.segments[0].columns;
    return product.deterministic && !finishes ? small_quotient(columns / CHUNK_COLUMNS * part, product.split) * CHUNK_COLUMNS : min(part * part_columns, columns);
  }
};

DEVICE int padded_rows(const Segment& segment) { return (segment.rows() + FEW_ROWS - 1) / FEW_ROWS * FEW_ROWS; }

// A warp's tile, from the block's first column on.
struct TilePart {
  const char* weights;
  int type, chunk_bytes;

  DEVICE TilePart(const PartialProduct& args, int first_row, int first_column) {
    const int index = args.product.segment_at(first_row / FEW_ROWS);
    const Segment& segment = args.product.segments[index];
    const int row = first_row - args.product.first_blocks[index] * FEW_ROWS, up = row >= padded_rows(segment);
    const Matrix& matrix = segment.matrices[up];
    int chunk_columns;
    with_format(type = matrix.type, [&](auto format) { chunk_columns = format.SLICES * SLICE_COLUMNS; });
    weights = matrix.chunk(0, min((row - up * padded_rows(segment)) / TILE_ROWS, matrix.tiles() - 1), small_quotient(first_column, chunk_columns));
    chunk_bytes = matrix.chunk_bytes;
  }
};

// Grid: blocks that share the rows, parts, runs of tokens.
KERNEL(32 * FEW_RESIDENT_WARPS, gemm_few, PartialProduct) {
  extern __shared__ __align__(1024) char stages[];
  __shared__ __align__(8) float scales[FEW_TOKENS];
  constexpr int STAGE_BYTES = 128 * FEW_TOKENS;
  pdl_launch_dependents();
  const Product& product = args.product;
  const int first_column = args.first_column(blockIdx.y), first_token = blockIdx.z * FEW_TOKENS, tokens = min(product.tokens - first_token, FEW_TOKENS);
  const int slices = (args.first_column(blockIdx.y + 1) - first_column + SLICE_COLUMNS - 1) / SLICE_COLUMNS;
  const int step = gridDim.x * blockDim.x / 32 * TILE_ROWS;
  const auto prefetch = [&](int row) {
    if (row >= args.rows) return;
    const TilePart part(args, row, first_column);
    prefetch_range(part.weights, part.chunk_bytes);
  };
  int row = (warp_id() / 4 * gridDim.x + blockIdx.x) * FEW_ROWS + warp_id() % 4 * TILE_ROWS;
  prefetch(row);
  pdl_wait();
  if (threadIdx.x < 4 * FEW_TOKENS) {
    const float scale = args.finishes ? product.in.scale(first_token + min(threadIdx.x / 4, tokens - 1)) : 1;
    if (threadIdx.x % 4 == 0) scales[threadIdx.x / 4] = scale;
  }
  stage_activations(shared_address(stages), STAGE_BYTES, tokens, slices, [&](int token) { return product.in.staged + static_cast<size_t>(first_token + token) * product.in.stride + first_column; });
#pragma unroll 1
  for (; row < args.rows; row += step) {
    const TilePart part(args, row, first_column);
    float sums[FEW_TOKENS / 2] = {};
    with_format(part.type, [&](auto format) {
      ChunkStream<decltype(format)> stream(part.weights);
      prefetch(row + step);
      stream.multiply(sums, part.weights, nullptr, shared_address(stages), STAGE_BYTES, slices, tokens);
    });
    float* to = args.partials + (blockIdx.y * product.tokens + first_token + 2 * (lane_id() % 4)) * args.stride + row + lane_id() / 4;
#pragma unroll
    for (int i = 0; i < FEW_TOKENS / 2; i++)
      if (const int token = 8 * (i / 4) + i % 2; token + 2 * (lane_id() % 4) < tokens) to[token * args.stride + 8 * (i / 2 % 2)] = sums[i] * scales[token + 2 * (lane_id() % 4)];
  }
}

// Grid: tokens, runs of 512 results, segments.
KERNEL(128, add_partial_products, PartialProduct) {
  const Product& product = args.product;
  if (product.sum.outbox.members == 0) pdl_launch_dependents();
  const Segment& segment = product.segments[blockIdx.z];
  const int token = blockIdx.x, column = 4 * (blockIdx.y * 128 + threadIdx.x), valid = segment.rows() - column;
  const float* first = args.partials + token * args.stride + product.first_blocks[blockIdx.z] * FEW_ROWS + column;
  if (segment.sink.norm && valid > 0) prefetch_l2(segment.sink.norm + column);
  pdl_wait();
  pdl_launch_dependents();
  if (valid + 4 * lane_id() <= 0) return;
  const bool polled = product.sum.outbox.members > 0 && valid > 0;
  const uint32_t round = polled ? product.sum.round(token, column) : 0;
  const auto total = [&](const float* from) {
    constexpr int LOADS = 8;  // in flight together
    float4 sum = {};
#pragma unroll 1
    for (int part = 0; part < product.split; part += LOADS) {
      float4 loaded[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; i++) loaded[i] = part + i < product.split && valid > 0 ? *reinterpret_cast<const float4*>(from + (part + i) * product.tokens * args.stride) : float4{};
#pragma unroll
      for (int i = 0; i < LOADS; i++) sum = sum + loaded[i];
    }
    return sum;
  };
  const Sink::Operands operands = segment.sink.operands(token, column, valid);
  const float4 sum = total(first), up = product.gated ? total(first + padded_rows(segment)) : float4{};
  const float scale = product.in.scale<32>(token);
  const float4 results = product.gated ? gate(sum * scale, up * scale, segment.clamp) : sum * scale;
  if (polled) product.sum.send(token, column, round, narrow(results));
  segment.sink.write(token, column, results, valid, operands);
}
