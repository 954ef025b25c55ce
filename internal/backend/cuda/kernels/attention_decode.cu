// Latent attention for a decode step, whose time is that of one warp's instructions. So a block takes only 16 queries, and no two of its
// threads do the same work.
//
// Each warp copies a panel of 64 columns of every tile, and scores those columns. The first 8 warps then add up the scores, 16 threads for
// each query, and each adds its panel of the values. An item takes every `parts`-th tile, so its first does not depend on how many there are.
// The blocks of a cluster share one item in that way.
#include "cluster_merge.cuh"
#include "latent_panel.cuh"

EXPORT constexpr int DECODE_THREADS = 288;
constexpr int PANELS = LATENT_ROW / 64;
constexpr int FEW_TILES = 4;  // A merge that polled beside more would slow their loads.

struct DecodeMemory {
  char tiles[2][PANELS][PANEL_BYTES];
  union {
    float scores[PANELS][DECODE_QUERIES][TILE_KEYS];  // each 8 keys swizzled by the query
    ClusterInbox inbox;
  };
  uint32_t weights[DECODE_QUERIES][TILE_KEYS / 2 + 4];
  float2 factors[DECODE_QUERIES];  // the shrinking, and after the last tile the normaliser
  QueryPlaces places[DECODE_QUERIES];
  SplitBarrier received, waited;
};

EXPORT constexpr int DECODE_SHARED_BYTES = 97136;
static_assert(sizeof(DecodeMemory) == DECODE_SHARED_BYTES && DECODE_THREADS == 32 * PANELS);

// A lane has 16 neighbouring columns of two queries, and reads the same of the keys.
struct PanelQueries {
  uint32_t operands[4][4];

  // Multiplying by one keeps the assembler from putting the words in this order again for each use.
  DEVICE explicit PanelQueries(const uint4 (&rows)[2][2]) {
#pragma unroll
    for (int i = 0; i < 16; i++) operands[i / 4][i % 4] = fma_pair(word_of(rows[i % 2][i / 8], i / 2 % 4), 0x3f803f80, 0x80008000);
  }

  DEVICE void score(const char* panel, float (&to)[DECODE_QUERIES][TILE_KEYS]) const {
    constexpr int RUNS = TILE_KEYS / 8;
    const int row = lane_id() / 4, quad = lane_id() % 4;
    float scores[RUNS][4] = {};
#pragma unroll
    for (int i = 0; i < 2; i++) {
      uint4 keys[RUNS];
#pragma unroll
      for (int n = 0; n < RUNS; n++) keys[n] = *reinterpret_cast<const uint4*>(panel + swizzled(8 * n + row, 2 * quad + i));
#pragma unroll
      for (int n = 0; n < RUNS; n++) mma(scores[n], operands[2 * i], keys[n].x, keys[n].y);
#pragma unroll
      for (int n = 0; n < RUNS; n++) mma(scores[n], operands[2 * i + 1], keys[n].z, keys[n].w);
    }
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++)
      *reinterpret_cast<float2*>(&to[row + i % 2 * 8][(i / 2 * 8 ^ 8 * (row % 4)) + 2 * quad]) = {scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]};
  }
};

// The running softmax of a query, in each of its 16 threads.
struct QuerySoftmax {
  float largest = NO_EXPONENT, total = 0;

  // `visible` counts the tile's keys that the query may see. After the last tile it returns the logarithm of the denominator.
  DEVICE float advance(DecodeMemory& m, float scale, int visible, bool last) {
    const int query = threadIdx.x / 16, key = 2 * (threadIdx.x % 16);
    float2 parts[PANELS];
#pragma unroll
    for (int i = 0; i < PANELS; i++) parts[i] = *reinterpret_cast<const float2*>(&m.scores[i][query][key ^ 8 * (query % 4)]);
#pragma unroll
    for (int i = 1; i < PANELS; i++) parts[0].x += parts[i].x, parts[0].y += parts[i].y;
    const float first = key < visible ? parts[0].x * scale : -INFINITY, second = key + 1 < visible ? parts[0].y * scale : -INFINITY;
    const float best = warp_max<16>(fmaxf(largest, fmaxf(first, second))), shrink = exp2_fast(largest - best);
    const float2 weights = {exp2_fast(first - best), exp2_fast(second - best)};
    m.weights[query][key / 2] = make_pair(weights.x, weights.y);
    largest = best, total = fmaf(total, shrink, weights.x + weights.y);
    if (key == 0) m.factors[query].x = shrink;
    if (!last) return 0;
    total = warp_sum<16>(total);
    if (key == 0) m.factors[query].y = total == 0 ? 0 : reciprocal_fast(total);
    return largest + __log2f(total);
  }
};

