// What operations keep for each sequence: see program.SlotLayout.
//
// Only one operation of a step touches a region of a slot, so its first kernel may read that before pdl_wait.
#pragma once

#include "activations.cuh"

// A sequence's tokens in the step. The list is padded with empty ones.
struct Run {
  int token;  // the first
  int position, end;
  int slot;
  // The slot's recurrent state is as of base, and must be left as of settled. Chunks or a scan take it from base to stepped.
  int base, settled, stepped;
  int first_chunk;

  DEVICE size_t row(int at) const { return token + at - position; }
};

struct SlotRegion {
  int offset;  // in floats
  int rows, width;
};

struct Slots {
  const Run* runs;
  float* data;
  uint64_t size;  // of one, in floats

  // A head's row in a ring, or its recurrent state.
  DEVICE float* row(const Run& run, const SlotRegion& region, int head, int position) const {
    return data + run.slot * size + region.offset + static_cast<size_t>(head * region.rows + position % region.rows) * region.width;
  }
};
