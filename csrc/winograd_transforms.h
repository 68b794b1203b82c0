// Winograd's transforms for tiles of 4 outputs.
//
// The form sum_ij small[i] weight[j] big[i + j] equals sum_p Small(small)[p] Weight(weight)[p] Big(big)[p].
// So each primitive transforms two operands, multiplies, and applies the third transform's adjoint.
#pragma once

#include "simd.h"

namespace fastlife {
namespace {
namespace winograd {

// F(4, 2) at the points 0, 1, -1, 2 and infinity. A kernel of stride 2 meets each phase of the image with 2 taps.
struct Halving {
  static constexpr int stride = 2, taps = 2, points = 5;
  static constexpr float weight[points][taps] = {{1, 0}, {1, 1}, {1, -1}, {1, 2}, {0, 1}};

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
};

// F(4, 3) at the points 0, a, -a, b, -b and infinity. With a b near 1, it rounds less than at 1 and 2.
struct Level {
  static constexpr int stride = 1, taps = 3, points = 6;
  static constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
  static constexpr float at_a = 1 / (2 * a2 * (a2 - b2)), at_b = 1 / (2 * b2 * (b2 - a2));  // Lagrange's weights
  static constexpr float weight[points][taps] = {{1, 0, 0},
                                                 {at_a, at_a * a, at_a * a2},
                                                 {at_a, -at_a * a, at_a * a2},
                                                 {at_b, at_b * b, at_b * b2},
                                                 {at_b, -at_b * b, at_b * b2},
                                                 {0, 0, 1}};

  struct Big {
    static constexpr int size = 6;
    static FL_INLINE void forward(const V* d, V* m) {
      const V even_a = d[4] - b2 * d[2], odd_a = d[3] - b2 * d[1];
      const V even_b = d[4] - a2 * d[2], odd_b = d[3] - a2 * d[1];
      m[0] = d[0] + 1 / (a2 * b2) * (even_a - a2 * d[2]);
      m[1] = even_a + a * odd_a;
      m[2] = even_a - a * odd_a;
      m[3] = even_b + b * odd_b;
      m[4] = even_b - b * odd_b;
      m[5] = d[5] - b2 * d[3] - a2 * odd_a;
    }
  };

  struct Small {
    static constexpr int size = 4;
    static FL_INLINE void forward(const V* y, V* m) {
      const V even_a = y[0] + a2 * y[2], odd_a = y[1] + a2 * y[3];
      const V even_b = y[0] + b2 * y[2], odd_b = y[1] + b2 * y[3];
      m[0] = y[0];
      m[1] = even_a + a * odd_a;
      m[2] = even_a - a * odd_a;
      m[3] = even_b + b * odd_b;
      m[4] = even_b - b * odd_b;
      m[5] = y[3];
    }
    static FL_INLINE void adjoint(const V* m, V* y) {
      const V sum_a = m[1] + m[2], difference_a = m[1] - m[2];
      const V sum_b = m[3] + m[4], difference_b = m[3] - m[4];
      y[0] = m[0] + sum_a + sum_b;
      y[1] = a * difference_a + b * difference_b;
      y[2] = a2 * sum_a + b2 * sum_b;
      y[3] = m[5] + a2 * a * difference_a + b2 * b * difference_b;
    }
  };
};

// F is Halving or Level.
template <class F>
struct Weight {
  static constexpr int size = F::taps;
  static FL_INLINE void adjoint(const V* m, V* w) {
    FL_UNROLL for (int t = 0; t < F::taps; ++t) {
      w[t] = F::weight[1][t] * m[1];
      FL_UNROLL for (int p = 0; p < F::points; ++p)
        if (p != 1 && F::weight[p][t] != 0) w[t] += F::weight[p][t] * m[p];
    }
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

// read(i, j) to the square of points, which lie `plane` apart.
template <class F, class Operand, class Read>
FL_INLINE void to_points(Read read, float* points, Int plane) {
  both_axes<Operand::size, F::points>(
      [](const V* in, V* out) FL_LAMBDA { Operand::forward(in, out); }, read,
      [&](int i, int j, V v) FL_LAMBDA { store(points + (i * F::points + j) * plane, v); });
}

template <class F, class Operand, class Write>
FL_INLINE void from_points(const float* points, Int plane, Write write) {
  both_axes<F::points, Operand::size>(
      [](const V* in, V* out) FL_LAMBDA { Operand::adjoint(in, out); },
      [&](int i, int j) FL_LAMBDA { return load(points + (i * F::points + j) * plane); }, write);
}

}  // namespace winograd
}  // namespace
}  // namespace fastlife
