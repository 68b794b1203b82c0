// The three primitives where the small image has at most 4 pixels. Many taps then lie on the padding, so each is
// multiplied only with the pixels that it meets. The rows of a product are samples.
#pragma once

#include "epilogue.h"
#include "gemm.h"
#include "tasks.h"

namespace fastlife {
namespace {
namespace tiny {

constexpr Int kSamples = 96, kColumns = 64, kDepth = 128;

inline bool pays(const Conv& s) {
  return s.experts == 1 && s.pad > 0 && s.h * s.w <= 4 && s.H * s.W <= 16 && min(s.C, s.K) >= 16;
}

// Calls visit(pixel of the small image, pixel of the big one) for each pair that this tap joins.
template <class Visit>
FL_INLINE void for_pairs(const Conv& s, Int tap, Visit visit) {
  for (Int pixel = 0; pixel < s.h * s.w; ++pixel) {
    const Int y = pixel / s.w * s.stride - s.pad + tap / s.kw, x = pixel % s.w * s.stride - s.pad + tap % s.kw;
    if (y >= 0 && y < s.H && x >= 0 && x < s.W) visit(pixel, y * s.W + x);
  }
}

inline bool meets_the_image(const Conv& s, Int tap) {
  bool any = false;
  for_pairs(s, tap, [&](Int, Int) { any = true; });
  return any;
}

template <bool Up>
void convolve(const Conv& s, const float* in, const float* weight, const Epilogue& e, float* out) {
  const Int inputs = Up ? s.K : s.C, outputs = Up ? s.C : s.K, filter = s.kh * s.kw * s.C;
  const Int in_pixels = Up ? s.h * s.w : s.H * s.W, out_pixels = Up ? s.H * s.W : s.h * s.w;
  const Int blocks = ceil_div(s.n, kSamples), strips = ceil_div(outputs, kColumns), plane = kSamples * kColumns;
  run(s.threads, blocks * strips, kDepth * kColumns + out_pixels * plane, [&](Int task, float* b) {
    const Range samples = part(s.n, blocks, task % blocks), columns = block(outputs, kColumns, task / blocks);
    float* c = b + kDepth * kColumns;
    for (Int pixel = 0; pixel < out_pixels; ++pixel)
      __builtin_memset(c + pixel * plane, 0, samples.size() * kColumns * sizeof(float));
    for (Int d = 0; d < inputs; d += kDepth)
      for (Int tap = 0; tap < s.kh * s.kw; ++tap) {
        if (!meets_the_image(s, tap)) continue;
        const Int depth = min(kDepth, inputs - d);
        if (Up) pack(b, kColumns, weight + d * filter + tap * s.C + columns.begin, filter, depth, columns.size());
        else transpose(b, kColumns, weight + columns.begin * filter + tap * s.C + d, filter, columns.size(), depth);
        for_pairs(s, tap, [&](Int small, Int big) {
          const float* a = in + (samples.begin * in_pixels + (Up ? small : big)) * inputs + d;
          multiply<float>({a, in_pixels * inputs, 1, b, kColumns, c + (Up ? big : small) * plane, kColumns, depth, true},
                          samples.size(), columns.size());
        });
      }
    with_epilogue(e, [&](auto finish) FL_LAMBDA {
      for (Int i = 0; i < samples.size(); ++i)
        for (Int pixel = 0; pixel < out_pixels; ++pixel)
          for (Int j = columns.begin; j < columns.end; j += kLanes)
            finish(load(c + pixel * plane + i * kColumns + j - columns.begin) + load_bias(e, j, columns.end - j), out,
                   ((samples.begin + i) * out_pixels + pixel) * outputs + j, columns.end - j);
    });
  });
}

inline void weight_gradient(const Conv& s, const float* big, const float* small, float* weight) {
  constexpr Int pitch = kDepth + 16, plane = kDepth * kColumns;
  const Int taps = s.kh * s.kw, pixels = s.h * s.w, chunks = ceil_div(s.n, kSamples);
  const Int strips = ceil_div(s.C, kColumns), bands = ceil_div(s.K, kDepth);
  run(s.threads, strips * bands, kSamples * (pixels * pitch + kColumns) + taps * plane, [&](Int task, float* a) {
    float *b = a + pixels * kSamples * pitch, *c = b + kSamples * kColumns;
    const Range columns = block(s.C, kColumns, task % strips), ks = block(s.K, kDepth, task / strips);
    __builtin_memset(c, 0, taps * plane * sizeof(float));
    for (Int chunk = 0; chunk < chunks; ++chunk) {
      const Range samples = part(s.n, chunks, chunk);
      for (Int pixel = 0; pixel < pixels; ++pixel)
        pack(a + pixel * kSamples * pitch, pitch, small + (samples.begin * pixels + pixel) * s.K + ks.begin,
             pixels * s.K, samples.size(), ks.size());
      for (Int tap = 0; tap < taps; ++tap)
        for_pairs(s, tap, [&](Int pixel, Int other) {
          pack(b, kColumns, big + (samples.begin * s.H * s.W + other) * s.C + columns.begin, s.H * s.W * s.C,
               samples.size(), columns.size());
          multiply<float>({a + pixel * kSamples * pitch, 1, pitch, b, kColumns, c + tap * plane, kColumns,
                           samples.size(), true}, ks.size(), columns.size());
        });
    }
    for (Int k = 0; k < ks.size(); ++k)
      for (Int tap = 0; tap < taps; ++tap)
        for (Int j = 0; j < columns.size(); j += kLanes)
          store(weight + ((ks.begin + k) * taps + tap) * s.C + columns.begin + j,
                load(c + tap * plane + k * kColumns + j), columns.size() - j);
  });
}

}  // namespace tiny
}  // namespace
}  // namespace fastlife
