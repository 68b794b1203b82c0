// Moving tiles between the images and Winograd's points. A tile is 4x4 pixels of the small image.
#pragma once

#include "epilogue.h"
#include "tasks.h"
#include "winograd_transforms.h"

namespace fastlife {
namespace {
namespace winograd {

inline Int tiles_per_sample(const Conv& s) { return ceil_div(s.h, 4) * ceil_div(s.w, 4); }

// From this tile to the one that is prefetched, in an image of this width. The hardware does not foresee their order.
FL_INLINE Int pixels_ahead(const Cursor& at, Int width) {
  Int x = at.x + 3, y = 0;
  for (; x >= at.columns; x -= at.columns) ++y;
  return 4 * (y * width + x - at.x);
}

// One transformed operand: a matrix [rows, pitch] for each point. The odd plane avoids cache conflicts.
template <class F>
struct Points {
  static constexpr Int count = F::points * F::points;
  float* data;
  Int pitch, plane;
  Points(float* data, Int rows, Int pitch) : data(data), pitch(pitch), plane(rows * pitch + 16) {}
  static constexpr Int size(Int rows, Int pitch) { return count * (rows * pitch + 16); }
  float* at(Int row, Int column) const { return data + row * pitch + column; }
  float* point(Int index) const { return data + index * plane; }
  float* end() const { return point(count); }
};

// A stride of 2 splits the big image into four phases, by the parity of rows and columns. A slot is one vector of
// channels in one phase.
template <class F>
struct Slot {
  static constexpr Int phases = F::stride * F::stride;
  Int row, column, channel, lanes;
  Slot(const Conv& s, Int phase, Int vector)
      : row(phase / F::stride), column(phase % F::stride), channel(vector * kLanes), lanes(min(kLanes, s.C - channel)) {}
  static Int vectors(const Conv& s) { return ceil_div(s.C, kLanes); }
  static Int count(const Conv& s) { return phases * vectors(s); }
  // Reading is quickest in memory order. Writing needs all phases of a channel together.
  static Slot to_read(const Conv& s, Int index) { return {s, index / vectors(s), index % vectors(s)}; }
  static Slot to_write(const Conv& s, Int index) { return {s, index % phases, index / phases}; }
  void read_next(const Conv& s) {
    const bool wraps = channel + kLanes >= s.C;
    *this = {s, F::stride * row + column + wraps, wraps ? 0 : channel / kLanes + 1};
  }
  // A 3x3 kernel of stride 2 lacks the second tap of the odd phases.
  bool has_tap(const Conv& s, Int i, Int j) const { return F::stride * i + row < s.kh && F::stride * j + column < s.kw; }
  // Where the tap lies in a filter [kh, kw, C].
  Int tap(const Conv& s, Int i, Int j) const {
    return ((F::stride * i + row) * s.kw + F::stride * j + column) * s.C + channel;
  }
};

template <class F>
FL_STAGE void transform_big(const Conv s, const float* big, Range tiles, Range slots, const Points<F> out) {
  constexpr Int step = F::stride, most = F::points - 1;
  Cursor at(tiles.begin, ceil_div(s.h, 4), ceil_div(s.w, 4));
  const auto first = Slot<F>::to_read(s, slots.begin);
  for (Int t = 0; t < tiles.size(); ++t, at.next()) {
    auto slot = first;
    const Int ahead = step * pixels_ahead(at, s.W) * s.C;
    for (Int v = 0; v < slots.size(); ++v, slot.read_next(s)) {
      const Int top = 4 * step * at.y + slot.row - 1, left = 4 * step * at.x + slot.column - 1;
      const Int corner = ((s.order[at.sample] * s.H + top) * s.W + left) * s.C + slot.channel;
      const auto transform = [&](Int rows, Int columns, Int lanes) FL_LAMBDA {
        to_points<F, typename F::Big>([&](int i, int j) FL_LAMBDA {
          const bool inside = (i > 0 || top >= 0) && (j > 0 || left >= 0) && i < rows && j < columns;
          const Int place = corner + step * (i * s.W + j) * s.C;
          if (i > 0 && j > 0 && j <= 4) prefetch(big, place + ahead);
          return inside ? load(big + place, lanes) : V{};
        }, out.at(t, v * kLanes), out.plane);
      };
      const Int rows = ceil_div(s.H - top, step), columns = ceil_div(s.W - left, step);
      if (rows >= most && columns >= most && slot.lanes == kLanes)
        transform(most + (rows > most), most + (columns > most), kLanes);
      else
        transform(rows, columns, slot.lanes);
    }
  }
}

template <class F>
FL_STAGE void transform_small(const Conv s, const float* small, Range tiles, Range ks, const Points<F> out) {
  Cursor at(tiles.begin, ceil_div(s.h, 4), ceil_div(s.w, 4));
  for (Int t = 0; t < tiles.size(); ++t, at.next()) {
    const Int ahead = pixels_ahead(at, s.w) * s.K;
    const float* corner = small + ((s.order[at.sample] * s.h + 4 * at.y) * s.w + 4 * at.x) * s.K;
    for (Int k = ks.begin; k < ks.end; k += kLanes)
      to_points<F, typename F::Small>([&](int i, int j) FL_LAMBDA {
        prefetch(corner, (i * s.w + j) * s.K + k + ahead);
        return 4 * at.y + i < s.h && 4 * at.x + j < s.w ? load(corner + (i * s.w + j) * s.K + k, ks.end - k) : V{};
      }, out.at(t, k - ks.begin), out.plane);
  }
}

template <class F>
FL_STAGE void write_small(const Conv s, const Points<F> in, Range tiles, Range ks, const Epilogue e, Int expert,
                          float* small) {
  with_epilogue(e, [&](auto finish) FL_LAMBDA {
    Cursor at(tiles.begin, ceil_div(s.h, 4), ceil_div(s.w, 4));
    for (Int t = 0; t < tiles.size(); ++t, at.next()) {
      const Int ahead = pixels_ahead(at, s.w) * s.K;
      for (Int k = ks.begin; k < ks.end; k += kLanes) {
        const V bias = load_bias(e, expert * s.K + k, ks.end - k);
        const Int corner = ((s.order[at.sample] * s.h + 4 * at.y) * s.w + 4 * at.x) * s.K + k;
        from_points<F, typename F::Small>(in.at(t, k - ks.begin), in.plane, [&](int i, int j, V v) FL_LAMBDA {
          const Int place = corner + (i * s.w + j) * s.K;
          prefetch_output(e, small, place + ahead);
          if (4 * at.y + i < s.h && 4 * at.x + j < s.w) finish(v + bias, small, place, ks.end - k);
        });
      }
    }
  });
}

// Neighbouring tiles overlap in the big image, so they are summed on a padded `canvas` first.
FL_STAGE void write_big(const Conv s, const Points<Halving> in, Range samples, Range slots, const Epilogue e,
                        Int expert, float* canvas, float* big) {
  const Int rows = ceil_div(s.h, 4), columns = ceil_div(s.w, 4), pitch = (8 * columns + 2) * kLanes;
  for (Int n = 0; n < samples.size(); ++n)
    for (Int group = 0; group < slots.size(); group += 4) {
      for (Int y = 0, t = n * rows * columns; y < rows; ++y)
        for (Int x = 0; x < columns; ++x, ++t)
          for (Int phase = 0; phase < 4; ++phase) {
            float* corner = canvas + (8 * y + phase / 2) * pitch + (8 * x + phase % 2) * kLanes;
            const float* points = in.at(t, (group + phase) * kLanes);
            from_points<Halving, Halving::Big>(points, in.plane, [&](int i, int j, V v) FL_LAMBDA {
              float* p = corner + 2 * i * pitch + 2 * j * kLanes;
              store(p, (i == 0 && y > 0) || (j == 0 && x > 0) ? v + load(p) : v);
            });
          }
      const auto slot = Slot<Halving>::to_write(s, slots.begin + group);
      const V bias = load_bias(e, expert * s.C + slot.channel, slot.lanes);
      Int at = s.order[samples.begin + n] * s.H * s.W * s.C + slot.channel;
      with_epilogue(e, [&](auto finish) FL_LAMBDA {
        for (Int y = 1; y <= s.H; ++y)
          for (Int x = 1; x <= s.W; ++x, at += s.C) {
            prefetch_output(e, big, at + 48 * s.C);
            finish(load(canvas + y * pitch + x * kLanes) + bias, big, at, slot.lanes);
          }
      });
    }
}

}  // namespace winograd
}  // namespace
}  // namespace fastlife
