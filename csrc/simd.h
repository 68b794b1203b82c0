// Vectors of the widest kind that this build's instruction set has.
//
// Everything is in an unnamed namespace, and no standard-library function is instantiated: the
// linker must never swap a function built for one instruction set for its twin from another.
#pragma once

#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "api.h"

#define FL_INLINE inline __attribute__((always_inline))
#define FL_STAGE __attribute__((noinline))  // its own registers, and its own line in a profile
#define FL_LAMBDA __attribute__((always_inline))
#define FL_UNROLL _Pragma("GCC unroll 32")

namespace fastlife {
namespace {

#if defined(__AVX512F__)
constexpr Int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Int kVectorBytes = 16, kRegisters = 32;
#else
constexpr Int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::type;
using V = Vector<float>;
using Ints = Vector<int>;
using D = Vector<double>;
constexpr Int kLanes = kVectorBytes / sizeof(float), kDoubles = kVectorBytes / sizeof(double);

constexpr Int min(Int a, Int b) { return a < b ? a : b; }
constexpr Int max(Int a, Int b) { return a > b ? a : b; }
constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

template <class T>
FL_INLINE Vector<T> load(const T* p) {
  Vector<T> v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}

template <class T>
FL_INLINE void store(T* p, Vector<T> v) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(p) = v;
}

// The first min(n, kLanes) lanes; the others load as zero.
FL_INLINE V load(const float* p, Int n) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << min(n, kLanes)) - 1, p);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(p, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int(min(n, kLanes))));
#else
  if (n >= kLanes) return load(p);
  V v{};
  for (Int i = 0; i < n; ++i) v[i] = p[i];
  return v;
#endif
}

FL_INLINE void store(float* p, V v, Int n) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(p, (1u << min(n, kLanes)) - 1, v);
#else
  if (n >= kLanes) return store(p, v);
  for (Int i = 0; i < n; ++i) p[i] = v[i];
#endif
}

// Into the second-level cache. The place may lie outside the array.
FL_INLINE void prefetch(const float* array, Int place) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<Int>(array) + place * Int(sizeof(float))), 0, 2);
}

template <int From, class T, int... I>
FL_INLINE Vector<T> interleave(Vector<T> a, Vector<T> b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (From + I / 2 + I % 2 * sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(From + I / 2 + I % 2 * int(sizeof...(I)))...});
#endif
}

// A square of vectors, in registers.
template <class T, int Side>
FL_INLINE void transpose_square(Vector<T> (&v)[Side]) {
  constexpr auto lanes = std::make_integer_sequence<int, Side>{};
  FL_UNROLL for (Int round = 0; round < __builtin_ctz(Side); ++round) {
    Vector<T> next[Side];
    FL_UNROLL for (Int i = 0; i < Side / 2; ++i) {
      next[2 * i] = interleave<0, T>(v[i], v[i + Side / 2], lanes);
      next[2 * i + 1] = interleave<Side / 2, T>(v[i], v[i + Side / 2], lanes);
    }
    FL_UNROLL for (Int i = 0; i < Side; ++i) v[i] = next[i];
  }
}

// dst[c][r] = src[r][c]. Whole vectors are written, so `rows` is padded with zeros.
inline void transpose(float* dst, Int dst_stride, const float* src, Int src_stride, Int rows, Int columns) {
  for (Int r = 0; r < rows; r += kLanes)
    for (Int c = 0; c < columns; c += kLanes) {
      V v[kLanes];
      FL_UNROLL for (Int i = 0; i < kLanes; ++i) {
        prefetch(src, (r + i) * src_stride + c + columns);  // the next block of a walk along the rows
        v[i] = r + i < rows ? load(src + (r + i) * src_stride + c, columns - c) : V{};
      }
      transpose_square<float>(v);
      FL_UNROLL for (Int i = 0; i < kLanes; ++i)
        if (c + i < columns) store(dst + (c + i) * dst_stride + r, v[i]);
    }
}

// dst[r][c] = src[r][c]. Whole vectors are written, so `columns` is padded with zeros.
FL_INLINE void pack(float* dst, Int dst_stride, const float* src, Int src_stride, Int rows, Int columns) {
  const Int whole = (columns - 1) / kLanes * kLanes;
  if (whole)
    for (Int r = 0; r < rows; ++r)
      for (Int c = 0; c < whole; c += kLanes) store(dst + r * dst_stride + c, load(src + r * src_stride + c));
  for (Int r = 0; r < rows; ++r)
    store(dst + r * dst_stride + whole, load(src + r * src_stride + whole, columns - whole));
}

}  // namespace
}  // namespace fastlife
