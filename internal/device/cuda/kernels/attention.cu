// Attention over the paged cache, dense or over selected positions.
//
// All heads of a group read the same cache rows, so attention is two matrix products. A block takes up to 64
// queries (heads of one or more tokens) through a range of keys, 32 at a time, with a running softmax. Two warps
// share 16 queries: each holds half of their columns, for the scores and for the result. Long ranges are split
// over blocks, and merge_attention joins the parts.
#include "latent.cuh"

constexpr int KEYS = 32;                 // in a tile
constexpr int PANEL_BYTES = KEYS * 128;  // a tile is panels of 64 columns

// A block's work. The host plans them, and pads the list with empty ones.
struct AttentionItem {
  int token, tokens;  // consecutive tokens of one sequence
  int head, heads;
  int first_key, end_key;
  int selected;       // keys are entries of the token's selection, not positions
  int part, parts;    // where the first token's partial result goes, and how many each token has
};

struct Attention {
  const AttentionItem* items;
  const Token* tokens;
  const int* tables;
  const int* selection;  // [token][top_k] cache rows
  const bf16* query;     // [token][head][key columns]
  const bf16* cache;     // [row][group][row columns]
  bf16* out;             // [token][head][value_size]
  bf16* partial;         // [part][head][value_size]
  float* partial_weight; // [part][head]: log2 of the softmax's denominator
  int query_stride, out_stride, top_k;
  int heads, groups, value_size;
  float scale;           // includes log2(e)
};

DEVICE uint32_t tile_offset(int row, int piece) { return piece / 8 * PANEL_BYTES + swizzled(row, piece % 8); }

// Starts copying 32 rows of COLUMNS values to a tile. Lane i of every warp gives row i, or null for zeros.
template <int COLUMNS>
DEVICE void fetch_tile(uint32_t tile, const bf16* mine, const bf16* any) {
  for (int row = threadIdx.x / 8; row < KEYS; row += blockDim.x / 8) {
    const auto from = reinterpret_cast<const bf16*>(__shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(mine), row));
    const bf16* piece = (from ? from : any) + 8 * (threadIdx.x % 8);
#pragma unroll
    for (int panel = 0; panel < COLUMNS / 64; panel++)
      copy_or_clear_async(tile + panel * PANEL_BYTES + swizzled(row, threadIdx.x % 8), piece + 64 * panel, from);
  }
  commit_copies();
}

// The running softmax of a lane's two queries.
struct Softmax {
  float largest[2] = {-1e30f, -1e30f}, total[2] = {};

  // Turns a tile's scores into weights, as mma operands, and rescales the sums so far to match.
  template <int N>
  DEVICE void advance(float (&scores)[16], uint32_t (&weights)[8], float (&sums)[N]) {
    float shrink[2];
#pragma unroll
    for (int q = 0; q < 2; q++) {
      float best = largest[q];
#pragma unroll
      for (int n = 0; n < 4; n++) best = fmaxf(best, fmaxf(scores[4 * n + 2 * q], scores[4 * n + 2 * q + 1]));
      best = warp_max<4>(best);
      shrink[q] = exp2_fast(largest[q] - best), largest[q] = best;
      total[q] *= shrink[q];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const float first = exp2_fast(scores[4 * n + 2 * q] - best), second = exp2_fast(scores[4 * n + 2 * q + 1] - best);
        total[q] += first + second;
        weights[2 * n + q] = make_pair(first, second);
      }
    }
    if (__all_sync(ALL_LANES, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] *= shrink[i / 2 % 2];
  }
};

// Adds to a warp's scores those of its partner, which cover the other half of the columns.
DEVICE void add_partner(float (&scores)[16], float4* exchange, int warp) {
#pragma unroll
  for (int n = 0; n < 4; n++)
    exchange[(4 * warp + n) * 32 + lane_id()] = {scores[4 * n], scores[4 * n + 1], scores[4 * n + 2], scores[4 * n + 3]};
  asm volatile("bar.sync %0, 64;" ::"r"(1 + warp / 2) : "memory");
#pragma unroll
  for (int n = 0; n < 4; n++) {
    const float4 other = exchange[(4 * (warp ^ 1) + n) * 32 + lane_id()];
    scores[4 * n] += other.x, scores[4 * n + 1] += other.y, scores[4 * n + 2] += other.z, scores[4 * n + 3] += other.w;
  }
}

