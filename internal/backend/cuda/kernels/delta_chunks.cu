// The delta rule for prompts, 16 positions at a time on tensor cores. The state stays float32, and is rounded only as an operand.
//
// Let G[i] be the sum of the chunk's g through position i, and S the state before the chunk. With rows for positions:
//
//   K+ = K exp(G)     Q+ = Q exp(G)     K- = K exp(G[15] - G)
//   A[i][j] = Σ k[i] k[j] exp(G[i] - G[j])  for j < i         P[i][j] = the same with q[i], for j <= i
//   T = (I + diag(β) A)⁻¹ diag(β)
//
//   U = T (V - K+ S)        O = Q+ S + P U        S ← diag(exp(G[15])) S + K-ᵀ U
//
// Only the last line needs the state, so one kernel prepares all chunks side by side, a second goes through them, and a third
// normalises and gates O side by side.
#include "delta_rule.cuh"

// A chunk of one head, in the order in which lanes take it. A uint4 is the right operands of two mma.
struct ChunkOperands {
  uint4 keys[8][32], queries[8][32];  // K+ and Q+, by 16 channels: for positions 0 to 7, and for 8 to 15
  uint4 updates[8][32];               // K-, by 16 channels: for the first 8 of them, and for the others
  uint4 values[8][32];                // V, by 16 columns, transposed
  uint4 solve[32], mix[32];           // T and P
  float4 kept[8][4];                  // exp(G[15]), by 16 channels
};

EXPORT constexpr int CHUNK_OPERAND_BYTES = 4 * 4096 + 3 * 512, DELTA_BLOCK_COLUMNS = 64, CHUNK_STAGES = 5, DELTA_CHUNKS_SHARED_BYTES = CHUNK_STAGES * CHUNK_OPERAND_BYTES;
static_assert(sizeof(ChunkOperands) == CHUNK_OPERAND_BYTES && DELTA_CHUNKS_SHARED_BYTES <= 96 << 10);

// The least lower bound of a decay by channel. Its exponentials are taken from the chunk's middle, and must stay finite.
EXPORT constexpr int LEAST_CHUNKED_DECAY = -8;
static_assert(-LEAST_CHUNKED_DECAY * DELTA_CHUNK / 2 < 88);

// Sets an entry of T or P.
DEVICE void set_entry(uint4* matrix, int i, int j, float value) {
  reinterpret_cast<bf16*>(matrix + 4 * (i % 8) + j % 8 / 2)[i / 8 * 4 + j / 8 * 2 + j % 2] = value;
}

