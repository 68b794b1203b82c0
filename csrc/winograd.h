// The three primitives by Winograd's method, for kernels with a padding of 1.
//
//   kernel   stride   scheme                          fewer products
//   3x3      1        Level                           4 times
//   4x4      2        Halving, on each of 4 phases    2.56 times
//   3x3      2        the same, with taps of zero     1.78 times; 1.44 in `up`
//
// Nothing transformed outlives a call, so nothing has to be kept in step with the weights.
#pragma once

#include "gemm.h"
#include "winograd_weights.h"

namespace fastlife {
namespace {
namespace winograd {

// Tiles in a task. Its transformed blocks then take up to 900 KB, which fits a second-level cache of 1 MB.
constexpr Int kTiles = 48, kGradientTiles = 32;
// With this many tiles, an expert's weights are transformed once, if the result fits the third-level cache.
constexpr Int kSharingTiles = 128, kSharedValues = 3 << 20;

// Whether the tiles are full enough, and enough of them share their weights.
inline bool pays(const Conv& s) {
  const Int tiles = tiles_per_sample(s), pixels = s.h * s.w;
  if (s.C < 8 || s.n * tiles < 3 * used_experts(s)) return false;
  if (s.is(3, 1, 1)) return 3 * pixels > 16 * tiles;
  if (s.K < 8 || tiles > 1024 || s.H != 2 * s.h || s.W != 2 * s.w) return false;
  return s.is(4, 2, 1) ? 2 * pixels > 16 * tiles : s.is(3, 2, 1) && 4 * pixels > 3 * 16 * tiles;
}

// `down` and `up` are each a product [tiles, depth] x [depth, columns] at every point, with the columns in strips.
template <class Scheme, bool Mirrored>
struct Down {
  using F = Scheme;
  const Conv& s;
  const float *big, *weight;
  const Epilogue& e;
  float* small;

  static Range slots(Range depth) { return {depth.begin / kLanes, depth.end / kLanes}; }
  Int depth() const { return Slot<F>::count(s) * kLanes; }
  Int columns() const { return s.K; }
  Range strip(Int index) const { return part(s.K, ceil_div(s.K, kColumns), index, kLanes); }
  Int together() const { return 1; }  // tiles that a block may not divide
  Int canvas() const { return 0; }
  LivePoints<F> live(Range rows) const { return {s, slots(rows)}; }
  void pack(Int expert, Range rows, Range ks, float* taps) const {
    pack_tap_columns<F, Mirrored>(s, weight + expert * s.K * s.kh * s.kw * s.C, slots(rows), ks, taps);
  }
  void read(Range tiles, Range rows, const Points<F>& a) const { transform_big(s, big, tiles, slots(rows), a); }
  void write(const Points<F>& c, Range tiles, Range ks, Int expert) const {
    write_small(s, c, tiles, ks, e, expert, small);
  }
};

// For a stride of 2. At a stride of 1, `up` is `down` with mirrored weights.
struct Up {
  using F = Halving;
  const Conv& s;
  const float *small, *weight;
  const Epilogue& e;
  float* big;

