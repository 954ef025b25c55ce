// Selection with a split cache in decode. Ranks send each other only a head for each token, as a polled message. With few tokens all merge
// them, and otherwise one does and sends the cutoff. If the heads do not settle that, all exchange whole proposals. See proposals.cuh.
#include "head_cutoff.cuh"
#include "proposals.cuh"

EXPORT constexpr int HEAD_TRAILER = HEAD_PARTS + 4;  // words

// A slot has each token's head: its entries, as a score and an inverted position, then each part's bound on the scores that it left out, and
// then room for a cutoff, which is like an entry. A word for each token follows, which says that its whole proposal has come.
struct HeadMessages {
  Outbox outbox;
  char* slots;
  int slot_bytes;
  int entries;  // of a head; a multiple of 2 * HEAD_PARTS
  int cutoffs;  // They are exchanged.
  int in_turn;  // The members take the tokens in turn. A rank that runs alone stands for each.

  DEVICE int words() const { return 2 * entries + HEAD_TRAILER; }
  DEVICE uint32_t* from(int member, int token) const { return reinterpret_cast<uint32_t*>(slots + member * slot_bytes) + token * words(); }
  DEVICE uint32_t* to(int member, int token) const { return reinterpret_cast<uint32_t*>(outbox.to[member]) + token * words(); }
  DEVICE int merger(int token) const { return in_turn ? token - small_quotient(token, outbox.members) * outbox.members : outbox.own; }
};

// A word that is not zero, and compares as the score does.
DEVICE uint32_t polled_score(float score) { return score == 0 ? 0x80000000 : __float_as_uint(score); }

struct HeadProposing {
  Proposing proposing;
  HeadMessages heads;
  int tokens;
};

// Every member gets the same bits, so all come to the same decision. A thread sends one member a pair of entries.
DEVICE void send_head(const HeadProposing& args, int token, int part) {
  RadixScratch& scratch = *pinned(&radix_scratch());
  const Proposing& own = args.proposing;
  const HeadMessages& heads = args.heads;
  const int candidates = own.stripe.candidates(own.tokens[token]), count = (own.stripe.count(candidates) - part + HEAD_PARTS - 1) / HEAD_PARTS;
  if (candidates <= own.top_k) return pdl_wait();
  const int most = heads.entries / HEAD_PARTS, turn = small_quotient(threadIdx.x, most / 2), pair = threadIdx.x - turn * (most / 2);
  const int member = heads.outbox.member(min(turn, heads.outbox.members - 1));
  const bool sends = turn < heads.outbox.members && (!heads.in_turn || member == heads.outbox.own || member == heads.merger(token));
  uint32_t *const entries = kept(heads.to(member, token) + 2 * part * most + 4 * pair), *const bounds = kept(heads.to(member, token) + 2 * heads.entries + part);
  uint2* const list = pinned(reinterpret_cast<uint2*>(best_list()));
  if (threadIdx.x < most) list[threadIdx.x] = {__float_as_uint(-INFINITY), 0};
  clear_bins(scratch);
  __syncthreads();
  const float bound = choose_head(scratch, own.scores + static_cast<size_t>(token) * own.stride + part, count, most, list, [] { pdl_wait(), pdl_launch_dependents(); });
  const uint4 two = reinterpret_cast<const uint4*>(list)[pair];
  const auto position = [&](uint32_t index) { return ~static_cast<uint32_t>(own.stripe.position(HEAD_PARTS * index + part)); };
  store_if(entries, uint4{polled_score(__uint_as_float(two.x)), position(two.y), polled_score(__uint_as_float(two.z)), position(two.w)}, sends);
  store_if(bounds, polled_score(bound), sends && pair == 0);
}

// The first blocks make the heads' parts. Any others send a token's queries each.
KERNEL_FITTING(2, HEAD_THREADS, propose_heads, HeadProposing) {
  __builtin_assume(blockDim.x == HEAD_THREADS);
  const int spare = blockIdx.x - HEAD_PARTS * args.tokens;
  if (spare < 0) return send_head(args, blockIdx.x / HEAD_PARTS, blockIdx.x % HEAD_PARTS);
  pdl_launch_dependents();
  send_queries(args.proposing.queries, spare, 0, 1);
}

struct HeadMerging {
  Merging merging;
  Proposing proposing;
  HeadMessages heads;
};

// The heads of some members for a token, in shared memory.
struct ReceivedHeads {
  float *scores, *bounds;  // the second by member
  int* positions;
  float2 held[MERGED_PAIRS];  // as find_cutoff needs

