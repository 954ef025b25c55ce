// Selection with a split cache. Each rank proposes the best top_k of its own keys, which must hold all its winners. One block merges
// the group's proposals into a cutoff, and each rank keeps those of its own that make it.
#include "peers.cuh"
#include "proposal_head.cuh"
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
  // In decode other blocks send a head of their own ahead, as a polled message, so that the merge runs beside the proposing and the
  // barrier. It is laid out as a proposal of that length, with its bits inverted.
  int polled;

  DEVICE size_t offset(int slot) const { return static_cast<size_t>(slot) * (2 * length + PROPOSAL_TRAILER); }
  DEVICE int no_position(const Stripe& stripe, int entry) const { return NO_POSITION + stripe.index * length + entry; }
  DEVICE int head_words() const { return 2 * head + PROPOSAL_TRAILER; }
};

struct Proposing {
  const Token* tokens;
  const float* scores;  // [token - first_token][stride]
  Stripe stripe;
  Proposals proposals;
  Outbox outbox, heads;
  Sending queries;  // attention's, which the last plane of blocks may send meanwhile
  int first_token, stride, top_k;
};

DEVICE void send_queries(const Sending& queries, int token) {
  constexpr int LOADS = 3;  // in flight together
  const uint4* row = reinterpret_cast<const uint4*>(queries.rows + static_cast<size_t>(token) * queries.row_bytes);
  pdl_wait();
#pragma unroll 1
  for (int first = threadIdx.x; first < queries.pieces; first += LOADS * blockDim.x) {
    uint4 pieces[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) pieces[i] = row[min(first + i * blockDim.x, queries.pieces - 1)];
#pragma unroll 1
    for (int turn = blockIdx.y; turn < queries.outbox.members; turn += gridDim.y) {
      uint4* to = reinterpret_cast<uint4*>(queries.outbox.to[queries.outbox.member(turn)]) + token * queries.pieces;
#pragma unroll
      for (int i = 0; i < LOADS; i++)
        if (first + i * blockDim.x < queries.pieces) to[first + i * blockDim.x] = pieces[i];
    }
  }
}

DEVICE void send_head(const Proposing& args, int token) {
  __shared__ HeadScratch scratch;
  const Proposals& p = args.proposals;
  const int candidates = args.stripe.candidates(args.tokens[token]), count = args.stripe.count(candidates);
  uint32_t* const to = reinterpret_cast<uint32_t*>(args.heads.to[blockIdx.y]) + token * p.head_words();
  int2* const list = reinterpret_cast<int2*>(best_list());
  scratch.clear();
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  if (candidates <= args.top_k) return;
  choose_head(scratch, args.scores + static_cast<size_t>(blockIdx.x) * args.stride, count, p.head, list);
#pragma unroll 1
  for (int i = threadIdx.x; i < p.head; i += blockDim.x) {
    const bool real = i < scratch.placed;
    to[i] = ~__float_as_uint(real ? comparable(__int_as_float(list[i].x)) : -INFINITY);
    to[p.head + i] = ~(real ? args.stripe.position(list[i].y) : p.no_position(args.stripe, i));
  }
  if (threadIdx.x < PROPOSAL_TRAILER) to[2 * p.head + threadIdx.x] = ~__float_as_uint(sort_key_value(scratch.best_left));
}

// Grid: tokens, the members that each proposal goes to (strided), and planes for any polled heads and any queries. With few tokens,
// blocks that repeat the selection are quicker than one that sends to all.
KERNEL(1024, propose_positions, Proposing) {
  __shared__ uint32_t best_after_head;
  if (!args.proposals.polled) pdl_launch_dependents();
  if (blockIdx.z > args.proposals.polled) return send_queries(args.queries, args.first_token + blockIdx.x);
  if (blockIdx.z > 0) return send_head(args, args.first_token + blockIdx.x);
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
  const auto score_of = [&](int i) { return i < proposed ? scores.at(best_list()[i]) : -INFINITY; };
  const auto position_of = [&](int i) { return i < proposed ? args.stripe.position(best_list()[i]) : p.no_position(args.stripe, i); };
  best_after_head = 1;  // With nothing after the head this is a NaN, which no cutoff falls short of.
  pdl_wait();
  pdl_launch_dependents();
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
  char* heads;    // polled, in a slot of head_slot_bytes for each member
  int head_slot_bytes;
  Outbox outbox;  // cutoffs
  Winners winners;
  int count;      // the step's tokens
  // A rank that runs alone gets back cutoffs of other tokens, which would leave it anything from no key to all. It keeps this
  // many instead, as it would among peers. It also moves its proposal's positions to the stripe that each copy stands for.
  int lone_share;
};