// A cache row has ROW columns: the key is the first KEY of them, and the value the VALUE from VALUE_AT.
template <int ROW, int KEY, int VALUE_AT, int VALUE>
DEVICE void attend(const Attention& args) {
  constexpr int TILE_BYTES = ROW / 64 * PANEL_BYTES;
  extern __shared__ __align__(128) char memory[];  // two tiles, then the scores' exchange
  admit_successor();
  const AttentionItem item = args.items[blockIdx.x];
  if (item.tokens == 0) return;
  const Token token = args.tokens[item.token];
  const int lane = lane_id(), warp = warp_id(), half = warp % 2, first_query = 16 * (warp / 2);
  const int queries = item.tokens * item.heads;
  const uint32_t tiles = shared_address(memory);
  const bf16* cache = args.cache + item.head / (args.heads / args.groups) * ROW;

  // Lane i looks up the cache row of key i, a tile or two before it is needed.
  const auto find_row = [&](int first_key) {
    const int key = first_key + lane;
    if (key >= item.end_key) return -1;
    return item.selected ? args.selection[static_cast<size_t>(item.token) * args.top_k + key] : cache_row(args.tables + token.table, key);
  };
  const auto address = [&](int row) { return row < 0 ? nullptr : cache + static_cast<size_t>(row) * args.groups * ROW; };
  if (item.selected) await_inputs();
  const int first_row = find_row(item.first_key);
  int next_row = find_row(item.first_key + KEYS), later_row = find_row(item.first_key + 2 * KEYS);
  const auto prefetch = [&](int row) {
    if (row >= 0 && item.parts > 1)
      for (int panel = warp; panel < ROW / 64; panel += blockDim.x / 32) prefetch_l2(address(row) + 64 * panel);
  };
  prefetch(first_row), prefetch(next_row);
  await_inputs();
  fetch_tile<ROW>(tiles, address(first_row), cache);

  // A warp owns every other run of 16 columns. Queries pass through the second tile on their way to registers.
  uint32_t query[KEY / 32][4];
  const auto columns = [](uint32_t at, int run) { return (at ^ 64 * (run % 2)) + run / 2 * PANEL_BYTES; };
  for (int first = 0; first < queries; first += KEYS) {
    const int q = first + lane;
    const bf16* mine = args.query + static_cast<size_t>(item.token + q / item.heads) * args.query_stride + (item.head + q % item.heads) * KEY;
    if (first > 0) __syncthreads();
    fetch_tile<KEY>(tiles + TILE_BYTES, q < queries ? mine : nullptr, cache);
    await_copies<0>();
    __syncthreads();
    if (first_query / KEYS != first / KEYS) continue;
    const uint32_t at = tiles + TILE_BYTES + swizzled(first_query % KEYS + lane % 16, 2 * half + lane / 16);
#pragma unroll
    for (int run = 0; run < KEY / 32; run++) load_fragments(query[run], columns(at, run));
  }

  int visible[2];  // the end of the keys that each of the lane's queries may see, less the lane's first key
#pragma unroll
  for (int q = 0; q < 2; q++) {
    const int own = token.position + (first_query + lane / 4 + 8 * q) / item.heads;
    visible[q] = (item.selected ? item.end_key : min(item.end_key, own + 1)) - 2 * (lane % 4);
  }
  const uint32_t key_at = tiles + swizzled(lane % 8 + 8 * (lane / 16), 2 * half + lane / 8 % 2);
  const uint32_t value_at = tiles + VALUE_AT / 64 * PANEL_BYTES + swizzled(lane % 16, 2 * half + lane / 16);
  float sums[VALUE / 4] = {};
  Softmax softmax;
  uint32_t current = 0;
  for (int first_key = item.first_key; first_key < item.end_key; first_key += KEYS, current = TILE_BYTES - current) {
    await_copies<0>();
    __syncthreads();
    if (first_key + KEYS < item.end_key) fetch_tile<ROW>(tiles + TILE_BYTES - current, address(next_row), cache);
    next_row = later_row, later_row = find_row(first_key + 3 * KEYS);
    prefetch(next_row);
    if (first_query >= queries) continue;

    float scores[16] = {};
#pragma unroll
    for (int run = 0; run < KEY / 32; run++)
#pragma unroll
      for (int n = 0; n < 2; n++) {
        uint32_t b[4];
        load_fragments(b, columns(key_at + current, run) + 16 * 128 * n);
        mma(scores + 8 * n, query[run], b[0], b[1]);
        mma(scores + 8 * n + 4, query[run], b[2], b[3]);
      }
    add_partner(scores, reinterpret_cast<float4*>(memory + 2 * TILE_BYTES), warp);
#pragma unroll
    for (int i = 0; i < 16; i++) scores[i] = first_key + 8 * (i / 4) + i % 2 < visible[i / 2 % 2] ? scores[i] * args.scale : -INFINITY;
    uint32_t weights[8];
    softmax.advance(scores, weights, sums);
#pragma unroll
    for (int n = 0; n < 2; n++)
#pragma unroll
      for (int run = 0; run < VALUE / 32; run++) {
        uint32_t b[4];
        load_fragments_transposed(b, columns(value_at + current, run) + 16 * 128 * n);
        mma(sums + 8 * run, weights + 4 * n, b[0], b[1]);
        mma(sums + 8 * run + 4, weights + 4 * n, b[2], b[3]);
      }
  }

  // The results go out through the two tiles, so that the writes to memory are whole rows.
  const auto part_of = [&](int q) {
    return static_cast<size_t>(item.part + q / item.heads * item.parts) * args.heads + item.head + q % item.heads;
  };
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int q = first_query + lane / 4 + 8 * i;
    const float total = warp_sum<4>(softmax.total[i]), scale = total == 0 ? 0 : 1 / total;  // 0: all keys were masked
    if (q >= queries) continue;
    if (item.parts > 1 && half == 0 && lane % 4 == 0) args.partial_weight[part_of(q)] = softmax.largest[i] + __log2f(total);
#pragma unroll
    for (int n = 0; n < VALUE / 16; n++) {
      char* to = memory + q / KEYS * TILE_BYTES + tile_offset(q % KEYS, 4 * (n / 2) + 2 * half + n % 2) + 4 * (lane % 4);
      *reinterpret_cast<uint32_t*>(to) = make_pair(sums[4 * n + 2 * i] * scale, sums[4 * n + 2 * i + 1] * scale);
    }
  }
  __syncthreads();
  for (int q = threadIdx.x / 8; q < queries; q += blockDim.x / 8) {
    bf16* to = item.parts > 1 ? args.partial + part_of(q) * args.value_size
                              : args.out + static_cast<size_t>(item.token + q / item.heads) * args.out_stride + (item.head + q % item.heads) * args.value_size;
#pragma unroll
    for (int panel = 0; panel < VALUE / 64; panel++) {
      const int piece = 8 * panel + threadIdx.x % 8;
      if (8 * piece < args.value_size)
        reinterpret_cast<uint4*>(to)[piece] = *reinterpret_cast<const uint4*>(memory + q / KEYS * TILE_BYTES + tile_offset(q % KEYS, piece));
    }
  }
}

