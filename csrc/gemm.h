// The matrix product on blocks that are in cache. Every kernel's arithmetic happens here.
#pragma once

#include "simd.h"

namespace fastlife {
namespace {

// c[m, n] = a[m, k] b[k, n], added to c on request. Rows of b and c hold whole vectors.
template <class T>
struct Product {
  const T* a;
  Int a_row, a_column;
  const T* b;
  Int b_row;
  T* c;
  Int c_row;
  Int k;
  bool add;
};

// sum += a[Rows, k] b[k, Vectors whole vectors]
template <int Rows, int Vectors, class T>
FL_INLINE void accumulate(Vector<T> (&sum)[Rows][Vectors], const T* a, Int a_row, Int a_column, const T* b, Int b_row,
                          Int k) {
  _Pragma("GCC unroll 1") for (; k > 0; --k, a += a_column, b += b_row) {
    Vector<T> right[Vectors];
    FL_UNROLL for (int j = 0; j < Vectors; ++j) right[j] = load(b + j * kVectorBytes / sizeof(T));
    FL_UNROLL for (int i = 0; i < Rows; ++i)
      FL_UNROLL for (int j = 0; j < Vectors; ++j) sum[i][j] += a[i * a_row] * right[j];
  }
}

template <int Rows, int Vectors, class T>
FL_INLINE void register_tile(const Product<T>& p, Int row, Int column) {
  constexpr Int lanes = kVectorBytes / sizeof(T);
  const Int c_row = p.c_row;
  T* c = p.c + row * c_row + column;
  Vector<T> sum[Rows][Vectors];
  FL_UNROLL for (int i = 0; i < Rows; ++i)
    FL_UNROLL for (int j = 0; j < Vectors; ++j) {
      sum[i][j] = Vector<T>{};
      __builtin_prefetch(c + i * c_row + j * lanes, 1);
    }
  accumulate(sum, p.a + row * p.a_row, p.a_row, p.a_column, p.b + column, p.b_row, p.k);
  if (p.add)
    FL_UNROLL for (int i = 0; i < Rows; ++i)
      FL_UNROLL for (int j = 0; j < Vectors; ++j) sum[i][j] += load(c + i * c_row + j * lanes);
  FL_UNROLL for (int i = 0; i < Rows; ++i)
    FL_UNROLL for (int j = 0; j < Vectors; ++j) store(c + i * c_row + j * lanes, sum[i][j]);
}

template <int Rows, int Vectors, class T>
FL_STAGE void column_strip(const Product<T>& p, Int row, Int m, Int column) {
  for (; row + Rows <= m; row += Rows) register_tile<Rows, Vectors>(p, row, column);
  if constexpr (Rows > 1)
    if (row < m) column_strip<Rows - 1, Vectors>(p, row, m, column);
}

template <class T, int Vectors = kRegisters / 8>
void multiply(const Product<T>& p, Int m, Int n, Int column = 0) {
  constexpr Int lanes = kVectorBytes / sizeof(T), rows = min(8, kRegisters * 3 / 4 / Vectors);
  for (; column + (Vectors - 1) * lanes < n; column += Vectors * lanes)
    column_strip<rows, Vectors>(p, 0, m, column);
  if constexpr (Vectors > 1)
    if (column < n) multiply<T, Vectors - 1>(p, m, n, column);
}

}  // namespace
}  // namespace fastlife
