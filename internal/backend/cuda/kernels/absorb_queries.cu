// The absorption of a few tokens' queries, with their new rows of the caches. It starts beside a chain, and unpacks its weights while that
// runs. It gives the bits of gemv.
#define WEIGHTS_ARE_READ_ONCE
#include "product.cuh"
#include "unpacked_tile.cuh"

EXPORT constexpr int ABSORBED_SLICES = 3, ABSORBING_WARPS = 8;  // at most

EXPORT constexpr int STAGED_QUERY_BYTES = 528;  // of a token, with a gap that puts the next in other banks

struct QueryAbsorption {
  IndexRows index;
  LatentRows latent;
  Matrix matrix;
  int head_step;  // of the queries
  int tokens, slices;
  int writers, head_blocks;
  int mailed;  // There is one token. The queries and the latent are the chain's mail, and so are the results, for which attention polls.
};

// Run by a warp, as the first of write_latent_rows. The mail passes through shared memory.
DEVICE void write_mailed_latent(LatentRows rows, uint4* staged) {
  const uint4* const mail = reinterpret_cast<const uint4*>(rows.kv);
  rows.kv = reinterpret_cast<float*>(staged);
  write_latent_rows(rows, 0, 0, 2, [&] {
    const auto piece = [](int i) { return 32 * i + lane_id(); };
    const auto wanted = [&](int i) { return 4 * piece(i) < LATENT + 2 * rows.rope.pairs; };
    uint4 words[5];
    receive(words, true, [&](int i) { return mail + piece(i); }, wanted);
#pragma unroll
    for (int i = 0; i < 5; i++)
      if (wanted(i)) staged[piece(i)] = words[i];
    __syncwarp();
  });
  pdl_wait();
}

// Run by a warp, for one head of the mail. A lane rotates two neighbouring columns, with the bits of write_latent_rows.
DEVICE void rotate_mailed_query(const QueryAbsorption& args, int head, uint4* staged) {
  const LatentRows& rows = args.latent;
  const int lane = lane_id();
  const Rotation first = rows.rope.rotation(2 * lane, rows.tokens->position), second = rows.rope.rotation(2 * lane + 1, rows.tokens->position);
  uint4 piece[1];
  receive(piece, true, [&](int) { return rows.query + head * args.head_step + rows.nope + 8 * lane; }, [&](int) { return 4 * lane < rows.rope.pairs; });
  staged[lane] = piece[0];
  __syncwarp();
  const bf16* const columns = reinterpret_cast<const bf16*>(staged);
  const auto rotated = [&](const Rotation& r) { return r.of(columns[r.column], columns[r.partner]); };
  reinterpret_cast<uint32_t*>(rows.absorbed + head * LATENT_ROW + LATENT)[lane] = never_zero(make_pair(rotated(first), rotated(second)));
}

// The first blocks are the writers: one for each token's latent, and then a warp for each job of the indexer's, or with mail for
// each head's rotation. In the others each warp has a tile of one head.
KERNEL_WITHIN(64, absorb_queries, QueryAbsorption) {
  static_assert(ABSORBING_WARPS * 32 * 64 <= 16 << 10, "what a chain leaves of the registers");
  extern __shared__ uint4 staged[][STAGED_QUERY_BYTES / 16];
  const LatentRows& rows = args.latent;
  const int lane = lane_id(), warps = blockDim.x / 32;
  pdl_launch_dependents();
  if (args.mailed && blockIdx.x == 0) return warp_id() == 0 ? write_mailed_latent(rows, staged[0]) : void();
  if (blockIdx.x < args.tokens) return write_latent_rows(rows, blockIdx.x);
  if (blockIdx.x < args.writers) {
    const int job = (blockIdx.x - args.tokens) * warps + warp_id(), token = small_quotient(job, args.index.jobs);
    if (args.mailed) return job < rows.heads ? rotate_mailed_query(args, job, staged[warp_id()]) : void();
    return token < args.tokens ? write_index_rows(args.index, token, job - token * args.index.jobs) : void();
  }
  const int head = small_quotient(blockIdx.x - args.writers, args.head_blocks), tile = (blockIdx.x - args.writers - head * args.head_blocks) * warps + warp_id();
  const UnpackedTile<ABSORBED_SLICES> weights(args.matrix.type, args.matrix.chunk(head, min(tile, LATENT / TILE_ROWS - 1), 0), args.slices);
  const int place = lane / 4 < args.tokens && tile < LATENT / TILE_ROWS ? lane / 4 * rows.absorbed_stride + head * LATENT_ROW + tile * TILE_ROWS + transposed_column() : -1;
  const uint4* from = reinterpret_cast<const uint4*>(rows.query + warp_id() * rows.query_stride + head * args.head_step) + lane;
  if (!args.mailed) pdl_wait();
#pragma unroll 1
  for (int token = warp_id(); token < args.tokens; token += warps, from += warps * rows.query_stride / 8) {
    uint4 piece[1];
    receive(piece, args.mailed, [&](int) { return from; }, [&](int) { return 8 * lane < rows.nope; });
    staged[token][lane] = piece[0];
  }
  __syncthreads();
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 2 * ABSORBED_SLICES; i++) {
    if (i / 2 >= args.slices) break;
    uint32_t b[4];
    load_fragments(b, shared_address(&staged[min(lane % 8, args.tokens - 1)][4 * i + lane / 8]));
    const uint32_t* const a = weights.slices[i / 2] + 8 * (i % 2);
    mma(sums, a, b[0], b[1]), mma(sums, a + 4, b[2], b[3]);
  }
#pragma unroll
  for (float& sum : sums) sum *= weights.gain;
  const uint2 results = transpose_results(sums);
  if (place >= 0) *reinterpret_cast<uint2*>(rows.absorbed + place) = args.mailed ? never_zero(results) : results;
}
