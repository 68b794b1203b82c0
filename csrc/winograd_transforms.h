// Winograd F(4, 2) at the points 0, 1, -1, 2 and infinity.
//
// The form sum_ij small[i] weight[j] big[i + j] equals sum_p Small(small)[p] Weight(weight)[p] Big(big)[p].
// So each primitive transforms two operands, multiplies, and applies the third transform's adjoint.
#pragma once

#include "simd.h"

namespace fastlife {
namespace {
namespace winograd {

struct Big {
  static constexpr int size = 5;
  static FL_INLINE void forward(const V* d, V* m) {
    const V t = d[3] - d[1];
    m[0] = d[0] - d[2] + 0.5f * t;
    m[3] = (1.f / 6) * t;
    m[1] = 0.5f * (d[1] + d[2] - t);
    m[2] = 0.5f * (d[2] - d[1]) - m[3];
    m[4] = d[4] - d[2] - 2.f * t;
  }
  static FL_INLINE void adjoint(const V* m, V* d) {
    d[0] = m[0];
    d[3] = 0.5f * (m[0] - m[1]) + (1.f / 6) * (m[3] - m[2]) - 2.f * m[4];
    d[1] = 0.5f * (m[1] - m[2]) - d[3];
    d[2] = 0.5f * (m[1] + m[2]) - (m[4] + m[0]);
    d[4] = m[4];
  }
};

struct Small {
  static constexpr int size = 4;
  static FL_INLINE void forward(const V* y, V* m) {
    const V even = y[0] + y[2], odd = y[1] + y[3];
    m[0] = y[0];
    m[1] = even + odd;
    m[2] = even - odd;
    m[3] = y[0] + 2.f * y[1] + 4.f * y[2] + 8.f * y[3];
    m[4] = y[3];
  }
  static FL_INLINE void adjoint(const V* m, V* y) {
    const V sum = m[1] + m[2], difference = m[1] - m[2];
    y[0] = m[0] + sum + m[3];
    y[1] = difference + 2.f * m[3];
    y[2] = sum + 4.f * m[3];
    y[3] = difference + 8.f * m[3] + m[4];
  }
};

struct Weight {
  static constexpr int size = 2;
  static constexpr float points[4] = {0, 1, -1, 2};  // forward, w[0] + point * w[1], and w[1] at infinity
  static FL_INLINE void adjoint(const V* m, V* w) {
    w[0] = m[0] + m[1] + m[2] + m[3];
    w[1] = m[1] - m[2] + 2.f * m[3] + m[4];
  }
};

// Applies a transform of In values to Out values along both axes of a square.
template <int In, int Out, class Apply, class Read, class Write>
FL_INLINE void both_axes(Apply apply, Read read, Write write) {
  V half[Out][In];
  FL_UNROLL for (int j = 0; j < In; ++j) {
    V in[In], out[Out];
    FL_UNROLL for (int i = 0; i < In; ++i) in[i] = read(i, j);
    apply(in, out);
    FL_UNROLL for (int i = 0; i < Out; ++i) half[i][j] = out[i];
  }
  FL_UNROLL for (int i = 0; i < Out; ++i) {
    V out[Out];
    apply(half[i], out);
    FL_UNROLL for (int j = 0; j < Out; ++j) write(i, j, out[j]);
  }
}

// read(i, j) to the 25 points, which lie `plane` apart.
template <class Operand, class Read>
FL_INLINE void to_points(Read read, float* points, Int plane) {
  both_axes<Operand::size, 5>([](const V* in, V* out) FL_LAMBDA { Operand::forward(in, out); }, read,
                              [&](int i, int j, V v) FL_LAMBDA { store(points + (i * 5 + j) * plane, v); });
}

template <class Operand, class Write>
FL_INLINE void from_points(const float* points, Int plane, Write write) {
  both_axes<5, Operand::size>([](const V* in, V* out) FL_LAMBDA { Operand::adjoint(in, out); },
                              [&](int i, int j) FL_LAMBDA { return load(points + (i * 5 + j) * plane); }, write);
}

}  // namespace winograd
}  // namespace
}  // namespace fastlife
