// The eigenvalues of symmetric matrices, without their vectors: Householder's reduction, then bisection.
#pragma once

#include "tasks.h"

namespace fastlife {
namespace {
namespace spectrum {

constexpr Int kRows = 4;
constexpr Int kShared = 384;  // from this size on, the threads share the reduction of a lone matrix

FL_INLINE double total(D v) {
  double sum = 0;
  FL_UNROLL for (Int i = 0; i < kDoubles; ++i) sum += v[i];
  return sum;
}

// One matrix's memory. Its lower triangle is packed in bands of kRows rows, each a whole number of vectors wide.
// A band holds one vector of each of its rows in turn, so a pass reads the triangle from end to end.
struct Work {
  Int n, pitch;
  double *diagonal, *beside, *v, *w, *next, *products, *triangle;

  static Int padded(Int n) { return round_up(n + 1, 16); }
  static Int band_width(Int first_row) { return round_up(first_row + kRows, kDoubles); }
  static Int size(Int n, Int threads) { return padded(n) * (5 + threads + padded(n) / 2 + 16); }

  Work(Int n, Int threads, double* memory)
      : n(n), pitch(padded(n)), diagonal(memory), beside(diagonal + pitch), v(beside + pitch), w(v + pitch),
        next(w + pitch), products(next + pitch), triangle(products + threads * pitch) {
    __builtin_memset(memory, 0, (5 + threads) * pitch * sizeof(double));
  }

