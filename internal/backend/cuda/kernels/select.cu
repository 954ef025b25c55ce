// Selection by a rank that has all of a token's scores.
#include "winners.cuh"

struct Selecting {
  const Token* tokens;
  const float* scores;  // [token - first_token][stride]
  Stripe stripe;
  Winners winners;
  // With few tokens and many keys, several blocks first each list the best of a part of a token's.
  float* listed_scores;  // [token - first_token][part][top_k]
  int* listed_keys;
  int most_parts;
  int first_token, stride;
};

// With few tokens, the most scores that one block takes.
EXPORT constexpr int ONE_STAGE_SCORES = 2 * 1024 * HELD_SCORES;

// 1 means that one stage is quicker.
DEVICE int parts_for(const Selecting& args, int count) {
  constexpr int HELD = 1024 * HELD_SCORES;
  return count <= ONE_STAGE_SCORES ? 1 : max(min(min((count + HELD - 1) / HELD, count / (args.winners.top_k + 3)), args.most_parts), 1);
}

// Grid: tokens, parts.
KERNEL(1024, shortlist_positions, Selecting) {
  pdl_launch_dependents();
  const int count = args.stripe.candidates(args.tokens[args.first_token + blockIdx.x]), parts = parts_for(args, count), part = blockIdx.y, top_k = args.winners.top_k;
  const int length = count / parts / 4 * 4, first = part * length;
  pdl_wait();
  if (parts == 1 || part >= parts) return;
  const auto scores = in_order(args.scores + static_cast<size_t>(blockIdx.x) * args.stride + first, part == parts - 1 ? count - first : length);
  const size_t listed = static_cast<size_t>(blockIdx.x * args.most_parts + part) * top_k;
  find_best<true>(scores, top_k, best_list());
  for (int i = threadIdx.x; i < top_k; i += blockDim.x) args.listed_scores[listed + i] = scores.at(best_list()[i]), args.listed_keys[listed + i] = first + best_list()[i];
}

// A block for each token.
KERNEL(1024, select_positions, Selecting) {
  pdl_launch_dependents();
  const Token token = args.tokens[args.first_token + blockIdx.x];
  const int count = args.stripe.candidates(token), parts = parts_for(args, count), top_k = args.winners.top_k;
  const size_t listed = static_cast<size_t>(blockIdx.x * args.most_parts) * top_k;
  const float* from = parts > 1 ? args.listed_scores + listed : args.scores + static_cast<size_t>(blockIdx.x) * args.stride;
  args.winners.prefetch(token);
  pdl_wait();
  if (count <= top_k) return;
  const Scores scores(parts > 1 ? parts * top_k : count, [=](int i) { return from + i; }, [&](int i) { return parts > 1 ? args.listed_keys[listed + i] : i; });
  find_best<true>(scores, top_k, best_list());
  args.winners.keep(args.first_token + blockIdx.x, token, args.stripe, top_k, count, [&](int i) { return scores.position(best_list()[i]); });
}
