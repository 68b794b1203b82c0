// What the Python module asks of a build of the kernels. There is one build an instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastlife {

using Int = std::int64_t;

// A convolution joins a `big` image [n, H, W, C] and a `small` one [n, h, w, K] through weights
// [experts, K, kh, kw, C]. Each primitive computes one of the three from the other two.
struct Conv {
  Int n, H, W, C, h, w, K, kh, kw, stride, pad;
  Int experts;
  const Int* order;   // [n] the samples, sorted by expert
  const Int* starts;  // [experts + 1] where each expert's samples begin in `order`
  int threads;

  // Whether its kernels are square and have this side, stride and padding.
  __attribute__((always_inline)) bool is(Int side, Int step, Int padding) const {
    return kh == side && kw == side && stride == step && pad == padding;
  }
};

enum class Activation { leaky, sigmoid, tanh };

// Applied to each output. A mask replaces the activation: outputs are scaled by `slope` wherever
// the mask is not positive, which is the derivative of a leaky ReLU.
struct Epilogue {
  const float* bias;  // [experts, channels] or null
  const float* skip;  // shaped like the output and added with the bias, or null
  const float* mask;  // shaped like the output, or null
  Activation activation;
  float slope;
};

// Group norm of images [n, pixels, C], then SiLU or a leaky ReLU.
struct Norm {
  Int n, pixels, C, groups;
  const float *weight, *bias;  // [C]
  float epsilon;
  bool silu;
  float slope;
  int threads;
};

// A strided float32 or float64 matrix, read as float64 with `shift` taken from each row.
struct Matrix {
  const void* data;
  bool is_double;
  Int rows, columns, row_stride, column_stride;
  const double* shift;  // [columns] or null
};

struct Kernels {
  const char* name;
  void (*down)(const Conv&, const float* big, const float* weight, const Epilogue&, float* small);
  void (*up)(const Conv&, const float* small, const float* weight, const Epilogue&, float* big);
  void (*weight_gradient)(const Conv&, const float* big, const float* small, float* weight);
  void (*max_pool)(const Conv&, const float* big, float* small);
  void (*group_norm)(const Norm&, const float* x, float* out, float* statistics);
  void (*group_norm_backward)(const Norm&, const float* x, const float* statistics, const float* gradient, float* out,
                              float* sums);
  void (*column_sums)(const float* x, Int rows, Int columns, float* sums, int threads);
  void (*gram)(const Matrix& a, const Matrix& b, bool symmetric, double* out, int threads);
  void (*eigenvalues)(const double* matrices, Int count, Int n, double* values, int threads);
  void (*adam)(float* weights, float* moments, const float* gradient, Int size, const float* rates, float beta1,
               float beta2, int threads);
  double (*peak_flops)(int threads);
};

// The calling thread's reusable, 64-byte aligned memory. Valid until its next call.
void* workspace(std::size_t bytes);

}  // namespace fastlife
