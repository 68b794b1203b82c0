// Group norm with its activation. A task is one sample, which stays in the cache between the passes over it.
#pragma once

#include "epilogue.h"
#include "tasks.h"

namespace fastlife {
namespace {
namespace group_norm {

constexpr Int kAhead = 2048;  // values between those that are read and those that are prefetched

// Calls visit(first channel, lanes) for each vector of a pixel.
template <class Visit>
FL_INLINE void for_channels(const Norm& s, Visit visit) {
  Int c = 0;
  for (; c + kLanes <= s.C; c += kLanes) visit(c, kLanes);
  if (c < s.C) visit(c, s.C - c);
}

// sums[c] = the sum over pixels of term(place, c, lanes). Short runs are added up first, which keeps the rounding small.
template <class Term>
FL_INLINE void sum_pixels(const Norm& s, float* sums, Term term) {
  constexpr Int length = 32;
  __builtin_memset(sums, 0, round_up(s.C, kLanes) * sizeof(float));
  for (Int first = 0; first < s.pixels; first += length)
    for_channels(s, [&](Int c, Int lanes) FL_LAMBDA {
      V sum{};
      for (Int p = first; p < min(s.pixels, first + length); ++p) sum += term(p * s.C + c, c, lanes);
      store(sums + c, load(sums + c) + sum);
    });
}

// out[place] = value(place, c, lanes)
template <class Value>
FL_INLINE void map_pixels(const Norm& s, float* out, Value value) {
  for (Int p = 0; p < s.pixels; ++p)
    for_channels(s, [&](Int c, Int lanes) FL_LAMBDA { store(out + p * s.C + c, value(p * s.C + c, c, lanes), lanes); });
}

// Turns each channel's sum into the mean over its group.
inline void average_groups(const Norm& s, float* sums) {
  const Int size = s.C / s.groups;
  for (float* group = sums; group < sums + s.C; group += size) {
    float total = 0;
    for (Int c = 0; c < size; ++c) total += group[c];
    for (Int c = 0; c < size; ++c) group[c] = total / float(size * s.pixels);
  }
}

// `statistics` [n, 2, C] gets each channel's mean and reciprocal deviation, which are its group's.
inline void forward(const Norm& s, const float* images, float* outputs, float* statistics) {
  const Int pitch = round_up(s.C, kLanes);
  run(s.threads, s.n, 2 * pitch, [=](Int sample, float* mean) {
    const float* x = images + sample * s.pixels * s.C;
    float* scale = mean + pitch;
    sum_pixels(s, mean, [&](Int at, Int, Int n) FL_LAMBDA {
      prefetch(x, at + kAhead);
      prefetch(outputs, sample * s.pixels * s.C + at);
      return load(x + at, n);
    });
    average_groups(s, mean);
    const auto centred = [&](Int at, Int c, Int n) FL_LAMBDA { return load(x + at, n) - load(mean + c); };
    sum_pixels(s, scale, [&](Int at, Int c, Int n) FL_LAMBDA { return centred(at, c, n) * centred(at, c, n); });
    average_groups(s, scale);
    for (Int c = 0; c < s.C; ++c) {
      const float reciprocal = 1 / __builtin_sqrtf(scale[c] + s.epsilon);
      statistics[2 * sample * s.C + c] = mean[c];
      statistics[(2 * sample + 1) * s.C + c] = reciprocal;
      scale[c] = reciprocal * s.weight[c];
    }
    map_pixels(s, outputs + sample * s.pixels * s.C, [&](Int at, Int c, Int n) FL_LAMBDA {
      const V z = centred(at, c, n) * load(scale + c) + load(s.bias + c, n);
      return s.silu ? z * sigmoid(z) : z > 0.f ? z : z * s.slope;
    });
  });
}

// `sums` [n, 2, C] gets each sample's gradients for the weight and for the bias.
inline void backward(const Norm& s, const float* images, const float* statistics, const float* gradients,
                     float* outputs, float* sums) {
  const Int pitch = round_up(s.C, kLanes);
  run(s.threads, s.n, 2 * pitch, [=](Int sample, float* along) {
    const Int first = sample * s.pixels * s.C;
    const float *x = images + first, *mean = statistics + 2 * sample * s.C, *reciprocal = mean + s.C;
    float *out = outputs + first, *level = along + pitch;
    const auto normalised = [&](Int at, Int c, Int n) FL_LAMBDA {
      return (load(x + at, n) - load(mean + c, n)) * load(reciprocal + c, n);
    };
    map_pixels(s, out, [&](Int at, Int c, Int n) FL_LAMBDA {  // back through the activation
      prefetch(x, at + kAhead), prefetch(gradients, first + at + kAhead), prefetch(out, at + kAhead);
      const V z = normalised(at, c, n) * load(s.weight + c, n) + load(s.bias + c, n), g = load(gradients + first + at, n);
      if (!s.silu) return z > 0.f ? g : g * s.slope;
      const V gate = sigmoid(z);
      return g * gate * (1.f + z * (1.f - gate));
    });
    sum_pixels(s, along, [&](Int at, Int c, Int n) FL_LAMBDA { return load(out + at, n) * normalised(at, c, n); });
    sum_pixels(s, level, [&](Int at, Int, Int n) FL_LAMBDA { return load(out + at, n); });
    for (Int c = 0; c < s.C; ++c) {
      sums[2 * sample * s.C + c] = along[c];
      sums[(2 * sample + 1) * s.C + c] = level[c];
      along[c] *= s.weight[c];
      level[c] *= s.weight[c];
    }
    average_groups(s, along);
    average_groups(s, level);
    // Normalising takes out the gradient's mean, and its part along the normalised input.
    map_pixels(s, out, [&](Int at, Int c, Int n) FL_LAMBDA {
      const V g = load(out + at, n) * load(s.weight + c, n);
      return (g - load(level + c) - normalised(at, c, n) * load(along + c)) * load(reciprocal + c, n);
    });
  });
}

}  // namespace group_norm
}  // namespace
}  // namespace fastlife