// Grid: value heads, chunks.
KERNEL_FITTING(3, DELTA_THREADS, prepare_delta_chunks, DeltaRule) {
  __shared__ __align__(16) DeltaInputs in;
  __shared__ float overlaps[DELTA_CHUNK][DELTA_CHUNK];  // diag(β) A
  pdl_launch_dependents();
  const Chunk chunk = args.chunks[blockIdx.y];
  const DeltaHead h(args, chunk.run, blockIdx.x);
  const int count = min(DELTA_CHUNK, h.run.stepped - chunk.first), lane = lane_id(), warp = warp_id();
  ChunkOperands& out = reinterpret_cast<ChunkOperands*>(args.operands)[static_cast<size_t>(blockIdx.x) * args.chunk_count + blockIdx.y];
  pdl_wait();
  prepare_inputs<true, true>(h, chunk.first, count, in);
  __syncthreads();

  // Positions past the last have no inputs, and keep all. Each half of the chunk has summed its own g.
  const auto pair = [&](int kind, int i, int column) { return i < count ? *reinterpret_cast<const float2*>(in.rows[kind][i] + column) : float2{}; };
  const auto from_middle = [&](int i, int channel) {
    i = min(i, count - 1);
    return in.rows[in.DECAY][i][channel] - (i < 8 ? in.rows[in.DECAY][min(7, count - 1)][channel] : 0);
  };
  uint32_t keys[4], queries[4], updates[4], values[4], key_rows[4], query_rows[4], key_columns[4];
  float kept[4];
#pragma unroll
  for (int n = 0; n < 4; n++) {
    const int i = lane / 4 + 8 * (n % 2), channel = 16 * warp + 2 * (lane % 4) + 8 * (n / 2);
    const float2 k = pair(in.KEY, i, channel), q = pair(in.QUERY, i, channel), v = pair(in.VALUE, i, channel);
    float whole[2], rest[2], falling[2], rising[2];
#pragma unroll
    for (int c = 0; c < 2; c++) {
      const float middle = in.rows[in.DECAY][min(7, count - 1)][channel + c], own = from_middle(i, channel + c), last = from_middle(15, channel + c);
      whole[c] = __expf(i < 8 ? in.rows[in.DECAY][min(i, count - 1)][channel + c] : middle + own), rest[c] = __expf(last - own), kept[n / 2 * 2 + c] = __expf(middle + last);
      // A decay for the whole head has no bound, and is applied to A and P instead.
      falling[c] = args.by_channel ? __expf(own) : 1, rising[c] = args.by_channel ? __expf(-own) : 1;
    }
    const auto times = [](float2 x, const float(&by)[2]) { return make_pair(x.x * by[0], x.y * by[1]); };
    keys[n] = times(k, whole), queries[n] = times(q, whole), updates[n] = transposed(times(k, rest)), values[n] = transposed(make_pair(v.x, v.y));
    key_rows[n] = times(k, falling), query_rows[n] = times(q, falling), key_columns[n] = times(k, rising);
  }
  out.keys[warp][lane] = {keys[0], keys[2], keys[1], keys[3]}, out.queries[warp][lane] = {queries[0], queries[2], queries[1], queries[3]};
  out.updates[warp][lane] = {updates[0], updates[1], updates[2], updates[3]}, out.values[warp][lane] = {values[0], values[2], values[1], values[3]};
  if (lane < 4) out.kept[warp][lane] = {kept[0], kept[1], kept[2], kept[3]};

  // Each warp has multiplied 16 channels. Their parts are added up where the queries and the keys were.
  float parts[2][8] = {};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    mma(parts[0] + 4 * half, key_rows, key_columns[half], key_columns[2 + half]);
    mma(parts[1] + 4 * half, query_rows, key_columns[half], key_columns[2 + half]);
  }
  __syncthreads();
  const auto part = [&](int matrix, int of_warp, int i, int j) -> float& { return (&in.rows[matrix][0][0])[256 * of_warp + 16 * i + j]; };
#pragma unroll
  for (int n = 0; n < 16; n++) part(n / 8, warp, lane / 4 + n % 4 / 2 * 8, n % 8 / 4 * 8 + 2 * (lane % 4) + n % 2) = parts[n / 8][n % 8];
  __syncthreads();
  const int i = threadIdx.x / 16, j = threadIdx.x % 16;
  float a = 0, p = 0;
#pragma unroll
  for (int w = 0; w < 8; w++) a += part(0, w, i, j), p += part(1, w, i, j);
  const float decay = args.by_channel ? 1 : __expf(from_middle(i, 0) - from_middle(j, 0));
  overlaps[i][j] = j < i && i < count ? a * decay * in.betas[i] : 0;
  set_entry(out.mix, i, j, j <= i ? p * decay : 0);
  __syncthreads();

  // Forward substitution, with a column in each thread.
  if (threadIdx.x >= DELTA_CHUNK) return;
  float column[DELTA_CHUNK];
#pragma unroll
  for (int row = 0; row < DELTA_CHUNK; row++) {
    column[row] = row == j && j < count ? in.betas[j] : 0;
#pragma unroll
    for (int m = 0; m < row; m++) column[row] = fmaf(-overlaps[row][m], column[m], column[row]);
    set_entry(out.solve, row, j, column[row]);
  }
}

// c (16 x 16) += a * b, where b is the operands of two mma.
DEVICE void mma_twice(float* c, const uint32_t (&a)[4], uint4 b) { mma(c, a, b.x, b.y), mma(c + 4, a, b.z, b.w); }

DEVICE void as_operand(uint32_t (&a)[4], const float* c) {
#pragma unroll
  for (int n = 0; n < 4; n++) a[n] = make_pair(c[2 * n], c[2 * n + 1]);
}

