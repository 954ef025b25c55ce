// The partial results of attention over a split cache, as they pass between the ranks of a group.
#pragma once

#include "peers.cuh"

// If a merge polls for a rank's own partial results, each run of 128 columns has a copy of their weights, so that its block can clear it.
// Writes to a line that others poll are slow, so those are so many words apart.
EXPORT constexpr int POLLED_WEIGHT_STEP = 32;

// Each member has member_heads of the group's heads, with padding if it really has fewer. For each token a message holds
// those heads' means, and from exponents_at on the logarithms to base 2 of their denominators.
struct PartialLayout {
  int member_heads, value_size;
  int token_bytes, exponents_at;
  int polled;

  DEVICE size_t mean(int token, int head) const { return static_cast<size_t>(token) * token_bytes + 2 * head * value_size; }
  DEVICE size_t exponent(int token, int head) const { return static_cast<size_t>(token) * token_bytes + exponents_at + 4 * head; }
};

// It has no members unless the cache is split.
struct PartialOutbox {
  Outbox outbox;
  PartialLayout layout;

  DEVICE bool used() const { return outbox.members > 0; }

  DEVICE bf16* mean(int token, int group_head) const {
    const int member = small_quotient(group_head, layout.member_heads);
    return reinterpret_cast<bf16*>(outbox.to[member] + layout.mean(token, group_head - member * layout.member_heads));
  }

  DEVICE uint32_t* exponent(int token, int group_head) const {
    const int member = small_quotient(group_head, layout.member_heads);
    return reinterpret_cast<uint32_t*>(outbox.to[member] + layout.exponent(token, group_head - member * layout.member_heads));
  }

  DEVICE void send_exponent(int token, int group_head, float value) const { *exponent(token, group_head) = word(__float_as_uint(value)); }

  // A word as it is sent.
  DEVICE uint32_t word(uint32_t bits) const { return layout.polled ? never_zero(bits) : bits; }
};