  // Run by the whole block. It waits for them, and clears their places.
  DEVICE void receive(const Merging& args, const HeadMessages& heads, int token, int first_member, int members) {
    const Barrier& group = args.inbox.barrier;
    const int pairs = heads.entries / 2;
    const uint32_t none = __float_as_uint(-INFINITY);
    uint4 *from[MERGED_PAIRS + 1], words[MERGED_PAIRS + 1];
    int senders[MERGED_PAIRS + 1];
    bool wanted[MERGED_PAIRS + 1];
#pragma unroll
    for (int n = 0; n <= MERGED_PAIRS; n++) {
      const int pair = n * HEAD_THREADS + threadIdx.x, turn = n < MERGED_PAIRS ? small_quotient(pair, pairs) : threadIdx.x;
      senders[n] = first_member + turn, wanted[n] = turn < members;
      from[n] = kept(reinterpret_cast<uint4*>(heads.from(senders[n], token)) + (n < MERGED_PAIRS ? pair - turn * pairs : pairs));
      words[n] = {none, none, none, none};
    }
    Watchdog::Patience patience;
    for (int late = 0; late >= 0;) {
#pragma unroll
      for (int n = 0; n <= MERGED_PAIRS; n++)
        if (wanted[n]) words[n] = poll(from[n]);
      late = -1;
#pragma unroll
      for (int n = 0; n <= MERGED_PAIRS; n++) late = has_come(words[n]) ? late : senders[n];
      if (late >= 0 && group.watchdog.expired(patience, group.first_rank + late)) break;
    }
#pragma unroll
    for (int n = 0; n < MERGED_PAIRS; n++) {
      const uint32_t shift = args.lone_share ? senders[n] - args.stripe.index : 0;
      held[n] = {__uint_as_float(words[n].x), __uint_as_float(words[n].z)};
      reinterpret_cast<float2*>(scores)[n * HEAD_THREADS + threadIdx.x] = held[n];
      reinterpret_cast<uint2*>(positions)[n * HEAD_THREADS + threadIdx.x] = {~words[n].y + shift, ~words[n].w + shift};
    }
    const uint4 parts = words[MERGED_PAIRS];
    if (threadIdx.x < 32) bounds[threadIdx.x] = fmaxf(fmaxf(__uint_as_float(parts.x), __uint_as_float(parts.y)), fmaxf(__uint_as_float(parts.z), __uint_as_float(parts.w)));
    __syncthreads();
#pragma unroll
    for (int n = 0; n <= MERGED_PAIRS; n++) store_if(from[n], uint4{}, wanted[n]);
  }
};

// Run by the whole block. The token's merger sends its cutoff, and every member gets that.
DEVICE Cutoff exchange_cutoff(const Merging& args, const HeadMessages& heads, int token, Cutoff cutoff) {
  __shared__ Cutoff received;
  const int merger = heads.merger(token), at = 2 * heads.entries + HEAD_PARTS;
  if (merger == heads.outbox.own && threadIdx.x < heads.outbox.members)
    store_if(heads.to(threadIdx.x, token) + at, uint2{polled_score(cutoff.score), ~static_cast<uint32_t>(cutoff.position)}, true);
  if (threadIdx.x == 32) {
    uint2* const from = reinterpret_cast<uint2*>(heads.from(merger, token) + at);
    Watchdog::Patience patience;
    uint2 words;
    do words = poll(from);
    while (!has_come(words) && !args.inbox.barrier.watchdog.expired(patience, args.inbox.barrier.first_rank + merger));
    received = {__uint_as_float(words.x), static_cast<int>(~words.y)}, *from = {};
  }
  __syncthreads();
  return received;
}

// Run by the whole block, once it has sent a token's whole proposal. Waits for the group's.
DEVICE void await_proposals(const Merging& args, const HeadMessages& heads, int token) {
  __threadfence_system();
  __syncthreads();
  if (const int member = threadIdx.x; member < args.stripe.degree) {
    asm volatile("st.release.sys.u32 [%0], 1;" ::"l"(heads.to(member, args.count) + token) : "memory");
    uint32_t seen;
    Watchdog::Patience patience;
    do asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(heads.from(member, args.count) + token) : "memory");
    while (!seen && !args.inbox.barrier.watchdog.expired(patience, args.inbox.barrier.first_rank + member));
    heads.from(member, args.count)[token] = 0;
  }
  __syncthreads();
}

// The first block passes a barrier, after which the queries are there. Each other has a token.
KERNEL(HEAD_THREADS, merge_heads, HeadMerging) {
  __builtin_assume(blockDim.x == HEAD_THREADS);
  __shared__ float bounds[32];
  pdl_launch_dependents();
  const Merging& merging = args.merging;
  if (blockIdx.x == 0) return pdl_wait(), merging.inbox.barrier.pass();
  const Proposals& p = merging.proposals;
  const int index = blockIdx.x - 1, top_k = merging.winners.top_k, entries = args.heads.entries, degree = merging.stripe.degree;
  const Token token = merging.tokens[index];
  if (merging.stripe.candidates(token) <= top_k) return;
  merging.winners.prefetch(token);
  RadixScratch& scratch = *pinned(&radix_scratch());
  clear_bins(scratch);
  float* const scores = pinned(reinterpret_cast<float*>(best_list()));
  ReceivedHeads heads = {scores, pinned(bounds), reinterpret_cast<int*>(scores + MERGED_ENTRIES)};
  const bool merges = args.heads.merger(index) == merging.stripe.index;
  const int own = merges ? merging.stripe.index * entries : 0;
  // A part's first half is seldom padding.
  const int sampled = lane_id() % (degree * HEAD_PARTS) * (entries / HEAD_PARTS) + lane_id() * (entries / HEAD_PARTS) / 64;
  heads.receive(merging, args.heads, index, merges ? 0 : merging.stripe.index, merges ? degree : 1);
  const Scores all(degree * entries, [&](int i) { return scores + i; }, [&](int i) { return heads.positions[i]; });
  Cutoff cutoff = {};
  if (merges) {
    const float bound = heads.bounds[lane_id()];
    cutoff = find_cutoff(scratch, all, heads.held, scores[sampled], top_k);
    if (__any_sync(ALL_LANES, bound >= cutoff.score)) cutoff.score = -INFINITY;
  }
  if (args.heads.cutoffs) cutoff = exchange_cutoff(merging, args.heads, index, cutoff);
  if (cutoff.score > -INFINITY) return keep_admitted(merging, index, token, cutoff, all, scores + own, heads.positions + own, entries);
  __syncthreads();
  propose(args.proposing, index, 0, 1);
  await_proposals(merging, args.heads, index);
  merge_entries(merging, index, index, token, merging.inbox.from<float>(0) + p.offset(index), merging.inbox.slot_bytes / 4, p.length, p.length, true);
}
