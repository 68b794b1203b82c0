// (a - shift)^T (b - shift) in float64: converted, centred and accumulated one block at a time.
#pragma once

#include "gemm.h"
#include "tasks.h"

namespace fastlife {
namespace {
namespace moments {

constexpr Int kPanel = kRegisters / 8 * kVectorBytes / sizeof(double);  // the width of a register tile
constexpr Int kDepth = 128, kBlock = 192;

// A panel from a matrix whose columns are contiguous, as a transposed view's are. `rows` is a multiple of kDoubles.
inline void turn_panel(const double* corner, Int column_stride, Int rows, Int columns, double* out) {
  for (Int j = 0; j < kPanel; j += kDoubles)
    for (Int r = 0; r < rows; r += kDoubles) {
      D v[kDoubles];
      FL_UNROLL for (Int i = 0; i < kDoubles; ++i) v[i] = j + i < columns ? load(corner + (j + i) * column_stride + r) : D{};
      transpose_square<double>(v);
      FL_UNROLL for (Int i = 0; i < kDoubles; ++i) store(out + (r + i) * kPanel + j, v[i]);
    }
}

// Lays a block out as panels [kDepth, kPanel], padded with zeros. Returns whether any value is not zero.
template <class T>
bool pack_panels(const Matrix m, Range rows, Range columns, double* __restrict out) {
  Int any = 0;
  for (Int c = columns.begin; c < columns.end; c += kPanel, out += kDepth * kPanel) {
    const Int n = min(kPanel, columns.end - c);
    double shift[kPanel] = {};
    for (Int j = 0; m.shift && j < n; ++j) shift[j] = m.shift[c + j];
    const T* corner = static_cast<const T*>(m.data) + rows.begin * m.row_stride + c * m.column_stride;
    if (m.column_stride == 1 && n == kPanel) {
      for (Int r = 0; r < rows.size(); ++r)
        for (Int j = 0; j < kPanel; ++j) out[r * kPanel + j] = corner[r * m.row_stride + j] - shift[j];
    } else if (m.is_double && m.row_stride == 1 && !m.shift && rows.size() % kDoubles == 0) {
      turn_panel(reinterpret_cast<const double*>(corner), m.column_stride, rows.size(), n, out);
    } else {
      for (Int j = 0; j < kPanel; ++j)
        for (Int r = 0; r < rows.size(); ++r)
          out[r * kPanel + j] = j < n ? corner[r * m.row_stride + j * m.column_stride] - shift[j] : 0.0;
    }
    for (Int i = 0; !any && i < rows.size() * kPanel; ++i) any = out[i] != 0.0;
  }
  return any;
}

inline bool pack_block(const Matrix& m, Range rows, Range columns, double* out) {
  return m.is_double ? pack_panels<double>(m, rows, columns, out) : pack_panels<float>(m, rows, columns, out);
}

inline void gram(const Matrix& a, const Matrix& b, bool symmetric, double* out, int threads) {
  const Int m = a.columns, n = b.columns, down = ceil_div(m, kBlock), across = ceil_div(n, kBlock);
  run<double>(threads, down * across, 2 * kDepth * kBlock + kBlock * kBlock, [&](Int task, double* left) {
    if (symmetric && task / across < task % across) return;
    double *right = left + kDepth * kBlock, *sum = right + kDepth * kBlock;
    const Range is = part(m, down, task / across, kPanel), js = part(n, across, task % across, kPanel);
    const bool diagonal = symmetric && is.begin == js.begin;
    __builtin_memset(sum, 0, is.size() * kBlock * sizeof(double));
    for (Int k = 0; k * kDepth < a.rows; ++k) {
      const Range rows = block(a.rows, kDepth, k);
      // Zero blocks are skipped, which is two thirds of a product of triangular factors.
      if (!pack_block(a, rows, is, left) || (!diagonal && !pack_block(b, rows, js, right))) continue;
      for (Int j = 0; j < js.size(); j += kPanel)
        for (Int i = diagonal ? j : 0; i < is.size(); i += kPanel)
          multiply<double>({left + i * kDepth, 1, kPanel, (diagonal ? left : right) + j * kDepth, kPanel,
                            sum + i * kBlock + j, kBlock, rows.size(), true},
                           min(kPanel, is.size() - i), min(kPanel, js.size() - j));
    }
    for (Int i = 0; i < is.size(); ++i)
      __builtin_memcpy(out + (is.begin + i) * n + js.begin, sum + i * kBlock, js.size() * sizeof(double));
    for (Int j = 0; symmetric && j < js.size(); ++j)
      for (Int i = diagonal ? j : 0; i < is.size(); ++i) out[(js.begin + j) * n + is.begin + i] = sum[i * kBlock + j];
  });
}

}  // namespace moments
}  // namespace
}  // namespace fastlife
