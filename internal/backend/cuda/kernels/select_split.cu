// The kernels of selection with a split cache, whose messages wait at barriers. See proposals.cuh.
#include "proposals.cuh"

// Grid: tokens, the members that each proposal goes to (strided), and a plane for any queries. With few tokens, blocks that repeat the
// selection are quicker than one that sends to all.
KERNEL(1024, propose_positions, Proposing) {
  pdl_launch_dependents();
  if (blockIdx.z > 0) send_queries(args.queries, args.first_token + blockIdx.x, blockIdx.y, gridDim.y);
  else propose(args, args.first_token + blockIdx.x, blockIdx.y, gridDim.y);
}

// A block for each token that this rank merges.
KERNEL(1024, merge_proposals, Merging) {
  pdl_launch_dependents();
  const Proposals& p = args.proposals;
  const int slot = blockIdx.x, index = p.to_all ? slot : slot * args.stripe.degree + args.stripe.index;
  const Token token = args.tokens[min(index, args.count - 1)];
  if (p.to_all) args.winners.prefetch(token);
  pdl_wait();
  args.inbox.barrier.pass();
  if (index >= args.count || args.stripe.candidates(token) <= args.winners.top_k) return;
  // In turns, a lone rank gets the proposals of several tokens for one. Their scales differ, which those of peers' would not.
  const bool takes_any = args.lone_share && !p.to_all;
#pragma unroll 1
  for (int taken = p.head;; taken = p.length)
    if (merge_entries(args, slot, index, token, args.inbox.from<float>(0) + p.offset(slot), args.inbox.slot_bytes / 4, p.length, taken, takes_any || taken == p.length)) return;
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
  keep_own_winners(args, index, token, proposal, reinterpret_cast<const int*>(proposal + p.length), args.lone_share ? Cutoff{-INFINITY, INT_MAX} : cutoff, args.lone_share ? args.lone_share : after_head >= cutoff.score ? p.length : p.head);
}
