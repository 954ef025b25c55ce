// Selection with a split cache in decode. Ranks send each other only a head for each token, as a polled message, and all merge them.
// If those do not settle the cutoff, all find so, and exchange whole proposals. See proposals.cuh.
#include "proposal_head.cuh"
#include "proposals.cuh"

// A slot has each token's head: its entries, as a score and a position, and then each part's best score that it left out. All bits are
// inverted. A word for each token follows, which says that its whole proposal has come.
struct HeadMessages {
  Outbox outbox;
  char* slots;
  int slot_bytes;
  int entries;  // of a head; a multiple of 2 * HEAD_PARTS

  DEVICE int words() const { return 2 * entries + HEAD_PARTS; }
  DEVICE uint32_t* from(int member, int token) const { return reinterpret_cast<uint32_t*>(slots + member * slot_bytes) + token * words(); }
  DEVICE uint32_t* to(int member, int token) const { return reinterpret_cast<uint32_t*>(outbox.to[member]) + token * words(); }
};

struct HeadProposing {
  Proposing proposing;
  HeadMessages heads;
  int tokens;
};

// Every member gets the same bits, so all come to the same decision.
DEVICE void send_head(const HeadProposing& args, int token, int part) {
  __shared__ HeadScratch shared_scratch;
  HeadScratch& scratch = *pinned(&shared_scratch);
  const Proposing& own = args.proposing;
  const int candidates = own.stripe.candidates(own.tokens[token]), count = (own.stripe.count(candidates) - part + HEAD_PARTS - 1) / HEAD_PARTS;
  const int most = args.heads.entries / HEAD_PARTS, members = args.heads.outbox.members;
  int2* const list = pinned(reinterpret_cast<int2*>(best_list()));
  const auto message = [&](int turn) { return turn < members ? args.heads.to(args.heads.outbox.member(turn), token) : nullptr; };
  uint32_t* to = message(warp_id());
  scratch.clear();
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  if (candidates <= own.top_k) return;
  choose_head(scratch, own.scores + static_cast<size_t>(token) * own.stride + part, count, most, list);
  const auto inverted = [&](int i) {
    const int2 entry = list[i];
    const bool real = i < scratch.placed;
    return uint2{~__float_as_uint(real ? __int_as_float(entry.x) : -INFINITY), ~static_cast<uint32_t>(real ? own.stripe.position(HEAD_PARTS * entry.y + part) : NO_POSITION)};
  };
#pragma unroll 1
  for (int turn = warp_id(); to; to = message(turn += blockDim.x / 32)) {
#pragma unroll 2
    for (int i = 2 * lane_id(); i < most; i += 64) {
      const uint2 first = inverted(i), second = inverted(i + 1);
      *reinterpret_cast<uint4*>(to + 2 * (part * most + i)) = {first.x, first.y, second.x, second.y};
    }
    if (lane_id() == 0) to[2 * args.heads.entries + part] = ~__float_as_uint(sort_key_value(scratch.best_left));
  }
}

// The first blocks make the heads' parts. Any others send a token's queries each.
KERNEL_FITTING(2, 512, propose_heads, HeadProposing) {
  const int spare = blockIdx.x - HEAD_PARTS * args.tokens;
  if (spare < 0) return send_head(args, blockIdx.x / HEAD_PARTS, blockIdx.x % HEAD_PARTS);
  pdl_launch_dependents();
  send_queries(args.proposing.queries, spare, 0, 1);
}

EXPORT constexpr int MERGE_HEADS_THREADS = 512;  // at most, since with more it would spill

struct HeadMerging {
  Merging merging;
  Proposing proposing;
  HeadMessages heads;
};

// Run by the whole block. Waits for the group's heads for a token, clears their places, and moves their entries to shared memory. Some
// threads return the best score that a member left out, and the others a NaN.
DEVICE float receive_heads(const Merging& args, const HeadMessages& heads, int token, float* scores, int* positions) {
  constexpr int LOADS = 4;  // in flight together, each of two entries
  const Barrier& group = args.inbox.barrier;
  // Every so many warps have a member's.
  const int warps = blockDim.x / 32, shares = max(warps / args.stripe.degree, 1), pairs = heads.entries / 2;
  float left_out = NAN;
  Watchdog::Patience patience;
#pragma unroll 1
  for (int member = warp_id() / shares; member < args.stripe.degree; member += warps / shares) {
    uint4* const from = reinterpret_cast<uint4*>(heads.from(member, token));
    const int shift = args.lone_share ? member - args.stripe.index : 0;
#pragma unroll 1
    for (int first = warp_id() % shares * 32 + lane_id(); first < pairs; first += 32 * LOADS * shares) {
      const auto index = [&](int n) { return n < LOADS ? first + 32 * n * shares : pairs; };
      const auto wanted = [&](int n) { return n < LOADS ? index(n) < pairs : first == 0; };
      uint4 words[LOADS + 1];
      bool late;
      do {
        late = false;
#pragma unroll
        for (int n = 0; n <= LOADS; n++) words[n] = poll(from + (wanted(n) ? index(n) : first));
#pragma unroll
        for (const uint4& w : words) late |= !has_come(w);
      } while (late && !group.watchdog.expired(patience, group.first_rank + member));
#pragma unroll
      for (int n = 0; n <= LOADS; n++) {
        if (!wanted(n)) continue;
        const uint4 w = {~words[n].x, ~words[n].y, ~words[n].z, ~words[n].w};
        from[index(n)] = {};
        if (n == LOADS) left_out = fmaxf(left_out, fmaxf(fmaxf(__uint_as_float(w.x), __uint_as_float(w.y)), fmaxf(__uint_as_float(w.z), __uint_as_float(w.w))));
        else reinterpret_cast<uint2*>(scores)[member * pairs + index(n)] = {w.x, w.z}, reinterpret_cast<uint2*>(positions)[member * pairs + index(n)] = {w.y + shift, w.w + shift};
      }
    }
  }
  __syncthreads();
  return left_out;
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
KERNEL(MERGE_HEADS_THREADS, merge_heads, HeadMerging) {
  pdl_launch_dependents();
  const Merging& merging = args.merging;
  if (blockIdx.x == 0) return pdl_wait(), merging.inbox.barrier.pass();
  const Proposals& p = merging.proposals;
  const int index = blockIdx.x - 1, top_k = merging.winners.top_k;
  const Token token = merging.tokens[index];
  if (merging.stripe.candidates(token) <= top_k) return;
  merging.winners.prefetch(token);
  const int entries = args.heads.entries, count = merging.stripe.degree * entries;
  float* const scores = pinned(reinterpret_cast<float*>(best_list() + (top_k + MOST_COMPARED + 3) / 4 * 4));
  int* const positions = reinterpret_cast<int*>(scores + count);
  const float left_out = receive_heads(merging, args.heads, index, scores, positions);
  const Scores heads(count, [&](int i) { return scores + i; }, [&](int i) { return positions[i]; });
  const Cutoff cutoff = find_best<false>(heads, top_k, best_list());
  const int own = merging.stripe.index * entries;
  if (!__syncthreads_or(left_out >= cutoff.score)) return keep_admitted(merging, index, token, cutoff, heads, scores + own, positions + own, entries);
  propose(args.proposing, index, 0, 1);
  await_proposals(merging, args.heads, index);
  merge_entries(merging, index, index, token, merging.inbox.from<float>(0) + p.offset(index), merging.inbox.slot_bytes / 4, p.length, p.length, true);
}
