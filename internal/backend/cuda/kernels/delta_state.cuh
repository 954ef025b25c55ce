// The delta rule for one position, in float32. A column of the state depends on no other, so its bits do not depend on how they are shared out.
#pragma once

#include "delta_rule.cuh"

// Every fourth lane shares N columns of a head's state, and each has 16 key channels. Neighbours then read the same inputs, which halves the
// turns of shared memory.
template <int N>
struct StateColumns {
  struct alignas(sizeof(float) * N) Row {
    float at[N];
  };

  int column;  // the first
  Row rows[16] = {};

  // The block's warps have the columns from one on.
  DEVICE explicit StateColumns(int first) : column(first + N * (threadIdx.x / 32 * 4 + threadIdx.x % 4)) {}

  static DEVICE int channel(int i) { return 32 * (i / 4) + 4 * (lane_id() / 4) + i % 4; }

  // Calls visit(held, stored) for the rows that the head has.
  template <class Visit>
  DEVICE void each_stored(const DeltaHead& h, Visit visit) {
    Row* first = reinterpret_cast<Row*>(h.state(0, column));
#pragma unroll
    for (int i = 0; i < 16; i++)
      if (channel(i) < h.args.key_dim && column < h.args.value_dim) visit(rows[i], first[channel(i) * (STATE_PANEL / N)]);
  }

  DEVICE void store(const DeltaHead& h) {
    each_stored(h, [](Row& held, Row& stored) { stored = held; });
  }

  // Calls visit(value, n, factor) for each value, with its column and its key channel's part of one of a position's inputs.
  template <class Visit>
  DEVICE void each_with(const float* input, Visit visit) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const float4 x = *reinterpret_cast<const float4*>(input + channel(i));
#pragma unroll
      for (int n = 0; n < N; n++) visit(rows[i].at[n], n, x.x), visit(rows[i + 1].at[n], n, x.y), visit(rows[i + 2].at[n], n, x.z), visit(rows[i + 3].at[n], n, x.w);
    }
  }

  DEVICE Row times(const float* input) {
    Row sum = {};
    each_with(input, [&](float s, int n, float x) { sum.at[n] = fmaf(s, x, sum.at[n]); });
#pragma unroll
    for (int i = 0; i < 3 * N; i++) sum.at[i % N] += __shfl_xor_sync(ALL_LANES, sum.at[i % N], 16 >> i / N);
    return sum;
  }

  // The columns of a position's values, whose place its results take.
  DEVICE Row& values(DeltaInputs& in, int i) const { return *reinterpret_cast<Row*>(in.rows[in.VALUE][i] + column); }

  // Returns the position's results. Unless BY_CHANNEL, all channels have the decay of the first.
  template <bool BY_CHANNEL = true>
  DEVICE Row advance(DeltaInputs& in, int i) {
    each_with(in.rows[in.DECAY][i], [&](float& s, int, float kept) { s *= BY_CHANNEL ? kept : in.rows[in.DECAY][i][0]; });
    Row change = values(in, i);
    const Row recalled = times(in.rows[in.KEY][i]);
#pragma unroll
    for (int n = 0; n < N; n++) change.at[n] = (change.at[n] - recalled.at[n]) * in.betas[i];
    each_with(in.rows[in.KEY][i], [&](float& s, int n, float key) { s = fmaf(change.at[n], key, s); });
    return times(in.rows[in.QUERY][i]);
  }
};
