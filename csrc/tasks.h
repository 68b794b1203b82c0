// Cutting work into tasks and running them. OpenMP shares PyTorch's threads, so the two never
// spin against each other.
#pragma once

#include <omp.h>

#include "simd.h"

namespace fastlife {
namespace {

struct Range {
  Int begin, end;
  Int size() const { return end - begin; }
};

// Part `index` of [0, total) cut into `parts` near-equal multiples of `unit`.
inline Range part(Int total, Int parts, Int index, Int unit = 1) {
  const Int units = ceil_div(total, unit);
  return {min(total, units * index / parts * unit), min(total, units * (index + 1) / parts * unit)};
}

// Block `index` of [0, total) cut into blocks of `size`.
inline Range block(Int total, Int size, Int index) { return {index * size, min(total, (index + 1) * size)}; }

inline Int used_experts(const Conv& s) {
  Int used = 0;
  for (Int e = 0; e < s.experts; ++e) used += s.starts[e + 1] > s.starts[e];
  return used;
}

// Blocks of at most `limit` items, where each sample has `per_sample` items and no block mixes experts.
// Item i belongs to the sample order[i / per_sample].
struct ExpertBlocks {
  const Conv& s;
  Int per_sample, limit;

  Int items(Int expert) const { return (s.starts[expert + 1] - s.starts[expert]) * per_sample; }

  Int count() const {
    Int total = 0;
    for (Int e = 0; e < s.experts; ++e) total += ceil_div(items(e), limit);
    return total;
  }

  Range find(Int index, Int& expert) const {
    for (expert = 0; index >= ceil_div(items(expert), limit); ++expert) index -= ceil_div(items(expert), limit);
    const Range r = part(items(expert), ceil_div(items(expert), limit), index);
    return {s.starts[expert] * per_sample + r.begin, s.starts[expert] * per_sample + r.end};
  }

  // Shrinks the blocks a little where that gives every thread an equal number of tasks.
  ExpertBlocks& balance(Int tasks_per_block) {
    if (s.experts > 1 || s.n == 0) return *this;
    Int blocks = count();
    while (blocks * tasks_per_block % s.threads && blocks * tasks_per_block < 8 * s.threads) ++blocks;
    limit = ceil_div(items(0), blocks);
    return *this;
  }
};

// Walks the items of [n, rows, columns] in order, without a division for each.
struct Cursor {
  Int rows, columns, sample, y, x;
  Cursor(Int item, Int rows, Int columns)
      : rows(rows), columns(columns), sample(item / (rows * columns)), y(item / columns % rows), x(item % columns) {}
  FL_INLINE void next() {
    if (++x < columns) return;
    x = 0;
    if (++y == rows) y = 0, ++sample;
  }
};

// Runs task(index, scratch) for each index; each thread has `scratch_size` values of its own in `memory`.
template <class T, class Task>
void run_in(T* memory, int threads, Int count, Int scratch_size, Task task) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > 1)
  for (Int i = 0; i < count; ++i) task(i, memory + omp_get_thread_num() * scratch_size);
}

template <class T = float, class Task>
void run(int threads, Int count, Int scratch_size, Task task) {
  scratch_size = round_up(scratch_size, 16);
  run_in(static_cast<T*>(workspace(threads * scratch_size * sizeof(T))), threads, count, scratch_size, task);
}

// Runs task(block, strip, scratch) over a grid. Where there are blocks enough, one thread takes all strips of
// a block in a row: they read the same input, and neighbouring parts of the weights and the output.
template <class Task>
void run_grid(int threads, Int blocks, Int strips, Int scratch_size, Task task) {
  const Int together = blocks % threads == 0 || blocks >= 8 * threads ? strips : 1;
  run(threads, blocks * strips / together, scratch_size, [&](Int index, float* scratch) {
    for (Int i = 0; i < together; ++i) task(index % blocks, index / blocks + i, scratch);
  });
}

// A sum over `parts` that fills out[size]: task(index, part, that part's own output, scratch).
// The parts are added in a fixed order, so results repeat exactly.
template <class Task>
void run_sum(int threads, Int count, Int parts, Int scratch_size, float* out, Int size, Task task) {
  scratch_size = round_up(scratch_size, 16);
  float* memory = static_cast<float*>(workspace((threads * scratch_size + (parts - 1) * size) * sizeof(float)));
  float* partial = memory + threads * scratch_size;
  run_in(memory, threads, count * parts, scratch_size, [&](Int i, float* scratch) {
    const Int p = i / count;
    task(i % count, p, p ? partial + (p - 1) * size : out, scratch);
  });
  if (parts == 1) return;
  constexpr Int chunk = 8192;
  run_in(memory, threads, ceil_div(size, chunk), 0, [&](Int i, float*) {
    const Range r = block(size, chunk, i);
    for (Int p = 1; p < parts; ++p)
      for (Int j = r.begin; j < r.end; ++j) out[j] += partial[(p - 1) * size + j];
  });
}

// Into how many parts a sum of `terms` blocks is cut so that `tasks` tasks keep all threads busy.
inline Int sum_parts(int threads, Int tasks, Int terms) {
  Int parts = 1;
  while (tasks * parts % threads && tasks * parts < 4 * threads && parts < terms) ++parts;
  return parts;
}

}  // namespace
}  // namespace fastlife
