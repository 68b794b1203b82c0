// The three primitives for 4x4 kernels of stride 2 and padding 1, with 2.56 times fewer products.
//
// Each of the four phases (row and column parity) of the padded big image meets a 2x2 part of the
// kernel at stride 1, which is Winograd F(4x4, 2x2). A tile is 4x4 pixels of the small image.
// All transforms, the weights' too, are redone for each block, so nothing transformed leaves the
// core's cache and nothing has to be kept in step with the weights.
#pragma once

#include "epilogue.h"
#include "gemm.h"
#include "tasks.h"
#include "winograd_transforms.h"

namespace fastlife {
namespace {
namespace winograd {

// The three transformed blocks together take about 700 KB, which fits a second-level cache of 1 MB.
constexpr Int kTiles = 48, kColumns = 64, kDepth = 32, kGradientTiles = 32;

inline Int tiles_per_sample(const Conv& s) { return ceil_div(s.h, 4) * ceil_div(s.w, 4); }

inline bool pays(const Conv& s) {
  Int used = 0;
  for (Int e = 0; e < s.experts; ++e) used += s.starts[e + 1] > s.starts[e];
  const Int tiles = tiles_per_sample(s);
  return s.kh == 4 && s.kw == 4 && s.stride == 2 && s.pad == 1 && s.H == 2 * s.h && s.W == 2 * s.w &&
         s.C >= 8 && s.K >= 8 && 2 * s.h * s.w > 16 * tiles && tiles <= 1024 && s.n * tiles >= 3 * used;
}

// The 25 matrices [rows, pitch] of one transformed operand. The odd plane avoids cache conflicts.
struct Points {
  float* data;
  Int pitch, plane;
  Points(float* data, Int rows, Int pitch) : data(data), pitch(pitch), plane(rows * pitch + 16) {}
  static constexpr Int size(Int rows, Int pitch) { return 25 * (rows * pitch + 16); }
  float* at(Int row, Int column) const { return data + row * pitch + column; }
  float* end() const { return data + 25 * plane; }
};

// c = a b at every point, or the transpose of a times b.
inline void multiply_points(const Points& a, bool transposed, const Points& b, const Points& c, Int m, Int n, Int k,
                            bool add) {
  for (Int p = 0; p < 25; ++p)
    multiply<float>({a.data + p * a.plane, transposed ? 1 : a.pitch, transposed ? a.pitch : 1, b.data + p * b.plane,
                     b.pitch, c.data + p * c.plane, c.pitch, k, add}, m, n);
}

// The big image's axis of 4 * C values is cut into slots of one vector: channels, then phase.
struct Slot {
  Int row, column, channel, lanes;
  Slot(const Conv& s, Int index)
      : row(index >> 1 & 1), column(index & 1), channel(index / 4 * kLanes), lanes(min(kLanes, s.C - channel)) {}
  static Int count(const Conv& s) { return 4 * ceil_div(s.C, kLanes); }
  // Where this slot's tap (i, j) lies in a filter [4, 4, C].
  Int tap(const Conv& s, Int i, Int j) const { return ((2 * i + row) * 4 + 2 * j + column) * s.C + channel; }
};

FL_STAGE void transform_big(const Conv s, const float* big, Range tiles, Range slots, const Points out) {
  Cursor at(tiles.begin, ceil_div(s.h, 4), ceil_div(s.w, 4));
  for (Int t = 0; t < tiles.size(); ++t, at.next())
    for (Int v = 0; v < slots.size(); ++v) {
      const Slot slot(s, slots.begin + v);
      const Int top = 8 * at.y + slot.row - 1, left = 8 * at.x + slot.column - 1;
      const Int corner = ((s.order[at.sample] * s.H + top) * s.W + left) * s.C + slot.channel;
      to_points<Big>([&](int i, int j) FL_LAMBDA {
        const bool inside = (i > 0 || top >= 0) && (j > 0 || left >= 0) && top + 2 * i < s.H && left + 2 * j < s.W;
        return inside ? load(big + (corner + 2 * (i * s.W + j) * s.C), slot.lanes) : V{};
      }, out.at(t, v * kLanes), out.plane);
    }
}

FL_STAGE void transform_small(const Conv s, const float* small, Range tiles, Range ks, const Points out) {
  Cursor at(tiles.begin, ceil_div(s.h, 4), ceil_div(s.w, 4));
  for (Int t = 0; t < tiles.size(); ++t, at.next()) {
    const float* corner = small + ((s.order[at.sample] * s.h + 4 * at.y) * s.w + 4 * at.x) * s.K;
    for (Int k = ks.begin; k < ks.end; k += kLanes)
      to_points<Small>([&](int i, int j) FL_LAMBDA {
        return 4 * at.y + i < s.h && 4 * at.x + j < s.w ? load(corner + (i * s.w + j) * s.K + k, ks.end - k) : V{};
      }, out.at(t, k - ks.begin), out.plane);
  }
}

// Weights as [slots, ks], for `down`.
FL_STAGE void transform_weight_columns(const Conv s, const float* weight, Range slots, Range ks, const Points out) {
  for (Int v = 0; v < slots.size(); ++v)
    for (Int k = ks.begin; k < ks.end; k += kLanes) {
      const Slot slot(s, slots.begin + v);
      alignas(64) float taps[4][kLanes][kLanes];
      for (Int t = 0; t < 4; ++t)
        transpose(taps[t][0], kLanes, weight + k * 16 * s.C + slot.tap(s, t / 2, t % 2), 16 * s.C,
                  min(kLanes, ks.end - k), slot.lanes);
      for (Int c = 0; c < kLanes; ++c)
        to_points<Weight>([&](int i, int j) FL_LAMBDA { return c < slot.lanes ? load(taps[2 * i + j][c]) : V{}; },
                          out.at(v * kLanes + c, k - ks.begin), out.plane);
    }
}

// Weights as [ks, slots], for `up`.
FL_STAGE void transform_weight_rows(const Conv s, const float* weight, Range ks, Range slots, const Points out) {
  for (Int k = ks.begin; k < ks.end; ++k)
    for (Int v = 0; v < slots.size(); ++v) {
      const Slot slot(s, slots.begin + v);
      to_points<Weight>([&](int i, int j) FL_LAMBDA {
        return load(weight + k * 16 * s.C + slot.tap(s, i, j), slot.lanes);
      }, out.at(k - ks.begin, v * kLanes), out.plane);
    }
}

FL_STAGE void write_small(const Conv s, const Points in, Range tiles, Range ks, const Epilogue e, Int expert,
                        float* small) {
  with_epilogue(e, [&](auto finish) FL_LAMBDA {
    Cursor at(tiles.begin, ceil_div(s.h, 4), ceil_div(s.w, 4));
    for (Int t = 0; t < tiles.size(); ++t, at.next())
      for (Int k = ks.begin; k < ks.end; k += kLanes) {
        const V bias = load_bias(e, expert * s.K + k, ks.end - k);
        const Int corner = ((s.order[at.sample] * s.h + 4 * at.y) * s.w + 4 * at.x) * s.K + k;
        from_points<Small>(in.at(t, k - ks.begin), in.plane, [&](int i, int j, V v) FL_LAMBDA {
          if (4 * at.y + i < s.h && 4 * at.x + j < s.w) finish(v + bias, small, corner + (i * s.w + j) * s.K, ks.end - k);
        });
      }
  });
}

// Neighbouring tiles overlap in the big image, so they are summed on a padded `canvas` first.
FL_STAGE void write_big(const Conv s, const Points in, Range samples, Range slots, const Epilogue e, Int expert,
                      float* canvas, float* big) {
  const Int rows = ceil_div(s.h, 4), columns = ceil_div(s.w, 4), pitch = (8 * columns + 2) * kLanes;
  for (Int n = 0; n < samples.size(); ++n)
    for (Int group = 0; group < slots.size(); group += 4) {
      for (Int y = 0, t = n * rows * columns; y < rows; ++y)
        for (Int x = 0; x < columns; ++x, ++t)
          for (Int phase = 0; phase < 4; ++phase) {
            float* corner = canvas + (8 * y + phase / 2) * pitch + (8 * x + phase % 2) * kLanes;
            from_points<Big>(in.at(t, (group + phase) * kLanes), in.plane, [&](int i, int j, V v) FL_LAMBDA {
              float* p = corner + 2 * i * pitch + 2 * j * kLanes;
              store(p, (i == 0 && y > 0) || (j == 0 && x > 0) ? v + load(p) : v);
            });
          }
      const Slot slot(s, slots.begin + group);
      const V bias = load_bias(e, expert * s.C + slot.channel, slot.lanes);
      Int at = s.order[samples.begin + n] * s.H * s.W * s.C + slot.channel;
      with_epilogue(e, [&](auto finish) FL_LAMBDA {
        for (Int y = 1; y <= s.H; ++y)
          for (Int x = 1; x <= s.W; ++x, at += s.C) finish(load(canvas + y * pitch + x * kLanes) + bias, big, at, slot.lanes);
      });
    }
}

inline void down(const Conv& s, const float* big, const float* weight, const Epilogue& e, float* small) {
  const Int strips = ceil_div(s.K, kColumns), slots = Slot::count(s);
  const auto blocks = ExpertBlocks{s, tiles_per_sample(s), kTiles}.balance(strips);
  const Int scratch = Points::size(kTiles, kDepth) + Points::size(kDepth, kColumns) + Points::size(kTiles, kColumns);
  run(s.threads, blocks.count() * strips, scratch, [&](Int task, float* memory) {
    const Points a(memory, kTiles, kDepth), b(a.end(), kDepth, kColumns), c(b.end(), kTiles, kColumns);
    Int expert;
    const Range tiles = blocks.find(task / strips, expert), ks = part(s.K, strips, task % strips, kLanes);
    for (Int i = 0; i * kDepth < slots * kLanes; ++i) {
      const Range depth = block(slots, kDepth / kLanes, i);
      transform_big(s, big, tiles, depth, a);
      transform_weight_columns(s, weight + expert * s.K * 16 * s.C, depth, ks, b);
      multiply_points(a, false, b, c, tiles.size(), ks.size(), depth.size() * kLanes, i > 0);
    }
    write_small(s, c, tiles, ks, e, expert, small);
  });
}

inline void up(const Conv& s, const float* small, const float* weight, const Epilogue& e, float* big) {
  const Int per_sample = tiles_per_sample(s), strips = ceil_div(Slot::count(s) * kLanes, kColumns);
  const auto blocks = ExpertBlocks{s, 1, max(1, kTiles / per_sample)}.balance(strips);
  const Int rows = blocks.limit * per_sample, canvas = (round_up(s.H, 8) + 2) * (round_up(s.W, 8) + 2) * kLanes;
  const Int scratch = Points::size(rows, kDepth) + Points::size(kDepth, kColumns) + Points::size(rows, kColumns);
  run(s.threads, blocks.count() * strips, scratch + canvas, [&](Int task, float* memory) {
    const Points a(memory, rows, kDepth), b(a.end(), kDepth, kColumns), c(b.end(), rows, kColumns);
    Int expert;
    // Tasks that run together take different samples: neighbouring strips would share cache lines.
    const Int count = blocks.count();
    const Range samples = blocks.find(task % count, expert);
    const Range slots = block(Slot::count(s), kColumns / kLanes, task / count);
    const Range tiles{samples.begin * per_sample, samples.end * per_sample};
    for (Int i = 0; i * kDepth < s.K; ++i) {
      const Range ks = block(s.K, kDepth, i);
      transform_small(s, small, tiles, ks, a);
      transform_weight_rows(s, weight + expert * s.K * 16 * s.C, ks, slots, b);
      multiply_points(a, false, b, c, tiles.size(), slots.size() * kLanes, ks.size(), i > 0);
    }
    write_big(s, c, samples, slots, e, expert, c.end(), big);
  });
}

inline void weight_gradient(const Conv& s, const float* big, const float* small, float* weight) {
  const Int total = s.n * tiles_per_sample(s), chunks = ceil_div(total, kGradientTiles);
  const Int strips = ceil_div(Slot::count(s) * kLanes, kColumns), bands = ceil_div(s.K, kColumns);
  const Int parts = sum_parts(s.threads, strips * bands, chunks);
  const Int scratch = 2 * Points::size(kGradientTiles, kColumns) + Points::size(kColumns, kColumns);
  run_sum(s.threads, strips * bands, parts, scratch, weight, s.K * 16 * s.C,
          [&](Int task, Int p, float* out, float* memory) {
    const Points a(memory, kGradientTiles, kColumns), b(a.end(), kGradientTiles, kColumns);
    const Points c(b.end(), kColumns, kColumns);
    const Range slots = block(Slot::count(s), kColumns / kLanes, task / bands);
    const Range ks = part(s.K, bands, task % bands, kLanes), mine = part(chunks, parts, p);
    for (Int i = mine.begin; i < mine.end; ++i) {
      const Range tiles = part(total, chunks, i);
      transform_small(s, small, tiles, ks, a);
      transform_big(s, big, tiles, slots, b);
      multiply_points(a, true, b, c, ks.size(), slots.size() * kLanes, tiles.size(), i > mine.begin);
    }
    for (Int k = ks.begin; k < ks.end; ++k)
      for (Int v = 0; v < slots.size(); ++v) {
        const Slot slot(s, slots.begin + v);
        from_points<Weight>(c.at(k - ks.begin, v * kLanes), c.plane, [&](int i, int j, V value) FL_LAMBDA {
          store(out + k * 16 * s.C + slot.tap(s, i, j), value, slot.lanes);
        });
      }
  });
}

}  // namespace winograd
}  // namespace
}  // namespace fastlife