DEVICE void add_values(float (&sums)[32], const DecodeMemory& m, uint32_t panel) {
  const int lane = lane_id();
  const float shrink[2] = {m.factors[lane / 4].x, m.factors[lane / 4 + 8].x};
#pragma unroll
  for (int i = 0; i < 32; i++) sums[i] *= shrink[i / 2 % 2];
#pragma unroll
  for (int keys = 0; keys < TILE_KEYS; keys += 16) {
    uint32_t a[4];
    load_fragments(a, shared_address(&m.weights[lane % 16][keys / 2 + lane / 16 * 4]));
#pragma unroll
    for (int run = 0; run < 4; run++) {
      uint32_t b[4];
      load_fragments_transposed(b, panel + swizzled(keys + lane % 16, 2 * run + lane / 16));
      mma(sums + 8 * run, a, b[0], b[1]), mma(sums + 8 * run + 4, a, b[2], b[3]);
    }
  }
}

// The results pass through the warp's panel, so that they leave in long runs. Every 8 lanes get those of query 4 * i + lane / 8.
DEVICE void gather_results(uint4 (&pieces)[4], const float (&sums)[32], const DecodeMemory& m, char* panel) {
  constexpr int PITCH = 128 + 16;
  const int lane = lane_id();
  const float normalisers[2] = {m.factors[lane / 4].y, m.factors[lane / 4 + 8].y};
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 16; i++)
    *reinterpret_cast<uint32_t*>(panel + lane / 4 * PITCH + 4 * (lane % 4) + i % 2 * 8 * PITCH + i / 2 * 16) = make_pair(sums[2 * i] * normalisers[i % 2], sums[2 * i + 1] * normalisers[i % 2]);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++) pieces[i] = *reinterpret_cast<const uint4*>(panel + lane / 8 * PITCH + 16 * (lane % 8) + 4 * i * PITCH);
}

// They may be polled for.
DEVICE void write_panel(const float (&sums)[32], const DecodeMemory& m, char* panel) {
  const int lane = lane_id();
  uint4 *to[4], pieces[4];
#pragma unroll
  for (int i = 0; i < 4; i++) to[i] = reinterpret_cast<uint4*>(m.places[4 * i + lane / 8].mean);
  gather_results(pieces, sums, m, panel);
#pragma unroll
  for (uint4& p : pieces) p = {never_zero(p.x), never_zero(p.y), never_zero(p.z), never_zero(p.w)};
#pragma unroll
  for (int i = 0; i < 4; i++) store_if(to[i] + threadIdx.x / 32 * 8 + lane % 8, pieces[i], to[i] != nullptr);
}

#if __CUDA_ARCH__ >= 900
// Run by the whole block, which has arrived in the cluster once it no longer reads its scores.
DEVICE void merge_in_cluster(const Attention& args, const float (&sums)[32], float exponent, DecodeMemory& m, char* panel) {
  if (warp_id() >= VALUE_PANELS) return await_cluster();
  const ClusterMerge merge = {m.inbox, m.received, m.places};
  const QueryPlaces own = m.places[threadIdx.x / 16];
  QueryPlaces to[4];
  uint4 pieces[4];
#pragma unroll
  for (int i = 0; i < 4; i++) to[i] = m.places[4 * i + lane_id() / 8];
  gather_results(pieces, sums, m, panel);
  await_cluster();
#pragma unroll
  for (int i = 0; i < 4; i++) merge.send(to[i], threadIdx.x / 32 * 8 + lane_id() % 8, pieces[i]);
  if (threadIdx.x % 16 == 0) merge.send_exponent(own, exponent);
  merge.finish(args);
}
#endif

