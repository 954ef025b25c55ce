// Keeps each token's best top_k positions, exactly, with ties going to the lower position. A token that can see no more
// than top_k is passed over.
//
// With a split cache each rank proposes the best top_k of its own keys, which must hold all its winners. One block merges
// the group's proposals into a cutoff, and each rank keeps those of its own that make it.
#include "peers.cuh"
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
    if (32 * threadIdx.x <= token.position / PAGE_SIZE) prefetch_l1(tables + token.table + 32 * threadIdx.x);
  }

  // The last arguments are those of rank_keys.
  template <class KeyOf>
  DEVICE int keep(int index, const Token& token, const Stripe& stripe, int count, int end, KeyOf key_of) const {
    const size_t first = static_cast<size_t>(index) * top_k;
    return rank_keys(count, end, key_of, [&](int key, int rank) {
      keys[first + rank] = key;
      if (rows) rows[first + rank] = stripe.cache_row(tables + token.table, key);
    });
  }
};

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

// Scores in the order of their positions.
DEVICE auto in_order(const float* from, int count) {
  return Scores(count, [=](int i) { return from + i; }, [](int i) { return i; });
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

// A proposal is `length` scores, then their positions, and then the best score after its head. It is padded with minus infinity,
// at positions from NO_POSITION on. The head is its first entries, which are about the best. They usually hold all its winners.
EXPORT constexpr int PROPOSAL_TRAILER = 4;
constexpr int NO_POSITION = 1 << 30;

struct Proposals {
  float* own;
  int length, head;  // multiples of 4
  // With few tokens every rank merges them all, which saves an exchange, and with blocks it must. Otherwise the members take the
  // tokens in turn.
  int to_all;

  DEVICE size_t offset(int slot) const { return static_cast<size_t>(slot) * (2 * length + PROPOSAL_TRAILER); }
};

struct Proposing {
  const Token* tokens;
  const float* scores;  // [token - first_token][stride]
  Stripe stripe;
  Proposals proposals;
  Outbox outbox;
  int first_token, stride, top_k;
};

// Grid: tokens, and the members that each proposal goes to (strided). With few tokens, blocks that repeat the selection are quicker
// than one that sends to all.
KERNEL(1024, propose_positions, Proposing) {
  __shared__ uint32_t best_after_head;
  pdl_launch_dependents();
  const Proposals& p = args.proposals;
  const int token = args.first_token + blockIdx.x, candidates = args.stripe.candidates(args.tokens[token]), degree = args.stripe.degree;
  const int first_member = p.to_all ? blockIdx.y : token % degree, end_member = p.to_all ? degree : first_member + 1;
  const size_t offset = p.offset(p.to_all ? token : token / degree);
  const auto scores = in_order(args.scores + static_cast<size_t>(blockIdx.x) * args.stride, args.stripe.count(candidates));
  const int proposed = min(scores.count, args.top_k);
  const auto each_copy = [&](auto write) {
#pragma unroll 1
    for (int member = first_member; member < end_member; member += gridDim.y) write(reinterpret_cast<float*>(args.outbox.to[member]) + offset);
    if (!p.to_all) write(p.own + p.offset(token));
  };
  best_after_head = 0;
  pdl_wait();
  if (candidates <= args.top_k) return;
  if (proposed > 0) find_best<true>(scores, proposed, best_list());
  else __syncthreads();
  uint32_t best = 0;
#pragma unroll 1
  for (int first = 2 * threadIdx.x; first < p.length; first += 2 * blockDim.x) {
    float score[2];
    int position[2];
#pragma unroll
    for (int n = 0; n < 2; n++) {
      const int i = first + n, key = i < proposed ? best_list()[i] : -1;
      score[n] = key >= 0 ? scores.at(key) : -INFINITY, position[n] = key >= 0 ? args.stripe.position(key) : NO_POSITION + args.stripe.index * p.length + i;
      if (i >= p.head && key >= 0) best = max(best, sort_key(score[n]));
    }
    each_copy([&](float* to) { *reinterpret_cast<float2*>(to + first) = {score[0], score[1]}, *reinterpret_cast<int2*>(to + p.length + first) = {position[0], position[1]}; });
  }
  best = __reduce_max_sync(ALL_LANES, best);
  if (lane_id() == 0) atomicMax(&best_after_head, best);
  __syncthreads();
  // With nothing after the head this is a NaN, which no cutoff falls short of.
  if (threadIdx.x == 0) each_copy([&](float* to) { to[2 * p.length] = sort_key_value(best_after_head); });
}

struct Merging {
  const Token* tokens;
  Stripe stripe;
  Proposals proposals;
  Inbox inbox;    // proposals, or for keep_winners the cutoffs
  Outbox outbox;  // cutoffs
  Winners winners;
  int count;      // the step's tokens
  // A rank that runs alone gets back cutoffs of other tokens, which would leave it anything from no key to all. It keeps this
  // many instead, as it would among peers. It also moves its proposal's positions to the stripe that each copy stands for.
  int lone_share;
};

// Keeps those of this rank's proposal that make a cutoff.
DEVICE void keep_own_winners(const Merging& args, int index, const Token& token, const float* proposal, Cutoff cutoff, int count) {
  const int kept = args.winners.keep(index, token, args.stripe, count, args.stripe.count(token.position + 1), [&](int i) {
    const int position = __float_as_int(proposal[args.proposals.length + i]);
    return cutoff.admits(proposal[i], position) && position < NO_POSITION ? args.stripe.count(position) : -1;
  });
  if (threadIdx.x == 0) args.winners.counts[index] = kept;
}

// A block for each token that this rank merges.
KERNEL(1024, merge_proposals, Merging) {
  pdl_launch_dependents();
  const Proposals& p = args.proposals;
  const int slot = blockIdx.x, index = p.to_all ? slot : slot * args.stripe.degree + args.stripe.index, top_k = args.winners.top_k;
  const Token token = args.tokens[min(index, args.count - 1)];
  const auto proposal = [&](int member) { return args.inbox.from<float>(member) + p.offset(slot); };
  if (p.to_all) args.winners.prefetch(token);
  pdl_wait();
  args.inbox.barrier.pass();
  if (index >= args.count || args.stripe.candidates(token) <= top_k) return;
  const float after_head = proposal(min(lane_id(), args.stripe.degree - 1))[2 * p.length];
  int taken = p.head;  // of each proposal
  const auto address = [&](int i) {
    const int member = small_quotient(i, taken);
    return proposal(member) + (i - member * taken);
  };
  Scores scores(0, address, [&](int i) { return __float_as_int(address(i)[p.length]) + (args.lone_share ? small_quotient(i, taken) - args.stripe.index : 0); });
  Cutoff cutoff;
#pragma unroll 1
  for (;; taken = p.length) {
    scores.count = args.stripe.degree * taken, cutoff = find_best<false>(scores, top_k, best_list());
    if (taken == p.length || !__any_sync(ALL_LANES, after_head >= cutoff.score)) break;
  }
  if (args.stripe.ratio_log2 > 0) {  // A block's positions are spread over the ranks, so each lists all the winners.
    args.winners.keep(index, token, args.stripe, scores.count, args.stripe.candidates(token), [&](int i) { return cutoff.admits(scores.at(i), scores.position(i)) ? scores.position(i) : -1; });
  } else if (p.to_all) {
    keep_own_winners(args, index, token, proposal(args.stripe.index), cutoff, taken);
  } else if (threadIdx.x < args.stripe.degree) {
    reinterpret_cast<Cutoff*>(args.outbox.to[threadIdx.x])[slot] = cutoff;
  }
}

// A block for each token.
KERNEL(256, keep_winners, Merging) {
  pdl_launch_dependents();
  const Proposals& p = args.proposals;
  const int index = blockIdx.x;
  const Token token = args.tokens[index];
  const float* proposal = p.own + p.offset(index);
  args.winners.prefetch(token);
  pdl_wait();
  const float after_head = proposal[2 * p.length];
  if (32 * threadIdx.x < p.head) prefetch_l2(proposal + 32 * threadIdx.x), prefetch_l2(proposal + p.length + 32 * threadIdx.x);
  args.inbox.barrier.pass();
  if (args.stripe.candidates(token) <= args.winners.top_k) return;
  const Cutoff cutoff = args.inbox.from<Cutoff>(index % args.stripe.degree)[index / args.stripe.degree];
  keep_own_winners(args, index, token, proposal, args.lone_share ? Cutoff{-INFINITY, INT_MAX} : cutoff, args.lone_share ? args.lone_share : after_head >= cutoff.score ? p.length : p.head);
}
