// Where a sequence's positions are in the paged cache.
#pragma once

#include "activations.cuh"

// This rank's positions, as program.Stripe defines them. They are its keys, numbered from 0. A cache that is not split
// has degree 1. For a state with one row for each block of positions, the methods take and return blocks' numbers.
struct Stripe {
  int index, degree;
  int page_rows;
  uint32_t reciprocal;  // 2^31 / page_rows, rounded up
  int ratio_log2;

  DEVICE int page() const { return PAGE_SIZE >> ratio_log2; }

  // The number of keys below a position.
  DEVICE int count(int end) const { return (end << ratio_log2) / PAGE_SIZE * page_rows + small_quotient((end & (page() - 1)) - index + degree - 1, degree); }

  // The positions, or the complete blocks, that a token chooses among on all ranks.
  DEVICE int candidates(const Token& token) const { return (token.position + 1) >> ratio_log2; }

  // The keys that this rank scores for a token: none if all would be selected.
  DEVICE int scored(const Token& token, int top_k) const { return candidates(token) > top_k ? count(candidates(token)) : 0; }

  DEVICE int cache_row(const int* table, int key) const {
    const int page = __umulhi(2 * key, reciprocal);
    return (table[page] - page) * page_rows + key;
  }

  DEVICE int position(int key) const {
    const int index_of_page = __umulhi(2 * key, reciprocal);
    return index_of_page * page() + (key - index_of_page * page_rows) * degree + index;
  }
};
