// Chooses a token from each row of logits, as backend.Sampling describes.
#include "radix_select.cuh"

EXPORT constexpr int MAX_TOP = 20;

struct Adjustment {
  int id;
  float repetition, bias;
};

struct Candidate {
  int id;
  float logprob;
};

struct Choice {
  Candidate chosen;
  float score;
  int rank, non_finite;
  Candidate top[MAX_TOP];
};

struct Output {
  uint64_t seed;
  const Adjustment* adjustments;  // in host memory
  const uint32_t* allowed;        // in host memory, or null
  Choice* choice;                 // in host memory
  float temperature, top_p, min_p;
  int top_k, top, score, adjustment_count;
};

// A row's first pass is shared among so many blocks.
EXPORT constexpr int SURVEY_PARTS = 32, SURVEY_THREADS = 320;

// What that pass finds in a part.
struct Survey {
  float largest;
  int id;
  float total;   // of the exponentials, less the largest; NaN if a logit is not finite
  int likelier;  // than the scored token
};

struct Sampling {
  const Output* outputs;
  const float* logits;
  float* adjusted;  // scratch of the same shape
  Survey* surveys;  // [row][part]
  int* sampled;     // the chosen ids, for the next step
  int stride, vocabulary;
};

// The largest value offered, and the lowest id that had it.
struct Best {
  float value = -INFINITY;
  int id = INT32_MAX;

  // A thread offers ids in ascending order.
  DEVICE void offer(int candidate, float x) {
    if (x > value) value = x, id = candidate;
  }

  DEVICE Best of_warp() const {
    const float largest = warp_max(value);
    return {largest, __reduce_min_sync(ALL_LANES, value == largest ? id : INT32_MAX)};
  }

  DEVICE Best of_block() const {
    const Best each = of_warp();
    return Best{from_each_warp(each.value, -INFINITY), from_each_warp(each.id, INT32_MAX)}.of_warp();
  }
};

// Mirrors backend.Gumbel. The inner logarithm must be accurate near 1, where the winners are.
DEVICE float gumbel(uint64_t seed, int id) {
  uint64_t x = seed + (id + 1ull) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  x ^= x >> 31;
  return -__logf(-logf((static_cast<uint32_t>(x >> 41) + 0.5f) / (1 << 23)));
}

// Top-p needs no sort. The best token by logit plus noise is drawn; if it lies outside the nucleus, so does every
// token no likelier than it, and the draw is repeated among the rest with the same noise.
DEVICE int draw(const Output& output, const float* logits, int count, Best best) {
  constexpr float NOISE_RANGE = 20;  // No token this far below the best can win.
  const float inverse = 1 / output.temperature, floor_z = output.min_p > 0 ? logf(output.min_p) : -INFINITY;
  const auto scaled = [&](float x) { return (x - best.value) * inverse; };
  const auto keys = [&](auto visit) { for_each_value(logits, count, [&](int, float x) { visit(sort_key(x)); }); };
  const float kth = output.top_k > 0 && output.top_k < count ? sort_key_value(kth_largest(keys, output.top_k).key) : -INFINITY;
  float rejected = -INFINITY;
  for (;;) {
    Best noisy;
    for_each_value(logits, count, [&](int id, float x) {
      if (x >= kth && x > rejected && scaled(x) >= fmaxf(floor_z, -NOISE_RANGE)) noisy.offer(id, scaled(x) + gumbel(output.seed, id));
    });
    const int id = noisy.of_block().id;
    if (id == INT32_MAX) return best.id;  // Adjustments overflowed.
    if (output.top_p <= 0 || output.top_p >= 1 || logits[id] == best.value) return id;
    rejected = logits[id];
    float likelier = 0, total = 0;
    for_each_value(logits, count, [&](int, float x) {
      const float mass = x >= kth && scaled(x) >= floor_z ? __expf(scaled(x)) : 0;
      total += mass, likelier += x > rejected ? mass : 0;
    });
    if (block_sum(likelier) < output.top_p * block_sum(total)) return id;
  }
}

DEVICE void report_top(const Output& output, const float* logits, int count, Best best, float log_total) {
  for (int n = 0; n < output.top; n++) {
    if (n > 0) {
      Best next;
      for_each_value(logits, count, [&](int id, float x) {
        if (x < best.value || (x == best.value && id > best.id)) next.offer(id, x);
      });
      best = next.of_block();
    }
    if (threadIdx.x == 0) output.choice->top[n] = {best.id, best.value - log_total};
  }
}

