// What attention needs before it runs: the tokens' rows of the cache, and their rotated queries.
#include "latent.cuh"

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
