// Rearranges weights from the file's layout into those that formats/format.cuh and formats/general/format.cuh describe.
#include "formats/general/all.cuh"
#include "product.cuh"

struct Packing {
  Matrix matrix;
  const uint8_t* source;  // starts at the first row of the first tile
  int first_tile;         // counted through the whole stack
  int row_bytes, columns;
};

// A warp for each chunk. Grid: tiles, runs of 4 chunks.
KERNEL(128, pack_matrix, Packing) {
  const Matrix& matrix = args.matrix;
  const int tile = args.first_tile + blockIdx.x, index = 4 * blockIdx.y + warp_id();
  if (index >= matrix.chunks) return;
  // The last tile of a matrix is filled up with its last row.
  const auto row = [&](int tile, int i) {
    return static_cast<size_t>(tile / matrix.tiles()) * matrix.rows + min(tile % matrix.tiles() * TILE_ROWS + i, matrix.rows - 1);
  };
  const auto source = [&](int i) { return args.source + (row(tile, i) - row(args.first_tile, 0)) * args.row_bytes; };
  const uint8_t* rows[2] = {source(lane_id() / 4), source(lane_id() / 4 + 8)};
  const auto from = [&](int slices) { return PackSource{{rows[0], rows[1]}, index * slices * SLICE_COLUMNS, args.columns}; };
  char* to = const_cast<char*>(matrix.chunk(0, tile, index));
  if (matrix.type < GENERAL_LAYOUT) with_stored_format(matrix.type, [&](auto format) { format.pack(from(format.SLICES), to); });
  else with_general_format(matrix.type, [&](auto format) { pack_general<decltype(format)>(from(format.SLICES), matrix.type - GENERAL_LAYOUT, to); });
}