// Keeps those of this rank's proposal that make a cutoff.
DEVICE void keep_own_winners(const Merging& args, int index, const Token& token, const float* proposal, int length, Cutoff cutoff, int count) {
  const int kept = args.winners.keep(index, token, args.stripe, count, args.stripe.count(token.position + 1), [&](int i) {
    const int position = __float_as_int(proposal[length + i]);
    return cutoff.admits(proposal[i], position) && position < NO_POSITION ? args.stripe.count(position) : -1;
  });
  if (threadIdx.x == 0) args.winners.counts[index] = kept;
}

// Run by the whole block. Waits for the group's heads for a token, and moves them to shared memory.
DEVICE void receive_heads(const Merging& args, int token, uint4* to) {
  constexpr int LOADS = 5;  // in flight together
  // Every so many warps have a member's.
  const int pieces = args.proposals.head_words() / 4, warps = blockDim.x / 32, shares = max(warps / args.stripe.degree, 1), share = warp_id() % shares;
  Watchdog::Patience patience;
#pragma unroll 1
  for (int member = warp_id() / shares; member < args.stripe.degree; member += warps / shares) {
    uint4* const from = reinterpret_cast<uint4*>(args.heads + member * args.head_slot_bytes) + token * pieces;
#pragma unroll 1
    for (int first = 32 * share + lane_id(); first < pieces; first += 32 * LOADS * shares) {
      const auto index = [&](int n) { return first + 32 * n * shares; };
      uint4 words[LOADS];
      bool late;
      do {
        late = false;
#pragma unroll
        for (int n = 0; n < LOADS; n++) words[n] = poll(from + (index(n) < pieces ? index(n) : first));
#pragma unroll
        for (int n = 0; n < LOADS; n++) late |= min(min(words[n].x, words[n].y), min(words[n].z, words[n].w)) == 0;
      } while (late && !args.inbox.barrier.watchdog.expired(patience, args.inbox.barrier.first_rank + member));
#pragma unroll
      for (int n = 0; n < LOADS; n++)
        if (index(n) < pieces) to[member * pieces + index(n)] = {~words[n].x, ~words[n].y, ~words[n].z, ~words[n].w}, from[index(n)] = {};
    }
  }
  __syncthreads();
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
  if (args.stripe.ratio_log2 > 0) {  // A block's positions are spread over the ranks, so each lists all the winners.
    args.winners.keep(index, token, args.stripe, scores.count, args.stripe.candidates(token), [&](int i) { return cutoff.admits(scores.at(i), scores.position(i)) ? scores.position(i) : -1; });
  } else if (args.proposals.to_all) {
    keep_own_winners(args, index, token, proposals + args.stripe.index * step, length, cutoff, taken);
  } else if (threadIdx.x < args.stripe.degree) {
    reinterpret_cast<Cutoff*>(args.outbox.to[threadIdx.x])[slot] = cutoff;
  }
  return true;
}

// A block for each token that this rank merges. With polled heads those are a second plane, and the first only passes the barrier.
KERNEL(1024, merge_proposals, Merging) {
  pdl_launch_dependents();
  const Proposals& p = args.proposals;
  const int slot = blockIdx.x, index = p.to_all ? slot : slot * args.stripe.degree + args.stripe.index, top_k = args.winners.top_k;
  const Token token = args.tokens[min(index, args.count - 1)];
  const bool merges = index < args.count && args.stripe.candidates(token) > top_k && blockIdx.z == p.polled;
  if (p.to_all) args.winners.prefetch(token);
  bool polls = p.polled && merges;
  float* const heads = reinterpret_cast<float*>(best_list() + (top_k + MOST_COMPARED + 3) / 4 * 4);
  if (polls) receive_heads(args, index, reinterpret_cast<uint4*>(heads));
#pragma unroll 1
  for (int taken = p.head;; taken = p.length, polls = false) {
    if (!polls) pdl_wait(), args.inbox.barrier.pass();
    if (!merges) return;
    const float* proposals = polls ? heads : args.inbox.from<float>(0) + p.offset(slot);
    if (merge_entries(args, slot, index, token, proposals, polls ? p.head_words() : args.inbox.slot_bytes / 4, polls ? p.head : p.length, taken, !polls && taken == p.length)) return;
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
  keep_own_winners(args, index, token, proposal, p.length, args.lone_share ? Cutoff{-INFINITY, INT_MAX} : cutoff, args.lone_share ? args.lone_share : after_head >= cutoff.score ? p.length : p.head);
}
