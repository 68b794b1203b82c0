// The Python module: checks every buffer, picks the instruction set, and releases the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "api.h"
#include "memory.h"

namespace py = pybind11;

namespace fastlife {

extern const Kernels portable, avx2, avx512;

void* workspace(std::size_t bytes) {
  thread_local std::unique_ptr<Block> block;
  if (!block || block->size < bytes) block = std::make_unique<Block>(bytes);
  return block->data;
}

namespace {

using Optional = std::optional<py::array>;

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> builds{&portable};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) builds.push_back(&avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    builds.push_back(&avx512);
#endif
  return builds;
}

const Kernels* kernels = supported().back();

void require(bool holds, const char* name, const char* message) {
  if (!holds) throw py::value_error(std::string(name) + " " + message);
}

// The data of a contiguous array of this type and shape, where -1 matches any extent.
template <class T = float>
const T* data(const py::array& a, const char* name, std::initializer_list<Int> shape) {
  require(a.dtype().equal(py::dtype::of<T>()), name, "has the wrong dtype");
  require(a.flags() & py::array::c_style, name, "is not contiguous");
  require(reinterpret_cast<std::uintptr_t>(a.data()) % sizeof(T) == 0, name, "is not aligned");
  require(std::equal(shape.begin(), shape.end(), a.shape(), a.shape() + a.ndim(),
                     [](Int wanted, Int found) { return wanted == -1 || wanted == found; }),
          name, "has the wrong shape");
  return static_cast<const T*>(a.data());
}

float* writable(py::array& a) { return static_cast<float*>(a.mutable_data()); }

void require_threads(int threads) { require(threads >= 1 && threads <= 4096, "threads", "must be from 1 to 4096"); }

py::array empty(const std::vector<Int>& shape) {
  static Pool& pool = *new Pool;  // never destroyed: arrays may outlive the module
  double size = sizeof(float);
  for (Int extent : shape) size *= double(std::max<Int>(extent, 0));
  require(size < 1e15, "shape", "is too large");
  Block* block = pool.take(std::max(std::size_t(size), sizeof(float)));
  const py::capsule owner(block, [](void* given) { pool.give_back(static_cast<Block*>(given)); });
  return py::array_t<float>(shape, static_cast<float*>(block->data), owner);
}

// A checked convolution, with its samples sorted by expert.
struct Problem {
  Conv s;
  std::vector<Int> order, starts;
  const float *big, *small, *weight;

