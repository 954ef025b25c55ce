// The norms on the way from one step's hidden rows to the draft stage of the next.
#include "activations.cuh"

struct NormalisedPart {
  const float *values, *weights;
  const int* rows;  // the source of each row; null for the same one
  int stride;
  float epsilon;
};

struct Normalisation {
  NormalisedPart parts[2];
  Sink sink;
  int width;       // of a part; a multiple of 16
  int first, end;  // the columns that are written, of both parts
};

// Sets rows to normalised parts, side by side. Grid: rows, parts.
KERNEL(1024, normalise_rows, Normalisation) {
  pdl_begin();
  const NormalisedPart& part = args.parts[blockIdx.y];
  const float* row = part.values + static_cast<size_t>(part.rows ? part.rows[blockIdx.x] : blockIdx.x) * part.stride;
  const auto four = [&](const float* from, int column) { return column < args.width ? *reinterpret_cast<const float4*>(from + column) : float4{}; };
  float squares = 0;
  for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) squares += sum_of_squares(four(row, column));
  const float scale = rsqrtf(block_sum(squares) / args.width + part.epsilon);
  for (int first = 0; first < args.width; first += 4 * blockDim.x) {
    const int column = first + 4 * threadIdx.x, joined = blockIdx.y * args.width + column, to = joined - args.first;
    const int valid = to < 0 ? 0 : min(args.width - column, args.end - joined);
    const float4 x = four(row, column) * scale, w = four(part.weights, column);
    args.sink.write(blockIdx.x, to, {x.x * w.x, x.y * w.y, x.z * w.z, x.w * w.w}, valid, args.sink.operands(blockIdx.x, to, valid));
  }
}
