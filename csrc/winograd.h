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

// The transformed blocks of a task take 500 to 800 KB, which fits a second-level cache of 1 MB.
constexpr Int kTiles = 48, kColumns = 64, kDepth = 32, kGradientTiles = 32;

inline Int tiles_per_sample(const Conv& s) { return ceil_div(s.h, 4) * ceil_div(s.w, 4); }

inline bool pays(const Conv& s) {
  Int used = 0;
  for (Int e = 0; e < s.experts; ++e) used += s.starts[e + 1] > s.starts[e];
  const Int tiles = tiles_per_sample(s);
  return s.halves() && s.C >= 8 && s.K >= 8 && 2 * s.h * s.w > 16 * tiles && tiles <= 1024 && s.n * tiles >= 3 * used;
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

// A block of weights: its four taps [kDepth, kColumns], two half-transformed ones, and one point.
constexpr Int kTap = kDepth * kColumns + 16, kWeightScratch = 7 * kTap;

// out = the weights' transform along one axis, at one point.
FL_STAGE const float* combine(Int point, const float* first, const float* second, Int size, float* out) {
  if (point == 0 || point == 4) return point ? second : first;
  for (Int i = 0; i < size; i += kLanes) store(out + i, load(first + i) + Weight::points[point] * load(second + i));
  return out;
}

// c = a times the weights at every point. Each point's weights are made just before they are used,
// so they go no further than the first-level cache.
inline void multiply_weights(const Points& a, float* taps, const Points& c, Int m, Int n, Int k, bool add) {
  for (Int i = 0; i < 5; ++i) {
    const float* left = combine(i, taps, taps + 2 * kTap, k * kColumns, taps + 4 * kTap);
    const float* right = combine(i, taps + kTap, taps + 3 * kTap, k * kColumns, taps + 5 * kTap);
    for (Int p = 5 * i; p < 5 * i + 5; ++p) {
      const float* b = combine(p % 5, left, right, k * kColumns, taps + 6 * kTap);
      multiply<float>({a.data + p * a.plane, a.pitch, 1, b, kColumns, c.data + p * c.plane, c.pitch, k, add}, m, n);
    }
  }
}

// The big image's axis of 4 * C values is cut into slots: one vector of channels in one phase.
struct Slot {
  Int row, column, channel, lanes;
  Slot(const Conv& s, Int phase, Int vector)
      : row(phase >> 1), column(phase & 1), channel(vector * kLanes), lanes(min(kLanes, s.C - channel)) {}
  // Reading is quickest in memory order. Writing needs all four phases of a channel together.
  static Slot to_read(const Conv& s, Int index) { return {s, index / (count(s) / 4), index % (count(s) / 4)}; }
  static Slot to_write(const Conv& s, Int index) { return {s, index % 4, index / 4}; }
  void read_next(const Conv& s) {
    const bool wraps = channel + kLanes >= s.C;
    *this = {s, 2 * row + column + wraps, wraps ? 0 : channel / kLanes + 1};
  }
  static Int count(const Conv& s) { return 4 * ceil_div(s.C, kLanes); }
  // Where this slot's tap (i, j) lies in a filter [4, 4, C].
  Int tap(const Conv& s, Int i, Int j) const { return ((2 * i + row) * 4 + 2 * j + column) * s.C + channel; }
};

FL_STAGE void transform_big(const Conv s, const float* big, Range tiles, Range slots, const Points out) {
  Cursor at(tiles.begin, ceil_div(s.h, 4), ceil_div(s.w, 4));
  const Slot first = Slot::to_read(s, slots.begin);
  for (Int t = 0; t < tiles.size(); ++t, at.next()) {
    Slot slot = first;
    for (Int v = 0; v < slots.size(); ++v, slot.read_next(s)) {
      const Int top = 8 * at.y + slot.row - 1, left = 8 * at.x + slot.column - 1;
      const Int corner = ((s.order[at.sample] * s.H + top) * s.W + left) * s.C + slot.channel;
      const auto transform = [&](Int rows, Int columns, Int lanes) FL_LAMBDA {
        to_points<Big>([&](int i, int j) FL_LAMBDA {
          const bool inside = (i > 0 || top >= 0) && (j > 0 || left >= 0) && i < rows && j < columns;
          return inside ? load(big + (corner + 2 * (i * s.W + j) * s.C), lanes) : V{};
        }, out.at(t, v * kLanes), out.plane);
      };
      const Int rows = (s.H - top + 1) / 2, columns = (s.W - left + 1) / 2;
      if (rows >= 4 && columns >= 4 && slot.lanes == kLanes) transform(4 + (rows > 4), 4 + (columns > 4), kLanes);
      else transform(rows, columns, slot.lanes);
    }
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

// The taps as [slots, ks], for `down`.
FL_STAGE void pack_tap_columns(const Conv s, const float* weight, Range slots, Range ks, float* taps) {
  for (Int v = 0; v < slots.size(); ++v)
    for (Int t = 0; t < 4; ++t) {
      const Slot slot = Slot::to_read(s, slots.begin + v);
      float* out = taps + t * kTap + v * kLanes * kColumns;
      transpose(out, kColumns, weight + ks.begin * 16 * s.C + slot.tap(s, t / 2, t % 2), 16 * s.C, ks.size(),
                slot.lanes);
      for (Int i = slot.lanes * kColumns; i < kLanes * kColumns; i += kLanes) store(out + i, V{});
    }
}

// The taps as [ks, slots], for `up`.
FL_STAGE void pack_tap_rows(const Conv s, const float* weight, Range ks, Range slots, float* taps) {
  for (Int k = 0; k < ks.size(); ++k)
    for (Int v = 0; v < slots.size(); ++v) {
      const Slot slot = Slot::to_write(s, slots.begin + v);
      FL_UNROLL for (Int t = 0; t < 4; ++t)
        store(taps + t * kTap + k * kColumns + v * kLanes,
              load(weight + (ks.begin + k) * 16 * s.C + slot.tap(s, t / 2, t % 2), slot.lanes));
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
          if (4 * at.y + i < s.h && 4 * at.x + j < s.w)
            finish(v + bias, small, corner + (i * s.w + j) * s.K, ks.end - k);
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
      const Slot slot = Slot::to_write(s, slots.begin + group);
      const V bias = load_bias(e, expert * s.C + slot.channel, slot.lanes);
      Int at = s.order[samples.begin + n] * s.H * s.W * s.C + slot.channel;
      with_epilogue(e, [&](auto finish) FL_LAMBDA {
        for (Int y = 1; y <= s.H; ++y)
          for (Int x = 1; x <= s.W; ++x, at += s.C)
            finish(load(canvas + y * pitch + x * kLanes) + bias, big, at, slot.lanes);
      });
    }
}

inline void down(const Conv& s, const float* big, const float* weight, const Epilogue& e, float* small) {
  const Int strips = ceil_div(s.K, kColumns), slots = Slot::count(s);
  const auto blocks = ExpertBlocks{s, tiles_per_sample(s), kTiles}.balance(strips);
  const Int scratch = Points::size(blocks.limit, kDepth) + kWeightScratch + Points::size(blocks.limit, kColumns);
  run_grid(s.threads, blocks.count(), strips, scratch, [&](Int index, Int strip, float* memory) {
    const Points a(memory + kWeightScratch, blocks.limit, kDepth), c(a.end(), blocks.limit, kColumns);
    Int expert;
    const Range tiles = blocks.find(index, expert), ks = part(s.K, strips, strip, kLanes);
    for (Int i = 0; i * kDepth < slots * kLanes; ++i) {
      const Range depth = block(slots, kDepth / kLanes, i);
      transform_big(s, big, tiles, depth, a);
      pack_tap_columns(s, weight + expert * s.K * 16 * s.C, depth, ks, memory);
      multiply_weights(a, memory, c, tiles.size(), ks.size(), depth.size() * kLanes, i > 0);
    }
    write_small(s, c, tiles, ks, e, expert, small);
  });
}

inline void up(const Conv& s, const float* small, const float* weight, const Epilogue& e, float* big) {
  const Int per_sample = tiles_per_sample(s), strips = ceil_div(Slot::count(s) * kLanes, kColumns);
  const auto blocks = ExpertBlocks{s, 1, max(1, kTiles / per_sample)}.balance(strips);
  const Int rows = blocks.limit * per_sample, canvas = (round_up(s.H, 8) + 2) * (round_up(s.W, 8) + 2) * kLanes;
  const Int scratch = Points::size(rows, kDepth) + kWeightScratch + Points::size(rows, kColumns);
  run_grid(s.threads, blocks.count(), strips, scratch + canvas, [&](Int index, Int strip, float* memory) {
    const Points a(memory + kWeightScratch, rows, kDepth), c(a.end(), rows, kColumns);
    Int expert;
    const Range samples = blocks.find(index, expert);
    const Range slots = block(Slot::count(s), kColumns / kLanes, strip);
    const Range tiles{samples.begin * per_sample, samples.end * per_sample};
    for (Int i = 0; i * kDepth < s.K; ++i) {
      const Range ks = block(s.K, kDepth, i);
      transform_small(s, small, tiles, ks, a);
      pack_tap_rows(s, weight + expert * s.K * 16 * s.C, ks, slots, memory);
      multiply_weights(a, memory, c, tiles.size(), slots.size() * kLanes, ks.size(), i > 0);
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
      for (Int q = 0; q < 25; ++q)
        multiply<float>({a.data + q * a.plane, 1, a.pitch, b.data + q * b.plane, b.pitch, c.data + q * c.plane, c.pitch,
                         tiles.size(), i > mine.begin}, ks.size(), slots.size() * kLanes);
    }
    for (Int k = ks.begin; k < ks.end; ++k)
      for (Int v = 0; v < slots.size(); ++v) {
        const Slot slot = Slot::to_read(s, slots.begin + v);
        from_points<Weight>(c.at(k - ks.begin, v * kLanes), c.plane, [&](int i, int j, V value) FL_LAMBDA {
          store(out + k * 16 * s.C + slot.tap(s, i, j), value, slot.lanes);
        });
      }
  });
}

}  // namespace winograd
}  // namespace
}  // namespace fastlife