template <bool CLUSTERED>
DEVICE void attend(const Attention& args) {
  extern __shared__ __align__(1024) char memory[];
  DecodeMemory& m = *reinterpret_cast<DecodeMemory*>(memory);
  const AttentionItem item = args.items[CLUSTERED ? blockIdx.y : blockIdx.x];
  const bool mailed = !CLUSTERED && args.mailed, sends = item.parts == 1 && args.partials.used();
  if (!args.holds_next) pdl_launch_dependents();
  if (item.tokens == 0) return blockIdx.x == 0 ? pdl_wait() : void();
  const Token token = args.tokens[item.token];
  const int lane = lane_id(), warp = warp_id(), step = (CLUSTERED ? gridDim.x : item.parts) * TILE_KEYS;
  const Panel panel(args, warp);
#if __CUDA_ARCH__ >= 900
  if (CLUSTERED && threadIdx.x == 0) ClusterMerge{m.inbox, m.received}.start();
#endif

  const Query own(item, threadIdx.x / 16);
  const size_t part = static_cast<size_t>(item.part + own.token * item.parts) * args.heads + own.head;
  const bool reports = threadIdx.x % 16 == 0 && warp < VALUE_PANELS, real = own.token < item.tokens;
  const int copies = args.merge_polls ? LATENT / 128 : 1;
  const bool weighs = threadIdx.x % 16 < copies && warp < VALUE_PANELS && real && item.parts > 1;
  float* const weight = args.partial_weight + (args.merge_polls ? (part * copies + threadIdx.x % 16) * POLLED_WEIGHT_STEP : part);
  if (reports) {
    QueryPlaces& to = m.places[threadIdx.x / 16];
    to.mean = !real ? nullptr : sends ? args.partials.mean(item.token + own.token, own.head) : item.parts > 1 ? args.partial + part * LATENT
              : args.out + static_cast<size_t>(item.token + own.token) * args.out_stride + own.head * LATENT;
    to.exponent = real && sends ? args.partials.exponent(item.token + own.token, own.head) : nullptr;
#if __CUDA_ARCH__ >= 900
    if (CLUSTERED) ClusterMerge::place(to, threadIdx.x / 16);
#endif
  }
  const char* query_rows[2] = {query_row(args, item, lane / 4, LATENT_ROW), query_row(args, item, lane / 4 + 8, LATENT_ROW)};
  // Until the count is known, this reads what may be an older selection's rows.
  const bool counted = item.selected && args.counts;
  int end_key = counted ? args.top_k : item.end_key, first_key = CLUSTERED ? blockIdx.x * TILE_KEYS : item.first_key, entries[2];
  const KeyTable keys = args.keys_of(item, token);
  const auto entry_of = [&](int first) { return keys.entry(first + lane, end_key); };
  const auto row_of = [&](int entry, int first) { return first + lane < end_key ? keys.row(entry, first + lane) : -1; };
  const int visible = item.selected ? INT_MAX : args.stripe.count(token.position + own.token + 1);
  const int* const count_at = args.counts + item.token;
  int count = end_key;
  if (item.selected) {
    args.next_keys.until_inputs(m.waited);
    if (counted) count = *count_at;
    entries[0] = entry_of(first_key), entries[1] = entry_of(first_key + step);
  } else {
    entries[0] = entry_of(first_key), entries[1] = entry_of(first_key + step);
    panel.prefetch(row_of(entries[0], first_key)), panel.prefetch(row_of(entries[1], first_key + step));
    if (!mailed || first_key + TILE_KEYS >= end_key) pdl_wait();
  }
  if (first_key + FEW_TILES * step >= count) pdl_launch_dependents();
  args.queries.barrier.pass();
  uint4 queries[2][2] = {};
  const auto query_piece = [&](int i) { return query_rows[i / 2] + 128 * warp + 32 * (lane % 4) + 16 * (i % 2); };
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (query_rows[i / 2] && !mailed) queries[i / 2][i % 2] = load_early(query_piece(i));
  end_key = count;
  panel.fetch(shared_address(m.tiles[0][warp]), row_of(entries[0], first_key), args.cache);
  // Two tiles are on their way at a time.
  const auto fetch_later = [&](char* to, int first, int entry) {
    if (first >= end_key) return commit_copies();
    if (mailed && first + TILE_KEYS >= end_key) pdl_wait();
    panel.fetch(shared_address(to), row_of(entry, first), args.cache);
  };
  entries[0] = entry_of(first_key + 2 * step);
  fetch_later(m.tiles[1][warp], first_key + step, entries[1]);
  if (mailed) receive(reinterpret_cast<uint4(&)[4]>(queries), true, query_piece, [&](int i) { return query_rows[i / 2] != nullptr; });

  const PanelQueries operands(queries);
  float sums[32] = {};
  QuerySoftmax softmax;
  // A stripe may have no key for a token. One tile, all masked, then gives the empty result.
#pragma unroll 1
  for (int current = 0;; current ^= 1, first_key += step) {
    const bool last = first_key + step >= end_key;
    if (first_key + FEW_TILES * step >= end_key) pdl_launch_dependents();
    char* const columns = m.tiles[current][warp];
    await_copies<1>(), panel.expand(columns);
    panel.prefetch(row_of(entries[0], first_key + 2 * step)), entries[1] = entry_of(first_key + 3 * step);
    operands.score(columns, m.scores[warp]);
    __syncthreads();
    const float exponent = warp < VALUE_PANELS ? softmax.advance(m, args.scale, min(visible, end_key) - first_key, last) : 0;
    __syncthreads();
    if (mailed && last) pdl_wait();  // What polls for the results may then count on the earlier kernels having ended.
    if (CLUSTERED && last) arrive_in_cluster();
    if (!CLUSTERED) store_if(weight, never_zero(__float_as_uint(exponent)), last && weighs);
    if (warp < VALUE_PANELS) add_values(sums, m, shared_address(columns));
    if (!last) {
      __syncwarp(), fetch_later(columns, first_key + 2 * step, entries[0]), entries[0] = entries[1];
      continue;
    }
#if __CUDA_ARCH__ >= 900
    if (CLUSTERED) return merge_in_cluster(args, sums, exponent, m, columns);
#endif
    if (warp < VALUE_PANELS) write_panel(sums, m, columns);
    if (uint32_t* const to = reports ? m.places[threadIdx.x / 16].exponent : nullptr) *to = args.partials.word(__float_as_uint(exponent));
    return;
  }
}

// A block fits beside one of absorb_queries.
KERNEL_WITHIN(128, attend_latent_decode, Attention) { attend<false>(args); }

// Grid: the members of a cluster, items that have all their keys.
KERNEL_WITHIN(128, attend_latent_cluster, Attention) {
#if __CUDA_ARCH__ >= 900
  attend<true>(args);
#endif
}
