// The three primitives for the layer next to the image, which has C = 1 or 3 channels.
//
// Its products are so short that gathering patches would take as long as they do. So they read a padded copy of
// one image in place, and their sums stay in registers.
#pragma once

#include "epilogue.h"
#include "gemm.h"
#include "tasks.h"

namespace fastlife {
namespace {
namespace thin {

constexpr int kPixels = 8, kVectors = kRegisters / 16;
constexpr Int kSamples = 4;  // in a task

inline bool fits(const Conv& s) { return s.K % kLanes == 0 && s.w % kPixels == 0 && s.H * s.W <= 1 << 16; }

// One big image at a time, inside a border of zeros.
struct Padded {
  float* data;
  Int pitch;
  static Int line(const Conv& s) { return round_up((s.W + 2 * s.pad) * s.C + kLanes, 16); }
  static Int size(const Conv& s) { return (s.H + 2 * s.pad) * line(s); }
  Padded(const Conv& s, float* data) : data(data), pitch(line(s)) {
    __builtin_memset(data, 0, size(s) * sizeof(float));
  }
  void fill(const Conv& s, const float* big, Int sample) const {
    pack(data + s.pad * (pitch + s.C), pitch, big + sample * s.H * s.W * s.C, s.W * s.C, s.H, s.W * s.C);
  }
};

// Kernels of Side x Side. `taps` is the weights as [Side * Side * C, K].
template <int C, int Side, int Stride>
struct Layer {
  static constexpr Int kRow = Side * C, kTaps = Side * kRow;

  // This and `image_gradient` take the filters from `k` on.
  template <int Vectors = kVectors>
  static FL_STAGE void image_down(const Conv s, const Padded big, const float* taps, const Epilogue e, Int expert,
                                  Int sample, float* small, Int k = 0) {
    with_epilogue(e, [&](auto finish) FL_LAMBDA {
      for (; k + Vectors * kLanes <= s.K; k += Vectors * kLanes)
        for (Int y = 0; y < s.h; ++y)
          for (Int x = 0; x < s.w; x += kPixels) {
            const Int at = ((sample * s.h + y) * s.w + x) * s.K + k;
            V sum[kPixels][Vectors];
            FL_UNROLL for (int p = 0; p < kPixels; ++p)
              FL_UNROLL for (int j = 0; j < Vectors; ++j) {
                sum[p][j] = load_bias(e, expert * s.K + k + j * kLanes, kLanes);
                __builtin_prefetch(small + at + (p + kPixels) * s.K + j * kLanes, 1);
              }
            for (Int i = 0; i < Side; ++i)
              accumulate(sum, big.data + (Stride * y + i) * big.pitch + Stride * x * C, Stride * C, 1,
                         taps + i * kRow * s.K + k, s.K, kRow);
            FL_UNROLL for (int p = 0; p < kPixels; ++p)
              FL_UNROLL for (int j = 0; j < Vectors; ++j) finish(sum[p][j], small, at + p * s.K + j * kLanes, kLanes);
          }
    });
    if constexpr (Vectors > 1)
      if (k < s.K) image_down<1>(s, big, taps, e, expert, sample, small, k);
  }

  static void down(const Conv& s, const float* big, const float* weight, const Epilogue& e, float* small) {
    const auto blocks = ExpertBlocks{s, 1, kSamples}.balance(1);
    run(s.threads, blocks.count(), kTaps * s.K + Padded::size(s), [&](Int task, float* taps) {
      Int expert;
      const Range samples = blocks.find(task, expert);
      const Padded image(s, taps + kTaps * s.K);
      transpose(taps, s.K, weight + expert * s.K * kTaps, kTaps, s.K, kTaps);
      for (Int i = samples.begin; i < samples.end; ++i) {
        image.fill(s, big, s.order[i]);
        image_down(s, image, taps, e, expert, s.order[i], small);
      }
    });
  }

  // Adds to `taps`. `small` is this sample's.
  template <int Vectors = kRow <= 12 ? kVectors : 1>
  static FL_STAGE void image_gradient(const Conv s, const Padded big, const float* small, float* taps, Int k = 0) {
    for (; k + Vectors * kLanes <= s.K; k += Vectors * kLanes)
      for (Int i = 0; i < Side; ++i) {
        V sum[kRow][Vectors] = {};
        for (Int y = 0; y < s.h; ++y)
          accumulate(sum, big.data + (Stride * y + i) * big.pitch, 1, Stride * C, small + y * s.w * s.K + k, s.K, s.w);
        FL_UNROLL for (int t = 0; t < kRow; ++t)
          FL_UNROLL for (int j = 0; j < Vectors; ++j) {
            float* total = taps + (i * kRow + t) * s.K + k + j * kLanes;
            store(total, load(total) + sum[t][j]);
          }
      }
    if constexpr (Vectors > 1)
      if (k < s.K) image_gradient<1>(s, big, small, taps, k);
  }

