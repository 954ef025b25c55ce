// Selection with a split cache. Each rank proposes the best top_k of its own keys, which must hold all its winners. One block merges
// the group's proposals into a cutoff, and each rank keeps those of its own that make it.
#pragma once

#include "peers.cuh"
#include "winners.cuh"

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
  DEVICE int no_position(const Stripe& stripe, int entry) const { return NO_POSITION + stripe.index * length + entry; }
};

struct Proposing {
  const Token* tokens;
  const float* scores;  // [token - first_token][stride]
  Stripe stripe;
  Proposals proposals;
  Outbox outbox;
  Sending queries;  // attention's, which spare blocks may send meanwhile
  int first_token, stride, top_k;
};

// Run by the whole block, which awaits the inputs. It sends to every so many members.
DEVICE void send_queries(const Sending& queries, int token, int first_turn, int step) {
  constexpr int LOADS = 3;  // in flight together
  const uint4* row = reinterpret_cast<const uint4*>(queries.rows + static_cast<size_t>(token) * queries.row_bytes);
  pdl_wait();
#pragma unroll 1
  for (int first = threadIdx.x; first < queries.pieces; first += LOADS * blockDim.x) {
    uint4 pieces[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) pieces[i] = row[min(first + i * blockDim.x, queries.pieces - 1)];
#pragma unroll 1
    for (int turn = first_turn; turn < queries.outbox.members; turn += step) {
      uint4* to = reinterpret_cast<uint4*>(queries.outbox.to[queries.outbox.member(turn)]) + token * queries.pieces;
#pragma unroll
      for (int i = 0; i < LOADS; i++)
        if (first + i * blockDim.x < queries.pieces) to[first + i * blockDim.x] = pieces[i];
    }
  }
}

// Run by the whole block, which awaits the inputs. A proposal to all goes to every so many members.
DEVICE void propose(const Proposing& args, int token, int first_of_all, int step) {
  __shared__ uint32_t best_after_head;
  const Proposals& p = args.proposals;
  const int candidates = args.stripe.candidates(args.tokens[token]), degree = args.stripe.degree;
  const int first_member = p.to_all ? first_of_all : token % degree, end_member = p.to_all ? degree : first_member + 1;
  const size_t offset = p.offset(p.to_all ? token : token / degree);
  const auto scores = in_order(args.scores + static_cast<size_t>(token - args.first_token) * args.stride, args.stripe.count(candidates));
  const int proposed = min(scores.count, args.top_k);
  const auto each_copy = [&](auto write) {
#pragma unroll 1
    for (int member = first_member; member < end_member; member += step) write(reinterpret_cast<float*>(args.outbox.to[member]) + offset);
    if (!p.to_all) write(p.own + p.offset(token));
  };
  const auto score_of = [&](int i) { return i < proposed ? scores.at(best_list()[i]) : -INFINITY; };
  const auto position_of = [&](int i) { return i < proposed ? args.stripe.position(best_list()[i]) : p.no_position(args.stripe, i); };
  best_after_head = 1;  // With nothing after the head this is a NaN, which no cutoff falls short of.
  pdl_wait();
  if (candidates <= args.top_k) return;
  if (proposed > 0) find_best<true>(scores, proposed, best_list());
  else __syncthreads();
  uint32_t best = 0;
#pragma unroll 1
  for (int first = 2 * threadIdx.x; first < p.length; first += 2 * blockDim.x) {
    const float2 score = {score_of(first), score_of(first + 1)};
    const int2 position = {position_of(first), position_of(first + 1)};
    if (first >= p.head && first < proposed) best = max(best, sort_key(fmaxf(score.x, score.y)));
    each_copy([&](float* to) { *reinterpret_cast<float2*>(to + first) = score, *reinterpret_cast<int2*>(to + p.length + first) = position; });
  }
  best = __reduce_max_sync(ALL_LANES, best);
  if (lane_id() == 0) atomicMax(&best_after_head, best);
  __syncthreads();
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
DEVICE void keep_own_winners(const Merging& args, int index, const Token& token, const float* scores, const int* positions, Cutoff cutoff, int count) {
  const int kept = args.winners.keep(index, token, args.stripe, count, args.stripe.count(token.position + 1), [&](int i) {
    return cutoff.admits(scores[i], positions[i]) && positions[i] < NO_POSITION ? args.stripe.count(positions[i]) : -1;
  });
  if (threadIdx.x == 0) args.winners.counts[index] = kept;
}

// As keep_own_winners, given also the whole group's scores. A block's positions are spread over the ranks, so with blocks each lists all the winners.
template <class List>
DEVICE void keep_admitted(const Merging& args, int index, const Token& token, Cutoff cutoff, const List& all, const float* scores, const int* positions, int count) {
  if (args.stripe.ratio_log2 == 0) return keep_own_winners(args, index, token, scores, positions, cutoff, count);
  args.winners.keep(index, token, args.stripe, all.count, args.stripe.candidates(token), [&](int i) { return cutoff.admits(all.at(i), all.position(i)) ? all.position(i) : -1; });
}

// Merges the first `taken` entries of proposals of some length, which are `step` apart. Unless they are whole, it gives up if
// another entry could win.
DEVICE bool merge_entries(const Merging& args, int slot, int index, const Token& token, const float* proposals, size_t step, int length, int taken, bool whole) {
  const float after_head = proposals[min(lane_id(), args.stripe.degree - 1) * step + 2 * length];
  const auto address = [&](int i) {
    const int member = small_quotient(i, taken);
    return proposals + member * step + (i - member * taken);
  };
  const Scores scores(args.stripe.degree * taken, address, [&](int i) { return __float_as_int(address(i)[length]) + (args.lone_share ? small_quotient(i, taken) - args.stripe.index : 0); });
  const Cutoff cutoff = find_best<false>(scores, args.winners.top_k, best_list());
  if (!whole && __any_sync(ALL_LANES, after_head >= cutoff.score)) return false;
  if (const float* own = proposals + args.stripe.index * step; args.proposals.to_all) {
    keep_admitted(args, index, token, cutoff, scores, own, reinterpret_cast<const int*>(own + length), taken);
  } else if (threadIdx.x < args.stripe.degree) {
    reinterpret_cast<Cutoff*>(args.outbox.to[threadIdx.x])[slot] = cutoff;
  }
  return true;
}
