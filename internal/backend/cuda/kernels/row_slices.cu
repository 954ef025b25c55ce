// Moves a prompt's rows between ranks that each work on a slice of them. A warp takes a row.
#include "peers.cuh"

EXPORT constexpr int MAX_ROW_ARRAYS = 18;

struct RowArray {
  const char* from;
  char* to;       // the same, for receive_slices
  int row_bytes;  // from one to the next
  int pieces;     // of 16 bytes, in a row
};

// A row of a message has that row of each array in turn.
struct RowSlices {
  RowArray arrays[MAX_ROW_ARRAYS];
  Outbox outbox;
  Inbox inbox;
  int pieces;  // of all arrays
  int rows, slice_rows, rank;
  // A rank that runs alone gets back its own slice as each of the others. Their rows are rotated by so many pieces for each
  // rank, so that the tokens differ, and choose different experts.
  int lone_rotation;
};

DEVICE int my_row() { return blockIdx.x * (COLLECTIVE_THREADS / 32) + warp_id(); }

// Calls store(array, index, place, load(array, index, place)) for each piece of a row, given its index in its array and its place in
// the message's row.
template <class Load, class Store>
DEVICE void move_row(const RowSlices& args, Load load, Store store) {
  constexpr int LOADS = 8;  // in flight together
  const RowArray* array = args.arrays;
#pragma unroll 1
  for (int start = 0; start < args.pieces; start += array->pieces, array++) {
#pragma unroll 1
    for (int first = lane_id(); first < array->pieces; first += 32 * LOADS) {
      uint4 pieces[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; i++)
        if (const int index = first + 32 * i; index < array->pieces) pieces[i] = load(*array, index, start + index);
#pragma unroll
      for (int i = 0; i < LOADS; i++)
        if (const int index = first + 32 * i; index < array->pieces) store(*array, index, start + index, pieces[i]);
    }
  }
}

DEVICE auto pieces_of(size_t row) {
  return [=](const RowArray& array, int index, int) { return reinterpret_cast<const uint4*>(array.from + row * array.row_bytes)[index]; };
}

// Sends each member its slice, starting with the next rank's.
KERNEL(COLLECTIVE_THREADS, scatter_rows, RowSlices) {
  const int row = (my_row() + (args.rank + 1) * args.slice_rows) % args.rows, member = small_quotient(row, args.slice_rows);
  uint4* to = reinterpret_cast<uint4*>(args.outbox.to[member]) + (row - member * args.slice_rows) * args.pieces;
  pdl_begin();
  if (my_row() < args.rows) move_row(args, pieces_of(row), [&](const RowArray&, int, int place, uint4 piece) { to[place] = piece; });
}

// Sends this rank's slice to a member. Grid: runs of rows, members.
KERNEL(COLLECTIVE_THREADS, broadcast_slice, RowSlices) {
  const int row = args.rank * args.slice_rows + my_row();
  uint4* to = reinterpret_cast<uint4*>(args.outbox.to[args.outbox.member(blockIdx.y)]) + my_row() * args.pieces;
  pdl_begin();
  if (my_row() < args.slice_rows && row < args.rows) move_row(args, pieces_of(row), [&](const RowArray&, int, int place, uint4 piece) { to[place] = piece; });
}

// Puts the other ranks' slices in their places. A kernel of its own has waited for them.
KERNEL(COLLECTIVE_THREADS, receive_slices, RowSlices) {
  const int row = my_row(), member = small_quotient(row, args.slice_rows), rotation = (member + 1) * args.lone_rotation;
  const uint4* from = args.inbox.from<uint4>(member) + (row - member * args.slice_rows) * args.pieces;
  pdl_begin();
  if (row >= args.rows || member == args.rank) return;
  move_row(args, [&](const RowArray&, int, int place) { return from[place]; }, [&](const RowArray& array, int index, int, uint4 piece) {
    const int turned = index + rotation - small_quotient(index + rotation, array.pieces) * array.pieces;
    reinterpret_cast<uint4*>(array.to + static_cast<size_t>(row) * array.row_bytes)[turned] = piece;
  });
}