// Everything is transposed, so that a warp's 16 columns of the state are the rows of its products, and depend on no other warp.
DEVICE void advance_chunk(float (&state)[64], const ChunkOperands& in, int tile, float (&out)[8]) {
  const int lane = lane_id();
  float recalled[2][8] = {}, changes[8] = {};
  uint32_t a[4];
#pragma unroll
  for (int n = 0; n < 8; n++) {
    as_operand(a, state + 8 * n);
    mma_twice(recalled[n % 2], a, in.keys[n][lane]), mma_twice(out, a, in.queries[n][lane]);
    const float4 kept = in.kept[n][lane % 4];
#pragma unroll
    for (int i = 0; i < 8; i++) state[8 * n + i] *= i < 4 ? (i % 2 ? kept.y : kept.x) : (i % 2 ? kept.w : kept.z);
  }
  const uint4 v = in.values[tile][lane];
  const uint32_t values[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int n = 0; n < 4; n++)
    a[n] = make_pair(first_of(values[n]) - (recalled[0][2 * n] + recalled[1][2 * n]), second_of(values[n]) - (recalled[0][2 * n + 1] + recalled[1][2 * n + 1]));
  mma_twice(changes, a, in.solve[lane]);
  as_operand(a, changes);
  mma_twice(out, a, in.mix[lane]);
#pragma unroll
  for (int n = 0; n < 8; n++) mma_twice(state + 8 * n, a, in.updates[n][lane]);
}

// Four warps have DELTA_BLOCK_COLUMNS of the state, and four more load for them. Grid: value heads, runs, parts of the columns.
KERNEL(DELTA_THREADS, delta_rule_chunks, DeltaRule) {
  extern __shared__ __align__(16) char memory[];
  pdl_launch_dependents();
  const DeltaHead h(args, blockIdx.y, blockIdx.x);
  const Run& run = h.run;
  const int chunks = (run.stepped - run.base + DELTA_CHUNK - 1) / DELTA_CHUNK, lane = lane_id(), tile = blockIdx.z * DELTA_BLOCK_COLUMNS / 16 + warp_id();
  const auto stage = [&](int chunk) { return memory + chunk % CHUNK_STAGES * CHUNK_OPERAND_BYTES; };
  if (warp_id() >= DELTA_BLOCK_COLUMNS / 16) {
    const char* operands = args.operands + (static_cast<size_t>(blockIdx.x) * args.chunk_count + run.first_chunk) * CHUNK_OPERAND_BYTES;
    pdl_wait();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks + CHUNK_STAGES - 1; chunk++) {
      if (chunk >= CHUNK_STAGES - 1) await_copies<CHUNK_STAGES - 2>(), barrier_sync(1, DELTA_THREADS);
#pragma unroll
      for (int first = 0; first < CHUNK_OPERAND_BYTES; first += 16 * 128) {
        const int at = first + 16 * (threadIdx.x % 128);
        copy_async<false>(shared_address(stage(chunk)) + at, operands + static_cast<size_t>(chunk) * CHUNK_OPERAND_BYTES + at, chunk < chunks && at < CHUNK_OPERAND_BYTES);
      }
      commit_copies();
    }
    return;
  }
  if (chunks == 0) return;
  float state[64] = {};
  const auto each_stored = [&](auto visit) {
    float* first = h.state(2 * (lane % 4), 16 * tile + lane / 4);
#pragma unroll
    for (int i = 0; i < 64; i++) {
      const int channel = i / 4 * 8 + i % 2, column = i % 4 / 2 * 8;
      if (2 * (lane % 4) + channel < args.key_dim && 16 * tile + lane / 4 + column < args.value_dim) visit(state[i], first[channel * STATE_PANEL + column]);
    }
  };
  if (run.base > 0) each_stored([](float& held, float& stored) { held = stored; });
  const int column = 16 * tile + transposed_column();
  pdl_wait();
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; chunk++) {
    float out[8] = {};
    barrier_sync(1, DELTA_THREADS);
    advance_chunk(state, *reinterpret_cast<const ChunkOperands*>(stage(chunk)), tile, out);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int position = run.base + DELTA_CHUNK * chunk + 8 * half + lane / 4;
      const uint2 results = transpose_results(out + 4 * half);
      if (position >= run.position && position < run.stepped && column < args.value_dim) output_of(h, position, column) = results;
    }
  }
  each_stored([](float& held, float& stored) { stored = held; });
}

// Grid: value heads, chunks.
KERNEL(128, finish_delta_chunks, DeltaRule) {
  finish_chunk(args, [](const DeltaHead& h, int position, int) { return widen(output_of(h, position, 4 * lane_id())); });
}
