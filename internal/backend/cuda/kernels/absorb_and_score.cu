// In decode, all that lies between the queries' product and the selection, as one launch: the new rows of both caches, the indexer's
// scores, and the absorption of attention's queries. It gives the bits of the launches that it replaces.
//
// Each block rotates its token's queries for itself. The keys of earlier steps may be loaded before the wait, as weights are.
#define WEIGHTS_ARE_READ_ONCE
#include "job_stream.cuh"
#include "scoring.cuh"

EXPORT constexpr int ABSORBING_TOKENS = 32;  // at most
EXPORT constexpr int ABSORBED_TOKENS = 8;    // in a job, which has one tile of one head

struct AbsorbingScoring {
  Scoring scoring;
  IndexRows index;
  LatentRows latent;
  Matrix matrix;  // of one run of columns
  int head_step;  // of the queries
  int staged_bytes, buffer_bytes;
  int lone;       // There is one token, and the blocks start beside a chain.
  int latent_blocks, latent_warps;  // The first blocks only write the latents, with so many warps for a token.
};

// Each token has a block, and the others are dealt out in proportion to the keys.
struct Share {
  Token lanes;  // a token for each
  int index, block, blocks;

  DEVICE Share(const Scoring& args, int own, int all) : lanes(args.tokens[min(lane_id(), args.end_token - 1)]) {
    static_assert(ABSORBING_TOKENS == 32);
    const float through = sum_through_lane(lane_id() < args.end_token ? args.stripe.scored(lanes, args.top_k) / 32 + 1 : 0);
    const int end = lane_id() + 1 + static_cast<int>((all - args.end_token) * (through / __shfl_sync(ALL_LANES, through, 31)));
    const int first = __reduce_max_sync(ALL_LANES, end <= own ? end : 0);
    index = __popc(__ballot_sync(ALL_LANES, end <= own)), block = own - first, blocks = __shfl_sync(ALL_LANES, end, index) - first;
  }

  DEVICE Token token() const { return {0, __shfl_sync(ALL_LANES, lanes.position, index), __shfl_sync(ALL_LANES, lanes.table, index), 0}; }

  // Returns a bit for each token whose new key is in one of the warp's runs.
  DEVICE uint32_t new_keys(const KeyRuns& runs) const {
    const int key = runs.args.stripe.count(lanes.position);
    const uint32_t within = key - small_quotient(key / 32, runs.step / 32) * runs.step - runs.first;
    return __ballot_sync(ALL_LANES, lane_id() <= index && lanes.table == runs.table && lanes.row >= 0 && within < 32);
  }
};

// What write_index_queries makes, by one block and in shared memory. A lane has four columns of every head.
struct QueryRotator {
  float2 factors[4];
  int partner;  // the lane that has the columns' partners; -1 if they are neighbours

  // Each lane finds one pair's angle.
  DEVICE QueryRotator(const Rope& rope, int position) {
    const float2 angle = lane_id() < rope.pairs ? rope.angle(lane_id(), position) : float2{};
    const bool turns = 2 * lane_id() < rope.pairs, upper = 4 * lane_id() >= rope.pairs;
    partner = !rope.half_split ? -1 : upper ? lane_id() - rope.pairs / 4 : lane_id() + rope.pairs / 4;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int pair = rope.half_split ? 4 * min(lane_id(), partner) + i : 2 * lane_id() + i / 2;
      const float cosine = __shfl_sync(ALL_LANES, angle.x, pair), sine = __shfl_sync(ALL_LANES, angle.y, pair);
      factors[i] = turns ? float2{cosine, (rope.half_split ? upper : i % 2) ? sine : -sine} : float2{1, 0};
    }
    if (!turns) partner = lane_id();
  }

  DEVICE uint2 rotated(float4 x) const {
    const auto turned = [&](int i, float own, float neighbour) {
      const float across = __shfl_sync(ALL_LANES, own, partner);
      return Rotation{0, 0, factors[i].x, factors[i].y}.of(own, partner < 0 ? neighbour : across);
    };
    return narrow({turned(0, x.x, x.y), turned(1, x.y, x.x), turned(2, x.z, x.w), turned(3, x.w, x.z)});
  }

  // An operand's word has two heads that are 8 apart.
  DEVICE void stage(const IndexRows& args, int index, uint4* staged) const {
    constexpr int PAIRS = 4;  // in flight together
    const int lane = lane_id(), warps = blockDim.x / 32, pairs = args.padded_heads / 2;
    const float4* const from = reinterpret_cast<const float4*>(args.query + index * args.query_stride) + lane;
    const float weight = threadIdx.x < args.heads ? args.weights[index * args.weights_stride + threadIdx.x] : 0;
#pragma unroll 1
    for (int first = warp_id(); first < pairs; first += PAIRS * warps) {
      float4 heads[PAIRS][2];
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; i++)
        if (const int pair = first + i / 2 * warps; pair < pairs) heads[i / 2][i % 2] = load_early(from + 32 * min(pair + (pair & ~7) + i % 2 * 8, args.heads - 1));
#pragma unroll
      for (int i = 0; i < PAIRS; i++) {
        const int pair = first + i * warps;
        if (pair >= pairs) break;
        const uint2 upper = rotated(heads[i][0]), lower = rotated(heads[i][1]);
        staged[pair / 8 * 256 + 32 * (lane / 8 * 2 + lane % 2) + pair % 8 * 4 + lane / 2 % 4] = {upper.x, lower.x, upper.y, lower.y};
      }
    }
    if (threadIdx.x < args.padded_heads) reinterpret_cast<float*>(staged + 32 * pairs)[threadIdx.x] = weight * args.scale;
  }
};

