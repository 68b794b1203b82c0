// Bias, skip link, activation and mask, applied while an output is still in a register.
#pragma once

#include "simd.h"

namespace fastlife {
namespace {

FL_INLINE V sigmoid(V x) {
  // exp(-x) = 2^n exp(r) with |r| <= ln(2) / 2. Adding 1.5 * 2^23 leaves n in the low bits.
  V t = -x;
  t = t > 87.f ? 87.f : t;
  t = t < -87.f ? -87.f : t;
  const V shifted = t * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  const V r = t - n * 0.693359375f + n * 2.12194440e-4f;
  const V series = 1.f + r * (1.f + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  const V power = V((Ints(shifted) - 0x4b400000 + 127) << 23);
  return 1.f / (1.f + series * power);
}

FL_INLINE V load_bias(const Epilogue& e, Int at, Int n) { return e.bias ? load(e.bias + at, n) : V{}; }

FL_INLINE void prefetch_output(const Epilogue& e, const float* out, Int at) {
  prefetch(out, at);
  if (e.mask) prefetch(e.mask, at);
  if (e.skip) prefetch(e.skip, at);
}

// Calls loop(finish), compiled once for each kind of epilogue. finish(v, out, at, n) writes up to n lanes
// of v, which already holds its bias, to out[at].
template <class Loop>
FL_INLINE void with_epilogue(const Epilogue e, Loop loop) {
  const float scale = e.activation == Activation::tanh ? 2.f : 1.f;  // tanh(x) = 2 sigmoid(2 x) - 1
  const auto with = [&](auto apply) FL_LAMBDA {
    loop([=](V v, float* out, Int at, Int n) FL_LAMBDA {
      store(out + at, apply(e.skip ? v + load(e.skip + at, n) : v, at, n), n);
    });
  };
  if (e.mask)
    with([=](V v, Int at, Int n) FL_LAMBDA { return load(e.mask + at, n) > 0.f ? v : v * e.slope; });
  else if (e.activation == Activation::leaky)
    with([=](V v, Int, Int) FL_LAMBDA { return v > 0.f ? v : v * e.slope; });
  else
    with([=](V v, Int, Int) FL_LAMBDA { return scale * sigmoid(scale * v) - (scale - 1); });
}

}  // namespace
}  // namespace fastlife
