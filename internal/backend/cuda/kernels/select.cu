// Keeps each token's best top_k positions, exactly, with ties going to the lower position. A token that can see no more
// than top_k is passed over.
//
// With a split cache each rank proposes the best top_k of its own keys, which must hold all its winners. One block merges
// the group's proposals into a cutoff, and each rank keeps those of its own that make it.
#include "peers.cuh"
#include "stripe.cuh"
#include "top_k.cuh"

// The keys that a token attends to, in ascending order.
struct Winners {
  int *keys, *rows;  // [token][top_k]: of the stripe, and of the cache. Blocks have no rows, and are all stripes'.
  int* counts;       // [token]; with a split cache only
};

struct Selecting {
  const Token* tokens;
  const int* tables;
  const float* scores;  // [token - first_token][stride]
  Stripe stripe;
  Winners winners;
  // With few tokens and many keys, several blocks first each list the best of a part of a token's.
  float* listed_scores;  // [token - first_token][part][top_k]
  int* listed_keys;
  int most_parts;
  int first_token, stride, top_k;
};

// With few tokens, the most scores that one block takes.
EXPORT constexpr int ONE_STAGE_SCORES = 2 * 1024 * HELD_SCORES;

// 1 means that one stage is quicker.
DEVICE int parts_for(const Selecting& args, int count) {
  constexpr int HELD = 1024 * HELD_SCORES;
  return count <= ONE_STAGE_SCORES ? 1 : max(min(min((count + HELD - 1) / HELD, count / (args.top_k + 3)), args.most_parts), 1);
}

// Grid: tokens, parts.
KERNEL(1024, shortlist_positions, Selecting) {
  pdl_launch_dependents();
  const int count = args.stripe.candidates(args.tokens[args.first_token + blockIdx.x]), parts = parts_for(args, count), part = blockIdx.y;
  pdl_wait();
  if (parts == 1 || part >= parts) return;
  const int length = count / parts / 4 * 4, first = part * length;
  const float* from = args.scores + static_cast<size_t>(blockIdx.x) * args.stride + first;
  const size_t list = static_cast<size_t>(blockIdx.x * args.most_parts + part) * args.top_k;
  const Indices best = list_best(from, part == parts - 1 ? count - first : length, args.top_k, args.listed_keys + list);
  for (int i = threadIdx.x; i < best.count; i += blockDim.x) {
    const int key = best.at[i];
    args.listed_scores[list + i] = from[key], args.listed_keys[list + i] = first + key;
  }
}

// A block for each token.
KERNEL(1024, select_positions, Selecting) {
  pdl_launch_dependents();
  const Token token = args.tokens[args.first_token + blockIdx.x];
  const int count = args.stripe.candidates(token), parts = parts_for(args, count);
  pdl_wait();
  if (count <= args.top_k) return;
  const size_t list = static_cast<size_t>(blockIdx.x * args.most_parts) * args.top_k, chosen = static_cast<size_t>(args.first_token + blockIdx.x) * args.top_k;
  const float* from = parts > 1 ? args.listed_scores + list : args.scores + static_cast<size_t>(blockIdx.x) * args.stride;
  const Indices best = list_best(from, parts > 1 ? parts * args.top_k : count, args.top_k, args.winners.keys + chosen);
  for (int i = threadIdx.x; i < best.count; i += blockDim.x) {
    const int key = parts > 1 ? args.listed_keys[list + best.at[i]] : best.at[i];
    args.winners.keys[chosen + i] = key;
    if (args.winners.rows) args.winners.rows[chosen + i] = args.stripe.cache_row(args.tables + token.table, key);
  }
}

// A proposal is `length` scores and then their keys, padded with minus infinity at the key -1.
struct Proposals {
  float* own;  // [token][2][length]
  int length;  // a multiple of 4
  // With few tokens every rank merges them all, which saves an exchange, and with blocks it must. Otherwise the members take the tokens in turn.
  int to_all;

  DEVICE float* scores_of(int token) const { return own + static_cast<size_t>(2 * token) * length; }
  DEVICE int* keys_of(int token) const { return reinterpret_cast<int*>(scores_of(token)) + length; }
};

struct Proposing {
  const Token* tokens;
  const float* scores;  // [token - first_token][stride]
  Stripe stripe;
  Proposals proposals;
  Outbox outbox;
  int first_token, stride, top_k;
};

