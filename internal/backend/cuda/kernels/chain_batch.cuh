// What the warps of gemv_chain_batch.cu know of a stage's shared memory, and how its activations get there.
#pragma once

#include "chain_groups.cuh"

// Each token has a row of activations, and a gap that puts the next in other banks. The sums follow, as [job][token][row].
struct StagedRows {
  char* first;
  int row_bytes;

  DEVICE StagedRows(const ChainStage& stage, const ChainMemory& m) : first(m.activations), row_bytes(2 * stage.columns + 16) {}

  DEVICE char* row(int token) const { return first + token * row_bytes; }
  DEVICE float* sums(const Chain& args) const { return reinterpret_cast<float*>(row(args.tokens)); }
};

// Run by the workers. Brings a product's input to shared memory.
DEVICE void stage_input(const Chain& args, const ChainStage& stage, int copy, const StagedRows& rows) {
  constexpr int AT_ONCE = 4;
  const uint4* const from = reinterpret_cast<const uint4*>(stage.in.staged + copy * stage.in.head_step);
  const int pieces = stage.columns >> 3, skipped = (stage.in.stride >> 3) - pieces;
#pragma unroll 1
  for (int start = 32 * warp_id(); start < args.tokens * pieces; start += AT_ONCE * WORKER_THREADS) {
    const auto index = [&](int n) { return start + n * WORKER_THREADS + lane_id(); };
    int tokens[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++) tokens[n] = small_quotient(index(n), pieces);
    uint4 loaded[AT_ONCE];
    receive(loaded, stage.polled, [&](int n) { return from + (index(n) + tokens[n] * skipped); }, [&](int n) { return tokens[n] < args.tokens; });
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++)
      if (tokens[n] < args.tokens) reinterpret_cast<uint4*>(rows.first)[index(n) + tokens[n]] = loaded[n];
  }
  barrier_sync(1, WORKER_THREADS);
}

// The hidden rows that a job of the experts' last product reads, as a worker has them.
struct HiddenRows {
  int slot, first_piece, pieces;  // The first two are those of token lane % 8.
  uint32_t members;               // a bit for each token that is in the group

  DEVICE HiddenRows(const Chain& args, const ChainStage& stage, const BatchState& state, const JobUse& use) : pieces(8 * use.chunks * slices_of(use.type)) {
    const int token = lane_id() % CHAIN_TOKENS;
    slot = token >= args.tokens ? NO_SLOT : use.slot == SHARED_GROUP ? args.router.used : state.groups.slots[use.slot][token];
    first_piece = token * (stage.columns >> 3) + slot * (stage.in.head_step >> 3) + 8 * use.slice;
    members = __ballot_sync(ALL_LANES, slot != NO_SLOT) & (1 << CHAIN_TOKENS) - 1;
  }

  // Calls visit(from, to, wanted) for a piece in each lane at a time.
  template <class Visit>
  DEVICE void each_piece(const ChainStage& stage, const StagedRows& rows, Visit visit) const {
#pragma unroll 1
    for (uint32_t left = members; left != 0; left &= left - 1) {
      const int token = __ffs(left) - 1, first = __shfl_sync(ALL_LANES, first_piece, token) + lane_id();
#pragma unroll 1
      for (int i = 0; i < pieces; i += 32)
        visit(reinterpret_cast<const uint4*>(stage.in.staged) + (first + i), reinterpret_cast<uint4*>(rows.first) + (first + i + token), i + lane_id() < pieces);
    }
  }

  // A read takes microseconds while the weights stream, so they are copied a job ahead, whether or not they have come.
  DEVICE void fetch(const ChainStage& stage, const StagedRows& rows) const {
    each_piece(stage, rows, [](const uint4* from, uint4* to, bool wanted) { copy_async<false>(shared_address(to), from, wanted); });
    commit_copies();
  }

  DEVICE void await(const ChainStage& stage, const StagedRows& rows) const {
    for (;; fetch(stage, rows)) {
      bool late = false;
      await_copies<0>();
      each_piece(stage, rows, [&](const uint4*, uint4* to, bool wanted) { late |= wanted && !has_come(*to); });
      if (!__any_sync(ALL_LANES, late)) return __syncwarp();
    }
  }

  // This lane's address for ldmatrix. A token that is not in the group reads another's row.
  DEVICE uint32_t fragments(const StagedRows& rows) const {
    const int token = slot != NO_SLOT ? lane_id() % CHAIN_TOKENS : __ffs(members) - 1;
    return shared_address(rows.first) + 16 * (__shfl_sync(ALL_LANES, first_piece, token) + token + lane_id() / 8);
  }
};
