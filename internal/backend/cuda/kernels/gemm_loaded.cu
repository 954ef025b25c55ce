// GEMM of the common types on Hopper, with the bits of `gemm`. Its warps that multiply load nothing from global memory: a fifth warpgroup copies the
// activations, and each warp's weights come to shared memory by bulk copies.
#include <type_traits>

#include "gemm.cuh"

EXPORT constexpr int LOADED_THREADS = 640, LOADED_RING_BYTES = 7 << 10;  // the second for a warp's weights
static_assert(LOADED_THREADS == 32 * GEMM_WARPS + 128 && LOADED_RING_BYTES >= 2 * Q6K::BYTES);

#if HAS_WGMMA
constexpr int STAGE_SLICES = 2, MOST_STAGES = 4, MOST_RING_CHUNKS = LOADED_RING_BYTES / Unscaled::BYTES;

struct Barriers {
  SplitBarrier full[MOST_STAGES], empty[MOST_STAGES], weights[GEMM_WARPS][MOST_RING_CHUNKS];
};

// Every instruction beside the products slows them, so the loop is compiled for each of these widths, in tokens.
template <class Body>
DEVICE void with_width(int tokens, Body body) {
  if (tokens > 96) body(std::integral_constant<int, 128>{});
  else if (tokens > 80) body(std::integral_constant<int, 96>{});
  else if (tokens > 64) body(std::integral_constant<int, 80>{});
  else if (tokens > 32) body(std::integral_constant<int, 64>{});
  else body(std::integral_constant<int, 32>{});
}

DEVICE constexpr int stages_of(int width) { return width > 96 ? 3 : MOST_STAGES; }
static_assert(3 * STAGE_SLICES * GEMM_STAGE_BYTES == GEMM_SHARED_BYTES);

// A place in a ring of N, and how often it has gone round.
template <int N>
struct RingPlace {
  int index = 0, round = 0;

  DEVICE void advance() {
    if (++index == N) index = 0, round++;
  }
};

// Run by the last warpgroup, in which each 8 threads have a row of every 16. It announces a stage once it has asked for the next. Past the last
// slice it copies zeros.
DEVICE void copy_activations(const Product& args, const Work& work, const int* rows, uint32_t memory, Barriers& barriers, int slices) {
  constexpr int TOKENS = GEMM_TOKENS / 16;
  int width;
  with_width(work.count, [&](auto n) { width = n.value; });
  const int first_token = threadIdx.x % 128 / 8, piece = threadIdx.x % 8, stages = stages_of(width);
  const uint4* from = reinterpret_cast<const uint4*>(input_row(args, work, 0)) + piece;
  uint32_t offsets[TOKENS];  // in pieces
#pragma unroll
  for (int i = 0; i < TOKENS; i++) offsets[i] = args.in.input_of(rows[first_token + 16 * i]) * (args.in.stride / 8);
  const auto announce = [&](int stage) {
    publish_to_wgmma(), __syncwarp();
    if (lane_id() == 0) barriers.full[stage].arrive();
  };
  pdl_wait();
  int stage = 0, previous = -1;
#pragma unroll 1
  for (int first = 0, round = 0; first < slices; first += STAGE_SLICES) {
    if (round > 0) barriers.empty[stage].await(round - 1);
    const uint32_t to = memory + STAGE_SLICES * stage * width * 128 + swizzled(first_token, piece);
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
      if (16 * i >= work.count) break;
#pragma unroll
      for (int n = 0; n < STAGE_SLICES; n++) copy_or_clear_async(to + (n * width + 16 * i) * 128, from + (offsets[i] + 8 * first) + 8 * n, first + n < slices);
    }
    commit_copies(), await_copies<1>();
    if (previous >= 0) announce(previous);
    if (previous = stage; ++stage == stages) stage = 0, round++;
  }
  await_copies<0>(), announce(previous);
}

// A warp's chunks, on their way through its part of the shared memory.
struct WeightRing {
  const char* next;  // to ask for
  char* slots;
  SplitBarrier* landed;
  int left;          // to ask for; only the first lane does

  DEVICE void ask(int slot, int bytes) {
    if (left > 0) landed[slot].arrive_expecting(bytes), landed[slot].copy_weights(shared_address(slots + slot * bytes), next, bytes);
    next += bytes, left--;
  }
};

