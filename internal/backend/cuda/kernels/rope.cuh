// Rotary position embedding.
#pragma once

#include "hardware.cuh"

// How one column of a rotated row follows from the row as it was.
struct Rotation {
  int column, partner;
  float own, other;

  DEVICE float of(float value, float partners) const { return value * own + partners * other; }
};

struct Rope {
  const double* turns;  // for each position, by pair
  int pairs, half_split;
  float gain;

  DEVICE int first(int pair) const { return half_split ? pair : 2 * pair; }
  DEVICE int second(int pair) const { return half_split ? pair + pairs : 2 * pair + 1; }

  // Cosine and sine. Whole turns are removed in float64: float32 is 0.01 radians off at 200,000 positions.
  DEVICE float2 angle(int pair, int position) const {
    const double total = turns[pair] * position;
    float2 a;
    sincospif(2 * static_cast<float>(total - rint(total)), &a.y, &a.x);
    return {a.x * gain, a.y * gain};
  }

  DEVICE Rotation rotation(int column, int position) const {
    if (column >= 2 * pairs) return {column, column, 1, 0};
    const int pair = half_split ? column % pairs : column / 2;
    const float2 a = angle(pair, position);
    if (column == first(pair)) return {column, second(pair), a.x, -a.y};
    return {column, first(pair), a.x, a.y};
  }
};
