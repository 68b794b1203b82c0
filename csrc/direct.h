// The three primitives for any geometry, as products with the matrix of patches
// [pixels of small, kh * kw * C], of which only one block exists at a time.
// A linear layer is the case H = W = kh = kw = 1.
#pragma once

#include "epilogue.h"
#include "gemm.h"
#include "tasks.h"

namespace fastlife {
namespace {
namespace direct {

constexpr Int kRows = 192, kColumns = 64, kDepth = 128;
constexpr Int kPitch = kDepth + 16;  // not a power of two, so rows fall in different cache sets
constexpr Int kScratch = kRows * kPitch + kDepth * kColumns + kRows * kColumns;

// Calls visit(row of the block, at, count) for each run of `rows` that lies in one line of the small image.
template <class Visit>
FL_INLINE void for_lines(const Conv& s, Range rows, Visit visit) {
  Cursor at(rows.begin, s.h, s.w);
  for (Int r = 0, count; r < rows.size(); r += count) {
    count = min(s.w - at.x, rows.size() - r);
    visit(r, at, count);
    at.x += count - 1;
    at.next();
  }
}

// Cuts a block of patches into pieces that are contiguous in the big image, and calls
// move(place in the block, place in big, length, pixels) for those inside it and skip(place in the block, length,
// pixels) for the padding. A call covers the same piece of `pixels` neighbouring patches. Each patch's pieces
// come in order.
template <class Move, class Skip>
FL_INLINE void for_pieces(const Conv& s, Range rows, Range columns, Int pitch, Move move, Skip skip) {
  const Int line = s.kw * s.C, first_line = columns.begin / line, last_line = (columns.end - 1) / line;
  const Range interior{ceil_div(s.pad, s.stride), (s.W + s.pad - s.kw + s.stride) / s.stride};
  for_lines(s, rows, [&](Int r, const Cursor& at, Int count) FL_LAMBDA {
    for (Int x = at.x, pixels; x < at.x + count; x += pixels) {
      pixels = x < interior.begin || x >= interior.end ? 1 : min(interior.end, at.x + count) - x;
      const Int left = x * s.stride - s.pad, from = max(0, -left) * s.C, to = min(s.kw, s.W - left) * s.C;
      for (Int i = first_line; i <= last_line; ++i) {
        const Int y = at.y * s.stride - s.pad + i, place = (r + x - at.x) * pitch + i * line - columns.begin;
        const Int low = max(0, columns.begin - i * line), high = min(line, columns.end - i * line);
        const Int begin = y < 0 || y >= s.H ? high : min(high, max(low, from)), end = max(begin, min(high, to));
        if (low < begin) skip(place + low, begin - low, pixels);
        if (begin < end)
          move(place + begin, ((s.order[at.sample] * s.H + y) * s.W + left) * s.C + begin, end - begin, pixels);
        if (end < high) skip(place + end, high - end, pixels);
      }
    }
  });
}

// Whole vectors are written: each piece overwrites the zeros that trail the one before.
FL_STAGE void gather_patches(const Conv s, const float* big, Range rows, Range columns, float* out, Int pitch) {
  if (s.H * s.W * s.kh * s.kw == 1 && s.pad == 0) {
    for (Int r = 0; r < rows.size(); ++r)
      pack(out + r * pitch, 0, big + s.order[rows.begin + r] * s.C + columns.begin, 0, 1, columns.size());
    return;
  }
  for_pieces(s, rows, columns, pitch, [&](Int place, Int from, Int n, Int pixels) FL_LAMBDA {
    pack(out + place, pitch, big + from, s.stride * s.C, pixels, n);
  }, [&](Int place, Int n, Int pixels) FL_LAMBDA {
    for (Int i = 0; i < n; i += kLanes)
      for (Int p = 0; p < pixels; ++p) store(out + place + p * pitch + i, V{});
  });
}

FL_STAGE void scatter_patches(const Conv s, const float* patches, Range rows, Range columns, float* big) {
  // Neighbouring patches overlap, and a load stalls on an overlapping store that is still in flight.
  // Visiting every fourth pixel lets the stores retire first.
  for_pieces(s, rows, columns, kColumns, [&](Int place, Int to, Int n, Int pixels) FL_LAMBDA {
    for (Int i = 0; i < n; i += kLanes)
      for (Int first = 0; first < min(4, pixels); ++first)
        for (Int p = first; p < pixels; p += 4) {
          float* sum = big + to + p * s.stride * s.C + i;
          store(sum, load(sum, n - i) + load(patches + place + p * kColumns + i), n - i);
        }
  }, [](Int, Int, Int) {});
}

FL_STAGE void write_small(const Conv s, const float* c, Range rows, Range ks, const Epilogue e, Int expert,
                          float* small) {
  with_epilogue(e, [&](auto finish) FL_LAMBDA {
    for_lines(s, rows, [&](Int r, const Cursor& at, Int count) FL_LAMBDA {
      const Int pixel = ((s.order[at.sample] * s.h + at.y) * s.w + at.x) * s.K;
      for (Int k = ks.begin; k < ks.end; k += kLanes) {
        const V bias = load_bias(e, expert * s.K + k, ks.end - k);
        for (Int p = 0; p < count; ++p)
          finish(load(c + (r + p) * kColumns + k - ks.begin) + bias, small, pixel + p * s.K + k, ks.end - k);
      }
    });
  });
}

// With `Transposed`, the weights are [experts, kh * kw * C, K].
template <bool Transposed = false>
void down(const Conv& s, const float* big, const float* weight, const Epilogue& epilogue, float* small) {
  const Int depth = s.kh * s.kw * s.C, strips = ceil_div(s.K, kColumns);
  const auto blocks = ExpertBlocks{s, s.h * s.w, kRows}.balance(strips);
  run_grid(s.threads, blocks.count(), strips, kScratch, [&](Int index, Int strip, float* a) {
    float *b = a + kRows * kPitch, *c = b + kDepth * kColumns;
    Int expert;
    const Range rows = blocks.find(index, expert), ks = block(s.K, kColumns, strip);
    const float* w = weight + expert * s.K * depth;
    for (Int d = 0; d < depth; d += kDepth) {
      const Int n = min(kDepth, depth - d);
      gather_patches(s, big, rows, {d, d + n}, a, kPitch);
      if (Transposed) pack(b, kColumns, w + d * s.K + ks.begin, s.K, n, ks.size());
      else transpose(b, kColumns, w + ks.begin * depth + d, depth, ks.size(), n);
      // The next strip is short, distant rows, which the hardware does not prefetch.
      for (Int r = 0; Transposed && r < n; ++r)
        for (Int j = ks.end; j < min(s.K, ks.end + kColumns); j += 16) __builtin_prefetch(w + (d + r) * s.K + j, 0, 2);
      multiply<float>({a, kPitch, 1, b, kColumns, c, kColumns, n, d > 0}, rows.size(), ks.size());
    }
    write_small(s, c, rows, ks, epilogue, expert, small);
  });
}

// A linear layer with weights [experts, C, K], where an expert has few samples. Reading the weights takes longer than
// the products, so they are read once, in order, and not copied.
constexpr Int kFew = 8, kStreams = 8, kWide = 2048;

inline bool streaming_pays(const Conv& s) { return s.H * s.W == 1 && s.K % kLanes == 0 && s.n <= kFew * used_experts(s); }

inline void streaming(const Conv& s, const float* big, const float* weight, const Epilogue& e, float* small) {
  const ExpertBlocks blocks{s, 1, 2 * kFew};
  const Int strips = round_up(ceil_div(s.K, kWide), blocks.count() < s.threads ? s.threads : 1);
  run(s.threads, blocks.count() * strips, 2 * kFew * (kWide + 16 + s.C), [&](Int task, float* c) {
    Int expert;
    const Range rows = blocks.find(task / strips, expert), ks = part(s.K, strips, task % strips, kLanes);
    float* a = c + 2 * kFew * (kWide + 16);
    for (Int r = 0; r < rows.size(); ++r)
      __builtin_memcpy(a + r * s.C, big + s.order[rows.begin + r] * s.C, s.C * sizeof(float));
    for (Int d = 0; d < s.C; d += kStreams)
      multiply<float>({a + d, s.C, 1, weight + (expert * s.C + d) * s.K + ks.begin, s.K, c, kWide + 16,
                       min(kStreams, s.C - d), d > 0}, rows.size(), ks.size());
    with_epilogue(e, [&](auto finish) FL_LAMBDA {
      for (Int r = 0; r < rows.size(); ++r)
        for (Int k = ks.begin; k < ks.end; k += kLanes)
          finish(load(c + r * (kWide + 16) + k - ks.begin) + load_bias(e, expert * s.K + k, kLanes), small,
                 s.order[rows.begin + r] * s.K + k, kLanes);
    });
  });
}

inline void up(const Conv& s, const float* small, const float* weight, const Epilogue& epilogue, float* big) {
  const Int width = s.kh * s.kw * s.C, pixels = s.h * s.w, image = s.H * s.W * s.C, line = s.W * s.C;
  const auto blocks = ExpertBlocks{s, 1, max(1, kRows / pixels)}.balance(1);
  run(s.threads, blocks.count(), kScratch + kLanes, [&](Int task, float* a) {
    float *b = a + kRows * kPitch, *c = b + kDepth * kColumns;
    Int expert;
    const Range samples = blocks.find(task, expert);
    const Epilogue e = epilogue;
    for (Int i = samples.begin; i < samples.end; ++i) {
      float* out = big + s.order[i] * image;
      for (Int x = 0; x < s.W; ++x)
        for (Int j = 0; j < s.C; ++j) out[x * s.C + j] = e.bias ? e.bias[expert * s.C + j] : 0.f;
      for (Int y = 1; y < s.H; ++y) __builtin_memcpy(out + y * line, out, line * sizeof(float));
    }
    const Int parts = ceil_div(samples.size() * pixels, kRows);
    for (Int p = 0; p < parts; ++p) {
      const Range local = part(samples.size() * pixels, parts, p);
      const Range rows{samples.begin * pixels + local.begin, samples.begin * pixels + local.end};
      for (Int j = 0; j * kColumns < width; ++j) {
        const Range columns = block(width, kColumns, j);
        for (Int k = 0; k < s.K; k += kDepth) {
          const Int n = min(kDepth, s.K - k);
          pack(b, kColumns, weight + (expert * s.K + k) * width + columns.begin, width, n, columns.size());
          // Rows of `small` are read in place, one run of consecutive samples at a time.
          for (Int r = rows.begin, end; r < rows.end; r = end) {
            Int last = r / pixels;
            while (last + 1 < samples.end && s.order[last + 1] == s.order[last] + 1) ++last;
            end = min(rows.end, (last + 1) * pixels);
            const float* from = small + (s.order[r / pixels] * pixels + r % pixels) * s.K + k;
            multiply<float>({from, s.K, 1, b, kColumns, c + (r - rows.begin) * kColumns, kColumns, n, k > 0},
                            end - r, columns.size());
          }
        }
        scatter_patches(s, c, rows, columns, big);
      }
    }
    with_epilogue(e, [&](auto finish) FL_LAMBDA {
      for (Int i = samples.begin; i < samples.end; ++i)
        for (Int j = 0, at = s.order[i] * image; j < image; j += kLanes)
          finish(load(big + at + j, image - j), big, at + j, image - j);
    });
  });
}

inline void weight_gradient(const Conv& s, const float* big, const float* small, float* weight) {
  constexpr Int pitch = kColumns + 16;
  const Int width = s.kh * s.kw * s.C, pixels = s.n * s.h * s.w;
  const Int strips = ceil_div(width, kColumns), bands = ceil_div(s.K, kDepth), chunks = ceil_div(pixels, 96);
  const Int parts = sum_parts(s.threads, strips * bands, chunks);
  run_sum(s.threads, strips * bands, parts, kScratch + kDepth * 16, weight, s.K * width,
          [&](Int task, Int p, float* out, float* a) {
    float *b = a + kRows * kPitch, *c = b + kDepth * pitch;
    const Range columns = block(width, kColumns, task % strips), ks = block(s.K, kDepth, task / strips);
    const Range mine = part(chunks, parts, p);
    for (Int i = mine.begin; i < mine.end; ++i) {
      const Range rows = part(pixels, chunks, i);
      gather_patches(s, big, rows, columns, b, pitch);
      const float* from = small + rows.begin * s.K + ks.begin;
      if (bands > 1) pack(a, kPitch, from, s.K, rows.size(), ks.size());
      multiply<float>({bands > 1 ? a : from, 1, bands > 1 ? kPitch : s.K, b, pitch, c, kColumns, rows.size(),
                       i > mine.begin}, ks.size(), columns.size());
    }
    for (Int k = 0; k < ks.size(); ++k)
      for (Int j = 0; j < columns.size(); j += kLanes)
        store(out + (ks.begin + k) * width + columns.begin + j, load(c + k * kColumns + j), columns.size() - j);
  });
}

}  // namespace direct
}  // namespace
}  // namespace fastlife
