// The largest value of each window, without the indices that a backward pass would need.
#pragma once

#include "tasks.h"

namespace fastlife {
namespace {

// The windows are the kernels of `s`, and both images have C channels. NaN wins.
inline void max_pool(const Conv& s, const float* big, float* small) {
  run(s.threads, s.n, 0, [=](Int sample, float*) {
    const float* image = big + sample * s.H * s.W * s.C;
    for (Int y = 0; y < s.h; ++y)
      for (Int x = 0; x < s.w; ++x) {
        const Int top = y * s.stride - s.pad, left = x * s.stride - s.pad;
        for (Int c = 0; c < s.C; c += kLanes) {
          V largest = V{} - __builtin_inff();
          for (Int i = max(0, top); i < min(s.H, top + s.kh); ++i)
            for (Int j = max(0, left); j < min(s.W, left + s.kw); ++j) {
              const V v = load(image + (i * s.W + j) * s.C + c, s.C - c);
              largest = (v > largest) | (v != v) ? v : largest;
            }
          store(small + ((sample * s.h + y) * s.w + x) * s.C + c, largest, s.C - c);
        }
      }
  });
}

}  // namespace
}  // namespace fastlife