DEVICE Best adjust(const Output& output, const float* logits, float* adjusted, int count) {
  for_each_value(logits, count, [&](int id, float x) { adjusted[id] = x; });
  __syncthreads();
  for (int i = threadIdx.x; i < output.adjustment_count; i += blockDim.x) {
    const Adjustment a = output.adjustments[i];
    const float x = logits[a.id];
    adjusted[a.id] = (x > 0 ? x / a.repetition : x * a.repetition) + a.bias;
  }
  __syncthreads();
  for (int first = 1024 * warp_id(); output.allowed && first < count; first += 32 * blockDim.x) {
    const uint32_t mine = first + 32 * lane_id() < count ? output.allowed[first / 32 + lane_id()] : 0;
    for (int word = 0; word < 32; word++) {
      const int id = first + 32 * word + lane_id();
      if (!(__shfl_sync(ALL_LANES, mine, word) >> lane_id() & 1) && id < count) adjusted[id] = -INFINITY;
    }
  }
  __syncthreads();
  Best best;
  for_each_value(adjusted, count, [&](int id, float x) { best.offer(id, x); });
  best = best.of_block();
  return {best.value, best.id == INT32_MAX ? 0 : best.id};
}

// Grid: outputs, parts.
KERNEL(SURVEY_THREADS, survey_logits, Sampling) {
  pdl_launch_dependents();
  const int score = args.outputs[blockIdx.x].score, length = (args.vocabulary + 4 * SURVEY_PARTS - 1) / (4 * SURVEY_PARTS) * 4, first = blockIdx.y * length;
  const float* logits = args.logits + static_cast<size_t>(blockIdx.x) * args.stride;
  pdl_wait();
  const float scored = score >= 0 ? logits[score] : INFINITY;
  Best mine;
  float total = 0, poison = 0, likelier = 0;
  for_each_value(logits + first, min(length, args.vocabulary - first), [&](int index, float x) {
    const float ratio = __expf(-fabsf(x - mine.value));
    total = x > mine.value ? total * ratio + 1 : total + ratio;
    mine.offer(first + index, x);
    poison += x * 0;  // NaN if x is not finite
    likelier += x > scored;
  });
  const Best best = mine.of_block();
  total = block_sum((total > 0 ? total * __expf(mine.value - best.value) : 0) + poison), likelier = block_sum(likelier);
  if (threadIdx.x == 0) args.surveys[blockIdx.x * SURVEY_PARTS + blockIdx.y] = {best.value, best.id, total, static_cast<int>(likelier)};
}

// A block for each output.
KERNEL(1024, sample, Sampling) {
  static_assert(SURVEY_PARTS == 32, "a lane has a part");
  pdl_launch_dependents();
  const Output output = args.outputs[blockIdx.x];
  pdl_wait();
  const size_t row = static_cast<size_t>(blockIdx.x) * args.stride;
  const float* logits = args.logits + row;
  const float scored = output.score >= 0 ? logits[output.score] : INFINITY;
  const Survey part = args.surveys[blockIdx.x * SURVEY_PARTS + lane_id()];
  Best best = Best{part.largest, part.id}.of_warp();
  const float log_total = best.value + logf(warp_sum(part.total * __expf(part.largest - best.value)));
  const bool finite = !__any_sync(ALL_LANES, part.total != part.total);
  const int rank = output.score >= 0 ? 1 + __reduce_add_sync(ALL_LANES, part.likelier) : 0;

  int id = 0;
  if (finite) {
    report_top(output, logits, args.vocabulary, best, log_total);
    const float* from = logits;
    if (output.adjustment_count > 0 || output.allowed) from = args.adjusted + row, best = adjust(output, logits, args.adjusted + row, args.vocabulary);
    id = output.temperature > 0 ? draw(output, from, args.vocabulary, best) : best.id;
  }
  if (threadIdx.x > 0) return;
  args.sampled[blockIdx.x] = id;
  Choice* choice = output.choice;
  choice->chosen = {id, logits[id] - log_total};
  choice->score = output.score >= 0 ? scored - log_total : 0, choice->rank = rank, choice->non_finite = !finite;
}