// A warp's job, if it has one. The last warps come first, since they have the fewest keys.
struct Absorption {
  JobStream stream;
  int place;  // of the lane's results; negative for none

  DEVICE Absorption(const AbsorbingScoring& args, int block, int blocks, char* buffers, SplitBarrier* landed) : stream{nullptr, landed[warp_id()], 0, INT_MAX} {
    constexpr int TILES = LATENT / TILE_ROWS;
    const LatentRows& rows = args.latent;
    const int turn = blockDim.x / 32 - 1 - warp_id(), job = turn * blocks + block, group = small_quotient(job / TILES, rows.heads);
    const int head = job / TILES - group * rows.heads, first = group * ABSORBED_TOKENS, tokens = max(min(args.scoring.end_token - first, ABSORBED_TOKENS), 0);
    stream.buffer = buffers + turn * args.buffer_bytes;
    stream.job = {args.matrix.chunk(head, job % TILES, 0), 0, rows.query + first * rows.query_stride + head * args.head_step, (1u << tokens) - 1,
                  rows.query_stride, args.matrix.type, 1, args.matrix.chunks * args.matrix.chunk_bytes, 1};
    place = lane_id() / 4 < tokens ? (first + lane_id() / 4) * rows.absorbed_stride + head * LATENT_ROW + job % TILES * TILE_ROWS + transposed_column() : -1;
    if (!any()) return;
    if (lane_id() == 0) stream.landed.expect(1);
    publish_to_wgmma();
    stream.fetch_weights();
  }

  DEVICE bool any() const { return stream.job.tokens != 0; }

  DEVICE void finish(const LatentRows& rows) {
    float sums[1][4] = {};
    stream.await();
    const float gain = stream.multiply(sums, 0);
#pragma unroll
    for (float& sum : sums[0]) sum *= gain;
    const uint2 results = transpose_results(sums[0]);
    if (place >= 0) *reinterpret_cast<uint2*>(rows.absorbed + place) = results;
  }
};

// A block that also scored would start on its keys late, and end last.
DEVICE void write_latents(const AbsorbingScoring& args) {
  const int warp = blockIdx.x * (blockDim.x / 32) + warp_id(), token = small_quotient(warp, args.latent_warps);
  if (token < args.scoring.end_token) write_latent_rows(args.latent, token, warp - token * args.latent_warps, args.latent_warps, [] { pdl_wait(); });
}

// A block has 4 or 8 warps. With many tokens the keys fill the memory's queues, so all else is loaded before them.
KERNEL_FITTING(2, 256, absorb_and_score, AbsorbingScoring) {
  extern __shared__ __align__(128) char memory[];  // the queries, their weights, and the jobs' buffers
  __shared__ SplitBarrier landed[8];
  const int block = blockIdx.x - args.latent_blocks, blocks = gridDim.x - args.latent_blocks;
  // While a chain runs, the next kernel's blocks would crowd onto the first multiprocessors that it leaves.
  if (!args.lone || block < 0) pdl_launch_dependents();
  if (block < 0) return write_latents(args);
  const Share share(args.scoring, block, blocks);
  uint4* const staged = pinned(reinterpret_cast<uint4*>(memory));
  Absorption absorption(args, block, blocks, reinterpret_cast<char*>(staged) + args.staged_bytes, pinned(landed));
  const Token token = share.token();
  KeyRuns runs(args.scoring, token, share.block, share.blocks);
  runs.find(runs.first, false);
  const QueryRotator rotator(args.index.rope, token.position);
  // A sequence's later tokens write the earlier ones' keys again, with the same bits, rather than wait for their blocks.
#pragma unroll 1
  for (uint32_t left = share.new_keys(runs); left != 0; left &= left - 1) write_index_rows(args.index, __ffs(left) - 1, 0), __syncwarp();
  if (args.lone) runs.load(true);
  pdl_wait();
  pdl_launch_dependents();
  if (absorption.any()) absorption.stream.fetch_activations();
  if (32 * share.block < runs.count) {
    rotator.stage(args.index, share.index, staged);
    if (!args.lone) runs.load(false);
    __syncthreads();
#pragma unroll 1
    for (; runs.any_left(); runs.first += runs.step, runs.load(args.lone)) runs.score(staged, share.index);
  }
  if (absorption.any()) absorption.finish(args.latent);
}
