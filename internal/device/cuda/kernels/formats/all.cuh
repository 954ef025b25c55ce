// The formats of the common layout, by ggml's type id. Other types have only the one in general/.
#pragma once

#include "floats.cuh"
#include "q45_k.cuh"
#include "q6_k.cuh"
#include "q8_0.cuh"

// Calls body with a value of the type's format.
template <class Body>
DEVICE void with_format(int type, Body body) {
  switch (type) {
    case 0: body(Float32{}); break;
    case 1: body(Float16<false>{}); break;
    case 8: body(Q80{}); break;
    case 12: body(AffineK<4>{}); break;
    case 13: body(AffineK<5>{}); break;
    case 14: body(Q6K{}); break;
    case 30: body(Float16<true>{}); break;
  }
}