// Grid: tokens, and the members that each proposal goes to (strided). With few tokens, blocks that repeat the selection are quicker than one that sends
// to all.
KERNEL(1024, propose_positions, Proposing) {
  pdl_launch_dependents();
  const int token = args.first_token + blockIdx.x, candidates = args.stripe.candidates(args.tokens[token]), length = args.proposals.length;
  const int slot = args.proposals.to_all ? token : token / args.stripe.degree;
  const int first_member = args.proposals.to_all ? blockIdx.y : token % args.stripe.degree, end_member = args.proposals.to_all ? args.stripe.degree : first_member + 1;
  pdl_wait();
  if (candidates <= args.top_k) return;
  const float* from = args.scores + static_cast<size_t>(blockIdx.x) * args.stride;
  const Indices best = list_best(from, args.stripe.count(candidates), args.top_k, args.proposals.keys_of(token));
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    const int key = i < best.count ? best.at[i] : -1;
    const float score = key >= 0 ? from[key] : -INFINITY;
    for (int member = first_member; member < end_member; member += gridDim.y) {
      float* message = reinterpret_cast<float*>(args.outbox.to[member]) + static_cast<size_t>(2 * slot) * length;
      message[i] = score, message[length + i] = __int_as_float(key);
    }
    if (blockIdx.y == 0) args.proposals.scores_of(token)[i] = score, args.proposals.keys_of(token)[i] = key;
  }
}

struct Merging {
  const Token* tokens;
  const int* tables;
  Stripe stripe;
  Proposals proposals;
  Inbox inbox;    // proposals, or for keep_winners the cutoffs
  Outbox outbox;  // cutoffs
  Winners winners;
  int count, top_k;  // the first is the step's tokens
  // A rank that runs alone gets back cutoffs of other tokens, which would leave it anything from no key to all. It keeps this
  // many instead, as it would among peers.
  int lone_share;
};

DEVICE int position_of(const Stripe& stripe, int member, int key) { return key < 0 ? INT_MAX : stripe.position(member, key); }

// What keep_own_winners reads, one after the other.
DEVICE void prefetch_own(const Merging& args, int index, const Token& token) {
  const int at = 32 * threadIdx.x;
  if (at < 2 * args.proposals.length) prefetch_l1(args.proposals.scores_of(index) + at);
  if (at <= token.position / PAGE_SIZE) prefetch_l1(args.tables + token.table + at);
}

// cutoff(scores, position) returns what this rank's proposal must make.
template <class Find>
DEVICE void keep_own_winners(const Merging& args, int index, const Token& token, Find cutoff) {
  const float* from = args.proposals.scores_of(index);
  const int* proposed = args.proposals.keys_of(index);
  int *keys = args.winners.keys + static_cast<size_t>(index) * args.top_k, *rows = args.winners.rows + static_cast<size_t>(index) * args.top_k;
  const auto position = [&](int i) { return position_of(args.stripe, args.stripe.index, proposed[i]); };
  ScoreList scores(min(args.proposals.length, args.top_k), [=](int i) { return from + i; });
  const Indices won = list_winners(scores, cutoff(scores, position), position, keys);
  for (int i = threadIdx.x; i < won.count; i += blockDim.x) rows[i] = args.stripe.cache_row(args.tables + token.table, keys[i] = max(proposed[won.at[i]], 0));
  if (threadIdx.x == 0) args.winners.counts[index] = won.count;
}

// A block for each token that this rank merges.
KERNEL(1024, merge_proposals, Merging) {
  pdl_launch_dependents();
  const int slot = blockIdx.x, index = args.proposals.to_all ? slot : slot * args.stripe.degree + args.stripe.index, length = args.proposals.length;
  const Token token = args.tokens[min(index, args.count - 1)];
  pdl_wait();
  args.inbox.barrier.pass();
  if (index >= args.count || args.stripe.candidates(token) <= args.top_k) return;
  const auto address = [&](int i) {
    const int member = small_quotient(i, length);
    return args.inbox.from<float>(member) + (2 * slot - member) * length + i;
  };
  const auto position = [&](int i) { return position_of(args.stripe, small_quotient(i, length), __float_as_int(address(i)[length])); };
  ScoreList scores(args.stripe.degree * length, address);
  if (args.proposals.to_all) prefetch_own(args, index, token);
  const Cutoff cutoff = find_cutoff(scores, args.top_k, position);
  if (args.stripe.ratio_log2 > 0) {
    // A block's positions are spread over the ranks, so each lists all the winners, member by member.
    int* blocks = args.winners.keys + static_cast<size_t>(index) * args.top_k;
    const Indices won = list_winners(scores, cutoff, position, blocks);
    for (int i = threadIdx.x; i < won.count; i += blockDim.x) blocks[i] = position(won.at[i]);
  } else if (args.proposals.to_all) keep_own_winners(args, index, token, [&](auto&, auto) { return cutoff; });
  else if (threadIdx.x < args.stripe.degree) reinterpret_cast<Cutoff*>(args.outbox.to[threadIdx.x])[slot] = cutoff;
}

// A block for each token.
KERNEL(1024, keep_winners, Merging) {
  pdl_launch_dependents();
  const int index = blockIdx.x;
  const Token token = args.tokens[index];
  pdl_wait();
  args.inbox.barrier.pass();
  if (args.stripe.candidates(token) <= args.top_k) return;
  prefetch_own(args, index, token);
  const Cutoff merged = args.inbox.from<Cutoff>(index % args.stripe.degree)[index / args.stripe.degree];
  keep_own_winners(args, index, token, [&](auto& scores, auto position) { return args.lone_share ? find_cutoff(scores, args.lone_share, position) : merged; });
}
