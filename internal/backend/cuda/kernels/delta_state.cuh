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

  // Calls visit(value, i, n, factor) for each value, with its row and column, and its key channel's part of one of a position's inputs.
  template <class Visit>
  DEVICE void each_with(const float* input, Visit visit) {
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      const float4 x = *reinterpret_cast<const float4*>(input + channel(first));
      const float factors[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int i = 0; i < 4 * N; i++) visit(rows[first + i / N].at[i % N], first + i / N, i % N, factors[i / N]);
    }
  }

  // The lane's part of the product with one of a position's inputs, which `total` completes.
  DEVICE Row times(const float* input) {
    Row sums[2] = {};  // Two are half as long a chain.
    each_with(input, [&](float s, int i, int n, float x) { sums[i % 2].at[n] = fmaf(s, x, sums[i % 2].at[n]); });
#pragma unroll
    for (int n = 0; n < N; n++) sums[0].at[n] += sums[1].at[n];
    return sums[0];
  }

  // It has the bits of three exchanges, with the lanes 16, 8 and 4 away, but waits only twice.
  static DEVICE Row total(Row sum) {
#pragma unroll
    for (float& x : sum.at) x += __shfl_xor_sync(ALL_LANES, x, 16);
#pragma unroll
    for (float& x : sum.at) x = (x + __shfl_xor_sync(ALL_LANES, x, 8)) + (__shfl_xor_sync(ALL_LANES, x, 4) + __shfl_xor_sync(ALL_LANES, x, 12));
    return sum;
  }

  // The columns of a position's values, whose place its results take.
  DEVICE Row& values(DeltaInputs& in, int i) const { return *reinterpret_cast<Row*>(in.rows[in.VALUE][i] + column); }

  // Returns the lane's part of the position's results. A decay for the whole head is applied while the recalled values are added up.
  template <bool BY_CHANNEL>
  DEVICE Row advance(DeltaInputs& in, int i) {
    const float kept = BY_CHANNEL ? 1 : in.rows[in.DECAY][i][0];
    if (BY_CHANNEL) each_with(in.rows[in.DECAY][i], [](float& s, int, int, float share) { s *= share; });
    Row change = values(in, i);
    const Row recalled = total(times(in.rows[in.KEY][i]));
#pragma unroll
    for (int n = 0; n < N; n++) change.at[n] = fmaf(-kept, recalled.at[n], change.at[n]) * in.betas[i];
    each_with(in.rows[in.KEY][i], [&](float& s, int, int n, float key) { s = fmaf(change.at[n], key, s * kept); });
    return times(in.rows[in.QUERY][i]);
  }
};