  double* band(Int first_row) const {
    constexpr Int step = max(kDoubles, kRows);  // rows between one width and the next
    const Int steps = first_row / step;
    return triangle + step * step * steps * (steps + 1) / 2 + first_row % step * band_width(first_row);
  }
  double& at(Int i, Int j) const {
    return band(i - i % kRows)[j / kDoubles * kDoubles * kRows + i % kRows * kDoubles + j % kDoubles];
  }
};

// Returns the factor that it took out, so that no square overflows or vanishes.
inline double fill(const Work& m, const double* matrix) {
  double largest = 0;
  for (Int i = 0; i < m.n; ++i)
    for (Int j = 0; j <= i; ++j) largest = __builtin_fmax(largest, __builtin_fabs(matrix[i * m.n + j]));
  const double factor = largest > 1e-300 ? largest : 1, reciprocal = 1 / factor;
  for (Int i = 0; i < round_up(m.n, kRows); ++i)
    for (Int j = 0; j < Work::band_width(i - i % kRows); ++j)
      m.at(i, j) = i < m.n && j <= i ? matrix[i * m.n + j] * reciprocal : 0;
  return factor;
}

// On one band, A -= v w^T + w v^T, and then product += A next. The vectors are zero beyond the rows in use.
FL_INLINE void update_band(const Work& m, Int i, double* __restrict product) {
  double *a = m.band(i), v[kRows], w[kRows], next[kRows];
  D across[kRows] = {}, column;
  FL_UNROLL for (Int r = 0; r < kRows; ++r) v[r] = m.v[i + r], w[r] = m.w[i + r], next[r] = m.next[i + r];
  FL_UNROLL for (Int lane = 0; lane < kDoubles; ++lane) column[lane] = double(lane);
  const auto update = [&](Int j, bool meets_diagonal) FL_LAMBDA {
    const D v_j = load(m.v + j), w_j = load(m.w + j), next_j = load(m.next + j);
    D down = load(product + j);
    FL_UNROLL for (Int r = 0; r < kRows; ++r, a += kDoubles) {
      const D value = load(a) - v[r] * w_j - w[r] * v_j;
      store(a, value);
      across[r] += (meets_diagonal ? column <= double(i + r - j) ? value : D{} : value) * next_j;
      down += (meets_diagonal ? column < double(i + r - j) ? value : D{} : value) * next[r];
    }
    store(product + j, down);
  };
  Int j = 0;
  for (; j + kDoubles <= i; j += kDoubles) update(j, false);
  for (; j < Work::band_width(i); j += kDoubles) update(j, true);
  FL_UNROLL for (Int r = 0; r < kRows; ++r) product[i + r] += total(across[r]);
}

inline double dot(const double* a, const double* b, Int n) {
  D sum{};
  for (Int j = 0; j < n; j += kDoubles) sum += load(a + j) * load(b + j);
  return total(sum);
}

// Finishes row k, and sets `next` to the reflection I - next next^T that leaves it one value beside the diagonal.
inline void reflect_row(const Work& m, Int k) {
  const double* a = &m.at(k, 0);
  for (Int j = 0; j <= k; j += kDoubles)
    store(m.next + j, load(a + j * kRows) - m.v[k] * load(m.w + j) - m.w[k] * load(m.v + j));
  m.diagonal[k] = m.next[k];
  for (Int j = k; j < round_up(k + 1, kDoubles); ++j) m.next[j] = 0;
  if (k == 0) return;
  const double square = dot(m.next, m.next, k), last = m.next[k - 1];
  const double length = __builtin_copysign(__builtin_sqrt(square), last);
  const double scale = square > 1e-200 ? 1 / __builtin_sqrt(square + last * length) : 0;
  m.beside[k] = square;
  m.next[k - 1] += length;
  for (Int j = 0; j < k; ++j) m.next[j] *= scale;
}

// The reflection of `next` on both sides is A -= v w^T + w v^T, for these v and w. The following pass applies it.
inline void finish_step(const Work& m, Int k, Int threads) {
  const Int width = min(m.pitch, round_up(k + 1, 16));
  for (Int j = 0; j < width; ++j) m.w[j] = 0, m.v[j] = m.next[j];
  for (double* product = m.products; product < m.products + threads * m.pitch; product += m.pitch) {
    for (Int j = 0; j < k; ++j) m.w[j] += product[j];
    __builtin_memset(product, 0, width * sizeof(double));
  }
  const double half = dot(m.v, m.w, k) / 2;
  for (Int j = 0; j < k; ++j) m.w[j] -= half * m.v[j];
}

// To a tridiagonal matrix: `diagonal`, and the squares of the values `beside` it. Each step passes once over the rest.
FL_STAGE void reduce(const Work m, int threads) {
  for (Int k = m.n - 1; k >= 0; --k) {
    reflect_row(m, k);
    const auto pass = [&](Int share, Int shares) {
      const Int bands = ceil_div(k, kRows);
      const auto edge = [&](Int index) { return Int(double(bands) * __builtin_sqrt(double(index) / double(shares))); };
      for (Int band = edge(share); band < edge(share + 1); ++band)
        update_band(m, band * kRows, m.products + share * m.pitch);
    };
    if (threads > 1 && k >= kShared) {
#pragma omp parallel for schedule(static) num_threads(threads)
      for (Int share = 0; share < threads; ++share) pass(share, threads);
    } else {
      pass(0, 1);
    }
    finish_step(m, k, threads);
  }
}

// A lane for each eigenvalue. Those below x are as many as the negative pivots of T - x.
constexpr Int kChains = 4, kAtOnce = kChains * kDoubles;  // independent divisions hide one another's delay

FL_STAGE void bisect(const Work m, Int first, double factor, double* values) {
  double radius = 0;  // Gershgorin's
  for (Int i = 0; i < m.n; ++i)
    radius = __builtin_fmax(radius, __builtin_fabs(m.diagonal[i]) + __builtin_sqrt(m.beside[i]) +
                                        __builtin_sqrt(m.beside[i + 1]));
  D x[kChains] = {}, rank[kChains];
  for (Int i = 0; i < kAtOnce; ++i) rank[i / kDoubles][i % kDoubles] = double(first + i);
  for (Int bit = 0; bit < 55; ++bit) {
    D pivot[kChains], below[kChains] = {};
    FL_UNROLL for (Int c = 0; c < kChains; ++c) pivot[c] = D{} + 1;
    for (Int i = 0; i < m.n; ++i) {
      const double square = m.beside[i] + 1e-300;  // a pivot of zero then gives an infinity, which is right
      FL_UNROLL for (Int c = 0; c < kChains; ++c) {
        pivot[c] = (m.diagonal[i] + 0.0 - x[c]) - square / pivot[c];
        below[c] = pivot[c] < 0 ? below[c] + 1 : below[c];
      }
    }
    radius /= 2;
    FL_UNROLL for (Int c = 0; c < kChains; ++c) x[c] = below[c] > rank[c] ? x[c] - radius : x[c] + radius;
  }
  for (Int i = 0; i < min(kAtOnce, m.n - first); ++i) values[first + i] = factor * x[i / kDoubles][i % kDoubles];
}

// From the lower triangles of matrices [count, n, n] to values [count, n], in ascending order.
inline void eigenvalues(const double* matrices, Int count, Int n, double* values, int threads) {
  if (count >= threads)
    return run<double>(threads, count, Work::size(n, 1), [&](Int index, double* memory) {
      const Work m(n, 1, memory);
      const double factor = fill(m, matrices + index * n * n);
      reduce(m, 1);
      for (Int first = 0; first < n; first += kAtOnce) bisect(m, first, factor, values + index * n);
    });
  for (Int index = 0; index < count; ++index) {
    const Work m(n, threads, static_cast<double*>(workspace(Work::size(n, threads) * sizeof(double))));
    const double factor = fill(m, matrices + index * n * n);
    reduce(m, threads);
    run_in(values, threads, ceil_div(n, kAtOnce), 0,
           [&](Int task, double*) { bisect(m, task * kAtOnce, factor, values + index * n); });
  }
}

}  // namespace spectrum
}  // namespace
}  // namespace fastlife
