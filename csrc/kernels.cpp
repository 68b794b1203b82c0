// One build of the kernels. CMake compiles this file once an instruction set, named by FASTLIFE_ISA.
#include "direct.h"
#include "eigenvalues.h"
#include "gram.h"
#include "group_norm.h"
#include "max_pool.h"
#include "thin.h"
#include "tiny.h"
#include "winograd.h"

#define FL_QUOTE(name) #name
#define FL_NAME(name) FL_QUOTE(name)

namespace fastlife {
namespace {

using winograd::Halving;
using winograd::Level;

void down(const Conv& s, const float* big, const float* weight, const Epilogue& e, float* small) {
  if (thin::with_layer(s, [&](auto layer) { layer.down(s, big, weight, e, small); })) return;
  if (tiny::pays(s)) return tiny::convolve<false>(s, big, weight, e, small);
  if (!winograd::pays(s)) return direct::down(s, big, weight, e, small);
  if (s.stride == 2) return winograd::convolve(winograd::Down<Halving, false>{s, big, weight, e, small});
  winograd::convolve(winograd::Down<Level, false>{s, big, weight, e, small});
}

void up(const Conv& s, const float* small, const float* weight, const Epilogue& e, float* big) {
  Conv swapped = s;  // where both images have one size, `up` is a `down` with the weights read another way
  swapped.C = s.K, swapped.K = s.C;
  if (s.is(1, 1, 0))
    return (direct::streaming_pays(swapped) ? direct::streaming : direct::down<true>)(swapped, small, weight, e, big);
  if (thin::up_pays(s)) return (s.C == 1 ? thin::up<1> : thin::up<3>)(s, small, weight, e, big);
  if (tiny::pays(s)) return tiny::convolve<true>(s, small, weight, e, big);
  if (!winograd::pays(s)) return direct::up(s, small, weight, e, big);
  if (s.stride == 2) return winograd::convolve(winograd::Up{s, small, weight, e, big});
  winograd::convolve(winograd::Down<Level, true>{swapped, small, weight, e, big});
}

void weight_gradient(const Conv& s, const float* big, const float* small, float* weight) {
  if (thin::with_layer(s, [&](auto layer) { layer.weight_gradient(s, big, small, weight); })) return;
  if (tiny::pays(s)) return tiny::weight_gradient(s, big, small, weight);
  if (!winograd::pays(s)) return direct::weight_gradient(s, big, small, weight);
  (s.stride == 1 ? winograd::weight_gradient<Level> : winograd::weight_gradient<Halving>)(s, big, small, weight);
}

void column_sums(const float* x, Int rows, Int columns, float* sums, int threads) {
  // Narrow rows are summed as fewer, longer ones, which fill the vectors.
  const Int fold = columns < 64 ? 32 : 1, width = fold * columns;
  const Int parts = min(threads, 1 + rows * columns / 65536);
  run_sum(threads, 1, parts, width, sums, columns, [&](Int, Int p, float* out, float* __restrict wide) {
    const Range mine = part(rows, parts, p);
    __builtin_memset(wide, 0, width * sizeof(float));
    for (Int at = mine.begin * columns; at < mine.end * columns; at += width)
      for (Int j = 0, n = min(width, mine.end * columns - at); j < n; ++j) wide[j] += x[at + j];
    for (Int j = width - 1; j >= columns; --j) wide[j - columns] += wide[j];
    __builtin_memcpy(out, wide, columns * sizeof(float));
  });
}

// `weights` [2, size] holds the weights and their running average, and `moments` [2, size] Adam's two moments.
void adam(float* weights, float* moments, const float* gradient, Int size, const float* rates, float beta1,
          float beta2, int threads) {
  run(threads, threads, 0, [=](Int task, float*) {
    const Range mine = part(size, threads, task, 16);
    const float step = rates[0], epsilon = rates[1], share = rates[2];
    float *average = weights + size, *first = moments, *second = moments + size;
#pragma omp simd
    for (Int i = mine.begin; i < mine.end; ++i) {
      first[i] += (1 - beta1) * (gradient[i] - first[i]);
      second[i] += (1 - beta2) * (gradient[i] * gradient[i] - second[i]);
      weights[i] -= step * first[i] / (__builtin_sqrtf(second[i]) + epsilon);
      average[i] += share * (weights[i] - average[i]);
    }
  });
}

// The float32 rate of the register tile on operands in the first-level cache: this machine's limit.
double peak_flops(int threads) {
  constexpr Int m = 24, n = 64, k = 64, repeats = 20000, size = m * k + k * n + m * n;
  const double start = omp_get_wtime();
  run(threads, threads, size, [&](Int, float* a) {
    for (Int i = 0; i < size; ++i) a[i] = 1.f / float(1 + i % 7);
    for (Int i = 0; i < repeats; ++i)
      multiply<float>({a, k, 1, a + m * k, n, a + m * k + k * n, n, k, false}, m, n);
  });
  return 2.0 * m * n * k * repeats * threads / (omp_get_wtime() - start);
}

}  // namespace

extern const Kernels FASTLIFE_ISA{FL_NAME(FASTLIFE_ISA), down, up, weight_gradient, max_pool, group_norm::forward,
                                  group_norm::backward, column_sums, moments::gram, spectrum::eigenvalues, adam,
                                  peak_flops};

}  // namespace fastlife