  static void weight_gradient(const Conv& s, const float* big, const float* small, float* weight) {
    const Int size = kTaps * s.K, parts = sum_parts(s.threads, 1, s.n);
    run_sum(s.threads, 1, parts, size + Padded::size(s), weight, size, [&](Int, Int p, float* out, float* taps) {
      const Range mine = part(s.n, parts, p);
      const Padded image(s, taps + size);
      __builtin_memset(taps, 0, size * sizeof(float));
      for (Int i = mine.begin; i < mine.end; ++i) {
        image.fill(s, big, i);
        image_gradient(s, image, small + i * s.h * s.w * s.K, taps);
      }
      for (Int k = 0; k < s.K; ++k)
        for (Int t = 0; t < kTaps; ++t) out[k * kTaps + t] = taps[t * s.K + k];
    });
  }
};

// Calls use(the Layer that this convolution is), if there is one. Returns whether there is.
template <class Use>
bool with_layer(const Conv& s, Use use) {
  if (!fits(s)) return false;
  if (s.C == 1 && s.is(4, 2, 1)) use(Layer<1, 4, 2>{});
  else if (s.C == 3 && s.is(4, 2, 1)) use(Layer<3, 4, 2>{});
  else if (s.C == 3 && s.is(3, 1, 1)) use(Layer<3, 3, 1>{});
  else if (s.C == 3 && s.is(3, 2, 1)) use(Layer<3, 3, 2>{});
  else if (s.C == 3 && s.is(7, 2, 3)) use(Layer<3, 7, 2>{});
  else return false;
  return true;
}

inline bool up_pays(const Conv& s) {
  return fits(s) && (s.C == 1 || s.C == 3) && s.is(4, 2, 1) && s.H == 2 * s.h && s.W == 2 * s.w;
}

// One line of the padded big image. Each pair of its pixels is the sum of four pieces: from two neighbouring
// patches, in each of two lines of them. `above` and `below` point at the kernel row that lies on this line.
template <int C>
FL_INLINE void overlap(const float* above, const float* below, Int patches, float* line) {
  typedef float Pair __attribute__((vector_size(C == 1 ? 8 : 32)));  // two pixels, and any slack
  for (Int x = 0; x <= patches; ++x, above += 16 * C, below += 16 * C) {
    const float* pieces[4] = {above + 2 * C, above + 16 * C, below + 2 * C, below + 16 * C};
    Pair v[4];
    FL_UNROLL for (int i = 0; i < 4; ++i) __builtin_memcpy(v + i, pieces[i], sizeof(Pair));
    const Pair sum = (v[0] + v[1]) + (v[2] + v[3]);
    __builtin_memcpy(line + 2 * x * C, &sum, sizeof sum);
  }
}

template <int C>
void up(const Conv& s, const float* small, const float* weight, const Epilogue& e, float* big) {
  const auto blocks = ExpertBlocks{s, 1, kSamples}.balance(1);
  const Int strip = (s.w + 3) * 16 * C, width = s.W * C, scratch = 3 * strip + Padded::size(s);
  run(s.threads, blocks.count(), scratch, [&](Int task, float* zeros) {
    Int expert;
    const Range samples = blocks.find(task, expert);
    const Int pitch = Padded::line(s);
    float *bias = zeros + 3 * strip, *lines = bias + pitch;
    __builtin_memset(zeros, 0, (3 * strip + pitch) * sizeof(float));
    for (Int j = 0; e.bias && j < width; ++j) bias[j] = e.bias[expert * C + j % C];
    for (Int i = samples.begin; i < samples.end; ++i) {
      const float* above = zeros;  // a line of patches, between two patches of zeros
      for (Int y = 0; y <= s.h; ++y) {
        float* below = y < s.h ? zeros + (1 + y % 2) * strip : zeros;
        if (y < s.h)
          multiply<float>({small + (s.order[i] * s.h + y) * s.w * s.K, s.K, 1, weight + expert * s.K * 16 * C, 16 * C,
                           below + 16 * C, 16 * C, s.K, false}, s.w, 16 * C);
        if (y > 0) overlap<C>(above + 8 * C, below, s.w, lines + (2 * y - 1) * pitch);
        if (y < s.h) overlap<C>(above + 12 * C, below + 4 * C, s.w, lines + 2 * y * pitch);
        above = below;
      }
      with_epilogue(e, [&](auto finish) FL_LAMBDA {
        for (Int y = 0, at = s.order[i] * s.H * width; y < s.H; ++y, at += width)
          for (Int j = 0; j < width; j += kLanes)
            finish(load(lines + y * pitch + C + j) + load(bias + j), big, at + j, kLanes);
      });
    }
  });
}

}  // namespace thin
}  // namespace
}  // namespace fastlife
