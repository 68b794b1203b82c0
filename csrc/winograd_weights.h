// Transforming a block of weights to Winograd's points.
#pragma once

#include "winograd_tiles.h"

namespace fastlife {
namespace {
namespace winograd {

constexpr Int kDepth = 32, kColumns = 64;

// A block of weights: its taps [kDepth, kColumns], a row of half-transformed ones, and one point.
constexpr Int kTap = kDepth * kColumns + 16;
template <class F>
constexpr Int kWeightScratch = (F::taps * F::taps + F::taps + 1) * kTap;

// The points at which some slots' weights are not zero. A missing tap takes away the point at infinity.
template <class F>
struct LivePoints {
  Int rows = F::points, columns = F::points;
  LivePoints() = default;
  LivePoints(const Conv& s, Range slots) : rows(F::points - 1), columns(F::points - 1) {
    for (Int v = slots.begin; v < slots.end; ++v) {
      const auto slot = Slot<F>::to_read(s, v);
      if (slot.has_tap(s, F::taps - 1, 0)) rows = F::points;
      if (slot.has_tap(s, 0, F::taps - 1)) columns = F::points;
    }
  }
  bool has(Int point) const { return point / F::points < rows && point % F::points < columns; }
};

// The weights' transform along one axis, at one point.
template <class F>
FL_STAGE const float* combine(Int point, const float* const* taps, Int size, float* out) {
  if (point == 0) return taps[0];
  if (point == F::points - 1) return taps[F::taps - 1];
  const float* from[F::taps];
  float factor[F::taps];
  FL_UNROLL for (int t = 0; t < F::taps; ++t) from[t] = taps[t], factor[t] = F::weight[point][t];
  for (Int i = 0; i < size; i += kLanes) {
    V sum = factor[0] * load(from[0] + i);
    FL_UNROLL for (int t = 1; t < F::taps; ++t) sum += factor[t] * load(from[t] + i);
    store(out + i, sum);
  }
  return out;
}

// Calls use(point, its weights [depth, kColumns]). Each is made just before, so it stays in the first-level cache.
template <class F, class Use>
void for_points(float* taps, LivePoints<F> live, Int depth, Use use) {
  float *halves = taps + F::taps * F::taps * kTap, *whole = halves + F::taps * kTap;
  for (Int i = 0; i < live.rows; ++i) {
    const float* row[F::taps];
    for (Int j = 0; j < F::taps; ++j) {
      const float* column[F::taps];
      for (Int t = 0; t < F::taps; ++t) column[t] = taps + (t * F::taps + j) * kTap;
      row[j] = combine<F>(i, column, depth * kColumns, halves + j * kTap);
    }
    for (Int j = 0; j < live.columns; ++j) use(i * F::points + j, combine<F>(j, row, depth * kColumns, whole));
  }
}

// The taps as [slots, ks], for `down`. With `Mirrored`, the weights are [C, kh, kw, K] and turned by half a circle.
template <class F, bool Mirrored>
FL_STAGE void pack_tap_columns(const Conv s, const float* weight, Range slots, Range ks, float* taps) {
  constexpr Int count = F::taps * F::taps;
  const Int filter = s.kh * s.kw * s.C;
  for (Int v = 0; v < slots.size(); ++v) {
    const auto slot = Slot<F>::to_read(s, slots.begin + v);
    for (Int t = 0; t < count; ++t) {
      const Int i = t / F::taps, j = t % F::taps, lanes = slot.has_tap(s, i, j) ? slot.lanes : 0;
      float* out = taps + t * kTap + v * kLanes * kColumns;
      if (Mirrored)
        pack(out, kColumns, weight + (slot.channel * count + count - 1 - t) * s.K + ks.begin, count * s.K, lanes,
             ks.size());
      else if (lanes)
        transpose(out, kColumns, weight + ks.begin * filter + slot.tap(s, i, j), filter, ks.size(), lanes);
      for (Int at = lanes * kColumns; at < kLanes * kColumns; at += kLanes) store(out + at, V{});
    }
  }
}

// The taps as [ks, slots], for `up`.
FL_STAGE void pack_tap_rows(const Conv s, const float* weight, Range ks, Range slots, float* taps) {
  const Int filter = s.kh * s.kw * s.C;
  for (Int k = ks.begin; k < ks.end; ++k) {
    // A filter's strips are interleaved in memory, so the first one fetches them all, in order.
    for (Int at = 0; slots.begin == 0 && at < filter; at += 16) prefetch(weight, (k + 4) * filter + at);
    for (Int v = 0; v < slots.size(); ++v) {
      const auto slot = Slot<Halving>::to_write(s, slots.begin + v);
      FL_UNROLL for (Int t = 0; t < 4; ++t)
        store(taps + t * kTap + (k - ks.begin) * kColumns + v * kLanes,
              slot.has_tap(s, t / 2, t % 2) ? load(weight + k * filter + slot.tap(s, t / 2, t % 2), slot.lanes) : V{});
    }
  }
}

}  // namespace winograd
}  // namespace
}  // namespace fastlife
