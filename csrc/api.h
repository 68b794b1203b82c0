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

  // Whether it has 4x4 kernels of stride 2 and padding 1, on an image of even sides.
  __attribute__((always_inline)) bool halves() const {
    return kh == 4 && kw == 4 && stride == 2 && pad == 1 && H == 2 * h && W == 2 * w;
  }
};

enum class Activation { leaky, sigmoid, tanh };

// Applied to each output. A mask replaces the activation: outputs are scaled by `slope` wherever
// the mask is not positive, which is the derivative of a leaky ReLU.
struct Epilogue {
  const float* bias;  // [experts, channels] or null
  const float* mask;  // shaped like the output, or null
  Activation activation;
  float slope;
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
  void (*column_sums)(const float* x, Int rows, Int columns, float* sums, int threads);
  void (*gram)(const Matrix& a, const Matrix& b, bool symmetric, double* out, int threads);
  void (*adam)(float* weights, float* moments, const float* gradient, Int size, const float* rates, float beta1,
               float beta2, int threads);
  double (*peak_flops)(int threads);
};

// The calling thread's reusable, 64-byte aligned memory. Valid until its next call.
void* workspace(std::size_t bytes);

}  // namespace fastlife
