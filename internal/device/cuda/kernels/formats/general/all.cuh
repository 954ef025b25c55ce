// The general formats by type id. A new one is a struct as format.cuh describes, and a line here.
#pragma once

#include "../all.cuh"
#include "floats.cuh"
#include "k.cuh"
#include "signed_grid.cuh"
#include "small.cuh"
#include "ternary.cuh"

// Added to the type of a matrix in the general layout.
constexpr int GENERAL = 128;

// Calls body with a value of the type's format, if only the general layout holds it, and otherwise `otherwise`.
template <class Body, class Otherwise>
DEVICE void with_rare_format(int type, Body body, Otherwise otherwise) {
  switch (type) {
    case 2: body(Small<Linear<4>, false>{}); break;
    case 3: body(Small<Linear<4>, true>{}); break;
    case 6: body(Small<Linear<5>, false>{}); break;
    case 7: body(Small<Linear<5>, true>{}); break;
    case 10: body(Grouped<Q2KFile>{}); break;
    case 11: body(Grouped<Q3KFile>{}); break;
    case 16: body(SignedGrid<IQ2XXSFile>{}); break;
    case 17: body(SignedGrid<IQ2XSFile>{}); break;
    case 18: body(SignedGrid<IQ3XXSFile>{}); break;
    case 19: body(ShiftedTernary<IQ1SFile>{}); break;
    case 20: body(Small<IQ4Levels, false>{}); break;
    case 21: body(SignedGrid<IQ3SFile>{}); break;
    case 22: body(SignedGrid<IQ2SFile>{}); break;
    case 23: body(Grouped<IQ4XSFile>{}); break;
    case 29: body(ShiftedTernary<IQ1MFile>{}); break;
    case 34: body(TQ1{}); break;
    case 39: body(MXFP4{}); break;
    case 40: body(NVFP4<false>{}); break;
    case 88: body(FP8{}); break;
    case 89: body(NVFP4<true>{}); break;
    default: otherwise();
  }
}

// Calls body with a value of the format of a matrix in the general layout.
template <class Body>
DEVICE void with_general_format(int type, Body body) {
  with_rare_format(type - GENERAL, body, [&] {
    switch (type - GENERAL) {
      case 8: body(Small<Linear<8>, false>{}); break;
      case 12: body(Grouped<Q45KFile<4>>{}); break;
      case 13: body(Grouped<Q45KFile<5>>{}); break;
      case 14: body(Grouped<Q6KFile>{}); break;
      default: body(Plain{});
    }
  });
}

// One weight of any type, from a row as the file has it.
static __device__ __noinline__ float stored_value(int type, const uint8_t* row, int column) {
  float value;
  with_rare_format(type, [&](auto format) { value = format.value(place_of<decltype(format)>(row, column)); },
                   [&] { with_format(type, [&](auto format) { value = format.value(row, column); }); });
  return value;
}

// A range of GRIDS.
struct GridRange {
  int first, words;
};

DEVICE GridRange grid_range(int type) {
  switch (type - GENERAL) {
    case 16: return {GRID_IQ2_XXS, 256};
    case 17: return {GRID_IQ2_XS, 512};
    case 18: return {GRID_IQ3_XXS, 256};
    case 19: case 29: return {GRID_IQ1_S, 2048};
    case 21: return {GRID_IQ3_S, 512};
    case 22: return {GRID_IQ2_S, 1024};
    default: return {-1, 0};
  }
}
