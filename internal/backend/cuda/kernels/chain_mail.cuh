// How results pass between the blocks of a chain. They are polled for as in peers.cuh, but the next chain clears them.
#pragma once

#include "chain.cuh"

// A float as mail, where zero becomes minus zero.
constexpr uint32_t MAILED_ZERO = 0x80000000;
DEVICE uint32_t as_mail(float value, uint32_t zero = MAILED_ZERO) { return __float_as_uint(value) ? __float_as_uint(value) : zero; }

// As Sink::write for four of a token's columns, with the mail first. All that can be is done before the results are there, since a warp
// alone takes several cycles for each instruction. Places that are null get nothing.
struct Delivery {
  void *mailed_staged, *mailed_squares, *staged, *squares, *values;
  uint32_t zero;  // as it is written among the values
  Sink::Operands operands;

  // Run by a warp.
  DEVICE Delivery(const Chain& args, const ChainStage& stage, int token, int column, bool valid) : operands(stage.sink.operands(token, column, valid)) {
    const Sink& sink = stage.sink;
    const StageMail& mail = stage.mail;
    const bool leads = valid && lane_id() % 4 == 0;
    const auto place = [](auto* row, int index, bool wanted) { return kept(wanted && row ? row + index : nullptr); };
    const int mailed = token * mail.width + column, at = token * sink.stride + column;
    mailed_staged = place(args.mail, mail.staged + mailed / 2, valid && mail.staged), staged = place(sink.staged, at, valid);
    mailed_squares = place(args.mail, mail.squares + mailed / 16, leads && mail.squares), squares = place(sink.squares, token * sink.parts + column / 16, leads);
    values = place(mail.values ? reinterpret_cast<float*>(args.mail + mail.values) : sink.values, mail.values ? mailed : at, valid), zero = mail.values ? MAILED_ZERO : 0;
    if (mail.old) receive(reinterpret_cast<uint4(&)[1]>(operands.old), true, [&](int) { return args.mail + mail.old + mailed; }, [&](int) { return valid; });
  }

  DEVICE void deliver(float4 v) const {
    const auto store = [&](void* to, auto words) { store_if(to, words, to != nullptr); };
    v = v + operands.old;
    const uint2 pairs = narrow(v * operands.weights);
    store(mailed_staged, never_zero(pairs));
    store(values, uint4{as_mail(v.x, zero), as_mail(v.y, zero), as_mail(v.z, zero), as_mail(v.w, zero)});
    const float sum = warp_sum<4>(sum_of_squares(v));
    store(mailed_squares, as_mail(sum));
    store(staged, pairs), store(squares, __float_as_uint(sum));
  }
};

// Run by a warp. Every so many lanes return the scale of a token's norm. With 32 it has the bits of Source::scale.
template <int LANES>
DEVICE float await_scale(const ChainStage& stage, int token) {
  constexpr int LOADS = LANES == 32 ? 4 : 6;  // in flight together
  const Source& in = stage.in;
  if (!in.squares) return 1;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < in.parts; first += 4 * LANES * LOADS) {
    const auto part = [&](int i) { return first + 4 * LANES * i + 4 * (lane_id() % LANES); };
    float4 squares[LOADS];
    receive(reinterpret_cast<uint4(&)[LOADS]>(squares), stage.polled, [&](int i) { return in.squares + token * in.parts + part(i); }, [&](int i) { return part(i) < in.parts; });
#pragma unroll
    for (const float4& s : squares) sum += s.x + s.y + (s.z + s.w);
  }
  return rsqrtf(warp_sum<LANES>(sum) * in.inverse_width + in.epsilon);
}

// Run by a warp, which awaits the last kernel. Later ones may use the mail that it clears as soon as they start.
DEVICE void release_next(const Chain& args) {
  pdl_wait();
#pragma unroll 1
  for (int first = 32 * blockIdx.x; first < args.mail_bytes / 16; first += 32 * gridDim.x) reinterpret_cast<uint4*>(args.spent_mail)[first + lane_id()] = {};
  __threadfence(), __syncwarp();
  pdl_launch_dependents();
}
