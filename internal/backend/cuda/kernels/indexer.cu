// The DSA indexer: cache the keys, and score this rank's for every token. select.cu or select_split.cu keeps the best.
// A token that can see no more than top_k positions attends to them all, and is passed over here.
#include "scoring.cuh"
#include "wgmma.cuh"

// A block for each token, and a warp for each job. For few tokens the absorption of the queries does this instead, in extra blocks.
KERNEL_FITTING(4, 32 * INDEX_JOBS, cache_index, IndexRows) {
  pdl_launch_dependents();
  // The queries can be on their way while the rotations are computed.
  if (args.jobs > 1 && 32 * threadIdx.x < args.heads * INDEX_SIZE) prefetch_l2(args.query + static_cast<size_t>(blockIdx.x) * args.query_stride + 32 * threadIdx.x);
  write_index_rows(args, blockIdx.x, warp_id());
}

DEVICE const uint4* queries_of(const Scoring& args, int index) { return reinterpret_cast<const uint4*>(args.queries + static_cast<size_t>(index) * args.padded_heads * INDEX_SIZE); }
DEVICE const float* weights_of(const Scoring& args, int index) { return args.head_weights + static_cast<size_t>(index) * args.padded_heads; }

// A warp takes the block's tokens past its keys. Grid: runs of 256 keys, runs of 32 tokens.
KERNEL_FITTING(2, 256, score_positions, Scoring) {
  pdl_launch_dependents();
  const int first_token = args.first_token + 32 * blockIdx.y, end_token = min(first_token + 32, args.end_token), first_key = 32 * (8 * blockIdx.x + warp_id());
  const Token mine = args.tokens[min(first_token + lane_id(), end_token - 1)];
  const int my_count = args.stripe.scored(mine, args.top_k);
  pdl_wait();
  HeldKeys held;
  for (int index = first_token, loaded_table = -1; index < end_token; index++) {
    const int count = __shfl_sync(ALL_LANES, my_count, index - first_token), table = __shfl_sync(ALL_LANES, mine.table, index - first_token);
    if (count <= first_key) continue;
    if (table != loaded_table) held.find(args, table, first_key, __reduce_max_sync(ALL_LANES, mine.table == table ? my_count : 0) - 1), held.load<false>(args);
    loaded_table = table;
    held.score(args, queries_of(args, index), weights_of(args, index), index, first_key, count);
  }
}

// Run by a block of 256 threads. Starts copying a token's queries, and then their weights.
DEVICE void stage_queries(const Scoring& args, int index, uint4* to) {
  const int pieces = args.padded_heads * (INDEX_SIZE / 8);
#pragma unroll 2
  for (int i = threadIdx.x; i < pieces; i += 256) copy_async<false>(shared_address(to + i), queries_of(args, index) + i, true);
  copy_async<false>(shared_address(to + pieces + threadIdx.x), weights_of(args, index) + 4 * threadIdx.x, 4 * threadIdx.x < args.padded_heads);
  commit_copies();
}

// For decode. A block keeps its token's queries and weights in shared memory. Grid: shares of the keys, tokens.
KERNEL_FITTING(2, 256, score_token_positions, Scoring) {
  extern __shared__ uint4 staged[];
  pdl_launch_dependents();
  const int index = args.first_token + blockIdx.y;
  KeyRuns runs(args, args.tokens[index], blockIdx.x, gridDim.x);
  runs.find(runs.first, true);
  if (32 * blockIdx.x >= runs.count) return blockIdx.x == 0 ? pdl_wait() : void();
  pdl_wait();
  stage_queries(args, index, staged);
#pragma unroll 1
  for (bool met = false; runs.any_left() || !met; runs.first += runs.step, met = true) {
    runs.load(true);
    if (!met) await_copies<0>(), __syncthreads();
    if (runs.any_left()) runs.score(staged, index);
  }
}