  static Range slots(Range strip) { return {strip.begin / kLanes, strip.end / kLanes}; }
  Int depth() const { return s.K; }
  Int columns() const { return Slot<F>::count(s) * kLanes; }
  Range strip(Int index) const { return block(columns(), kColumns, index); }
  Int together() const { return tiles_per_sample(s); }
  Int canvas() const { return (round_up(s.H, 8) + 2) * (round_up(s.W, 8) + 2) * kLanes; }
  LivePoints<F> live(Range) const { return {}; }
  void pack(Int expert, Range ks, Range strip, float* taps) const {
    pack_tap_rows(s, weight + expert * s.K * s.kh * s.kw * s.C, ks, slots(strip), taps);
  }
  void read(Range tiles, Range ks, const Points<F>& a) const { transform_small(s, small, tiles, ks, a); }
  void write(const Points<F>& c, Range tiles, Range strip, Int expert) const {
    write_big(s, c, {tiles.begin / together(), tiles.end / together()}, slots(strip), e, expert, c.end(), big);
  }
};

// Each block of tiles transforms the weights for itself, a few at a time, and they never leave the core's cache.
template <class Pass>
void with_own_weights(const Pass& pass) {
  using F = typename Pass::F;
  const Conv& s = pass.s;
  const Int strips = ceil_div(pass.columns(), kColumns), unit = pass.together();
  const auto blocks = ExpertBlocks{s, tiles_per_sample(s) / unit, max(1, kTiles / unit)}.balance(strips);
  const Int rows = blocks.limit * unit;
  const Int scratch = kWeightScratch<F> + Points<F>::size(rows, kDepth) + Points<F>::size(rows, kColumns) + pass.canvas();
  run_grid(s.threads, blocks.count(), strips, scratch, [&](Int index, Int strip, float* taps) {
    const Points<F> a(taps + kWeightScratch<F>, rows, kDepth), c(a.end(), rows, kColumns);
    Int expert;
    const Range units = blocks.find(index, expert), tiles{units.begin * unit, units.end * unit};
    const Range columns = pass.strip(strip);
    for (Int i = 0; i * kDepth < pass.depth(); ++i) {
      const Range depth = block(pass.depth(), kDepth, i);
      pass.read(tiles, depth, a);
      pass.pack(expert, depth, columns, taps);
      for_points(taps, pass.live(depth), depth.size(), [&](Int p, const float* b) {
        multiply<float>({a.point(p), a.pitch, 1, b, kColumns, c.point(p), c.pitch, depth.size(), i > 0}, tiles.size(),
                        columns.size());
      });
    }
    pass.write(c, tiles, columns, expert);
  });
}

// One expert's weights are transformed first, for all threads. Each tile is then transformed once too.
template <class Pass>
void with_shared_weights(const Pass& pass, Int expert) {
  using F = typename Pass::F;
  const Conv& s = pass.s;
  const Int depth = pass.depth(), strips = ceil_div(pass.columns(), kColumns), chunks = ceil_div(depth, kDepth);
  const Int width = min(kColumns, round_up(pass.columns(), kLanes)), panel = depth * width;
  const Int pitch = round_up(depth, kLanes) + (depth > 32 ? 16 : 0), unit = pass.together();
  const Int per_block = max(1, (depth > 64 ? 18 : 24) / unit), rows = per_block * unit;
  const Int points = Points<F>::size(rows, pitch) + Points<F>::size(rows, width) + pass.canvas();
  const Int scratch = round_up(max(kWeightScratch<F>, points), 16), size = round_up(strips * Points<F>::count * panel, 16);
  float* shared = static_cast<float*>(workspace((size + s.threads * scratch) * sizeof(float)));
  const auto weights = [&](Int strip, Int point) { return shared + (strip * Points<F>::count + point) * panel; };

  run_in(shared + size, s.threads, strips * chunks, scratch, [&](Int task, float* taps) {
    const Range columns = pass.strip(task / chunks), chunk = block(depth, kDepth, task % chunks);
    pass.pack(expert, chunk, columns, taps);
    for_points(taps, LivePoints<F>(), chunk.size(), [&](Int p, const float* b) {
      pack(weights(task / chunks, p) + chunk.begin * width, width, b, kColumns, chunk.size(), columns.size());
    });
  });

  const Int first = s.starts[expert] * tiles_per_sample(s);
  const Int units = (s.starts[expert + 1] - s.starts[expert]) * tiles_per_sample(s) / unit;
  const Int phases = pass.live({depth / 4 * 3, depth}).has(Points<F>::count - 1) ? 1 : 4;  // that differ in their points
  const Int blocks = round_up(ceil_div(units, per_block), s.threads), tasks = min(blocks, 8 * s.threads);
  run_in(shared + size, s.threads, tasks, scratch, [&](Int task, float* memory) {
    const Points<F> a(memory, rows, pitch), c(a.end(), rows, width);
    const Range mine = part(blocks, tasks, task);
    for (Int index = mine.begin; index < mine.end; ++index) {
      const Range own = part(units, blocks, index), tiles{first + own.begin * unit, first + own.end * unit};
      pass.read(tiles, {0, depth}, a);
      for (Int strip = 0; strip < strips && tiles.size(); ++strip) {
        const Range columns = pass.strip(strip);
        for (Int phase = 0; phase < phases; ++phase) {
          const Range terms = part(depth, phases, phase);
          const auto live = pass.live(terms);
          for (Int p = 0; p < Points<F>::count; ++p)
            if (live.has(p))
              multiply<float>({a.point(p) + terms.begin, pitch, 1, weights(strip, p) + terms.begin * width, width,
                               c.point(p), width, terms.size(), phase > 0}, tiles.size(), columns.size());
        }
        pass.write(c, tiles, columns, expert);
      }
    }
  });
}

template <class Pass>
void convolve(const Pass& pass) {
  const Conv& s = pass.s;
  const Int values = Points<typename Pass::F>::count * pass.depth() * pass.columns();
  const bool many_tiles = s.n * tiles_per_sample(s) >= kSharingTiles * used_experts(s);
  if (!many_tiles || values > kSharedValues || pass.together() > kTiles) return with_own_weights(pass);
  for (Int expert = 0; expert < s.experts; ++expert)
    if (s.starts[expert + 1] > s.starts[expert]) with_shared_weights(pass, expert);
}

template <class F>
void weight_gradient(const Conv& s, const float* big, const float* small, float* weight) {
  const Int total = s.n * tiles_per_sample(s), chunks = ceil_div(total, kGradientTiles), filter = s.kh * s.kw * s.C;
  const Int strips = ceil_div(Slot<F>::count(s) * kLanes, kColumns), bands = ceil_div(s.K, kColumns);
  const Int parts = sum_parts(s.threads, strips * bands, chunks);
  const Int scratch = 2 * Points<F>::size(kGradientTiles, kColumns) + Points<F>::size(kColumns, kColumns);
  run_sum(s.threads, strips * bands, parts, scratch, weight, s.K * filter,
          [&](Int task, Int p, float* out, float* memory) {
    const Range slots = block(Slot<F>::count(s), kColumns / kLanes, task / bands);
    const Range ks = part(s.K, bands, task % bands, kLanes), mine = part(chunks, parts, p);
    const Points<F> a(memory, kGradientTiles, round_up(ks.size(), kLanes));
    const Points<F> b(a.end(), kGradientTiles, slots.size() * kLanes), c(b.end(), ks.size(), b.pitch);
    const LivePoints<F> live(s, slots);
    for (Int chunk = mine.begin; chunk < mine.end; ++chunk) {
      const Range tiles = part(total, chunks, chunk);
      transform_small(s, small, tiles, ks, a);
      transform_big(s, big, tiles, slots, b);
      for (Int q = 0; q < Points<F>::count; ++q)
        if (live.has(q))
          multiply<float>({a.point(q), 1, a.pitch, b.point(q), b.pitch, c.point(q), c.pitch, tiles.size(),
                           chunk > mine.begin}, ks.size(), slots.size() * kLanes);
    }
    for (Int k = ks.begin; k < ks.end; ++k)
      for (Int v = 0; v < slots.size(); ++v) {
        const auto slot = Slot<F>::to_read(s, slots.begin + v);
        from_points<F, Weight<F>>(c.at(k - ks.begin, v * kLanes), c.plane, [&](int i, int j, V value) FL_LAMBDA {
          if (slot.has_tap(s, i, j)) store(out + k * filter + slot.tap(s, i, j), value, slot.lanes);
        });
      }
  });
}

}  // namespace winograd
}  // namespace
}  // namespace fastlife
