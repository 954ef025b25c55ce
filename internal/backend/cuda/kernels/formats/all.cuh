// The formats of the common layout, by type. Other types have only the one in general/.
#pragma once

#include "floats.cuh"
#include "q45_k.cuh"
#include "q6_k.cuh"
#include "q8_0.cuh"

// Calls body with a value of the format in which a type is packed.
template <class Body>
DEVICE void with_format(int type, Body body) {
  switch (type) {
    case TYPE_Q8_0: body(Q80{}); break;
    case TYPE_Q4_K: body(AffineK<4>{}); break;
    case TYPE_Q5_K: body(AffineK<5>{}); break;
    case TYPE_Q6_K: body(Q6K{}); break;
    default: body(Floats<TYPE_BF16>{});
  }
}

DEVICE int slices_of(int type) {
  int slices;
  with_format(type, [&](auto format) { slices = format.SLICES; });
  return slices;
}

// As with_format, for reading a type from its file.
template <class Body>
DEVICE void with_stored_format(int type, Body body) {
  if (type == TYPE_F32) body(Floats<TYPE_F32>{});
  else if (type == TYPE_F16) body(Floats<TYPE_F16>{});
  else with_format(type, body);
}