// As that for a token and its drafts, two of which share a read of the keys. Those of earlier steps need not wait. Grid: shares of the
// keys, pairs of one sequence's tokens.
KERNEL_FITTING(2, 256, score_pair_positions, Scoring) {
  extern __shared__ uint4 staged[];
  pdl_launch_dependents();
  const int index = args.first_token + 2 * blockIdx.y, step = args.padded_heads * (INDEX_SIZE / 8) + args.padded_heads / 4;
  const Token second = args.tokens[index + 1];
  const int first_count = args.stripe.scored(args.tokens[index], args.top_k);
  KeyRuns runs(args, second, blockIdx.x, gridDim.x);
  if (32 * blockIdx.x >= runs.count) return blockIdx.x == 0 ? pdl_wait() : void();
  const bool early = runs.first + 32 <= args.stripe.count(max(args.stripe.candidates(second) - index - 2, 0));
  runs.find(runs.first, !early);
  if (!early) pdl_wait();
  runs.load(true);
  pdl_wait();
  stage_queries(args, index, staged), stage_queries(args, index + 1, staged + step);
  await_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (; runs.any_left(); runs.first += runs.step, runs.load(true)) {
#pragma unroll 1
    for (int i = 0; i < 2; i++) runs.score(staged + i * step, index + i, i ? runs.count : first_count);
  }
}

// A block of score_prompt_positions keeps the queries of PROMPT_TOKENS tokens in shared memory, with PROMPT_HEADS each.
EXPORT constexpr int PROMPT_TOKENS = 16, PROMPT_HEADS = 32, PROMPT_KEYS = 3 * 64, PROMPT_THREADS = 2 * PROMPT_KEYS;
EXPORT constexpr int PROMPT_SHARED_BYTES = PROMPT_TOKENS * PROMPT_HEADS * INDEX_SIZE * 2 + PROMPT_TOKENS * PROMPT_HEADS * 4;
static_assert(PROMPT_SHARED_BYTES <= 227 << 10 && PROMPT_THREADS * 160 + 128 * 32 <= 64 << 10);

// Scores by wgmma, which only Hopper has, with the bits of score_positions: both add in the same order. Keys are the rows,
// 64 for each warpgroup, and the heads of 4 tokens the columns, so most of the weighted sum stays in one lane.
// Grid: runs of PROMPT_KEYS keys (strided), runs of PROMPT_TOKENS tokens. It leaves room for broadcast_beside.
KERNEL_WITHIN(160, score_prompt_positions, Scoring) {
#if HAS_WGMMA
  constexpr int PANEL_BYTES = 4 * PROMPT_HEADS * 128, QUERY_BYTES = PROMPT_TOKENS * PROMPT_HEADS * INDEX_SIZE * 2;
  extern __shared__ __align__(1024) char memory[];  // two panels of 64 columns for each 4 tokens, then the heads' weights
  pdl_wait();  // The next kernel may be one that runs beside this, and does not wait.
  pdl_launch_dependents();
  const int lane = lane_id(), quad = lane % 4, first_token = args.first_token + blockIdx.y * PROMPT_TOKENS;
  const int tokens = min(PROMPT_TOKENS, args.end_token - first_token);
  const Token mine = args.tokens[first_token + min(lane, tokens - 1)];
  const int my_count = lane >= tokens ? 0 : args.stripe.scored(mine, args.top_k);
  if (__reduce_max_sync(ALL_LANES, my_count) <= PROMPT_KEYS * blockIdx.x) return;

  // Head 8m + g takes column 8m + 2(g%4) + g/4 of its token, so that a lane has the heads that score_positions adds first.
  const uint4* queries = reinterpret_cast<const uint4*>(args.queries + static_cast<size_t>(first_token) * PROMPT_HEADS * INDEX_SIZE);
#pragma unroll 8
  for (int i = threadIdx.x; i < tokens * 512; i += PROMPT_THREADS) {
    const uint4 q = queries[i];
    const int step = i / 32 % 8, row = i / 256 % 8 * 16 + lane / 4 % 4 * 2 + lane / 16;
    char* panel = memory + (i / 2048 * 2 + step / 4) * PANEL_BYTES + 4 * quad;
    const auto place = [&](int down, int piece) -> uint32_t& { return *reinterpret_cast<uint32_t*>(panel + swizzled(row + down, step % 4 * 2 + piece)); };
    place(0, 0) = q.x, place(8, 0) = q.y, place(0, 1) = q.z, place(8, 1) = q.w;
  }
  float* weights = reinterpret_cast<float*>(memory + QUERY_BYTES);  // [token][g%4][g/4][m]
  for (int i = threadIdx.x; i < tokens * PROMPT_HEADS; i += PROMPT_THREADS)
    weights[i - lane + quad * 8 + lane / 4 % 2 * 4 + lane / 8] = args.head_weights[static_cast<size_t>(first_token) * PROMPT_HEADS + i];
  publish_to_wgmma();
  __syncthreads();

  const int warpgroup_key = PROMPT_KEYS * blockIdx.x + warp_id() / 4 * 64, own_key = warp_id() % 4 * 16 + lane / 4;
  for (uint32_t left = __ballot_sync(ALL_LANES, my_count > 0); left != 0;) {  // one sequence at a time
    const int table = __shfl_sync(ALL_LANES, mine.table, __ffs(left) - 1), count = mine.table == table ? my_count : 0;
    const uint32_t members = __ballot_sync(ALL_LANES, count > 0);
    const int longest = __reduce_max_sync(ALL_LANES, count);
    left &= ~members;
    uint4 next[2][4];
    const auto load = [&](int first_key) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const size_t row = args.stripe.cache_row(args.tables + table, min(first_key + own_key + 8 * half, longest - 1));
#pragma unroll
        for (int n = 0; n < 4; n++) next[half][n] = load_early(args.cache + row * INDEX_SIZE + 8 * quad + 32 * n);
      }
    };
    load(warpgroup_key);
    for (int first_key = warpgroup_key; first_key < longest; first_key += PROMPT_KEYS * gridDim.x) {
      uint32_t keys[32];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const uint4 &upper = next[0][n], &lower = next[1][n];
        keys[8 * n] = upper.x, keys[8 * n + 1] = lower.x, keys[8 * n + 2] = upper.y, keys[8 * n + 3] = lower.y;
        keys[8 * n + 4] = upper.z, keys[8 * n + 5] = lower.z, keys[8 * n + 6] = upper.w, keys[8 * n + 7] = lower.w;
      }
      pin(keys);
      load(first_key + PROMPT_KEYS * gridDim.x);
