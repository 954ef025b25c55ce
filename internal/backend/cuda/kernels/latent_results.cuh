// How the results of attention_latent_prompt.cu leave an adding warp.
#pragma once

#include "latent_ring.cuh"

// A segment's result by adding thread, while it waits for the item's other segments.
struct SavedSegment {
  uint4 means[16][256];
  float2 exponents[256];
};

EXPORT constexpr int SAVED_SEGMENT_BYTES = 67584;
static_assert(sizeof(SavedSegment) == SAVED_SEGMENT_BYTES);

#if HAS_WGMMA
struct LatentResults {
  char* values;  // the warpgroup's half of a slot, which it has added
  const SlotState& slot;
  int half;

  static DEVICE int thread() { return threadIdx.x - 128; }

  static DEVICE uint4 means_of(const float* s, float a, float b) {
    return {make_pair(s[0] * a, s[1] * a), make_pair(s[2] * b, s[3] * b), make_pair(s[4] * a, s[5] * a), make_pair(s[6] * b, s[7] * b)};
  }

  // The results pass through the warp's own rows of the slot, so that they leave in long runs.
  DEVICE void stage(Thread me, int run, uint4 means) const {
    const uint32_t words[4] = {means.x, means.y, means.z, means.w};
    store_fragments(shared_address(values) + me.fragments(run), words);
  }

  // `exponents` are those of the lane's two queries.
  DEVICE void write(const Attention& args, const AttentionItem& item, int segment, float2 exponents) const {
    const Thread me;
    const int lane = me.lane();
    const Query own(item, me.first_row() + lane / 4 + 8 * (lane % 2));
    const size_t part = static_cast<size_t>(item.part + segment + own.token * item.parts) * args.heads + own.head;
    const bool real = own.token < item.tokens, sends = item.parts == 1 && args.partials.used();
    const bf16* const to = !real ? nullptr : sends ? args.partials.mean(item.token + own.token, own.head) : item.parts > 1 ? args.partial + part * LATENT
                           : args.out + static_cast<size_t>(item.token + own.token) * args.out_stride + own.head * LATENT;
    if (const float exponent = lane % 2 ? exponents.y : exponents.x; real && half == 0 && lane % 4 < 2) {
      if (sends) args.partials.send_exponent(item.token + own.token, own.head, exponent);
      else if (item.parts > 1) args.partial_weight[part] = exponent;
    }
    __syncwarp();
    const char* const staged = values + lane / 8 * PROMPT_PANEL_BYTES;
#pragma unroll 8
    for (int row = 0; row < 16; row++) {
      uint4* const pieces = reinterpret_cast<uint4*>(__shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(to), 4 * (row % 8) + row / 8));
      uint4 piece = *reinterpret_cast<const uint4*>(staged + swizzled(me.first_row() + row, lane % 8));
      if (args.partials.layout.polled) piece = {never_zero(piece.x), never_zero(piece.y), never_zero(piece.z), never_zero(piece.w)};
      if (pieces) pieces[32 * half + lane] = piece;
    }
    publish_to_wgmma();  // The copy engine may write here next.
    __syncwarp();
  }

  // Merges the saved segments exactly as merge_attention would, and returns the exponents.
  DEVICE float2 merge(Thread me, const SavedSegment* saved, int segments) const {
    constexpr int RUNS = 4, SEGMENTS = 4;  // whose loads are in flight together
    SoftmaxMerge first, second;
#pragma unroll 1
    for (int run = 0; run < 16; run += RUNS) {
      float sums[RUNS][8] = {};
      first = second = {};
#pragma unroll 1
      for (int done = 0; done < segments; done += SEGMENTS) {
        uint4 means[SEGMENTS][RUNS];
        float2 exponents[SEGMENTS];
#pragma unroll
        for (int i = 0; i < SEGMENTS; i++) {
          const SavedSegment& from = saved[min(done + i, segments - 1)];
          exponents[i] = from.exponents[thread()];
#pragma unroll
          for (int r = 0; r < RUNS; r++) means[i][r] = __ldcs(&from.means[run + r][thread()]);
        }
#pragma unroll
        for (int i = 0; i < SEGMENTS; i++) {
          if (done + i >= segments) break;
          first.next(exponents[i].x), second.next(exponents[i].y);
#pragma unroll
          for (int n = 0; n < 4 * RUNS; n++) {
            const SoftmaxMerge& merged = n % 2 ? second : first;
            const uint32_t pair = word_of(means[i][n / 4], n % 4);
            float* const s = sums[n / 4] + 2 * (n % 4);
            s[0] = merged.with(s[0], first_of(pair)), s[1] = merged.with(s[1], second_of(pair));
          }
        }
      }
#pragma unroll
      for (int r = 0; r < RUNS; r++) stage(me, run + r, means_of(sums[r], first.normaliser(), second.normaliser()));
    }
    return {first.exponent(), second.exponent()};
  }

  // Follows the last tile of a segment. An item that has all of its queries' keys saves each segment, and merges them after the last.
  DEVICE void end_segment(const Attention& args, const AttentionItem& item, int segment, bool last, const float (&sums)[128]) const {
    const Softmax::Ending first = slot.endings[threadIdx.x % 128 / 4][0], second = slot.endings[threadIdx.x % 128 / 4][1];
    const auto means = [&](int run) { return means_of(sums + 8 * run, first.normaliser, second.normaliser); };
    const Thread me;
    float2 exponents = {first.exponent, second.exponent};
    if (uniform(item.parts) > 1 || (last && segment == 0)) {
#pragma unroll
      for (int run = 0; run < 16; run++) stage(me, run, means(run));
    } else {
      SavedSegment* const saved = reinterpret_cast<SavedSegment*>(args.saved) + block_index() * args.saved_segments;
#pragma unroll
      for (int run = 0; run < 16; run++) __stcs(&saved[segment].means[run][thread()], means(run));
      saved[segment].exponents[thread()] = exponents;
      if (!last) return;
      exponents = merge(me, saved, segment + 1);
    }
    write(args, item, segment, exponents);
  }
};
#endif
