// The general formats by type. A new one is a struct as format.cuh describes, and a line here.
#pragma once

#include "../all.cuh"
#include "floats.cuh"
#include "k.cuh"
#include "signed_grid.cuh"
#include "small.cuh"
#include "ternary.cuh"

// Added to the type of a matrix in the general layout.
EXPORT constexpr int GENERAL_LAYOUT = 128;

// Calls body with a value of the type's format, if only the general layout holds it, and otherwise `otherwise`.
template <class Body, class Otherwise>
DEVICE void with_rare_format(int type, Body body, Otherwise otherwise) {
  switch (type) {
    case TYPE_Q4_0: body(Small<Linear<4>, false>{}); break;
    case TYPE_Q4_1: body(Small<Linear<4>, true>{}); break;
    case TYPE_Q5_0: body(Small<Linear<5>, false>{}); break;
    case TYPE_Q5_1: body(Small<Linear<5>, true>{}); break;
    case TYPE_Q2_K: body(Grouped<Q2KFile>{}); break;
    case TYPE_Q3_K: body(Grouped<Q3KFile>{}); break;
    case TYPE_IQ2_XXS: body(SignedGrid<IQ2XXSFile>{}); break;
    case TYPE_IQ2_XS: body(SignedGrid<IQ2XSFile>{}); break;
    case TYPE_IQ3_XXS: body(SignedGrid<IQ3XXSFile>{}); break;
    case TYPE_IQ1_S: body(ShiftedTernary<IQ1SFile>{}); break;
    case TYPE_IQ4_NL: body(Small<IQ4Levels, false>{}); break;
    case TYPE_IQ3_S: body(SignedGrid<IQ3SFile>{}); break;
    case TYPE_IQ2_S: body(SignedGrid<IQ2SFile>{}); break;
    case TYPE_IQ4_XS: body(Grouped<IQ4XSFile>{}); break;
    case TYPE_IQ1_M: body(ShiftedTernary<IQ1MFile>{}); break;
    case TYPE_TQ1_0: body(TQ1{}); break;
    case TYPE_MXFP4: body(MXFP4{}); break;
    case TYPE_NVFP4: body(NVFP4<false>{}); break;
    case TYPE_FP8: body(FP8{}); break;
    case TYPE_SCALED_NVFP4: body(NVFP4<true>{}); break;
    default: otherwise();
  }
}

// Calls body with a value of the format of a matrix in the general layout.
template <class Body>
DEVICE void with_general_format(int type, Body body) {
  with_rare_format(type - GENERAL_LAYOUT, body, [&] {
    switch (type - GENERAL_LAYOUT) {
      case TYPE_Q8_0: body(Small<Linear<8>, false>{}); break;
      case TYPE_Q4_K: body(Grouped<Q45KFile<4>>{}); break;
      case TYPE_Q5_K: body(Grouped<Q45KFile<5>>{}); break;
      case TYPE_Q6_K: body(Grouped<Q6KFile>{}); break;
      default: body(Plain{});
    }
  });
}

// One weight of any type, from a row as the file has it.
static __device__ __noinline__ float stored_value(int type, const uint8_t* row, int column) {
  float value;
  with_rare_format(type, [&](auto format) { value = format.value(place_of<decltype(format)>(row, column)); },
                   [&] { with_stored_format(type, [&](auto format) { value = format.value(row, column); }); });
  return value;
}

// A range of GRIDS.
struct GridRange {
  int first, words;
};

DEVICE GridRange grid_range(int type) {
  switch (type - GENERAL_LAYOUT) {
    case TYPE_IQ2_XXS: return {GRID_IQ2_XXS, 256};
    case TYPE_IQ2_XS: return {GRID_IQ2_XS, 512};
    case TYPE_IQ3_XXS: return {GRID_IQ3_XXS, 256};
    case TYPE_IQ1_S: case TYPE_IQ1_M: return {GRID_IQ1_S, 2048};
    case TYPE_IQ3_S: return {GRID_IQ3_S, 512};
    case TYPE_IQ2_S: return {GRID_IQ2_S, 1024};
    default: return {-1, 0};
  }
}
