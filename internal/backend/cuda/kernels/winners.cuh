// What the kernels of selection share. They keep each token's best top_k positions, exactly, with ties going to the lower position.
// A token that can see no more than top_k is passed over.
#pragma once

#include "stripe.cuh"
#include "top_k.cuh"

// The list that find_best needs.
DEVICE int* best_list() {
  extern __shared__ int list[];
  return list;
}

// The keys that a token attends to, in ascending order.
struct Winners {
  int *keys, *rows;  // [token][top_k]: of the stripe, and of the cache. Blocks have no rows, and are all stripes'.
  int* counts;       // [token]; with a split cache only
  const int* tables;
  int top_k;

  // What `keep` will look up.
  DEVICE void prefetch(const Token& token) const {
    if (32 * threadIdx.x <= token.position / PAGE_SIZE) prefetch_l2(tables + token.table + 32 * threadIdx.x);
  }

  // The last arguments are those of rank_keys.
  template <class KeyOf>
  DEVICE int keep(int index, const Token& token, const Stripe& stripe, int count, int end, KeyOf key_of) const {
    const size_t first = static_cast<size_t>(index) * top_k;
    return rank_keys(count, end, key_of, [&](int key) { return rows ? stripe.cache_row(tables + token.table, key) : 0; }, [&](int key, int row, int rank) {
      keys[first + rank] = key;
      if (rows) rows[first + rank] = row;
    });
  }
};

// Scores in the order of their positions.
DEVICE auto in_order(const float* from, int count) {
  return Scores(count, [=](int i) { return from + i; }, [](int i) { return i; });
}