  Problem(const py::array& b, const py::array& m, const py::array& w, const Optional& expert, Int stride, Int pad,
          int threads) {
    big = data(b, "big", {-1, -1, -1, -1});
    small = data(m, "small", {b.shape(0), -1, -1, -1});
    weight = data(w, "weight", {-1, m.shape(3), -1, -1, b.shape(3)});
    s = {b.shape(0), b.shape(1), b.shape(2), b.shape(3), m.shape(1), m.shape(2), m.shape(3),
         w.shape(2), w.shape(3), stride,     pad,        w.shape(0), nullptr,    nullptr,    threads};
    require_threads(threads);
    require(w.size() > 0 && s.H > 0 && s.W > 0, "each extent", "but the batch must be positive");
    require(stride >= 1 && stride < 1 << 16 && pad >= 0 && pad < 1 << 16, "stride or padding", "is out of range");
    const Int rows = s.H + 2 * pad - s.kh, columns = s.W + 2 * pad - s.kw;
    require(rows >= 0 && columns >= 0 && rows / stride + 1 == s.h && columns / stride + 1 == s.w, "small",
            "does not have the size that this convolution gives");
    require(expert || s.experts == 1, "expert", "is needed with several sets of weights");
    const Int* index = expert ? data<Int>(*expert, "expert", {s.n}) : nullptr;
    starts.assign(s.experts + 1, 0);
    for (Int i = 0; i < s.n; ++i) {
      const Int e = index ? index[i] : 0;
      if (e < 0 || e >= s.experts) throw py::index_error("expert " + std::to_string(e) + " does not exist");
      ++starts[e + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    order.resize(s.n);
    std::vector<Int> next = starts;
    for (Int i = 0; i < s.n; ++i) order[next[index ? index[i] : 0]++] = i;
    s.order = order.data(), s.starts = starts.data();
  }
};

template <bool Up>
void convolve(py::array x, py::array weight, py::array out, Optional bias, Optional skip, Optional mask, Optional expert,
              Int stride, Int pad, int activation, float slope, int threads) {
  const Problem p(Up ? out : x, Up ? x : out, weight, expert, stride, pad, threads);
  require(activation >= 0 && activation <= int(Activation::tanh), "activation", "is unknown");
  const auto like_out = [&](const Optional& a, const char* name) {
    return a ? data(*a, name, {out.shape(0), out.shape(1), out.shape(2), out.shape(3)}) : nullptr;
  };
  const Epilogue e{bias ? data(*bias, "bias", {p.s.experts, out.shape(3)}) : nullptr, like_out(skip, "skip"),
                   like_out(mask, "mask"), Activation(activation), slope};
  float* result = writable(out);
  require(!Up || (e.mask != result && e.skip != result) || p.s.n == 0, "a mask or skip", "may not be the output");
  py::gil_scoped_release release;
  (Up ? kernels->up : kernels->down)(p.s, Up ? p.small : p.big, p.weight, e, result);
}

void weight_gradient(py::array big, py::array small, py::array out, Int stride, Int pad, int threads) {
  const Problem p(big, small, out, std::nullopt, stride, pad, threads);
  float* result = writable(out);
  if (p.s.n == 0) return std::fill(result, result + out.size(), 0.f);
  py::gil_scoped_release release;
  kernels->weight_gradient(p.s, p.big, p.small, result);
}

void max_pool(py::array x, py::array out, Int side, Int stride, Int pad, int threads) {
  const float* big = data(x, "x", {-1, -1, -1, -1});
  data(out, "out", {x.shape(0), -1, -1, x.shape(3)});
  for (Int value : {side, stride, pad}) require(value >= 0 && value < 1 << 16, "the window", "is out of range");
  require_threads(threads);
  const Conv s{x.shape(0), x.shape(1), x.shape(2), x.shape(3), out.shape(1), out.shape(2), x.shape(3), side,
               side,       stride,     pad,        1,          nullptr,      nullptr,      threads};
  float* result = writable(out);
  py::gil_scoped_release release;
  kernels->max_pool(s, big, result);
}

Norm norm(const py::array& x, const py::array& weight, const py::array& bias, const py::array& statistics, Int groups,
          float epsilon, bool silu, float slope, int threads) {
  data(x, "x", {-1, -1, -1});
  const Int n = x.shape(0), C = x.shape(2);
  data(statistics, "statistics", {n, 2, C});
  require(groups >= 1 && C % groups == 0 && C > 0, "groups", "must divide the channels");
  require_threads(threads);
  return {n, x.shape(1), C, groups, data(weight, "weight", {C}), data(bias, "bias", {C}), epsilon, silu, slope, threads};
}

void group_norm(py::array x, py::array weight, py::array bias, py::array statistics, py::array out, Int groups,
                float epsilon, bool silu, float slope, int threads) {
  const Norm s = norm(x, weight, bias, statistics, groups, epsilon, silu, slope, threads);
  const float* values = data(x, "x", {s.n, s.pixels, s.C});
  data(out, "out", {s.n, s.pixels, s.C});
  float *result = writable(out), *found = writable(statistics);
  py::gil_scoped_release release;
  kernels->group_norm(s, values, result, found);
}

void group_norm_backward(py::array x, py::array weight, py::array bias, py::array statistics, py::array gradient,
                         py::array out, py::array sums, Int groups, float epsilon, bool silu, float slope, int threads) {
  const Norm s = norm(x, weight, bias, statistics, groups, epsilon, silu, slope, threads);
  const float *values = data(x, "x", {s.n, s.pixels, s.C}), *known = data(statistics, "statistics", {s.n, 2, s.C});
  const float* signal = data(gradient, "gradient", {s.n, s.pixels, s.C});
  data(out, "out", {s.n, s.pixels, s.C});
  data(sums, "sums", {s.n, 2, s.C});
  float *result = writable(out), *totals = writable(sums);
  py::gil_scoped_release release;
  kernels->group_norm_backward(s, values, known, signal, result, totals);
}

void column_sums(py::array x, py::array out, int threads) {
  const float* values = data(x, "x", {-1, -1});
  const Int rows = x.shape(0), columns = x.shape(1);
  data(out, "out", {columns});
  require_threads(threads);
  float* result = writable(out);
  py::gil_scoped_release release;
  kernels->column_sums(values, rows, columns, result, threads);
}

void adam(py::array weights, py::array moments, py::array gradient, py::array rates, float beta1, float beta2,
          int threads) {
  const float *g = data(gradient, "gradient", {-1}), *r = data(rates, "rates", {3});
  const Int size = gradient.shape(0);
  data(weights, "weights", {2, size});
  data(moments, "moments", {2, size});
  require_threads(threads);
  float *w = writable(weights), *m = writable(moments);
  py::gil_scoped_release release;
  kernels->adam(w, m, g, size, r, beta1, beta2, threads);
}

Matrix matrix(const py::array& a, const Optional& shift) {
  const bool is_double = a.dtype().equal(py::dtype::of<double>());
  const Int size = a.itemsize();
  require(is_double || a.dtype().equal(py::dtype::of<float>()), "a matrix", "must be float32 or float64");
  require(a.ndim() == 2, "a matrix", "must have two axes");
  require((reinterpret_cast<Int>(a.data()) | a.strides(0) | a.strides(1)) % size == 0, "a matrix", "is not aligned");
  return {a.data(), is_double, a.shape(0), a.shape(1), a.strides(0) / size, a.strides(1) / size,
          shift ? data<double>(*shift, "shift", {a.shape(1)}) : nullptr};
}

void gram(py::array a, Optional b, Optional shift, py::array out, int threads) {
  const Matrix left = matrix(a, shift), right = b ? matrix(*b, shift) : left;
  require(left.rows == right.rows, "the matrices", "must have equally many rows");
  data<double>(out, "out", {left.columns, right.columns});
  require_threads(threads);
  double* result = static_cast<double*>(out.mutable_data());
  py::gil_scoped_release release;
  kernels->gram(left, right, !b, result, threads);
}

void eigenvalues(py::array matrices, py::array out, int threads) {
  data<double>(out, "out", {-1, -1});
  const Int count = out.shape(0), n = out.shape(1);
  const double* values = data<double>(matrices, "matrices", {count, n, n});
  require_threads(threads);
  double* result = static_cast<double*>(out.mutable_data());
  py::gil_scoped_release release;
  kernels->eigenvalues(values, count, n, result, threads);
}

}  // namespace
}  // namespace fastlife

PYBIND11_MODULE(_native, m) {
  using namespace fastlife;
  m.def("empty", empty);
  m.def("down", convolve<false>);
  m.def("up", convolve<true>);
  m.def("weight_gradient", weight_gradient);
  m.def("max_pool", max_pool);
  m.def("group_norm", group_norm);
  m.def("group_norm_backward", group_norm_backward);
  m.def("column_sums", column_sums);
  m.def("gram", gram);
  m.def("eigenvalues", eigenvalues);
  m.def("adam", adam);
  m.def("peak_flops", [](int threads) { return require_threads(threads), kernels->peak_flops(threads); });
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* build : supported()) names.push_back(build->name);
    return names;
  }, "The builds that this processor runs. The last is the fastest, and the default.");
  m.def("use_instruction_set", [](const std::string& name) {
    for (const Kernels* build : supported())
      if (name == build->name) return void(kernels = build);
    throw py::value_error("this processor does not run " + name);
  });
}