#pragma unroll 1
      for (int first = 0; first < PROMPT_TOKENS; first += 4) {
        if ((members >> first & 15) == 0) continue;
        const uint64_t heads = describe_operand(shared_address(memory) + first / 2 * PANEL_BYTES);
        float dots[64];
        begin_wgmma();
        wgmma_first<128>(dots, keys, heads);
#pragma unroll
        for (int step = 1; step < 8; step++) wgmma<128>(dots, keys + 4 * step, heads + (step / 4 * PANEL_BYTES + step % 4 * 32) / 16);
        commit_wgmma(), await_wgmma(), pin(dots), pin(keys);
        float sums[4][2];
#pragma unroll
        for (int token = 0; token < 4; token++) {
          const float4* w = reinterpret_cast<const float4*>(weights + (first + token) * PROMPT_HEADS + 8 * quad);
          const auto weighted = [&](float4 by, const float* d) {
            return fmaf(by.w, doubled_relu(d[12]), fmaf(by.z, doubled_relu(d[8]), fmaf(by.y, doubled_relu(d[4]), fmaf(by.x, doubled_relu(d[0]), 0))));
          };
#pragma unroll
          for (int half = 0; half < 2; half++) sums[token][half] = weighted(w[0], dots + 16 * token + 2 * half) + weighted(w[1], dots + 16 * token + 2 * half + 1);
        }
        // The four lanes that share two keys each end with one token's scores.
        const auto add_across = [&](int bit, float low, float high) { return (lane & bit ? high : low) + __shfl_xor_sync(ALL_LANES, lane & bit ? low : high, bit); };
        const int end = __shfl_sync(ALL_LANES, count, first + quad);
        float* scores = args.scores + static_cast<size_t>(first_token - args.first_token + first + quad) * args.stride;
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const float score = add_across(1, add_across(2, sums[0][half], sums[2][half]), add_across(2, sums[1][half], sums[3][half]));
          if (const int key = first_key + own_key + 8 * half; key < end) scores[key] = score;
        }
      }
    }
  }
#endif
}
