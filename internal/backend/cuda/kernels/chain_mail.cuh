// How results pass between the blocks of gemv_chain.cu. They are polled for as in peers.cuh, but the next chain clears them.
#pragma once

#include "chain.cuh"

// A float as mail, where zero becomes minus zero.
constexpr uint32_t MAILED_ZERO = 0x80000000;
DEVICE uint32_t as_mail(float value, uint32_t zero = MAILED_ZERO) { return __float_as_uint(value) ? __float_as_uint(value) : zero; }

// Run by a warp. Loads the words at place(i) for each i that is wanted, and again until all have come if they are mail.
template <int N, class Place, class Wanted>
DEVICE void receive(uint4 (&words)[N], bool mailed, Place place, Wanted wanted) {
  bool missing[N], any;
#pragma unroll
  for (int i = 0; i < N; i++) words[i] = {}, missing[i] = wanted(i);
  do {
    any = false;
#pragma unroll
    for (int i = 0; i < N; i++) poll_if(words[i], reinterpret_cast<const uint4*>(place(i)), missing[i]);
#pragma unroll
    for (int i = 0; i < N; i++) any |= missing[i] &= !has_come(words[i]);
  } while (mailed && __any_sync(ALL_LANES, any));
}

// As Sink::write for four of the token's columns, with the mail first. All that can be is done before the results are there, since a warp
// alone takes several cycles for each instruction. Places that are null get nothing.
struct Delivery {
  void *mailed_staged, *mailed_squares, *staged, *squares, *values;
  uint32_t zero;  // as it is written among the values
  Sink::Operands operands;

  // Run by a warp.
  DEVICE Delivery(const Chain& args, const ChainStage& stage, int column, bool valid) : operands(stage.sink.operands(0, column, valid)) {
    const Sink& sink = stage.sink;
    const StageMail& mail = stage.mail;
    const bool leads = valid && lane_id() % 4 == 0;
    const auto place = [](auto* row, int index, bool wanted) { return kept(wanted && row ? row + index : nullptr); };
    mailed_staged = place(args.mail, mail.staged + column / 2, valid && mail.staged), staged = place(sink.staged, column, valid);
    mailed_squares = place(args.mail, mail.squares + column / 16, leads && mail.squares), squares = place(sink.squares, column / 16, leads);
    values = place(mail.values ? reinterpret_cast<float*>(args.mail + mail.values) : sink.values, column, valid), zero = mail.values ? MAILED_ZERO : 0;
    if (mail.old) receive(reinterpret_cast<uint4(&)[1]>(operands.old), true, [&](int) { return args.mail + mail.old + column; }, [&](int) { return valid; });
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

// Run by a warp. Returns the scale of a product's norm, with the bits of Source::scale.
DEVICE float await_scale(const ChainStage& stage) {
  constexpr int LOADS = 4;  // in flight together
  const Source& in = stage.in;
  if (!in.squares) return 1;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < in.parts; first += 128 * LOADS) {
    const auto part = [&](int i) { return first + 128 * i + 4 * lane_id(); };
    float4 squares[LOADS];
    receive(reinterpret_cast<uint4(&)[LOADS]>(squares), stage.polled, [&](int i) { return in.squares + part(i); }, [&](int i) { return part(i) < in.parts; });
#pragma unroll
    for (const float4& s : squares) sum += s.x + s.y + (s.z + s.w);
  }
  return rsqrtf(warp_sum(sum) * in.inverse_width + in.epsilon);
}

// Run by a warp, which awaits the last kernel. Later ones may use the mail that it clears as soon as they start.
DEVICE void release_next(const Chain& args) {
  pdl_wait();
#pragma unroll 1
  for (int first = 32 * blockIdx.x; first < CHAIN_MAIL_BYTES / 16; first += 32 * gridDim.x) reinterpret_cast<uint4*>(args.spent_mail)[first + lane_id()] = {};
  __threadfence(), __syncwarp();
  pdl_launch_dependents();
}