template <class Format, int WIDTH>
DEVICE void multiply(WeightRing ring, uint32_t memory, Barriers& barriers, int slices, float (&sums)[GEMM_TOKENS / 2]) {
  constexpr int SLICES = Format::SLICES, UNROLLED = SLICES < STAGE_SLICES ? STAGE_SLICES : SLICES;
  RingPlace<LOADED_RING_BYTES / Format::BYTES> slot;
  RingPlace<stages_of(WIDTH)> stage;
#pragma unroll 1
  for (; slices > 0; slices -= UNROLLED) {
    typename Format::Scales scales;
    typename Format::Slice slice;
#pragma unroll
    for (int i = 0; i < UNROLLED; i++) {
      const SharedBytes chunk = {ring.slots + slot.index * Format::BYTES};
      if (SLICES == 1 && i >= slices) break;
      if (i % SLICES == 0) {
        typename Format::Header header;
        ring.landed[slot.index].await(slot.round);
        Format::load_header(header, chunk, true), Format::load_slice(slice, chunk, 0, true);
        scales = Format::decode_scales(header);
      }
      uint32_t a[16];
      Format::unpack(slice, scales, i % SLICES, a);
      if ((i + 1) % SLICES > 0) Format::load_slice(slice, chunk, (i + 1) % SLICES, true);
      if (i % STAGE_SLICES == 0) barriers.full[stage.index].await(stage.round);
      multiply_by_wgmma<WIDTH>(sums, a, memory + (STAGE_SLICES * stage.index + i % STAGE_SLICES) * WIDTH * 128);
      if ((i + 1) % STAGE_SLICES == 0) {
        if (lane_id() == 0) barriers.empty[stage.index].arrive();
        stage.advance();
      }
      if ((i + 1) % SLICES == 0) __syncwarp(), ring.ask(slot.index, Format::BYTES), slot.advance();
    }
  }
}
#endif

// The shared memory has the stages, and then the warps' weights.
KERNEL(LOADED_THREADS, gemm_loaded, Product) {
#if HAS_WGMMA
  extern __shared__ __align__(1024) char stages[];
  __shared__ int rows[GEMM_TOKENS];
  __shared__ float scales[GEMM_TOKENS];
  __shared__ Barriers barriers;
  begin_product(args);
  Work work = find_work(args);
  if (work.empty(args)) return;
  const int first_column = work.head * args.part_columns, columns = args.segments[work.segment].columns - first_column;
  if (args.part_columns) work.matrix = 0;
  if (threadIdx.x < MOST_STAGES) barriers.full[threadIdx.x].expect(4), barriers.empty[threadIdx.x].expect(GEMM_WARPS);
  if (threadIdx.x < GEMM_WARPS * MOST_RING_CHUNKS) barriers.weights[threadIdx.x / MOST_RING_CHUNKS][threadIdx.x % MOST_RING_CHUNKS].expect(1);
  if (const int token = threadIdx.x; token < GEMM_TOKENS) rows[token] = work.output_row(min(token, work.count - 1));
  publish_to_wgmma();  // and to the bulk copies
  __syncthreads();
  const int warp = warp_id(), slices = ((args.part_columns ? min(columns, args.part_columns) : columns) + SLICE_COLUMNS - 1) / SLICE_COLUMNS;
  if (warp >= GEMM_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    copy_activations(args, work, rows, shared_address(stages), barriers, slices);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    const WarpTile own(args, work);
    WeightRing ring = {own.weights, stages + GEMM_SHARED_BYTES + warp * LOADED_RING_BYTES, barriers.weights[warp]};
    with_format(own.matrix.type, [&](auto format) {
      ring.next += first_column / (format.SLICES * SLICE_COLUMNS) * format.BYTES, ring.left = lane_id() == 0 ? (slices + format.SLICES - 1) / format.SLICES : 0;
    });
#pragma unroll 1
    for (int slot = 0; (slot + 1) * own.matrix.chunk_bytes <= LOADED_RING_BYTES; slot++) ring.ask(slot, own.matrix.chunk_bytes);
    pdl_wait();
    float gain, sums[GEMM_TOKENS / 2] = {};
    const float scale = args.in.scale(args.in.input_of(rows[threadIdx.x / 4]));
    if (threadIdx.x % 4 == 0) scales[threadIdx.x / 4] = scale;
    with_format(own.matrix.type, [&](auto format) {
      with_width(__shfl_sync(ALL_LANES, work.count, 0), [&](auto width) { multiply<decltype(format), width.value>(ring, shared_address(stages), barriers, slices, sums); });
      gain = format.GAIN;
    });
#pragma unroll
    for (float& sum : sums) sum *= gain;
    epilogue(args, work, sums, reinterpret_cast<float*>(stages), rows, scales);
  }
#endif
}