KERNEL(256, attend_latent, Attention) { attend<LATENT_ROW, LATENT_ROW, 0, LATENT>(args); }
KERNEL(256, attend_heads_64, Attention) { attend<128, 64, 64, 64>(args); }
KERNEL(256, attend_heads_128, Attention) { attend<256, 128, 128, 128>(args); }

// A token whose keys were split. The list is padded with entries of no parts.
struct MergeItem {
  int token, part, parts;
};

struct Merge {
  const MergeItem* items;
  const bf16* partial;
  const float* partial_weight;
  bf16* out;
  int out_stride, value_size;
};

// Grid: items, heads, runs of 128 columns. Sixteen threads share the parts of each 8 columns.
KERNEL(256, merge_attention, Merge) {
  constexpr int SHARERS = 16, LOADS = 4;
  admit_successor();
  const MergeItem item = args.items[blockIdx.x];
  await_inputs();
  if (item.parts == 0) return;
  const int column = 128 * blockIdx.z + threadIdx.x / SHARERS * 8, loaded_column = min(column, args.value_size - 8);
  float largest = -1e30f, total = 0, sums[8] = {};
  for (int first = threadIdx.x % SHARERS; first < item.parts; first += LOADS * SHARERS) {
    float weight[LOADS];
    uint4 values[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const size_t row = static_cast<size_t>(item.part + first + i * SHARERS) * gridDim.y + blockIdx.y;
      const bool there = first + i * SHARERS < item.parts;
      weight[i] = there ? args.partial_weight[row] : -INFINITY;
      values[i] = there ? *reinterpret_cast<const uint4*>(args.partial + row * args.value_size + loaded_column) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const float best = fmaxf(largest, weight[i]), shrink = exp2_fast(largest - best), w = exp2_fast(weight[i] - best);
      const uint32_t pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
      largest = best, total = total * shrink + w;
#pragma unroll
      for (int n = 0; n < 8; n++) sums[n] = sums[n] * shrink + w * (n % 2 ? second_of(pairs[n / 2]) : first_of(pairs[n / 2]));
    }
  }
  const float shrink = exp2_fast(largest - warp_max<SHARERS>(largest)), scale = shrink / warp_sum<SHARERS>(total * shrink);
#pragma unroll
  for (int n = 0; n < 8; n++) sums[n] = warp_sum<SHARERS>(sums[n] * scale);
  if (threadIdx.x % SHARERS == 0 && column < args.value_size)
    *reinterpret_cast<uint4*>(args.out + static_cast<size_t>(item.token) * args.out_stride + blockIdx.y * args.value_size + column) =
        {make_pair(sums[0], sums[1]), make_pair(sums[2], sums[3]), make_pair(sums[4], sums[5]), make_pair(sums[6], sums[7])};
}

// A block for each token. For few tokens thin_product does this instead, beside the absorption of the queries.
KERNEL(256, cache_latent, LatentRows) {
  admit_successor();
  write_latent_rows(args, blockIdx.x);
}

struct HeadRows {
  const Token* tokens;
  const float *query, *key, *value;
  bf16* rotated;  // [token][head][padded]
  bf16* cache;    // [row][group][key and value, each padded]
  Rope rope;
  int query_stride, kv_stride, rotated_stride;
  int heads, size, padded;
};

// Rotates the queries of grouped-query attention, and caches its keys and values. Grid: tokens, groups.
KERNEL(256, cache_heads, HeadRows) {
  begin();
  const Token token = args.tokens[blockIdx.x];
  const int group = blockIdx.y, in_group = args.heads / gridDim.y;
  const size_t kv_at = static_cast<size_t>(blockIdx.x) * args.kv_stride + group * args.size;
  bf16* row = args.cache + (static_cast<size_t>(token.row) * gridDim.y + group) * 2 * args.padded;
  for (int n = threadIdx.x; n < (in_group + 2) * args.padded; n += blockDim.x) {
    const int which = n / args.padded, i = n % args.padded, head = group * in_group + which - 2;
    const float* from = which == 0 ? args.key + kv_at
                        : which == 1 ? args.value + kv_at
                                     : args.query + static_cast<size_t>(blockIdx.x) * args.query_stride + head * args.size;
    bf16* to = which < 2 ? row + n : args.rotated + static_cast<size_t>(blockIdx.x) * args.rotated_stride + head * args.padded + i;
    *to = i >= args.size ? 0 : which == 1 ? from[i] : args.rope.rotation(i, token.position).of(from);
  }
}
